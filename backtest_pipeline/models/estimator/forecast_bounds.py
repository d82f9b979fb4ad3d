"""Bounds on scaled forecasts, which prevent extrapolation beyond the training data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from backtest_pipeline.features.encoding import estimate_inlier_range
from backtest_pipeline.features.lags import SHIFT_SEASONS
from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.models.estimator.training_matrix import TrainingMatrix

_LABEL_RANGE_MARGIN = 1.0


@dataclass(frozen=True, eq=False)
class ForecastBounds:
    labels: np.ndarray  # minimum, first and third quartiles, and maximum
    shifts: np.ndarray  # the range of level shifts in the training rows
    flag_modes: dict[str, Any]

    @classmethod
    def from_training_matrix(cls, training_matrix: TrainingMatrix) -> ForecastBounds:
        design, periods = training_matrix.design, training_matrix.design.rows.periods
        # Exclude recent level shifts, whose outcome is not yet known.
        cutoff = max(periods.max() - SHIFT_SEASONS[1] * training_matrix.season, np.median(periods))
        shifts = design.references["shift"][periods <= cutoff]
        labels = np.quantile(training_matrix.labels, [0, 0.25, 0.75, 1])
        return cls(
            labels, estimate_inlier_range(np.nan_to_num(shifts))[[0, -1]], design.find_flag_modes()
        )

    def clip_to_label_range(self, scaled: np.ndarray) -> np.ndarray:
        """Clip `scaled` to the label range plus a margin, since inverting the log amplifies
        outliers.
        """
        low, high = self.labels[0] - _LABEL_RANGE_MARGIN, self.labels[-1] + _LABEL_RANGE_MARGIN
        return np.where(np.isfinite(scaled), scaled.clip(low, high), np.nan)

    def compute_shift_adjustment(self, design: ScaledFeatures, scaled: np.ndarray) -> np.ndarray:
        """Return the amount to add to `scaled` after a level shift outside the training range.

        A model trained on transient changes forecasts a return to the old level, and one trained
        only on this shift repeats it. Unflagged rows are therefore clipped to the labels'
        interquartile range around the level or the seasonal naive forecast.
        """
        shift, adjustment = design.references["shift"], np.zeros(len(scaled))
        if len(rows := np.flatnonzero((shift < self.shifts[0]) | (shift > self.shifts[1]))):
            rows = rows[~design[rows].is_flagged(self.flag_modes)]
            naive = np.nan_to_num(
                design.scale[rows].apply_transform(design.references["naive"][rows])
            )
            low, high = self.labels[1] + naive.clip(max=0), self.labels[2] + naive.clip(min=0)
            adjustment[rows] = scaled[rows].clip(low, high) - scaled[rows]
        return adjustment
