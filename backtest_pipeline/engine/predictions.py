"""Each model's prediction at each origin, loaded from the cache or computed in a worker."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache as memoize
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor, Task
from backtest_pipeline.engine.feature_reports import (
    Violations,
    find_availability_violations,
    get_label_availability,
)
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.forecast import format_model_error, predict_origins
from backtest_pipeline.engine.function_features import precompute_function_features
from backtest_pipeline.engine.save_folds import is_saved, save_fold
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.models.base import (
    SERIES_PER_TASK,
    Key,
    Prediction,
    TrainingSummary,
    Upstream,
)
from backtest_pipeline.runtime.dependencies import EMPTY_ACCESS_LOG, AccessLog
from backtest_pipeline.runtime.workers.pool import WorkerFailure
from backtest_pipeline.storage.store import compute_fingerprint


class _Request(NamedTuple):
    upstreams: dict[pd.Timestamp, Upstream]  # by the origins that share the task's fit
    keep: bool = False
    shuffle_at: pd.Timestamp | None = None
    series_range: range | None = None


class _FitOutput(NamedTuple):
    predictions: list[Prediction]
    # For each prediction, the records of its labels and feature rows.
    availability_records: list[set[AvailabilityRecord]]
    access_log: AccessLog  # of the feature function, and later also of the fit
    files: dict[str, bytes]
    shuffled: pd.DataFrame | None

    @classmethod
    def from_parts(cls, parts: Sequence[_FitOutput]) -> _FitOutput:
        """Concatenate the outputs for consecutive ranges of one fold's series."""
        tables = [part.shuffled for part in parts if part.shuffled is not None]
        return cls(
            list(
                map(Prediction.from_parts, zip(*(part.predictions for part in parts), strict=True))
            ),
            list(map(set.union, *(part.availability_records for part in parts), strict=True)),
            AccessLog.merge(part.access_log for part in parts),
            parts[0].files,
            pd.concat(tables, ignore_index=True) if len(tables) == len(parts) else None,
        )


