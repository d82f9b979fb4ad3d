"""The known values of one column by series and period, with lag and window lookups."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtest_pipeline.config.timing.local_clock import LocalClock
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.history.label_arrays import LabelArrays
from backtest_pipeline.history.window import Window
from backtest_pipeline.ingest.table.ranges import (
    expand_range_indices,
    expand_ranges,
    take_with_fill,
)
from backtest_pipeline.ingest.table.record_keys import SERIES_STRIDE
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT

NO_PERIOD = -(SERIES_STRIDE >> 2)

Cells = tuple[np.ndarray, np.ndarray]  # values, and the instant at which each became known


@dataclass(frozen=True, eq=False)
class Labels:
    """One range of the shared arrays for each series index. Nothing outside the ranges is read.

    Lookups return positions for `get_cells` and `get_periods`, with -1 for no match.
    """

    _arrays: LabelArrays
    _starts: np.ndarray
    _ends: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: LabelArrays) -> Labels:
        return cls(arrays, arrays.bounds[:-1], arrays.bounds[1:])

    @classmethod
    def from_columns(
        cls,
        series: np.ndarray,
        periods: np.ndarray,
        values: np.ndarray,
        known_at: np.ndarray,
        grid: PeriodGrid | None = None,
    ) -> Labels:
        """Return labels from arrays that are sorted by series and period."""
        bounds = series.searchsorted(np.arange(series[-1:].sum() + 2))
        return cls.from_arrays(LabelArrays(periods, values, known_at, bounds, grid))

    def __len__(self) -> int:
        return int((self._ends - self._starts).sum())

    # One element per label. Unlike the lookups, these are expensive on large data.

    @cached_property
    def series(self) -> np.ndarray:
        return expand_range_indices(self._starts, self._ends)

    @cached_property
    def periods(self) -> np.ndarray:
        return self._arrays.periods[self._positions]

    @cached_property
    def values(self) -> np.ndarray:
        return self._arrays.values[self._positions]

    @cached_property
    def known_at(self) -> np.ndarray:
        return self._arrays.known_at[self._positions]

    @cached_property
    def _positions(self) -> np.ndarray | slice:
        if len(self._starts) and (self._starts[1:] == self._ends[:-1]).all():
            return slice(self._starts[0], self._ends[-1])
        return expand_ranges(self._starts, self._ends)

    def __getitem__(self, keep: np.ndarray) -> Labels:
        series, periods = self.series[keep], self.periods[keep]
        return Labels.from_columns(
            series, periods, self.values[keep], self.known_at[keep], self._arrays.grid
        )

    # One element per series that has a label.

    @cached_property
    def present_series(self) -> np.ndarray:
        return np.flatnonzero(self._ends > self._starts)

    @cached_property
    def earliest_periods(self) -> np.ndarray:
        return self._arrays.periods[self._starts[self.present_series]]

    @cached_property
    def latest_periods(self) -> np.ndarray:
        return self._arrays.periods[self._ends[self.present_series] - 1]

    def get_series_window(self, series: np.ndarray) -> Window:
        return Window(self._arrays, *self._get_ranges(series))

    def select_periods(self, first: np.ndarray | int, last: np.ndarray | int) -> Labels:
        """Return the labels from period `first` to `last`, inclusive. Both may vary by series."""
        window = Window(self._arrays, self._starts, self._ends)
        starts, ends = window.find_ends(first - 1), window.find_ends(last)
        return Labels(self._arrays, starts, np.maximum(starts, ends))

    def select_latest(self, count: int) -> Labels:
        """Return the latest `count` labels of each series, or all where it has fewer."""
        return Labels(self._arrays, np.maximum(self._starts, self._ends - count), self._ends)

    def with_appended_values(
        self, series: np.ndarray, periods: np.ndarray, values: np.ndarray
    ) -> Labels:
        """Return labels with one value appended to each of `series`.

        An appended value inherits the availability time of the label before it.
        """
        bounds = np.append(0, np.cumsum(self._ends - self._starts))
        positions, added = bounds[series + 1], np.bincount(series + 1, minlength=len(bounds))
        pairs = (
            (self.periods, periods),
            (self.values, values),
            (self.known_at, self.known_at[positions - 1]),
        )
        periods, values, known_at = (np.insert(old, positions, new) for old, new in pairs)
        bounds += np.cumsum(added)
        return Labels.from_arrays(LabelArrays(periods, values, known_at, bounds, self._arrays.grid))

    def count_by_period(self, periods: np.ndarray) -> np.ndarray:
        """Return the number of series that have a label in each of `periods`."""
        starts, ends = self._starts[self.present_series], self._ends[self.present_series]
        gaps, all_periods = self._arrays.positions_after_gaps, self._arrays.periods
        gaps = gaps[expand_ranges(gaps.searchsorted(starts, "right"), gaps.searchsorted(ends))]
        run_starts = np.sort(np.append(self.earliest_periods, all_periods[gaps]))
        run_ends = np.sort(np.append(self.latest_periods, all_periods[gaps - 1]))
        return run_starts.searchsorted(periods, "right") - run_ends.searchsorted(periods)

    def compute_mean_seasonal_change(self, series: np.ndarray, season: int) -> np.ndarray:
        """Return each series' mean absolute difference between labels `season` periods apart."""
        window = self.get_series_window(series)
        earliest = self.get_periods(np.where(window.count, window.start, -1))
        return Window(
            self._arrays, window.find_ends(earliest + season - 1), window.end
        ).compute_mean_change(season)

    def compute_mean_squared_change(self, series: np.ndarray) -> np.ndarray:
        """Return each series' mean squared first difference, after its first non-zero value."""
        (start, end), arrays = self._get_ranges(series), self._arrays
        starts_with_zero = self.get_cells(np.where(start < end, start, -1))[0] == 0
        start[starts_with_zero] = arrays.positions_after_zeros[
            arrays.positions_after_zeros.searchsorted(start[starts_with_zero], "right")
        ]
        later = Window(arrays, np.minimum(start + 1, end), end)
        pair_counts = later.count - later.count_positions(arrays.positions_after_gaps)
        return later.sum_values(arrays.squared_changes) / np.where(pair_counts, pair_counts, np.nan)

    # Lookups.

    def _get_ranges(self, series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, ends, shifted = *self._padded_ranges, series + 1
        return starts.take(shifted, mode="clip"), ends.take(shifted, mode="clip")

    @cached_property
    def _padded_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and ends, padded with empty ranges for series -1 and those past the last."""
        return np.concatenate([[0], self._starts, [0]]), np.concatenate([[0], self._ends, [0]])

    def find_at_or_before(self, series: np.ndarray, periods: np.ndarray | int) -> np.ndarray:
        return self.get_series_window(series).find_at_or_before(periods)

    def find_positions(self, series: np.ndarray, periods: np.ndarray) -> np.ndarray:
        position = self.find_at_or_before(series, periods)
        return np.where(self.get_periods(position) == periods, position, -1)

    def get_local_clock(self, length: int) -> LocalClock | None:
        """Return the local clock if `length` sub-daily periods are whole days in a DST zone."""
        return self._arrays.get_local_clock(length)

    def find_lag(self, series: np.ndarray, periods: np.ndarray, length: int) -> np.ndarray:
        """Return the position of the label exactly `length` periods before each of `periods`."""
        if clock := self.get_local_clock(length):
            return self.find_positions(
                series, clock.get_last_periods(clock.to_slots(periods) - length)
            )
        return self.find_positions(series, periods - length)

    def find_seasonal_lag(self, series: np.ndarray, periods: np.ndarray, season: int) -> np.ndarray:
        """Return the position of the latest label a whole number of seasons before each period."""
        return next(self.iter_seasonal_lags(series, periods, season))

    def iter_seasonal_lags(
        self, series: np.ndarray, periods: np.ndarray, season: int
    ) -> Iterator[np.ndarray]:
        """Yield `find_seasonal_lag` of `periods`, then of the labels that it found, and so on."""
        window, clock, latest = (
            self.get_series_window(series),
            self.get_local_clock(season),
            self._padded_latest_periods,
        )
        slots, latest = (
            (clock.to_slots(periods), clock.get_max_slots(latest)) if clock else (periods, latest)
        )
        slots_ahead = slots - latest.take(series + 1, mode="clip")
        requested_slots = slots - season * np.maximum(-(-slots_ahead // season), 1)

        def get_slots(positions: np.ndarray) -> np.ndarray:
            return (
                clock.to_slots(self.get_periods(positions))
                if clock
                else self.get_periods(positions)
            )

        while True:
            lag_positions = window.find_at_or_before(
                clock.get_last_periods(requested_slots) if clock else requested_slots
            )
            slots = get_slots(lag_positions)
            gaps = np.flatnonzero((slots != requested_slots) & (lag_positions >= 0))
            if len(gaps):
                earlier = self._arrays.find_last_in_phase(
                    lag_positions[gaps], requested_slots[gaps] % season, season
                )
                lag_positions[gaps] = np.where(earlier < window.start[gaps], -1, earlier)
                slots[gaps] = get_slots(lag_positions[gaps])
            yield lag_positions
            requested_slots = slots - season

    @cached_property
    def _padded_latest_periods(self) -> np.ndarray:
        starts, ends = self._padded_ranges
        return self.get_periods(np.where(ends > starts, ends - 1, -1))

    def get_periods(self, positions: np.ndarray) -> np.ndarray:
        return take_with_fill(self._arrays.periods, positions, NO_PERIOD)

    def get_cells(self, positions: np.ndarray) -> Cells:
        values, known_at = self._arrays.values, self._arrays.known_at
        fill_value = None if values.dtype == object else np.nan
        return take_with_fill(values, positions, fill_value), take_with_fill(
            known_at, positions, MIN_AVAILABLE_AT
        )

    def get_window(self, series: np.ndarray, last: np.ndarray, length: np.ndarray | int) -> Window:
        """Return the window of the `length` periods that end with period `last`."""
        return self.get_series_window(series).select_trailing(last, length)
