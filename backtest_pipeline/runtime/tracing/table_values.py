"""The values that a forecaster holds, read as frames and written back.

This module and `captured_state` also run in a model's own interpreter: see `portable`.
"""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.groupby import DataFrameGroupBy, SeriesGroupBy

from backtest_pipeline.runtime.child_audit import ExternalTableHolder, HeldTable
from backtest_pipeline.runtime.tracing.captured_state import Reference, iter_references


def list_held_tables(forecaster: Any) -> list[HeldTable]:
    """Return the non-empty tables that the user's code holds, in this process or a child."""
    tables = []
    for held in iter_references(forecaster):
        if isinstance(held.value, ExternalTableHolder):
            tables += held.value.list_held_tables()
        elif (
            held.is_user_reference
            and (table := to_table(held.value)) is not None
            and not table.empty
        ):
            tables.append(HeldTable(held.name, table, partial(_write_back, held)))
    return tables


def to_table(value: Any) -> pd.DataFrame | None:
    """Return `value` as a frame, or None if its type is not supported."""
    if isinstance(value, DataFrameGroupBy | SeriesGroupBy):
        value = value.obj
    if isinstance(value, pd.DataFrame | pd.Series):
        return pd.DataFrame(value)
    if isinstance(value, float):
        return pd.DataFrame([value])
    if isinstance(value, np.ndarray) and value.ndim in (1, 2) and value.dtype.kind in "iuf":
        return pd.DataFrame(value)
    if type(value) in (list, dict) and value:
        numbers = value.values() if isinstance(value, dict) else value
        if all(isinstance(number, int | float | np.number) for number in numbers):
            return pd.DataFrame(pd.Series(value))
    if _is_polars(value, "Series"):
        return pd.DataFrame(value.to_pandas())
    if _is_polars(value, "DataFrame", "LazyFrame"):
        return value.lazy().collect().to_pandas()
    return None


def _write_back(held: Reference, table: pd.DataFrame, positions: list[int]) -> None:
    value, first = held.value, table.iloc[:, 0]
    value = value.obj if isinstance(value, DataFrameGroupBy | SeriesGroupBy) else value
    if isinstance(value, pd.DataFrame):
        for position in positions:
            value.isetitem(position, table.iloc[:, position].array)
    elif isinstance(value, pd.Series):
        value.iloc[:] = first.array
    elif isinstance(value, dict):
        value.update(zip(list(value), first, strict=True))
    elif isinstance(value, list):
        value[:] = first
    elif isinstance(value, float):
        held.set_value(first.iloc[0])
    elif isinstance(value, np.ndarray):
        new = table.to_numpy(value.dtype).reshape(value.shape)
        if not held.set_value(new):  # rebind if possible: `value` may share the source's memory
            with suppress(ValueError):  # a view of Arrow's memory is read-only
                value.flags.writeable = True
                value[...] = new
    else:  # Polars' objects are wrappers, of one attribute
        polars, names = sys.modules["polars"], table.columns[positions]
        columns = [polars.from_pandas(table[name]) for name in names]
        is_series = _is_polars(value, "Series")
        vars(value).update(vars(columns[0] if is_series else value.with_columns(columns)))


def _is_polars(value: Any, *class_names: str) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and any(isinstance(value, getattr(polars, n)) for n in class_names)
