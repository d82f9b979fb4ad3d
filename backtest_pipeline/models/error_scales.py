"""The scales and weights of a fold's errors, as known at its origin."""

from collections.abc import Mapping
from math import ceil

import numpy as np

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.models.fold import Fold

_RECENT_SECONDS = 28 * 86_400


def compute_error_scales(fold: Fold, rows: Rows) -> dict[str, np.ndarray]:
    """Return `compute_series_scales` for each of `rows`, and `weight` if the study has one."""
    columns = {name: values[rows.series] for name, values in compute_series_scales(fold).items()}
    return columns | ({"weight": get_row_weights(fold, rows)} if fold.study.weight else {})


def compute_series_scales(fold: Fold) -> dict[str, np.ndarray]:
    """Return each series' `squared_scale` and, if the study has a weight, its `share`."""
    study, series_count = fold.study, len(fold.snapshot.series)
    labels = fold.get_training_labels(study.training)
    columns = {"squared_scale": labels.compute_mean_squared_change(np.arange(series_count))}
    if study.weight:
        _, weighted_volume = compute_recent_volume(fold)
        columns["share"] = (
            weighted_volume / weighted_volume.sum()
            if weighted_volume.any()
            else np.ones(series_count)
        )
    return columns


def compute_recent_volume(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' volume and weighted volume over the last max(28 days, horizon)."""
    study, snapshot, series = fold.study, fold.snapshot, fold.series
    length = max(study.horizon, ceil(_RECENT_SECONDS / study.frequency.seconds))
    offsets = np.tile(np.arange(length), len(series))
    rows = Rows(series.repeat(length), snapshot.period - snapshot.staleness - offsets, offsets)
    units = np.abs(
        snapshot.labels.get_cells(snapshot.labels.find_positions(rows.series, rows.periods))[0]
    )
    series_count = len(snapshot.series)
    return (
        np.bincount(rows.series, np.nan_to_num(units), series_count),
        np.bincount(rows.series, np.nan_to_num(units * get_row_weights(fold, rows)), series_count),
    )


def get_row_weights(fold: Fold, rows: Rows) -> np.ndarray:
    """Return the weight in each row's period or, if missing, the latest earlier weight."""
    assert fold.study.weight
    values, _ = fold.snapshot.get_latest_values(fold.study.weight, rows.series, rows.periods)
    # A text column is rejected at scoring, and must not block a forecast.
    return np.full(len(rows), np.nan) if values.dtype == object else values


def validate_weight_column(study: Study, tables: Mapping[str, SourceTable]) -> None:
    """Raise `InputError` unless `study.weight` is numeric, non-negative and not all zero."""
    if study.weight is None:
        return
    source, _, column = study.weight.partition(".")
    values, location = tables[source].frame[column], study.format_config_location("weight")
    if column in study.sources[source].keys or values.dtype.kind not in "biuf":
        raise InputError(
            f'{location}: "{study.weight}" is not a column of numbers. Name one, such as a price.'
        )
    if values.min() < 0 or not values.max() > 0:
        raise InputError(
            f'{location}: "{study.weight}" runs from {values.min():g} to {values.max():g}. A '
            "weight cannot be negative, and some must be above zero."
        )
