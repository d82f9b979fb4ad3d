"""Run work in a new interpreter when forks of this one would deadlock on Polars' threads.

Some libraries, such as Prophet, use Polars internally. In the new interpreter only the forks
deserialize the caller's objects, so it starts none of Polars' threads.
"""

import linecache
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from backtest_pipeline.auditing.isolation.polars_threads import (
    find_used_modules,
    has_polars_threads,
    warn_of_deadlock,
)
from backtest_pipeline.config.code.discovery import find_imported_libraries
from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.execution.executor import Progress
from backtest_pipeline.errors import InputError, WorkerDied
from backtest_pipeline.runtime.workers.pool import WorkerFailure, map_in_workers
from backtest_pipeline.runtime.workers.request_loop import report_progress
from backtest_pipeline.runtime.workers.serialization import serialize_work
from backtest_pipeline.runtime.workers.start_method import disable_forks

# These use Polars only if passed its frames, so they skip the seconds that a new interpreter takes.
_POLARS_FREE_LIBRARIES = {"numpy", "pandas", "pyarrow", "scipy", "sklearn", "statsmodels", "joblib"}
_POLARS_FREE_LIBRARIES |= {
    "lightgbm",
    "xgboost",
    "catboost",
    "torch",
    "holidays",
    "duckdb",
    "ruamel",
}


def run_in_fork_safe_process[Outcome](
    study: Study, task: Callable[[Progress | None], Outcome], progress: Progress | None = None
) -> Outcome:
    """Return `task(progress)`, run here if forking is safe, else in a new interpreter."""
    if not has_polars_threads() or _find_used_libraries(study) <= _POLARS_FREE_LIBRARIES:
        return task(progress)
    # Notebook cell sources, for tracebacks. They have no file, so no modification time.
    cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}

    def run_task(_: None) -> tuple[Outcome, list[Any]]:
        linecache.cache.update(cells)
        import_module("polars")  # Once, for all the forks. That starts none of those threads.
        with warnings.catch_warnings(record=True) as caught:
            return task(report_progress), [warning.message for warning in caught]

    try:
        serialize_work(run_task)
    except InputError as error:
        warn_of_deadlock(error)
        return task(progress)
    with disable_forks():
        (response,) = map_in_workers(run_task, [None], on_progress=progress)
    if isinstance(response, WorkerFailure):
        raise WorkerDied("its backtest")
    outcome, messages = response
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return outcome


def _find_used_libraries(study: Study) -> set[str]:
    """Return the libraries that the study's code imports, or whose objects it references."""
    references = {
        reference for model in study.models.values() for reference in model.list_references(study)
    }
    used = find_used_modules(list(study._objects.values()))
    return find_imported_libraries(study, references - study._objects.keys() | used)
