"""Sort a source's rows, with at most one row per key and availability time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.readers.table import UNNAMED_PREFIX, Table, to_text
from backtest_pipeline.ingest.table.factorization import factorize_integers
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.runtime.chunks import iter_chunks
from backtest_pipeline.runtime.workers.resources import map_in_threads


def sort_and_deduplicate(frame: pd.DataFrame, keys: Sequence[str], table: Table) -> pd.DataFrame:
    """Return `frame` sorted by `keys` and any availability time, without exact duplicates.

    The index of `frame` holds positions in `table`. Raise `InputError` for conflicting rows.
    """
    order, duplicates = _compute_sort_order(
        frame, [key for key in (*keys, AVAILABLE_AT) if key in frame]
    )
    if len(duplicates):
        _reject_conflicts(
            frame.iloc[order[duplicates]], frame.iloc[order[duplicates + 1]], keys, table
        )
        order = np.delete(order, duplicates + 1)
    return _take_rows(frame, order)


def sort_rows(frame: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Return `frame` sorted by categorical and datetime `columns`, with a range index."""
    return _take_rows(frame, _compute_sort_order(frame, columns)[0])


def _take_rows(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    arrays = map_in_threads(
        lambda array: array.take(rows), [column.array for _, column in frame.items()]
    )
    columns = dict(zip(frame, arrays, strict=True))
    return pd.DataFrame(columns, pd.RangeIndex(len(rows)), copy=False)


def _compute_sort_order(frame: pd.DataFrame, columns: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the stable sort order, and the positions in it whose next row has equal `columns`."""
    ranks, count = compute_combined_ranks(frame, columns)
    # With the row's number in its low bits, a plain sort of the ranks does the work of a slower
    # argsort.
    bits = len(frame).bit_length()
    if count.bit_length() + bits > 62:
        ranks = np.unique(ranks, return_inverse=True)[1]
    for rows in iter_chunks(len(ranks)):
        ranks[rows] = ranks[rows] << bits | np.arange(rows.start, rows.stop)
    ranks.sort()
    repeated = np.zeros(max(len(ranks) - 1, 0), dtype=bool)
    for rows in iter_chunks(len(repeated)):
        repeated[rows] = ranks[1:][rows] ^ ranks[:-1][rows] < 2**bits
    ranks &= 2**bits - 1
    return ranks, np.flatnonzero(repeated)


def is_strictly_sorted(frame: pd.DataFrame, columns: list[str]) -> bool:
    """Return whether each row sorts strictly after the previous one by `columns`."""
    keys = [
        frame[name].array.codes if frame[name].dtype == "category" else to_microseconds(frame[name])
        for name in reversed(columns)
    ]
    for rows in iter_chunks(len(frame) - 1):
        later = np.zeros(rows.stop - rows.start, dtype=bool)
        for key in keys:
            before, after = key[:-1][rows], key[1:][rows]
            later = (after > before) | (later & (after == before))
        if not later.all():
            return False
    return True


def compute_combined_ranks(frame: pd.DataFrame, columns: Sequence[str]) -> tuple[np.ndarray, int]:
    """Return an integer rank per row that sorts as `columns` do, and the ranks' upper bound."""
    ranks, count = np.zeros(len(frame), dtype=np.int64), 1
    for name in columns:
        column = frame[name]
        if column.dtype == "category":
            codes, distinct = column.array.codes, column.array.categories
        else:
            codes, distinct = factorize_integers(to_microseconds(column), sort=True)
        if count * len(distinct) >= 2**62:
            ranks, count = np.unique(ranks, return_inverse=True)[1], len(frame)
        ranks *= len(distinct)
        ranks += codes
        count *= len(distinct)
    return ranks, count


def _reject_conflicts(
    first: pd.DataFrame, second: pd.DataFrame, keys: Sequence[str], table: Table
) -> None:
    values = [
        c for c in first if c not in (*keys, AVAILABLE_AT) and not c.startswith(UNNAMED_PREFIX)
    ]
    first_values, second_values = (
        first[values].reset_index(drop=True),
        second[values].reset_index(drop=True),
    )
    differs = ~(
        first_values.eq(second_values).fillna(False).astype(bool)
        | (first_values.isna() & second_values.isna())
    )
    pairs = np.flatnonzero(differs.any(axis=1))
    if not len(pairs):
        return
    pair = pairs[0]
    column = differs.iloc[pair].idxmax()
    record = (
        ", ".join(f"{key} {_format_cell(first[key].iloc[pair])}" for key in keys) or "the record"
    )
    count_suffix = f" ({len(pairs):,} such pairs)" if len(pairs) > 1 else ""
    raise InputError(
        f"{table.format_location(first.index[pair])} and "
        f"{table.format_location(second.index[pair])} conflict{count_suffix}: "
        f'both give {record} as known at one time, but "{column}" is '
        f"{_format_cell(first_values[column].iloc[pair])} in one and "
        f"{_format_cell(second_values[column].iloc[pair])} in the other. "
        "Remove one, add the column that tells them apart to `series`, or state `available_at` "
        "if they are versions. If they are events, such as sales lines, state `rows: events` and "
        "`aggregate: sum`."
    )


def _format_cell(cell: object) -> str:
    return f"{to_text(cell).removesuffix('T00:00:00'):.60}" or "empty"
