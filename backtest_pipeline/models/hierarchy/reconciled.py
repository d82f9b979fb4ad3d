"""`reconcile: mint`: forecast the series and their sums separately, then reconcile the two.

All three steps are forecasters, so they are cached and audited like any other.
"""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.models import ModelSettings
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.construction import select_feature_columns
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.estimator.training_matrix import EmptyTrainingSetError
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.hierarchy.history import iter_past_origins
from backtest_pipeline.models.hierarchy.mint import compute_mint_adjustments
from backtest_pipeline.models.hierarchy.structure import Hierarchy
from backtest_pipeline.models.hierarchy.summed_fold import build_summed_fold
from backtest_pipeline.models.identity import Identity
from backtest_pipeline.models.inactive_series import is_inactive

MAX_SUMS = 15_000
_MIN_ERRORS = 4
_MAX_CLOSED_SHARE = 0.1  # of a sum's series
_MAX_ERRORS = 400  # per forecast; the latest are used


def build_reconciliation_forecasters(
    study: Study, name: str, settings: ModelSettings
) -> list[Forecaster]:
    """Return the series, sums and reconciling forecasters that replace model `name`."""
    series_model, sums_model = (
        settings.build_forecaster(study, f"{name}:{role}") for role in ("series", "sums")
    )
    return [series_model, SumsForecaster(sums_model), Reconciled(study, name, settings)]


def _select_active_series(fold: Fold) -> np.ndarray:
    """Return the series to reconcile. An inactive one has no errors, so it is not adjusted."""
    series = fold.series
    return series[~is_inactive(fold.snapshot, series)]


def _add_role(identity: Identity, role: str) -> Identity:
    return replace(
        identity, settings={**identity.settings, "model": [identity.settings["model"], role]}
    )


class SumsForecaster(Forecaster):
    """Runs a model on the sums' history. It forecasts none of the fold's rows."""

    def __init__(self, model: Forecaster) -> None:
        super().__init__(model.study, model.name, model.settings)
        self._model = model

    @cached_property
    def identity(self) -> Identity:
        return _add_role(self._model.identity, "sums")

    @property
    def is_external(self) -> bool:
        return self._model.is_external

    def load_code(self) -> dict[str, Any]:
        return self._model.load_code()

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        series, model = _select_active_series(fold), self._model
        sum_forecasts = pd.DataFrame(
            {"sum": pd.array([], "str"), "horizon": np.arange(0), "forecast": 0.0}
        )
        empty = Prediction(fold.rows, np.full(len(fold.rows), np.nan), other_rows=sum_forecasts)
        empty = replace(
            empty, recorded={"labels": fold.snapshot.labels.select_latest(_MIN_ERRORS).values}
        )
        sums = build_summed_fold(
            fold,
            Hierarchy.from_snapshot(fold.snapshot, series),
            series,
            self._list_readable_columns(fold),
        )
        if sums is None:
            return empty
        model.traits = self.traits
        try:
            prediction = model.predict(model.fit(sums), sums, Upstream(sums.snapshot.series))
        except EmptyTrainingSetError:
            return empty
        labels = sums.snapshot.get_series_keys(prediction.rows.series).iloc[:, 0].to_numpy()
        sum_forecasts = pd.DataFrame(
            {"sum": labels, "horizon": prediction.rows.horizons, "forecast": prediction.forecast}
        )
        return replace(empty, other_rows=sum_forecasts, recorded=prediction.recorded)

    def _list_readable_columns(self, fold: Fold) -> dict[str, list[str]]:
        """Return the columns that the model can read, by source."""
        snapshot, features = fold.snapshot, self.settings.get_features(self.study)
        references = (
            [*select_feature_columns(snapshot, features), *features.latest] if features else []
        )
        if self.settings.reads_every_column or (features and features.function):
            source = self.study.target_source
            references += select_feature_columns(snapshot, Features(all_columns=True))
            if snapshot.get_source_grid(source) == snapshot.grid:
                references += [
                    f"{source}.{column}" for column in snapshot.list_value_columns(source)
                ]
        columns: dict[str, list[str]] = {}
        for source, _, column in (
            name.partition(".") for name in dict.fromkeys([self.study.target, *references])
        ):
            columns.setdefault(source, []).append(column)
        return columns

    def estimate_memory(self, fold: Fold) -> float:
        return self._model.estimate_memory(fold)

    def build_audit_model(self) -> Forecaster:
        self._model.traits = self.traits
        recording = copy(self)
        recording._model = self._model.build_audit_model()
        return recording

    def list_probed_sources(self, fold: Fold) -> set[str]:
        return {self.study.target_source}


