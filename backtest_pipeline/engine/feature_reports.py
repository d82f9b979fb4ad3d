"""Statistics of each origin's features, and the availability violations among them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor, Task
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.function_features import precompute_function_features
from backtest_pipeline.features.availability_schema import AvailabilityRecord, find_late_records
from backtest_pipeline.features.feature_cache import FeatureFunctionError
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.runtime.dependencies import AccessLog
from backtest_pipeline.storage.store import compute_fingerprint

FeatureStatistics = dict[str, int | float | str]
Violations = dict[str, str]  # by source, a description of the late record


@dataclass(frozen=True)
class FeatureReport:
    origin: pd.Timestamp
    statistics: FeatureStatistics  # for the partition's metadata
    violations: Violations


def build_feature_reports(
    folds: Folds,
    names: Sequence[str],
    origins: Sequence[pd.Timestamp],
    cache: Cache,
    executor: Executor,
) -> list[FeatureReport]:

    def get_slot(origin: pd.Timestamp) -> str:
        return f"schema/{compute_fingerprint(sorted(names))}/{format_origin_key(origin)}"

    def compute_cache_key(origin: pd.Timestamp) -> str:
        return compute_fingerprint([folds.compute_key(name, origin) for name in names])

    stored = {
        origin: cache.load_entry(get_slot(origin), partial(compute_cache_key, origin))
        for origin in origins
    }
    entries = {origin: cached.metadata for origin, cached in stored.items() if cached}
    tasks = [Task(origin, detail=names) for origin in sorted(origins) if origin not in entries]
    precompute_function_features(
        folds, [(name, task.origin) for name in names for task in tasks], cache, executor
    )
    for task, (*metadata, access_log) in zip(
        tasks, executor.map_tasks("Features", _collect_feature_report, folds, tasks), strict=True
    ):
        entries[task.origin] = metadata
        cache.save_entry(
            get_slot(task.origin),
            partial(compute_cache_key, task.origin),
            metadata,
            access_log=access_log,
        )
    violations = find_availability_violations(
        {
            o: [AvailabilityRecord(*fields) for fields in availability_records]
            for o, (_, availability_records) in entries.items()
        }
    )
    return [FeatureReport(origin, entries[origin][0], violations[origin]) for origin in origins]


def find_availability_violations[Owner](
    availability_records: Mapping[Owner, Iterable[AvailabilityRecord]],
) -> dict[Owner, Violations]:
    """Validate all `availability_records` in one call, and return the violations by owner."""
    violations = find_late_records(
        [record for records in availability_records.values() for record in records]
    )
    return {
        owner: {record.source: str(record) for record in sorted(violations.intersection(records))}
        for owner, records in availability_records.items()
    }


def get_label_availability(fold: Fold) -> AvailabilityRecord:
    labels = fold.snapshot.labels
    latest_available_at = int(
        labels.get_series_window(labels.present_series)
        .get_available_at()
        .max(initial=MIN_AVAILABLE_AT)
    )
    return AvailabilityRecord(
        "the labels", fold.study.target_source, latest_available_at, to_tick(fold.origin)
    )


def _collect_feature_report(
    folds: Folds, task: Task
) -> tuple[FeatureStatistics, list[AvailabilityRecord], AccessLog]:
    fold = folds.get_fold(task.origin)
    snapshot, labels = fold.snapshot, fold.snapshot.labels
    availability_records, access_logs, missing_shares = [get_label_availability(fold)], [], []
    for spec in dict.fromkeys(filter(None, (folds.forecasters[n].features for n in task.detail))):
        with suppress(FeatureFunctionError):  # The forecast raises the same error, and records it.
            serving_rows, training_rows = (
                fold.get_all_features(spec),
                fold.get_training_set(replace(spec, rows_per_series=None)).feature_rows,
            )
            availability_records += [*serving_rows.availability, *training_rows.availability]
            access_logs += [serving_rows.access_log, training_rows.access_log]
            missing_shares += [
                pd.isna(feature.values).mean() for feature in serving_rows.features.values()
            ]
    statistics: FeatureStatistics = {
        "series": len(labels.present_series),
        "rows": len(fold.rows),
        "known labels": len(labels),
        "newest label": str(snapshot.grid.to_dates(labels.latest_periods.max(keepdims=True))[0]),
        "periods since the newest label": snapshot.staleness,
    }
    if missing_shares:
        statistics["share of cells missing"] = float(np.mean(missing_shares))
    return statistics, availability_records, AccessLog.merge(access_logs)
