"""An index over one source's versions, for point-in-time lookups."""

from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.timing.periods import to_microseconds, to_tick
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.table.factorization import factorize_integers
from backtest_pipeline.ingest.table.ranges import (
    bisect_ranges,
    expand_range_indices,
    expand_ranges,
    take_with_fill,
)
from backtest_pipeline.ingest.table.source_table import ALWAYS, AVAILABLE_AT, SourceTable

MIN_AVAILABLE_AT = to_tick(ALWAYS)
END_OF_TIME = np.iinfo(np.int64).max

type Cutoff = int | np.ndarray


def is_known(available_at: np.ndarray, origin: Cutoff) -> np.ndarray:
    # Strict: a row published at the origin reaches production too late.
    return available_at < origin


def find_known_ends(
    available_at: np.ndarray, starts: np.ndarray, ends: np.ndarray, origin: Cutoff
) -> np.ndarray:
    """Return the end of the known prefix of each range of ascending `available_at`."""
    return bisect_ranges(
        starts, ends, lambda positions: is_known(available_at.take(positions), origin)
    )


class VersionedTable:
    """A `SourceTable` with the bounds of each series. Its rows are sorted already."""

    def __init__(self, source: Source, table: SourceTable) -> None:
        self.source, self.frame, self.grid = source, table.frame, table.grid
        self.available_at = to_microseconds(self.frame[AVAILABLE_AT])
        time = source.time
        self.dates = to_microseconds(self.frame[time]) if time else np.zeros_like(self.available_at)
        is_series_start = np.zeros(len(self.frame), dtype=bool)
        is_series_start[:1] = True
        for column in source.series_columns:
            codes = self.frame[column].array.codes
            is_series_start[1:] |= codes[1:] != codes[:-1]
        self.bounds = np.append(np.flatnonzero(is_series_start), len(is_series_start))
        self._columns: dict[str, Any] = {}
        self._non_default_rows: dict[tuple[str, str], np.ndarray] = {}

    def with_available_at(self, available_at: np.ndarray) -> VersionedTable:
        """Return a copy with new availability times, which must still ascend within each record."""
        other = copy(self)
        other.available_at = available_at
        for cached_name in (
            "first_available_at",
            "_first_available_at_by_series",
            "_suffix_min_available_at",
        ):
            vars(other).pop(cached_name, None)
        return other

    @cached_property
    def series(self) -> dict[str, list]:
        """The values of each series column, by series index."""
        columns = {}
        for column in self.source.series_columns:
            labels = self.frame[column].array
            columns[column] = labels.categories.to_numpy()[labels.codes[self.bounds[:-1]]].tolist()
        return columns

    def format_series_names(self, columns: list[str]) -> pd.Index:
        """Return each series' values in `columns`, joined with "/"."""
        parts = [map(str, self.series[column]) for column in columns]
        names = list(map("/".join, zip(*parts, strict=True)))
        return pd.Index(names if columns else [""] * (len(self.bounds) - 1), dtype=object)

    @cached_property
    def index(self) -> pd.Index:
        names = self.format_series_names(self.source.series_columns)
        if not names.is_unique:
            raise InputError(
                f'Two series would both be called "{names[names.duplicated()][0]}", as their '
                'columns are joined with "/". Rename one.'
            )
        return names

    @cached_property
    def first_available_at(self) -> int:

        return int(self.available_at.min(initial=END_OF_TIME))

    def has_begun(self, series: np.ndarray, origin: Cutoff) -> np.ndarray:
        """Return whether any row of each of `series` was known before `origin`."""
        return is_known(self._first_available_at_by_series[series], origin)

    @cached_property
    def _first_available_at_by_series(self) -> np.ndarray:
        return np.minimum.reduceat(self.available_at, self.bounds[:-1])

    def find_candidate_ranges(
        self, series: np.ndarray, origin: Cutoff
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the row range of each of `series`, up to its last row known before `origin`."""
        starts, ends = self._get_ranges(series)
        return starts, find_known_ends(self._suffix_min_available_at, starts, ends, origin)

    @cached_property
    def _suffix_min_available_at(self) -> np.ndarray:
        """For each row, the minimum availability time from that row to the end of its series."""
        earliest = self.available_at.copy()
        for start, end in pairwise(self.bounds.tolist()):
            reversed_view = earliest[start:end][::-1]
            np.minimum.accumulate(reversed_view, out=reversed_view)
        return earliest

    @cached_property
    def periods(self) -> np.ndarray:
        if self.grid is None:
            return self.dates
        codes, dates = factorize_integers(self.dates)
        return self.grid.to_periods(pd.DatetimeIndex(dates.view("M8[us]")))[codes]

    @cached_property
    def is_revision(self) -> np.ndarray:
        """A mask of the rows that are a later version of the preceding row's record."""
        is_same_record = np.zeros(len(self.dates), dtype=bool)
        is_same_record[1:] = self.dates[1:] == self.dates[:-1]
        is_same_record[self.bounds[:-1]] = False
        return is_same_record

    def find_known_rows(
        self, origin: Cutoff, subset: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the position within `subset` of each record's latest row known before `origin`.

        `subset` must select whole series.
        """
        known = is_known(self.available_at[subset], origin)
        known[:-1] &= ~(known[1:] & self.is_revision[subset][1:])
        return np.flatnonzero(known)

    def find_non_default_rows(self, column: str, default_value: Any, origin: int) -> np.ndarray:
        """Return the known rows whose `column` is neither missing nor `default_value`."""
        if (key := (column, repr(default_value))) not in self._non_default_rows:
            values = self.get_values(column, slice(None))
            self._non_default_rows[key] = np.flatnonzero(
                (values != default_value) & ~pd.isna(values)
            )
        rows = self._non_default_rows[key]
        return rows[is_known(self.available_at[rows], origin)]

    def join_series_rows(
        self, rows: np.ndarray, source_series: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of positions in `source_series` and `rows` that belong to the same
        series.
        """
        ranges = rows.searchsorted(self._get_ranges(source_series))
        return expand_range_indices(*ranges), expand_ranges(*ranges)

    def _get_ranges(self, series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first = self.bounds[series]
        return first, np.where(series < 0, first, self.bounds[series + 1])

    def _to_date_ticks(self, periods: np.ndarray) -> np.ndarray:
        return self.grid.to_date_ticks(periods) if self.grid else np.zeros_like(periods)

    def find_record_ranges(
        self, series: np.ndarray, periods: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and end row of the versions of each (series, period)."""
        dates, ranges = self._to_date_ticks(periods), self._get_ranges(series)
        return (
            bisect_ranges(*ranges, lambda rows: self.dates.take(rows) < dates),
            bisect_ranges(*ranges, lambda rows: self.dates.take(rows) <= dates),
        )

    def find_latest_rows(
        self, series: np.ndarray, periods: np.ndarray, origin: Cutoff
    ) -> np.ndarray:
        """Return the latest known row of each (series, period), or -1, by binary search."""
        if not len(self.frame):
            return np.full(len(series), -1)
        dates, (first, end) = self._to_date_ticks(periods), self._get_ranges(series)

        def is_before(rows: np.ndarray) -> np.ndarray:
            # A known version compares as 1 microsecond earlier than its record's date.
            return self.dates.take(rows) - is_known(self.available_at.take(rows), origin) < dates

        row = bisect_ranges(first, end, is_before) - 1
        return np.where((row >= first) & (self.dates[row] == dates), row, -1)

    def get_cells(self, column: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (floats or text) and availability times. Row -1 is missing."""
        return self.get_values(column, rows), take_with_fill(
            self.available_at, rows, MIN_AVAILABLE_AT
        )

    def get_values(self, column: str, rows: np.ndarray | slice) -> np.ndarray:
        if column not in self._columns:
            self._columns[column] = _convert_column(self.frame[column])
        values = self._columns[column]
        if isinstance(values, np.ndarray):
            return values[rows] if isinstance(rows, slice) else take_with_fill(values, rows, np.nan)
        text = values[rows] if isinstance(rows, slice) else values.take(rows, allow_fill=True)
        return text.to_numpy(dtype=object, na_value=None)


def _convert_column(column: pd.Series) -> Any:
    """Return finite floats, with times as days since 1970. Text is returned as its pandas array."""
    if column.dtype.kind == "M":
        return ((column - pd.Timestamp(0, tz=column.dt.tz)) / pd.Timedelta(days=1)).to_numpy()
    if column.dtype.kind not in "biuf":
        return column.array
    numbers = column.to_numpy(dtype=float)
    return np.where(infinite, np.nan, numbers) if (infinite := np.isinf(numbers)).any() else numbers
