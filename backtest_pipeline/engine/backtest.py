"""Forecasts and verdicts for some of a study's models over its origins, each computed once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from backtest_pipeline.auditing.findings import AuditResult, Finding
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.actuals import Actuals
from backtest_pipeline.engine.audits.scheduler import Audits
from backtest_pipeline.engine.audits.verdict import Verdict, compute_verdict
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor, Task
from backtest_pipeline.engine.execution.memory import MemoryEstimate
from backtest_pipeline.engine.feature_reports import (
    FeatureReport,
    Violations,
    build_feature_reports,
)
from backtest_pipeline.engine.fold_context import FoldContext
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.forecast import Forecast, forecast_origin
from backtest_pipeline.engine.predictions import Predictions
from backtest_pipeline.engine.validation import load_models, validate_feature_availability
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.conditions import validate_conditions
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.models.base import Key, PastForecasts
from backtest_pipeline.runtime.dependencies import AccessLog


@dataclass(frozen=True, eq=False)
class OriginForecasts:
    context: FoldContext
    models: dict[str, Forecast]
    audits: dict[str, AuditResult | None]  # see `Verdict.by_origin`
    reused: set[str]
    violations: Violations

    @property
    def origin(self) -> pd.Timestamp:
        return self.context.origin


class Backtest:
    """The constructor raises `InputError` for a study that cannot run.

    The plan covers the whole study, so a model's forecasts do not depend on which other models run.
    `auxiliary_models` are run and audited, but get no intervals and no fallback.
    """

    def __init__(
        self,
        study: Study,
        tables: Mapping[str, SourceTable],
        models: Iterable[str] | None = None,
        auxiliary_models: Iterable[str] = (),
        *,
        audit: bool = True,
        cache: Cache | None = None,
        executor: Executor | None = None,
        now: pd.Timestamp | None = None,
    ) -> None:
        self.study, self.audit, self.now = study, audit, now or pd.Timestamp.now(tz="UTC")
        self.cache, self.executor = cache or Cache(None, study.directory), executor or Executor()
        self.archive = Archive(study, tables)
        validate_conditions(study, self.archive.versions)
        self.folds = Folds(self.archive, self.now)
        self.plan, self.actuals = self.folds.plan, Actuals(self.archive, self.now)
        self.models = list(dict.fromkeys(study.models if models is None else models))
        self._audited_models = self.folds.with_members([*self.models, *auxiliary_models])
        load_models(self.folds, self._audited_models, self.executor)
        validate_feature_availability(self.folds, self._audited_models)
        self.predictions = Predictions(self.folds, self.cache, self.executor)
        self._verdicts: dict[str, Verdict] | None = None
        self._forecasts: dict[pd.Timestamp, OriginForecasts] = {}

    def build_feature_reports(self, origins: Sequence[pd.Timestamp]) -> list[FeatureReport]:
        return build_feature_reports(
            self.folds, self._audited_models, origins, self.cache, self.executor
        )

    @cached_property
    def memory(self) -> MemoryEstimate:
        return MemoryEstimate.from_folds(self.folds, self._audited_models)

    def generate_forecasts(self, origins: Sequence[pd.Timestamp]) -> list[OriginForecasts]:
        pending_origins = [origin for origin in origins if origin not in self._forecasts]
        if pending_origins and not self.audit:
            self.executor.limit_workers_to_memory(self.memory)
            self.predictions.compute_predictions(self._list_required_keys(pending_origins))
            self._verdicts = None
        verdicts, predictions = self.verdicts, self.predictions
        baseline = self.study.baseline_model
        names = sorted(self.models, key=lambda name: name != baseline)
        use_fallback = baseline in names and not verdicts[baseline].is_disqualified
        tasks = [
            Task(
                origin,
                baseline if use_fallback else "",
                {
                    n: predictions.get_upstream(self._list_calibration_keys(n, origin))
                    for n in names
                },
            )
            for origin in pending_origins
        ]
        outcomes = self.executor.map_tasks(
            "Intervals", _forecast_models, self.folds, tasks, serial=not self.study.quantiles
        )
        for origin, (context, forecasts) in zip(pending_origins, outcomes, strict=True):
            model_violations = [
                predictions.violations[name, origin] for name in self._audited_models
            ]
            self._forecasts[origin] = OriginForecasts(
                replace(context, rows=predictions.results[self._audited_models[0], origin].rows),
                {name: forecasts[name] for name in self.models},
                {name: verdicts[name].by_origin[origin] for name in self.models},
                {name for name in self.models if (name, origin) in predictions.reused},
                {
                    source: message
                    for violations in model_violations
                    for source, message in violations.items()
                },
            )
        return [self._forecasts[origin] for origin in origins]

    @property
    def verdicts(self) -> dict[str, Verdict]:
        if self._verdicts is None:
            self._verdicts = self._compute_verdicts()
        return self._verdicts

    def _compute_verdicts(self) -> dict[str, Verdict]:
        """A cell that was not known in time is a leak, even when the audit is off."""
        origins, predictions = self.plan.origins, self.predictions.results
        audits = Audits(self.folds, self.predictions, self.cache, self.executor)
        if self.audit:
            self.executor.limit_workers_to_memory(self.memory)
            audits.run(self._audited_models, self._list_required_keys(origins))
        for key, violations in self.predictions.violations.items():
            if violations:
                audits.results_by_fold[key].insert(
                    0, self._make_availability_result(violations, key[1])
                )
        verdicts: dict[str, Verdict] = {}
        for name in self._audited_models:
            verdicts[name] = compute_verdict(
                origins,
                {
                    origin: results
                    for (model, origin), results in audits.results_by_fold.items()
                    if model == name
                },
                audits.code_results.get(name),
                [verdicts[member] for member in self.folds.forecasters[name].list_members()],
                [origin for origin in origins if self.audit and predictions[name, origin].error],
                self.audit,
                has_internal_members=not self.folds.forecasters[name].settings.list_members(),
            )
        return verdicts

    def get_model_inputs(self, name: str) -> dict[str, str]:
        """Return the user's files and variables that the model's runs so far depend on."""
        names = self.folds.with_members([name])
        access_log = AccessLog.merge(
            f for key, f in self.predictions.access_logs.items() if key[0] in names
        )
        member_inputs = [
            self.folds.forecasters[member].identity.collect_inputs(access_log) for member in names
        ]
        return {
            input_name: state for inputs in member_inputs for input_name, state in inputs.items()
        }

    def get_past_forecasts(self, name: str, origin: pd.Timestamp) -> PastForecasts:
        """Return the earlier forecasts that calibrate the model's intervals at `origin`."""
        return self.predictions.get_upstream(
            self._list_calibration_keys(name, origin)
        ).get_past_forecasts(name, self.folds.get_fold(origin))

    def _list_required_keys(self, origins: Sequence[pd.Timestamp]) -> set[Key]:
        """Return every prediction that the forecasts at `origins` depend on."""
        keys = {(name, origin) for name in self._audited_models for origin in origins}
        keys |= {
            key
            for name in self.models
            for o in origins
            for key in self._list_calibration_keys(name, o)
        }
        return self.predictions.with_dependencies(keys)

    def _list_calibration_keys(self, name: str, origin: pd.Timestamp) -> list[Key]:
        return [
            (name, key_origin)
            for key_origin in (*self.folds.list_calibration_origins(name, origin), origin)
        ]

    def _make_availability_result(
        self, violations: Mapping[str, str], origin: pd.Timestamp
    ) -> AuditResult:
        sources = self.study.sources
        return AuditResult(
            [
                Finding("leak", s if s in sources else None, format_origin(origin), message, "")
                for s, message in violations.items()
            ]
        )


def _forecast_models(folds: Folds, task: Task) -> tuple[FoldContext, dict[str, Forecast]]:
    """`task.model` runs first, and fills the rows on which the other models fail."""
    fold, forecasts = folds.get_fold(task.origin), dict[str, Forecast]()
    for name, upstream in task.detail.items():
        fit_origin = folds.get_fit_origin(name, task.origin)
        forecasts[name] = forecast_origin(
            folds.forecasters[name], fold, upstream, fit_origin, forecasts.get(task.model)
        )
    return FoldContext.from_fold(fold), forecasts
