"""study_3a43cae/ is the output of `run_scenario` at that commit. Never change it.

It omits the cache, the reports, Dagster's database, and store/study.json, which holds a path.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from backtest_pipeline_tests.released.scenario import (
    OFFSET,
    RELEASED_STUDY,
    enter_study,
    run_command,
    serve_alert_receiver,
)

NEXT_MONDAY = "2024-03-11 06:01"
NEXT_FORECAST = "out/issued/2024-03-11T0600.parquet"


@pytest.fixture(autouse=True)
def enter_study_copy(tmp_path):
    with enter_study(shutil.copytree(RELEASED_STUDY, tmp_path / "study")):
        yield


def test_results_and_decision_open():
    assert "weekday" in run_command(NEXT_MONDAY, "metrics").stdout
    records = sorted(Path("shops.holdout").glob("*.json"))
    assert run_command(NEXT_MONDAY, "holdout", "--model", "weekday").exit_code == 0
    assert sorted(Path("shops.holdout").glob("*.json")) == records


@pytest.mark.parametrize("origin", ["2024-02-12", "2024-02-26", "2024-03-04"])
def test_replay_matches_backtested_and_issued_forecasts(origin):
    result = run_command(NEXT_MONDAY, "replay", "--origin", origin)
    assert result.exit_code == 0, result.output


def test_next_run_serves_approved_model_and_continues_ledger_and_outbox():
    patterns = ("out/issued/*.parquet", "shops.*/*.json", "out/store/recorded/*/*.parquet")
    contents = {file: file.read_bytes() for pattern in patterns for file in Path().glob(pattern)}
    (pending_alert,) = json.loads(Path("out/store/outbox.json").read_text())["waiting"]
    with serve_alert_receiver(200) as alerts:
        # Within the three days for which an alert is retried.
        assert run_command("2024-03-05 06:00", "run").exit_code == 0
    assert [alert["title"] for alert in alerts] == [pending_alert["title"]]

    assert run_command(NEXT_MONDAY, "run").exit_code == 0
    forecasts = pd.read_parquet(NEXT_FORECAST)
    mondays = pd.read_csv("sales.csv").query("shop == 'a'")["units"].iloc[-21::7]
    assert set(forecasts["model"]) == {"weekday"}
    assert forecasts["forecast"].iloc[0] == pytest.approx(1.01 * mondays.mean() + OFFSET)
    assert {file: file.read_bytes() for file in contents} == contents
    first, *_, last = (
        json.loads(file.read_text())["models"]
        for file in sorted(Path("shops.ledger").glob("*.json"))
    )
    assert last["weekday"]["candidate"] == first["weekday"]["candidate"]
    assert json.loads(Path("out/summary.json").read_text())["candidates_tried"] == 1


def test_changed_variable_ends_approval(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SHOPS_OFFSET", "2")
        run_command(NEXT_MONDAY, "run")
    assert set(pd.read_parquet(NEXT_FORECAST)["model"]) == {"latest"}
