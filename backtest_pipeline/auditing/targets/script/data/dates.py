"""The dates in a data file, an output or a variable."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.dates import DateOrder
from backtest_pipeline.ingest.parsing.times import FIRST_YEAR, read_times
from backtest_pipeline.ingest.readers.table import Table

_DATE_PATTERN = re.compile(
    r"\d{4}[-/ ]?[QWM]|\d[-/.]\d+[-/.]\d|\d{4}[-/]\d|\d/\d{4}|[A-Za-z]{3}\W+\d\d"
)
_TWO_PART_OFFSET = 100_000  # where the numbers of periods such as 2-05 begin
_PERIOD_ZERO, _DAY = np.datetime64("1000-01-01", "us"), np.timedelta64(1, "D")


@dataclass(frozen=True)
class RowTimes:
    """Each row's time as written, and in UTC where all have an offset."""

    wall: np.ndarray
    utc: np.ndarray | None = None

    def get_times(self, utc: bool) -> np.ndarray:
        return self.utc if utc and self.utc is not None else self.wall


def parse_row_times(table: Table, name: str, reference_times: np.ndarray | None = None) -> RowTimes:
    """Parse column `name`. Ambiguous dates take the order that best matches `reference_times`.

    A tie goes to the order with the most regular spacing.
    """
    if (
        reference_times is not None
        and has_numbered_periods(reference_times)
        and (numbered := _parse_numbered_periods(table, name))
    ):
        return numbered
    try:
        return _parse_times(table, name, None)
    except InputError as error:
        candidates = []
        for order in get_args(DateOrder):
            with suppress(InputError):
                candidates.append(_parse_times(table, name, order))
        if (
            not candidates
            and reference_times is None
            and (numbered := _parse_numbered_periods(table, name))
        ):
            return numbered
        if not candidates:  # the reader's hints name study keys, so drop them
            raise InputError(
                re.sub(r"(, or state| If the periods)\b.*", ".", str(error)).replace("..", ".")
            ) from None

    def score_candidate(candidate: RowTimes) -> tuple[int, float]:
        distinct = np.unique(candidate.wall)
        steps = np.diff(distinct).astype(float)
        shared = 0 if reference_times is None else int(np.isin(distinct, reference_times).sum())
        return shared, -(steps.max() / steps.min() if len(steps) else 0)

    return max(candidates, key=score_candidate)


def _parse_numbered_periods(table: Table, name: str) -> RowTimes | None:
    """Map periods such as 17, d_17 or 2-05 to days from `_PERIOD_ZERO`, or return None."""
    column = table.get_column(name)
    parts = column.to_text().str.extract(r"^[^\d]*(?:(\d)-)?(\d{1,5})$").astype(float)
    if parts[1].isna().any():
        return None
    numbers = ((_TWO_PART_OFFSET + 100 * parts[0]).fillna(0) + parts[1]).to_numpy(int)
    return RowTimes(to_period_time(numbers)[column.codes])


def to_period_time(numbers: Any) -> Any:
    return _PERIOD_ZERO + numbers * _DAY


def has_numbered_periods(times: np.ndarray) -> bool:
    return bool(times.min() < np.datetime64(str(FIRST_YEAR)))


def _parse_times(table: Table, name: str, order: DateOrder | None) -> RowTimes:
    times = read_times(table, [name], order=order)[name]
    codes = times.column.codes
    utc = (times.wall - times.offset)[codes] if times.has_offset.all() else None
    return RowTimes(times.wall[codes], utc)


def try_parse_times(
    cells: pd.Series, reference_times: np.ndarray, is_time: bool = False
) -> RowTimes | None:
    """Return the dates in `cells`, or None. Numbers are parsed only if `is_time`."""
    if cells.empty or cells.isna().any():
        return None
    if cells.dtype.kind != "M" and not is_time:
        first = cells.iloc[0]
        if not (
            hasattr(first, "isoformat") or (isinstance(first, str) and _DATE_PATTERN.search(first))
        ):
            return None
    with suppress(InputError):
        return parse_row_times(Table(pd.DataFrame({"time": cells}), ""), "time", reference_times)
    return None


def format_time(time: np.datetime64) -> str:
    if has_numbered_periods(np.array([time])):
        number = int((time - _PERIOD_ZERO) // _DAY)
        year, month = divmod(number - _TWO_PART_OFFSET, 100)
        return f"period {number}" if year < 0 else f"period {year}-{month:02}"
    return f"{pd.Timestamp(time):%a %Y-%m-%d %H:%M}".removesuffix(" 00:00")
