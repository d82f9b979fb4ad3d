"""study/ is as release 0.1.0 left it: run, approved and issued on 4 March 2024. Never change it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from backtest_pipeline import load_study
from backtest_pipeline.launch.ledger import get_ledger
from backtest_pipeline.serving.replay import replay_forecast
from backtest_pipeline_tests.live_shops import (
    invoke_cli,
    issue_forecast,
    read_alerts,
    read_issued_forecast,
    travel_to,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("study"), tmp_path / "study"))
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    return Path.cwd()


def test_its_results_open_and_its_forecasts_are_rebuilt():
    assert "weekday" in invoke_cli("metrics", ".", "--out", "out").stdout
    assert (
        "stored decision" in invoke_cli("holdout", ".", "--model", "weekday", "--out", "out").stdout
    )
    for day in ("2024-02-26", "2024-03-04"):  # the two that were issued
        said = invoke_cli("replay", ".", "--origin", day, "--out", "out").stdout
        assert said.startswith("Matches") and "An upgrade" not in said
    found = replay_forecast(
        load_study("."), Path("out"), pd.Timestamp("2024-02-12 06:00", tz="UTC")
    )
    assert {name.partition(":")[0] for name in found.differences["model"]} == {"linear"}
    said = invoke_cli("replay", ".", "--origin", "2024-02-12", "--out", "out").stdout
    assert 'changed the forecasts of "linear"' in said and "forecast the mean" in said


def test_the_approved_model_serves_the_next_monday_and_the_ledger_carries_on(folder):
    before = {file: file.read_bytes() for file in folder.glob("out/issued/*")}
    with travel_to("2024-03-11 05:50"):
        assert invoke_cli("record", ".", "--out", "out").exit_code == 0
    with travel_to("2024-03-11 06:01"):
        assert invoke_cli("run", ".", "--out", "out").exit_code == 0
    rows, sales = read_issued_forecast(folder, "2024-03-11T0600"), pd.read_csv("sales.csv")
    mondays = sales.query("shop == 'a'")["units"].iloc[-21::7]
    assert set(rows["model"]) == {"weekday"}
    assert rows["forecast"].iloc[0] == pytest.approx(1.01 * mondays.mean())
    assert {file: file.read_bytes() for file in before} == before
    assert json.loads(Path("out/summary.json").read_text())["candidates_tried"] == 4
    first, *_, last = get_ledger(load_study(".")).read()
    assert all(last.models[name].parts == trial.parts for name, trial in first.models.items())


def test_an_edit_still_ends_that_approval(folder):
    code = Path("weekday.py")
    code.write_text(code.read_text().replace(".mean()", ".median()"))
    (made,) = issue_forecast(folder / "study.yaml", "2024-03-11 06:01")
    assert made.models == {"latest": 2}


def test_its_ledger_still_shows_the_holdout_as_seen_under_a_new_name():
    study = Path("study.yaml")
    study.write_text(study.read_text().replace("name: shops", "name: stores"))
    with travel_to("2024-03-11 05:00"):
        done = invoke_cli("holdout", ".", "--model", "weekday", "--out", "new")
    assert (done.exit_code, "shops.ledger" in done.stderr) == (2, True)


def test_a_study_file_that_no_longer_loads_is_an_alert_in_its_folder(folder):
    Path("study.yaml").write_text("horizn: 7")
    assert invoke_cli("run", ".", "--out", "out").exit_code == 2
    assert "horizn" in read_alerts(folder)[-1]["body"]
