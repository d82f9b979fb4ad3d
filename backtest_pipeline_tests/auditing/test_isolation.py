"""What only a fresh process can show: files, state from before the call, hangs and crashes."""

import functools
import os
import sqlite3
import time
from contextlib import closing

import joblib
import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from pyarrow.parquet import read_table

from backtest_pipeline import audit
from backtest_pipeline.auditing.algorithm import ForecasterError
from backtest_pipeline.auditing.isolation import isolated_call
from backtest_pipeline.runtime.workers.start_method import can_fork
from backtest_pipeline_tests.auditing.shops import (
    ORIGIN,
    compute_mean_units,
    forecast_without_leak,
    make_sources,
    take_snapshot,
)

SALES = make_sources()["sales"]
_MEANS = {}
_MODELS = {}
_MODELS["honest"] = forecast_without_leak


def run_audit(forecaster, **options):
    return audit(forecaster, {"sales": SALES.copy()}, ORIGIN, {"sales": ["shop", "day"]}, **options)


def query_database(path):
    with closing(sqlite3.connect(path)) as connection:
        return pd.read_sql("select * from sales", connection)


def write_database(frame, path):
    with closing(sqlite3.connect(path)) as connection:
        frame.to_sql("sales", connection, if_exists="replace")


FORMATS = {
    "pandas.parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "arrow.parquet": (pd.DataFrame.to_parquet, lambda path: read_table(path).to_pandas()),
    "arrow.csv": (pd.DataFrame.to_csv, lambda path: pyarrow.csv.read_csv(path).to_pandas()),
    "sales.db": (write_database, query_database),
    "sales.json": (pd.DataFrame.to_json, pd.read_json),
}


@pytest.mark.parametrize("name", FORMATS)
def test_reading_a_data_file_is_a_bypass(name, tmp_path):
    write, read = FORMATS[name]
    write(SALES[["shop", "units"]], tmp_path / name)
    result = run_audit(
        lambda s, o: forecast_without_leak(s, o) + read(tmp_path / name)["units"].mean()
    )
    assert result.verdict == "bypass"
    assert name in result.findings[0].evidence
    assert "`allow_files`" in result.findings[0].advice


@pytest.mark.skipif(not can_fork(), reason="a connection cannot be sent to a spawned worker")
def test_a_query_on_a_connection_that_was_already_open_is_a_bypass(tmp_path):
    write_database(SALES[["units"]], tmp_path / "sales.db")
    with closing(sqlite3.connect(tmp_path / "sales.db")) as connection:
        total = "select sum(units) from sales"
        result = run_audit(
            lambda s, o: forecast_without_leak(s, o) + connection.execute(total).fetchone()[0]
        )
    assert result.verdict == "bypass"


def test_settings_allowed_files_and_files_of_its_own_are_no_bypass(tmp_path):
    (tmp_path / "settings.json").write_text('{"uplift": 1.02}')
    (tmp_path / "holidays.csv").write_text("day\n2026-12-25\n")
    SALES.to_parquet(tmp_path / "scratch.parquet")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def forecaster(sources, origin):
        take_snapshot(sources["sales"], origin).to_parquet(tmp_path / "scratch.parquet")
        write_database(pd.read_parquet(tmp_path / "scratch.parquet"), tmp_path / "scratch.db")
        uplift = pd.read_json(tmp_path / "settings.json", typ="series")["uplift"]
        holidays = pd.read_csv(tmp_path / "holidays.csv")
        return compute_mean_units(query_database(tmp_path / "scratch.db")) * uplift + len(holidays)

    assert run_audit(forecaster, allow_files=[tmp_path / "holidays.csv"]).findings == []
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_cache_on_disk_hides_no_leak_and_is_not_left_behind(tmp_path):
    def forecaster(sources, origin):
        if not (tmp_path / "cache").exists():
            (tmp_path / "cache").mkdir()
            compute_mean_units(sources["sales"]).to_pickle(tmp_path / "cache" / "levels.pkl")
        return pd.read_pickle(tmp_path / "cache" / "levels.pkl")

    assert [finding.verdict for finding in run_audit(forecaster).findings] == ["leak"]
    assert list(tmp_path.iterdir()) == []


