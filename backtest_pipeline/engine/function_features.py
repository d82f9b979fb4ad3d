"""The user's feature function output at each origin, computed in a watched worker and cached."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.engine.cache import Cache, CacheEntry
from backtest_pipeline.engine.execution.executor import Executor, Task
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.forecast import format_model_error
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.feature_cache import FeatureCache, build_function_cache_key
from backtest_pipeline.features.rows import Feature, FeatureRows, Rows
from backtest_pipeline.models.base import Key
from backtest_pipeline.runtime.workers.pool import WorkerFailure
from backtest_pipeline.storage.store import compute_fingerprint


def precompute_function_features(
    folds: Folds, keys: Iterable[Key], cache: Cache, executor: Executor
) -> None:
    """Call the feature function for every origin that `keys` need, so that fits share the rows."""
    outputs, pending = folds.features.function_outputs, dict[Any, Task]()
    specs = {(spec, o): name for name, o in keys if (spec := folds.forecasters[name].features)}
    for (spec, origin), name in sorted(specs.items(), key=lambda item: item[0][1]):
        if not spec.config.function:
            continue
        fold = folds.get_fold(origin)
        earlier, fold_snapshot = (
            fold.get_training_batch(spec.training),
            fold.snapshot.get_earlier_snapshot(origin),
        )
        for snapshot in (
            *(fold_snapshot.get_training_snapshot(earlier, n) for n in range(len(earlier))),
            fold_snapshot,
        ):
            if (
                key := build_function_cache_key(snapshot, spec)
            ) not in outputs and key not in pending:
                task = Task(snapshot.origin, name, (key, snapshot))
                if cached := cache.load_entry(
                    _get_slot(task), partial(_compute_cache_key, folds, task)
                ):
                    outputs[key] = _from_cache_entry(task, cached)
                else:
                    pending[key] = task
    tasks = sorted(pending.values(), key=lambda task: task.origin)
    for task, feature_rows, access_log in executor.map_isolated(
        "Your features", _call_feature_function, folds, tasks
    ):
        if isinstance(feature_rows, FeatureRows):
            outputs[task.detail[0]] = replace(feature_rows, access_log=access_log)
            stored = _to_cache_entry(folds.archive.series, feature_rows)
            cache.save_entry(
                _get_slot(task), partial(_compute_cache_key, folds, task), *stored, access_log
            )
        else:
            message = (
                f"The feature function {feature_rows.cause}."
                if isinstance(feature_rows, WorkerFailure)
                else feature_rows
            )
            outputs[task.detail[0]] = message


def _call_feature_function(folds: Folds, task: Task) -> FeatureRows | str:
    model = folds.forecasters[task.model]
    assert model.features
    try:
        model.load_code()
        return FeatureCache().get_function_features(task.detail[1], model.features)
    except (Exception, SystemExit) as error:
        return format_model_error(error)


def _get_slot(task: Task) -> str:
    return f"features/{compute_fingerprint(task.detail[0])}/{format_origin_key(task.origin)}"


def _compute_cache_key(folds: Folds, task: Task) -> str:
    snapshot, identity = task.detail[1], folds.forecasters[task.model].identity
    tables = folds.archive.tables
    data = {
        name: tables[name].digest.compute_fingerprint(snapshot.get_cutoff(name))
        for name in identity.sources
    }
    return compute_fingerprint(identity.features_key, data)


def _to_cache_entry(names: pd.Index, feature_rows: FeatureRows) -> tuple[dict, list[pa.Table]]:
    columns = feature_rows.rows.to_columns(names)
    for n, feature in enumerate(feature_rows.features.values()):
        is_text = feature.values.dtype == object
        columns[str(n)] = pa.array(pd.array(feature.values, "str")) if is_text else feature.values
    kinds = {name: feature.kind for name, feature in feature_rows.features.items()}
    return {"kinds": kinds, "stamps": feature_rows.availability}, [pa.table(columns)]


def _from_cache_entry(task: Task, cached: CacheEntry) -> FeatureRows:
    metadata, (table,), access_log = cached
    features = {
        name: Feature(kind, table[str(n)].to_numpy())
        for n, (name, kind) in enumerate(metadata["kinds"].items())
    }
    rows = Rows.from_table(table, task.detail[1].series)
    return FeatureRows(
        rows,
        features,
        tuple(AvailabilityRecord(*fields) for fields in metadata["stamps"]),
        access_log,
    )
