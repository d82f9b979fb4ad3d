"""Calendar and holiday features."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features, load_holiday_calendar
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.features.rows import Feature, Kind, Rows

# For each term: its accessor and its cycle length.
_TERMS: dict[str, tuple[Callable[[pd.DatetimeIndex], pd.Index], float]] = {
    "minute": (lambda times: times.minute, 60),
    "hour": (lambda times: times.hour, 24),
    "weekday": (lambda times: times.day_of_week, 7),
    "weekend": (lambda times: times.day_of_week >= 5, 2),
    "day": (lambda times: times.day, 31),
    "day_of_year": (lambda times: times.day_of_year, 365.25),
    "week": (lambda times: times.isocalendar().week, 52.18),
    "month": (lambda times: times.month, 12),
    "quarter": (lambda times: times.quarter, 4),
    "year": (lambda times: times.year, np.inf),
}
_CATEGORICAL_TERMS = {"minute", "hour", "weekday", "month", "quarter"}


def build_calendar_features(grid: PeriodGrid, rows: Rows, config: Features) -> dict[str, Feature]:
    period_index, periods = pd.factorize(rows.periods)
    return {
        name: feature[period_index]
        for name, feature in _build_period_features(grid, periods, config).items()
    }


def _build_period_features(
    grid: PeriodGrid, periods: np.ndarray, config: Features
) -> dict[str, Feature]:
    times = grid.to_wall_clock(periods)
    columns: dict[str, tuple[Kind, np.ndarray]] = {}
    for term in config.calendar:
        columns[term] = (
            "category" if term in _CATEGORICAL_TERMS else "number",
            _TERMS[term][0](times),
        )
    for term in config.cyclic:
        get_term_values, cycle = _TERMS[term]
        angle = 2 * np.pi * np.asarray(get_term_values(times), dtype=float) / cycle
        columns |= {
            f"{term}_sin": ("number", np.sin(angle)),
            f"{term}_cos": ("number", np.cos(angle)),
        }
    if config.trend:
        columns["trend"] = "number", periods
    if config.holidays:
        columns["holiday"] = "number", count_holidays(grid, periods, config.holidays)
        columns |= _build_holiday_name_features(grid, periods, config.holidays)
        if grid.step.seconds <= 86_400:
            for name, days in {
                "holiday_next": 1,
                "holiday_before": -1,
                "holiday_last_week": -7,
            }.items():
                columns[name] = "number", count_holidays(grid, periods, config.holidays, days)
    return {
        name: Feature(kind, np.asarray(values, np.int8 if name in _CATEGORICAL_TERMS else float))
        if values.dtype != object
        else Feature(kind, values)
        for name, (kind, values) in columns.items()
    }


def count_holidays(
    grid: PeriodGrid, periods: np.ndarray, calendar_code: str, shift_days: int = 0
) -> np.ndarray:
    """Return the number of holidays in each of `periods`, shifted forward by `shift_days`."""
    start_days, end_days = (
        days + np.timedelta64(shift_days, "D") for days in _get_day_ranges(grid, periods)
    )
    days, _ = _list_nearby_holidays(start_days, calendar_code)
    return np.searchsorted(days, end_days) - np.searchsorted(days, start_days)


def _build_holiday_name_features(
    grid: PeriodGrid, periods: np.ndarray, calendar_code: str
) -> dict[str, tuple[Kind, np.ndarray]]:
    """Return categorical features naming the holiday in each period and in the adjacent weeks."""
    start_days, end_days = _get_day_ranges(grid, periods)
    days, names = _list_nearby_holidays(start_days, calendar_code)
    week = np.timedelta64(7, "D")

    def find_holiday_names(
        since: np.ndarray, until: np.ndarray, last: bool = False
    ) -> tuple[Kind, np.ndarray]:
        start, end = days.searchsorted(since), days.searchsorted(until)
        holiday_names = np.array([*names, None], dtype=object)[
            np.where(start < end, end - 1 if last else start, -1)
        ]
        return "category", holiday_names

    columns = {"holiday_name": find_holiday_names(start_days, end_days)}
    if grid.step.seconds <= 7 * 86_400:
        columns["holiday_coming"] = find_holiday_names(end_days, end_days + week)
        columns["holiday_past"] = find_holiday_names(start_days - week, start_days, last=True)
    return columns


def _get_day_ranges(grid: PeriodGrid, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each period's first day, and the day after its last day."""
    start_days = grid.to_wall_clock(periods).values.astype("M8[D]")
    if grid.is_sub_daily:
        return start_days, start_days + np.timedelta64(1, "D")
    return start_days, grid.to_wall_clock(periods + 1).values.astype("M8[D]")


def _list_nearby_holidays(days: np.ndarray, calendar_code: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the dates and names of the holidays in the years of `days` and the adjacent years."""
    years = np.unique(days.astype("M8[Y]").astype(int) + 1970)
    yearly_holidays = [
        _load_holidays(calendar_code, int(year))
        for year in np.unique([years - 1, years, years + 1])
    ]
    dates, names = map(np.concatenate, zip(*yearly_holidays, strict=True))
    return dates, names


@lru_cache(maxsize=1024)
def _load_holidays(calendar_code: str, year: int) -> tuple[np.ndarray, np.ndarray]:
    calendar = load_holiday_calendar(calendar_code, (year,))
    dates = sorted(day for day in calendar if day.year == year)
    return np.array(dates, dtype="M8[D]"), np.array([calendar[day] for day in dates], dtype=object)
