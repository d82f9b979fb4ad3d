"""Parse a table of cells into typed rows, in file order."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.daylight_saving import compute_latest_instants
from backtest_pipeline.ingest.parsing.time_index import DateResolver, get_column_zone
from backtest_pipeline.ingest.parsing.times import is_time_column, read_times
from backtest_pipeline.ingest.parsing.values import read_series, read_values
from backtest_pipeline.ingest.readers.table import UNNAMED_PREFIX, Table
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.ingest.tables import FILE_DATE, read_source_cells
from backtest_pipeline.ingest.validation.schema import get_referenced_columns
from backtest_pipeline.ingest.validation.values import (
    reject_sentinels,
    reject_total_series,
    validate_zone_in_notes,
)


@dataclass(frozen=True, eq=False)
class Records:
    """Rows typed like `SourceTable.frame`, with `available_at` only if the data contains it.

    The index of `frame` holds each row's position in `table`, for error messages.
    """

    frame: pd.DataFrame
    table: Table
    grid: PeriodGrid | None
    naive: tuple[str, ...]


def read_records(study: Study, name: str, input_frame: pd.DataFrame | None = None) -> Records:
    source, table = study.sources[name], read_source_cells(study, name, input_frame)
    availability_column = FILE_DATE if source.available == "from_file_name" else source.available_at
    time_columns = [
        column for column in dict.fromkeys((source.time, availability_column)) if column
    ]
    times = read_times(table, time_columns, source.timezone or study.timezone, source.date_order)
    validate_zone_in_notes(study, name, times)
    rows = pd.RangeIndex(len(table))
    series = pd.DataFrame({c: read_series(table, c) for c in source.series}, rows, copy=False)
    value_columns = [
        column for column in table.cells if column not in (*source.series, *time_columns)
    ]
    values = pd.DataFrame(parse_value_columns(study, name, table, value_columns), rows, copy=False)
    columns: dict[str, Any] = dict(series.items())
    available_at = (
        compute_latest_instants(
            times[availability_column], get_column_zone(study, name, availability_column)
        )
        if availability_column
        else None
    )
    grid = None
    if source.time:
        resolver = DateResolver(study, name, times[source.time], series, available_at, values)
        columns[source.time], grid = resolver.resolve_dates()
    if available_at is not None:
        columns[AVAILABLE_AT] = pd.DatetimeIndex(
            available_at.view("int64"), dtype="M8[us, UTC]", copy=False
        )
    keys = pd.DataFrame(columns, rows, copy=False)
    if source.wide and not source.has_period_columns:
        frame = _to_long_format(keys, values, source.wide)
    else:
        frame = pd.concat([keys, values], axis=1)
    if source.wide and name == study.target_source:
        reject_total_series(frame, source, study.format_config_location("sources", name))
    if source.wide and source.absent.get(source.wide) is not None and not source.available_at:
        frame = frame[frame[source.wide].notna()]  # an empty cell denotes an absent row
    if source.time and frame[source.time].hasnans:
        frame = frame[frame[source.time].notna()]
    naive = tuple(
        label
        for label, column in ((source.time, source.time), (AVAILABLE_AT, source.available_at))
        if label and column and not times[column].has_offset.any()
    )
    return Records(frame, table.drop_cells(), grid, naive)


def parse_value_columns(
    study: Study, name: str, table: Table, columns: list[str]
) -> dict[str, Any]:
    source, referenced = study.sources[name], get_referenced_columns(study, name)
    date_columns = [
        column
        for column in columns
        if column not in source.text
        and (table.cells[column].dtype.kind == "M" or not table.typed)
        and is_time_column(table, column)
    ]
    if source.has_period_columns:
        numeric_columns = validated_columns = columns
    elif source.wide:
        columns = [c for c in columns if c not in date_columns and _is_series_candidate(table, c)]
        numeric_columns = validated_columns = columns
    else:
        validated_columns = [column for column in referenced if column in columns]
        numeric_columns = [
            column
            for column in validated_columns
            if source.get_rule(column) not in (None, "first", "last")
        ]
        if name == study.target_source and source.get_event_rule(study.target_column) != "count":
            numeric_columns.append(study.target_column)
            if study.target_column not in columns:
                raise InputError(
                    f"{study.format_config_location('target')}: "
                    "the target must be a column of values."
                )
    unused = [] if _can_use_any_column(study, name) else set(columns) - set(validated_columns)
    values = read_values(
        table,
        columns,
        numbers=numeric_columns,
        text=source.text,
        unused=unused,
        decimal=source.decimal,
        missing=source.missing,
    )
    for column in validated_columns:
        if values[column].dtype.kind == "f" and (infinite := np.isinf(values[column])).any():
            raise InputError(
                f"{table.format_location(int(infinite.argmax()), column)}: the value is infinite. "
                "Correct it or leave it empty."
            )
    if "missing" not in source.model_fields_set:
        for column in (column for column in values if column not in unused):
            reject_sentinels(table, column, values[column])
    for column in date_columns:
        if column in values and values[column].dtype == "str":
            with suppress(InputError):  # a column that is not dates throughout stays text
                values[column] = _parse_datetime_column(study, name, table, column)
    return values


def _is_series_candidate(table: Table, column: str) -> bool:
    """Return whether `column` is neither a saved row index nor free text."""
    if column.startswith(UNNAMED_PREFIX):
        return False
    numeric = table.cells[column].dtype.kind in "iufb"
    return numeric or bool(table.get_column(column).to_text().str.contains("[0-9]").any())


def _can_use_any_column(study: Study, name: str) -> bool:
    uses_default_features = study.features is None or study.features.defaults
    return study.exposes_sources_to_code or (name != study.target_source and uses_default_features)


def _parse_datetime_column(study: Study, name: str, table: Table, column: str) -> Any:
    cells = table.get_column(column)
    rows = np.flatnonzero((cells.to_text() != "").to_numpy()[cells.codes])
    order = study.sources[name].date_order
    times = read_times(table.take(rows), [column], study.timezone, order)[column]
    has_offsets = times.has_offset.all()
    dates = np.full(len(table), "NaT", "M8[us]")
    dates[rows] = (times.wall - times.offset if has_offsets else times.wall)[times.column.codes]
    return pd.DatetimeIndex(dates, tz="UTC" if has_offsets else None).array


def _to_long_format(keys: pd.DataFrame, values: pd.DataFrame, value_name: str) -> pd.DataFrame:
    """Return one row for each cell of a wide table."""
    values = values.dropna(axis=1, how="all")
    names = pd.Categorical(values.columns.astype("str"))
    frame = keys.iloc[np.tile(np.arange(len(keys)), len(names))]
    frame.insert(0, "series", names.repeat(len(keys)))
    return frame.assign(**{value_name: values.to_numpy().ravel(order="F")})
