"""Number sub-daily periods by local time, so that equal times of day are whole days apart."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

_SECONDS_PER_DAY = 86_400
# Seconds since 1970. No two transitions are closer than the step.
_SAMPLE_TIMES = np.arange(0, 130 * 365 * _SECONDS_PER_DAY, 5 * _SECONDS_PER_DAY)


@lru_cache(maxsize=16)
def find_offset_transitions(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the transition times of `zone`, and its offsets before the first and after each, in
    seconds.
    """

    def get_offsets(seconds: np.ndarray) -> np.ndarray:
        instants = pd.DatetimeIndex(seconds.view("M8[s]"), tz="UTC")
        return instants.tz_convert(zone).tz_localize(None).asi8 - seconds

    offsets = get_offsets(_SAMPLE_TIMES)
    changed = np.flatnonzero(np.diff(offsets))
    before, after = _SAMPLE_TIMES[changed], _SAMPLE_TIMES[changed + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        same = get_offsets(middle) == offsets[changed]
        before, after = np.where(same, middle, before), np.where(same, after, middle)
    return after, offsets[np.append(0, changed + 1)]


@dataclass(frozen=True, eq=False)
class LocalClock:
    """Maps periods to *slots*: period numbers shifted by the zone's offset transitions.

    The slots of a skipped hour have no period, and those of a repeated hour have two.
    """

    slots_per_day: int
    _transitions: np.ndarray  # the first period after each transition
    _shifts: np.ndarray  # before the first transition, and after each

    def to_slots(self, periods: np.ndarray) -> np.ndarray:
        return periods + self._shifts[_count_transitions(self._transitions, periods)]

    def get_max_slots(self, periods: np.ndarray) -> np.ndarray:
        """Return the highest slot up to each period, which is its own except in a repeated hour."""
        transition_counts = _count_transitions(self._transitions, periods)
        before = np.append(np.iinfo(np.int64).min, self._transitions - 1 + self._shifts[:-1])
        return np.maximum(periods + self._shifts[transition_counts], before[transition_counts])

    def get_last_periods(self, slots: np.ndarray) -> np.ndarray:
        """Return the last period in each slot or, for a skipped slot, the last period before it."""
        transition_counts = _count_transitions(self._transitions + self._shifts[1:], slots)
        ends = np.append(self._transitions - 1, np.iinfo(np.int64).max)
        return np.minimum(slots - self._shifts[transition_counts], ends[transition_counts])


@lru_cache(maxsize=16)
def build_local_clock(zone: str, step: int, phase: int) -> LocalClock | None:
    """Return the clock for periods of `step` seconds, or None if no transition shifts a whole
    period.
    """
    instants, offsets = find_offset_transitions(zone)
    shifts = np.rint((offsets - offsets[-2:].min()) / step).astype(np.int64)
    if _SECONDS_PER_DAY % step or not np.ptp(shifts):
        return None
    return LocalClock(_SECONDS_PER_DAY // step, -((phase - instants) // step), shifts)


def _count_transitions(transitions: np.ndarray, numbers: np.ndarray) -> np.ndarray | int:
    """Return the number of `transitions` up to each of `numbers`, as a scalar if all are equal."""
    if not numbers.size:
        return 0
    first, last = transitions.searchsorted([numbers.min(), numbers.max()], "right")
    return (
        first if first == last else first + transitions[first:last].searchsorted(numbers, "right")
    )
