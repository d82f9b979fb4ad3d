"""The worker's side of the protocol: run each request, and send back its outcome."""

import gc
import io
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
from joblib.externals.loky import reusable_executor

from backtest_pipeline.runtime.workers.resources import (
    enable_memory_reuse,
    get_core_count,
    limit_worker_threads,
)

_parent_connections: list[Connection] = []  # the last is this worker's; a fork inherits the others


class MessageKind(Enum):
    """A worker sends pickled (kind, payload) pairs."""

    STARTED = auto()  # start-up is over, so the timeout begins
    ATTACH = auto()  # asks the parent to call `Watch.attach`
    PROGRESS = auto()  # payload: the arguments of `report_progress`
    RESULT = auto()
    ERROR = auto()  # payload: the exception, and its formatted traceback


def _get_sklearn_config() -> dict[str, Any]:
    return sys.modules["sklearn"].get_config() if "sklearn" in sys.modules else {}


def _is_sklearn_configured() -> bool:
    """The configuration is thread-local, so a new thread has the defaults."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_get_sklearn_config).result() != _get_sklearn_config()


@dataclass(frozen=True)
class WorkerSettings:
    """The caller's thread-local settings, which a worker does not inherit."""

    thread_count: int
    run_core_count: int = field(default_factory=get_core_count)
    sklearn_config: dict[str, Any] = field(default_factory=_get_sklearn_config)
    is_sklearn_configured: bool = field(default_factory=_is_sklearn_configured)

    def apply(self) -> None:
        np.random.seed()  # Otherwise unseeded code would draw the same numbers in every fork.
        limit_worker_threads(self.thread_count, self.run_core_count)
        if self.sklearn_config and (self.is_sklearn_configured or "sklearn" in sys.modules):
            import sklearn

            sklearn.set_config(**self.sklearn_config)


def initialize_worker(connection: Connection) -> None:
    """Make this process a worker whose parent is at the other end of `connection`."""
    _parent_connections.append(connection)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # A daemon may not start processes.
    enable_memory_reuse()


def get_parent_connection() -> Connection:
    return _parent_connections[-1]


def send_message(kind: MessageKind, payload: Any = None) -> None:
    get_parent_connection().send((kind, payload))


def report_progress(*arguments: Any) -> None:
    """In a worker, call the `on_progress` of the parent's `map_in_workers` with `arguments`."""
    send_message(MessageKind.PROGRESS, arguments)


def run_request(request: Callable[[], Any]) -> None:
    """Call `request`, and send the parent its result or exception."""
    try:
        message = cloudpickle.dumps((MessageKind.RESULT, request()))
    except Exception as error:
        message = cloudpickle.dumps((MessageKind.ERROR, (error, traceback.format_exc())))
    flush_files([sys.stdout, sys.stderr])
    get_parent_connection().send_bytes(message)


def finalize_call() -> None:
    """Flush files and stop joblib's pool, as Python would at exit, since workers are killed."""
    flush_files([each for each in gc.get_objects() if issubclass(type(each), io.IOBase)])
    if reusable_executor._executor is not None:
        reusable_executor._executor.terminate(kill_workers=True)


def flush_files(files: Iterable[Any]) -> None:
    for file in files:
        with suppress(AttributeError, OSError, ValueError):
            file.flush()
