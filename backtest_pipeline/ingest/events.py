"""Aggregate an event log, such as sales lines, by series, period and availability time."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.dates import DAY
from backtest_pipeline.ingest.parsing.daylight_saving import Instants, compute_latest_instants
from backtest_pipeline.ingest.parsing.event_times import read_event_times
from backtest_pipeline.ingest.parsing.time_index import get_column_zone
from backtest_pipeline.ingest.parsing.times import ParsedTimes
from backtest_pipeline.ingest.parsing.values import is_numeric_column, read_series
from backtest_pipeline.ingest.readers.table import UNNAMED_PREFIX, Table
from backtest_pipeline.ingest.records import Records, parse_value_columns
from backtest_pipeline.ingest.table.derived import compute_period_ends
from backtest_pipeline.ingest.table.ordering import compute_combined_ranks
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.ingest.tables import FILE_DATE, read_source_cells
from backtest_pipeline.ingest.validation.schema import get_referenced_columns
from backtest_pipeline.ingest.validation.values import validate_zone_in_notes


def read_events(study: Study, name: str, input_frame: pd.DataFrame | None = None) -> Records:
    source, table = study.sources[name], read_source_cells(study, name, input_frame)
    grid, time = (
        PeriodGrid.from_frequency(study.frequency, study.timezone, study.holidays),
        str(source.time),
    )
    columns = _select_value_columns(study, name, table)
    value_columns = [column for column in columns if source.get_event_rule(column) != "count"]
    values = dict.fromkeys(columns) | parse_value_columns(study, name, table, value_columns)
    events = pd.DataFrame({c: read_series(table, c) for c in source.series}, range(len(table)))

    availability_column = FILE_DATE if source.available == "from_file_name" else source.available_at
    time_columns = list(dict.fromkeys(filter(None, [time, availability_column])))
    zone = source.timezone or study.timezone
    table = replace(table, cells=table.cells[time_columns])  # release the memory of the other cells
    times = read_event_times(table, time_columns, zone, source.date_order)
    validate_zone_in_notes(study, name, times)
    columns_by_label = ((time, time), (AVAILABLE_AT, source.available_at))
    naive = tuple(
        label for label, column in columns_by_label if column and not times[column].has_offset.any()
    )
    event_times = _resolve_event_times(times[time], get_column_zone(study, name, time), grid)
    table = table.drop_cells()
    is_target = name == study.target_source
    available_at = (
        compute_latest_instants(
            times[availability_column], get_column_zone(study, name, availability_column)
        )
        if availability_column
        else None
    )
    del times
    periods = grid.to_periods(event_times)
    events[time] = grid.to_dates(periods)
    if available_at is not None:
        available_at = available_at.view("int64")
        if is_target and source.available_at:  # on-time events then share one row
            available_at = np.maximum(available_at, compute_period_ends(grid, periods))
        events[AVAILABLE_AT] = pd.DatetimeIndex(available_at, dtype="M8[us, UTC]")
    del periods
    frame = _aggregate_events(events, values, source, to_microseconds(event_times))
    if (
        is_target
        and source.available != "from_file_name"
        and _is_last_period_incomplete(event_times, grid)
    ):
        frame = _clear_last_period(frame, source)
    return Records(frame, table, grid, naive)


def _select_value_columns(study: Study, name: str, table: Table) -> list[str]:
    """Return the columns that the study references or, if there are none, all numeric columns."""
    source, referenced = study.sources[name], get_referenced_columns(study, name)
    for column, key_path in referenced.items():
        if source.get_rule(column) is None or column in source.keys:
            raise InputError(
                f'{study.format_config_location(*key_path)}: source "{name}" holds events, '
                "and has no rule that can "
                f'combine "{column}". State one for a column of values, as in '
                "`aggregate: {units: sum}`."
            )
    if referenced or source.aggregate == "count":
        return list(referenced) or ["count"]
    candidates = table.cells.columns.difference(
        [*source.keys, source.available_at, *source.text], False
    )
    return [
        c for c in candidates if not c.startswith(UNNAMED_PREFIX) and is_numeric_column(table, c)
    ]


def _resolve_event_times(times: ParsedTimes, zone: str, grid: PeriodGrid) -> pd.DatetimeIndex:
    """Return each event's instant if `grid` is sub-daily, and otherwise its wall-clock time."""
    span = None if times.has_time.any() else times.span or DAY
    if span and span.seconds > grid.step.seconds:
        times.column.reject_cells(
            ~times.has_time,
            f"names {span}, and the study's periods are {grid.step}. Change its `frequency`, or "
            "name the column of hours as `time_of_day`.",
        )
    event_times = times.wall
    if grid.is_sub_daily or zone != grid.zone or times.has_offset.any():
        instants = pd.DatetimeIndex(Instants.from_times(times, zone).early, tz="UTC").tz_convert(
            grid.zone
        )
        if grid.is_sub_daily:
            return instants.take(times.column.codes)
        # A date without a time of day is not shifted between zones.
        if (event_times != event_times.astype("M8[D]")).any():
            event_times = instants.tz_localize(None).to_numpy()
    return pd.DatetimeIndex(event_times[times.column.codes], copy=False)


