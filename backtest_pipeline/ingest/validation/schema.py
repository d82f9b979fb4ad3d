"""The pandera schema that a source's declaration implies."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pandera.pandas as pa
from pandera.errors import SchemaError, SchemaErrors

from backtest_pipeline.config.models import collect_forecast_columns
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.table.factorization import find_distinct
from backtest_pipeline.ingest.table.ordering import is_strictly_sorted
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable


def validate_schema(study: Study, name: str, table: SourceTable) -> None:
    """Raise `InputError` if `table` violates its declaration or a `SourceTable` invariant."""
    try:
        build_schema(study, name, table.grid).validate(table.frame, inplace=True)
    except (SchemaError, SchemaErrors) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{study.format_config_location('sources', name)}: "
            f'source "{name}" does not fit the study: {cause}'
        ) from None


def build_schema(study: Study, name: str, grid: PeriodGrid | None) -> pa.DataFrameSchema:
    source = study.sources[name]
    columns = {column: pa.Column(nullable=True) for column in get_referenced_columns(study, name)}
    columns |= {column: pa.Column("category") for column in source.series_columns}
    columns[AVAILABLE_AT] = pa.Column(checks=_make_dtype_check("datetime64[us, UTC]"))
    if source.time and grid:
        dtype = f"datetime64[us, {grid.zone}]" if grid.is_sub_daily else "datetime64[us]"
        on_grid = _make_check(
            lambda dates: _is_on_grid(dates, grid), f"dates that fit periods of {grid.step}"
        )
        columns[source.time] = pa.Column(checks=[_make_dtype_check(dtype), on_grid])
    if name == study.target_source:
        finite = _make_check(
            lambda values: values.dtype.kind in "if" and not np.isinf(values).any(),
            "finite numbers",
        )
        columns[study.target_column] = pa.Column(checks=finite, nullable=True)
    checks = [
        _make_check(lambda frame: len(frame) > 0, "at least one row"),
        _make_check(
            lambda frame: is_strictly_sorted(frame, [*source.keys, AVAILABLE_AT]),
            "one row for each key and available_at, in order",
        ),
    ]
    return pa.DataFrameSchema(columns, checks=checks, name=name)


def get_used_columns(study: Study, name: str) -> dict[str, tuple[str, ...]]:
    """Return the key path of each column of source `name` that is referenced outside `sources`."""
    references = study.totals_columns | {
        reference: (*key_path, key)
        for key_path, features in study.get_feature_blocks().items()
        for key in ("columns", "latest")
        for reference in getattr(features, key)
    }
    references |= collect_forecast_columns(study.models)
    references |= study.condition_columns | {study.target: ("target",)}
    return {
        reference.partition(".")[2]: key_path
        for reference, key_path in references.items()
        if reference.partition(".")[0] == name
    }


def get_referenced_columns(study: Study, name: str) -> dict[str, tuple[str, ...]]:
    """Return `get_used_columns`, plus the columns that the source's own settings reference."""
    source = study.sources[name]
    rules = source.aggregate if isinstance(source.aggregate, dict) else {}
    columns_by_key: dict[str, Any] = {
        "absent": source.absent,
        "aggregate": rules,
        "known_ahead": source.known_ahead,
    }
    return {
        column: ("sources", name, key)
        for key, columns in columns_by_key.items()
        for column in columns
    } | get_used_columns(study, name)


def _make_check(predicate: Callable[[Any], bool], expected: str) -> pa.Check:
    return pa.Check(predicate, error=f"expected {expected}", ignore_na=False, n_failure_cases=3)


def _make_dtype_check(dtype: str) -> pa.Check:
    return _make_check(lambda column: str(column.dtype) == dtype, dtype)


def _is_on_grid(column: pd.Series, grid: PeriodGrid) -> bool:
    dates = pd.DatetimeIndex(find_distinct(column.array.asi8), dtype=column.dtype)
    return np.array_equal(
        to_microseconds(grid.to_dates(grid.to_periods(dates))), to_microseconds(dates)
    )
