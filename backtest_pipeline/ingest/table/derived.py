"""Derive ordinary versions from a `SourceTable`: cumulative sums of events, and filled zeros.

The audit reruns this for every probe, so all of it is audited. Everything known at an origin,
including column dtypes, must depend only on the rows known then.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.availability import compute_declared_availability, to_nullable
from backtest_pipeline.ingest.parsing.values import cast_to_column_type
from backtest_pipeline.ingest.readers.table import MAX_ROWS
from backtest_pipeline.ingest.table.ordering import is_strictly_sorted
from backtest_pipeline.ingest.table.record_keys import encode_record_keys
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.table.versions import END_OF_TIME, VersionedTable

_last_periods: WeakKeyDictionary[SourceTable, float] = WeakKeyDictionary()


def derive_versions(
    study: Study, name: str, table: SourceTable, origin: pd.Timestamp | None = None
) -> SourceTable:
    """Return `table` with events accumulated and absent periods filled.

    Filling extends to the source's last period and, given an `origin`, to the periods due by then.
    """
    source, fills = study.sources[name], get_fill_values(study, name, table.frame)
    if not (fills or source.is_event_log):
        return table
    frame, order = table.frame, [*source.keys, AVAILABLE_AT]
    if not is_strictly_sorted(frame, order):  # one of the audit's controls shuffles the rows
        frame = frame.sort_values(order, ignore_index=True)
    frame = frame.assign(**{c: to_nullable(frame[c]) for c in frame.columns.drop(order)})
    is_target, table = name == study.target_source, replace(table, frame=frame)
    if source.is_event_log and len(frame):
        table = replace(table, frame=_accumulate_events(VersionedTable(source, table), is_target))
    if fills and table.frame[list(fills)].notna().any(axis=None):
        table = replace(
            table, frame=_fill_absent_periods(study, name, VersionedTable(source, table), origin)
        )
    return table


def get_fill_values(study: Study, name: str, frame: pd.DataFrame) -> dict[str, float]:
    """Return the value, by column, that is inserted for each period without a row."""
    source, fills = study.sources[name], dict[str, float]()
    if source.is_event_log:
        values = frame.columns.drop([*source.keys, AVAILABLE_AT])
        fills = {c: 0 for c in values if source.get_rule(c) == "sum" and c not in source.absent}
    for column, value in source.absent.items():
        is_event_sum = source.is_event_log and source.get_rule(column) == "sum"
        if value is not None and (is_event_sum or f"{name}.{column}" == study.target):
            fills[column] = float(cast_to_column_type(frame[column], value))
    return fills


def needs_trailing_fill(study: Study, name: str, table: SourceTable, origin: pd.Timestamp) -> bool:
    """Return whether periods after the source's last one may be due at `origin`."""
    source = study.sources[name]
    if not (table.grid and _has_due_times(source)):
        return False
    if table not in _last_periods:
        columns = list(get_fill_values(study, name, table.frame))
        dates = table.frame[source.time][table.frame[columns].notna().any(axis=1)]
        last = table.grid.to_periods(pd.DatetimeIndex([dates.max()]))[0] if len(dates) else np.inf
        _last_periods[table] = last
    return _get_last_due_period(source, table.grid, origin) > _last_periods[table]


def _has_due_times(source: Source) -> bool:
    return source.has_delay and source.assumption is not None


def _get_last_due_period(source: Source, grid: PeriodGrid, origin: pd.Timestamp) -> int:
    """Return an upper bound on the periods that are due at `origin`."""
    if source.available_before is not None:
        return grid.locate_instant(source.available_before.add_to(origin)) + 1
    return grid.locate_instant(origin) - 1


