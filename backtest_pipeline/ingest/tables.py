"""Read a declared source into one table of cells, with the study's column names."""

import re
from dataclasses import replace

import pandas as pd

from backtest_pipeline.config.source import NIXTLA_COLUMNS
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.ingest.dated_files import extract_file_date
from backtest_pipeline.ingest.parsing.period_columns import convert_period_numbers, unpivot_table
from backtest_pipeline.ingest.readers.database import read_query
from backtest_pipeline.ingest.readers.file_discovery import find_files
from backtest_pipeline.ingest.readers.files import convert_frame_to_table, read_table
from backtest_pipeline.ingest.readers.table import (
    Layout,
    Table,
    concatenate_tables,
    normalize_column_name,
    strip_margins,
)
from backtest_pipeline.ingest.row_filter import RowFilter
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.ingest.validation.schema import get_referenced_columns
from backtest_pipeline.ingest.validation.values import reject_short_rows

FILE_DATE = "date in the file's name"
ColumnKeyPaths = dict[str, tuple[str, ...]]


def read_source_cells(study: Study, name: str, input_frame: pd.DataFrame | None) -> Table:
    """Return the source's data rows. With `from_file_name`, FILE_DATE holds each file's date."""
    source, required_columns = study.sources[name], _get_required_columns(study, name)
    filter_only_columns = [
        column for column, key_path in required_columns.items() if key_path[-1] == "where"
    ]
    tables, row_filter = [], RowFilter(source, filter_only_columns)
    for file, table in _read_tables(study, name, input_frame, required_columns).items():
        table = _normalize_column_names(table, study, name, required_columns)
        if source.time and not (table.typed or source.has_period_columns):
            table = strip_margins(table, source.time)
        table = row_filter.filter_table(table)
        reject_short_rows(table, source)
        if source.has_period_columns:
            table = unpivot_table(table, source)
        if source.available == "from_file_name":
            # A partition such as dt=2025-01-31 would make every row of every snapshot a change.
            partition_columns = [
                c for c in table.cells if f"{c}=" in file and c not in required_columns
            ]
            cells = table.cells.drop(columns=partition_columns).assign(
                **{FILE_DATE: extract_file_date(file)}
            )
            table = replace(table, cells=cells)
        tables.append(table)
    row_filter.reject_unmatched_values(study.format_config_location("sources", name, "where"))
    table = concatenate_tables(tables)
    if not len(table):
        raise InputError(
            f'{study.format_config_location("sources", name)}: source "{name}" is empty: '
            f"{tables[0].location} has no rows of data. Export it again, or remove the source."
        )
    if source.first_period:
        return convert_period_numbers(table, study, name)
    return merge_time_of_day(table, str(source.time), source.time_of_day)


def _get_required_columns(study: Study, name: str) -> ColumnKeyPaths:
    """Return the key path of the setting that references each required column."""
    source, source_path = study.sources[name], ("sources", name)
    required_columns: ColumnKeyPaths = dict.fromkeys(source.series, (*source_path, "series"))
    for key in ("time", "time_of_day", "available_at"):
        if (column := getattr(source, key)) is not None:
            required_columns[column] = (*source_path, key)
    if source.has_period_columns:
        del required_columns[str(source.time)]
    for column, key_path in get_referenced_columns(study, name).items():
        if source.wide and column != source.wide:
            raise InputError(
                f'{study.format_config_location(*key_path)}: source "{name}" is wide, '
                f'so its one column of values is "{source.wide}", not "{column}".'
            )
        if not source.wide and column != AVAILABLE_AT and source.get_event_rule(column) != "count":
            required_columns.setdefault(column, key_path)
    for key in ("text", "where"):
        required_columns |= {
            column: (*source_path, key)
            for column in getattr(source, key)
            if column not in required_columns
        }
    return required_columns