def test_a_cache_filled_before_the_audit_hides_no_leak():
    def forecaster(sources, origin):
        mean = _MEANS.setdefault("units", sources["sales"]["units"].mean())
        return _MODELS["honest"](sources, origin) + mean

    forecaster({"sales": SALES}, ORIGIN)
    assert run_audit(forecaster).verdict == "leak"
    assert _MEANS


def test_a_file_read_by_a_memoised_function_before_the_audit_is_a_bypass(tmp_path):
    SALES.to_csv(tmp_path / "sales.csv")
    mean = functools.cache(lambda: pd.read_csv(tmp_path / "sales.csv")["units"].mean())
    mean()
    assert run_audit(lambda s, o: forecast_without_leak(s, o) + mean()).verdict == "bypass"


def test_a_frame_loaded_before_the_call_is_a_bypass_only_if_its_future_matters():
    result = run_audit(lambda s, o: forecast_without_leak(s, o) + SALES["units"].mean())
    assert result.verdict == "bypass"
    assert "(SALES)" in result.findings[0].evidence
    assert (
        run_audit(
            lambda s, o: forecast_without_leak(s, o) + compute_mean_units(take_snapshot(SALES, o))
        ).verdict
        == "clean"
    )
    assert SALES.equals(make_sources()["sales"])


@pytest.mark.parametrize("generator", [np.random, np.random.default_rng(0)], ids=["global", "held"])
def test_a_fork_does_not_make_random_draws_look_repeatable(generator):
    assert run_audit(lambda s, o: np.array([generator.random()])).verdict == "nondeterministic"


@pytest.mark.parametrize(
    ("forecaster", "message"),
    [
        (lambda s, o: s["sales"]["unit"], r"KeyError: 'unit' \(.*test_isolation.py, line \d+\)"),
        (lambda s, o: os._exit(3), r"ended its process \(exit status 3\)"),
        (lambda s, o: os.kill(os.getpid(), 9), r"ended its process \(signal 9\)"),
        (lambda s, o: None, "returned None"),
    ],
)
def test_a_failure_on_the_untouched_sources_ends_with_a_message(forecaster, message):
    with pytest.raises(ForecasterError, match=message):
        run_audit(forecaster)


def test_a_hang_ends_with_a_message():
    with pytest.raises(ForecasterError, match=r"did not finish within 0\.2 seconds"):
        run_audit(lambda s, o: time.sleep(60), timeout=0.2)


def test_a_forecaster_may_print_change_its_input_and_use_openmp_after_the_caller_has(capfd):
    from lightgbm import LGBMRegressor

    def forecaster(sources, origin):
        print("fitting")
        sources["sales"]["units"] *= 2
        units = take_snapshot(sources["sales"], origin)["units"].to_numpy(float)
        model = LGBMRegressor(n_estimators=2, n_jobs=2, verbose=-1, force_col_wise=True)
        return model.fit(units[:-1, None], units[1:]).predict(units[-3:, None])

    forecaster({"sales": SALES.copy()}, ORIGIN)
    capfd.readouterr()
    assert run_audit(forecaster, timeout=60).verdict == "clean"
    assert capfd.readouterr().out == ""


def test_a_forecaster_may_start_workers_after_the_caller_has():
    def forecaster(sources, origin):
        return joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(number) for number in (-1, -2))

    forecaster({}, ORIGIN)
    (outcome,) = isolated_call.call_in_isolation(forecaster, [{}], ORIGIN, 60)
    assert outcome.output == forecaster({}, ORIGIN) == [1, 2]


def test_a_closure_is_called_and_watched_where_there_is_no_fork(monkeypatch, tmp_path):
    monkeypatch.setenv("BACKTEST_START_METHOD", "spawn")
    monkeypatch.delattr(os, "fork")
    file = tmp_path.resolve() / "uplift.csv"
    file.write_text("2")

    def forecaster(sources, origin):
        return forecast_without_leak(sources, origin) * int(file.read_text())

    (outcome,) = isolated_call.call_in_isolation(forecaster, [{"sales": SALES}], ORIGIN, 120)
    assert outcome.output.equals(forecaster({"sales": SALES}, ORIGIN))
    assert outcome.access_log.data_files == {str(file)}