def compute_period_ends(grid: PeriodGrid, periods: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(periods)
    return to_microseconds(grid.get_starts(distinct + 1))[codes]


def _accumulate_events(versions: VersionedTable, is_target: bool) -> pd.DataFrame:
    """Return each sum over all events known by its availability time.

    A sum of the target becomes available no earlier than the end of its period.
    """
    source, frame, is_revision = versions.source, versions.frame, versions.is_revision
    assert versions.grid
    revised = np.flatnonzero(is_revision | np.roll(is_revision, -1))
    records = np.cumsum(~is_revision[revised])
    sums = {}
    for column in frame.columns.drop([*source.keys, AVAILABLE_AT]):
        if source.get_rule(column) == "sum":
            sums[column] = values = frame[column].to_numpy(float, copy=True)
            if source.available_at:
                values[revised] = pd.Series(values[revised]).groupby(records).cumsum()
            else:  # a later copy of the log has lost all of the period's events
                values[is_revision & np.isnan(values)] = 0
    frame = frame.assign(**sums)
    if not is_target:
        return frame
    available_at = np.maximum(
        versions.available_at, compute_period_ends(versions.grid, versions.periods)
    )
    is_replaced = np.append(is_revision[1:] & (available_at[1:] == available_at[:-1]), False)
    frame = frame.assign(**{AVAILABLE_AT: pd.DatetimeIndex(available_at, dtype="M8[us, UTC]")})
    return frame[~is_replaced].reset_index(drop=True)


def _fill_absent_periods(
    study: Study, name: str, versions: VersionedTable, origin: pd.Timestamp | None
) -> pd.DataFrame:
    """Return the frame with a fill row for each period that had no row when it was due.

    A late row is preceded by a fill row too, since a gap would reveal that the row will arrive.
    """
    source, grid, frame = versions.source, versions.grid, versions.frame
    assert grid
    fills, bounds = get_fill_values(study, name, frame), versions.bounds
    periods, available_at = versions.periods, versions.available_at
    series = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    # A row with no value in a filled column neither starts a series nor extends the source.
    has_fill_column = frame[list(fills)].notna().any(axis=1).to_numpy()
    last = int(periods[has_fill_column].max())
    last = last if origin is None else max(last, _get_last_due_period(source, grid, origin))
    first_periods = np.minimum.reduceat(np.where(has_fill_column, periods, last + 1), bounds[:-1])
    counts = last + 1 - first_periods
    if counts.sum() > MAX_ROWS:
        raise InputError(
            f"{study.format_config_location('sources', name)}: with its zeros, "
            f'source "{name}" is past the limit of '
            f"{MAX_ROWS:,} rows. Keep fewer series or less history, or state a longer `frequency`."
        )

    # A cell for each period of each series, from its first on.
    shifts = np.cumsum(counts) - counts - first_periods
    cell_series = np.repeat(np.arange(len(counts)), counts)
    cell_periods = np.arange(len(cell_series)) - shifts[cell_series]
    cells, is_in_range = (
        shifts[series] + periods,
        (periods >= first_periods[series]) & (periods <= last),
    )
    first_row_at = _compute_earliest_times(
        len(cell_series), cells[is_in_range], available_at[is_in_range]
    )
    first_value_at = _compute_earliest_times(
        len(cell_series), cells[has_fill_column], available_at[has_fill_column]
    )
    series_started_at = pd.Series(first_value_at).groupby(cell_series).cummin().to_numpy()

    span = np.arange(first_periods.min(), last + 1)
    if _has_due_times(source):
        due_at = to_microseconds(
            compute_declared_availability(
                source, grid, pd.DataFrame({source.time: grid.to_dates(span)})
            )
        )
    else:
        published_at = _compute_earliest_times(
            len(span), periods[has_fill_column] - span[0], available_at[has_fill_column]
        )
        due_at = np.minimum.accumulate(published_at[::-1])[::-1]
        due_at = (
            np.maximum(due_at, compute_period_ends(grid, span))
            if name == study.target_source
            else due_at
        )
    known_at = np.maximum(series_started_at, due_at[cell_periods - span[0]])
    filled_cells = np.flatnonzero(known_at < first_row_at)

    added = (
        frame[source.series_columns].take(bounds[cell_series[filled_cells]]).reset_index(drop=True)
    )
    added[source.time] = grid.to_dates(span).take(cell_periods[filled_cells] - span[0])
    added[AVAILABLE_AT] = pd.DatetimeIndex(known_at[filled_cells], dtype="M8[us, UTC]")
    for column in frame.columns.drop([*source.keys, AVAILABLE_AT]):
        empty = frame[column].array.take(np.full(len(filled_cells), -1), allow_fill=True)
        added[column] = (
            np.full(len(filled_cells), float(fills[column])) if column in fills else empty
        )
    insert_positions = encode_record_keys(series, periods).searchsorted(
        encode_record_keys(cell_series[filled_cells], cell_periods[filled_cells])
    )
    order = np.insert(
        np.arange(len(frame)), insert_positions, len(frame) + np.arange(len(filled_cells))
    )
    return pd.concat([frame, added], ignore_index=True).take(order).reset_index(drop=True)


def _compute_earliest_times(
    count: int, indices: np.ndarray, available_at: np.ndarray
) -> np.ndarray:
    earliest = np.full(count, END_OF_TIME)
    np.minimum.at(earliest, indices, available_at)
    return earliest
