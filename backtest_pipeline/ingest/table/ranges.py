"""Vectorized operations on many half-open ranges of an array."""

from collections.abc import Callable

import numpy as np

_COPY_COST = 8  # the cost of copying one value, relative to adding one


def expand_ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the concatenated positions of all ranges."""
    counts = ends - starts
    positions = np.repeat(ends - np.cumsum(counts), counts)
    positions += np.arange(len(positions))
    return positions


def expand_range_indices(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the index of the range of each position in `expand_ranges(starts, ends)`."""
    return np.repeat(np.arange(len(starts)), ends - starts)


def take_with_fill(
    array: np.ndarray, positions: np.ndarray, fill_value: float | None
) -> np.ndarray:
    """Return `array` at `positions`, with `fill_value` at position -1."""
    if not len(array):
        return np.full(len(positions), fill_value)
    values = array.take(positions)
    values[positions < 0] = fill_value
    return values


def bisect_ranges(
    starts: np.ndarray, ends: np.ndarray, predicate: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the end of each range's prefix for which `predicate` is true."""
    last = starts - 1
    for bit in reversed(range(int((ends - starts).max(initial=0)).bit_length())):
        candidates = np.minimum(last + (1 << bit), ends - 1)
        last = np.where(predicate(candidates), candidates, last)
    return last + 1


def reduce_ranges(
    ufunc: np.ufunc, values: np.ndarray, starts: np.ndarray, ends: np.ndarray, empty_value: float
) -> np.ndarray:
    """Return the reduction of each range with `ufunc`, or `empty_value` for an empty range.

    Unlike a difference of cumulative sums, each result depends only on its own range, bit for bit.
    """
    reduced, counts = np.full(len(starts), empty_value), ends - starts
    # `reduceat` also reduces the gaps between ranges, so sort the ranges, and compact them if they
    # are sparse.
    if _COPY_COST * counts.sum() < len(values):
        values, ends = values.take(expand_ranges(starts, ends)), np.cumsum(counts)
        starts = ends - counts
    inner = np.flatnonzero((starts < ends) & (ends < len(values)))
    if len(inner):
        inner = inner[np.argsort(starts[inner], kind="stable")]
        edges = np.column_stack([starts[inner], ends[inner]]).ravel()
        reduced[inner] = ufunc.reduceat(values[: edges.max() + 1], edges)[::2]
    # `reduceat` does not accept an index equal to the array length.
    last = np.flatnonzero((starts < ends) & (ends == len(values)))
    for start in set(starts[last]):
        reduced[last[starts[last] == start]] = ufunc.reduceat(values, [start])[0]
    return reduced