def _aggregate_events(
    events: pd.DataFrame, values: dict[str, Any], source: Source, event_times: np.ndarray
) -> pd.DataFrame:
    """Return one row for each distinct row of `events`, with `values` aggregated.

    A sum holds the increment at its availability time. Every other rule covers all events known by
    then.
    """
    groups, ranks = pd.factorize(compute_combined_ranks(events, list(events))[0], sort=True)
    representative_rows = np.empty(len(ranks), np.int64)
    representative_rows[groups] = np.arange(len(groups))
    frame = events.take(representative_rows)
    # Each dated file is a complete copy of the log, independent of earlier files.
    records = compute_combined_ranks(frame, source.keys)[0] if source.available_at else ranks
    by_group = pd.Categorical.from_codes(groups, pd.RangeIndex(len(ranks)), validate=False)

    def group_cells(cells: Any) -> Any:
        return pd.Series(cells, copy=False).groupby(by_group, observed=False)

    def accumulate_parts(parts: pd.Series, operation: str) -> pd.Series:
        return parts.groupby(records).transform(f"cum{operation}").groupby(records).ffill()

    for column, cells in values.items():
        rule = source.get_event_rule(column)
        if rule == "count":
            combined = np.bincount(groups)
        elif rule == "sum":
            combined = group_cells(cells).sum()
        elif rule == "mean":
            combined = accumulate_parts(group_cells(cells).sum(), "sum") / accumulate_parts(
                group_cells(cells).count(), "sum"
            )
        elif rule in ("min", "max"):
            combined = accumulate_parts(group_cells(cells).agg(rule), rule)
        else:
            # Break ties in time by value, since the result must not depend on row order.
            order = np.lexsort([pd.factorize(cells, sort=True)[0], event_times])
            operation = "min" if rule == "first" else "max"
            sort_ranks = np.where(pd.isna(cells), np.nan, np.argsort(order))
            selected_ranks = (
                accumulate_parts(group_cells(sort_ranks).agg(operation), operation)
                .fillna(-1)
                .to_numpy(int)
            )
            combined = pd.Series(cells).take(order).reset_index(drop=True).reindex(selected_ranks)
        frame[column] = pd.Series(combined).set_axis(frame.index)
    return frame


def _is_last_period_incomplete(event_times: pd.DatetimeIndex, grid: PeriodGrid) -> bool:
    """Return whether the last period is still in progress, or the log stops days before its end.

    A trailing gap counts only if it is more than twice as long as every other gap.
    """
    next_period = grid.to_periods(pd.DatetimeIndex([event_times.max()])) + 1
    if grid.get_start(next_period[0]) > pd.Timestamp.now(tz="UTC"):
        return True
    if grid.step.seconds <= DAY.seconds:
        return False
    days = np.sort(pd.unique(event_times.to_numpy().astype("M8[D]").view("int64")))
    next_start = grid.to_wall_clock(next_period)
    gaps = np.diff(days, append=next_start.to_numpy().astype("M8[D]").view("int64")) - 1
    return bool(gaps[-1] > 2 * gaps[:-1].max(initial=0))


def _clear_last_period(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Replace the last period's rows by one null row per series, to prevent zero filling."""
    is_last_period = frame[source.time] == frame[source.time].max()
    series_keys = (
        frame[source.series_columns].drop_duplicates() if source.series else frame.iloc[:1, :0]
    )
    time_columns = [column for column in (str(source.time), AVAILABLE_AT) if column in frame]
    empty = series_keys.assign(
        **{column: frame[column][is_last_period].min() for column in time_columns}
    )
    return pd.concat([frame[~is_last_period], empty.astype(frame.dtypes[time_columns])])
