"""Exponential smoothing in its state space form (ETS): the recursion, its fit and its forecast."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from backtest_pipeline.models.statistical.columns import (
    SeriesColumns,
    compute_nanmean,
    fit_linear_trend,
    sum_sequentially,
)
from backtest_pipeline.models.statistical.least_squares import minimize_squares
from backtest_pipeline.models.statistical.seasonality import (
    count_observed_phases,
    estimate_seasonal_indices,
)

MAX_PERIODS = 700  # for the recursion; seasonal indices use all periods
_INITIAL_PERIODS = 10  # minimum periods for the initial trend
_INITIAL_ALPHAS = (0.02, 0.15, 0.4, 0.9)
_BOUND_MARGIN = 1e-4
_HALF_LIFE = 12  # of an error's weight, in periods


class Form(NamedTuple):
    """ETS components: N is none, A additive, Ad additive damped, and M multiplicative."""

    error: Literal["A", "M"]
    trend: Literal["N", "A", "Ad"]
    season: Literal["N", "A", "M"]


class Parameters(NamedTuple):
    """ETS parameters. Beta and gamma are shares, so they stay admissible for any alpha."""

    alpha: np.ndarray
    beta_share: np.ndarray  # of alpha
    gamma_share: np.ndarray  # of 1 - alpha
    phi: np.ndarray
    level: np.ndarray  # before the first period
    trend: np.ndarray

    @property
    def beta(self) -> np.ndarray:
        return self.beta_share * self.alpha

    @property
    def gamma(self) -> np.ndarray:
        return self.gamma_share * (1 - self.alpha)


def iter_smoothing_states(
    values: np.ndarray, parameters: Parameters, indices: np.ndarray, multiplicative: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each period's forecast, and the level and trend after it. A gap has zero error.

    `indices` has one row per seasonal phase, and is updated in place.
    """
    alpha, beta, gamma, phi = parameters.alpha, parameters.beta, parameters.gamma, parameters.phi
    level, trend = parameters.level, parameters.trend
    gaps = np.isnan(values)
    has_trend, has_season = beta.any() or trend.any(), len(indices) > 1
    for time, (value, has_gap) in enumerate(zip(values, gaps.any(1).tolist(), strict=True)):
        if has_trend:
            trend = phi * trend
            level = level + trend
        forecast, index = level, indices[time % len(indices)]
        if has_season:
            forecast = level * index if multiplicative else level + index
        error = seasonal_error = value - forecast
        if has_gap:
            np.copyto(error, 0, where=gaps[time])
        if multiplicative:
            error, seasonal_error = error / index, error / level
        if has_season:
            index += gamma * seasonal_error
        if has_trend:
            trend = trend + beta * error
        level = level + alpha * error
        yield forecast, level, trend


