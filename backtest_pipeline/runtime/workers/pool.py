"""Map a function over items in worker processes."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from backtest_pipeline.errors import WorkerDied
from backtest_pipeline.runtime.workers import spawned_worker
from backtest_pipeline.runtime.workers.forked_worker import ForkedWorker
from backtest_pipeline.runtime.workers.job import Job, Watch, Worker
from backtest_pipeline.runtime.workers.request_loop import MessageKind, WorkerSettings
from backtest_pipeline.runtime.workers.resources import get_core_count
from backtest_pipeline.runtime.workers.start_method import can_fork, should_fork

_START_TIMEOUT = 600  # seconds for a spawned worker to import and deserialize its work
_POLL_INTERVAL = 1  # seconds; on Windows, a wait does not return for the run's deadline


@dataclass(frozen=True)
class WorkerFailure:
    """The outcome of a call that ended its process or timed out."""

    cause: str  # such as "did not finish within 60 seconds"


def map_in_parallel[Item, Outcome](
    work: Callable[[Item], Outcome],
    items: Sequence[Item],
    get_name: Callable[[Item], str] = str,
    max_workers: int | None = None,
) -> Iterator[Outcome]:
    """Yield `work(item)` in order. For this package's code, which may also run in this process.

    Raises `WorkerDied` with `get_name(item)` if a worker exits.
    """
    if min(max_workers or get_core_count(), get_core_count(), len(items)) < 2:
        yield from map(work, items)
        return
    for item, outcome in zip(
        items, map_in_workers(work, items, max_workers=max_workers), strict=True
    ):
        if isinstance(outcome, WorkerFailure):
            raise WorkerDied(get_name(item))
        yield outcome


def map_in_workers[Item](
    work: Callable[[Item], Any],
    items: Sequence[Item],
    get_timeout: Callable[[Item], float] = lambda _: math.inf,
    create_watch: Callable[[Item], Watch] | None = None,
    max_workers: int | None = None,
    *,
    from_this_thread: bool = False,
    on_progress: Callable[..., None] | None = None,
) -> Iterator[Any]:
    """Yield `work(item)` in order, always from a worker: a `WorkerFailure` on exit or timeout.

    Args:
        get_timeout: returns the seconds that an item's call may take.
        create_watch: returns the `Watch` for an item's call.
        max_workers: the maximum number of workers.
        from_this_thread: fork from the calling thread, for objects that are bound to it.
        on_progress: receives the arguments of `report_progress`.
    """
    worker_count = max(min(max_workers or get_core_count(), get_core_count(), len(items)), 1)
    job = Job(work, items, WorkerSettings(get_core_count() // worker_count))
    idle_workers: list[Worker] = []
    running: list[_Call] = []
    outcomes: dict[int, Any] = {}
    next_index = 0

    def create_worker() -> Worker:
        if should_fork():
            return ForkedWorker(job, from_this_thread=from_this_thread)
        worker = spawned_worker.SpawnedWorker(job)
        # `submit` blocks until the worker has started, so the other workers start now.
        spawned_worker.start_idle_processes(worker_count - next_index - 1)
        return worker

    try:
        for index in range(len(items)):
            while index not in outcomes:
                for call in _wait_for_calls(running):
                    running.remove(call)
                    outcomes[call.index] = call.finish(idle_workers)
                while next_index < len(items) and len(running) < worker_count:
                    item = items[next_index]
                    worker = idle_workers.pop() if idle_workers else create_worker()
                    running.append(_Call(worker, next_index, get_timeout(item), on_progress))
                    running[-1].start(create_watch(item) if create_watch else None)
                    next_index += 1
            if not running:  # The caller may never exhaust the iterator.
                _release_workers(idle_workers)
            yield outcomes.pop(index)
    finally:
        for call in running:
            call.cancel()
        _release_workers(idle_workers)


def preload_modules(names: Iterable[str]) -> None:
    """Import these library modules ahead of time, so that later workers need not."""
    if can_fork():
        spawned_worker.import_modules(names := list(names))
    if not should_fork():
        # Submodules come with their package, and a command line has a limited length.
        packages = (".".join(name.split(".")[:2]) for name in names)
        spawned_worker.add_preloaded_modules(name for name in packages if "._" not in name)


def _release_workers(workers: list[Worker]) -> None:
    while workers:
        workers.pop().release()


class _Call:
    """One item's call in a worker, from its submission to its outcome."""

    def __init__(
        self, worker: Worker, index: int, timeout: float, on_progress: Callable[..., None] | None
    ) -> None:
        self.worker, self.index = worker, index
        self._timeout, self._on_progress = timeout, on_progress
        self.deadline = time.monotonic() + timeout + (0 if should_fork() else _START_TIMEOUT)
        self.watch: Watch | None = None
        self.watch_listener: Any = None
        self._final_message: tuple[MessageKind, Any] | None = None
        self._has_exited = False

    @property
    def is_done(self) -> bool:
        return bool(self._final_message) or self._has_exited or self.deadline <= time.monotonic()

    def start(self, watch: Watch | None) -> None:
        self.watch = watch
        self.worker.submit(self.index, watch)

    def receive_message(self) -> None:
        try:
            kind, payload = self.worker.connection.recv()
        except EOFError, OSError:
            self._has_exited = True
            return
        if kind is MessageKind.STARTED:
            self.deadline = time.monotonic() + self._timeout
        elif kind is MessageKind.ATTACH and self.watch:
            self.watch_listener = self.watch.attach(self.worker.pid, self.worker.connection)
        elif kind is not MessageKind.PROGRESS:
            self._final_message = kind, payload
        elif self._on_progress:
            self._on_progress(*payload)

    def finish(self, idle_workers: list[Worker]) -> Any:
        """Return the outcome or raise the call's exception. A reusable worker becomes idle."""
        if self._final_message is None:
            status = self.worker.stop()
            cause = f"did not finish within {self._timeout:.4g} seconds"
            return self._finish_watch(
                WorkerFailure(_describe_exit(status) if self._has_exited else cause)
            )
        kind, payload = self._final_message
        if kind is MessageKind.ERROR:
            self.cancel()
            error, remote_traceback = payload
            error.add_note(f"In a worker:\n{remote_traceback}")
            raise error
        # A fork cannot receive the watch for another call.
        if self.watch and (isinstance(self.worker, ForkedWorker) or not self.watch.allows_reuse):
            self.worker.stop()
        else:
            idle_workers.append(self.worker)
        return self._finish_watch(payload)

    def cancel(self) -> None:
        if self.worker.pid:  # 0 if the fork failed
            self.worker.stop()
        self._finish_watch(WorkerFailure("was interrupted"))

    def _finish_watch(self, outcome: Any) -> Any:
        return self.watch.finish(outcome) if self.watch else outcome


def _describe_exit(status: int) -> str:
    if status == -9:
        return "ended its process (signal 9), as when memory runs out"
    return f"ended its process ({f'signal {-status}' if status < 0 else f'exit status {status}'})"


def _wait_for_calls(calls: list[_Call]) -> list[_Call]:
    """Serve messages and watches until some of `calls` are done, and return those."""
    while calls:
        remaining = min(call.deadline for call in calls) - time.monotonic()
        waitables = [call.worker.connection for call in calls]
        waitables += [call.watch_listener for call in calls if call.watch_listener]
        ready = wait(waitables, min(max(remaining, 0), _POLL_INTERVAL))
        for call in calls:
            if call.watch and call.watch_listener in ready:
                call.watch.serve()
            if call.worker.connection in ready:
                call.receive_message()
        if done := [call for call in calls if call.is_done]:
            return done
    return []
