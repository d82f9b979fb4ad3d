"""The facts about a fold's rows that slices and MASE need, as known at the origin."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.features.construction import expand_all_columns, read_covariate_features
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.models.error_scales import compute_series_scales, get_row_weights
from backtest_pipeline.models.fold import Fold


@dataclass(frozen=True, eq=False)
class FoldContext:
    origin: pd.Timestamp
    rows: Rows
    # Scale, history, and those of `error_scales`. By series and, where it matters, by horizon.
    columns: Mapping[str, np.ndarray]
    covariates: Mapping[str, np.ndarray]

    @classmethod
    def from_fold(cls, fold: Fold) -> FoldContext:
        study, series = fold.study, fold.series[:, None]
        columns = {
            "scale": fold.compute_mase_scales()[series],
            "history": fold.snapshot.labels.get_series_window(series).count,
        }
        columns |= {name: values[series] for name, values in compute_series_scales(fold).items()}
        if study.weight:
            columns["weight"] = get_row_weights(fold, fold.rows).reshape(len(series), study.horizon)
        model_features = [
            features for model in study.models.values() if (features := model.get_features(study))
        ]
        requested = Features(
            columns=tuple(column for features in model_features for column in features.columns),
            latest=tuple(column for features in model_features for column in features.latest),
            all_columns=any(features.all_columns for features in model_features)
            or study.exposes_sources_to_code,
        )
        covariate_cells = read_covariate_features(
            fold.snapshot.batch, 0, fold.rows, expand_all_columns(fold.snapshot, requested)
        )
        return cls(
            fold.origin, fold.rows, columns, {name: v for name, (v, _) in covariate_cells.items()}
        )
