"""Croston's method for intermittent demand: the demand size divided by the demand interval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backtest_pipeline.models.statistical.columns import sum_sequentially

ALPHA = 0.1


@dataclass(frozen=True, eq=False)
class DemandDistribution:
    """Each series' distribution, which is the same in all periods ahead."""

    values: np.ndarray  # periods by series, and a last row of zeros
    probabilities: np.ndarray  # of each value; NaN for a series without observations
    periods_ahead: int

    @property
    def mean(self) -> np.ndarray:
        return self._repeat_over_horizons(sum_sequentially(self.values * self.probabilities))

    def compute_quantiles(self, levels: Sequence[float]) -> dict[float, np.ndarray]:
        order, series = self.values.argsort(0, kind="stable"), np.arange(self.values.shape[1])
        values, cumulative = self.values[order, series], self.probabilities[order, series].cumsum(0)
        values = np.where(np.isnan(cumulative[-1]), np.nan, values)
        return {
            q: self._repeat_over_horizons(values[(cumulative >= q).argmax(0), series])
            for q in levels
        }

    def _repeat_over_horizons(self, by_series: np.ndarray) -> np.ndarray:
        return np.repeat(by_series[:, None], self.periods_ahead, axis=1)


def forecast_croston(
    values: np.ndarray, season: int, steps_ahead: np.ndarray
) -> DemandDistribution:
    """Return each series' demand distribution. `season` is ignored, and gaps are skipped.

    Size and interval smoothing both start from the series' means, so both are weighted means.
    """
    known = np.isfinite(values.T)
    sizes = np.where(known, values.T, 0)
    has_demand, elapsed = sizes != 0, known.cumsum(0)
    demand_counts = has_demand.sum(0)
    decay = np.append(1, np.full(len(sizes), 1 - ALPHA).cumprod())
    weights, first_weight = (
        has_demand * ALPHA * decay[demand_counts - has_demand.cumsum(0)],
        decay[demand_counts],
    )
    intervals = np.diff(np.maximum.accumulate(elapsed * has_demand, 0), axis=0, prepend=0)
    interval = sum_sequentially(weights * intervals) + first_weight * elapsed[-1] / np.maximum(
        demand_counts, 1
    )
    # Syntetos' correction: the reciprocal of a noisy interval is biased upwards.
    demand_probability = (demand_counts > 0) * (1 - ALPHA / 2) / (interval - ALPHA / 2)
    demand_probability[~known.any(0)] = np.nan
    probabilities = demand_probability * (
        weights + has_demand * first_weight / np.maximum(demand_counts, 1)
    )
    return DemandDistribution(
        np.vstack([sizes, np.zeros_like(demand_probability)]),
        np.vstack([probabilities, 1 - demand_probability]),
        steps_ahead.shape[-1],
    )
