"""The report's diagnostics: the target's stationarity, and the features' drift and importance."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.execution.executor import Task
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.function_features import precompute_function_features
from backtest_pipeline.evaluation.diagnostics.drift import diagnose_fold
from backtest_pipeline.evaluation.diagnostics.stationarity import compute_stationarity
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.features.scaled_features import ScaledFeatures
from backtest_pipeline.history.labels import NO_PERIOD
from backtest_pipeline.ingest.table.factorization import factorize_integers, get_code_dtype
from backtest_pipeline.models.fold import DIAGNOSTIC_ROWS
from backtest_pipeline.storage.store import compute_fingerprint

_MAX_DRIFT_FOLDS = 52


def compute_diagnostics(backtest: Backtest, result: Result) -> dict[str, Any]:
    """Return stationarity, drift of the latest folds, and importance at the last scorable one."""
    folds, cache, table = backtest.folds, backtest.cache, result.folds
    successful_folds = table[
        (table["status"] == "ok") & table["model"].isin(result.forecasts["model"].unique())
    ]
    keys = [
        (name, origin)
        for name, origin in successful_folds.groupby("model")
        .tail(_MAX_DRIFT_FOLDS)[["model", "origin"]]
        .values
        if folds.forecasters[name].features
    ]
    stored = {
        key: cache.load_entry(folds.get_cache_slot("drift", *key), partial(folds.compute_key, *key))
        for key in keys
    }
    fold_diagnostics = {key: cached.metadata for key, cached in stored.items() if cached}
    tasks = [Task(origin, name) for name, origin in keys if (name, origin) not in fold_diagnostics]
    precompute_function_features(
        folds, [(task.model, task.origin) for task in tasks], cache, backtest.executor
    )
    for task, drift in zip(
        tasks,
        backtest.executor.map_tasks("Diagnostics", _compute_fold_drift, folds, tasks),
        strict=True,
    ):
        fold_diagnostics[key := (task.model, task.origin)] = drift
        access_log = backtest.predictions.access_logs[key]
        cache.save_entry(
            folds.get_cache_slot("drift", *key),
            partial(folds.compute_key, *key),
            drift,
            access_log=access_log,
        )
    importance_origin = find_latest_scorable_origin(backtest, list(table["origin"].unique()))
    for name, origin in (key for key in keys if key[1] == importance_origin):
        if (shuffled := backtest.predictions.get_shuffled_forecasts((name, origin))) is not None:
            fold = folds.get_fold(origin)
            actuals = backtest.actuals.get_values(fold.rows[fold.sampled_rows])
            fold_diagnostics[name, origin]["importance"] = compute_permutation_importance(
                shuffled, actuals
            )
    # Exclude provisional actuals: under-reported values would look like a drop in the level.
    provisional_times = result.forecasts["event_time"][result.forecasts["provisional"]]
    until = provisional_times.min() if len(provisional_times) else table["test_end"].max()
    return {
        "stationarity": _get_or_compute_stationarity(backtest, until),
        "folds": [
            {
                "model": model,
                "origin": fold_origin.isoformat(),
                **fold_diagnostics[model, fold_origin],
            }
            for model, fold_origin in keys
        ],
    }


def find_latest_scorable_origin(
    backtest: Backtest, origins: Sequence[pd.Timestamp]
) -> pd.Timestamp | None:
    """Return the latest origin whose share of known actuals is at least half the maximum share."""
    actuals = (
        backtest.actuals.get_values(backtest.folds.get_fold(origin).rows) for origin in origins
    )
    shares = {
        fold_origin: np.mean(~np.isnan(origin_actuals))
        for fold_origin, origin_actuals in zip(origins, actuals, strict=True)
    }
    max_share = max(shares.values(), default=0)
    return (
        max(fold_origin for fold_origin, share in shares.items() if share >= max_share / 2)
        if max_share
        else None
    )


def compute_permutation_importance(
    shuffled: pd.DataFrame, actual: np.ndarray
) -> dict[str, float] | None:
    """Return the relative increase in absolute error when each feature is shuffled.

    The column "" of `shuffled` is the unshuffled forecast. Return None if its error is zero.
    """
    errors = shuffled.sub(actual, axis=0).abs().sum()
    if not (unshuffled_error := errors.pop("")):
        return None
    return {
        str(name): round(float(error / unshuffled_error - 1), 4) for name, error in errors.items()
    }


def _compute_fold_drift(folds: Folds, task: Task) -> dict[str, Any]:
    spec = folds.forecasters[task.model].features
    assert spec
    fold = folds.get_fold(task.origin)
    training_set = fold.get_training_set(
        replace(spec, max_rows=DIAGNOSTIC_ROWS, rows_per_series=None, oversample_rare=False)
    )
    if not len(training_set):
        return diagnose_fold(pd.DataFrame(), pd.DataFrame())
    train = ScaledFeatures.from_feature_rows(training_set.feature_rows, spec.transform).to_frame()
    train.index = training_set.origins.rename("origin")
    test = ScaledFeatures.from_feature_rows(
        fold.get_all_features(spec)[fold.sampled_rows], spec.transform
    ).to_frame()
    shared_columns = [column for column in test if column in train]
    return diagnose_fold(train[shared_columns], test[shared_columns])


def _get_or_compute_stationarity(backtest: Backtest, until: pd.Timestamp) -> dict[str, Any]:
    archive = backtest.archive

    def compute_cache_key() -> str:
        study = backtest.study.model_dump(include={"target", "truth", "frequency", "sources"})
        return compute_fingerprint(archive.digest, until, study)

    if cached := backtest.cache.load_entry("stationarity", compute_cache_key):
        return cached.metadata
    labels = backtest.actuals.labels.select_periods(
        NO_PERIOD, archive.grid.locate_instant(until) - 1
    )
    series_codes = labels.present_series.astype(get_code_dtype(len(archive.series)))
    codes = series_codes.repeat(labels.get_series_window(labels.present_series).count)
    period_codes, periods = factorize_integers(labels.periods)
    columns = {
        "series": pd.Categorical.from_codes(codes, archive.series),
        "event_time": pd.Categorical.from_codes(period_codes, archive.grid.to_event_times(periods)),
        "value": labels.values,
    }
    table = pd.DataFrame(columns, copy=False)
    backtest.cache.save_entry(
        "stationarity", compute_cache_key, stationarity_result := compute_stationarity(table)
    )
    return stationarity_result
