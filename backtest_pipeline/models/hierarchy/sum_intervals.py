"""A sum's quantiles, from its past errors. The quantiles of its series are not additive."""

import numpy as np

from backtest_pipeline.metrics import divide_or_nan
from backtest_pipeline.models.intervals.conformal import (
    MIN_ERRORS,
    compute_student_quantiles,
    has_enough_errors,
)

# Chosen on the retail example, Chicago's 'L' stations and four other public data sets.
_MIN_INTERVAL_ERRORS = 3  # with fewer there is no interval
_HALF_LIFE = 4  # in origins; short, since errors are correlated within a season
_PRIOR_ORIGINS = 2  # weight of the pooled errors in a sum's spread, in origins
_MAX_SAMPLED_SUMS = 2000  # sums used to estimate the error distribution's shape


def compute_sum_quantiles(
    forecast: np.ndarray, past_forecast: np.ndarray, actual: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Return a (sum, horizon, level) array for sums of one kind, with NaN if errors are too few.

    Each sum's errors determine its spread, and the pooled errors the shape. Errors are not on a log
    scale, where an intermittent series' first large order would dominate.

    Args:
        forecast: shape (sum, horizon).
        past_forecast, actual: shape (origin, sum, horizon).
    """
    size = divide_or_nan(
        np.nansum(np.abs(actual), axis=(0, 2)), np.isfinite(actual).sum(axis=(0, 2))
    )
    size = np.where(size > 0, size, np.nan)[:, None]
    values = (actual - past_forecast) / np.hypot(past_forecast, size)
    known = np.isfinite(values)
    origin, sum_index, horizon = np.nonzero(known)
    if len(origin) < _MIN_INTERVAL_ERRORS:
        return np.full((*forecast.shape, len(levels)), np.nan)
    recency = 0.5 ** ((origin.max() - np.arange(len(values))) / _HALF_LIFE)
    weights = recency[origin]
    if has_enough_errors(len(origin), levels) and values[known].any():
        # A sum's spread is estimated from few errors, so its half-life is doubled.
        spread, leave_one_out_spread = _estimate_spreads(values, np.sqrt(recency))
        sums_with_errors = np.flatnonzero(known.any(axis=(0, 2)))
        is_sampled = np.isin(
            sum_index, sums_with_errors[:: 1 + len(sums_with_errors) // _MAX_SAMPLED_SUMS]
        )
        standardized = (values / leave_one_out_spread[..., None])[known]
        shape = _compute_horizon_quantiles(
            standardized[is_sampled],
            weights[is_sampled],
            horizon[is_sampled],
            forecast.shape[1],
            levels,
        )
        ratios = spread[:, None, None] * shape
    else:
        rms_error = np.sqrt(np.average(values[known] ** 2, weights=weights))
        ratios = compute_student_quantiles(
            rms_error, weights.sum() ** 2 / (weights**2).sum(), levels
        )
    return forecast[..., None] + ratios * np.hypot(forecast, size)[..., None]


def _estimate_spreads(errors: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each sum's mean absolute error, and its leave-one-origin-out values."""
    counts = np.isfinite(errors).mean(axis=2) * weights[:, None]
    sizes = np.nan_to_num(np.abs(errors)).mean(axis=2) * weights[:, None]
    total = sizes.sum(axis=0) + _PRIOR_ORIGINS * sizes.sum() / counts.sum()
    count = counts.sum(axis=0) + _PRIOR_ORIGINS
    return total / count, (total - sizes) / (count - counts)


def _compute_horizon_quantiles(
    errors: np.ndarray,
    weights: np.ndarray,
    horizons: np.ndarray,
    horizon_count: int,
    levels: np.ndarray,
) -> np.ndarray:
    """Return quantiles per horizon, pooling adjacent horizons and half symmetrized, as for
    series.
    """
    order = np.argsort(horizons, kind="stable")
    errors, weights, horizons = errors[order], weights[order], horizons[order]
    quantiles = np.empty((horizon_count, len(levels)))
    for horizon in range(horizon_count):
        radius, window = 0, slice(0, 0)
        while window.stop - window.start < min(MIN_ERRORS, len(errors)):
            window = slice(*horizons.searchsorted([horizon - radius, horizon + radius + 1]))
            radius += 1 + radius // 4
        empirical = _compute_weighted_quantiles(errors[window], weights[window], levels)
        symmetrized = np.append(errors[window], -errors[window]), np.tile(weights[window], 2)
        quantiles[horizon] = (empirical + _compute_weighted_quantiles(*symmetrized, levels)) / 2
    return quantiles


def _compute_weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """With equal weights, the k-th of n values is the quantile k / (n + 1)."""
    order = np.argsort(values, kind="stable")
    weights, extra_weight = weights[order], (weights**2).sum() / weights.sum()
    ranks = (np.cumsum(weights) - weights / 2 + extra_weight / 2) / (weights.sum() + extra_weight)
    return np.interp(levels, ranks, values[order])
