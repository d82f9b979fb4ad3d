"""estimator: sklearn.linear_model.Ridge"""

import io
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import joblib
import numpy as np
import pandas as pd
from pydantic import BeforeValidator, model_validator

from backtest_pipeline.config.features import Features, build_default_features, resolve_features
from backtest_pipeline.config.models import CodeSettings
from backtest_pipeline.config.settings import Count, Settings, make_validation_error
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.training import Training
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.rows import FeatureRows
from backtest_pipeline.features.scaling import Transform
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.estimator.factory import EstimatorFactory, Fitter, Recorder
from backtest_pipeline.models.estimator.feature_model import (
    FeatureModel,
    FittedFeatureModel,
    get_max_rows,
    list_possible_sources,
)
from backtest_pipeline.models.estimator.recursive import forecast_recursively
from backtest_pipeline.models.estimator.regressor import FittedRegressor
from backtest_pipeline.models.estimator.training_matrix import EmptyTrainingSetError
from backtest_pipeline.models.fold import Fold

# Other defaults of `training.max_rows`.
_ROWS_PER_HORIZON, _MAX_PER_HORIZON_TOTAL_ROWS = 20_000, 1_000_000
_ROWS_PER_SERIES = 2_000


class Step(Settings):
    """A scikit-learn transformer that runs before the estimator."""

    transformer: str
    """Its import path."""
    params: dict[str, Any] = {}
    """Its parameters."""


def _normalize_step(value: Any) -> Any:
    return {"transformer": value} if isinstance(value, str) else value


class EstimatorSettings(CodeSettings):
    kind = "estimator"

    estimator: str
    """The import path of a scikit-learn regressor."""
    steps: tuple[Annotated[Step, BeforeValidator(_normalize_step)], ...] = ()
    """Transformers to fit before it: import paths, or `{transformer: PATH, params: {...}}`."""
    strategy: Literal["direct", "per_horizon", "recursive"] = "direct"
    """`direct` fits one model, `per_horizon` one for each horizon, and `recursive` a one-step model
    that is fed its own forecasts."""
    per_series: bool = False
    """Fit each series alone."""
    refit_every: Count = 1
    """Fit at every n-th origin. Every origin is still forecast."""
    transform: Transform = "auto"
    """`auto` learns a log ratio to the series' recent level, `scale` a scaled difference, and
    `none` the target itself."""
    difference: Count | None = None
    """Take the level from the newest value a multiple of so many periods back."""
    intervals: Literal["conformal", "quantile_loss"] = "conformal"
    """`quantile_loss` fits one more estimator for each quantile, in place of using past errors."""
    features: Features | None = None
    """In place of the study's."""
    training: Training | None = None
    """In place of the study's."""

    @model_validator(mode="after")
    def _validate_intervals(self) -> Self:
        if self.intervals == "quantile_loss" and self.strategy == "recursive":
            raise make_validation_error(
                "a recursive model takes conformal intervals only.", "intervals"
            )
        return self

    def build_forecaster(self, study: Study, name: str) -> Forecaster:
        return Estimator(study, name, self)

    def get_declared_settings(self, study: Study) -> list[Any]:
        values = super().get_declared_settings(study)
        return [*values, study.quantiles] if self.intervals == "quantile_loss" else values

    def list_references(self, study: Study) -> list[str]:
        import_paths = [self.estimator, *(step.transformer for step in self.steps)]
        import_paths += filter(None, [self.get_features(study).function])
        return [*import_paths, *self.iter_imports(*(step.params for step in self.steps))]

    def get_source_names(self, study: Study) -> set[str]:
        weight = [study.weight.partition(".")[0]] if self.tune and study.weight else []
        return list_possible_sources(study, self.get_features(study)).union(weight)

    def describe_model(self, study: Study) -> str | None:
        if self.strategy != "recursive":
            return None
        return "recursive: as it steps ahead, its own forecasts become its newest values"

    def get_features(self, study: Study) -> Features:
        defaults = build_default_features(study.frequency, study.holidays)
        return resolve_features(self.features or study.features, defaults)

    def get_training(self, study: Study) -> Training:
        return self.training or study.training

    def get_feature_override(self) -> Features | None:
        return self.features


