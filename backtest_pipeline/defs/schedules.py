"""Schedules and sensors of a live study: the run at each origin, source recording, and retries."""

import time
from contextlib import suppress

import dagster as dg
import pandas as pd

from backtest_pipeline.config.live import RECORDING_CRONS
from backtest_pipeline.config.results_directory import open_owned_store
from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.defs.cron import build_cron_schedule
from backtest_pipeline.defs.deployment.liveness import hold_run_lock, list_unfinished_runs
from backtest_pipeline.defs.partitions import (
    build_range_tags,
    get_origins_by_key,
    register_partitions,
)
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.source_loader import list_recorded_sources, record_sources
from backtest_pipeline.serving.issued import IssueStore
from backtest_pipeline.storage.store import Store

_LAST_ORIGIN_TAG = "backtest/up_to"
_INITIAL_BACKOFF, _MAX_BACKOFF = 120, 6 * 3600  # seconds
_SCHEDULE_RUNNING = dg.DefaultScheduleStatus.RUNNING


def build_live_definitions(study_context: StudyContext) -> dg.Definitions:
    @dg.schedule(
        name=f"{study_context.name}_schedule",
        job_name=study_context.job_name,
        default_status=_SCHEDULE_RUNNING,
        description="Runs the new origin, and any that were missed.",
        **build_cron_schedule(study_context.study).to_schedule_options(),
    )
    def at_each_origin(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        keys = list_pending_partitions(context.instance, study_context)
        return _build_run_request(keys) if keys else dg.SkipReason("Every origin is done.")

    @dg.sensor(
        name=f"{study_context.name}_catch_up",
        job_name=study_context.job_name,
        minimum_interval_seconds=60,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Tries again, at growing intervals, after a run failed or never began.",
    )
    def catch_up(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        instance = context.instance
        keys = list_pending_partitions(instance, study_context)
        if not keys or list_unfinished_runs(instance, study_context.is_study_run):
            context.update_cursor("")
            return dg.SkipReason("Every origin is done, or a run is under way.")
        attempt_count = instance.get_runs_count(
            dg.RunsFilter(job_name=study_context.job_name, tags={_LAST_ORIGIN_TAG: keys[-1]})
        )
        if not (attempt_count or IssueStore(Store(study_context.output_directory)).list_keys()):
            return dg.SkipReason("The study has not gone live yet.")
        # Always wait before the first retry, so that the schedule can start the run.
        context.update_cursor(context.cursor or str(time.time()))
        if time.time() - float(str(context.cursor)) < min(
            _INITIAL_BACKOFF * 2**attempt_count, _MAX_BACKOFF
        ):
            return dg.SkipReason(f"{keys[-1]} is not done. It will be tried again.")
        context.update_cursor("")
        return _build_run_request(keys)

    return dg.Definitions(schedules=[at_each_origin], sensors=[catch_up])


def list_pending_partitions(instance: dg.DagsterInstance, study_context: StudyContext) -> list[str]:
    """Return the partition keys from the first that is not scored or not issued, to the latest."""
    register_partitions(instance, study_context.study, study_context.partitions)
    keys = list(get_origins_by_key(study_context.study))
    done = instance.get_materialized_partitions(study_context.build_asset_key("scores"))
    # A failed tick sends no alert. The run hits the same error, and alerts.
    with suppress(InputError):
        pending_origins = IssueStore(Store(study_context.output_directory)).list_pending_origins(
            study_context.study, pd.Timestamp.now(tz="UTC")
        )
        done -= {format_origin_key(origin) for origin in pending_origins}
    return next((keys[index:] for index, key in enumerate(keys) if key not in done), [])


def _build_run_request(keys: list[str]) -> dg.RunRequest:
    if len(keys) == 1:
        return dg.RunRequest(partition_key=keys[0], tags={_LAST_ORIGIN_TAG: keys[-1]})
    return dg.RunRequest(tags=build_range_tags(keys[0], keys[-1]) | {_LAST_ORIGIN_TAG: keys[-1]})


def build_recording_definitions(study_context: StudyContext) -> dg.Definitions:
    """Return the job and schedule that record sources strictly before each origin."""
    study, live = study_context.study, study_context.study.live
    if not (study.origins.is_live and list_recorded_sources(study)):
        return dg.Definitions()

    @dg.op(name=f"{study_context.name}_record_sources")
    def record(context: dg.OpExecutionContext) -> None:
        try:
            with hold_run_lock(context.instance, context.run.run_id):
                versions = record_sources(
                    study, open_owned_store(study, study_context.output_directory)
                )
        except InputError as error:
            raise dg.Failure(str(error), allow_retries=False) from error
        for name, count in versions.items():
            key = study_context.build_asset_key("raw", name)
            context.log_event(dg.AssetObservation(key, metadata={"versions recorded": count}))

    @dg.job(name=study_context.recording_job_name, executor_def=dg.in_process_executor)
    def job() -> None:
        """Archive what has changed in the sources, with the time."""
        record()

    periodic_crons = [RECORDING_CRONS[live.record_every.seconds]] if live.record_every else []
    schedule = dg.ScheduleDefinition(
        name=f"{study_context.name}_recording",
        job=job,
        default_status=_SCHEDULE_RUNNING,
        **build_cron_schedule(study, live.record_before.seconds).to_schedule_options(
            *periodic_crons
        ),
    )
    return dg.Definitions(jobs=[job], schedules=[schedule])
