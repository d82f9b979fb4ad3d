"""Fingerprints of all rows of a source, or of those known at an origin."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.ingest.table.factorization import factorize_integers
from backtest_pipeline.runtime.chunks import iter_chunks
from backtest_pipeline.runtime.workers.resources import get_core_count, map_in_threads
from backtest_pipeline.storage.store import compute_fingerprint


class DataDigest:
    """Sums of row hashes by availability time, so that each origin costs one lookup."""

    def __init__(self, frame: pd.DataFrame, available_at: np.ndarray, shape: Any) -> None:
        codes, self.available_at = factorize_integers(available_at, sort=True)
        hashers, all_blocks = (
            [_make_hasher(column) for _, column in frame.items()],
            list(iter_chunks(len(frame))),
        )

        def sum_hashes(row_blocks: list[slice]) -> tuple[np.ndarray, np.ndarray]:
            sums, counts = (
                np.zeros(len(self.available_at), dtype) for dtype in (np.uint64, np.int64)
            )
            for rows in row_blocks:
                indices = codes[rows].astype(np.intp)
                # Rehash: columns combine almost linearly, so changes could cancel in the sum.
                hashes = pd.util.hash_array(_combine_hashes([hasher(rows) for hasher in hashers]))
                np.add.at(sums, indices, hashes)
                np.add.at(counts, indices, 1)
            return sums, counts

        thread_count = max(min(get_core_count(), len(all_blocks)), 1)
        parts = map_in_threads(
            sum_hashes, [all_blocks[n::thread_count] for n in range(thread_count)]
        )
        self.sums, self.counts = (np.sum(arrays, axis=0) for arrays in zip(*parts, strict=True))
        self._cumulative_sums, self._shape = np.cumsum(np.insert(self.sums, 0, 0)), shape

    def compute_fingerprint(self, cutoff: int | None = None) -> str:
        """Return the fingerprint of the rows known before `cutoff` (all rows if None)."""
        known = -1 if cutoff is None else np.searchsorted(self.available_at, cutoff)
        return compute_fingerprint(self._shape, int(self._cumulative_sums[known]))


def _make_hasher(column: pd.Series) -> Callable[[slice], np.ndarray]:
    """Return a function that hashes a slice of `column`. Categories are hashed only once."""
    cells = column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
    if column.dtype != "category":
        return lambda rows: pd.util.hash_array(cells[rows])
    all_codes = np.append(np.arange(len(cells.categories)), -1)
    hashes = pd.util.hash_array(pd.Categorical.from_codes(all_codes, dtype=cells.dtype))
    return lambda rows: hashes.take(cells.codes[rows])


def _combine_hashes(columns: list[np.ndarray]) -> np.ndarray:
    """Return the same row hashes as `hash_pandas_object`. Stored names depend on them."""
    combined, factor = np.full(len(columns[0]), 0x345678, dtype=np.uint64), 1000003
    for position, hashes in enumerate(columns):
        combined ^= hashes
        combined *= factor
        factor += 82520 + 2 * (len(columns) - position)
    return combined + 97531
