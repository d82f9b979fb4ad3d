"""One run of a study against its output directory: load, backtest, report."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from backtest_pipeline.config.results_directory import open_owned_store
from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.backtest import Backtest, OriginForecasts
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.engine.last_origins import resolve_last_origins
from backtest_pipeline.engine.plan import HOLDOUT_LOCKED_REASON
from backtest_pipeline.engine.validation import validate_forecast_availability
from backtest_pipeline.evaluation.cold_start_scores import score_cold_start
from backtest_pipeline.evaluation.custom_metrics import load_custom_metrics
from backtest_pipeline.evaluation.diagnostics.summary import (
    compute_diagnostics,
    find_latest_scorable_origin,
)
from backtest_pipeline.evaluation.hindsight import run_hindsight_backtests
from backtest_pipeline.evaluation.result import CheckResult, Result
from backtest_pipeline.evaluation.scoring import compute_result
from backtest_pipeline.history.holdout_mask import mask_holdout
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.launch.approval import (
    Decision,
    get_active_decision,
    get_locked_holdout_start,
)
from backtest_pipeline.launch.gates import validate_gate_slices
from backtest_pipeline.launch.holdout import load_stored_decision
from backtest_pipeline.launch.holdout_evaluation import evaluate_holdout
from backtest_pipeline.launch.ledger import build_ledger_entry, find_prior_trials, get_ledger
from backtest_pipeline.models.cold_start import COLD_START
from backtest_pipeline.models.error_scales import validate_weight_column
from backtest_pipeline.monitoring.data_checks import run_data_checks
from backtest_pipeline.monitoring.monitor import MonitoringResult, monitor_forecasts
from backtest_pipeline.reporting.output_files import (
    has_hindsight,
    write_decision,
    write_holdout,
    write_outputs,
)
from backtest_pipeline.reporting.text.since_last_run import describe_change_since_last_run
from backtest_pipeline.runtime.workers.deadline import limit_time
from backtest_pipeline.serving.issued import Issue
from backtest_pipeline.serving.next_forecast import OnDemandForecaster
from backtest_pipeline.serving.provenance import write_results_provenance
from backtest_pipeline.serving.publishing import build_issue_checks, publish_forecasts

_SPENT_HOLDOUT_REASON = "they were kept for the holdout test, which has a report of its own."


class Run:
    """A run of `study`. If `output_directory` is None, it writes only to the ledger."""

    def __init__(
        self,
        study: Study,
        output_directory: str | Path | None,
        executor: Executor | None = None,
        *,
        audit: bool = True,
        hindsight: bool = False,
        reuse: bool = True,
    ) -> None:
        self.study, self.audit, self.hindsight = study, audit, hindsight
        self.original_study = study  # `study` gets dates for `origins: {last: N}` once it is loaded
        self.store = None if output_directory is None else open_owned_store(study, output_directory)
        self.cache, self.executor = (
            Cache(self.store, study.directory, reuse),
            executor or Executor(),
        )
        self.source_loader = SourceLoader(study, self.store)
        self.result: Result | None = None
        self.live_checks: list[CheckResult] = []  # what publishing and monitoring found in this run
        self._scores: dict[tuple[pd.Timestamp, ...], Result] = {}
        self._issued: list[Issue] | Exception | None = None

    def limit_run_time(self) -> AbstractContextManager[None]:
        """Return a context that enforces `live.timeout`: a hung live run blocks later ones."""
        limit = self.study.live.timeout
        message = (
            f"{self.study.format_config_location('live', 'timeout')}: the run was ended after "
            f"{limit}. The next one resumes it. If it needs longer, raise `live.timeout`."
        )
        return limit_time(limit.seconds, message) if self.study.origins.is_live else nullcontext()

    def issue_forecasts(self) -> list[Issue]:
        """Issue the pending origins. Later calls return the same issues or error."""
        if self._issued is None:
            try:
                self._issued = publish_forecasts(self.source_loader, self.cache, self.executor)
            except Exception as error:
                self._issued = error
        if isinstance(self._issued, Exception):
            raise self._issued
        return self._issued

    def get_issue_checks(self) -> list[CheckResult]:
        assert self.store
        return build_issue_checks(self.store, self.study, self.issue_forecasts())

    def load_sources(self, frames: Mapping[str, pd.DataFrame] | None = None) -> Backtest:
        """Read the sources and validate the study, writing nothing. `frames` replace files."""
        self.source_loader.load_all(frames)
        get_ledger(self.study).read()
        return self.backtest

    @cached_property
    def backtest(self) -> Backtest:
        """The backtest on the loaded sources. Its study has a `holdout` only while locked."""
        lock_start = get_locked_holdout_start(self.study)
        self.study = self.source_loader.study = resolve_last_origins(
            self.study, self.source_loader.get_current_tables(), lock_start
        )
        study = self.study if lock_start else self.study.remove_holdout()
        tables, auxiliary_models = (
            mask_holdout(study, self.source_loader.get_current_tables()),
            [COLD_START] if study.cold_start else [],
        )
        backtest = Backtest(
            study,
            tables,
            auxiliary_models=auxiliary_models,
            audit=self.audit,
            cache=self.cache,
            executor=self.executor,
        )
        load_custom_metrics(study)
        validate_gate_slices(study)
        validate_forecast_availability(backtest.folds)
        validate_weight_column(study, tables)
        return backtest

    def compute_forecasts(self, origins: Sequence[pd.Timestamp]) -> list[OriginForecasts]:
        backtest = self.backtest
        if self.store and backtest.predictions.shuffle_at is None:  # for the report's diagnostics
            backtest.predictions.shuffle_at = find_latest_scorable_origin(
                backtest, backtest.plan.origins
            )
        return backtest.generate_forecasts(origins)

    def compute_scores(self, origins: Sequence[pd.Timestamp]) -> Result:
        """Return the result at `origins`, after recording it in the ledger."""
        if (key := tuple(origins)) not in self._scores:
            self.compute_forecasts(origins)
            self._scores[key] = self._record_in_ledger(compute_result(self.backtest, origins))
        return self._scores[key]

    def _record_in_ledger(self, result: Result) -> Result:
        if (ledger := get_ledger(self.study)).directory is None:
            return result
        entry, runs = build_ledger_entry(result, self.backtest.archive), ledger.read()
        result = replace(
            result,
            prior_trials=find_prior_trials(entry, runs, self.study),
            since_last_run=describe_change_since_last_run(entry, runs, self.backtest.archive),
        )
        try:
            ledger.append(entry)
        except OSError as error:
            return replace(result, ledger_error=error.strerror)
        return result

    @cached_property
    def monitoring(self) -> MonitoringResult:
        return monitor_forecasts(
            self.backtest,
            self.source_loader,
            lambda: self.compute_scores(self.backtest.plan.origins),
        )

    def build_report(self) -> Result:
        """Return the result over all origins, and write it to any output directory."""
        backtest, origins = self.backtest, self.backtest.plan.origins
        result = self.compute_scores(origins)
        checks = [
            *result.checks,
            *run_data_checks(self.source_loader, backtest.archive, origins),
            *self.live_checks,
        ]
        result = replace(result, checks=checks, decision=get_active_decision(self.study))
        if backtest.study.holdout and not get_locked_holdout_start(self.study):
            # The holdout was spent during this run.
            spent = {
                origin: _SPENT_HOLDOUT_REASON
                for origin, reason in result.skipped.items()
                if reason == HOLDOUT_LOCKED_REASON
            }
            result = replace(result, skipped=result.skipped | spent)
        if self.study.cold_start:
            forecasts, checks = score_cold_start(backtest, origins)
            result = replace(result, cold_start=forecasts, checks=[*result.checks, *checks])
        if self.hindsight:
            result = replace(result, hindsight=run_hindsight_backtests(backtest, result))
        if self.store:
            result = replace(result, diagnostics=compute_diagnostics(backtest, result))
            with self.store.acquire_lock("results"):
                write_outputs(self.store, result)
                write_results_provenance(self.source_loader, backtest)
        forecaster = OnDemandForecaster(
            self.study, self.source_loader.get_current_tables(), self.store, self.audit
        )
        self.result = result = replace(result, forecaster=forecaster)
        return result

    def spend_holdout(self, model: str) -> tuple[Decision, bool]:
        """Return the holdout decision on `model`, and whether it is new rather than stored."""
        result = None
        try:
            if not load_stored_decision(self.study, model):
                self.load_sources()
                tables = self.source_loader.get_current_tables()
                result = evaluate_holdout(self.study, model, tables, self.cache, self.executor)
            if result and self.store:
                write_holdout(self.store, result)
                self.hindsight |= has_hindsight(self.store.out)  # Keep that section of the report.
                # Still masked, so that later origins can serve as the next holdout.
                self.build_report()
        finally:  # Also after an error, which may be that the approved model has changed.
            if self.store:
                write_decision(self.store.out, self.study)
        decision = result.decision if result else load_stored_decision(self.study, model)
        return decision, result is not None  # type: ignore[return-value]
