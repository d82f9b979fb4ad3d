"""Exponential smoothing, with each series' form chosen by AICc.

The first seasonal indices come from a classical decomposition. Unlike in statsforecast's AutoETS,
they are not optimised.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from backtest_pipeline.models.statistical.columns import SeriesColumns
from backtest_pipeline.models.statistical.extrapolation import Extrapolation, forecast_in_batches
from backtest_pipeline.models.statistical.seasonality import has_two_seasons
from backtest_pipeline.models.statistical.smoothing import Form, fit_smoothing

FORMS = tuple(
    Form(error, trend, season)
    for error in ("A", "M")
    for trend in ("N", "A", "Ad")
    for season in ("N", "A", "M")
    if (error, season) != ("A", "M")  # whose variance is not finite
)
_BATCH_CELLS = 300_000  # periods x series x forms per batch


def forecast_ets(
    values: np.ndarray, season: int, steps_ahead: np.ndarray, forms: Sequence[Form] = FORMS
) -> Extrapolation:
    """Forecast with ETS. `steps_ahead`, shared or per series, counts from the end of `values`."""
    return forecast_in_batches(
        partial(_forecast_best_form, season, forms), values, steps_ahead, _BATCH_CELLS // len(forms)
    )


def _forecast_best_form(
    season: int, forms: Sequence[Form], series: SeriesColumns, steps_ahead: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    is_applicable = np.array([_is_form_applicable(form, series, season) for form in forms])
    aicc = np.full(is_applicable.shape, np.nan)
    means, deviations = np.full((2, len(forms), *steps_ahead.T.shape), np.nan)
    multiplicative = np.array([[form.season == "M"] for form in forms])
    for fit_mask in (is_applicable & ~multiplicative, is_applicable & multiplicative):
        if fit_mask.any():
            form_indices, series_indices = np.nonzero(fit_mask)
            fitted = fit_smoothing(
                series, season, [forms[n] for n in form_indices.tolist()], series_indices
            )
            aicc[fit_mask] = fitted.aicc
            means[fit_mask], deviations[fit_mask] = (
                e.T for e in fitted.predict_distribution(steps_ahead[:, series_indices])
            )
    # A series that is too short for any AICc gets the first applicable form.
    best = np.nan_to_num(aicc, nan=np.inf).argmin(0), np.arange(is_applicable.shape[1])
    return means[best].T, deviations[best].T


def _is_form_applicable(form: Form, series: SeriesColumns, season: int) -> np.ndarray:
    has_valid_sign = series.is_positive | ("M" not in form)
    return has_valid_sign & (has_two_seasons(series, season) | (form.season == "N"))
