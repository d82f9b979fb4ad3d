"""Convert the caller's tables to pandas frames, with series names and dates as columns."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.inference.proposal import DEFAULT_SOURCE_NAME


def to_source_frames(data: Any) -> dict[str, pd.DataFrame]:
    """Return `data` as frames by source. They share the caller's memory, with copy-on-write."""
    tables = data if isinstance(data, Mapping) else {DEFAULT_SOURCE_NAME: data}
    if not tables:
        raise InputError('The dict of frames is empty. Pass one such as {"sales": frame}.')
    for name in tables:
        if not isinstance(name, str) or not name or "." in name:
            raise InputError(f"{name!r} cannot name a source. Use text without a full stop.")
    return {
        name: _move_index_to_columns(convert_to_pandas(table, name), name)
        for name, table in tables.items()
    }


def convert_to_pandas(table: Any, name: str) -> pd.DataFrame:
    """Return the source `name` as a pandas frame in which date columns are still dates."""
    if isinstance(table, pd.Series):
        return table.to_frame("value" if table.name is None else table.name)
    if isinstance(table, pd.DataFrame):
        return table
    try:
        collected = nw.from_native(table).lazy().collect()
    except TypeError:
        raise InputError(
            f'The source "{name}" must be a pandas or Polars frame, not a {type(table).__name__}.'
            + (
                " Read the file first, or use `run_backtest` for a study file."
                if isinstance(table, str) or hasattr(table, "__fspath__")
                else ""
            )
        ) from None
    frame = collected.to_pandas()
    # Polars casts Date to midnight, whereas a date in `available_at` means the end of that day.
    for column, dtype in collected.schema.items():
        if dtype == nw.Date:
            frame[column] = pd.arrays.ArrowExtensionArray(collected[column].to_arrow())
    return frame


def _move_index_to_columns(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    if isinstance(frame.columns, pd.MultiIndex):
        raise InputError(
            f'The frame "{name}" has several rows of column names. Keep one, or `stack()` the rest.'
        )
    if isinstance(frame.columns, pd.PeriodIndex):
        frame = frame.set_axis(frame.columns.to_timestamp(), axis=1)
    frame = frame.rename(columns=str).rename_axis(columns=None)
    for repeated in frame.columns[frame.columns.duplicated()]:
        raise InputError(f'The frame "{name}" has two columns called "{repeated}". Rename one.')
    flat_frame, position = frame.reset_index(drop=True), 0
    for level_index in range(frame.index.nlevels):
        level = frame.index.get_level_values(level_index)
        if (column := _choose_column_name(level, flat_frame)) is not None:
            flat_frame.insert(position, column, level)
            position += 1
    periods = [
        column for column, dtype in flat_frame.dtypes.items() if isinstance(dtype, pd.PeriodDtype)
    ]
    for column in periods:
        flat_frame[column] = flat_frame[column].dt.start_time
    return flat_frame


def _choose_column_name(level: pd.Index, frame: pd.DataFrame) -> str | None:
    """Return the column name for an index `level`, or None for row numbers or a duplicate."""
    if level.name is not None:
        return None if str(level.name) in frame else str(level.name)
    if pd.api.types.is_numeric_dtype(level):
        return None
    if any(level.equals(pd.Index(column)) for _, column in frame.items()):
        return None
    has_dates = level.inferred_type in ("datetime64", "datetime", "date", "period")
    # Text may be dates too, and the name of a column of dates does not matter.
    column = "date" if has_dates else "index"
    while column in frame:
        column += "_"
    return column
