"""The Theta method as a member. It is competitive on series with only a few seasons."""

import numpy as np
import pandas as pd

from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.ingest.table.record_keys import encode_record_keys
from backtest_pipeline.models.auto.blend import ValidationForecasts
from backtest_pipeline.models.auto.validation_blocks import MEDIAN_INDEX
from backtest_pipeline.models.statistical.recent_labels import RecentLabels
from backtest_pipeline.models.statistical.theta import forecast_theta

_MAX_MEAN_LENGTH = 160  # labels per series
_MAX_TOTAL_LABELS = 2_000_000  # labels in all
_VALIDATION_HISTORIES = 300
_DEFAULT_SHARE, _MIN_SHARE = 0.15, 0.05


def should_use_theta(labels: Labels) -> bool:
    """Return False for many long series, where Theta dominates the run time and adds least."""
    return len(labels) <= max(_MAX_TOTAL_LABELS, _MAX_MEAN_LENGTH * len(labels.present_series))


def forecast_theta_medians(
    labels: Labels, series: np.ndarray, design: ScaledFeatures, season: int
) -> np.ndarray:
    """Return medians on the design's scale. `series` holds each row's series index in `labels`."""
    rows, (history_index, first_rows) = design.rows, _index_histories(design)
    horizons = np.arange(rows.horizons.max()) + 1
    periods = (rows.periods - rows.horizons)[first_rows, None] + horizons
    recent = RecentLabels.from_last_periods(
        labels, series[first_rows], _get_latest_label_periods(design)[first_rows], periods, season
    )
    medians = forecast_theta(recent.values, season, recent.steps_ahead).compute_quantiles([0.5])[
        0.5
    ]
    return design.scale.apply_transform(medians[history_index, rows.horizons - 1])


def shift_quantiles(medians: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Recentre `quantiles` on `medians`. Theta's native quantiles are too wide for most series."""
    return quantiles + np.nan_to_num(medians - quantiles[:, MEDIAN_INDEX])[:, None]


def fit_theta_share(
    training_batch: SnapshotBatch,
    origin_index: np.ndarray,
    design: ScaledFeatures,
    season: int,
    validation: ValidationForecasts,
) -> float:
    """Return Theta's weight against the other members' blend, whose forecasts are in `validation`.

    Theta also gets the labels as known at each row's origin, since revised ones would favour it.
    """
    rows = np.flatnonzero(_index_histories(design)[0] < _VALIDATION_HISTORIES)
    labels, series = training_batch.get_labels(origin_index[rows], design.rows.series[rows])
    medians, blend = (
        forecast_theta_medians(labels, series, design[rows], season),
        validation.forecasts[0, rows],
    )
    forecasts = np.array([blend, shift_quantiles(medians, blend)])
    comparison = ValidationForecasts(forecasts, validation.labels[rows], validation.segments[rows])
    share = float(comparison.fit_weights(np.array([1 - _DEFAULT_SHARE, _DEFAULT_SHARE]))[1])
    return share if share >= _MIN_SHARE else 0.0


def _get_latest_label_periods(design: ScaledFeatures) -> np.ndarray:
    ahead = np.nan_to_num(design.columns["periods_ahead"], nan=1).clip(1)
    return design.rows.periods - ahead.astype(np.int64)


def _index_histories(design: ScaledFeatures) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's (series, origin) index, by first appearance, and each pair's first row."""
    rows = design.rows
    history_index, _ = pd.factorize(encode_record_keys(rows.series, rows.periods - rows.horizons))
    return history_index, np.unique(history_index, return_index=True)[1]