@dataclass(frozen=True, eq=False)
class Smoothing:
    """Fitted models, one per column, in their state after the series' last value."""

    parameters: Parameters
    indices: np.ndarray  # from the next period on
    multiplicative: bool
    relative: np.ndarray  # whether the error is a share of the forecast
    variance: np.ndarray  # of that error
    aicc: np.ndarray

    def predict_distribution(self, steps_ahead: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return means and standard deviations: exact for additive errors, else to first order."""
        parameters, season = self.parameters, len(self.indices)
        steps = np.arange(1, steps_ahead.max() + 1)[:, None]
        damped = (
            np.broadcast_to(parameters.phi, (len(steps), len(parameters.phi))).cumprod(0).cumsum(0)
        )
        # The weight of an error in the forecast `steps` periods later.
        error_weights = (
            parameters.alpha + parameters.beta * damped + parameters.gamma * (steps % season == 0)
        )
        growth = 1 + np.pad((error_weights**2).cumsum(0), ((1, 0), (0, 0)))
        level = parameters.level + parameters.trend * np.take_along_axis(damped, steps_ahead - 1, 0)
        index = np.take_along_axis(self.indices, (steps_ahead - 1) % season, 0)
        means = level * index if self.multiplicative else level + index
        deviations = np.sqrt(self.variance * np.take_along_axis(growth, steps_ahead - 1, 0))
        # Keep the uncertainty from vanishing when the trend approaches zero.
        level = np.maximum(level, parameters.level)
        size = level * index if self.multiplicative else level + index
        return means, deviations * np.where(self.relative, np.abs(size), 1)


def fit_smoothing(
    series: SeriesColumns, season: int, forms: Sequence[Form], series_indices: np.ndarray
) -> Smoothing:
    """Fit each of `forms` to the corresponding series in `series_indices`, by maximum likelihood.

    Either all of `forms` or none must have a multiplicative season.
    """
    error, trend, seasonal = map(np.array, zip(*forms, strict=True))
    multiplicative, relative, has_season = seasonal[0] == "M", error == "M", seasonal != "N"
    recent, skipped = series.select_latest(MAX_PERIODS)
    indices = np.zeros((1, len(series_indices)))
    if has_season.any():
        indices = _rotate_indices(
            estimate_seasonal_indices(series, season, multiplicative), skipped
        )
        indices = indices[:, series_indices] * has_season
    values, counts, lengths = (
        recent.values[:, series_indices],
        recent.counts[series_indices],
        recent.lengths[series_indices],
    )

    def compute_residuals(trials: np.ndarray, model_indices: np.ndarray) -> np.ndarray:
        model_values = values[: lengths[model_indices].max(), model_indices]
        states = np.repeat(
            indices[: len(model_values) + 1, None, model_indices], trials.shape[1], axis=1
        )
        forecasts = np.empty((len(model_values), *trials.shape[1:]))
        for time, (forecast, _, _) in enumerate(
            iter_smoothing_states(model_values, Parameters(*trials), states, multiplicative)
        ):
            forecasts[time] = forecast
        return _compute_likelihood_residuals(model_values, forecasts, relative[model_indices])

    lower, upper = _build_bounds(trend, has_season)
    starts = _build_initial_parameters(values, indices, multiplicative, trend != "N")
    best, squares = minimize_squares(
        compute_residuals, starts.clip(lower[:, None], upper[:, None]), lower, upper
    )
    fitted = Parameters(*best)
    forecasts, levels, trends = np.stack(
        list(iter_smoothing_states(values, fitted, indices, multiplicative)), 1
    )
    last = lengths - 1, np.arange(len(series_indices))
    # Values before `recent` account for their share of the indices' degrees of freedom.
    free_indices = (count_observed_phases(series, season) - 1) * recent.counts / series.counts
    parameter_count = (lower < upper).sum(0) + has_season * free_indices[series_indices]
    errors = (values - forecasts) / np.where(relative, forecasts, 1)
    return Smoothing(
        fitted._replace(level=levels[last], trend=trends[last]),
        _rotate_indices(indices, lengths),
        multiplicative,
        relative,
        _estimate_error_variance(errors, lengths)
        * counts
        / np.maximum(counts - parameter_count, 1),
        _compute_aicc(squares, counts, parameter_count + 1),
    )


def _estimate_error_variance(errors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Average the plain and the recency-weighted mean squared error, since variance drifts."""
    ages = lengths - 1 - np.arange(len(errors))[:, None]
    weights = np.where(np.isnan(errors), np.nan, np.exp2(-np.maximum(ages, 0) / _HALF_LIFE))
    return (
        compute_nanmean(errors**2) + compute_nanmean(weights * errors**2) / compute_nanmean(weights)
    ) / 2


def _rotate_indices(indices: np.ndarray, periods: np.ndarray) -> np.ndarray:
    phases = (np.arange(len(indices))[:, None] + periods) % len(indices)
    return np.take_along_axis(indices, phases, 0)


def _compute_likelihood_residuals(
    values: np.ndarray, forecasts: np.ndarray, relative: np.ndarray
) -> np.ndarray:
    """Return residuals whose least-squares solution maximizes the likelihood.

    Relative errors are multiplied by the forecasts' geometric mean, so that forms are comparable.
    """
    gaps = np.isnan(values)[:, None]
    errors = values[:, None] - forecasts
    np.copyto(errors, 0, where=gaps)
    if relative.any():
        np.copyto(forecasts, 1, where=gaps | ~relative)
        errors /= forecasts
        errors *= np.exp(sum_sequentially(np.log(forecasts, out=forecasts)) / (~gaps).sum(0))
    return errors


def _build_bounds(trend: np.ndarray, has_season: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    damped, any_trend, ones = trend == "Ad", trend != "N", np.ones(len(trend))
    slope = np.where(any_trend, np.inf, 0)
    weights = np.array([ones, any_trend, has_season])
    lower = [*weights * _BOUND_MARGIN, np.where(damped, 0.8, 1), -np.inf * ones, -slope]
    upper = [*weights * (1 - _BOUND_MARGIN), np.where(damped, 0.98, 1), np.inf * ones, slope]
    return np.array(lower), np.array(upper)


def _build_initial_parameters(
    values: np.ndarray, indices: np.ndarray, multiplicative: bool, has_trend: np.ndarray
) -> np.ndarray:
    """Return a (parameter, trial, model) array. A smaller alpha starts from more periods."""
    index = indices[np.arange(len(values)) % len(indices)]
    adjusted, trials = values / index if multiplicative else values - index, []
    for alpha in _INITIAL_ALPHAS:
        first = adjusted[: round(2 / alpha)]
        _, slope = fit_linear_trend(adjusted[: max(round(4 / alpha), _INITIAL_PERIODS)])
        slope = np.where(has_trend, slope, 0)
        level = compute_nanmean(first - slope * np.arange(1, len(first) + 1)[:, None])
        # A line through a steep start may begin below zero, where no relative error exists.
        steep = (level + slope <= 0) & (adjusted[0] > 0)
        level, slope = np.where(steep, adjusted[0], level), np.where(steep, 0, slope)
        trials.append(np.broadcast_arrays(alpha, 0.03, 0.03, 0.95, level, slope))
    return np.stack(trials, axis=1)


def _compute_aicc(
    squares: np.ndarray, counts: np.ndarray, parameter_count: np.ndarray
) -> np.ndarray:
    degrees_of_freedom = counts - parameter_count - 1
    # Among fits that are perfect but for rounding, the simplest wins.
    fit = counts * np.log(np.maximum(squares / counts, 1e-20))
    return np.where(
        degrees_of_freedom > 0,
        fit + 2 * parameter_count * counts / np.maximum(degrees_of_freedom, 1),
        np.inf,
    )
