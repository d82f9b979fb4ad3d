"""Run tasks on this machine's cores, or on a Dask cluster."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Self

import pandas as pd

from backtest_pipeline.auditing.isolation.watch import CallWatch
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.execution.cluster import Cluster
from backtest_pipeline.engine.execution.memory import MemoryEstimate
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.dependencies import EMPTY_ACCESS_LOG, AccessLog
from backtest_pipeline.runtime.workers.pool import map_in_parallel, map_in_workers
from backtest_pipeline.runtime.workers.resources import get_core_count, get_free_memory, limit_cores

Progress = Callable[[str, int, int], None]  # the stage, the completed count and the total count


class Task(NamedTuple):
    origin: pd.Timestamp
    model: str = ""
    detail: Any = None
    call_count: int = 1  # each has the model's `timeout`


type Work[Outcome] = Callable[[Folds, Task], Outcome]


class Executor:
    """A context manager that calls `work(folds, task)` in workers, and returns only its outcome.

    `portable` tasks go to the Dask cluster, if there is one.
    """

    def __init__(
        self, workers: int | None = None, dask: str | None = None, progress: Progress | None = None
    ) -> None:
        self._workers, self._dask, self._progress = workers, dask, progress
        self._resources, self._clusters = ExitStack(), dict[Folds, Cluster]()
        self._max_workers: int | None = None  # set by `limit_workers_to_memory`

    def __enter__(self) -> Self:
        self._resources.enter_context(limit_cores(self._workers))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def copy_for_worker(self) -> Executor:
        """Return a copy of the settings, without this process's connections and terminal."""
        return Executor(self._workers, self._dask)

    def limit_workers_to_memory(self, memory: MemoryEstimate) -> None:
        """Fit the worker count to the free memory, unless it was set. Raise if none fits."""
        free = get_free_memory()
        if memory.results + (0 if self._dask else memory.worker) > 2 * free:
            raise InputError(
                f"This run needs about {memory.compute_total(1) / 1e9:,.1f} GB of memory with one "
                f"worker, and {(free + memory.data) / 1e9:,.1f} GB is available. Lower "
                "`training.max_rows`, or keep fewer origins, models or series. "
                "`backtest plan` shows the estimate."
            )
        self._max_workers = self._workers or memory.count_workers(free)

    @property
    def is_local(self) -> bool:
        """Whether workers start from the objects that this process holds."""
        return not self._dask

    def count_workers(self, folds: Folds) -> int:
        """Return how many fits run concurrently."""
        return (
            self._get_cluster(folds).count_threads()
            if self._dask
            else min(self._max_workers or get_core_count(), get_core_count())
        )

    def map_tasks[Outcome](
        self,
        stage: str,
        work: Work[Outcome],
        folds: Folds,
        tasks: Sequence[Task],
        portable: bool = False,
        serial: bool = False,
    ) -> Iterator[Outcome]:
        """Yield the outcome of each task in order. For this package's own code."""
        outcomes: Iterable[Outcome]
        if tasks and portable and self._dask:
            outcomes = self._get_cluster(folds).map_tasks(work, tasks, _get_task_name)
        elif serial:
            outcomes = (work(folds, task) for task in tasks)
        else:
            outcomes = map_in_parallel(
                partial(work, folds), tasks, _get_task_name, self._max_workers
            )
        return self.track_progress(stage, outcomes, len(tasks))

    def map_isolated(
        self,
        stage: str,
        work: Work,
        folds: Folds,
        tasks: Sequence[Task],
        portable: bool = False,
        rollback_writes: bool = False,
    ) -> Iterator[tuple[Task, Any, AccessLog]]:
        """Yield (task, outcome, access log) for model code. An outcome may be a `WorkerFailure`."""
        if tasks and portable and self._dask:
            outcomes = self._get_cluster(folds).map_tasks(
                partial(_run_single_isolated, work), tasks, _get_task_name
            )
            results = (
                (task, result, access_log)
                for task, (result, access_log) in zip(tasks, outcomes, strict=True)
            )
            return self.track_progress(stage, results, len(tasks))
        return self.track_progress(
            stage, _run_isolated(work, folds, tasks, rollback_writes, self._max_workers), len(tasks)
        )

    def track_progress[Outcome](
        self, stage: str, outcomes: Iterable[Outcome], total: int
    ) -> Iterator[Outcome]:
        progress = self._progress if total and stage else None
        if progress:
            progress(stage, 0, total)
        for done_count, outcome in enumerate(outcomes, 1):
            if progress:
                progress(stage, done_count, total)
            yield outcome

    def _get_cluster(self, folds: Folds) -> Cluster:
        if folds not in self._clusters:
            self._clusters[folds] = Cluster(str(self._dask), folds, self._resources)
        return self._clusters[folds]


def _run_isolated(
    work: Work,
    folds: Folds,
    tasks: Sequence[Task],
    rollback_writes: bool = False,
    max_workers: int | None = None,
) -> Iterator[tuple[Task, Any, AccessLog]]:
    models = folds.forecasters

    def get_timeout(task: Task) -> float:
        return models[task.model].settings.get_timeout_seconds() * task.call_count

    def create_watch(task: Task) -> CallWatch:
        return CallWatch(folds.get_access_policy(models[task.model]), rollback_writes)

    def run_watched(batch: list[Task], serial: bool) -> Iterator[tuple[Task, Any, AccessLog]]:
        outcomes = map_in_workers(
            partial(work, folds), batch, get_timeout, create_watch, 1 if serial else max_workers
        )
        return (
            (task, result, access_log)
            for task, (result, access_log) in zip(batch, outcomes, strict=True)
        )

    by_limit: dict[int | None, list[Task]] = defaultdict(list)
    for task in (task for task in tasks if not models[task.model].is_external):
        by_limit[models[task.model].settings.get_max_workers() or max_workers].append(task)
    for limit, builtin_tasks in by_limit.items():
        outcomes = map_in_workers(
            partial(work, folds), builtin_tasks, get_timeout, max_workers=limit
        )
        for task, outcome in zip(builtin_tasks, outcomes, strict=True):
            yield task, outcome, EMPTY_ACCESS_LOG
    # Concurrent calls of user code could write to one file. The first call detects that.
    external_tasks = [task for task in tasks if models[task.model].is_external]
    first_indices = {
        models[external_tasks[n].model].identity.code: n
        for n in reversed(range(len(external_tasks)))
    }
    first_indices.pop(frozenset(), None)
    may_conflict = False
    for task, outcome, access_log in run_watched(
        [external_tasks[n] for n in first_indices.values()], serial=True
    ):
        may_conflict |= access_log.may_conflict
        yield task, outcome, access_log
    yield from run_watched(
        [t for n, t in enumerate(external_tasks) if n not in first_indices.values()], may_conflict
    )


def _run_single_isolated(work: Work, folds: Folds, task: Task) -> tuple[Any, AccessLog]:
    with suppress(Exception):  # The forecast raises the same error, and records it.
        folds.forecasters[task.model].preload_resources()
    ((_, outcome, access_log),) = _run_isolated(work, folds, [task])
    return outcome, access_log


def _get_task_name(task: Task) -> str:
    return f"origin {format_origin(task.origin)}"
