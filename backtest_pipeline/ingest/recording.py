"""Build a version history for a source that is overwritten, from the changes between loads."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.ingest.availability import (
    compute_declared_availability,
    join_versions,
    split_known_ahead_sources,
)
from backtest_pipeline.ingest.load_log import PREVIOUS_LOAD_AT, LoadLog
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable


@dataclass(frozen=True, eq=False)
class Recording:
    table: SourceTable
    first_loaded_at: pd.Timestamp
    revised: pd.DataFrame  # versions that overwrote a value after its declared availability time


def record_load(
    log: LoadLog, source: Source, loaded: SourceTable, loaded_at: pd.Timestamp, persist: bool
) -> Recording:
    """Return the version history including `loaded`. If `persist`, append changes to `log`."""
    rows = log.read_rows(loaded)
    previous_load_at = (
        None if rows is None else max(filter(None, [log.last_load, rows[AVAILABLE_AT].max()]))
    )
    # A clock that was set back must not put a new version before an old one.
    loaded_at = (
        loaded_at
        if previous_load_at is None
        else max(loaded_at, previous_load_at + pd.Timedelta(microseconds=1))
    )
    changes = _normalize_dtypes(loaded.frame, source)
    if source.known_ahead:
        changes = changes.drop_duplicates(source.keys, keep="last")
    if rows is not None:
        rows, changes = _align_series_dtypes(rows, changes, source)
        changes = _extract_changes(
            rows, changes, source, _get_coverage_start(loaded, source, loaded_at)
        )
    changes = changes.assign(**{AVAILABLE_AT: loaded_at, PREVIOUS_LOAD_AT: previous_load_at})
    changes = changes.astype(dict.fromkeys([AVAILABLE_AT, PREVIOUS_LOAD_AT], "datetime64[us, UTC]"))
    if persist:
        log.append_changes(changes, loaded, loaded_at)
    rows = pd.concat([rows, changes], ignore_index=True)
    versions, revised = _build_joined_versions(rows, source, loaded)
    return Recording(replace(loaded, frame=versions), rows[AVAILABLE_AT].iloc[0], revised)


def _normalize_dtypes(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return `frame` with dtypes that do not depend on the series or missing values of one load."""
    dtypes = {
        name: "boolean" if frame[name].dtype.kind == "b" else float
        for name in _list_value_columns(frame, source)
        if frame[name].dtype.kind in "biu"
    }
    return frame.astype(dtypes | {c: frame[c].cat.categories.dtype for c in source.series_columns})


