"""The code location that serves a study, without which the UI cannot re-execute its runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import dagster as dg
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteJobOrigin,
    RemoteRepositoryOrigin,
)

from backtest_pipeline.defs.study_context import StudyContext

CODE_LOCATION = "backtest_pipeline.definitions"  # that of `backtest ui`


@contextmanager
def attach_code_location(
    instance: dg.DagsterInstance, study_context: StudyContext
) -> Iterator[None]:
    """Attach a code location to runs created in the block: `execute_in_process` takes none."""
    origin = RemoteJobOrigin(
        _find_repository_origin(instance, study_context), study_context.job_name
    )
    create = partial(instance.create_run_for_job, remote_job_origin=origin)
    vars(instance)["create_run_for_job"] = create
    try:
        yield
    finally:
        del vars(instance)["create_run_for_job"]


def _find_repository_origin(
    instance: dg.DagsterInstance, study_context: StudyContext
) -> RemoteRepositoryOrigin:
    """Return the repository where a daemon found the study's sensor, else that of `backtest ui`."""
    for state in reversed(instance.all_instigator_state()):
        if state.instigator_name == f"{study_context.name}_alerts":
            return state.origin.repository_origin
    return RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(CODE_LOCATION), "__repository__")
