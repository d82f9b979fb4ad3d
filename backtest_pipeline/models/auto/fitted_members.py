"""The `auto` model as fitted at one origin, using no row from after that origin.

1. Each trained member is fitted once per time block, without that block, and validated on it.
   Its forecast is the mean of those fits.
2. The weights move from the defaults towards those with the lowest validation pinball loss.
   Flagged rows get separate weights, and Theta then gets a share of the total.
3. Each quantile of the blend is widened or narrowed according to its validation errors.

The constants of this package were chosen on influenza admissions, bicycle counts, wind power, power
prices, car parts, orange juice and M3 monthly. Evaluate changes on other data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from backtest_pipeline.features.rows import FeatureRows
from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.models.auto.blend import Blend, ValidationForecasts
from backtest_pipeline.models.auto.members import Linear, LocalNetwork, Member, PanelNetwork, Trees
from backtest_pipeline.models.auto.theta_member import (
    fit_theta_share,
    forecast_theta_medians,
    shift_quantiles,
)
from backtest_pipeline.models.auto.validation_blocks import LEVELS, MEDIAN_INDEX, ValidationBlocks
from backtest_pipeline.models.estimator.forecast_bounds import ForecastBounds
from backtest_pipeline.models.estimator.training_matrix import TrainingMatrix

DEFAULT_WEIGHTS = {"local network": 0.35, "panel network": 0.2, "trees": 0.33, "linear": 0.12}
_VALIDATION_ROWS, _FLAGGED_VALIDATION_ROWS = 4000, 1000
_MIN_FLAGGED_ROWS = 5  # rows needed for separate weights


@dataclass(frozen=True, eq=False)
class FitInputs:
    training_matrix: TrainingMatrix
    clipped: TrainingMatrix
    target_like_covariates: list[str]
    training_batch: SnapshotBatch  # the training origins
    use_theta: bool


@dataclass(frozen=True, eq=False)
class FittedMembers:
    pooled: TrainingMatrix
    target_like_covariates: list[str]
    season: int  # for Theta
    members: Sequence[Member]
    bounds: ForecastBounds
    blend: Blend
    flagged_blend: Blend  # for promotions and holidays, which most members underfit
    theta_share: float

    @classmethod
    def from_inputs(cls, inputs: FitInputs, season: int) -> FittedMembers:
        training_matrix, clipped = inputs.training_matrix, inputs.clipped
        blocks, design = (
            ValidationBlocks.from_training_matrix(training_matrix, clipped),
            training_matrix.design,
        )
        bounds, random = ForecastBounds.from_training_matrix(clipped), np.random.default_rng(0)
        # Round-off differs with the number of threads, and a network's training magnifies it.
        with threadpool_limits(1, "blas"):
            members = [
                LocalNetwork(blocks, training_matrix.season),
                PanelNetwork(blocks),
                Trees(blocks),
                Linear(blocks),
            ]

        def sample_validation(
            mask: np.ndarray, count: int
        ) -> tuple[np.ndarray, ValidationForecasts]:
            weights = blocks.weights * mask
            rows = random.choice(len(weights), count, p=weights / weights.sum())
            out_of_fold = _stack_forecasts(
                [
                    member.predict_out_of_fold(design[rows], blocks.block_index[rows])
                    for member in members
                ]
            )
            return rows, ValidationForecasts(
                out_of_fold, blocks.labels[rows], blocks.segments[rows]
            )

        default_weights = np.array(list(DEFAULT_WEIGHTS.values()))
        flagged = design.is_flagged(bounds.flag_modes)
        flagged &= _MIN_FLAGGED_ROWS <= flagged.sum() < len(flagged) / 2
        rows, validation = sample_validation(~flagged, _VALIDATION_ROWS)
        blend = flagged_blend = Blend.from_validation_errors(validation, default_weights)
        if flagged.any():
            flagged_blend = Blend.from_validation_errors(
                sample_validation(flagged, _FLAGGED_VALIDATION_ROWS)[1], default_weights
            )
        share = 0.0
        if inputs.use_theta:
            blended = replace(
                validation, forecasts=blend.combine_forecasts(validation.forecasts)[None]
            )
            origin_index = inputs.training_batch.origins.get_indexer(
                training_matrix.training_set.origins[rows]
            )
            share = fit_theta_share(
                inputs.training_batch, origin_index, design[rows], season, blended
            )
        return cls(
            clipped,
            inputs.target_like_covariates,
            season,
            members,
            bounds,
            blend,
            flagged_blend,
            share,
        )

    @property
    def weights(self) -> dict[str, float]:
        member_weights = (self.blend.weights * (1 - self.theta_share)).tolist()
        return dict(zip(DEFAULT_WEIGHTS, member_weights, strict=True)) | {"theta": self.theta_share}

    def build_design(self, feature_rows: FeatureRows) -> ScaledFeatures:
        return ScaledFeatures.from_feature_rows(feature_rows, "auto", self.target_like_covariates)

    def predict(self, design: ScaledFeatures) -> np.ndarray:
        """Return the expected value from the features alone, without Theta."""
        return compute_expected_value(self.predict_quantiles(design))

    def predict_quantiles(self, design: ScaledFeatures, labels: Labels | None = None) -> np.ndarray:
        """Return one column for each of `LEVELS`, in the target's units."""
        forecasts = _stack_forecasts([member.predict(design) for member in self.members])
        flagged = design.is_flagged(self.bounds.flag_modes)[:, None]
        scaled = np.where(
            flagged,
            self.flagged_blend.combine_forecasts(forecasts),
            self.blend.combine_forecasts(forecasts),
        )
        if labels is not None and self.theta_share:
            medians = forecast_theta_medians(labels, design.rows.series, design, self.season)
            theta_quantiles = shift_quantiles(self.bounds.clip_to_label_range(medians), scaled)
            scaled += np.where(flagged, 0, self.theta_share * (theta_quantiles - scaled))
        scaled += self.bounds.compute_shift_adjustment(design, scaled[:, MEDIAN_INDEX])[:, None]
        return design.scale.invert_transform(self.bounds.clip_to_label_range(scaled).T).T


def compute_expected_value(quantiles: np.ndarray) -> np.ndarray:
    """Return each row's mean, interpolating `quantiles` linearly on the probit scale."""
    from scipy.special import ndtri

    scores, grid = ndtri(LEVELS), ndtri((np.arange(2000) + 0.5) / 2000)
    return quantiles @ [np.interp(grid, scores, basis).mean() for basis in np.eye(len(LEVELS))]


def _stack_forecasts(forecasts: list[np.ndarray]) -> np.ndarray:
    """Stack the members' forecasts. A point forecast gets the networks' mean quantile offsets."""
    distances = np.mean(
        [forecast - forecast[:, [MEDIAN_INDEX]] for forecast in forecasts[:2]], axis=0
    )
    return np.array(
        [forecast + distances if forecast.shape[1] == 1 else forecast for forecast in forecasts]
    )
