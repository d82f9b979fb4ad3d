"""Operations on a source's rows, order and times that avoid needless copies and sorts."""

from typing import Any

import numpy as np
import pandas as pd

_NEW_PERIOD_COUNT = 32
# Strict enough not to match an article number.
_DATE_PATTERN = r"(1[6-9]|2[01])\d\d-(0[1-9]|1[0-2])(?!\d)|\d\d?[./]\d\d?[./]\d{4}"


def to_ordinals(column: pd.Series) -> np.ndarray:
    """Return integers that sort as `column` does."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array.codes
    if isinstance(column.array, pd.arrays.DatetimeArray):
        return column.array.asi8
    return pd.factorize(column, sort=True)[0]


def to_column_time_zone(column: pd.Series, instant: pd.Timestamp) -> pd.Timestamp:
    """Return `instant` in the zone of `column`. A naive column is in the instant's zone."""
    zone = column.dt.tz
    if zone is not None and instant.tz is not None:
        return instant.tz_convert(zone)
    return instant.tz_localize(zone)


def is_time(column: pd.Series) -> bool:
    return isinstance(column.array, pd.arrays.DatetimeArray)


def with_columns(frame: pd.DataFrame, columns: dict[Any, Any]) -> pd.DataFrame:
    """Return `frame` with `columns` replaced. The other columns share its memory."""
    result = frame.copy(deep=False)
    for name, values in columns.items():
        result[name] = pd.Series(values, index=frame.index, dtype=values.dtype, copy=False)
    return result


def take_rows(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Return the rows that positions or a mask select, renumbered unless the index holds labels."""
    columns = {
        name: pd.Series(column.array[rows], dtype=column.dtype, copy=False)
        for name, column in frame.items()
    }
    taken = pd.DataFrame(columns, copy=False)
    has_default_index = frame.index.name is None and frame.index.dtype.kind in "iu"
    return taken if has_default_index else taken.set_axis(frame.index[rows])


def extend_periods(times: pd.DatetimeIndex, origin: pd.Timestamp) -> np.ndarray | None:
    """Return the sorted, distinct `times` from `origin` on, continued past their end."""
    if len(times) < 3:
        return None
    start = times[max((times <= origin).sum() - 1, 0)]
    step = infer_period_length(times)
    if isinstance(step, pd.Timedelta) or start.tz is None:
        return pd.date_range(start, periods=_NEW_PERIOD_COUNT, freq=step, unit=times.unit).asi8
    days = pd.date_range(
        start.tz_localize(None), periods=_NEW_PERIOD_COUNT, freq=step, unit=times.unit
    )
    return days.tz_localize(start.tz, ambiguous="NaT", nonexistent="NaT").dropna().asi8


def infer_period_length(times: pd.DatetimeIndex) -> pd.Timedelta | pd.offsets.BaseOffset:
    """Return the smallest step between sorted, distinct `times`. Days and months follow the
    calendar.
    """
    step = (times[1:] - times[:-1]).min()
    days = round(step / pd.Timedelta(days=1))
    if days >= 28 and (times.is_month_start.all() or times.is_month_end.all()):
        month = pd.offsets.MonthBegin if times.is_month_start.all() else pd.offsets.MonthEnd
        return month(round(days / 30.4))
    return pd.offsets.Day(days) if step >= pd.Timedelta(hours=23) and times.tz else step


def is_sorted(frame: pd.DataFrame, names: list[str]) -> bool:
    tied = np.ones(max(len(frame) - 1, 0), bool)
    for name in names:
        values = to_ordinals(frame[name])
        if (tied & (values[1:] < values[:-1])).any():
            return False
        tied &= values[1:] == values[:-1]
    return True


def compute_sort_order(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    return np.lexsort([to_ordinals(frame[name]) for name in reversed(names)])


def contains_times(column: pd.Series) -> bool:
    """Return whether `column` holds times: as datetimes, text or Python dates."""
    first = column.head(100).dropna().head(1).astype(str)
    return is_time(column) or bool(first.str.match(_DATE_PATTERN).any())
