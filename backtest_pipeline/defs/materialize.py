"""A whole study as one Dagster run, in this process."""

import sqlite3
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from dagster._core.errors import DagsterAssetCheckFailedError
from sqlalchemy.exc import DBAPIError

from backtest_pipeline.defs.alerting import INTERACTIVE_TAG, send_alerts
from backtest_pipeline.defs.deployment.event_log import cache_event_log_connections
from backtest_pipeline.defs.deployment.instance import (
    open_instance,
    prepare_instance,
    resolve_dagster_home,
)
from backtest_pipeline.defs.deployment.liveness import fail_dead_runs, hold_run_lock
from backtest_pipeline.defs.deployment.location import attach_code_location
from backtest_pipeline.defs.early_issue import AlertDeliveryError, issue_before_dagster
from backtest_pipeline.defs.factory import build_backtest_definitions, suppress_preview_warnings
from backtest_pipeline.defs.partitions import (
    build_range_tags,
    get_origins_by_key,
    register_partitions,
)
from backtest_pipeline.defs.schedules import list_pending_partitions
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.errors import InputError, describe_error, format_cause
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.launch.approval import get_locked_holdout_start
from backtest_pipeline.models.editions import get_edition
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.run import Run
from backtest_pipeline.storage.store import compute_fingerprint

_QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_STUDY_STATE_TAG = "backtest/study"


def materialize_study(run: Run) -> Result:
    """Run every asset and check. A live study also issues its forecast, and sends its alerts."""
    assert run.store
    if not get_origins_by_key(run.study):
        run.load_sources()  # Resolves the dates of `last`, or raises if no origin is due.
    study, output_directory = run.study, run.store.out
    study_context, home = (
        StudyContext(study, output_directory, run),
        resolve_dagster_home(output_directory),
    )
    with issue_before_dagster(run), _open_study_instance(home, study_context) as instance:
        if fail_dead_runs(instance, study_context.is_study_run):
            run.store.remove_temporary_files()
        try:
            _execute_job(instance, study_context)
        finally:
            if study.origins.is_live:
                _send_alerts(instance, study_context)
    return run.result or run.build_report()


def _send_alerts(instance: dg.DagsterInstance, study_context: StudyContext) -> None:
    try:
        if problems := send_alerts(instance, study_context):
            print(problems, file=sys.stderr)
    except (InputError, OSError) as error:  # such as a full disk
        raise AlertDeliveryError(format_cause(error)) from None


@contextmanager
def _open_study_instance(home: Path, study_context: StudyContext) -> Iterator[dg.DagsterInstance]:
    instance = None
    try:
        prepare_instance(home, study_context.study, study_context.output_directory)
        with open_instance(home, is_interactive=True) as instance:
            yield instance
    except Exception as error:
        if instance is not None and not isinstance(error, DBAPIError | sqlite3.Error):
            raise
        cause = describe_error(getattr(error, "orig", None) or error)
        raise AlertDeliveryError(
            f"{home}: Dagster cannot use its database ({cause}). No result is lost. See that it "
            "is up and that its disk has room or, if it is damaged, move it away. Then run again."
        ) from None


def _execute_job(instance: dg.DagsterInstance, study_context: StudyContext) -> None:
    with suppress_preview_warnings():
        job = build_backtest_definitions(study_context).resolve_job_def(study_context.job_name)
    register_partitions(instance, study_context.study, study_context.partitions)
    keys = list(get_origins_by_key(study_context.study))
    if study_context.study.origins.is_live:
        tags = {_STUDY_STATE_TAG: _compute_study_state(study_context)}
        if tags[_STUDY_STATE_TAG] == _fetch_last_study_state(instance, study_context):
            keys = list_pending_partitions(instance, study_context) or keys[-1:]
    else:
        tags = {INTERACTIVE_TAG: "true"}
    tags |= build_range_tags(keys[0], keys[-1])
    run_id = str(uuid.uuid4())
    try:
        with (
            cache_event_log_connections(instance),
            hold_run_lock(instance, run_id),
            attach_code_location(instance, study_context),
        ):
            job.execute_in_process(_QUIET_RUN_CONFIG, instance, tags=tags, run_id=run_id)
    except dg.Failure as failure:
        raise failure.__cause__ or failure from None
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    except DagsterAssetCheckFailedError:
        pass  # A blocking check stopped the run; the report gives the reason.


def _compute_study_state(study_context: StudyContext) -> str:
    """Return a fingerprint of the study. While it is unchanged, earlier partitions stay valid."""
    study = study_context.study
    try:
        models = [build_identity(study, name).digest for name in study.models]
        return compute_fingerprint(
            study.model_dump(),
            models,
            get_locked_holdout_start(study),
            study_context.audit,
            get_edition(),
        )
    except InputError, OSError:  # The run reports the error.
        return "unknown"


def _fetch_last_study_state(
    instance: dg.DagsterInstance, study_context: StudyContext
) -> str | None:
    """Return the study state tag of the last successful run, or None."""
    states = [value for _, values in instance.get_run_tags([_STUDY_STATE_TAG]) for value in values]
    statuses = [dg.DagsterRunStatus.SUCCESS]
    runs_filter = dg.RunsFilter(
        job_name=study_context.job_name, statuses=statuses, tags={_STUDY_STATE_TAG: states}
    )
    runs = instance.get_runs(runs_filter, limit=1) if states else []
    return runs[0].tags[_STUDY_STATE_TAG] if runs else None
