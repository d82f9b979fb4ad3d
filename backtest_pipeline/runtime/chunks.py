"""Iterate over long columns in chunks, to avoid temporary arrays as large as the column."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

_CHUNK_SIZE = 1 << 16  # rows, few enough for the processor's cache


def iter_chunks(row_count: int) -> Iterator[slice]:
    for start in range(0, row_count, _CHUNK_SIZE):
        yield slice(start, min(start + _CHUNK_SIZE, row_count))


def iter_series_chunks(bounds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive slices of the series boundaries `bounds`, each spanning a few chunks."""
    cuts = bounds.searchsorted(np.arange(0, bounds[-1], 8 * _CHUNK_SIZE))
    for first, last in pairwise(np.unique([*cuts, len(bounds) - 1])):
        yield bounds[first : last + 1]