class Estimator(FeatureModel):
    settings: EstimatorSettings

    def __init__(self, study: Study, name: str, settings: EstimatorSettings) -> None:
        super().__init__(study, name, settings)
        self.refit_every = settings.refit_every
        # A recursive step reads all series' forecasts, and `keep` stores the whole fold.
        needs_all = settings.strategy == "recursive" or study.keep
        self.splits_by_series = settings.per_series and not needs_all
        training, rows_per_series = settings.get_training(study), None
        max_rows = get_max_rows(training)
        if settings.strategy == "per_horizon" and not training.max_rows:
            max_rows = max(
                max_rows, min(study.horizon * _ROWS_PER_HORIZON, _MAX_PER_HORIZON_TOTAL_ROWS)
            )
        if settings.per_series:
            rows_per_series = 0 if training.max_rows else _ROWS_PER_SERIES
        self.features = FeatureSpec(
            settings.get_features(study),
            settings.difference,
            settings.transform,
            training,
            max_rows,
            rows_per_series,
        )

    def load_code(self) -> dict[str, Any]:
        traits = super().load_code()
        return traits | {"handles_missing": self.fitter.handles_missing, "loss": self.fitter.loss}

    @cached_property
    def fitter(self) -> Fitter:
        return EstimatorFactory(self.study, self.settings, ("models", self.name))

    def fit(self, fold: Fold) -> Any:
        return FittedRegressor.fit(fold, self.settings, self.features, self.fitter)

    def predict(self, fitted: FittedRegressor, fold: Fold, upstream: Upstream) -> Prediction:
        def clip_forecast(values: np.ndarray) -> np.ndarray:
            return np.where(np.isfinite(values), np.maximum(values, fold.lower_bound), np.nan)

        def predict_one_step(feature_rows: FeatureRows) -> tuple[np.ndarray, np.ndarray]:
            central = fitted.predict_central(design := fitted.build_design(feature_rows))
            return clip_forecast(fitted.apply_mean_correction(design, central)), clip_forecast(
                central
            )

        trained_on = fitted.summarize_training(fold)
        if self.settings.strategy == "recursive":
            forecast = forecast_recursively(fold, self.features, predict_one_step)
            return Prediction(fold.rows, forecast, trained_on=trained_on)
        forecasts = np.hstack(
            [
                [
                    clip_forecast(fitted.predict(design, level))
                    for level in (None, *fitted.quantiles)
                ]
                for design in self.iter_designs(fitted, fold)
            ]
        )
        quantiles = dict(zip(fitted.quantiles, forecasts[1:], strict=True))
        return Prediction(fold.rows, forecasts[0], quantiles, trained_on=trained_on)

    def build_audit_model(self) -> Forecaster:
        return self.configure_recorder(_RecordedEstimator(self.study, self.name, self.settings))

    def export_artifacts(self, fitted: FittedRegressor, fold: Fold) -> dict[str, bytes]:
        """Return the training rows and the pickled model. This package never loads the pickle."""
        names, pickle = fold.snapshot.series, io.BytesIO()
        model = {"estimators": fitted.get_named_estimators(names), "columns": fitted.encoder.names}
        joblib.dump(model, pickle)
        training = fitted.grouped.to_frame(fold).to_parquet(index=False)
        return {"training.parquet": training, "model.joblib": pickle.getvalue()}

    def predict_with_permutations(
        self, fitted: FittedFeatureModel, fold: Fold
    ) -> pd.DataFrame | None:
        return (
            None
            if self.settings.strategy == "recursive"
            else super().predict_with_permutations(fitted, fold)
        )


class _RecordedEstimator(Estimator):
    """Runs the whole model with a `Recorder` as its estimator, so that nothing is refitted."""

    def fit(self, fold: Fold) -> Any:
        recorder = Recorder(self.traits["handles_missing"], self.traits["loss"])
        audited_labels = self.get_audited_labels(fold)
        try:
            return (
                FittedRegressor.fit(fold, self.settings, self.features, recorder),
                recorder,
                audited_labels,
            )
        except EmptyTrainingSetError:  # the audit may keep only one training origin
            return None, recorder, audited_labels

    def predict(self, fitted: Any, fold: Fold, upstream: Upstream) -> Prediction:
        regressor, recorder, audited_labels = fitted
        prediction = Prediction(fold.rows, np.ones(len(fold.rows)))
        if regressor:
            prediction = super().predict(regressor, fold, upstream)
        return replace(
            prediction,
            recorded=self.get_audited_features(fold)
            | audited_labels
            | recorder.get_recorded_inputs(),
        )
