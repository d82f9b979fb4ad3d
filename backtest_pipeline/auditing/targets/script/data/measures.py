"""Distinguish a data file's measurement columns from those that are known ahead."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

_CODE = re.compile(
    r"(?i:(^|[\s_.])(id|code|key|sku|nbr|zip)|^(store|shop|item|product|dept|site|station))$"
    r"|[a-z](Id|ID)$"
)
_CALENDAR = (
    *("year", "quarter", "month", "day", "day_of_year", "day_of_week", "hour", "minute"),
    *("days_in_month", "is_month_start", "is_month_end"),
)


def find_non_measure_columns(
    cells: pd.DataFrame, numbers: Mapping[str, np.ndarray], times: np.ndarray
) -> dict[str, str]:
    """Return the reason for each numeric column that is not a measurement."""
    integer_columns = {
        n: v for n, v in numbers.items() if np.isfinite(v).all() and (v % 1 == 0).all()
    }
    calendar = _compute_calendar_parts(pd.DatetimeIndex(times))
    reasons = {
        n: "follows from the date" for n in numbers if _is_calendar_part(numbers[n], calendar)
    }
    reasons |= {name: "names a series" for name in integer_columns if _CODE.search(name)}
    labels = [name for name in cells if name not in numbers or name in integer_columns]
    codes = {
        name: pd.factorize(cells[name].astype(str), use_na_sentinel=False)[0] for name in labels
    }
    series = _find_series_columns(codes, pd.factorize(times, sort=True)[0])
    reasons |= {name: "names a series" for name in series if name in numbers}
    groups = _combine_codes([np.zeros(len(times), int), *(codes[name] for name in series)])
    for name in numbers.keys() - reasons.keys():
        values = pd.Series(numbers[name])
        if 2 * groups.max() < len(times) and values.groupby(groups).nunique().max() <= 1:
            reasons[name] = "never changes"
        elif name in integer_columns and len(times) > 2 and (values.diff().dropna() == 1).all():
            reasons[name] = "numbers the rows"
    return reasons


def _compute_calendar_parts(times: pd.DatetimeIndex) -> list[np.ndarray]:
    parts = [getattr(times, part) for part in _CALENDAR]
    weekday = times.day_of_week
    parts += [times.isocalendar().week, (weekday + 1) % 7, weekday > 4, weekday < 5]
    parts += [weekday == day for day in range(7)]
    parts += [times.year * 100 + times.month, pd.factorize(times, sort=True)[0]]
    return [np.asarray(part, float) for part in parts]


def _is_calendar_part(values: np.ndarray, calendar: list[np.ndarray]) -> bool:
    """Return whether `values` equals one of the `calendar` parts plus a constant."""
    varies = np.isfinite(values).all() and np.ptp(values) > 0
    return bool(varies) and any(np.ptp(values - part) == 0 for part in calendar)


def _find_series_columns(codes: dict[str, np.ndarray], periods: np.ndarray) -> list[str]:
    """Return a minimal set of columns that identify a period's rows and persist across periods."""
    persistent_columns = [name for name in codes if _is_persistent(codes[name], periods)]
    chosen: list[str] = []
    rows = periods
    while persistent_columns and rows.max() + 1 < 0.95 * len(rows):
        chosen.append(
            max(persistent_columns, key=lambda name: _combine_codes([rows, codes[name]]).max())
        )
        persistent_columns.remove(chosen[-1])
        rows = _combine_codes([rows, codes[chosen[-1]]])
    # In transaction data, quantities such as 1, 2 and 3 persist too, but identify no row.
    return chosen if rows.max() + 1 >= 0.95 * len(rows) else []


def _is_persistent(codes: np.ndarray, periods: np.ndarray) -> bool:
    """Whether its values have a row in most periods from their first to their last."""
    spans = pd.Series(periods).groupby(codes).agg(["min", "max", "nunique"])
    filled = spans["nunique"].sum()
    return filled >= 4 * len(spans) and filled > 0.6 * (spans["max"] - spans["min"] + 1).sum()


def _combine_codes(columns: list[np.ndarray]) -> np.ndarray:
    result = columns[0]
    for column in columns[1:]:
        result = pd.factorize(result.astype(np.int64) * (column.max() + 1) + column)[0]
    return result
