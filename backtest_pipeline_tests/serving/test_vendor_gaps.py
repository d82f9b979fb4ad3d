"""A vendor's forecasts serve, and some of them are missing."""

import pandas as pd
import pytest

from backtest_pipeline.models.registry import LAST_RESORT
from backtest_pipeline.serving import candidate_forecast
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    approve_model,
    invoke_cli,
    issue_forecast,
    read_issued_forecast,
    travel_to,
    write_study,
)

VENDOR = {"vendor": {"forecasts": "weather.rain"}}
NOW, KEY = "2024-04-15 06:01", "2024-04-15T0600"
SUNDAY_OF_B = "shop == 'b' and date >= '2024-04-21'"


def build_tables_with_gaps(rows):
    """Return tables whose vendor source, the weather, has null forecasts where `rows` holds."""
    tables = shops.make_frames()
    plans = tables["weather"].assign(rain=lambda t: 200 + t["rain"], note=1.0)
    return tables | {"weather": plans.assign(rain=plans["rain"].mask(plans.eval(rows)))}


@pytest.mark.parametrize("approved", [False, True])
def test_no_row_that_was_filled_is_issued_under_the_vendors_name(approved, tmp_path):
    models = {"naive": shops.NAIVE} | VENDOR if approved else VENDOR
    file = write_study(tmp_path, build_tables_with_gaps(SUNDAY_OF_B), models=models)
    if approved:
        approve_model(file, "vendor")
    issue_forecast(file, NOW)
    rows = read_issued_forecast(tmp_path, KEY)[["series", "model", "fallback"]].drop_duplicates()
    assert rows.to_numpy().tolist() == [
        ["a", "vendor", False],
        ["b", "naive" if approved else LAST_RESORT, True],
        ["c", "vendor", False],
    ]


def test_a_gap_that_no_model_can_take_over_is_suspect(tmp_path, monkeypatch):
    monkeypatch.setattr(candidate_forecast, "_build_last_resort_candidate", lambda *_: 1 / 0)
    issue_forecast(write_study(tmp_path, build_tables_with_gaps(SUNDAY_OF_B), models=VENDOR), NOW)
    assert set(read_issued_forecast(tmp_path, KEY).query("suspect")["series"]) == {"b"}


def test_a_new_gap_is_reported_also_after_a_week_of_fallback_for_another_cause(tmp_path):
    file = write_study(tmp_path, build_tables_with_gaps(SUNDAY_OF_B), models=VENDOR)
    away = (tmp_path / "weather.parquet").rename(tmp_path / "away")
    assert issue_forecast(file, "2024-04-08 06:01")[0].models == {LAST_RESORT: 3}
    away.rename(tmp_path / "weather.parquet")
    assert "no complete forecast for b" in issue_forecast(file, NOW)[0].withheld


def test_an_ensemble_that_has_lost_its_vendor_is_suspect(tmp_path):
    models = {"naive": shops.NAIVE, "both": {"ensemble": ["naive", "vendor"]}} | VENDOR
    approve_model(
        file := write_study(
            tmp_path, build_tables_with_gaps("date >= '2024-04-15'"), models=models
        ),
        "both",
    )
    first, second = (issue_forecast(file, time)[0] for time in ("2024-04-08 06:01", NOW))
    assert (first.doubts, second.models) == ([], {"both": 3})
    assert (
        "weather.rain came empty" in second.doubts[0]
        and read_issued_forecast(tmp_path, KEY)["suspect"].all()
    )


def test_a_forecast_on_request_warns_of_the_rows_that_were_missed(tmp_path):
    file, output = (
        write_study(tmp_path, build_tables_with_gaps(SUNDAY_OF_B), models=VENDOR),
        tmp_path / "next.csv",
    )
    with travel_to(NOW):
        completed = invoke_cli("forecast", file, "--model", "vendor", "--at", KEY, "-o", output)
    assert (completed.exit_code, pd.read_csv(output)["fallback"].sum()) == (0, 1)
    assert 'Warning: "vendor" had issued no forecast for 1 of 21 rows' in completed.stdout


@pytest.mark.parametrize(("factor", "expected_text"), [(0.001, "the usual range"), (-1, "zero")])
def test_an_ensemble_does_not_hide_a_vendors_wrong_units_or_sign(factor, expected_text, tmp_path):
    tables = shops.make_frames()
    plans = tables["weather"]
    plans["rain"] = plans["shop"].map({"a": 100.0, "b": 300.0, "c": 900.0})
    plans.loc[plans["date"] >= "2024-04-15", "rain"] *= factor
    models = {"naive": shops.NAIVE, "both": {"ensemble": ["naive", "vendor"]}} | VENDOR
    approve_model(file := write_study(tmp_path, tables, models=models), "both")
    first, second = (issue_forecast(file, time)[0] for time in ("2024-04-08 06:01", NOW))
    assert first.doubts == [] and read_issued_forecast(tmp_path, KEY)["suspect"].all()
    assert f'The member "vendor" is far below {expected_text} for a, b and c' in second.doubts[-1]


def test_a_week_of_zeros_in_the_target_warns_though_the_forecast_looks_normal(tmp_path):
    tables = build_tables_with_gaps("date < '2024-01-01'")
    sales = tables["sales"]
    sales.loc[sales["reported"] > "2024-04-08T06:00Z", "sales"] = 0
    (new_issue,) = issue_forecast(write_study(tmp_path, tables, models=VENDOR), NOW)
    assert [doubt[:30] for doubt in new_issue.doubts] == ["Every new value of sales.sales"]
