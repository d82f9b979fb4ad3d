"""Join forecasts with their actuals."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.engine.actuals import Actuals
from backtest_pipeline.engine.fold_context import FoldContext
from backtest_pipeline.engine.forecast import Forecast
from backtest_pipeline.features.calendar import count_holidays
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.models.intervals.conformal import format_quantile_column
from backtest_pipeline.runtime.chunks import iter_chunks
from backtest_pipeline.runtime.workers.resources import map_in_threads

Columns = Mapping[str, np.ndarray]


def score_forecasts(
    archive: Archive,
    actuals: Actuals,
    contexts: Sequence[FoldContext],
    forecasts: Mapping[str, Sequence[Forecast]],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the forecasts frame and its covariates. `forecasts` is by model, then origin."""
    study, model_count = archive.study, max(len(forecasts), 1)
    shared_columns = [_build_shared_columns(archive, actuals, context) for context in contexts]
    columns: dict[str, Any] = _concatenate_columns(shared_columns * model_count)
    time_dtypes = {
        "origin": pd.DatetimeIndex([contexts[0].origin]).as_unit("us").dtype,
        "event_time": archive.grid.to_event_times(np.arange(0)).dtype,
    }
    for name, dtype in time_dtypes.items():
        columns[name] = pd.DatetimeIndex(columns[name], dtype=dtype, copy=False)
    series = np.concatenate([context.rows.series for context in contexts])
    columns["series"] = _to_string_array(
        [pa.array(archive.series, pa.large_string()).take(series)] * model_count
    )
    covariates = {key: columns[key][: len(series)] for key in ("origin", "series", "horizon")}
    covariates |= _concatenate_columns([context.covariates for context in contexts])

    quantiles = [format_quantile_column(level) for level in study.quantiles]
    model_columns = [
        to_scored_columns(forecast, forecast.columns, forecast.fallback)
        for parts in forecasts.values()
        for forecast in parts
    ]
    if not model_columns:
        columns = {name: column[:0] for name, column in columns.items()}
        empty_columns = dict.fromkeys(["forecast", *quantiles], np.empty(0))
        model_columns = [empty_columns | {"fallback": np.empty(0, bool)}]
    models = [chunk for name in forecasts for chunk in _repeat_string(name, len(series))]
    columns |= _concatenate_columns(model_columns) | {"model": _to_string_array(models)}
    order = ["model", "origin", "series", "event_time", "horizon", "forecast", "actual", *quantiles]
    order += ["provisional", "fallback", *contexts[0].columns, "holiday"]
    frame = pd.DataFrame({name: columns[name] for name in order}, copy=False)
    return frame, pd.DataFrame(covariates, copy=False)


def to_scored_columns(forecast: Forecast, columns: Columns, is_fallback: np.ndarray) -> Columns:
    """Return `columns` plus `fallback`. Missed rows become NaN, so no model is scored on them."""
    if not forecast.missed:
        return {**columns, "fallback": is_fallback}
    blanked = {name: np.where(is_fallback, np.nan, values) for name, values in columns.items()}
    return blanked | {"fallback": np.zeros_like(is_fallback)}


def _build_shared_columns(archive: Archive, actuals: Actuals, context: FoldContext) -> Columns:
    """Return the columns that all models share, shaped (series, horizon)."""
    grid, calendar, rows = archive.grid, archive.study.holiday_calendar, context.rows
    shape = len(context.columns["history"]), rows.horizons[-1]
    periods = rows.periods[: shape[1]]
    holiday = (
        count_holidays(grid, periods, calendar) > 0 if calendar else np.zeros(len(periods), bool)
    )
    columns = {
        "origin": np.array(to_tick(context.origin)),
        "event_time": grid.to_event_times(periods).asi8,
        "horizon": rows.horizons.reshape(shape),
        "actual": actuals.get_values(rows).reshape(shape),
        "provisional": actuals.is_provisional(rows).reshape(shape),
        "holiday": holiday,
        **context.columns,
    }
    return {name: np.broadcast_to(values, shape) for name, values in columns.items()}


def _repeat_string(name: str, row_count: int) -> list[pa.Array]:
    """Return `name` repeated `row_count` times, in chunks that share one buffer."""
    lengths = [block.stop - block.start for block in iter_chunks(row_count)]
    chunk = pa.repeat(pa.scalar(name, pa.large_string()), max(lengths, default=0))
    return [chunk[:length] for length in lengths]


def _to_string_array(chunks: list[pa.Array]) -> Any:
    return pd.array(pa.chunked_array(chunks, pa.large_string()), dtype="str")


def _concatenate_columns(parts: Sequence[Columns]) -> dict[str, np.ndarray]:
    columns = ([part[name] for part in parts] for name in parts[0])
    joined = map_in_threads(partial(np.concatenate, axis=None), columns)
    return dict(zip(parts[0], joined, strict=True))