class Reconciled(Forecaster):
    is_external = False  # only its members run the code that its settings name

    @cached_property
    def identity(self) -> Identity:
        return _add_role(Identity.from_settings(self.study, self.settings), "reconciled")

    def list_members(self) -> list[str]:
        return [f"{self.name}:series", f"{self.name}:sums"]

    def load_code(self) -> dict[str, Any]:
        return {}

    def list_probed_sources(self, fold: Fold) -> set[str]:
        return {self.study.target_source}

    def validate_first_fold(self, first_fold: Fold) -> None:
        if (
            count := len(
                Hierarchy.from_snapshot(
                    first_fold.snapshot, _select_active_series(first_fold)
                ).names
            )
        ) > MAX_SUMS:
            raise InputError(
                f"{self.study.format_config_location('reconcile')}: the levels have {count:,} "
                f"sums, and `mint` takes up to {MAX_SUMS:,}. Drop the finest level, or use "
                "`bottom_up`."
            )

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        base, sums = (upstream.get_prediction(name, fold) for name in self.list_members())
        if base.error:
            return base
        if sums.error:
            return Prediction.from_error(
                fold.rows, f"On the sums, for `reconcile: mint`: {sums.error}"
            )
        series = _select_active_series(fold)
        hierarchy, is_active = (
            Hierarchy.from_snapshot(fold.snapshot, series),
            np.isin(fold.rows.series, series),
        )
        base_forecasts = base.forecast[is_active].reshape(len(series), -1)
        closed = fold.snapshot.match_zero_when(*fold.rows[is_active].arrays[:2]).reshape(
            base_forecasts.shape
        )
        gaps = _pivot_sum_forecasts(hierarchy, sums) - hierarchy.matrix @ np.where(
            closed, 0, base_forecasts
        )
        gaps[_exceeds_closed_share(hierarchy, closed)] = 0
        errors = self.collect_past_errors(fold, upstream, hierarchy, series)
        adjustments = np.zeros(len(fold.rows))
        adjustments[is_active] = _compute_adjustments(
            hierarchy, base_forecasts, gaps, errors
        ).ravel()

        def apply_adjustments(values: np.ndarray) -> np.ndarray:
            return np.where(
                adjustments == 0, values, np.maximum(values + adjustments, fold.lower_bound)
            )

        quantiles = {level: apply_adjustments(values) for level, values in base.quantiles.items()}
        recorded = {
            "errors": errors,
            "labels": fold.snapshot.labels.select_latest(_MIN_ERRORS).values,
        }
        return replace(
            base, forecast=apply_adjustments(base.forecast), quantiles=quantiles, recorded=recorded
        )

    def collect_past_errors(
        self, fold: Fold, upstream: Upstream, hierarchy: Hierarchy, series: np.ndarray
    ) -> np.ndarray:
        """Return a row per sum and then per series, and a column per earlier origin and horizon."""
        series_model, sums_model = self.list_members()
        keys = sorted(
            key for key in upstream.predictions if key[0] == sums_model and key[1] < fold.origin
        )
        past = iter_past_origins(
            fold.snapshot, series, upstream.get_past_forecasts(series_model, fold)
        )
        past_errors = np.empty((len(hierarchy.names) + len(series), 0))
        for key, past_origin in zip(keys, past, strict=False):
            actual = hierarchy.matrix @ np.where(past_origin.has_forecast, past_origin.actual, 0)
            actual[_exceeds_closed_share(hierarchy, past_origin.closed)] = np.nan
            errors = np.vstack(
                [
                    actual - _pivot_sum_forecasts(hierarchy, upstream.predictions[key]),
                    past_origin.actual - past_origin.forecast,
                ]
            )
            past_errors = np.hstack([past_errors, errors[:, np.isfinite(errors).any(axis=0)]])[
                :, -_MAX_ERRORS:
            ]
        return past_errors


def _exceeds_closed_share(hierarchy: Hierarchy, closed: np.ndarray) -> np.ndarray:
    """Return a (sum, horizon) mask of sums with many closed series, which base forecasts ignore."""
    return hierarchy.matrix @ closed > _MAX_CLOSED_SHARE * hierarchy.matrix.sum(axis=1)[:, None]


def _pivot_sum_forecasts(hierarchy: Hierarchy, prediction: Prediction) -> np.ndarray:
    """Return a (sum, horizon) array, with NaN for a sum that was not forecast."""
    table = np.full((len(hierarchy.names) + 1, hierarchy.horizon), np.nan)  # last row: unknown sums
    if (rows := prediction.other_rows) is not None:
        rows = rows[rows["horizon"] <= hierarchy.horizon]  # an earlier day may have been longer
        table[hierarchy.labels.get_indexer(rows["sum"]), rows["horizon"] - 1] = rows["forecast"]
    return table[:-1]


def _compute_adjustments(
    hierarchy: Hierarchy, base_forecasts: np.ndarray, gaps: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """Return MinT adjustments, omitting sums without a forecast and rows with too few errors."""
    has_errors, adjustments = (
        np.isfinite(errors).sum(axis=1) >= _MIN_ERRORS,
        np.zeros(base_forecasts.shape),
    )
    sums, series = has_errors[: len(gaps)] & np.isfinite(gaps).all(axis=1), has_errors[len(gaps) :]
    if sums.any() and series.any():
        matrix = hierarchy.matrix[sums][:, series]
        adjustments[series] = compute_mint_adjustments(
            matrix, gaps[sums], errors[np.append(sums, series)]
        )
    return adjustments
