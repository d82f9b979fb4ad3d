"""The forecast distribution of a smoothing method, and the preprocessing that the methods share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from backtest_pipeline.models.statistical.columns import (
    SeriesColumns,
    compute_nanmean,
    iter_batches,
)

_MIN_VALUES_TO_FIT = 3
_FALLBACK_RELATIVE_STD = 0.5  # deviation of a series that cannot be fitted, relative to its size


@dataclass(frozen=True, eq=False)
class Extrapolation:
    """Forecast distributions of shape (series, step). A series without values has NaN."""

    mean: np.ndarray
    deviation: np.ndarray  # standard deviation of the error
    never_negative: np.ndarray  # by series
    min_nonzero: np.ndarray  # smallest positive value if the series contains a zero, else 0

    def compute_quantiles(self, levels: Sequence[float]) -> dict[float, np.ndarray]:
        """Return gamma quantiles for series that were never negative, else normal ones.

        The two agree where the deviation is small relative to the mean. Otherwise, as for
        intermittent demand, the gamma has its median near zero and a long upper tail.
        """
        from scipy.special import gammaincinv, ndtri

        skewed = self.never_negative[:, None] & (self.mean > 0)
        skewed &= self.deviation > 1e-3 * self.mean
        means = self.mean[skewed]
        shape = np.maximum((means / self.deviation[skewed]) ** 2, 1e-9)
        # Gamma quantiles are never exactly zero, so the interval would exclude every zero actual.
        zero_below, quantiles = np.where(self.never_negative, self.min_nonzero / 2, -np.inf), {}
        for level in levels:
            values = self.mean + ndtri(level) * self.deviation
            values[skewed] = gammaincinv(shape, level) / shape * means
            quantiles[level] = np.where(values < zero_below[:, None], 0, values)
        return quantiles


# Takes series scaled to about 1 and the steps after each one's last value. Returns means and
# standard deviations, each of shape (step, series).
Method = Callable[[SeriesColumns, np.ndarray], tuple[np.ndarray, np.ndarray]]


def forecast_in_batches(
    method: Method, values: np.ndarray, steps_ahead: np.ndarray, cell_count: int
) -> Extrapolation:
    """Run `method` on about `cell_count` cells at a time. A failed fit gives the series' mean."""
    values = np.where(np.isfinite(values), values, np.nan)
    known = ~np.isnan(values)
    trailing_gaps = known[:, ::-1].argmax(1)
    steps_ahead = steps_ahead + trailing_gaps[:, None]
    lengths = (values.shape[1] - trailing_gaps - known.argmax(1)) * known.any(1)
    means, deviations = np.full((2, *steps_ahead.shape), np.nan)
    for batch in iter_batches(lengths, cell_count):
        with np.errstate(all="ignore"):
            means[batch], deviations[batch] = _forecast_batch(
                method, SeriesColumns.from_rows(values[batch]), steps_ahead[batch].T
            )
    never_negative = np.count_nonzero(values < 0, axis=1) == 0
    means[never_negative] = np.maximum(means[never_negative], 0)
    is_intermittent_demand = (values > 0) & (values == 0).any(1, keepdims=True)
    smallest = np.nan_to_num(values.min(1, where=is_intermittent_demand, initial=np.inf), posinf=0)
    return Extrapolation(means, deviations, never_negative, smallest)


def _forecast_batch(
    method: Method, series: SeriesColumns, steps_ahead: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    size = compute_nanmean(np.abs(series.values))
    scaled = series.values / np.where(size > 0, size, 1)
    means, deviations = method(SeriesColumns(scaled, series.lengths), steps_ahead)
    fitted = np.isfinite(means + deviations).all(0) & (series.counts >= _MIN_VALUES_TO_FIT)
    means = np.where(fitted, means, compute_nanmean(scaled)) * size
    deviations = np.where(fitted, deviations, _FALLBACK_RELATIVE_STD) * size
    constant = (np.nanmin(scaled, 0) == np.nanmax(scaled, 0)) & (
        series.counts >= _MIN_VALUES_TO_FIT
    )
    return np.where(constant, series.values[0], means).T, np.where(constant, 0, deviations).T
