"""The methods' array layout: one column per series, starting at that series' first value."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class SeriesColumns:
    values: np.ndarray  # periods by series, with NaN in gaps and after a series' last value
    lengths: np.ndarray  # from each series' first value to its last

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> SeriesColumns:
        """Build from a (series, period) array, in which every series has at least one value."""
        known = ~np.isnan(rows)
        first, end = known.argmax(1), rows.shape[1] - known[:, ::-1].argmax(1)
        return cls._slice_columns(rows.T, first, end - first)

    @classmethod
    def _slice_columns(
        cls, values: np.ndarray, first: np.ndarray, lengths: np.ndarray
    ) -> SeriesColumns:
        times = np.arange(lengths.max())[:, None]
        taken = np.take_along_axis(values, np.minimum(first + times, len(values) - 1), 0)
        return cls(np.where(times < lengths, taken, np.nan), lengths)

    def select_latest(self, period_count: int) -> tuple[SeriesColumns, np.ndarray]:
        """Return at most the last `period_count` periods of each series, and the number dropped."""
        recent = self.is_present & (self.times >= self.lengths - period_count)
        first = recent.argmax(0)
        return self._slice_columns(self.values, first, self.lengths - first), first

    @property
    def times(self) -> np.ndarray:
        return np.arange(len(self.values))[:, None]

    @cached_property
    def is_present(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def counts(self) -> np.ndarray:
        return self.is_present.sum(0)

    @cached_property
    def is_positive(self) -> np.ndarray:
        return np.count_nonzero(self.values <= 0, axis=0) == 0


def sum_sequentially(values: np.ndarray) -> np.ndarray:
    """Sum along axis 0 in order. NumPy sums a single column pairwise, which rounds differently."""
    if values.size == len(values):
        return values.cumsum(0)[-1]
    return np.ascontiguousarray(values).sum(0)


def compute_nanmean(values: np.ndarray) -> np.ndarray:
    """Return the mean along axis 0, ignoring NaN."""
    known = ~np.isnan(values)
    counts = known.sum(0)
    return sum_sequentially(np.where(known, values, 0)) / np.where(counts, counts, np.nan)


def fit_linear_trend(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's least-squares intercept at period 0, and its slope."""
    times = np.where(np.isnan(values), np.nan, np.arange(len(values))[:, None])
    mean_time, level = compute_nanmean(times), compute_nanmean(values)
    time_variance = compute_nanmean((times - mean_time) ** 2)
    slope = compute_nanmean((times - mean_time) * (values - level)) / np.where(
        time_variance > 0, time_variance, np.inf
    )
    return level - slope * mean_time, slope


def iter_batches(sizes: np.ndarray, cell_count: int) -> Iterator[np.ndarray]:
    """Yield indices of similarly sized series, about `cell_count` cells per batch. Skip size 0."""
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    while len(order):
        count = max(1, cell_count // sizes[order[0]])
        yield order[:count]
        order = order[count:]
