"""Split a fold's training rows into time blocks, for cross-validation of the members."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.models.estimator.training_matrix import TrainingMatrix

# Each member forecasts these quantiles.
LEVELS = np.array([0.005, 0.025, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.975, 0.995])
MEDIAN_INDEX = len(LEVELS) // 2

# Errors are weighted by size to this power. At 1, a few large series would dominate.
SIZE_POWER = 0.3

_BLOCK_COUNT, _SEGMENT_COUNT = 3, 9  # segments of adjacent periods, assigned round-robin


@dataclass(frozen=True, eq=False)
class ValidationBlocks:
    """Every label here was known at the fold's origin."""

    design: ScaledFeatures
    labels: np.ndarray  # on the design's scale
    clipped_labels: np.ndarray  # for a squared loss
    weights: np.ndarray
    segments: np.ndarray  # of each row

    @classmethod
    def from_training_matrix(
        cls, training_matrix: TrainingMatrix, clipped: TrainingMatrix
    ) -> ValidationBlocks:
        design = training_matrix.design
        weights = design.scale.compute_slope(design.scale.level) ** SIZE_POWER
        weights = weights * (1 if clipped.weights is None else clipped.weights)
        periods, position = np.unique(design.rows.periods, return_inverse=True)
        if len(periods) == 1:
            periods = position = np.arange(len(position))
        segments = position * min(_SEGMENT_COUNT, len(periods)) // len(periods)
        weights = weights / (weights.mean() or 1) + 1e-9
        return cls(design, training_matrix.labels, clipped.labels, weights, segments)

    @cached_property
    def block_index(self) -> np.ndarray:
        return self.segments % _BLOCK_COUNT

    def list_splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the (training, validation) row indices for each block."""
        return [
            (np.flatnonzero(self.block_index != block), np.flatnonzero(self.block_index == block))
            for block in np.unique(self.block_index)
        ]
