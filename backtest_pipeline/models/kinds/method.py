"""method: auto, ets, theta or croston"""

from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from backtest_pipeline.config.features import Features, build_auto_features
from backtest_pipeline.config.models import ModelSettings
from backtest_pipeline.config.settings import Count, Names, make_validation_error
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.training_origins import compute_training_window
from backtest_pipeline.config.training import Training
from backtest_pipeline.models.auto.forecaster import Auto
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.estimator.feature_model import list_possible_sources
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals.quantiles import get_quantile_levels
from backtest_pipeline.models.statistical.croston import DemandDistribution, forecast_croston
from backtest_pipeline.models.statistical.ets import forecast_ets
from backtest_pipeline.models.statistical.extrapolation import Extrapolation
from backtest_pipeline.models.statistical.recent_labels import RecentLabels
from backtest_pipeline.models.statistical.theta import forecast_theta

STATISTICAL: dict[
    str, Callable[[np.ndarray, int, np.ndarray], Extrapolation | DemandDistribution]
] = {
    "ets": forecast_ets,
    "theta": forecast_theta,
    "croston": forecast_croston,
}
_BATCH_BYTES = 1e8


class MethodSettings(ModelSettings):
    kind = "method"
    ignored_keys = frozenset({"cost", "rank_by"})
    has_every_quantile = True

    method: Literal["auto", "ets", "theta", "croston"]
    """`auto`, `ets`, `theta` or `croston`."""
    season: Count | None = None
    """For ETS and Theta. By default the study's."""
    features: Features | None = None
    """For `auto`, in place of the study's. It keeps its own lags."""
    training: Training | None = None
    """In place of the study's."""
    refit_every: Count | None = None
    """For `auto`: fit at every n-th origin. By default about every three weeks."""
    allow_files: Names = ()
    """Files that a feature function may read."""

    @model_validator(mode="after")
    def _validate_applicable_keys(self) -> Self:
        for key in ("features", "refit_every", "allow_files"):
            if getattr(self, key) and self.method != "auto":
                raise make_validation_error(f"`{key}` does not apply to `{self.method}`.", key)
        return self

    def build_forecaster(self, study: Study, name: str) -> Forecaster:
        return (Auto if self.method == "auto" else Statistical)(study, name, self)

    def get_declared_settings(self, study: Study) -> list[Any]:
        return [*super().get_declared_settings(study), self.season or study.season]

    def list_references(self, study: Study) -> list[str]:
        features = self.get_features(study)
        return [features.function] if features and features.function else []

    def get_source_names(self, study: Study) -> set[str]:
        return list_possible_sources(study, self.get_features(study) or Features())

    def get_features(self, study: Study) -> Features | None:
        if self.method != "auto":
            return None
        return build_auto_features(study.frequency, study.holidays, self.features or study.features)

    def get_declared_features(self, study: Study) -> Features | None:
        """For `auto`, the study's holidays apply unless the `features` block sets others."""
        declared = super().get_declared_features(study)
        return declared and declared.model_copy(
            update={"holidays": declared.holidays or study.holidays}
        )

    def get_training(self, study: Study) -> Training:
        return self.training or study.training

    def get_feature_override(self) -> Features | None:
        return self.features

    def get_allowed_files(self) -> tuple[str, ...]:
        return self.allow_files


class Statistical(Forecaster):
    settings: MethodSettings
    splits_by_series = True

    @property
    def season(self) -> int:
        return self.settings.season or self.study.season_length

    def get_recent_labels(self, fold: Fold) -> RecentLabels:
        window = compute_training_window(
            fold.snapshot.grid, fold.origin, self.settings.get_training(self.study)
        )
        return RecentLabels.from_rows(fold.snapshot.labels, fold.rows, self.season, window.first)

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        recent = self.get_recent_labels(fold)
        distribution = STATISTICAL[self.settings.method](
            recent.values, self.season, recent.steps_ahead
        )
        levels = get_quantile_levels(self.study, self.settings)
        quantiles = {
            level: values.ravel()
            for level, values in distribution.compute_quantiles(levels).items()
        }
        return Prediction(fold.rows, distribution.mean.ravel(), quantiles)

    def estimate_memory(self, fold: Fold) -> float:
        return _BATCH_BYTES + super().estimate_memory(fold)

    def build_audit_model(self) -> Forecaster:
        return _RecordedStatistical(self.study, self.name, self.settings)


class _RecordedStatistical(Statistical):
    """Records the method's inputs without fitting it."""

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        recent = self.get_recent_labels(fold)
        recorded = {"labels": recent.values, "periods ahead": recent.steps_ahead}
        return Prediction(fold.rows, np.ones(len(fold.rows)), recorded=recorded)
