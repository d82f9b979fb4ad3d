"""Fit an estimator in a fold, and forecast with it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from backtest_pipeline.features.encoding import Encoder
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.rows import FeatureRows, Rows
from backtest_pipeline.features.sampling import hash_integers
from backtest_pipeline.features.scaled_features import ScaledFeatures, find_target_like_covariates
from backtest_pipeline.models.base import TrainingSummary
from backtest_pipeline.models.estimator.factory import Fitter
from backtest_pipeline.models.estimator.forecast_bounds import ForecastBounds
from backtest_pipeline.models.estimator.mean_correction import MeanCorrection
from backtest_pipeline.models.estimator.recursive import build_one_step_rows
from backtest_pipeline.models.estimator.training_matrix import (
    MIN_TRAINING_ROWS,
    EmptyTrainingSetError,
    TrainingMatrix,
)
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.training_set import TrainingSet

if TYPE_CHECKING:
    from backtest_pipeline.models.kinds.estimator import EstimatorSettings

_GLOBAL = -1
_HORIZON_BITS = 16
_CORRECTION_ROWS = 4000  # rows used to fit the mean correction
_MIN_IN_SAMPLE_ROWS, _MIN_REFIT_ROWS = 12_000, 50
_MAX_NEGATIVE_SHARE = 0.05  # of the labels
_MIN_LABEL_VARIANCE = 0.01  # the label variance at which the mean correction is 0.5%


@dataclass(eq=False)
class FittedRegressor:
    """A model fitted at one origin, using no row from after that origin.

    Scales and clipping bounds come from the `pooled` rows of all series. Per-series and per-horizon
    estimators are trained on the `grouped` rows, which are usually the same.
    """

    origin: pd.Timestamp
    model: EstimatorSettings
    quantiles: tuple[float, ...]  # levels that have separate estimators
    fitter: Fitter
    pooled: TrainingMatrix
    grouped: TrainingMatrix
    encoder: Encoder
    target_like_covariates: list[str]  # the covariates that are scaled like the target
    estimators: dict[tuple[int, float | None], Any] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, fold: Fold, model: EstimatorSettings, spec: FeatureSpec, fitter: Fitter
    ) -> FittedRegressor:
        training_set = fold.get_training_set(spec)
        if not len(training_set):
            raise EmptyTrainingSetError
        has_scale = bool(training_set.labels.any())
        target_like_covariates = find_target_like_covariates(
            training_set.feature_rows, training_set.labels, model.transform
        )

        def build_training_matrix(rows: TrainingSet) -> TrainingMatrix:
            if model.strategy == "recursive" and len(rows):
                rows = replace(rows, feature_rows=build_one_step_rows(fold, spec, rows))
            return TrainingMatrix.from_training_set(
                rows, fold, spec, target_like_covariates, has_scale
            )

        if len((scaled := build_training_matrix(training_set)).labels) < MIN_TRAINING_ROWS:
            raise EmptyTrainingSetError
        grouped = pooled = scaled.clip_and_weight(scaled, fold, spec)
        if training_set.per_series is not None:
            grouped = build_training_matrix(training_set.per_series).clip_and_weight(
                scaled, fold, spec
            )
        design = pooled.design
        encoder = Encoder.fit(
            design.columns, design.categorical, fitter.handles_missing, design.bounded
        )
        quantiles = fold.study.quantiles if model.intervals == "quantile_loss" else ()
        fitted = cls(
            fold.origin, model, quantiles, fitter, pooled, grouped, encoder, target_like_covariates
        )
        for quantile in (None, *quantiles):
            for group, _ in fitted._iter_groups(fold.rows):
                fitted._get_estimator(group, quantile)
        return fitted

    def summarize_training(self, fold: Fold) -> TrainingSummary | None:
        """Return a summary of the training rows of the fold's series, or None if there are none."""
        rows = self.grouped.design.rows
        periods = rows.periods
        if fold.series_range is not None:
            periods = periods[
                (rows.series >= fold.series_range.start) & (rows.series < fold.series_range.stop)
            ]
        return TrainingSummary.from_periods(self.origin, periods) if len(periods) else None

    def get_named_estimators(self, names: pd.Index) -> dict[tuple, Any]:
        """Return the estimators by (series, horizon, quantile), with None if unrestricted."""
        return {
            (
                names[group >> _HORIZON_BITS] if self.model.per_series and group >= 0 else None,
                (max(group, 0) & (1 << _HORIZON_BITS) - 1) or None,
                quantile,
            ): estimator
            for (group, quantile), estimator in self.estimators.items()
        }

    def build_design(self, feature_rows: FeatureRows) -> ScaledFeatures:
        return ScaledFeatures.from_feature_rows(
            feature_rows, self.model.transform, self.target_like_covariates
        )

    def predict(self, design: ScaledFeatures, quantile: float | None = None) -> np.ndarray:
        """Return the statistic that the loss estimates, in the target's units."""
        central = self.predict_central(design, quantile)
        return central if quantile else self.apply_mean_correction(design, central)

    def predict_central(self, design: ScaledFeatures, quantile: float | None = None) -> np.ndarray:
        """Return the estimator's inverse-transformed output, without the mean correction."""
        return design.scale.invert_transform(self._predict_scaled(design, quantile))

    def apply_mean_correction(self, design: ScaledFeatures, central: np.ndarray) -> np.ndarray:
        return self._correction.correct_forecast(design, central) if self._correction else central

    def _uses_count_loss(self, quantile: float | None) -> bool:
        """Return whether the loss has a log link, and thus needs non-negative labels."""
        return self.fitter.loss == "count" and not quantile and self.model.transform != "none"

    def _predict_scaled(self, design: ScaledFeatures, quantile: float | None = None) -> np.ndarray:
        matrix = self.encoder.encode_rows(design.columns, len(design.rows))
        scaled = np.empty(len(matrix))
        for group, rows in self._iter_groups(design.rows):
            scaled[rows] = np.ravel(self._get_estimator(group, quantile).predict(matrix[rows]))
        if self._uses_count_loss(quantile):
            counts = design.scale.apply_transform(scaled * _compute_count_base(design))
            scaled = np.where(design.scale.size > 0, counts, 0)
        if self.model.transform != "auto":
            return scaled
        scaled = self._bounds.clip_to_label_range(scaled)
        is_outer = quantile not in (None, 0.5)
        return (
            scaled if is_outer else scaled + self._bounds.compute_shift_adjustment(design, scaled)
        )

    @cached_property
    def _bounds(self) -> ForecastBounds:
        return ForecastBounds.from_training_matrix(self.pooled)

    @cached_property
    def _correction(self) -> MeanCorrection | None:
        """The mean correction fitted on residuals, or None if it does not apply.

        In-sample residuals of an estimator that may overfit are too small, so a clone is then
        fitted on some periods and evaluated on the others.
        """
        design, labels = self.pooled.design, self.pooled.labels
        if (
            self.model.transform != "auto"
            or self.fitter.loss != "mean"
            or labels.var() < _MIN_LABEL_VARIANCE
        ):
            return None
        order = np.random.default_rng(0).permutation(len(labels))
        is_global = self._assign_groups(design.rows) is None
        if len(labels) > _MIN_IN_SAMPLE_ROWS and is_global and not self.fitter.is_interpolating:
            validation_design = design[(rows := np.sort(order[:_CORRECTION_ROWS]))]
            return MeanCorrection.from_residuals(
                validation_design, labels[rows], self._predict_scaled(validation_design)
            )
        is_held_out = hash_integers(design.rows.periods[order]) % 4 == 0
        rows, training_rows = order[is_held_out][:_CORRECTION_ROWS], np.sort(order[~is_held_out])
        if not len(rows) or len(training_rows) < _MIN_REFIT_ROWS:
            return None
        validation_design, refitted = design[rows], self._fit_estimator(self.pooled, training_rows)
        fitted = np.ravel(
            refitted.predict(self.encoder.encode_rows(validation_design.columns, len(rows)))
        )
        return MeanCorrection.from_residuals(
            validation_design, labels[rows], self._bounds.clip_to_label_range(fitted)
        )

    def _assign_groups(self, rows: Rows) -> np.ndarray | None:
        by_horizon = self.model.strategy == "per_horizon"
        if not (by_horizon or self.model.per_series):
            return None
        return (rows.series * self.model.per_series << _HORIZON_BITS) + rows.horizons * by_horizon

    def _iter_groups(self, rows: Rows) -> Iterator[tuple[int, np.ndarray | slice]]:
        groups = self._assign_groups(rows)
        if groups is None:
            yield _GLOBAL, slice(None)
            return
        order = np.argsort(groups, kind="stable")
        names, starts = np.unique(groups[order], return_index=True)
        yield from zip(names.tolist(), np.split(order, starts)[1:], strict=True)

    @cached_property
    def _training_groups(self) -> dict[int, np.ndarray | slice]:
        if self._assign_groups(rows := self.grouped.design.rows) is None:
            return {}
        labels = self.grouped.labels
        return {
            group: group_rows
            for group, group_rows in self._iter_groups(rows)
            if len(labels[group_rows]) >= MIN_TRAINING_ROWS
        }

    def _get_estimator(self, group: int, quantile: float | None) -> Any:
        """Return the estimator of `group`, or the global one if the group has too few rows.

        The global one is fitted after `fit` only for a series that first appears at a later origin.
        """
        group = group if group in self._training_groups else _GLOBAL
        if (group, quantile) not in self.estimators:
            training_matrix = self.pooled if group == _GLOBAL else self.grouped
            rows = self._training_groups.get(group, slice(None))
            self.estimators[group, quantile] = self._fit_estimator(training_matrix, rows, quantile)
        return self.estimators[group, quantile]

    def _fit_estimator(
        self,
        training_matrix: TrainingMatrix,
        rows: np.ndarray | slice,
        quantile: float | None = None,
    ) -> Any:
        design, labels = training_matrix.design[rows], training_matrix.labels[rows]
        if self._uses_count_loss(quantile):
            labels = _to_count_labels(design, labels)
        matrix = self.encoder.encode_training_rows(design.columns, len(labels))
        weights = None if training_matrix.weights is None else training_matrix.weights[rows]
        is_inlier = self.encoder.is_within_bounds(design.columns, len(labels))
        if len(is_inlier) / 2 < is_inlier.sum() < len(is_inlier):
            matrix, labels = matrix[is_inlier], labels[is_inlier]
            weights = None if weights is None else weights[is_inlier]
        return self.fitter.fit(matrix, labels, weights, quantile, self.encoder.names)


def _compute_count_base(design: ScaledFeatures) -> np.ndarray:
    """Return a positive divisor: near the level, and nearer the size for intermittent series."""
    level, unit, size = design.scale.level, design.scale.unit, design.scale.size
    return size * (np.abs(level) + unit) / np.where(size > 0, size + unit, 1)


def _to_count_labels(design: ScaledFeatures, scaled: np.ndarray) -> np.ndarray:
    """Return the labels as multiples of `_compute_count_base`, negatives clipped to about 0."""
    labels, base = design.scale.invert_transform(scaled), _compute_count_base(design)
    if np.mean(labels < -1e-9 * base) > _MAX_NEGATIVE_SHARE:
        raise ValueError("its loss is for counts, and the target is often negative. Use another.")
    return labels.clip(1e-9 * base) / np.where(base > 0, base, 1) + (base == 0)
