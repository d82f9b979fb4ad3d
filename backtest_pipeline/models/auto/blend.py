"""Fit member weights and quantile widths on out-of-fold errors."""

from dataclasses import dataclass

import numpy as np

from backtest_pipeline.models.auto.network import compute_pinball_loss
from backtest_pipeline.models.auto.validation_blocks import LEVELS, MEDIAN_INDEX

_STEPS = 40
_HALF_SHRINKAGE_Z = 4.0  # the gain, in standard errors, at which the best weights count half
_WIDTH_BOUNDS = 0.3, 3.0


@dataclass(frozen=True, eq=False)
class ValidationForecasts:
    """The members' out-of-fold forecasts of training rows."""

    forecasts: np.ndarray  # (member, row, level)
    labels: np.ndarray
    segments: np.ndarray

    def fit_weights(self, default_weights: np.ndarray) -> np.ndarray:
        """Move `default_weights` towards the optimum, as far as time segments agree on the gain.

        Errors are correlated across series, so a segment counts as a single observation.
        """
        best = self._optimize_weights(default_weights)
        _, segments = np.unique(self.segments, return_inverse=True)
        gains = np.bincount(
            segments, self._compute_losses(default_weights) - self._compute_losses(best)
        )
        if len(gains) < 2 or gains.sum() <= 0:
            return default_weights
        noise = _HALF_SHRINKAGE_Z**2 * len(gains) * gains.var(ddof=1)
        return default_weights + (best - default_weights) * gains.sum() ** 2 / (
            gains.sum() ** 2 + noise
        )

    def _compute_losses(self, weights: np.ndarray) -> np.ndarray:
        return compute_pinball_loss(np.tensordot(weights, self.forecasts, 1), self.labels, LEVELS)

    def _optimize_weights(self, weights: np.ndarray) -> np.ndarray:
        """Minimize pinball loss by exponentiated gradient, which keeps `weights` on the simplex."""
        for step in range(_STEPS):
            slopes = (np.tensordot(weights, self.forecasts, 1) > self.labels[:, None]) - LEVELS
            gradient = np.tensordot(self.forecasts, slopes, 2)
            gradient -= gradient @ weights
            gradient /= np.abs(gradient).max() or 1
            weights = weights * np.exp(-0.5 / (1 + step / 10) * gradient)
            weights /= weights.sum()
        return weights


@dataclass(frozen=True, eq=False)
class Blend:
    weights: np.ndarray  # per member
    widths: np.ndarray  # per level: a factor on its distance from the median

    @classmethod
    def from_validation_errors(
        cls, validation: ValidationForecasts, default_weights: np.ndarray
    ) -> Blend:
        weights = validation.fit_weights(default_weights)
        return cls(
            weights, _fit_widths(np.tensordot(weights, validation.forecasts, 1), validation.labels)
        )

    def combine_forecasts(self, forecasts: np.ndarray) -> np.ndarray:
        combined = np.tensordot(self.weights, forecasts, 1)
        median = combined[:, [MEDIAN_INDEX]]
        return np.sort(median + (combined - median) * self.widths, axis=1)


def _fit_widths(forecasts: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return width factors minimizing pinball loss: a weighted quantile of error / distance."""
    errors, widths = labels - forecasts[:, MEDIAN_INDEX], np.ones(len(LEVELS))
    for n, level in enumerate(LEVELS):
        distances = np.abs(forecasts[:, n] - forecasts[:, MEDIAN_INDEX])
        if (has_width := distances > 0).any():
            ratios, side = errors[has_width] / distances[has_width], np.sign(level - 0.5)
            width = np.quantile(ratios, level, weights=distances[has_width], method="inverted_cdf")
            widths[n] = np.clip(side * width, *_WIDTH_BOUNDS)
    return widths
