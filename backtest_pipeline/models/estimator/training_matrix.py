"""A fold's training set after scaling, label clipping and weighting."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import get_default_season
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.training_set import TrainingSet

MIN_TRAINING_ROWS = 2
_CLIP_SHARE = 0.01  # share of scaled labels clipped on each side
_MIN_CLIP_BOUND = 1.0  # labels within a factor of e of the level are never clipped
_FLAGGED_CLIP_MARGIN = 4.0


class EmptyTrainingSetError(Exception):
    """The fold has no training rows."""

    def __init__(self) -> None:
        super().__init__(
            "no earlier origin has a known actual in the training window. Start the origins "
            "later, widen the window, or set `training.min` to skip such origins."
        )


@dataclass(frozen=True, eq=False)
class TrainingMatrix:
    training_set: TrainingSet
    design: ScaledFeatures
    labels: np.ndarray  # on the design's scale
    season: int  # the season length that the features use
    weights: np.ndarray | None = None

    @classmethod
    def from_training_set(
        cls,
        training_set: TrainingSet,
        fold: Fold,
        spec: FeatureSpec,
        target_like_covariates: list[str],
        has_scale: bool,
    ) -> TrainingMatrix:
        if spec.transform != "none" and has_scale:
            # A series that had only been zero has no scale. It forecasts zero without a model.
            scalable = training_set.feature_rows.features["size"].values > 0
            training_set = training_set if scalable.all() else training_set[scalable]
        design = ScaledFeatures.from_feature_rows(
            training_set.feature_rows, spec.transform, target_like_covariates
        )
        labels = np.nan_to_num(design.scale.apply_transform(training_set.labels))
        return cls(training_set, design, labels, get_default_season(fold.study.frequency))

    def clip_and_weight(
        self, pooled: TrainingMatrix, fold: Fold, spec: FeatureSpec
    ) -> TrainingMatrix:
        """Return a copy with clipping and sample weights from `pooled`, all series' rows."""
        labels = self._clip_labels(pooled) if spec.transform == "auto" else self.labels
        weights = _compute_recency_weights(fold, spec, self.design.rows, pooled.design.rows)
        return replace(self, labels=labels, weights=weights)

    def to_frame(self, fold: Fold) -> pd.DataFrame:
        rows = self.design.rows
        keys = {
            "origin": self.training_set.origins,
            "series": fold.snapshot.series[rows.series],
            "event_time": fold.snapshot.grid.to_event_times(rows.periods),
            "horizon": rows.horizons,
            "label": self.training_set.labels,
            "scaled_label": self.labels,
            "weight": 1.0 if self.weights is None else self.weights,
        }
        return pd.DataFrame(keys | self.design.columns)

    def _clip_labels(self, pooled: TrainingMatrix) -> np.ndarray:
        """Clip extreme labels, since under squared loss one faulty sensor outweighs many rows.

        Flagged rows, such as promotions and closures, get wider bounds, since the flag explains
        them.
        """
        low, high = np.quantile(pooled.labels, [_CLIP_SHARE, 1 - _CLIP_SHARE])
        low, high = min(low, -_MIN_CLIP_BOUND), max(high, _MIN_CLIP_BOUND)
        clipped = self.labels.clip(low, high)
        if len(outliers := np.flatnonzero(clipped != self.labels)):
            flagged = outliers[self.design[outliers].is_flagged(pooled.design.find_flag_modes())]
            clipped[flagged] = self.labels[flagged].clip(
                low - _FLAGGED_CLIP_MARGIN, high + _FLAGGED_CLIP_MARGIN
            )
        return clipped


def _compute_recency_weights(
    fold: Fold, spec: FeatureSpec, rows: Rows, pooled: Rows
) -> np.ndarray | None:
    if (half_life := spec.training.half_life) is None:
        return None
    half_lives_per_period = fold.study.frequency.seconds / half_life.seconds
    row_weights, pooled_weights = (
        0.5 ** ((pooled.periods.max() - row_set.periods) * half_lives_per_period)
        for row_set in (rows, pooled)
    )
    return row_weights / pooled_weights.mean()
