"""Compute availability times from declared delays, lead times and `known_ahead` columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.ingest.table.factorization import factorize_integers, take_times
from backtest_pipeline.ingest.table.ordering import compute_combined_ranks
from backtest_pipeline.ingest.table.source_table import ALWAYS, AVAILABLE_AT


def compute_declared_availability(
    source: Source, grid: PeriodGrid | None, frame: pd.DataFrame
) -> Any:
    """Return the availability times that `source` declares for the rows of `frame`.

    With `when_recorded` and no delay, that is the current time.
    """
    if source.available == "always":
        return ALWAYS
    if not (grid and source.has_delay):
        return pd.Timestamp.now(tz="UTC").as_unit("us")
    codes, ticks = factorize_integers(to_microseconds(frame[source.time]))
    periods = grid.to_periods(pd.DatetimeIndex(ticks.view("M8[us]")))
    if source.available_after is not None:
        available_at = source.available_after.add_to(grid.get_starts(periods + 1))
    elif source.available_before is not None:
        available_at = source.available_before.subtract_from(grid.get_nominal_starts(periods))
    return take_times(available_at.tz_convert("UTC").as_unit("us"), codes)


def split_known_ahead_sources(source: Source) -> dict[str, Source]:
    """Return an equivalent single-column source declaration for each `known_ahead` column."""
    cleared_settings: Any = {"available_at": None, "available_after": None, "known_ahead": {}}
    recorded = source.available if source.available == "when_recorded" else None
    return {
        column: source.model_copy(
            update=cleared_settings | {"available": recorded, "available_before": lead_time}
        )
        for column, lead_time in source.known_ahead.items()
    }


def add_known_ahead_versions(
    frame: pd.DataFrame, source: Source, grid: PeriodGrid | None
) -> pd.DataFrame:
    """Return `frame` with each record's first value of a `known_ahead` column as a separate
    version.

    This precedes `SourceTable`, since the audit and the cache must treat those values as known. A
    later change to such a value retains its own availability time.
    """
    if not source.known_ahead:
        return frame
    is_first_version = np.diff(compute_combined_ranks(frame, source.keys)[0], prepend=-1) != 0
    parts = [frame.drop(columns=list(source.known_ahead))]
    for column, column_source in split_known_ahead_sources(source).items():
        declared_at = compute_declared_availability(column_source, grid, frame)
        available_at = frame[AVAILABLE_AT].mask(
            is_first_version & (declared_at < frame[AVAILABLE_AT]), declared_at
        )
        parts.append(frame[[*source.keys, column]].assign(**{AVAILABLE_AT: available_at}))
    return join_versions(parts, source.keys)[frame.columns]


def join_versions(parts: Sequence[pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    """Join the disjoint columns of `parts`, taking each part's latest version at each time."""
    version_keys = pd.concat([part[[*keys, AVAILABLE_AT]] for part in parts], ignore_index=True)
    records = compute_combined_ranks(version_keys, keys)[0]
    order = np.lexsort([to_microseconds(version_keys[AVAILABLE_AT]), records])
    records, available_at = records[order], to_microseconds(version_keys[AVAILABLE_AT])[order]
    is_last = np.append((np.diff(records) != 0) | (np.diff(available_at) != 0), True)
    joined, start = version_keys.take(order[is_last]).reset_index(drop=True), 0
    for part in parts:
        is_in_part = (order >= start) & (order < start + len(part))
        latest = np.maximum.accumulate(np.where(is_in_part, np.arange(len(order)), -1))
        rows = np.where((latest >= 0) & (records[latest] == records), order[latest] - start, -1)
        for column in part.columns.drop([*keys, AVAILABLE_AT]):
            joined[column] = to_nullable(part[column]).array.take(rows[is_last], allow_fill=True)
        start += len(part)
    return joined


def to_nullable(column: pd.Series) -> pd.Series:
    """Return `column` with a dtype that does not depend on whether a value is missing."""
    kind = column.dtype.kind
    return column.astype("boolean" if kind == "b" else float) if kind in "biu" else column
