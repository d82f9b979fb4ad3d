"""Decide which experiments each model gets, and at which origins."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

import pandas as pd

from backtest_pipeline.auditing.findings import AuditResult, find_bypass
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.audits import experiments
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor, Task
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.predictions import Predictions
from backtest_pipeline.models.base import Key
from backtest_pipeline.storage.store import compute_fingerprint
from backtest_pipeline.verdicts import DISQUALIFYING

_SMALL_FIT_ORIGIN_COUNT = 4  # training origins


class Audits:
    """Runs the audits. `results_by_fold` holds those of one origin, `code_results` those of all."""

    def __init__(
        self, folds: Folds, predictions: Predictions, cache: Cache, executor: Executor
    ) -> None:
        self._folds, self._predictions = folds, predictions
        self._cache, self._executor = cache, executor
        self.results_by_fold: dict[Key, list[AuditResult]] = defaultdict(list)
        self.code_results: dict[str, AuditResult] = {}

    def run(self, names: Collection[str], keys: Collection[Key]) -> None:
        """Audit the models `names`. `keys` are the predictions that their forecasts depend on."""
        models, first = self._folds.forecasters, self._folds.plan.origins[0]
        external_names = [name for name in names if models[name].is_external]
        # Before the real runs, whose files remain and could serve as a cache for the probes.
        first_results = self._audit_code([(name, first) for name in external_names], small=True)
        # Code that can reach future rows is probed at every origin.
        unfiltered_names = [
            n
            for n in names
            if models[n].raw or (n in external_names and first_results[n, first].holds_tables)
        ]
        serial = any(result.access_log.may_conflict for result in first_results.values())
        # One fault is enough for the verdict.
        pending_names = [
            n
            for n in unfiltered_names
            if n not in external_names or first_results[n, first].verdict not in DISQUALIFYING
        ]
        fold_results = {
            k: r
            for k, r in first_results.items()
            if k[0] in unfiltered_names and r.verdict != "inconclusive"
        }
        pending_keys = sorted(
            key for key in keys if key[0] in pending_names and key not in fold_results
        )
        fold_results |= self._audit_code(pending_keys, serial=serial)
        self._predictions.compute_predictions(keys)
        for key in keys:
            access_log = self._predictions.access_logs[key]
            findings = find_bypass(access_log, format_origin(key[1]))
            self.results_by_fold[key].append(
                AuditResult(findings, unwatched=sorted(access_log.unwatched))
            )
            self.results_by_fold[key] += [fold_results[key]] if key in fold_results else []
        for name in (name for name in external_names if name not in unfiltered_names):
            self.code_results[name] = self._retry_until_conclusive(name, first_results[name, first])
        self._audit_forecasts(names)

    def _retry_until_conclusive(self, name: str, result: AuditResult) -> AuditResult:
        """Try later origins: code may fail or be constant at the first, or reject a small fit."""
        origins = [
            o for o in self._folds.plan.origins if not self._predictions.results[name, o].error
        ]
        positions = {2**n - 1 for n in range(len(origins).bit_length())} | {len(origins) - 1}
        for position in sorted(positions) if origins else ():
            if result.verdict != "inconclusive":
                break
            (result,) = self._audit_code([(name, origins[position])]).values()
        return result

    def _audit_code(
        self, keys: list[Key], small: bool = False, serial: bool = True
    ) -> dict[Key, AuditResult]:
        folds, predictions = self._folds, self._predictions

        def get_origin_limit(name: str) -> int | None:
            return _SMALL_FIT_ORIGIN_COUNT if small and folds.forecasters[name].features else None

        def get_slot(key: Key) -> str:
            return folds.get_cache_slot(f"code audits/{get_origin_limit(key[0]) or 'whole'}", *key)

        results_by_key = self._load_cached(keys, get_slot, predictions.compute_key)
        tasks = []
        for name, origin in (key for key in keys if key not in results_by_key):
            upstream = predictions.get_upstream(predictions.list_dependencies((name, origin)))
            tasks.append(Task(origin, name, (upstream, get_origin_limit(name))))
        results = self._executor.map_tasks(
            "Audit of your code", _run_code_audit, folds, tasks, True, serial
        )
        for task, result in zip(tasks, results, strict=True):
            results_by_key[key := (task.model, task.origin)] = result
            self._cache_result(get_slot(key), partial(predictions.compute_key, key), result)
        return results_by_key

    def _audit_forecasts(self, names: Collection[str]) -> None:
        folds, predictions, plan = self._folds, self._predictions, self._folds.plan
        keys = [(n, o) for o in plan.origins for n in names if not predictions.results[n, o].error]

        def list_dependencies(key: Key) -> list[Key]:
            calibrating = [(key[0], earlier) for earlier in folds.list_calibration_origins(*key)]
            return predictions.list_dependencies(key) + [
                dependency for dependency in calibrating if dependency in predictions.results
            ]

        def compute_cache_key(key: Key) -> str:
            earlier = [
                predictions.results[dependency].digest for dependency in list_dependencies(key)
            ]
            totals_key = folds.compute_totals_key(key[1])
            return compute_fingerprint(
                folds.compute_key(*key), earlier, folds.study.quantiles, totals_key
            )

        training_keys = [
            (name, plan.origins[0]) for name in names if folds.forecasters[name].features
        ]
        for stage, work, requested_keys in (
            ("audits", _run_forecast_audit, keys),
            ("training audits", _run_training_audit, training_keys),
        ):
            results_by_key = self._load_cached(
                requested_keys,
                lambda key: folds.get_cache_slot(stage, *key),  # noqa: B023
                compute_cache_key,
            )
            upstreams_by_origin: dict[pd.Timestamp, dict] = defaultdict(dict)
            for name, origin in (key for key in requested_keys if key not in results_by_key):
                upstreams_by_origin[origin][name] = predictions.get_upstream(
                    list_dependencies((name, origin))
                )
            tasks = [
                Task(origin, detail=upstreams) for origin, upstreams in upstreams_by_origin.items()
            ]
            results = self._executor.map_tasks(
                stage.capitalize(), work, folds, tasks, portable=True
            )
            for task, by_name in zip(tasks, results, strict=True):
                for name, result in by_name.items():
                    results_by_key[key := (name, task.origin)] = result
                    self._cache_result(
                        folds.get_cache_slot(stage, *key), partial(compute_cache_key, key), result
                    )
            for key, result in results_by_key.items():
                self.results_by_fold[key].append(result)

    def _load_cached(
        self, keys: Iterable[Key], get_slot: Callable[[Key], str], get_key: Callable[[Key], str]
    ) -> dict[Key, AuditResult]:
        stored = {key: self._cache.load_entry(get_slot(key), partial(get_key, key)) for key in keys}
        return {
            key: replace(AuditResult.from_json(cached.metadata), access_log=cached.access_log)
            for key, cached in stored.items()
            if cached
        }

    def _cache_result(self, slot: str, get_key: Callable[[], str], result: AuditResult) -> None:
        """Cache `result` unless a probe crashed, since crashes may be transient."""
        if all(f.verdict != "inconclusive" or f.is_unmoved for f in result.findings):
            self._cache.save_entry(slot, get_key, result.to_json(), access_log=result.access_log)


def _run_code_audit(folds: Folds, task: Task) -> AuditResult:
    return experiments.audit_code(folds, task.model, task.origin, *task.detail)


def _run_forecast_audit(folds: Folds, task: Task) -> dict[str, AuditResult]:
    return experiments.audit_forecasts(folds, task.origin, task.detail)


def _run_training_audit(folds: Folds, task: Task) -> dict[str, AuditResult]:
    return experiments.audit_training_rows(folds, task.detail)