def _read_tables(
    study: Study, name: str, input_frame: pd.DataFrame | None, required_columns: ColumnKeyPaths
) -> dict[str, Table]:
    source, config_location = study.sources[name], study.format_config_location("sources", name)
    if input_frame is not None:
        if source.available == "from_file_name":
            raise InputError(
                f'{config_location}: source "{name}" takes its dates from file names, '
                "and a frame has none. "
                "Give the frame a column of publication times, and state `available_at`."
            )
        return {name: convert_frame_to_table(input_frame, f'the frame "{name}"')}
    if source.query and source.url_env:
        location = f'the query of "{name}"'
        return {name: read_query(source.query, source.url_env, source.timeout, location)}
    if source.path is None:
        raise InputError(
            f'{config_location}: source "{name}" has no data. State its `path` or `query`, '
            f'or pass sources={{"{name}": frame}} from Python.'
        )
    try:
        files = find_files(study.directory, source.path)
    except (OSError, ValueError, RuntimeError) as error:
        config_location = study.format_config_location("sources", name, "path")
        raise InputError(f'{config_location}: source "{name}": {error}') from None
    layout = Layout(
        tuple(required_columns),
        source.available_at,
        source.sheet,
        source.encoding,
        source.timezone,
        source.ignore,
    )
    return {location: read_table(file, layout, location) for location, file in files.items()}


def _normalize_column_names(
    table: Table, study: Study, name: str, required_columns: ColumnKeyPaths
) -> Table:
    source = study.sources[name]
    columns = list(table.cells.columns)
    for expected, key_path in required_columns.items():
        matches = [n for n, column in enumerate(columns) if column == expected] or [
            n
            for n, c in enumerate(columns)
            if normalize_column_name(c) == normalize_column_name(expected)
            and c not in required_columns
        ]
        if not matches:
            raise InputError(
                _format_missing_column_error(
                    table, expected, study.format_config_location(*key_path), name
                )
            )
        if len(matches) > 1:
            raise InputError(f'{table.location} has two columns called "{expected}". Rename one.')
        columns[matches[0]] = expected
    ignored = {normalize_column_name(column) for column in source.ignore}
    selected = [
        n
        for n, c in enumerate(columns)
        if c in required_columns or normalize_column_name(c) not in ignored
    ]
    names = pd.Series([columns[n] for n in selected], dtype=object)
    if AVAILABLE_AT in set(names) and source.available_at != AVAILABLE_AT:
        raise InputError(
            f"{study.format_config_location('sources', name)}: "
            f'source "{name}" has a column "{AVAILABLE_AT}" that it does '
            f"not use. State `available_at: {AVAILABLE_AT}`, or `ignore: {AVAILABLE_AT}`."
        )
    for repeated in names[names.duplicated()] if source.wide else ():
        raise InputError(f'{table.location} has two columns called "{repeated}". Rename one.')
    occurrences = names.groupby(names).cumcount()
    labels = [f"{c} ({n + 1})" if n else c for c, n in zip(names, occurrences, strict=True)]
    cells = table.cells if len(selected) == len(columns) else table.cells.iloc[:, selected]
    return replace(table, cells=cells.set_axis(labels, axis=1))


def _format_missing_column_error(table: Table, expected: str, location: str, name: str) -> str:
    columns = list(table.cells.columns)
    listed = ", ".join(f"{c:.80}" for c in columns[:30]) + (", ..." if len(columns) > 30 else "")
    hint = suggest_closest(expected, columns)
    if expected in NIXTLA_COLUMNS.values():
        hint = " Name its columns with `time` and, if it has several series, `series`."
    return (
        f'{location}: source "{name}" has no column "{expected}".\n'
        f"The columns of {table.location} are {listed or 'none'}.{hint}"
    )


def merge_time_of_day(table: Table, time: str, time_of_day: str | None) -> Table:
    """Return `table` with the `time_of_day` column merged into the `time` column."""
    if time_of_day is None:
        return table
    days, clocks = table.get_column(time), table.get_column(time_of_day)
    day = days.to_text().str.replace(r"[T ]00:00(:00)?$", "", regex=True)
    clock = clocks.to_text().map(lambda cell: re.sub(r"^(\d\d?)$", r"\1:00", cell))
    clocks.reject_cells(
        ~clock.str.match(r"\d\d?[:h]\d\d"), "is not an hour, or a time such as 06:15."
    )
    joined = day.array.take(days.codes) + " " + clock.array.take(clocks.codes)
    return replace(table, cells=table.cells.drop(columns=time_of_day).assign(**{time: joined}))
