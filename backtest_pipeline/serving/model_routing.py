"""Route each series to a model: the approved one, else the baseline, else the last resort."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.errors import InputError, format_cause
from backtest_pipeline.formatting import format_list
from backtest_pipeline.launch.approval import Decision, get_active_decision, is_still_approved
from backtest_pipeline.models.registry import LAST_RESORT
from backtest_pipeline.runtime.dependencies import find_changed_inputs
from backtest_pipeline.runtime.workers.pool import WorkerFailure, map_in_workers
from backtest_pipeline.serving.candidate_forecast import (
    CandidateForecast,
    build_candidates,
    build_cold_start_candidate,
)
from backtest_pipeline.serving.issued import Issue
from backtest_pipeline.serving.plausibility import (
    PlausibilityChecker,
    ValidationWarning,
    compute_max_magnitudes,
)
from backtest_pipeline.serving.sources import ServingSources

_MODEL_TIMEOUT_FRACTION = 0.25


@dataclass(eq=False)
class RoutingResult:
    """The rows selected for one origin, with the failures and warnings found while routing."""

    checks: PlausibilityChecker
    gaps: dict[str, list[str]]  # see `Issue.gaps`; from the last issue until updated
    rows: pd.DataFrame = field(default_factory=pd.DataFrame)
    # Only the models that passed their checks.
    candidates: dict[str, CandidateForecast] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # why the other models cannot serve
    warnings: list[ValidationWarning] = field(default_factory=list)

    @property
    def serving_candidates(self) -> dict[str, CandidateForecast]:
        return {name: self.candidates[name] for name in self.rows["model"].unique()}

    def add_candidate(self, model: str, candidate: CandidateForecast | str) -> pd.DataFrame | None:
        """Record `candidate` and return its rows, or record its failure and return None."""
        if isinstance(candidate, str) or candidate.failure:
            self.failures.append(
                candidate if isinstance(candidate, str) else str(candidate.failure)
            )
            return None
        self.candidates[model] = candidate
        return candidate.rows

    def reject_invalid_series(self, model: str, series: pd.Series) -> list[str]:
        """Return the `series` where `model` is incomplete or out of range, and record why."""
        candidate = self.candidates[model]
        magnitudes = compute_max_magnitudes(candidate.rows[candidate.rows["series"].isin(series)])
        incomplete = series[
            series.isin(candidate.incomplete_series) | ~series.isin(magnitudes.index)
        ].tolist()
        # Report only new gaps, since a vendor may never cover some series.
        if new_gaps := sorted(set(incomplete).difference(self.gaps.get(model, ()))):
            self.failures.append(f'"{model}" has no complete forecast for {format_list(new_gaps)}.')
        self.gaps[model] = incomplete
        if len(
            extreme := self.checks.range.select_extreme(
                magnitudes.drop(incomplete, errors="ignore")
            )
        ):
            message = self.checks.describe_out_of_range(extreme, f'"{model}" was')
            self.warnings.append(
                ValidationWarning(f"{message} The fallback is used for those.", list(extreme.index))
            )
        return [*incomplete, *extreme.index]

    def check_ensemble_members(self) -> Iterator[ValidationWarning]:
        """Yield range warnings per ensemble member, since an average can hide a low outlier."""
        for model, candidate in self.serving_candidates.items():
            is_served = candidate.rows["series"].isin(
                self.rows["series"][self.rows["model"] == model]
            )
            for name, forecast in candidate.members.items():
                rows = candidate.rows[["series"]].assign(forecast=forecast)[is_served].dropna()
                yield from self.checks.check_values(rows, f'The member "{name}" is')


class ModelRouter:
    """Selects each series' model. Models run in separate processes, so none blocks another."""

    def __init__(
        self,
        study: Study,
        sources: ServingSources,
        origins: Sequence[pd.Timestamp],
        store_cache: Cache,
        executor: Executor,
    ) -> None:
        self._study, self._sources, self._origins = study, sources, origins
        self._cache, self._executor = store_cache, executor
        self._get_cached_candidates = cache(self._build_candidates)
        self.decision: Decision | None = None
        self._approved: str | None = None
        self._approval_failures: list[str] = []  # why the approved model cannot serve at any origin
        try:
            self.decision = get_active_decision(study)
            self._approved = self._resolve_approved_model()
        except Exception as error:
            self._approval_failures = [f"The approved model cannot run: {format_cause(error)}"]

    def _resolve_approved_model(self) -> str | None:
        decision = self.decision
        if decision is None or decision.decision == "keep_baseline":
            return None
        if is_still_approved(self._study, decision):
            return decision.model
        changed = ", ".join(find_changed_inputs(decision.inputs, self._study.directory)[:5])
        self._approval_failures = [
            f'"{decision.model}" is no longer the model that was approved. Changed: '
            f"{changed or 'its settings, features or code'}. Undo that, or approve it on a "
            "later holdout."
        ]
        return None

    def route_series(
        self,
        origin: pd.Timestamp,
        checks: PlausibilityChecker,
        excluded_series: list[str],
        last_issue: Issue | None,
    ) -> RoutingResult:
        """Return the routing at `origin`, without the series in `excluded_series`.

        The rows also have the columns `baseline` and `fallback`.
        """
        routing = RoutingResult(
            checks,
            dict(last_issue.gaps if last_issue else {}),
            failures=list(self._approval_failures),
        )
        baseline = self._study.baseline_model

        def get_model_rows(model: str) -> pd.DataFrame | None:
            rows = routing.add_candidate(model, self._get_candidate(model, origin))
            return None if rows is None else rows[~rows["series"].isin(excluded_series)]

        approved = get_model_rows(self._approved) if self._approved else None
        if (rows := get_model_rows(baseline)) is None and (
            rows := get_model_rows(LAST_RESORT)
        ) is None:
            raise InputError(
                f"Nothing can be issued for {format_origin(origin)}. {routing.failures[-1]}"
            )
        names = rows["series"].drop_duplicates()
        served = names[self._is_assigned_to_approved(names) & (approved is not None)]
        if self._approved and approved is not None:
            served = served[~served.isin(routing.reject_invalid_series(self._approved, served))]
        if baseline in routing.candidates:
            # Where the approved model serves, the baseline is only what it is compared with.
            rejected = routing.reject_invalid_series(baseline, names[~names.isin(served)])
            if rejected and (last_resort_rows := get_model_rows(LAST_RESORT)) is not None:
                rows = _replace_series_rows(rows, last_resort_rows, rejected)
            elif rejected:
                routing.warnings.append(
                    ValidationWarning(
                        f"No model could stand in for {format_list(rejected)}.", rejected
                    )
                )
        rows = rows.assign(baseline=rows["forecast"])
        if approved is not None:
            keys = ["series", "horizon"]
            rows = _replace_series_rows(
                rows, approved.merge(rows[[*keys, "baseline"]], on=keys), served
            )
        is_assigned = self._is_assigned_to_approved(rows["series"])
        assigned_models = np.where(
            is_assigned, self.decision.model if self.decision else "", baseline
        )
        routing.rows = rows.assign(fallback=rows["model"] != assigned_models)
        return routing

    def _is_assigned_to_approved(self, series: pd.Series) -> np.ndarray:
        if self.decision and self.decision.decision == "canary":
            return series.isin(self.decision.canary_series).to_numpy()
        return np.full(len(series), bool(self.decision and self.decision.decision == "launch"))

    def forecast_cold_start(self, origin: pd.Timestamp) -> pd.DataFrame | str | None:
        """Return the cold-start rows, a failure message, or None if no series is new."""
        study, tables = self._study, self._sources.loaded
        if not study.cold_start:
            return None
        if missing := sorted(study.sources.keys() - tables.keys()):
            return f'The source "{missing[0]}" cannot be read.'
        return self._run_isolated(
            "Cold start", partial(build_cold_start_candidate, study, tables, origin)
        )

    def _get_candidate(self, model: str, origin: pd.Timestamp) -> CandidateForecast | str:
        # The last resort runs per origin: it is rarely needed, and one failure must not affect
        # other origins.
        origins = (origin,) if model == LAST_RESORT else tuple(self._origins)
        candidates = self._get_cached_candidates(model, origins)
        return candidates if isinstance(candidates, str) else candidates[origins.index(origin)]

    def _build_candidates(
        self, model: str, origins: tuple[pd.Timestamp, ...]
    ) -> list[CandidateForecast] | str:
        try:
            tables = (
                self._sources.loaded
                if model == LAST_RESORT
                else self._sources.load_for_model(model)
            )
        except Exception as error:
            return f'"{model}" cannot run: {format_cause(error)}'
        return self._run_isolated(
            f'"{model}"', partial(build_candidates, self._study, tables, model, origins)
        )

    def _run_isolated[Outcome](self, label: str, task: Callable[..., Outcome]) -> Outcome | str:
        """Return the result of `task` from a child process, or an error that names `label`."""
        timeout_seconds = _MODEL_TIMEOUT_FRACTION * self._study.live.timeout.seconds
        try:
            (outcome,) = map_in_workers(
                partial(_run_in_worker, task, self._cache),
                [self._executor.copy_for_worker()],
                lambda _: timeout_seconds,
            )
        except Exception as error:
            return f"{label} cannot run: {format_cause(error)}"
        return f"{label} {outcome.cause}." if isinstance(outcome, WorkerFailure) else outcome


def _run_in_worker[Outcome](
    task: Callable[..., Outcome], store_cache: Cache, executor: Executor
) -> Outcome:
    with executor:
        return task(cache=store_cache, executor=executor)


def _replace_series_rows(
    rows: pd.DataFrame, replacements: pd.DataFrame, series: Collection[str]
) -> pd.DataFrame:
    """Return `rows`, in order, with `series` taken from `replacements` where both have them."""
    order = pd.Index(rows["series"].unique())
    replacements = replacements[replacements["series"].isin(order.intersection(list(series)))]
    combined = pd.concat([rows[~rows["series"].isin(replacements["series"])], replacements])
    indices = np.argsort(order.get_indexer(combined["series"]), kind="stable")
    return combined.take(indices).reset_index(drop=True)
