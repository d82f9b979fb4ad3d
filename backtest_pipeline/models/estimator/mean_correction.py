"""Correct the retransformation bias of a forecast made on a log-like scale.

The mean of the logarithms is below the logarithm of the mean, by more for a volatile series.
"""

from dataclasses import dataclass

import numpy as np

from backtest_pipeline.features.scaled_features import ScaledFeatures

_ROWS_PER_BIN = 400
_MAX_BINS = 5  # bins of the typical change
_DEFAULT_RELATIVE_CHANGE = 0.2


@dataclass(frozen=True, eq=False)
class _Bins:
    """Bins of rows by volatility and by periods ahead."""

    changes: np.ndarray  # upper edges; the last bin also takes larger values
    periods_ahead: np.ndarray  # the edges

    @classmethod
    def from_design(cls, design: ScaledFeatures, change: np.ndarray) -> _Bins:
        count = len(design.rows) // _ROWS_PER_BIN
        horizon_bin_count = 1 + (count >= 4)
        count = int(np.clip(count // horizon_bin_count, 1, _MAX_BINS))
        changes = np.quantile(change, np.minimum(np.arange(1, count + 1) / count, 0.9))
        horizon_edges = np.quantile(
            _get_periods_ahead(design), np.arange(1, horizon_bin_count) / horizon_bin_count
        )
        return cls(changes, horizon_edges)

    def __len__(self) -> int:
        return len(self.changes) * (len(self.periods_ahead) + 1)

    def assign_bins(
        self, design: ScaledFeatures, change: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's bin index, and its variance over the bin's upper edge, capped at 1."""
        change_bin, horizon_bin = (
            self.changes[:-1].searchsorted(change),
            self.periods_ahead.searchsorted(_get_periods_ahead(design)),
        )
        share = np.minimum(change / np.maximum(self.changes[change_bin], 1e-9), 1) ** 2
        return change_bin + len(self.changes) * horizon_bin, share


@dataclass(frozen=True, eq=False)
class MeanCorrection:
    """The mean excess of labels over forecasts in each bin."""

    bins: _Bins
    gaps: np.ndarray

    @classmethod
    def from_residuals(
        cls, design: ScaledFeatures, labels: np.ndarray, fitted: np.ndarray
    ) -> MeanCorrection:
        """Fit the correction. `labels` and `fitted` are on the scale of `design`."""
        scale, change = design.scale, _compute_relative_change(design)
        bins = _Bins.from_design(design, change)
        bin_index, shares = bins.assign_bins(design, change)
        forecast, level_slope = scale.invert_transform(fitted), scale.compute_slope(scale.level)
        # Control variate: the scaled error has mean zero, and subtracting it reduces the variance.
        gaps = scale.invert_transform(labels) - forecast - (labels - fitted) * level_slope
        # Large series dominate a sum. At full weight, the effective sample would be too small.
        weights = 1 / np.sqrt(np.where(level_slope > 0, level_slope, np.inf))
        gap, slope = (
            np.bincount(bin_index, np.nan_to_num(terms * weights), len(bins))
            for terms in (gaps, shares * scale.compute_slope(forecast))
        )
        return cls(bins, gap / np.where(slope > 0, slope, np.inf))

    def correct_forecast(self, design: ScaledFeatures, forecast: np.ndarray) -> np.ndarray:
        """Return `forecast` plus the correction. Both are in the target's units."""
        change = _compute_relative_change(design)
        bin_index, shares = self.bins.assign_bins(design, change)
        # Bounded by the series' own volatility, so a stable series is barely corrected.
        gaps = np.clip(self.gaps[bin_index] * shares, -change, change)
        return forecast + gaps * design.scale.compute_slope(forecast)


def _compute_relative_change(design: ScaledFeatures) -> np.ndarray:
    slope = design.scale.compute_slope(design.scale.size)
    change = design.references["change"] / np.where(slope > 0, slope, np.nan)
    return np.nan_to_num(change, nan=_DEFAULT_RELATIVE_CHANGE)


def _get_periods_ahead(design: ScaledFeatures) -> np.ndarray:
    return np.nan_to_num(design.columns["periods_ahead"])
