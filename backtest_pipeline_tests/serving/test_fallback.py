"""A forecast is issued whenever the target is readable, and hung work times out."""

import shutil
import sqlite3
import time
from contextlib import closing

import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.models.registry import LAST_RESORT
from backtest_pipeline.run import Run
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    LIVE,
    approve_model,
    invoke_cli,
    issue_forecast,
    read_alerts,
    read_issued_forecast,
    travel_to,
    write_study,
)

NOW, KEY = "2024-04-15 06:01", "2024-04-15T0600"
NAIVE = {"naive": shops.NAIVE}
ONE_ORIGIN = LIVE | {"from": "2024-04-15"}
INFINITE_QUERY = (
    "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n"
)


def build_ridge_with_column(column):
    return shops.RIDGE | {"features": {"recent_means": [7], "columns": [column]}}


@pytest.mark.parametrize(
    "candidate",
    [build_ridge_with_column("sales.discount"), shops.RIDGE | {"training": {"min": "5 years"}}],
    ids=["a column that the target lacks", "more history than there is"],
)
def test_a_candidate_that_cannot_run_blocks_no_serving_model(candidate, tmp_path):
    models = NAIVE | {"weekly": {"seasonal_naive": 14}, "idea": candidate}
    approve_model(file := write_study(tmp_path, models=models, origins=ONE_ORIGIN), "weekly")
    (new_issue,) = issue_forecast(file, NOW)
    assert (new_issue.models, new_issue.withheld, new_issue.doubts) == ({"weekly": 3}, None, [])
    assert invoke_cli("replay", file, "--origin", KEY, "--out", tmp_path / "out").exit_code == 0


def test_an_unreadable_source_affects_only_the_models_that_need_it(tmp_path):
    approve_model(file := write_study(tmp_path, origins=ONE_ORIGIN, sum_over=7), "ridge")
    (tmp_path / "weather.parquet").write_text("half a file")
    (new_issue,) = issue_forecast(file, NOW)
    assert '"naive" stands in. "ridge" cannot run: weather.parquet' in new_issue.withheld
    assert read_issued_forecast(tmp_path, KEY)["fallback"].all()
    assert len(read_issued_forecast(tmp_path, f"totals/{KEY}")) == 3
    assert invoke_cli("replay", file, "--origin", KEY, "--out", tmp_path / "out").exit_code == 0


def test_the_last_resort_needs_neither_the_conditions_nor_the_first_origins_data(tmp_path):
    tables = shops.make_frames()
    tables["sales"] = tables["sales"].query("date >= '2024-04-03'")
    file = write_study(tmp_path, tables, models=NAIVE, exclude={"weather.rain": 0})
    (tmp_path / "weather.parquet").unlink()
    assert issue_forecast(file, NOW)[0].models == {LAST_RESORT: 3}


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ("time.sleep(60)", "did not finish within"),
        ("os._exit(9)", "exit status 9"),
        ("1 / 0", "Zero"),
    ],
)
def test_no_fault_outside_a_fit_blocks_the_baseline(fault, expected_text, tmp_path, monkeypatch):
    real = Backtest.generate_forecasts

    def forecasts(self, origins):
        if self.models == ["weekly"]:
            exec(f"import os, time; {fault}")
        return real(self, origins)

    monkeypatch.setattr(Backtest, "generate_forecasts", forecasts)
    models, live = NAIVE | {"weekly": {"seasonal_naive": 14}}, {"timeout": "16 seconds"}
    approve_model(
        file := write_study(tmp_path, models=models, origins=ONE_ORIGIN, live=live), "weekly"
    )
    (new_issue,) = issue_forecast(file, NOW)
    assert (new_issue.models, expected_text in new_issue.withheld) == ({"naive": 3}, True)


def test_a_vendors_gap_is_filled_for_that_series_and_is_reported_once(tmp_path):
    tables = shops.make_frames()
    tables["weather"] = (
        tables["weather"].query("shop != 'b'").assign(rain=lambda t: 200 + t["rain"])
    )
    file = write_study(tmp_path, tables, models={"vendor": {"forecasts": "weather.rain"}})
    first, second = (issue_forecast(file, time)[0] for time in ("2024-04-08 06:01", NOW))
    assert first.models == second.models == {LAST_RESORT: 1, "vendor": 2}
    assert ("no complete forecast for b" in first.withheld, second.withheld) == (True, None)


def test_a_missed_origin_that_is_issued_from_stale_data_fails_a_check(tmp_path):
    tables = shops.make_frames()
    held_up = tables["sales"]["reported"].between("2024-04-03T00:00Z", "2024-04-09T00:00Z")
    tables["sales"].loc[held_up, "reported"] += pd.Timedelta(days=6)
    issue_forecast(file := write_study(tmp_path, tables, models=NAIVE), "2024-04-01 06:01")
    with travel_to("2024-04-22 06:01"):
        checks = Run(load_study(file), tmp_path / "out").get_issue_checks()
    (failed,) = [check for check in checks if not check.passed]
    assert failed.message.startswith("For Mon 2024-04-08 06:00: sales: Late")