class Predictions:
    def __init__(self, folds: Folds, cache: Cache, executor: Executor) -> None:
        self._folds, self._cache, self._executor = folds, cache, executor
        self.results: dict[Key, Prediction] = {}
        self.access_logs: dict[Key, AccessLog] = {}
        self.violations: dict[Key, Violations] = {}  # found by the availability schema
        self._pending_records: dict[Key, set[AvailabilityRecord]] = {}  # not yet validated
        # Memoized, so that all models share one copy.
        self._get_rows = memoize(lambda origin: folds.get_fold(origin).rows)
        self.reused: set[Key] = set()
        self.shuffle_at: pd.Timestamp | None = None  # the origin for `get_shuffled_forecasts`
        self._shuffled: dict[Key, pd.DataFrame | None] = {}

    def list_dependencies(self, key: Key) -> list[Key]:
        """Return the other models' predictions that the prediction `key` uses."""
        name, origin = key
        model = self._folds.forecasters[name]
        needed = (
            model.list_dependencies(origin, self._folds.plan.list_tracked_origins(origin))
            if model.list_members()
            else []
        )
        if any(dependency_origin > origin for _, dependency_origin in needed):
            raise ValueError(f'"{name}" asks for a forecast from after its origin.')
        return needed

    def with_dependencies(self, keys: Iterable[Key]) -> set[Key]:
        keys = set(keys)
        needed = {dependency for key in keys for dependency in self.list_dependencies(key)}
        return keys | self.with_dependencies(needed) if needed else keys

    def get_upstream(self, keys: Iterable[Key]) -> Upstream:
        self.compute_predictions(keys := list(keys))
        return Upstream(self._folds.archive.series, {key: self.results[key] for key in keys})

    def compute_key(self, key: Key) -> str:
        """Return a fingerprint of the prediction's dependencies, except its access log."""
        upstream = self.get_upstream(self.list_dependencies(key)).predictions
        return compute_fingerprint(
            self._folds.compute_key(*key), [prediction.digest for prediction in upstream.values()]
        )

    def compute_predictions(self, keys: Iterable[Key]) -> None:
        if not (pending := set(keys) - self.results.keys()):
            return
        self.compute_predictions(
            {dependency for key in pending for dependency in self.list_dependencies(key)}
        )
        by_fit: dict[Key, list[pd.Timestamp]] = defaultdict(list)
        for name, origin in sorted(pending - self.results.keys(), key=lambda key: key[::-1]):
            if not self._load_cached((name, origin)):
                by_fit[name, self._folds.get_fit_origin(name, origin)].append(origin)
        tasks = [self._build_task(fit, origins) for fit, origins in by_fit.items()]
        for task, output in self._run_tasks("Forecasts", tasks):
            for origin, prediction, availability_records in zip(
                task.detail.upstreams, output.predictions, output.availability_records, strict=True
            ):
                self._store_prediction(
                    (task.model, origin), prediction, availability_records, output.access_log
                )
            if output.files and self._cache.store:
                fit = task.model, task.origin
                save_fold(self._cache.store, fit, output.files, self._folds.compute_key(*fit))
        self.violations |= find_availability_violations(self._pending_records)
        self._pending_records = {}

    def get_shuffled_forecasts(self, key: Key) -> pd.DataFrame | None:
        """Return forecasts with each feature shuffled. Refits unless `shuffle_at` was preset."""
        if key not in self._shuffled:
            if cached := self._cache.load_entry(
                self._folds.get_cache_slot("shuffled", *key), partial(self.compute_key, key)
            ):
                return cached.tables[0].to_pandas() if cached.tables else None
            request = _Request(
                {key[1]: self.get_upstream(self.list_dependencies(key))}, shuffle_at=key[1]
            )
            list(
                self._run_tasks(
                    "",
                    [Task(self._folds.get_fit_origin(*key), key[0], request)],
                    rollback_writes=True,
                )
            )
        return self._shuffled.get(key)

    def _build_task(self, fit: Key, origins: list[pd.Timestamp]) -> Task:
        name, fit_origin = fit
        upstreams = {
            origin: self.get_upstream(self.list_dependencies((name, origin))) for origin in origins
        }
        shuffle_at = self.shuffle_at if self.shuffle_at in origins else None
        return Task(
            fit_origin,
            name,
            _Request(upstreams, self._should_save_fold(name), shuffle_at),
            len(origins),
        )

    def _run_tasks(
        self, stage: str, tasks: list[Task], rollback_writes: bool = False
    ) -> Iterator[tuple[Task, _FitOutput]]:
        folds = self._folds
        used = [(t.model, origin) for t in tasks for origin in (t.origin, *t.detail.upstreams)]
        precompute_function_features(folds, used, self._cache, self._executor)
        series_ranges = {
            (task.model, task.origin): self._split_series(task, len(tasks)) for task in tasks
        }
        subtasks = [
            task._replace(detail=task.detail._replace(series_range=series_range))
            for task in tasks
            for series_range in series_ranges[task.model, task.origin]
        ]
        if self._executor.is_local:
            _build_first_samples(folds, subtasks)
            _build_panel_features(folds, subtasks)
        outputs: dict[Key, dict[range | None, _FitOutput]] = defaultdict(dict)
        for task, output, call_access_log in self._executor.map_isolated(
            stage,
            _fit_and_predict,
            folds,
            subtasks,
            portable=not rollback_writes,
            rollback_writes=rollback_writes,
        ):
            if isinstance(output, WorkerFailure):
                output = _make_failed_output(folds, task, f"The model {output.cause}.")
            fit, access_log = (
                (task.model, task.origin),
                AccessLog.merge([call_access_log, output.access_log]),
            )
            predictions = self._attach_rows(task, output.predictions)
            outputs[fit][task.detail.series_range] = output._replace(
                predictions=predictions, access_log=access_log
            )
            if len(outputs[fit]) < len(series_ranges[fit]):
                continue
            output = _FitOutput.from_parts(
                list(map(outputs.pop(fit).__getitem__, series_ranges[fit]))
            )
            if (origin := task.detail.shuffle_at) and not output.predictions[0].error:
                key = task.model, origin
                self._shuffled[key] = table = output.shuffled
                tables = [] if table is None else [pa.Table.from_pandas(table)]
                slot = folds.get_cache_slot("shuffled", *key)
                self._cache.save_entry(
                    slot, partial(self.compute_key, key), None, tables, output.access_log
                )
            yield task, output

    def _attach_rows(self, task: Task, predictions: list[Prediction]) -> list[Prediction]:
        completed = []
        for prediction, origin in zip(predictions, task.detail.upstreams, strict=True):
            rows, fold = (
                self._get_rows(origin),
                self._folds.get_fold(origin, series_range=task.detail.series_range),
            )
            completed.append(replace(prediction, rows=rows[fold.locate_series_range(rows.series)]))
        return completed

    def _split_series(self, task: Task, task_count: int) -> Sequence[range | None]:
        """Return ranges of series, so that every worker has work and none holds too many series."""
        folds = self._folds
        if not folds.forecasters[task.model].splits_by_series:
            return [None]
        series = folds.get_fold(task.origin).series
        count = max(
            ceil(len(series) / SERIES_PER_TASK),
            ceil(self._executor.count_workers(folds) / task_count),
        )
        first_indices = [int(chunk[0]) for chunk in np.array_split(series, min(count, len(series)))]
        edges = [0, *first_indices[1:], len(folds.archive.series)]
        return [range(*ends) for ends in pairwise(edges)] if first_indices[1:] else [None]

    def _should_save_fold(self, name: str) -> bool:
        refit_every = self._folds.forecasters[name].refit_every
        return bool(self._folds.study.keep and self._cache.store and refit_every)

    def _store_prediction(
        self,
        key: Key,
        prediction: Prediction,
        availability_records: set[AvailabilityRecord],
        access_log: AccessLog,
    ) -> None:
        prediction = replace(prediction, rows=self._get_rows(key[1]))
        self.results[key], self.access_logs[key], self._pending_records[key] = (
            prediction,
            access_log,
            availability_records,
        )
        if prediction.error or not self._cache.store:  # A failure may be transient.
            return
        columns = prediction.rows.to_columns(self._folds.archive.series) | {
            "forecast": prediction.forecast
        }
        tables = [pa.table(columns | {str(level): q for level, q in prediction.quantiles.items()})]
        tables += (
            [] if prediction.other_rows is None else [pa.Table.from_pandas(prediction.other_rows)]
        )
        metadata: dict[str, Any] = {
            "seconds": prediction.seconds,
            "trained_on": prediction.trained_on,
            "chosen": prediction.chosen,
            "weights": prediction.weights,
        }
        metadata["stamps"] = sorted(availability_records)
        slot = self._folds.get_cache_slot("forecasts", *key)
        self._cache.save_entry(slot, partial(self.compute_key, key), metadata, tables, access_log)

    def _load_cached(self, key: Key) -> bool:
        folds, store = self._folds, self._cache.store
        fit = key[0], folds.get_fit_origin(*key)
        if (
            store
            and self._should_save_fold(key[0])
            and not is_saved(store, fit, folds.compute_key(*fit))
        ):
            return False
        if not (
            cached := self._cache.load_entry(
                folds.get_cache_slot("forecasts", *key), partial(self.compute_key, key)
            )
        ):
            return False
        metadata, (table, *others), self.access_logs[key] = cached
        levels = table.column_names[table.column_names.index("forecast") + 1 :]
        self.results[key] = Prediction(
            Rows.from_table(table, folds.archive.series),
            table["forecast"].to_numpy(),
            {float(level): table[level].to_numpy() for level in levels},
            seconds=metadata["seconds"],
            trained_on=metadata["trained_on"] and TrainingSummary(*metadata["trained_on"]),
            chosen=metadata["chosen"],
            weights=tuple(metadata["weights"]),
            other_rows=others[0].to_pandas() if others else None,
        )
        self._pending_records[key] = {AvailabilityRecord(*fields) for fields in metadata["stamps"]}
        self.reused.add(key)
        return True