def _align_series_dtypes(
    rows: pd.DataFrame, load: pd.DataFrame, source: Source
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both frames, with the series columns whose dtypes differ converted to text."""
    text_dtypes = {c: "str" for c in source.series_columns if rows[c].dtype != load[c].dtype}
    return rows.astype(text_dtypes), load.astype(text_dtypes)


def _list_value_columns(frame: pd.DataFrame, source: Source) -> list[str]:
    return [name for name in frame if name not in (*source.keys, AVAILABLE_AT, PREVIOUS_LOAD_AT)]


def _get_coverage_start(
    loaded: SourceTable, source: Source, loaded_at: pd.Timestamp
) -> pd.Timestamp | None:
    """Return the date from which a record that the load lacks counts as withdrawn.

    Older records have left the export's rolling window.
    """
    if loaded.grid is None:
        return None
    current_date = loaded.grid.to_dates(np.array([loaded.grid.locate_instant(loaded_at)]))[0]
    return min(loaded.frame[source.time].min(), current_date)


def _compute_record_indices(rows: pd.DataFrame, source: Source) -> np.ndarray:
    if not source.keys:
        return np.zeros(len(rows), dtype=int)
    return rows.groupby(source.keys, sort=True).ngroup().to_numpy()


def _extract_changes(
    rows: pd.DataFrame, load: pd.DataFrame, source: Source, coverage_start: pd.Timestamp | None
) -> pd.DataFrame:
    """Return the new and changed rows of `load`, and an empty row for each withdrawn record."""
    record_indices = _compute_record_indices(
        pd.concat([rows[source.keys], load[source.keys]]), source
    )
    values = _list_value_columns(load, source)
    latest_rows = rows.set_axis(record_indices[: len(rows)])
    latest_rows, load = (
        latest_rows[~latest_rows.index.duplicated(keep="last")],
        load.set_axis(record_indices[len(rows) :]),
    )
    previous, current = latest_rows[values].reindex(load.index), load[values]
    is_unchanged = previous.eq(current).fillna(False).astype(bool) | (
        previous.isna() & current.isna()
    )
    changed = load[~is_unchanged.all(axis=1) | ~load.index.isin(latest_rows.index)]
    # In an event log, a period with no rows in `load` sums to 0, even if it was recorded as null.
    zeros = {name: 0.0 for name in values if source.is_event_log and source.get_rule(name) == "sum"}
    has_value = latest_rows[list(zeros)].ne(0) if zeros else latest_rows[values].notna()
    withdrawn = latest_rows[~latest_rows.index.isin(load.index) & has_value.any(axis=1)]
    if coverage_start is not None:
        withdrawn = withdrawn[withdrawn[source.time] >= coverage_start]
    return pd.concat([changed, withdrawn[source.keys].assign(**zeros)], ignore_index=True)


def _build_joined_versions(
    rows: pd.DataFrame, source: Source, loaded: SourceTable
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Like `_build_versions`, applying each `known_ahead` column's lead time separately."""
    base_source = source.model_copy(update={"known_ahead": {}})
    parts = [_build_versions(rows.drop(columns=list(source.known_ahead)), base_source, loaded)]
    if not source.known_ahead:
        return parts[0]
    for column, column_source in split_known_ahead_sources(source).items():
        parts.append(
            _build_versions(
                rows[[*source.keys, AVAILABLE_AT, PREVIOUS_LOAD_AT, column]], column_source, loaded
            )
        )
    versions, revised = zip(*parts, strict=True)
    joined = join_versions(versions, source.keys)[loaded.frame.columns]
    return joined, pd.concat(revised).drop_duplicates([*source.keys, AVAILABLE_AT])


def _build_versions(
    rows: pd.DataFrame, source: Source, loaded: SourceTable
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the log's `rows` in `SourceTable` form, and those that violated a declared delay."""
    record_indices = _compute_record_indices(rows, source)
    order = np.argsort(record_indices, kind="stable")
    rows, record_indices = rows.take(order).reset_index(drop=True), record_indices[order]
    is_revision = np.append(False, record_indices[1:] == record_indices[:-1])
    available_at, violates_delay = rows[AVAILABLE_AT], np.zeros(len(rows), dtype=bool)
    if source.declared_availability:
        declared_at = pd.Series(
            compute_declared_availability(source, loaded.grid, rows), rows.index
        )
        if source.available == "when_recorded":
            available_at = available_at.mask(
                rows[PREVIOUS_LOAD_AT].isna() & (declared_at < available_at), declared_at
            )
        else:
            # Use the declared time, unless a load after that time did not yet contain the version.
            is_late = rows[PREVIOUS_LOAD_AT] > declared_at
            available_at = available_at.where(is_late, declared_at)
            values = rows[_list_value_columns(rows, source)]
            previous = values.shift()
            is_overwritten = previous.notna() & previous.ne(values).fillna(True).astype(bool)
            violates_delay = (is_late & is_revision & is_overwritten.any(axis=1)).to_numpy()
    rows = rows.drop(columns=PREVIOUS_LOAD_AT).assign(**{AVAILABLE_AT: available_at})
    is_replaced = np.append(
        is_revision[1:] & (available_at.array[1:] == available_at.array[:-1]), False
    )
    versions = rows[~is_replaced].astype(dict.fromkeys(source.series_columns, "category"))
    return versions.reset_index(drop=True), rows[violates_delay]
