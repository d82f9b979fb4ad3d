"""Sensors that turn finished Dagster runs into alerts."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dagster as dg
import pandas as pd

from backtest_pipeline.alerts.direct import build_startup_outcome
from backtest_pipeline.alerts.outbox import (
    CheckOutcome,
    Outbox,
    deliver_alerts,
    format_current_utc_minute,
    open_outbox,
)
from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.defs.checks import AUDIT_CHECKS
from backtest_pipeline.defs.deployment import liveness
from backtest_pipeline.defs.deployment.instance import read_ui_address
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.storage.store import Store, compute_fingerprint

INTERACTIVE_TAG = "backtest/attended"  # a user saw the result in a terminal

_RUN_END_EVENTS: list[Any] = [dg.DagsterEventType.RUN_SUCCESS, dg.DagsterEventType.RUN_FAILURE]
_OVERLAP_SECONDS = 600  # A run may be committed after one that ended later.
_PAGE_SIZE = 500
# These checks describe the whole study, so they do not alert again at each origin.
_STUDY_LEVEL_CHECKS = ("not_too_good", "within_backtest_range")
# These warnings never alert: past stale data cannot be fixed, and `complete` reports unaudited
# models.
_SUPPRESSED_WARNINGS = ("fresh", *AUDIT_CHECKS)


def build_alert_sensor(study_context: StudyContext) -> dg.SensorDefinition:
    def evaluate_tick(instance: dg.DagsterInstance) -> str:
        liveness.fail_dead_runs(instance, study_context.is_study_run)
        return send_alerts(instance, study_context, back_off=True) or "No alert is waiting."

    description = "Sends one message for each run or backfill in which something newly failed."
    return _build_sensor(study_context.name, description, evaluate_tick)


def build_load_failure_sensor(
    name: str, output_directory: Path, reason: str
) -> dg.SensorDefinition:
    """Return the alert sensor for a study that fails to load with `reason`."""

    def evaluate_tick(instance: dg.DagsterInstance) -> str:
        with open_outbox(store := Store(output_directory)) as outbox:
            outbox.record_outcomes(
                output_directory.name,
                [_build_load_outcome(reason)],
                f"{_get_ui_address(instance)}/deployment/locations",
            )
        return "\n".join([reason, *deliver_alerts(store, back_off=True)])

    return _build_sensor(name, "Sends one message that the study does not load.", evaluate_tick)


def _build_sensor(
    name: str, description: str, evaluate_tick: Callable[[dg.DagsterInstance], str]
) -> dg.SensorDefinition:
    # Not a run status sensor, which advances its cursor even when the receiver is down.
    @dg.sensor(
        name=f"{name}_alerts",
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description=description,
    )
    def alerts(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        return dg.SkipReason(evaluate_tick(context.instance))

    return alerts


def send_alerts(
    instance: dg.DagsterInstance, study_context: StudyContext, back_off: bool = False
) -> str:
    """Queue and send alerts for finished runs, and return any delivery problems as text."""
    store = Store(study_context.output_directory)
    with open_outbox(store) as outbox:
        outbox.record_outcomes(
            study_context.study.name, [_build_load_outcome(None), build_startup_outcome(None)], ""
        )
        _record_finished_runs(instance, study_context, outbox)
    return "\n".join(deliver_alerts(store, back_off))


def _build_load_outcome(reason: str | None) -> CheckOutcome:
    return CheckOutcome(
        "study file", "loading the study", format_current_utc_minute(), reason, str(reason)
    )


def _get_ui_address(instance: dg.DagsterInstance) -> str:
    return read_ui_address(Path(instance.root_directory))


def _record_finished_runs(
    instance: dg.DagsterInstance, study_context: StudyContext, outbox: Outbox
) -> None:
    end_times = _fetch_run_end_times(instance, max(outbox.read_until - _OVERLAP_SECONDS, 0.0))
    groups: dict[str, list[dg.RunRecord]] = {}
    for run_id in sorted(end_times.keys() - outbox.read.keys(), key=end_times.__getitem__):
        record = instance.get_run_record_by_id(run_id)
        if (
            record
            and study_context.is_study_run(run := record.dagster_run)
            and not _is_interactive_run(run)
        ):
            backfill = run.tags.get("dagster/backfill")
            page = f"runs/b/{backfill}" if backfill else f"runs/{run_id}"
            groups.setdefault(page, []).append(record)
    deferred_end_times: list[float] = []
    for page, records in groups.items():
        if _is_backfill_running(instance, records[0].dagster_run):
            deferred_end_times += [end_times.pop(record.dagster_run.run_id) for record in records]
            continue
        outcomes = [
            outcome
            for record in records
            for outcome in _iter_run_outcomes(instance, study_context, record)
        ]
        outbox.record_outcomes(
            study_context.study.name, outcomes, f"{_get_ui_address(instance)}/{page}"
        )
    outbox.read |= end_times
    outbox.read_until = min(
        [*deferred_end_times, max(outbox.read.values(), default=outbox.read_until)]
    )
    outbox.read = {
        run: end_time
        for run, end_time in outbox.read.items()
        if end_time > outbox.read_until - 2 * _OVERLAP_SECONDS
    }


def _fetch_run_end_times(instance: dg.DagsterInstance, since: float) -> dict[str, float]:
    """Return end times by run id, from events, since run records use the database's time zone."""
    end_times: dict[str, float] = {}
    for event_type in _RUN_END_EVENTS:
        records_filter, cursor, has_more = (
            dg.RunStatusChangeRecordsFilter(event_type, after_timestamp=since),
            None,
            True,
        )
        while has_more:
            page = instance.fetch_run_status_changes(records_filter, _PAGE_SIZE, cursor)
            end_times |= {record.run_id: record.timestamp for record in page.records}
            cursor, has_more = page.cursor, page.has_more
    return end_times


