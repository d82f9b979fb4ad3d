"""Forecasts at edge-case frequencies, time zones and data shapes."""

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops

MODELS = {"naive": {"seasonal_naive": 1}, "ridge": shops.RIDGE}


def run_model(study, frame, model="naive"):
    result = run_backtest(study, sources={"y": frame})
    assert result.ok, result.failed_folds
    return result.forecasts.query("model == @model")


@pytest.mark.parametrize(("day", "quarters"), [("2024-03-31", 92), ("2024-10-27", 100)])
def test_quarter_hours_are_true_instants_across_a_clock_change(day, quarters):
    zone = "Europe/Berlin"
    times = pd.date_range(
        pd.Timestamp(day, tz=zone) - pd.Timedelta(days=5), periods=800, freq="15min"
    )
    study = shops.make_single_source_study(
        "15 minutes", [f"{day} 00:01"], 104, timezone=zone, models=MODELS
    )
    rows = run_model(study, shops.make_counting_series(times))
    assert (rows["event_time"].dt.strftime("%Y-%m-%d") == day).sum() == quarters
    assert rows["actual"].tolist() == list(range(480, 584))
    assert set(rows["forecast"]) == {479}


@pytest.mark.parametrize(
    ("start", "first"), [("2024-01-01 00:00", "06:00"), ("2024-01-01 00:30", "05:30")]
)
def test_hours_in_kolkata_follow_the_targets_own_grid(start, first):
    times = pd.date_range(start, periods=200, freq="h", tz="Asia/Kolkata")
    study = shops.make_single_source_study(
        "1 hour", ["2024-01-05 06:10"], 2, timezone="Asia/Kolkata", models=MODELS
    )
    row = run_model(study, shops.make_counting_series(times)).iloc[0]
    assert f"{row['event_time']:%H:%M}" == first
    assert row["forecast"] == row["actual"] - 1


@pytest.mark.parametrize(
    ("freq", "dates"), [("MS", ["2024-02-01", "2024-03-01"]), ("ME", ["2024-02-29", "2024-03-31"])]
)
def test_months_across_a_leap_year_are_dated_as_the_source_dates_them(freq, dates):
    frame = shops.make_counting_series(pd.date_range("2020-01-01", periods=60, freq=freq))
    models = MODELS | {"naive": {"seasonal_naive": 12}}
    rows = run_model(
        shops.make_single_source_study("1 month", ["2024-02-10"], 2, models=models), frame
    )
    assert rows["event_time"].dt.strftime("%Y-%m-%d").tolist() == dates
    assert rows[["forecast", "actual"]].values.tolist() == [[37, 49], [38, 50]]


def test_a_week_dated_by_its_saturday_contains_the_monday_before():
    frame = shops.make_counting_series(pd.date_range("2024-01-06", periods=20, freq="7D"))
    row = run_model(
        shops.make_single_source_study("1 week", ["2024-03-04 06:00"], 1, source={"dated": "end"}),
        frame,
    ).iloc[0]
    assert (f"{row['event_time']:%m-%d}", row["actual"], row["forecast"]) == ("03-09", 9, 8)


@pytest.mark.parametrize(("lead", "actuals"), [(2, [42, 43]), (-2, [38, 39])])
def test_lead_moves_horizon_1(lead, actuals):
    frame = shops.make_counting_series(pd.date_range("2024-01-01", periods=60))
    study = shops.make_single_source_study(
        "1 day", ["2024-02-10 06:00"], 2, "2 days", lead=lead, models=MODELS
    )
    rows = run_model(study, frame)
    assert (rows["actual"].tolist(), rows["forecast"].tolist()) == (actuals, [37, 37])


def test_a_finer_target_is_summed_and_a_partly_known_day_is_no_label():
    frame = shops.make_counting_series(
        pd.date_range("2024-01-01", periods=24 * 20, freq="h")
    ).assign(y=1.0)
    study = shops.make_single_source_study(
        "1 day", ["2024-01-15 12:00"], 1, source={"aggregate": "sum"}
    )
    assert run_model(study, frame)[["forecast", "actual"]].values.tolist() == [[24, 24]]


def test_shuffled_rows_give_the_same_forecasts():
    frames = shops.make_frames()
    shuffled = {name: frame.sample(frac=1, random_state=0) for name, frame in frames.items()}
    one, other = (
        run_backtest(shops.make_study(), sources=s, audit=False) for s in (frames, shuffled)
    )
    pd.testing.assert_frame_equal(one.forecasts, other.forecasts)


def test_thirty_points_scattered_over_seven_years_are_forecast():
    days = np.sort(np.random.default_rng(0).choice(7 * 365, 30, replace=False))
    frame = shops.make_counting_series(pd.Timestamp("2017-01-01") + pd.to_timedelta(days, unit="D"))
    study = shops.make_single_source_study(
        "1 day", ["2024-01-08 06:00"], 7, models=MODELS | {"naive": shops.NAIVE}
    )
    latest = frame.groupby(frame["t"].dt.day_of_week)["y"].max().reindex(range(7), fill_value=29)
    assert run_model(study, frame)["forecast"].tolist() == latest.tolist()


@pytest.mark.parametrize("others", [0, 1])
def test_an_all_zero_series_is_forecast_as_zero(others):
    days = pd.date_range("2024-01-01", periods=90)
    frame = pd.concat(
        [
            shops.make_counting_series(days, "a").assign(y=0.0),
            *[shops.make_counting_series(days, "b")] * others,
        ]
    )
    study = shops.make_single_source_study(
        "1 day", ["2024-03-18 06:00"], 7, models=MODELS, quantiles=[0.1, 0.9]
    )
    rows = run_model(study, frame, "ridge").query("series == 'a'")
    assert (rows[["forecast", "q0.1", "q0.9"]] == 0).all(axis=None)


def test_stray_dates_far_away_change_no_forecast():
    days = pd.date_range("2024-01-01", periods=2000, freq="h", unit="us")
    stray = pd.DataFrame({"s": "a", "t": [pd.Timestamp("2999-01-01").as_unit("us")], "y": 5.0})
    study = shops.make_single_source_study("1 hour", ["2024-03-01 06:00"], 24, models=MODELS)
    clean, dirty = (
        shops.make_counting_series(days),
        pd.concat([shops.make_counting_series(days), stray]),
    )
    pd.testing.assert_frame_equal(
        run_model(study, clean, "ridge"), run_model(study, dirty, "ridge")
    )


def test_a_category_first_seen_after_the_origin_changes_nothing_before():
    frames = shops.make_frames()
    weather = frames["weather"].assign(sky=lambda w: np.where(w["rain"] > 0, "wet", "dry"))
    later = weather["issued"] >= shops.ORIGINS[0]
    study = shops.make_study(features={"recent_means": [7], "columns": ["weather.sky"]})
    original, new = (
        run_backtest(study, sources=frames | {"weather": w})
        for w in (weather, weather.assign(sky=weather["sky"].mask(later, "arctic")))
    )
    first = original.forecasts["origin"] == shops.ORIGINS[0]
    assert new.ok
    pd.testing.assert_frame_equal(original.forecasts[first], new.forecasts[first])
