"""Complete a prediction's quantiles: native ones where available, otherwise conformal ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from backtest_pipeline.config.models import ModelSettings
from backtest_pipeline.config.study import Study
from backtest_pipeline.models.base import PastForecasts, Prediction
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals import conformal as intervals

MEDIAN = 0.5


def get_quantile_levels(study: Study, settings: ModelSettings) -> tuple[float, ...]:
    """Return the study's quantile levels, plus 0.5 if the model's point forecast is the median."""
    levels = set(study.quantiles)
    if settings.point == "median":
        levels.add(MEDIAN)
    return tuple(sorted(levels))


def needs_past_forecasts(study: Study, settings: ModelSettings) -> bool:
    """Return whether the model's quantiles, or those of its aggregates, may use its past errors."""
    if settings.has_every_quantile and settings.intervals != "conformal":
        return bool(study.quantiles) and study.has_totals
    return bool(get_quantile_levels(study, settings))


def apply_output_settings(settings: ModelSettings, prediction: Prediction) -> Prediction:
    """Apply `settings.point` and `settings.intervals` to `prediction`.

    This precedes storage, so that past errors are those of the forecast that was used.
    """
    if settings.point == "median" and MEDIAN in prediction.quantiles:
        median = prediction.quantiles[MEDIAN]
        prediction = replace(
            prediction, forecast=np.where(np.isfinite(median), median, prediction.forecast)
        )
    return replace(prediction, quantiles={}) if settings.intervals == "conformal" else prediction


def complete_quantiles(
    fold: Fold,
    prediction: Prediction,
    past_forecasts: PastForecasts,
    levels: Sequence[float],
    point: str = "mean",
) -> Prediction:
    """Return `prediction` with exactly the quantiles `levels`, which never cross."""
    if not levels:
        return replace(prediction, quantiles={})
    table = interpolate_quantiles(
        prediction.quantiles, prediction.forecast, levels, fold.lower_bound
    )
    if (np.isnan(table).any(axis=1) & np.isfinite(prediction.forecast)).any():
        table = _fill_from_conformal(fold, prediction, past_forecasts, levels, table)
    quantiles = dict(zip(levels, table.T, strict=True))
    median = np.where(np.isfinite(prediction.forecast), quantiles.get(MEDIAN, np.nan), np.nan)
    return replace(
        prediction,
        forecast=median if point == "median" else prediction.forecast,
        quantiles=quantiles,
    )


def interpolate_quantiles(
    native_quantiles: Mapping[float, np.ndarray],
    forecast: np.ndarray,
    levels: Sequence[float],
    lower_bound: float,
) -> np.ndarray:
    """Return one column per level, interpolated from each row's `native_quantiles`.

    `forecast` replaces a missing median. Interpolation is linear in the normal quantile function.
    Levels on a side of the median without a native quantile are NaN.
    """
    table = np.full((len(forecast), len(levels)), np.nan)
    if not native_quantiles:
        return table
    native_levels = np.array(sorted(native_quantiles))
    values = np.column_stack([native_quantiles[level] for level in native_levels])
    is_finite = np.isfinite(values)
    patterns, pattern_index = (
        (is_finite[:1], np.zeros(len(is_finite), int))
        if is_finite.all()
        else np.unique(is_finite, axis=0, return_inverse=True)
    )
    for n, is_present in enumerate(patterns):
        if is_present.any():
            rows = np.flatnonzero(pattern_index.ravel() == n)
            ordered = np.sort(values[rows][:, is_present], axis=1)
            result = _interpolate_probit(
                *_insert_median(native_levels[is_present], ordered, forecast[rows]),
                np.array(levels),
            )
            table[rows] = np.maximum(result, np.minimum(ordered[:, :1], lower_bound))
    return table


def _insert_median(
    native_levels: np.ndarray, values: np.ndarray, forecast: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if MEDIAN in native_levels:
        return native_levels, values
    index = int(native_levels.searchsorted(MEDIAN))
    below, above = (
        values[:, :index].max(1, initial=-np.inf),
        values[:, index:].min(1, initial=np.inf),
    )
    return np.insert(native_levels, index, MEDIAN), np.insert(
        values, index, forecast.clip(below, above), axis=1
    )


def _interpolate_probit(
    native_levels: np.ndarray, values: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    from scipy.special import ndtri

    result = np.full((len(values), len(levels)), np.nan)
    if len(native_levels) > 1:
        left = np.clip(native_levels.searchsorted(levels) - 1, 0, len(native_levels) - 2)
        share = (ndtri(levels) - ndtri(native_levels[left])) / np.diff(ndtri(native_levels))[left]
        result = values[:, left] + share * (values[:, left + 1] - values[:, left])
        result[:, (levels < MEDIAN) & (native_levels[0] == MEDIAN)] = np.nan
        result[:, (levels > MEDIAN) & (native_levels[-1] == MEDIAN)] = np.nan
    is_native = np.isin(levels, native_levels)
    # Native levels are copied, to avoid round-off.
    result[:, is_native] = values[:, native_levels.searchsorted(levels[is_native])]
    return result


def _fill_from_conformal(
    fold: Fold,
    prediction: Prediction,
    past_forecasts: PastForecasts,
    levels: Sequence[float],
    table: np.ndarray,
) -> np.ndarray:
    """Fill NaN in `table` with conformal quantiles, shifted to the row's native median if any."""
    if not prediction.quantiles:
        return intervals.compute_conformal_quantiles(fold, prediction, past_forecasts, levels)
    levels_with_median = sorted({*levels, MEDIAN})
    conformal = intervals.compute_conformal_quantiles(
        fold, prediction, past_forecasts, levels_with_median
    )
    median = interpolate_quantiles(
        prediction.quantiles, prediction.forecast, [MEDIAN], fold.lower_bound
    )
    shift = np.nan_to_num(median - conformal[:, [levels_with_median.index(MEDIAN)]])
    conformal = conformal[:, np.isin(levels_with_median, levels)] + shift
    return np.where(
        np.isnan(table), np.maximum(conformal, np.fmin(median, fold.lower_bound)), table
    )
