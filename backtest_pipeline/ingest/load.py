"""Load a declared source into a `SourceTable`: read, parse, sort, add availability, validate."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
import pyarrow as pa

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.ingest.availability import (
    add_known_ahead_versions,
    compute_declared_availability,
)
from backtest_pipeline.ingest.dated_files import extract_changes
from backtest_pipeline.ingest.events import read_events
from backtest_pipeline.ingest.parsing.values import cast_to_column_type
from backtest_pipeline.ingest.records import read_records
from backtest_pipeline.ingest.table.ordering import sort_and_deduplicate
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.validation.schema import get_used_columns, validate_schema
from backtest_pipeline.ingest.validation.series_names import validate_series_names
from backtest_pipeline.ingest.validation.undeclared_events import (
    reject_undeclared_events,
    reject_undeclared_gaps,
)


def load_sources(
    study: Study, input_frames: Mapping[str, pd.DataFrame] | None = None
) -> dict[str, SourceTable]:
    """Return every source of `study`. A frame in `input_frames` replaces its file or query."""
    input_frames = input_frames or {}
    reject_unknown_frames(study, input_frames)
    tables = {name: load_source(study, name, input_frames.get(name)) for name in study.sources}
    validate_series_names(study, tables)
    return tables


def reject_unknown_frames(study: Study, input_frames: Mapping[str, pd.DataFrame]) -> None:
    for name in input_frames:
        if name not in study.sources:
            hint = suggest_closest(name, study.sources) or f" It has {', '.join(study.sources)}."
            raise InputError(
                f'a frame is given for "{name}", but the study has no such source.{hint}'
            )


def load_source(study: Study, name: str, input_frame: pd.DataFrame | None = None) -> SourceTable:
    source = study.sources[name]
    if name == study.target_source and study.target_column in source.known_ahead:
        raise InputError(
            f"{study.format_config_location('sources', name, 'known_ahead')}: "
            "the target cannot be known ahead. Name only columns such as a promotion."
        )
    table = _read_sorted_table(study, name, input_frame)
    frame = _add_available_at(source, table)
    if name == study.target_source and frame[study.target_column].isna().all():
        raise InputError(
            f"{study.format_config_location('target')}: "
            f'the target "{study.target}" is empty in every row. '
            "Export it again, or name another column."
        )
    _validate_absent_types(study, name, frame)
    reject_undeclared_gaps(study, name, SourceTable(frame, table.grid))
    table = replace(table, frame=add_known_ahead_versions(frame, source, table.grid))
    validate_schema(study, name, table)
    pa.default_memory_pool().release_unused()
    return table


def _read_sorted_table(study: Study, name: str, input_frame: pd.DataFrame | None) -> SourceTable:
    """Return the sorted rows, with availability times only if the data contains them."""
    source = study.sources[name]
    records = (read_events if source.is_event_log else read_records)(study, name, input_frame)
    # Otherwise Arrow's memory pool retains the memory of the file's cells.
    pa.default_memory_pool().release_unused()
    if not len(records.frame):
        raise InputError(
            f'{study.format_config_location("sources", name)}: source "{name}" has no values.'
        )
    _require_aggregation_rules(study, name, records.grid)
    frame = sort_and_deduplicate(records.frame, source.keys, records.table)
    reject_undeclared_events(study, name, records, frame)
    if source.available == "from_file_name":
        frame = sort_and_deduplicate(extract_changes(frame, source), source.keys, records.table)
    return SourceTable(frame, records.grid, records.naive)


def _add_available_at(source: Source, table: SourceTable) -> pd.DataFrame:
    if AVAILABLE_AT in table.frame:
        return table.frame
    frame, available_at = (
        table.frame.copy(deep=False),
        compute_declared_availability(source, table.grid, table.frame),
    )
    frame.insert(len(source.keys), AVAILABLE_AT, pd.Series(available_at, frame.index, copy=False))
    return frame


def _validate_absent_types(study: Study, name: str, frame: pd.DataFrame) -> None:
    for column, value in study.sources[name].absent.items():
        try:
            if value is not None:
                cast_to_column_type(frame[column], value)
        except ValueError:
            raise InputError(
                f"{study.format_config_location('sources', name, 'absent')}: "
                f'"{column}" holds numbers, and '
                f'"{value}" is not one. Give a number, or list the column under `text`.'
            ) from None


def _require_aggregation_rules(study: Study, name: str, grid: PeriodGrid | None) -> None:
    if grid is None or grid.step.seconds >= study.frequency.seconds:
        return
    for column in get_used_columns(study, name):
        if study.sources[name].get_rule(column) is None:
            raise InputError(
                f"{study.format_config_location('sources', name)}: "
                f'source "{name}" has periods of {grid.step}, '
                f"finer than the study's {study.frequency}. State how to combine them, such as "
                f"`aggregate: {{{column}: mean}}`. The rules are sum, mean, min, max, first, last."
            )
