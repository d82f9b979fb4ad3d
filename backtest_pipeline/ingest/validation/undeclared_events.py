"""Reject sources that look like undeclared event logs, or like counts with the zeros omitted."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.records import Records
from backtest_pipeline.ingest.table.derived import get_fill_values
from backtest_pipeline.ingest.table.factorization import find_distinct
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.table.versions import END_OF_TIME, VersionedTable

_MIN_SUSPICIOUS_SHARE = 0.05  # of rows, or of periods
_MIN_GAP_COUNT = 5


class OmittedZerosError(InputError):
    """The target looks like counts whose zeros are left out."""


def reject_undeclared_events(
    study: Study, name: str, records: Records, deduplicated: pd.DataFrame
) -> None:
    """Raise `InputError` if the duplicate rows in `records` look like separate events.

    `deduplicated` is `records` without exact duplicates. Duplicates across overlapping files are
    allowed.
    """
    source, rows = study.sources[name], records.frame
    if source.rows or not records.grid or len(deduplicated) == len(rows):
        return
    files = records.table.location
    keys = rows[[key for key in (*source.keys, AVAILABLE_AT) if key in rows]]
    is_duplicate = keys.assign(
        _file=0 if isinstance(files, str) else files.codes[rows.index]
    ).duplicated()
    is_suspicious = False
    if any(source.get_rule(column) == "sum" for column in rows.columns.drop(keys.columns)):
        is_suspicious = (
            is_duplicate.mean() > _MIN_SUSPICIOUS_SHARE or records.grid.step == study.frequency
        )
    elif name == study.target_source and is_duplicate.mean() > _MIN_SUSPICIOUS_SHARE:
        # Rows that differ are rejected as conflicts. Here all rows of a series have the same value.
        series = [deduplicated[column] for column in source.series_columns] or np.zeros(
            len(deduplicated)
        )
        varies = deduplicated[study.target_column].groupby(series).nunique() > 1
        is_suspicious = len(deduplicated) > _MIN_GAP_COUNT and not varies.any()
    if is_suspicious and is_duplicate.any():
        raise InputError(
            f"{records.table.format_location(is_duplicate.idxmax())} repeats an earlier row "
            f"({is_duplicate.sum():,} "
            "do). If each row is an event, such as a sales line, state `rows: events` and "
            "`aggregate: sum`. If repeats are to be dropped, state `rows: periods`."
        )


def reject_undeclared_gaps(study: Study, name: str, table: SourceTable) -> None:
    source, column, location = (
        study.sources[name],
        study.target_column,
        study.format_config_location("sources", name),
    )
    if fills := get_fill_values(study, name, table.frame):
        _reject_outlier_dates(VersionedTable(source, table), location, list(fills))
    is_undeclared = not (source.is_event_log or column in source.absent)
    if name != study.target_source or not (is_undeclared or (fills and source.known_ahead)):
        return
    if (table.frame[column] == fills.get(column, 0)).any():
        return
    versions = VersionedTable(source, table)
    if not _has_gaps(versions):
        return
    rows = versions.find_known_rows(END_OF_TIME)
    series = np.repeat(
        np.arange(len(versions.bounds) - 1), np.diff(rows.searchsorted(versions.bounds))
    )
    values, gaps = (
        versions.get_values(column, rows),
        _count_missing_periods(versions, series, versions.periods[rows]),
    )
    if is_undeclared and (share := _estimate_omitted_zero_share(series, values, gaps)):
        raise OmittedZerosError(
            f'{location}: "{column}" looks like counts with the zeros left out: it is never 0, and '
            f"{share:.0%} of its periods have no row. If those are zeros, state "
            f"`absent: {{{column}: 0}}`. If they are unknown, state `absent: {{{column}: null}}`."
        )
    if not is_undeclared and np.count_nonzero(gaps) >= _MIN_GAP_COUNT:
        raise InputError(
            f"{study.format_config_location('sources', name, 'known_ahead')}: "
            f'"{name}" has no row where "{column}" '
            f"is {fills[column]:g}, so a row that is known ahead would give away a sale. Keep the "
            "plan for all periods in a source of its own, with `available_before`."
        )


def _has_gaps(versions: VersionedTable) -> bool:
    """Return whether any series lacks a row between its first and last period."""
    assert versions.grid
    dates, bounds = versions.frame[versions.source.time].array, versions.bounds
    first, last = (
        versions.grid.to_periods(pd.DatetimeIndex(dates[rows]))
        for rows in (bounds[:-1], bounds[1:] - 1)
    )
    return bool((last - first + 1).sum() > np.count_nonzero(~versions.is_revision))


def _count_missing_periods(
    versions: VersionedTable, series: np.ndarray, periods: np.ndarray
) -> np.ndarray:
    """Return the number of missing periods before each row, ignoring weekly slots that never have a
    row.
    """
    assert versions.grid
    steps, is_same_series = np.diff(periods, prepend=0), np.diff(series, prepend=-1) == 0
    periods_per_week, remainder = divmod(7 * 86_400, versions.grid.step.seconds)
    periods_per_week = 5 if versions.grid.step.unit == "business day" else periods_per_week
    if periods_per_week > 1 and not remainder:
        is_slot_used = np.bincount(periods % periods_per_week, minlength=periods_per_week) > 0
        steps = np.diff(
            periods // periods_per_week * is_slot_used.sum()
            + np.cumsum(is_slot_used)[periods % periods_per_week],
            prepend=0,
        )
    return np.where(is_same_series, np.maximum(steps - 1, 0), 0)


def _estimate_omitted_zero_share(series: np.ndarray, values: np.ndarray, gaps: np.ndarray) -> float:
    """Return the share of periods without a row if series with many gaps often sell one unit, else
    0.
    """
    rows, missing, runs = (np.bincount(series, weights) for weights in (None, gaps, gaps > 0))
    has_many_gaps = (missing >= _MIN_SUSPICIOUS_SHARE * (rows + missing)) & (runs >= 2)
    positive_values = values[has_many_gaps[series] & (values > 0)]
    if runs[has_many_gaps].sum() < _MIN_GAP_COUNT or not len(positive_values):
        return 0
    # A unit is 1, or a series' own smallest amount: a case of six, or one item's price.
    by_series = pd.Series(positive_values).groupby(series[has_many_gaps[series] & (values > 0)])
    unit, maximum = (by_series.transform(operation).to_numpy() for operation in ("min", "max"))
    is_multiple = np.isclose(positive_values / unit, np.round(positive_values / unit))
    is_single_unit = (positive_values == unit) & ((unit == 1) | (maximum > unit))
    share = missing.sum() / (rows + missing).sum()
    return (
        share
        if is_multiple.mean() > 0.9
        and is_single_unit.mean() >= _MIN_SUSPICIOUS_SHARE / 2
        and share >= 0.01
        else 0
    )


def _reject_outlier_dates(versions: VersionedTable, location: str, columns: list[str]) -> None:
    """Raise `InputError` for an isolated date, since a mistyped year would add years of zeros."""
    assert versions.grid
    has_value = (
        versions.frame[columns].notna().any(axis=1).to_numpy() | versions.source.is_event_log
    )
    periods = find_distinct(versions.periods[has_value])
    if len(periods) < 2 * _MIN_GAP_COUNT:
        return
    gap_index = int(np.diff(periods).argmax())
    gap, before, after = (
        periods[gap_index + 1] - periods[gap_index],
        gap_index + 1,
        len(periods) - gap_index - 1,
    )
    is_long_gap = gap * versions.grid.step.seconds > 180 * 86_400 and gap > 10 * np.median(
        np.diff(periods)
    )
    if is_long_gap and min(before, after) <= 2:
        outlier = versions.grid.to_dates(periods[[gap_index if before < after else gap_index + 1]])[
            0
        ]
        raise InputError(
            f"{location}: {outlier:%Y-%m-%d} lies {gap:,} periods from the other dates, "
            "and all between would be filled. Correct the date, or remove its rows."
        )
