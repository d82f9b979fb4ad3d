"""method: auto"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from backtest_pipeline.config.study import Study
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.lags import forecast_seasonal_naive
from backtest_pipeline.features.scaled_features import find_target_like_covariates
from backtest_pipeline.models.auto.fitted_members import (
    FitInputs,
    FittedMembers,
    compute_expected_value,
)
from backtest_pipeline.models.auto.theta_member import should_use_theta
from backtest_pipeline.models.auto.validation_blocks import LEVELS
from backtest_pipeline.models.base import Forecaster, Prediction, TrainingSummary, Upstream
from backtest_pipeline.models.estimator.feature_model import FeatureModel, get_max_rows
from backtest_pipeline.models.estimator.training_matrix import TrainingMatrix
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals.quantiles import get_quantile_levels, interpolate_quantiles
from backtest_pipeline.models.statistical.recent_labels import RecentLabels

if TYPE_CHECKING:
    from backtest_pipeline.models.kinds.method import MethodSettings

_MIN_ROWS = 30  # with fewer training rows, it forecasts the seasonal naive
_REFIT_SECONDS, _MAX_REFIT_EVERY = 21 * 86_400, 7


@dataclass(frozen=True, eq=False)
class _Fit:
    members: FittedMembers
    trained_on: TrainingSummary
    is_count_data: bool  # whether every label is a whole number


class Auto(FeatureModel):
    settings: MethodSettings

    def __init__(self, study: Study, name: str, settings: MethodSettings) -> None:
        super().__init__(study, name, settings)
        config, training = settings.get_features(study), settings.get_training(study)
        assert config
        self.features = FeatureSpec(config, None, "auto", training, get_max_rows(training))
        self.season = settings.season or study.season_length
        refit_every = (
            round(_REFIT_SECONDS / study.origins.mean_interval_seconds)
            if study.origins.every
            else 1
        )
        self.refit_every = settings.refit_every or min(max(refit_every, 1), _MAX_REFIT_EVERY)

    def build_fit_inputs(self, fold: Fold) -> FitInputs | None:
        if not len(training_set := fold.get_training_set(self.features)):
            return None
        target_like_covariates = find_target_like_covariates(
            training_set.feature_rows, training_set.labels, "auto"
        )
        training_matrix = TrainingMatrix.from_training_set(
            training_set, fold, self.features, target_like_covariates, has_scale=True
        )
        if not len(training_matrix.labels):
            return None
        clipped = training_matrix.clip_and_weight(training_matrix, fold, self.features)
        training_batch = fold.get_training_batch(self.features.training)
        return FitInputs(
            training_matrix,
            clipped,
            target_like_covariates,
            training_batch,
            should_use_theta(fold.snapshot.labels),
        )

    def fit(self, fold: Fold) -> Any:
        if (inputs := self.build_fit_inputs(fold)) is None or len(
            inputs.training_matrix.labels
        ) < _MIN_ROWS:
            return None
        members = FittedMembers.from_inputs(inputs, self.season)
        periods, labels = (
            inputs.training_matrix.design.rows.periods,
            inputs.training_matrix.training_set.labels,
        )
        trained_on = TrainingSummary.from_periods(fold.origin, periods)
        return _Fit(members, trained_on, bool((labels == labels.round()).all()))

    def predict(self, fitted: _Fit | None, fold: Fold, upstream: Upstream) -> Prediction:
        labels, levels = fold.snapshot.labels, get_quantile_levels(self.study, self.settings)
        if fitted is None:
            return Prediction(fold.rows, forecast_seasonal_naive(labels, fold.rows, self.season)[0])
        batches = [
            fitted.members.predict_quantiles(design, labels)
            for design in self.iter_designs(fitted.members, fold)
        ]
        table = np.maximum(np.concatenate(batches), fold.lower_bound)
        forecast, native_quantiles = (
            compute_expected_value(table),
            dict(zip(LEVELS.tolist(), table.T, strict=True)),
        )
        quantile_table = (
            interpolate_quantiles(native_quantiles, forecast, levels, fold.lower_bound)
            if levels
            else table[:, :0]
        )
        if fitted.is_count_data:  # an interval that starts just above zero would exclude every zero
            quantile_table[np.abs(quantile_table) < 0.5] = 0
        quantiles = dict(zip(levels, quantile_table.T, strict=True))
        return Prediction(fold.rows, forecast, quantiles, trained_on=fitted.trained_on)

    def build_audit_model(self) -> Forecaster:
        return self.configure_recorder(_RecordedAuto(self.study, self.name, self.settings))

    def export_artifacts(self, fitted: _Fit, fold: Fold) -> dict[str, bytes]:
        return {
            "training.parquet": fitted.members.pooled.to_frame(fold).to_parquet(index=False),
            "weights.json": json.dumps(fitted.members.weights, indent=2).encode(),
        }

    def predict_with_permutations(self, fitted: Any, fold: Fold) -> Any:
        return super().predict_with_permutations(fitted.members, fold)


class _RecordedAuto(Auto):
    """Records all inputs of the members and their weights, without fitting them."""

    def fit(self, fold: Fold) -> dict[str, Any]:
        if (inputs := self.build_fit_inputs(fold)) is None:
            return self.get_audited_labels(fold)
        design = inputs.training_matrix.design
        rows = design.columns | design.references | {"unit": design.scale.unit}
        rows["label"] = inputs.training_matrix.labels
        recorded = {f"training {name}": values for name, values in rows.items()}
        return recorded | self.get_audited_labels(fold)

    def predict(self, fitted: Any, fold: Fold, upstream: Upstream) -> Prediction:
        recent = RecentLabels.from_rows(fold.snapshot.labels, fold.rows, self.season).values
        recorded = fitted | self.get_audited_features(fold) | {"recent labels": recent}
        return Prediction(fold.rows, np.ones(len(fold.rows)), recorded=recorded)
