"""The Theta method of Assimakopoulos and Nikolopoulos: smoothing, with half the long trend."""

from functools import partial

import numpy as np

from backtest_pipeline.models.statistical.columns import SeriesColumns, fit_linear_trend
from backtest_pipeline.models.statistical.extrapolation import Extrapolation, forecast_in_batches
from backtest_pipeline.models.statistical.seasonality import estimate_seasonal_indices, is_seasonal
from backtest_pipeline.models.statistical.smoothing import Form, fit_smoothing

_BATCH_CELLS = 100_000  # periods x series per batch


def forecast_theta(values: np.ndarray, season: int, steps_ahead: np.ndarray) -> Extrapolation:
    """Forecast with Theta. `steps_ahead`, shared or per series, counts from the end of `values`."""
    return forecast_in_batches(
        partial(_forecast_seasonal, season), values, steps_ahead, _BATCH_CELLS
    )


def _forecast_nonseasonal(
    series: SeriesColumns, steps_ahead: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    drift = fit_linear_trend(series.values)[1] / 2
    level = SeriesColumns(series.values - drift * series.times, series.lengths)
    count = len(series.lengths)
    smoothed = fit_smoothing(level, 1, [Form("A", "N", "N")] * count, np.arange(count))
    means, deviations = smoothed.predict_distribution(steps_ahead)
    return means + drift * (series.lengths - 1 + steps_ahead), deviations


def _forecast_seasonal(
    season: int, series: SeriesColumns, steps_ahead: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Forecast with significant seasonality removed: divided out if positive, else subtracted."""
    if season > len(series.values) or not (seasonal := is_seasonal(series, season)).any():
        return _forecast_nonseasonal(series, steps_ahead)
    factors = np.where(
        seasonal & series.is_positive, estimate_seasonal_indices(series, season, True), 1
    )
    terms = np.where(
        seasonal & ~series.is_positive, estimate_seasonal_indices(series, season, False), 0
    )
    past, future = series.times[:, 0] % season, (series.lengths - 1 + steps_ahead) % season
    adjusted = SeriesColumns((series.values - terms[past]) / factors[past], series.lengths)
    means, deviations = _forecast_nonseasonal(adjusted, steps_ahead)
    factors, terms = (np.take_along_axis(indices, future, 0) for indices in (factors, terms))
    return means * factors + terms, deviations * factors
