import json

import pandas as pd
import pytest

from backtest_pipeline import load_study, run_backtest
from backtest_pipeline.launch.approval import rollback_decision
from backtest_pipeline.models.registry import LAST_RESORT
from backtest_pipeline_tests import shops, towns, user_model
from backtest_pipeline_tests.live_shops import (
    FAILING_CODE,
    LEAKING_CODE,
    LIVE,
    USER_MODEL,
    approve_model,
    invoke_cli,
    issue_forecast,
    read_issued_forecast,
    travel_to,
    write_study,
)

FIRST, SECOND, THIRD = "2024-04-08T0600", "2024-04-15T0600", "2024-04-22T0600"
NAIVE = {"naive": shops.NAIVE}


def test_the_first_run_issues_the_newest_origin_only_and_from_the_baseline(tmp_path):
    (new_issue,) = issue_forecast(write_study(tmp_path), "2024-04-08 06:01")
    assert (new_issue.key, new_issue.models, new_issue.late, new_issue.withheld) == (
        FIRST,
        {"naive": 3},
        False,
        None,
    )
    rows, sales = read_issued_forecast(tmp_path, FIRST), shops.make_frames()["sales"]
    first_report = sales.query("shop == 'a' and date >= '2024-04-01'")["sales"].iloc[0]
    assert rows["forecast"].iloc[0] == first_report
    assert f"{rows['issued_at'].iloc[0]:%H:%M}" == "06:01"


def test_each_decision_is_followed_series_by_series_and_a_rollback_too(tmp_path):
    file = write_study(tmp_path)
    approve_model(file, "ridge", "canary", ["c"])
    approve_model(file, "ridge", start="2024-02-01")
    served = [issue_forecast(file, "2024-04-08 06:01")[0].models]
    for day in ("2024-04-15", "2024-04-22"):
        rollback_decision(load_study(file))
        served.append(issue_forecast(file, f"{day} 06:01")[0].models)
    assert served == [{"ridge": 3}, {"naive": 2, "ridge": 1}, {"naive": 3}]


def test_an_issued_forecast_outlives_edits_and_is_not_issued_again_once_picked_up(tmp_path):
    file, public = write_study(tmp_path), tmp_path / "out" / "issued" / f"{FIRST}.parquet"
    issue_forecast(file, "2024-04-08 06:01")
    before = public.read_bytes()
    write_study(tmp_path, shops.make_frames(seed=1), models={"naive": {"seasonal_naive": 1}})
    assert issue_forecast(file, "2024-04-09") == []
    assert public.read_bytes() == before
    public.unlink()
    assert [new_issue.key for new_issue in issue_forecast(file, "2024-04-15 06:01")] == [SECOND]
    assert not public.exists()


def test_a_model_that_was_edited_after_its_approval_falls_back_to_the_baseline(tmp_path):
    approve_model(file := write_study(tmp_path), "ridge")
    write_study(tmp_path, models=NAIVE | {"ridge": shops.RIDGE | {"params": {"alpha": 9}}})
    (new_issue,) = issue_forecast(file, "2024-04-08 06:01")
    assert new_issue.models == {"naive": 3}
    assert '"ridge" is no longer the model that was approved' in new_issue.withheld


