"""Conformal intervals, from the errors whose actuals were known at the origin.

Each error is a log ratio, divided by its series' spread so that all series can be pooled. Quantiles
are taken per horizon, and multiplied by each series' spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.features.lags import LagFeatures
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.features.scaling import compute_log_ratio, invert_log_ratio
from backtest_pipeline.models.base import PastForecasts, Prediction
from backtest_pipeline.models.fold import Fold

MIN_ERRORS = 100  # a horizon with fewer pools the errors of adjacent horizons
_MAX_NAIVE_ERRORS = 1_000_000
_ORIGIN_MEAN_VARIANCE = 0.5  # approximate variance of the log of one origin's mean error
_ORIGIN_MEDIAN_VARIANCE = 0.1  # approximate variance of one origin's median standardized error
_MEDIAN_SAMPLE_SIZE = 20_000


@dataclass(frozen=True, eq=False)
class PastErrors:
    """Log ratios of actual to forecast, which makes series of any size comparable."""

    values: np.ndarray
    rows: Rows
    origin: np.ndarray


def format_quantile_column(level: float) -> str:
    return f"q{level:g}"


def compute_conformal_quantiles(
    fold: Fold,
    prediction: Prediction,
    past_forecasts: PastForecasts,
    requested_levels: Sequence[float],
) -> np.ndarray:
    """Return a matrix with a column per level in `requested_levels`. The quantiles never cross."""
    levels = np.array(requested_levels)
    rows, unit = fold.rows, _compute_series_units(fold)
    errors = compute_past_errors(fold, past_forecasts, unit)
    if not has_enough_errors(len(errors.values), levels):
        errors = _compute_naive_errors(fold, unit)
    spread, standardized = _standardize_by_series(errors, len(unit))
    centre = _estimate_median_offset(standardized, errors)
    ratios = _compute_horizon_quantiles(
        standardized - centre, errors.rows.horizons, levels, fold.study.horizon
    )
    ratios += centre
    ratios = ratios[rows.horizons - 1] * spread[rows.series, None]
    forecast, unit = prediction.forecast[:, None], unit[rows.series, None]
    bounds = np.where(unit > 0, invert_log_ratio(ratios.clip(-20, 20), forecast, unit), forecast)
    return np.maximum(bounds, fold.lower_bound)


def has_enough_errors(error_count: int, levels: np.ndarray) -> bool:
    return error_count >= 2 / min(levels[0], 1 - levels[-1])


def compute_student_quantiles(rms_error: float, count: float, levels: np.ndarray) -> np.ndarray:
    """Return Student's t quantiles for `count` errors with root mean square `rms_error`.

    Empirical quantiles of a small sample underestimate the tails.
    """
    from scipy.special import stdtrit

    return stdtrit(count, levels) * rms_error


def compute_past_errors(fold: Fold, past_forecasts: PastForecasts, unit: np.ndarray) -> PastErrors:
    labels, rows = fold.snapshot.labels, past_forecasts.rows
    actual, _ = labels.get_cells(labels.find_positions(rows.series, rows.periods))
    values = compute_log_ratio(actual, past_forecasts.forecast, unit[rows.series])
    keep = np.isfinite(values)
    return PastErrors(values[keep], rows[keep], past_forecasts.origin[keep])


def _compute_series_units(fold: Fold) -> np.ndarray:
    first_horizon_rows = Rows.from_product(
        fold.snapshot, fold.snapshot.labels.present_series, np.array([1])
    )
    lag_features = LagFeatures(
        fold.study, fold.snapshot.labels, first_horizon_rows, last_period=fold.snapshot.period
    )
    unit = np.zeros(len(fold.snapshot.series))
    unit[first_horizon_rows.series] = np.nan_to_num(lag_features.compute_size_and_unit()[1])
    return unit


def _compute_naive_errors(fold: Fold, unit: np.ndarray) -> PastErrors:
    """Return the seasonal naive's in-sample errors, used until the model has enough past errors."""
    all_labels, season = fold.snapshot.labels, fold.study.season_length
    labels = all_labels.select_latest(max(_MAX_NAIVE_ERRORS // len(all_labels.present_series), 8))
    lag_positions = all_labels.find_seasonal_lag(labels.series, labels.periods, season)
    lag_positions = np.where(
        lag_positions < 0,
        all_labels.find_at_or_before(labels.series, labels.periods - 1),
        lag_positions,
    )
    values = compute_log_ratio(
        labels.values, all_labels.get_cells(lag_positions)[0], unit[labels.series]
    )
    keep = np.isfinite(values)
    rows = Rows(labels.series, labels.periods, np.ones_like(labels.periods))
    return PastErrors(values[keep], rows[keep], np.flatnonzero(keep) % 8)


def _standardize_by_series(errors: PastErrors, series_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' spread, and each error divided by its leave-one-origin-out spread.

    A series' mean error is shrunk towards the pooled mean: less so when the between-series variance
    is large, or it has many origins.
    """
    sizes, series = np.abs(errors.values), errors.rows.series
    if not sizes.any():
        return np.ones(series_count), errors.values
    cell = errors.origin * series_count + series
    shape = (errors.origin.max() + 1, series_count)
    total = np.bincount(cell, sizes, shape[0] * series_count).reshape(shape)
    error_counts = np.bincount(cell, minlength=shape[0] * series_count).reshape(shape)
    totals = total.sum(0), error_counts.sum(0), (error_counts > 0).sum(0)
    has_errors, min_spread = totals[1] > 0, 0.01 * sizes.mean()
    logs = np.log(np.maximum(totals[0][has_errors] / totals[1][has_errors], min_spread))
    between_variance = max(
        logs.var() - np.mean(_ORIGIN_MEAN_VARIANCE / totals[2][has_errors]), 0.01
    )

    def estimate_spread(
        total: np.ndarray, error_counts: np.ndarray, origins: np.ndarray
    ) -> np.ndarray:
        credibility = (
            origins * between_variance / (origins * between_variance + _ORIGIN_MEAN_VARIANCE)
        )
        series_log_spread = np.log(np.maximum(total / np.maximum(error_counts, 1), min_spread))
        return np.exp(credibility * series_log_spread + (1 - credibility) * logs.mean())

    leave_one_out_spread = estimate_spread(
        totals[0] - total, totals[1] - error_counts, totals[2] - (error_counts > 0)
    )
    return estimate_spread(*totals), errors.values / leave_one_out_spread.ravel()[cell]


def _estimate_median_offset(standardized: np.ndarray, errors: PastErrors) -> float:
    """Return the non-positive median error of skewed data, which mostly falls below its mean.

    It is shrunk by the disagreement between origins, and bounded by what skew can explain.
    """
    sample = slice(None, None, 1 + len(standardized) // _MEDIAN_SAMPLE_SIZE | 1)
    values, raw = standardized[sample], errors.values[sample]
    if not values.any():
        return 0.0
    medians = pd.Series(values).groupby(errors.origin[sample]).median().to_numpy()
    mean, count = medians.mean(), len(medians)
    noise = (np.sum((medians - mean) ** 2) + _ORIGIN_MEDIAN_VARIANCE) / count**2
    shrunk_mean = mean * max(1 - noise / max(mean**2, 1e-12), 0)
    max_offset = values.std() * raw.std() / 2 + max(values.mean() - np.median(values), 0)
    return float(np.clip(shrunk_mean, -max_offset, 0))


def _compute_horizon_quantiles(
    errors: np.ndarray, horizons: np.ndarray, levels: np.ndarray, max_horizon: int
) -> np.ndarray:
    horizon_quantiles = np.zeros((max_horizon, len(levels)))
    if not len(errors):
        return horizon_quantiles
    errors = errors[np.argsort(horizons, kind="stable")]
    ends = np.cumsum(np.bincount(horizons, minlength=max_horizon + 1))
    for horizon in range(1, max_horizon + 1):
        first, last, radius = ends[horizon - 1], ends[horizon], 1
        while last - first < min(MIN_ERRORS, len(errors)):
            first, last = (
                ends[max(horizon - 1 - radius, 0)],
                ends[min(horizon + radius, max_horizon)],
            )
            radius += 1 + radius // 4
        # "weibull" uses the (n + 1) ranks of conformal prediction, which widen small samples'
        # intervals.
        sample = errors[first:last]
        empirical = np.quantile(sample, levels, method="weibull")
        # Errors are correlated across series, so a few origins estimate their sign less well than
        # their size. The symmetrized sample gets half the weight.
        mirrored = np.quantile(np.append(sample, -sample), levels, method="weibull")
        horizon_quantiles[horizon - 1] = (empirical + mirrored) / 2
    return horizon_quantiles
