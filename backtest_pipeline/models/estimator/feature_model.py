"""The base class of models that are trained on feature rows."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any, Protocol

import numpy as np
import pandas as pd

from backtest_pipeline.config.code.importing import create_resolver
from backtest_pipeline.config.features import Features
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.training import Training
from backtest_pipeline.features.construction import list_feature_sources, select_feature_columns
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.rows import FeatureRows
from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.models.base import SERIES_PER_TASK, Forecaster
from backtest_pipeline.models.estimator.training_matrix import TrainingMatrix
from backtest_pipeline.models.fold import Fold

# The default of `training.max_rows`. On ten public data sets, boosting's pinball loss is 0.9%
# higher than with all rows (7.4% at worst, on M4 hourly), and twice the sample is no better.
MAX_ROWS = 50_000
_PREDICTION_BATCH_ROWS = 1 << 15


class FittedFeatureModel(Protocol):
    @property
    def pooled(self) -> TrainingMatrix: ...

    def build_design(self, feature_rows: FeatureRows) -> ScaledFeatures: ...

    def predict(self, design: ScaledFeatures) -> np.ndarray: ...


def get_max_rows(training: Training) -> float:
    return np.inf if training.max_rows == "all" else training.max_rows or MAX_ROWS


def list_possible_sources(study: Study, features: Features) -> set[str]:
    """Return the sources that `features` can read, judged by the settings alone."""
    if features.function or features.all_columns:
        return set(study.sources)
    return {name.partition(".")[0] for name in (study.target, *features.columns, *features.latest)}


class FeatureModel(Forecaster):
    features: FeatureSpec

    def load_code(self) -> dict[str, Any]:
        traits = super().load_code()
        if function := self.features.config.function:
            create_resolver(self.study, "features", "function").resolve_function(function)
        return traits

    def iter_designs(self, fitted: FittedFeatureModel, fold: Fold) -> Iterator[ScaledFeatures]:
        """Yield the scaled features of the fold's rows, in batches of whole series."""
        due = fold.get_features(self.features)
        step = fold.study.horizon * ceil(_PREDICTION_BATCH_ROWS / fold.study.horizon)
        for start in range(0, len(fold.rows), step):
            yield fitted.build_design(due[start : start + step])

    def estimate_memory(self, fold: Fold) -> float:
        spec, series = self.features, len(fold.snapshot.labels.present_series)
        config, available_rows = spec.config, fold.count_max_training_rows(spec.training)
        batch_series = min(series, SERIES_PER_TASK) if self.splits_by_series else series
        rows = min(available_rows, spec.max_rows + (spec.rows_per_series or 0) * batch_series)
        columns = 10.0 + sum(lag.count for lag in config.seasonal_lags)
        columns += len(config.seasonal_means) + len(config.recent_means)
        columns *= 1 + config.all_series / 2
        columns += 5 * config.volatility + 8 * config.momentum + 4 * len(config.calendar)
        columns += len(select_feature_columns(fold.snapshot, config)) * (
            1 + 4 * config.column_changes
        )
        # The factors are the number of copies of a cell that are in memory at once.
        feature_bytes = 8 * columns * (6 * rows + 2 * len(fold.rows))
        return feature_bytes + bool(config.function) * super().estimate_memory(fold)

    def configure_recorder(self, model: FeatureModel) -> FeatureModel:
        """Return `model` with these traits and features, the feature function only recorded."""
        model.traits = self.traits
        model.features = replace(
            self.features, record_arguments=bool(self.features.config.function)
        )
        return model

    def get_audited_features(self, fold: Fold) -> dict[str, np.ndarray]:
        """Return the features of the due rows, for the audit to compare."""
        return {
            name: feature.values
            for name, feature in fold.get_all_features(self.features).features.items()
        }

    def get_audited_labels(self, fold: Fold) -> dict[str, np.ndarray]:
        labels = fold.get_training_labels(self.features.training)
        return {"labels": labels.values, "labelled periods": labels.periods}

    def list_probed_sources(self, fold: Fold) -> set[str]:
        config = self.features.config.model_copy(update={"function": None})
        return list_feature_sources(fold.snapshot, config)

    def predict_with_permutations(
        self, fitted: FittedFeatureModel, fold: Fold
    ) -> pd.DataFrame | None:
        sample = fold.get_all_features(self.features)[fold.sampled_rows]
        design, shard = fitted.build_design(sample), fold.locate_series_range(sample.rows.series)
        order = np.random.default_rng(0).permutation(len(design.rows))
        forecasts = {"": fitted.predict(design[shard])}
        for name, values in design.columns.items():
            if name in fitted.pooled.design.columns and len(pd.unique(values)) > 1:
                columns = design.columns | {name: values[order]}
                forecasts[name] = fitted.predict(replace(design, columns=columns)[shard])
        return pd.DataFrame(forecasts)
