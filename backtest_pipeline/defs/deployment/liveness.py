"""Detect and fail runs whose process died, so that none stays STARTED forever.

Each process that works on a run holds a file lock named after the run, and deletes it when done.
The operating system releases the lock of a dead process. A tag would not work, since a re-execution
inherits it.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from filelock import FileLock, Timeout

_Status = dg.DagsterRunStatus
_UNFINISHED = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
_START_TIMEOUT, _DAY_SECONDS = 900, 86_400  # seconds


@contextmanager
def hold_run_lock(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Hold a lock for `run_id`. An error keeps the file, since the run's end may not be stored."""
    lock = FileLock(
        _ensure_lock_directory(instance) / f"{run_id}.{uuid.uuid4().hex}", thread_local=False
    )
    with _create_directory_lock(instance):
        lock.acquire()
    try:
        yield
        with _create_directory_lock(instance):
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)
    finally:
        lock.release()


def list_unfinished_runs(
    instance: dg.DagsterInstance, is_study_run: Callable[[dg.DagsterRun], bool]
) -> list[dg.RunRecord]:
    runs_filter = dg.RunsFilter(statuses=[*_UNFINISHED, _Status.QUEUED])
    return [
        record
        for record in instance.get_run_records(runs_filter)
        if is_study_run(record.dagster_run)
    ]


def fail_dead_runs(
    instance: dg.DagsterInstance, is_study_run: Callable[[dg.DagsterRun], bool]
) -> bool:
    """Mark runs whose process died as failed, and return whether there were any."""
    has_dead_runs = False
    for record in list_unfinished_runs(instance, is_study_run):
        run = record.dagster_run
        is_dead = run.status in _UNFINISHED and _is_run_dead(instance, record)
        # It may have ended, and its process with it, since it was listed.
        if is_dead and (latest := instance.get_run_by_id(run.run_id)) and not latest.is_finished:
            instance.report_run_failed(latest, "The run's process died. The next run resumes it.")
            has_dead_runs = True
    with _create_directory_lock(instance):
        for file in _ensure_lock_directory(instance).iterdir():
            if time.time() - file.stat().st_mtime > _DAY_SECONDS and _is_orphaned_lock(
                instance, file
            ):
                file.unlink()
    return has_dead_runs


def _is_run_dead(instance: dg.DagsterInstance, record: dg.RunRecord) -> bool:
    run = record.dagster_run
    with _create_directory_lock(instance):
        if locks := list(_ensure_lock_directory(instance).glob(f"{run.run_id}.*")):
            return all(map(_is_unlocked, locks))
    # No lock: the run has not started, is between steps, or is on another machine, so use the time
    # since its last event. Events have epoch times; a run record's are in the database's time zone.
    latest_events = instance.get_records_for_run(run.run_id, limit=1, ascending=False).records
    if not latest_events:
        return time.time() - record.create_timestamp.timestamp() > _DAY_SECONDS
    idle_seconds = time.time() - latest_events[0].timestamp
    return idle_seconds > (_DAY_SECONDS if run.status == _Status.STARTED else _START_TIMEOUT)


def _is_orphaned_lock(instance: dg.DagsterInstance, file: Path) -> bool:
    run = instance.get_run_by_id(file.stem)
    return (run is None or run.is_finished) and _is_unlocked(file)


def _is_unlocked(file: Path) -> bool:
    try:
        with FileLock(file, blocking=False):
            return True
    except Timeout:
        return False


def _create_directory_lock(instance: dg.DagsterInstance) -> FileLock:
    """Return the lock that guards creating or deleting a run lock, which is briefly unheld."""
    return FileLock(_ensure_lock_directory(instance).with_suffix(".lock"))


def _ensure_lock_directory(instance: dg.DagsterInstance) -> Path:
    directory = Path(instance.root_directory) / "processes"
    directory.mkdir(exist_ok=True)
    return directory