def _build_first_samples(folds: Folds, tasks: list[Task]) -> None:
    """Build the first fold's training set before workers start, as later folds reuse most rows."""
    origins = defaultdict(list)
    for task in tasks:
        if spec := folds.forecasters[task.model].features:
            origins[replace(spec, rows_per_series=None)].append(task.origin)
    for spec, spec_origins in origins.items():
        if len(spec_origins) > 1 and spec.max_rows < np.inf:
            with suppress(Exception):  # The forecast raises the same error, and records it.
                folds.get_fold(min(spec_origins)).get_training_set(spec)


def _build_panel_features(folds: Folds, tasks: list[Task]) -> None:
    """Build the cross-series features before workers start, since every range needs them."""
    shared = {
        (t.model, o) for t in tasks if t.detail.series_range is not None for o in t.detail.upstreams
    }
    for name, origin in shared:
        if spec := folds.forecasters[name].features:
            folds.features.get_cross_series_features(folds.get_fold(origin).snapshot, spec)


def _fit_and_predict(folds: Folds, task: Task) -> _FitOutput:
    """The work of one task, in a worker."""
    model, request = folds.forecasters[task.model], task.detail
    folds_by_origin = {
        o: folds.get_fold(o, model.raw, request.series_range)
        for o in (task.origin, *request.upstreams)
    }
    provenance_by_origin = folds.features.provenance_by_origin = defaultdict(list)
    try:
        model.load_code()
        served = [
            (folds_by_origin[origin], upstream) for origin, upstream in request.upstreams.items()
        ]
        predictions, fitted = predict_origins(model, folds_by_origin[task.origin], served)
        should_save = request.keep and fitted is not None
        files = model.export_artifacts(fitted, folds_by_origin[task.origin]) if should_save else {}
    except (Exception, SystemExit) as error:
        return _make_failed_output(folds, task, format_model_error(error))
    shuffled: Any = None
    if request.shuffle_at and fitted is not None:
        with suppress(Exception):  # The user's estimator may refuse rows that never occurred.
            shuffled = model.predict_with_permutations(fitted, folds_by_origin[request.shuffle_at])
    availability_records = [
        {get_label_availability(folds_by_origin[origin])}.union(
            prediction.availability,
            *(p.availability for o in (task.origin, origin) for p in provenance_by_origin[o]),
        )
        for origin, prediction in zip(request.upstreams, predictions, strict=True)
    ]
    access_log = AccessLog.merge(
        provenance.access_log
        for provenances in provenance_by_origin.values()
        for provenance in provenances
    )
    # The caller knows the rows, which are three times as large as the forecasts.
    stripped = [replace(prediction, rows=prediction.rows[:0]) for prediction in predictions]
    return _FitOutput(stripped, availability_records, access_log, files, shuffled)


def _make_failed_output(folds: Folds, task: Task, error: str) -> _FitOutput:
    task_folds = [
        folds.get_fold(origin, series_range=task.detail.series_range)
        for origin in task.detail.upstreams
    ]
    failed = [Prediction.from_error(fold.rows, error) for fold in task_folds]
    return _FitOutput(
        failed, [{get_label_availability(fold)} for fold in task_folds], EMPTY_ACCESS_LOG, {}, None
    )
