"""Feature rows transformed to the scale on which a model is trained."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.features.rows import Feature, FeatureRows, Rows
from backtest_pipeline.features.scaling import Scale, Transform, compute_log_ratio

_SAMPLE_ROWS = 5000
_MAX_FLAG_VALUES = 3  # including NaN
_MIN_MODE_SHARE = 0.8
_MIN_CORRELATION = 0.3


def scale_lags(feature_rows: FeatureRows, transform: Transform) -> FeatureRows:
    """Scale the features in target units. This is the expensive step, so it precedes caching."""
    return replace(
        feature_rows,
        features=_scale_features(feature_rows.features, _build_scale(feature_rows, transform)),
    )


def _build_scale(feature_rows: FeatureRows, transform: Transform) -> Scale:
    names = "level", "unit", "size", "log_level"
    return Scale(transform, *(feature_rows.features[name].values for name in names))


def _scale_features(features: dict[str, Feature], scale: Scale) -> dict[str, Feature]:
    return {
        name: Feature("scaled", scale.apply_transform(feature.values))
        if feature.kind == "target"
        else feature
        for name, feature in features.items()
    }


def find_target_like_covariates(
    feature_rows: FeatureRows, labels: np.ndarray, transform: Transform
) -> list[str]:
    """Return the covariates that correlate with `labels` after both are scaled by series size.

    These need the target's scaling: a planner's forecast of 40 is high for a small shop and low for
    a large one.
    """
    if transform == "none":
        return []
    sample = slice(None, None, 1 + len(labels) // _SAMPLE_ROWS)
    unit, names = feature_rows.features["unit"].values[sample], []
    target = pd.Series(compute_log_ratio(labels[sample], 0 * unit, unit))
    for name, feature in feature_rows.features.items():
        if (
            feature.kind == "covariate"
            and len(pd.unique(values := feature.values[sample])) > _MAX_FLAG_VALUES
        ):
            with np.errstate(all="ignore"):
                correlation = target.corr(
                    pd.Series(compute_log_ratio(values, 0 * unit, unit)), min_periods=10
                )
            if correlation > _MIN_CORRELATION:
                names.append(name)
    return names


@dataclass(frozen=True, eq=False)
class ScaledFeatures:
    rows: Rows
    columns: dict[str, np.ndarray]
    categorical: set[str]
    scale: Scale
    references: dict[str, np.ndarray]  # not passed to the estimator; used to correct its forecasts
    # Columns whose values outside the training range only mark the series as an outlier.
    bounded: set[str]
    target_unit_columns: set[str]  # the columns that were in the target's units
    exogenous_columns: list[str]  # the covariates and the holidays

    @classmethod
    def from_feature_rows(
        cls,
        feature_rows: FeatureRows,
        transform: Transform,
        target_like_covariates: Collection[str] = (),
    ) -> ScaledFeatures:
        """Scale each row by the level and size known at its own origin.

        Each of `target_like_covariates` gets an additional column on the target's scale.
        """
        features, scale = feature_rows.features, _build_scale(feature_rows, transform)
        scaled = _scale_features(features, scale)
        columns = {
            name: feature.values for name, feature in scaled.items() if feature.kind != "reference"
        }
        for name in (name for name in target_like_covariates if name in columns):
            columns[f"{name} scaled"] = scale.apply_transform(columns[name])
        # Add what scaling removes: the series' size, and its level relative to that size.
        if transform == "none":
            columns["level"] = scale.level
        else:
            columns["size"] = np.log(np.where(scale.size > 0, scale.size, np.nan))
            columns["level"] = scale.log_level - features["log_size"].values
        categorical = {name for name, feature in features.items() if feature.kind == "category"}
        bounded = {
            "size",
            "level",
            *(n for n, feature in scaled.items() if feature.kind == "history"),
        }
        target_unit_columns = {name for name, feature in scaled.items() if feature.kind == "scaled"}
        bounded |= target_unit_columns
        bounded = set() if transform == "none" else bounded
        exogenous_columns = [
            name
            for name, feature in features.items()
            if feature.kind == "covariate" or feature.values.dtype == object
        ]
        return cls(
            feature_rows.rows,
            columns,
            categorical,
            scale,
            {name: features[name].values for name in ("change", "shift", "naive")},
            bounded,
            target_unit_columns | {f"{name} scaled" for name in target_like_covariates},
            exogenous_columns,
        )

    def __getitem__(self, index: np.ndarray | slice) -> ScaledFeatures:
        columns, references = (
            {name: values[index] for name, values in arrays.items()}
            for arrays in (self.columns, self.references)
        )
        rows, scale = self.rows[index], self.scale[index]
        return replace(self, rows=rows, columns=columns, scale=scale, references=references)

    def find_flag_modes(self) -> dict[str, Any]:
        """Return the mode of each covariate or holiday column that is nearly constant, and thus a
        flag.
        """
        modes = {}
        for name in self.exogenous_columns:
            sample = pd.Series(self.columns[name][:: 1 + len(self.rows) // _SAMPLE_ROWS | 1])
            shares = sample.value_counts(normalize=True, dropna=False)
            if shares.max() > _MIN_MODE_SHARE:
                modes[name] = shares.idxmax()
        return modes

    def is_flagged(self, modes: Mapping[str, Any]) -> np.ndarray:
        """Return a mask of the rows in which any flag differs from its value in `modes`."""
        flagged = np.zeros(len(self.rows), bool)
        for name in modes.keys() & self.columns.keys():
            flagged |= pd.notna(self.columns[name]) & (self.columns[name] != modes[name])
        return flagged

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns).astype(dict.fromkeys(self.categorical, "category"))
