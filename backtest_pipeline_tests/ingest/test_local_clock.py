"""Lags of whole days on sub-daily periods follow the local clock."""

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.history.labels import Labels
from backtest_pipeline_tests import shops

TRANSITIONS = [
    ("Europe/Berlin", "2024-03-31", "1 hour"),
    ("Europe/Berlin", "2024-10-27", "15 minutes"),
    ("America/Santiago", "2024-04-07", "1 hour"),  # at midnight
    ("Australia/Lord_Howe", "2024-10-06", "30 minutes"),  # by half an hour
    ("Asia/Kolkata", "2024-03-31", "1 hour"),  # none
]


def make_periods_around(zone, day, step):
    grid = PeriodGrid.from_frequency(Duration.parse_length(step), zone, None)
    periods_per_day = 86_400 // grid.step.count
    periods = grid.locate_instant(pd.Timestamp(day, tz="UTC")) + np.arange(
        -4 * periods_per_day, 4 * periods_per_day
    )
    return grid, periods_per_day, periods


@pytest.mark.parametrize("days", [1, 2])
@pytest.mark.parametrize(("zone", "day", "step"), TRANSITIONS)
def test_a_seasonal_lag_is_the_newest_value_at_that_time_of_day(zone, day, step, days):
    grid, periods_per_day, periods = make_periods_around(zone, day, step)
    wall = grid.to_wall_clock(periods).to_numpy()
    lag_counts = (wall[:, None] - wall) / np.timedelta64(days, "D")
    in_phase, has_value = (lag_counts >= 1) & (lag_counts % 1 == 0), np.arange(len(periods)) % 7 > 0
    for end in range(3 * periods_per_day, 5 * periods_per_day):
        known = np.flatnonzero(has_value[:end])
        labels = Labels.from_columns(0 * known, periods[known], 1.0 * known, known, grid)
        actual = labels.find_seasonal_lag(0 * periods, periods, days * periods_per_day)
        expected = np.where(in_phase[:, known], np.arange(len(known)), -1).max(axis=1)
        assert actual.tolist() == expected.tolist()


def test_other_lags_count_elapsed_periods_and_a_skipped_hour_uses_the_previous_one():
    grid, _, periods = make_periods_around(*TRANSITIONS[0])
    hours = grid.to_wall_clock(periods).hour.to_numpy(float)
    labels = Labels.from_columns(0 * periods, periods, hours, periods, grid)
    april = periods[grid.to_wall_clock(periods) >= "2024-04-01"][:4]
    assert labels.get_cells(labels.find_lag(0 * april, april, 24))[0].tolist() == [0, 1, 1, 3]
    assert labels.get_cells(labels.find_seasonal_lag(0 * april, april, 25))[0].tolist() == [
        22,
        23,
        0,
        1,
    ]


@pytest.mark.parametrize("origin", ["2024-04-02", "2024-10-26", "2024-10-29"])
def test_office_hours_are_forecast_by_the_local_clock(origin):
    hours = pd.date_range(end=pd.Timestamp(origin, tz="Europe/Berlin"), periods=800, freq="h")
    hours = hours + pd.Timedelta(days=3)
    frame = shops.make_counting_series(hours).assign(
        y=np.where((hours.hour >= 8) & (hours.hour < 17), 100, 20)
    )
    models = {"naive": {"seasonal_naive": 168}, "ridge": shops.RIDGE}
    models |= {name: {"method": name} for name in ("ets", "theta")}
    study = shops.make_single_source_study(
        "1 hour", [f"{origin} 00:30"], 48, timezone="Europe/Berlin", models=models
    )
    rows = run_backtest(study, sources={"y": frame}, audit=False, workers=1).forecasts
    assert (rows["forecast"] - rows["actual"]).abs().max() < 8  # an hour off, it is 80
