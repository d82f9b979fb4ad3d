"""The arrays that back `Labels`, and derived arrays that are cached across origins."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from backtest_pipeline.config.timing.local_clock import LocalClock
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.ingest.table.factorization import get_code_dtype
from backtest_pipeline.ingest.table.ranges import bisect_ranges, expand_ranges
from backtest_pipeline.runtime.chunks import iter_chunks


@dataclass(frozen=True, eq=False)
class LabelArrays:
    """Concatenated series, each sorted by period, with no missing values."""

    periods: np.ndarray
    values: np.ndarray
    known_at: np.ndarray
    bounds: np.ndarray  # where each series begins, and where the last one ends
    grid: PeriodGrid | None = None  # if None, seasons ignore DST transitions
    _by_phase: dict[int, np.ndarray] = field(default_factory=dict)
    _changes: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def take(self, positions: np.ndarray) -> LabelArrays:
        """Return the labels at `positions`, which must be ascending."""
        periods, values, known_at = (
            a.take(positions) for a in (self.periods, self.values, self.known_at)
        )
        return LabelArrays(
            periods, values, known_at, positions.searchsorted(self.bounds), self.grid
        )

    @cached_property
    def is_published_in_order(self) -> bool:
        earlier = np.flatnonzero(self.known_at[1:] < self.known_at[:-1]) + 1
        return len(earlier) < len(self.bounds) and bool(np.isin(earlier, self.bounds).all())

    @cached_property
    def non_positive_positions(self) -> np.ndarray:
        return np.flatnonzero(self.values <= 0)

    @cached_property
    def negative_positions(self) -> np.ndarray:
        return np.flatnonzero(self.values < 0)

    @cached_property
    def magnitudes(self) -> np.ndarray:
        return np.abs(self.values) if len(self.negative_positions) else self.values

    @cached_property
    def positions_after_gaps(self) -> np.ndarray:
        """The positions whose period does not directly follow the previous label's period."""
        later, earlier = self.periods[1:], self.periods[:-1]
        return np.flatnonzero(~_match_difference(1, later, earlier)) + 1

    @cached_property
    def positions_after_zeros(self) -> np.ndarray:
        """The first position after each run of zeros, followed by the array length."""
        zero = self.values == 0
        return np.append(np.flatnonzero(zero[:-1] & ~zero[1:]) + 1, len(zero))

    @cached_property
    def squared_changes(self) -> np.ndarray:
        """The squared first differences of `values`, with zero after a gap."""
        changes = self.values.copy()
        changes[1:] -= self.values[:-1]
        changes[self.positions_after_gaps] = 0
        return np.square(changes, out=changes)

    def get_local_clock(self, length: int) -> LocalClock | None:
        """Return the grid's local clock if `length` periods are whole days, and otherwise None."""
        clock = self.grid.local_clock if self.grid else None
        return clock if clock and length % clock.slots_per_day == 0 else None

    def find_last_in_phase(
        self, max_positions: np.ndarray, phases: np.ndarray, season: int
    ) -> np.ndarray:
        """Return the last position up to each of `max_positions` whose period has the given phase.

        The result is negative where there is none. An index is used because a backward scan would
        take one step per season for a phase that never has a label.
        """
        count = len(self.periods)
        if season not in self._by_phase:
            clock = self.get_local_clock(season)
            label_phases = (
                (clock.to_slots(self.periods) if clock else self.periods) % season
            ).astype(get_code_dtype(season))
            keys = np.argsort(label_phases, kind="stable")
            keys += np.repeat(
                np.arange(season) * count, np.bincount(label_phases, minlength=season)
            )
            self._by_phase[season] = keys
        keys = self._by_phase[season]
        index = keys.searchsorted(phases * count + max_positions, "right") - 1
        return np.where(index < 0, -1, keys[index] - phases * count)

    def compute_seasonal_changes(self, season: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the absolute seasonal differences, and the positions with no value a season
        earlier.
        """
        if season not in self._changes:
            starts, ends, count = self.bounds[:-1], self.bounds[1:], len(self.values)
            changes, is_contiguous = np.zeros(count), np.zeros(count, dtype=bool)
            # Without gaps, a lag of `season` periods is a lag of `season` positions.
            is_contiguous[season:] = _match_difference(
                season, self.periods[season:], self.periods[:-season]
            )
            is_contiguous[expand_ranges(starts, np.minimum(starts + season, ends))] = False
            np.subtract(self.values[season:], self.values[:-season], out=changes[season:])
            irregular = np.flatnonzero(~is_contiguous)
            first, lagged_periods = (
                starts[ends.searchsorted(irregular, "right")],
                self.periods[irregular] - season,
            )
            lower_bounds = np.maximum(first, irregular - season)
            lagged_positions = bisect_ranges(
                lower_bounds, irregular, lambda at: self.periods.take(at) < lagged_periods
            )
            paired = self.periods[lagged_positions] == lagged_periods
            changes[irregular] = np.where(
                paired, self.values[irregular] - self.values[lagged_positions], 0
            )
            self._changes[season] = np.abs(changes, out=changes), irregular[~paired]
        return self._changes[season]


def _match_difference(step: int, later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    is_match = np.empty(len(later), dtype=bool)
    for rows in iter_chunks(len(later)):
        is_match[rows] = later[rows] - earlier[rows] == step
    return is_match
