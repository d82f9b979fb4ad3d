"""Join forecasts of sums with their actuals: the rows of totals.parquet."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.config.timing.training_origins import compute_training_window
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.execution.executor import Task
from backtest_pipeline.engine.fold_context import FoldContext
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.forecast import Forecast
from backtest_pipeline.evaluation.scores import to_scored_columns
from backtest_pipeline.features.calendar import count_holidays
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.metrics import divide_or_nan
from backtest_pipeline.models.error_scales import compute_recent_volume
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.hierarchy.history import aggregate_history
from backtest_pipeline.models.hierarchy.structure import Hierarchy

Columns = dict[str, np.ndarray]


def score_totals(
    backtest: Backtest, contexts: Sequence[FoldContext], forecasts: Mapping[str, Sequence[Forecast]]
) -> pd.DataFrame | None:
    """Return the sums with their actuals, or None. `forecasts` is by model, then origin.

    A closed period counts as 0. A sum has no actual if any other part of it has none.
    """
    study, actuals, grid = backtest.study, backtest.actuals, backtest.archive.grid
    if not (study.has_totals and forecasts):
        return None
    tasks = [Task(context.origin, detail=context) for context in contexts]
    frames: dict[str, list[pd.DataFrame]] = {name: [] for name in forecasts}
    scale_results = backtest.executor.map_tasks("Totals", _compute_scales, backtest.folds, tasks)
    for origin_index, (context, (hierarchy, scales)) in enumerate(
        zip(contexts, scale_results, strict=True)
    ):
        rows, calendar = context.rows, study.holiday_calendar
        keys = build_sum_keys(study, grid, context.origin, hierarchy)
        closed = actuals.is_closed(rows)
        actual = hierarchy.aggregate_values(np.where(closed, 0, actuals.get_values(rows)))
        provisional = (hierarchy.aggregate_values(actuals.is_provisional(rows)) > 0) & ~np.isnan(
            actual
        )
        holidays = count_holidays(grid, rows.periods, calendar) if calendar else np.zeros(len(rows))
        shared_columns = scales | {
            "holiday": hierarchy.aggregate_values(holidays) > 0,
            "closed": hierarchy.aggregate_values(~closed) == 0,
        }
        for name, model_forecasts in forecasts.items():
            totals, is_fallback = (
                model_forecasts[origin_index].totals,
                hierarchy.aggregate_values(model_forecasts[origin_index].fallback) > 0,
            )
            assert totals
            model_columns = dict(
                to_scored_columns(model_forecasts[origin_index], totals.columns, is_fallback)
            )
            flags = {"provisional": provisional, "fallback": model_columns.pop("fallback")}
            value_columns = {
                "forecast": model_columns["forecast"],
                "actual": actual,
            } | model_columns
            frames[name].append(
                pd.DataFrame({"model": name} | keys | value_columns | flags | shared_columns)
            )
    return pd.concat(
        [frame for model_frames in frames.values() for frame in model_frames], ignore_index=True
    )


def build_sum_keys(
    study: Study, grid: PeriodGrid, origin: pd.Timestamp, hierarchy: Hierarchy
) -> dict:
    """Return the key columns of each sum. Its times are those of its first period."""
    keys = hierarchy.build_row_keys()
    times = grid.to_event_times(grid.locate_instant(origin) + study.lead + np.arange(study.horizon))
    return {
        "origin": origin.as_unit("us"),
        "level": pd.array(keys["level"], dtype="str"),
        "series": pd.array(keys["series"], dtype="str"),
        "event_time": times[keys["horizon"] - 1],
        "horizon": keys["horizon"],
        "periods": keys["periods"],
    }


def _compute_scales(folds: Folds, task: Task) -> tuple[Hierarchy, Columns]:
    """Return the hierarchy, and the sums' scales and weights. A sum over time has no scale."""
    fold, columns = folds.get_fold(task.origin), task.detail.columns
    series = fold.series
    hierarchy = Hierarchy.from_snapshot(fold.snapshot, series)
    is_single_period, nan_values = (
        hierarchy.build_row_keys()["periods"] == 1,
        np.full(len(series), np.nan),
    )
    scales = {
        name: np.where(is_single_period, hierarchy.expand_to_rows(values, nan_values), np.nan)
        for name, values in _compute_error_scales(fold, hierarchy, series).items()
    }
    if fold.study.weight:
        # A sum's weight is the mean of its series' weights, weighted by recent volume.
        units = np.maximum(compute_recent_volume(fold)[0], 1e-9)[fold.rows.series]
        weight, shares = columns["weight"].ravel(), columns["share"].ravel()
        weighted_units, units_with_weight = (
            np.nan_to_num(weight) * units,
            np.isfinite(weight) * units,
        )
        scales["weight"] = divide_or_nan(
            hierarchy.aggregate_values(weighted_units),
            hierarchy.aggregate_values(units_with_weight),
        )
        scales["share"] = hierarchy.expand_to_rows(hierarchy.matrix @ shares, shares)
    return hierarchy, scales


def _compute_error_scales(fold: Fold, hierarchy: Hierarchy, series: np.ndarray) -> Columns:
    """Return the denominators of MASE and RMSSE for each sum."""
    study, snapshot, sum_count = fold.study, fold.snapshot, len(hierarchy.names)
    if not sum_count:
        return dict.fromkeys(["scale", "squared_scale"], np.empty(0))
    window = compute_training_window(snapshot.grid, fold.origin, study.training)
    periods = np.arange(snapshot.labels.earliest_periods.min(), window.last + 1)
    history = aggregate_history(snapshot, hierarchy, series, periods)[:, periods >= window.first]
    sums, columns = np.nonzero(np.isfinite(history))
    labels = Labels.from_columns(sums, columns, history[sums, columns], np.zeros_like(sums))
    return {
        "scale": labels.compute_mean_seasonal_change(np.arange(sum_count), study.season_length),
        "squared_scale": labels.compute_mean_squared_change(np.arange(sum_count)),
    }