@pytest.mark.slow
def test_it_issues_where_workers_cannot_be_forked(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKTEST_START_METHOD", "spawn")
    (new_issue,) = issue_forecast(write_study(tmp_path, models=NAIVE, origins=ONE_ORIGIN), NOW)
    assert (new_issue.models, new_issue.withheld) == ({"naive": 3}, None)


def test_no_damaged_working_file_blocks_the_next_forecast(tmp_path):
    source = {"path": "sales.parquet", "series": "shop", "time": "date", "available_after": "1 day"}
    sales = shops.make_frames()["sales"].drop(columns="reported").drop_duplicates(["shop", "date"])
    settings = {"models": NAIVE, "sources": {"sales": source}, "features": None}
    issue_forecast(file := write_study(tmp_path, {"sales": sales}, **settings), "2024-04-08 06:01")
    for stored_file in (tmp_path / "out").rglob("*.*"):
        stored_file.write_bytes(bytes(9))
    shutil.rmtree(tmp_path / "out/store/cache")
    (tmp_path / "out/store/cache").touch()
    (new_issue,) = issue_forecast(file, NOW)
    assert (new_issue.key, new_issue.models, "is damaged" in new_issue.withheld) == (
        KEY,
        {LAST_RESORT: 3},
        True,
    )
    assert read_issued_forecast(tmp_path, KEY)["forecast"].count() == 21


def test_a_query_that_hangs_is_ended_and_is_waited_for_once(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "empty.db")):
        monkeypatch.setenv("WAREHOUSE", f"sqlite:///{tmp_path}/empty.db")
    sources = shops.make_settings()["sources"]
    sources["weather"] |= {"path": None, "query": INFINITE_QUERY, "url_env": "WAREHOUSE"}
    file = write_study(tmp_path, sources=sources, origins=ONE_ORIGIN)
    approve_model(file, "ridge")
    sources["weather"]["timeout"] = "1 second"
    with travel_to(NOW):
        run = Run(
            load_study(write_study(tmp_path, sources=sources, origins=ONE_ORIGIN)), tmp_path / "out"
        )
        assert (
            'the query of "weather" did not finish within 1 second'
            in run.issue_forecasts()[0].withheld
        )
    began = time.monotonic()
    with pytest.raises(InputError, match="raise the source's `timeout`"):
        run.source_loader.read_source("weather")
    assert time.monotonic() - began < 1


@pytest.mark.slow
def test_a_run_that_hangs_is_ended_and_alerts_and_its_forecast_is_out(tmp_path):
    (tmp_path / "stuck.py").write_text("import time\ndef worst(actual, forecast): time.sleep(600)")
    settings = {"metrics": {"worst": "stuck:worst"}, "live": {"timeout": "20 seconds"}}
    with travel_to(NOW):
        completed = invoke_cli(
            "run", write_study(tmp_path, models=NAIVE, **settings), "--out", tmp_path / "out"
        )
    assert (completed.exit_code, "ended after 20 seconds" in completed.stderr) == (2, True)
    (alert,) = read_alerts(tmp_path)
    assert "ended after 20 seconds" in alert["body"]
    assert set(read_issued_forecast(tmp_path, KEY)["model"]) == {"naive"}


def test_without_dagsters_database_the_forecast_is_issued_and_one_alert_says_all(tmp_path):
    file = write_study(tmp_path, models={"mine": {"function": "gone:forecast"}})
    (history := tmp_path / "out/dagster/history").mkdir(parents=True)
    (history / "runs.db").write_text("not a database" * 100)
    with travel_to(NOW):
        ends = [invoke_cli("run", file, "--out", tmp_path / "out") for _ in range(2)]
    assert [(end.exit_code, "out/dagster: Dagster" in end.stderr) for end in ends] == [
        (2, True)
    ] * 2
    assert set(read_issued_forecast(tmp_path, KEY)["model"]) == {LAST_RESORT}
    (alert,) = read_alerts(tmp_path)
    assert "not a database" in alert["body"] and "gone:forecast" in alert["body"]


@pytest.mark.slow
def test_what_is_issued_is_the_backtests_though_a_candidate_moves_the_refits(tmp_path):
    models = {"ridge": shops.RIDGE | {"refit_every": 2}}
    models["late"] = shops.RIDGE | {"training": {"min": "14 weeks"}}
    issue_forecast(file := write_study(tmp_path, models=models), NOW)
    with travel_to(NOW):
        rows = run_backtest(file, audit=False).forecasts.query("model == 'ridge'")
    assert rows["origin"].nunique() == 2
    assert (
        read_issued_forecast(tmp_path, KEY)["forecast"].tolist()
        == rows["forecast"].tail(21).tolist()
    )


def test_a_plan_that_stops_a_day_short_marks_the_issue_stale(tmp_path):
    days = pd.date_range("2024-01-01", "2024-04-20")
    tables = shops.make_frames() | {"prices": pd.DataFrame({"date": days, "price": 2.0})}
    prices = {"path": "prices.parquet", "time": "date", "available": "always"}
    sources = shops.make_settings()["sources"] | {"prices": prices}
    file = write_study(tmp_path, tables, models=NAIVE, sources=sources)
    first, second = (issue_forecast(file, time)[0] for time in ("2024-04-08 06:01", NOW))
    assert (first.stale, "stops at 2024-04-20" in second.stale["prices"]) == ({}, True)
    assert read_issued_forecast(tmp_path, KEY)["stale"].all()
