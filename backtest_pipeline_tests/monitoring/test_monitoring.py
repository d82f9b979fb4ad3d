import json

import pandas as pd
import pytest

from backtest_pipeline import load_study
from backtest_pipeline.monitoring import backtest_range
from backtest_pipeline.run import Run
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import approve_model, issue_forecast, travel_to, write_study

SHOPS = tuple("abcdef")
SETTINGS = {"origins": {"every": "Monday 06:00", "from": "2024-03-04"}, "quantiles": [0.1, 0.9]}
LIVE_FROM = "2024-05-06"


def build_tables(days=175):
    """Return tables with all shops at the same scale, so that none dominates the error."""
    tables = shops.make_frames(days, SHOPS)
    tables["sales"]["sales"] /= tables["sales"]["shop"].map({s: 3**n for n, s in enumerate(SHOPS)})
    return tables


def run_monitoring(file, time):
    with travel_to(time):
        return Run(load_study(file), file.parent / "out", audit=False).monitoring


def simulate_live_period(directory, tables, final_tables=None, until="2024-05-27"):
    approve_model(file := write_study(directory, tables, **SETTINGS), "ridge")
    issue_forecast(file, f"{LIVE_FROM} 06:01")
    issue_forecast(file, f"{until} 06:01")
    write_study(directory, final_tables or tables, **SETTINGS)
    return run_monitoring(file, "2024-06-20")


def build_changed_tables(source, column, change, since=LIVE_FROM):
    tables = build_tables()
    rows = tables[source]["date"] >= since
    tables[source].loc[rows, column] = change(tables[source][rows])
    return tables


def test_normal_data_raises_no_alarm_and_the_measures_match_a_reference_loop(tmp_path):
    monitoring = simulate_live_period(tmp_path, tables := build_tables())
    assert (monitoring.cause, monitoring.finding) == (None, "No alarm up to Mon 2024-05-27 06:00.")
    assert [check.passed for check in monitoring.to_checks(None)] == [True]
    final = tables["sales"].groupby(["shop", "date"])["sales"].last()
    rows = pd.read_parquet(tmp_path / "out" / "issued" / "2024-05-13T0600.parquet")
    missed = volume = 0
    for row in rows.query("horizon == 3").itertuples():
        actual = final[row.series, row.event_time.tz_localize(None)]
        missed, volume = missed + abs(row.forecast - actual), volume + actual
    table = pd.read_parquet(tmp_path / "out" / "monitoring.parquet")
    table = table.set_index(["origin", "horizon", "measure"])["value"]
    assert table[rows["origin"][0], "3", "error"] == pytest.approx(missed / volume)
    assert not json.loads((tmp_path / "out" / "monitoring.json").read_text())["alarm"]


def test_a_feed_that_was_wrong_live_and_mended_in_the_archive_is_not_reproduced(tmp_path):
    monitoring = simulate_live_period(
        tmp_path,
        build_changed_tables("weather", "rain", lambda rows: -rows["rain"]),
        build_tables(),
    )
    assert monitoring.cause == "not_reproduced"
    assert [check.passed for check in monitoring.to_checks(None)] == [False]


def test_nothing_passes_before_actuals_settle_or_while_the_backtest_is_too_short(tmp_path):
    issue_forecast(file := write_study(tmp_path, models={"naive": shops.NAIVE}), "2024-04-01 06:01")
    early, later = (run_monitoring(file, time) for time in ("2024-04-01 06:02", "2024-04-23"))
    assert (early.finding[:10], later.finding[:10]) == ("No actuals", "Not judged")
    assert early.to_checks(None) == later.to_checks(None) == []


def test_weather_that_comes_after_the_origin_is_late_data(tmp_path):
    late = build_changed_tables(
        "weather", "issued", lambda rows: rows["issued"] + pd.Timedelta(days=8)
    )
    monitoring = simulate_live_period(tmp_path, late)
    assert (monitoring.cause, "weather, at Mon 2024-05-27" in monitoring.finding) == (
        "late_data",
        True,
    )


def test_rain_in_other_units_is_a_shift_of_the_inputs(tmp_path):
    other_units = build_changed_tables("weather", "rain", lambda rows: 25.4 * rows["rain"] + 20)
    monitoring = simulate_live_period(
        tmp_path, other_units, until=LIVE_FROM
    )  # so severe that one origin is enough
    assert (monitoring.cause, "weather.rain differs" in monitoring.finding) == (
        "inputs_shifted",
        True,
    )


def test_sales_that_turn_erratic_are_a_new_regime(tmp_path):
    def make_erratic(rows):
        return rows["sales"] * (0.4 + 1.2 * (rows["date"].dt.day_of_year % 2))

    assert (
        simulate_live_period(tmp_path, build_changed_tables("sales", "sales", make_erratic)).cause
        == "new_regime"
    )


def test_rain_that_now_has_the_opposite_effect_hurts_only_the_model(tmp_path):
    monitoring = simulate_live_period(
        tmp_path, build_changed_tables("weather", "rain", lambda rows: -rows["rain"])
    )
    assert monitoring.cause == "model_only"
    assert "The error against the baseline over all horizons" in monitoring.finding


@pytest.mark.slow
def test_a_healthy_year_raises_at_most_one_alarm(tmp_path):
    approve_model(file := write_study(tmp_path, build_tables(days=520), **SETTINGS), "ridge")
    issue_forecast(file, f"{LIVE_FROM} 06:01")
    issue_forecast(file, "2025-04-28 06:01")
    table = run_monitoring(file, "2025-06-01").table
    weeks = table["origin"].unique()
    assert len(weeks) == 52 and table["usual"].notna().all()
    alarms = [
        len(backtest_range.select_alarms(table[table["origin"] <= week])) > 0 for week in weeks
    ]
    assert sum(alarms) <= 1
