"""A worker in a new interpreter, for Windows and macOS, and wherever a fork would deadlock.

An interpreter takes seconds to import its libraries. So it returns to an idle pool unless it ran
user code, and a replacement starts in the background as soon as one is taken for user code.
"""

import atexit
import os
import pickle
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.workers.job import Job, Watch, call_work
from backtest_pipeline.runtime.workers.process_tree import ProcessTree, connect_to_parent
from backtest_pipeline.runtime.workers.request_loop import (
    MessageKind,
    WorkerSettings,
    initialize_worker,
    run_request,
    send_message,
)
from backtest_pipeline.runtime.workers.serialization import serialize_work

_IDLE_TIMEOUT = 120  # seconds, after which an idle interpreter exits


class _IdleProcess(NamedTuple):
    process: ProcessTree
    idle_since: float


class _Request(NamedTuple):
    """One call. `context` and `work` are None if the worker already has them."""

    context: _ParentContext | None
    work: bytes | None
    arguments: bytes  # the item and the watch


class _ParentContext(NamedTuple):
    """The state that a fork would inherit, and that may change between jobs."""

    working_directory: Path
    environment: dict[str, str]
    import_path: list[str]
    cpu_affinity: set[int]
    settings: WorkerSettings

    @classmethod
    def capture(cls, settings: WorkerSettings) -> _ParentContext:
        affinity = os.sched_getaffinity(0) if sys.platform == "linux" else set()
        return cls(Path.cwd(), dict(os.environ), list(sys.path), affinity, settings)

    def apply(self) -> None:
        os.chdir(self.working_directory)
        os.environ.clear()
        os.environ.update(self.environment)
        sys.path[:] = self.import_path
        if sys.platform == "linux":
            os.sched_setaffinity(0, self.cpu_affinity)
        self.settings.apply()


_idle_processes: dict[int, list[_IdleProcess]] = defaultdict(list)  # by pid, since forks copy it
_idle_lock = threading.Lock()
_preloaded_modules: dict[str, None] = {__name__: None}
_is_deserializing = False


class SpawnedWorker:
    """A `Worker` that takes an interpreter from the idle pool."""

    def __init__(self, job: Job) -> None:
        if _is_deserializing:
            raise InputError(
                "A module starts an audit or a backtest when it is imported, and each worker "
                'imports it. Move that call under `if __name__ == "__main__":`.'
            )
        add_preloaded_modules(sorted(job.payload.package_modules))
        self._job, self._has_job = job, False
        self._process = _acquire_process()
        self.pid, self.connection = self._process.pid, self._process.connection

    def submit(self, index: int, watch: Watch | None) -> None:
        job = self._job
        request = _Request(None, None, serialize_work((job.items[index], watch)).data)
        if not self._has_job:
            context = _ParentContext.capture(job.settings)
            request, self._has_job = request._replace(context=context, work=job.payload.data), True
        if watch and not watch.allows_reuse:
            start_idle_processes(1)
        with suppress(ConnectionError):  # The pool then reads EOF, and reports the exit status.
            self.connection.send(request)

    def release(self) -> None:
        with suppress(ConnectionError):
            self.connection.send(None)
        with _idle_lock:
            _idle_processes[os.getpid()].insert(0, _IdleProcess(self._process, time.monotonic()))

    def stop(self) -> int:
        return self._process.kill()


def add_preloaded_modules(names: Iterable[str]) -> None:
    """Have each later interpreter import these modules before its first request."""
    _preloaded_modules.update(dict.fromkeys(names))


def start_idle_processes(count: int) -> None:
    """Start interpreters in the background until at least `count` are idle."""
    with _idle_lock:
        idle = _idle_processes[os.getpid()]
        # One that is close to its timeout could exit just as it receives a request.
        expiry = time.monotonic() - _IDLE_TIMEOUT / 2
        for each in [e for e in idle if e.idle_since < expiry or _has_exited(e.process)]:
            idle.remove(each)
            each.process.kill()
        while len(idle) < count:
            idle.append(_IdleProcess(_start_process(), time.monotonic()))


@atexit.register
def stop_idle_processes() -> None:
    with _idle_lock:
        for each in _idle_processes.pop(os.getpid(), []):
            each.process.kill()


def _acquire_process() -> ProcessTree:
    while True:
        start_idle_processes(1)
        with _idle_lock, suppress(IndexError):  # Another thread may have taken it.
            return _idle_processes[os.getpid()].pop(0).process


def _has_exited(process: ProcessTree) -> bool:
    try:
        return process.connection.poll()  # An idle worker sends nothing, so this is EOF.
    except OSError:
        return True


def _start_process() -> ProcessTree:
    code = f"import {__name__} as worker; worker.serve_requests({list(_preloaded_modules)!r})"
    return ProcessTree(code, {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))})


def serve_requests(module_names: list[str]) -> None:
    """The main function of a spawned worker."""
    connection = connect_to_parent()
    initialize_worker(connection)
    import_modules(module_names)
    work: Callable[[Any], Any] | None = None

    def call_request(request: _Request) -> Any:
        global _is_deserializing
        nonlocal work
        if request.context:
            request.context.apply()
        _is_deserializing = True
        try:
            work = pickle.loads(request.work) if request.work else work
            item, watch = pickle.loads(request.arguments)
        finally:
            _is_deserializing = False
        assert work
        send_message(MessageKind.STARTED)
        return call_work(work, item, watch)

    with suppress(EOFError, ConnectionError):
        while work or connection.poll(_IDLE_TIMEOUT):
            if request := connection.recv():
                run_request(partial(call_request, request))
            else:
                work = None
                os.chdir(Path.cwd().anchor)  # Windows cannot delete a working directory.


def import_modules(names: Iterable[str]) -> None:
    for name in names:
        with suppress(Exception):  # The code that needs the module raises the error again.
            import_module(name)