def _is_interactive_run(run: dg.DagsterRun) -> bool:
    # A re-execution inherits the tag.
    return INTERACTIVE_TAG in run.tags and run.parent_run_id is None


def _is_backfill_running(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    backfill = (name := run.tags.get("dagster/backfill")) and instance.get_backfill(name)
    return bool(backfill and backfill.status.name in ("REQUESTED", "CANCELING", "FAILING"))


def _iter_run_outcomes(
    instance: dg.DagsterInstance, study_context: StudyContext, record: dg.RunRecord
) -> Iterator[CheckOutcome]:
    run, event_type_enum = record.dagster_run, dg.DagsterEventType
    event_types = {
        event_type_enum.ASSET_CHECK_EVALUATION,
        event_type_enum.STEP_FAILURE,
        event_type_enum.RUN_FAILURE,
    }
    entries = instance.get_records_for_run(run.run_id, of_type=event_types).records
    events = [entry.event_log_entry.get_dagster_event() for entry in entries]
    origin = _get_run_origin(study_context, record)
    evaluations = [event.asset_check_evaluation_data for event in events if not event.is_failure]
    partitioned_checks = {
        evaluation.asset_check_key for evaluation in evaluations if evaluation.partition
    }
    for evaluation in evaluations:
        is_range_summary = (
            evaluation.asset_check_key in partitioned_checks and not evaluation.partition
        )
        if evaluation.asset_key.path[0] == study_context.name and not is_range_summary:
            yield from _iter_check_outcomes(evaluation, origin, _get_ui_address(instance))
    # A blocking check that stopped the run has already reported the reason.
    is_blocked = any(evaluation.blocking and not evaluation.passed for evaluation in evaluations)
    causes = [_describe_failure(event) for event in events if event.is_failure and not is_blocked]
    finding = causes[0] if causes else None
    yield CheckOutcome(
        f"run of {run.job_name}", "the run", origin, finding, compute_fingerprint(origin, finding)
    )


def _iter_check_outcomes(
    check: dg.AssetCheckEvaluation, run_origin: str, address: str
) -> Iterator[CheckOutcome]:
    name, asset = check.check_name, "/".join(check.asset_key.path[1:])
    metadata = {key: str(value.value) for key, value in check.metadata.items()}
    finding = None if check.passed else metadata.get("finding", "")
    if name in _SUPPRESSED_WARNINGS and check.severity == dg.AssetCheckSeverity.WARN:
        return
    origin, heading = check.partition or run_origin, (finding or "").partition("\n")[0]
    if name in _STUDY_LEVEL_CHECKS:
        subject, signature_text = f"{asset} {name}", heading.partition(":")[0]
    elif check.partition:
        subject, signature_text = (
            f"{asset} {name} {origin}",
            metadata.get("source", "") + metadata.get("model", ""),
        )
    else:
        subject, signature_text = f"{asset} {name}", origin + heading
    link = f"{address}/assets/{check.asset_key.to_user_string()}?view=checks&checkDetail={name}"
    yield CheckOutcome(
        subject, f"{name} on {asset}", origin, finding, compute_fingerprint(signature_text), link
    )


def _describe_failure(event: dg.DagsterEvent) -> str:
    error = getattr(event.event_specific_data, "error", None)
    if error is None:
        return event.message or "It gave no reason."
    if error.cls_name == "Failure":  # This package wrote the message for users.
        return error.message.partition(": ")[2].strip()
    return (error.cause or error).message.strip()  # Dagster wraps what an asset raises.


def _get_run_origin(study_context: StudyContext, record: dg.RunRecord) -> str:
    """Return the run's last partition key or, if it has none, the latest origin at its start."""
    tags, study = record.dagster_run.tags, study_context.study
    if key := tags.get("dagster/partition") or tags.get("dagster/asset_partition_range_end"):
        return key
    started_at = pd.Timestamp(
        record.start_time or record.end_time or time.time(), unit="s", tz="UTC"
    )
    due = study.origins.list_until(started_at, study.timezone)
    return format_origin_key(due[-1]) if due else "no origin yet"