def test_an_approved_model_serves_with_more_allowed_files_but_not_with_other_weights(tmp_path):
    def write_study_allowing(*files):
        body = 'return float((HERE / "w.csv").read_text())'
        model = user_model.FUNCTION | {"allow_files": list(files)}
        holdout = {"from": "2024-04-08", "to": "2024-04-08"}
        gates = {"metric": "wape", "at_most": 9}
        return user_model.write_study(
            tmp_path, body, model, origins=LIVE, holdout=holdout, gates=gates
        )

    for name in ("w.csv", "other.csv"):
        (tmp_path / name).write_text("1.0")
    with travel_to("2024-04-29 06:01"):
        assert towns.evaluate_holdout(write_study_allowing("w.csv"), "mine").decision == "launch"
    (new_issue,) = issue_forecast(
        file := write_study_allowing("w.csv", "other.csv"), "2024-04-29 06:02"
    )
    assert new_issue.models == {"mine": 3}
    (tmp_path / "w.csv").write_text("1.2")
    (new_issue,) = issue_forecast(file, "2024-05-06 06:01")
    assert new_issue.models == {"naive": 3}
    assert "Changed: file w.csv." in new_issue.withheld


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (LEAKING_CODE, '"mine" failed no_leakage'),
        (FAILING_CODE, '"mine" failed complete'),
        ("import a_package_that_is_gone", "cannot run"),
    ],
)
def test_an_approved_model_that_fails_is_not_published(code, reason, tmp_path):
    (tmp_path / "mine.py").write_text(code)
    approve_model(file := write_study(tmp_path, models=NAIVE | {"mine": USER_MODEL}), "mine")
    (new_issue,) = issue_forecast(file, "2024-04-08 06:01")
    assert set(read_issued_forecast(tmp_path, FIRST)["model"]) == {"naive"}
    assert reason in new_issue.withheld


def test_a_baseline_that_fails_is_not_published_either(tmp_path):
    (tmp_path / "mine.py").write_text(FAILING_CODE)
    (new_issue,) = issue_forecast(
        file := write_study(tmp_path, models={"mine": USER_MODEL}), "2024-04-08 06:01"
    )
    assert new_issue.models == {LAST_RESORT: 3}
    assert invoke_cli("replay", file, "--origin", FIRST, "--out", tmp_path / "out").exit_code == 0


def test_a_series_that_has_long_been_silent_is_left_out_and_listed(tmp_path):
    tables = shops.make_frames()
    tables["sales"] = tables["sales"].query("shop != 'b' or date < '2024-03-01'")
    (new_issue,) = issue_forecast(write_study(tmp_path, tables), "2024-04-08 06:01")
    assert (new_issue.left_out, set(read_issued_forecast(tmp_path, FIRST)["series"])) == (
        ["b"],
        {"a", "c"},
    )
    (new_issue,) = issue_forecast(
        write_study(tmp_path, tables, live={"silent_after": "8 weeks"}), "2024-04-15 06:01"
    )
    assert new_issue.left_out == []


def test_the_incumbent_publishes_under_a_locked_holdout_and_no_score_of_it_shows(tmp_path):
    file, output_directory = write_study(tmp_path, holdout={"from": "2024-04-15"}), tmp_path / "out"
    for day in ("2024-04-08", "2024-04-15", "2024-04-22"):
        issue_forecast(file, f"{day} 06:01")
    with travel_to("2024-05-06 06:01"):
        assert invoke_cli("run", file, "--out", output_directory).exit_code == 0
    assert len(list((output_directory / "issued").iterdir())) == 5
    assert "actual" not in read_issued_forecast(tmp_path, THIRD)
    assert set(pd.read_parquet(output_directory / "monitoring.parquet")["origin"]) == {
        shops.ORIGINS[1]
    }


def test_a_forecast_from_a_stale_archive_is_flagged_and_the_run_exits_1(tmp_path):
    tables = shops.make_frames()
    tables["sales"] = tables["sales"].query("reported < '2024-04-11T00:00Z'")
    file, output_directory = write_study(tmp_path, tables, models=NAIVE), tmp_path / "out"
    with travel_to("2024-04-15 06:01"):
        completed = invoke_cli("run", file, "--out", output_directory)
        finished = shops.make_study(models=NAIVE)
        assert run_backtest(finished, sources=tables, audit=False).ok  # there, only a warning
    assert completed.exit_code == 1
    assert "Mon 2024-04-08, which is 5 days behind" in completed.stdout
    assert read_issued_forecast(tmp_path, SECOND)["stale"].all()
    assert not json.loads((output_directory / "summary.json").read_text())["ok"]
    (alert,) = map(json.loads, (output_directory / "alerts.jsonl").read_text().splitlines())
    assert "fresh on features failed at 2024-04-15T0600" in alert["body"]
