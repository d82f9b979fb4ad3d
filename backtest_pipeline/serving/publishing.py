"""Issue a live study's forecast: route the series, validate the rows, flag them, and write them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import format_origin, format_origin_key
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.errors import InputError, format_cause
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.formatting import format_list
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.plan_coverage import PlanCoverage
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.models.inactive_series import is_inactive
from backtest_pipeline.serving.candidate_forecast import (
    build_target_only_study,
    compute_issued_totals,
)
from backtest_pipeline.serving.freshness import FreshnessChecker
from backtest_pipeline.serving.issued import Issue, IssueStore
from backtest_pipeline.serving.model_routing import ModelRouter, RoutingResult
from backtest_pipeline.serving.pipeline_changes import PipelineChanges
from backtest_pipeline.serving.plausibility import (
    RECENT_ISSUE_COUNT,
    PlausibilityChecker,
    ValidationWarning,
)
from backtest_pipeline.serving.provenance import Provenance
from backtest_pipeline.serving.sources import ServingSources
from backtest_pipeline.storage.store import Store

ISSUE_CHECKS = ("as_decided", "plausible", "same_pipeline")


def publish_forecasts(source_loader: SourceLoader, cache: Cache, executor: Executor) -> list[Issue]:
    """Issue every pending origin from the data available before it, and return the new issues."""
    assert source_loader.store
    issued, issues = IssueStore(source_loader.store), []
    sources = ServingSources(source_loader)
    with source_loader.store.acquire_lock("issuing"):
        if pending_origins := issued.list_pending_origins(
            source_loader.study, source_loader.opened_at
        ):
            _validate_recording_start(source_loader, pending_origins[-1])
            publisher = _Publisher(source_loader, sources, pending_origins, cache, executor)
            for origin in publisher.origins:
                issue, rows, totals = publisher.prepare_issue(origin)
                issued.add_issue(issue, rows, totals)
                issues.append(issue)
        issued.deliver_pending()
    return issues


def _validate_recording_start(source_loader: SourceLoader, origin: pd.Timestamp) -> None:
    study, name = source_loader.study, source_loader.study.target_source
    recording = source_loader.recordings.get(name)
    if (
        recording
        and origin <= recording.first_loaded_at
        and not study.sources[name].declared_availability
    ):
        raise InputError(
            f'{study.format_config_location("sources", name)}: "{name}" is now being recorded, and '
            "the first forecast comes at the next origin. To use the history that it holds "
            "already, state its usual delay as well, such as `available_after: 1 day`."
        )


def build_issue_checks(store: Store, study: Study, new_issues: list[Issue]) -> list[CheckResult]:
    """Return the checks of `new_issues` or, if it is empty, warnings for the latest issue."""
    issued = IssueStore(store)
    if not (issues := new_issues[::-1] or list(map(issued.read_issue, issued.list_keys()[-1:]))):
        return []
    origins = [pd.Timestamp(issue.origin).tz_convert(study.timezone) for issue in issues]
    lines: dict[str, list[str]] = {name: [] for name in ISSUE_CHECKS}
    for issue, origin in zip(issues, origins, strict=True):
        is_backfilled = issue is not issues[0]
        prefix = f"For {format_origin(origin)}: " if is_backfilled else ""
        # `fresh` alerts only at the newest origin.
        stale = [f"{source}: {finding}" for source, finding in issue.stale.items() if is_backfilled]
        lines["as_decided"] += filter(None, [issue.withheld])
        lines["plausible"] += [prefix + line for line in (*issue.doubts, *stale)]
        lines["same_pipeline"] += [
            prefix + line for line in (issue.changed, *issue.notices) if line
        ]
    checks, has_only_notices = (
        [],
        lines["same_pipeline"] and not any(issue.changed for issue in issues),
    )
    for name, messages in lines.items():
        warning = not new_issues or bool(has_only_notices and name == "same_pipeline")
        checks.append(
            CheckResult(name, not messages, "\n".join(messages), origins[0], warning=warning)
        )
    if left_out := issues[0].left_out:
        names = f"Stopped reporting, and left out of the issued forecast: {', '.join(left_out)}"
        checks.append(CheckResult("silent_series", False, names, origins[0], warning=True))
    return checks


class _Publisher:
    def __init__(
        self,
        source_loader: SourceLoader,
        sources: ServingSources,
        pending_origins: list[pd.Timestamp],
        cache: Cache,
        executor: Executor,
    ) -> None:
        assert source_loader.store
        self._study, self._sources, self._now = (
            source_loader.study,
            sources,
            source_loader.opened_at,
        )
        self._issued = IssueStore(source_loader.store)
        minimal_study = build_target_only_study(self._study).model_copy(
            update={"sources": self._study.sources}
        )
        self._archive = Archive(minimal_study, sources.loaded)
        self.origins = [
            origin for origin in pending_origins if len(self._archive.get_snapshot(origin).reported)
        ]
        if not self.origins:
            raise InputError(
                f"Nothing can be issued for {format_origin(pending_origins[-1])}: no value of "
                f"{self._study.target} was known by then."
            )
        self._router = ModelRouter(self._study, sources, self.origins, cache, executor)

    def prepare_issue(
        self, origin: pd.Timestamp
    ) -> tuple[Issue, pd.DataFrame, pd.DataFrame | None]:
        study, snapshot, decision = (
            self._study,
            self._archive.get_snapshot(origin),
            self._router.decision,
        )
        (last_issue, last_rows), left_out = (
            self._read_last_issues(),
            _find_inactive_series(snapshot),
        )
        routing = self._router.route_series(
            origin, PlausibilityChecker(snapshot, last_rows), left_out, last_issue
        )
        rows, inputs = (
            routing.rows,
            {name: candidate.inputs for name, candidate in routing.serving_candidates.items()},
        )
        issue_fields = self._run_checks(origin, routing, last_issue)
        with _record_error_as_warning(routing, "Changes to its model could not be checked"):
            changes = PipelineChanges(study, decision, inputs, last_issue)
            issue_fields |= {
                "pipeline": changes.build_record(),
                "notices": changes.list_notices(origin),
            }
            issue_fields["changed"] = changes.find_unapproved_change()
        withheld, totals = _describe_fallbacks(origin, routing), None
        if isinstance(cold_start_rows := self._router.forecast_cold_start(origin), str):
            withheld.append(
                f"For {format_origin(origin)}, new series are left out. {cold_start_rows}"
            )
        elif cold_start_rows is not None:
            rows = pd.concat([rows, cold_start_rows.assign(fallback=False)], ignore_index=True)
        with _record_error_as_warning(routing, "Its totals are left out"):
            totals = compute_issued_totals(
                study, self._sources.loaded, origin, rows, routing.serving_candidates
            )
        issued_at = pd.Timestamp.now(tz=study.timezone).as_unit("us")
        issue = Issue(
            key=format_origin_key(origin),
            origin=origin,
            issued_at=issued_at,
            late=issued_at > study.live.late_after.add_to(origin),
            decision=decision.decision if decision else None,
            models=rows.groupby("model")["series"].nunique().to_dict(),
            withheld=" ".join(withheld) or None,
            left_out=left_out,
            provenance=Provenance.from_study(study, inputs, self._sources.snapshots).model_dump(),
            doubts=[warning.finding for warning in routing.warnings],
            gaps=routing.gaps,
            **issue_fields,
        )
        is_all_suspect = bool(issue.changed) or isinstance(cold_start_rows, str)
        rows = rows.assign(suspect=is_all_suspect or _is_suspect(rows["series"], routing.warnings))
        flags = {"issued_at": issued_at, "late": issue.late, "stale": bool(issue.stale)}
        if totals is not None:
            totals = totals.assign(**rows[["fallback", "suspect"]].any(), **flags)
        return issue, rows.assign(**flags), totals

    def _run_checks(
        self, origin: pd.Timestamp, routing: RoutingResult, last_issue: Issue | None
    ) -> dict[str, Any]:
        """Add warnings to `routing`, and return the issue's `stale` and `covariates` fields."""
        stale, expected = {}, last_issue.covariates if last_issue else {}
        with _record_error_as_warning(routing, "Its values could not be checked"):
            routing.warnings += routing.checks.collect_warnings(routing.rows)
            routing.warnings += routing.check_ensemble_members()
        with _record_error_as_warning(routing, "Its covariates could not be checked"):
            covariate_names = sorted(
                {
                    name
                    for candidate in routing.serving_candidates.values()
                    for name in candidate.covariates
                }
            )
            covariate_warnings, min_shares = routing.checks.check_covariates(
                covariate_names, expected
            )
            routing.warnings, expected = (
                routing.warnings + covariate_warnings,
                expected | min_shares,
            )
        with _record_error_as_warning(routing, "Its sources could not be checked"):
            freshness = FreshnessChecker(self._study, self._sources.loaded, self._now)
            stale = {
                staleness.source: staleness.finding
                for staleness in freshness.get_stale_sources(origin)
            }
            stale |= PlanCoverage(self._study, self._sources.loaded).find_shortfalls(
                origin, issued=True
            )
        return {"stale": stale, "covariates": expected}

    def _read_last_issues(self) -> tuple[Issue | None, list[pd.DataFrame]]:
        """Return the last issue and the rows of recent ones, skipping damaged files."""
        last_issue, rows = None, []
        for key in self._issued.list_keys()[-RECENT_ISSUE_COUNT:]:
            with suppress(InputError):
                last_issue = self._issued.read_issue(key)
            with suppress(InputError):
                rows.append(self._issued.read_rows(key))
        return last_issue, rows


@contextmanager
def _record_error_as_warning(routing: RoutingResult, message_prefix: str) -> Iterator[None]:
    """Turn an exception into a warning on `routing`, so that it cannot block the forecast."""
    try:
        yield
    except Exception as error:
        routing.warnings.append(ValidationWarning(f"{message_prefix}: {format_cause(error)}"))


def _is_suspect(series: pd.Series, warnings: list[ValidationWarning]) -> pd.Series:
    is_listed = series.isin([name for warning in warnings for name in warning.series or ()])
    return is_listed | any(warning.series is None for warning in warnings)


def _describe_fallbacks(origin: pd.Timestamp, routing: RoutingResult) -> list[str]:
    if not routing.failures:
        return []
    rows = routing.rows
    names = [f'"{name}"' for name in rows["model"][rows["fallback"]].unique()]
    fallback_clause = f", {format_list(names)} stands in" if names else ""
    return [f"For {format_origin(origin)}{fallback_clause}.", *dict.fromkeys(routing.failures)]


def _find_inactive_series(snapshot: Snapshot) -> list[str]:
    series = snapshot.reported.present_series
    inactive_mask = is_inactive(snapshot, series, snapshot.study.live.silent_after)
    return snapshot.series[series[inactive_mask]].tolist()
