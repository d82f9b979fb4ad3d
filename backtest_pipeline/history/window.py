"""Ranges of labels, with their sums, means and counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtest_pipeline.history.label_arrays import LabelArrays
from backtest_pipeline.ingest.table.ranges import bisect_ranges, reduce_ranges, take_with_fill
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT


@dataclass(frozen=True, eq=False)
class Window:
    """Ranges of labels: the positions from each `start` up to, but excluding, its `end`."""

    _arrays: LabelArrays
    start: np.ndarray
    end: np.ndarray

    @property
    def count(self) -> np.ndarray:
        return self.end - self.start

    def find_ends(self, periods: np.ndarray | int) -> np.ndarray:
        """Return the end position of each range's labels up to and including `periods`."""
        start, end, label_periods = self.start, self.end, self._arrays.periods
        if not len(label_periods):
            return end
        # The offset from the latest label gives the position, unless there is a gap in between.
        position = np.minimum(np.maximum(self._position_offset + periods, start), end)
        unresolved = np.flatnonzero(
            (position < end) & (label_periods.take(position, mode="clip") <= periods)
        )
        if len(unresolved):
            requested, lower_bounds = (
                np.broadcast_to(periods, position.shape)[unresolved],
                position[unresolved],
            )
            upper_bounds = np.minimum(
                lower_bounds + requested - label_periods[lower_bounds] + 1, end[unresolved]
            )
            position[unresolved] = bisect_ranges(
                lower_bounds, upper_bounds, lambda index: label_periods.take(index) <= requested
            )
        return position

    @cached_property
    def _position_offset(self) -> np.ndarray:
        return self.end - self._arrays.periods.take(self.end - 1)

    def find_at_or_before(self, periods: np.ndarray | int) -> np.ndarray:
        end = self.find_ends(periods)
        return np.where(end > self.start, end - 1, -1)

    def select_trailing(self, last: np.ndarray, length: np.ndarray | int) -> Window:
        """Return the window of the `length` periods that end with period `last`."""
        return Window(self._arrays, self.find_ends(last - length), self.find_ends(last))

    def split_in_half(self) -> tuple[Window, Window]:
        middle = (self.start + self.end) // 2
        return Window(self._arrays, self.start, middle), Window(self._arrays, middle, self.end)

    def count_positions(self, positions: np.ndarray) -> np.ndarray:
        return positions.searchsorted(self.end) - positions.searchsorted(self.start)

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        return reduce_ranges(np.add, values, self.start, self.end, np.nan)

    def compute_mean(self) -> tuple[np.ndarray, np.ndarray]:
        return self.sum_values(self._arrays.values) / np.maximum(
            self.count, 1
        ), self.get_available_at()

    def compute_mean_magnitude(self) -> np.ndarray:
        return self.sum_values(self._arrays.magnitudes) / np.maximum(self.count, 1)

    def compute_mean_change(self, season: int) -> np.ndarray:
        """Return the mean absolute difference from the labels `season` periods earlier, where they
        exist.
        """
        changes, unpaired = self._arrays.compute_seasonal_changes(season)
        pair_counts = self.count - self.count_positions(unpaired)
        return self.sum_values(changes) / np.where(pair_counts, pair_counts, np.nan)

    def compute_non_positive_share(self) -> np.ndarray:
        return self.count_positions(self._arrays.non_positive_positions) / np.maximum(self.count, 1)

    def compute_negative_share(self) -> np.ndarray:
        return self.count_positions(self._arrays.negative_positions) / np.maximum(self.count, 1)

    def has_negative(self) -> np.ndarray:
        return self.count_positions(self._arrays.negative_positions) > 0

    def get_available_at(self) -> np.ndarray:
        """Return the latest availability time of each range's labels."""
        available_at = self._arrays.known_at
        if self._arrays.is_published_in_order:
            return take_with_fill(
                available_at, np.where(self.count > 0, self.end - 1, -1), MIN_AVAILABLE_AT
            )
        return reduce_ranges(np.maximum, available_at, self.start, self.end, MIN_AVAILABLE_AT)
