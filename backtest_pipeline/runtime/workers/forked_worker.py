"""A forked worker, for Linux. It starts in milliseconds and shares the parent's data."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

from joblib.externals.loky import reusable_executor

from backtest_pipeline.runtime.workers.job import Job, Watch, call_work
from backtest_pipeline.runtime.workers.process_tree import close_after_fork, kill_process_group
from backtest_pipeline.runtime.workers.request_loop import (
    flush_files,
    initialize_worker,
    run_request,
)
from backtest_pipeline.runtime.workers.resources import get_thread_pools

_IMPORT_TIMEOUT = 30  # seconds

_fork_lock = threading.Lock()  # filelock rejects a fork while another is in progress
_stalled_imports: set[tuple[int, int]] = set()  # such as of a module that itself runs a study


class ForkedWorker:
    """A `Worker` that forks at the first `submit`, and so inherits the job and that watch."""

    def __init__(self, job: Job, *, from_this_thread: bool) -> None:
        self._job, self._from_this_thread = job, from_this_thread
        self._caller_thread = threading.get_ident()
        self.pid = 0

    def submit(self, index: int, watch: Watch | None) -> None:
        if not self.pid and self._from_this_thread:
            self._fork_worker(watch)
        elif not self.pid:
            # The fork of a thread that has used OpenMP deadlocks on the threads that it lacks.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(copy_context().run, self._fork_worker, watch).result()
        self.connection.send(index)

    def release(self) -> None:
        self.stop()

    def stop(self) -> int:
        os.kill(self.pid, signal.SIGKILL)
        kill_process_group(self.pid)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.connection.close()
        self._parent_sentinel.close()
        return status

    def _fork_worker(self, watch: Watch | None) -> None:
        get_thread_pools()  # Cached here, so that forks inherit the result.
        flush_files([sys.stdout, sys.stderr])
        with _fork_lock:
            _wait_for_imports(except_thread=self._caller_thread)
            self.connection, child_connection = multiprocessing.Pipe()
            child_sentinel, self._parent_sentinel = multiprocessing.Pipe(duplex=False)
            close_after_fork(self.connection, self._parent_sentinel)
            # The warning is about locks that other threads hold, which the lines above prevent.
            # The filter is set at each fork because callers, such as pytest, reset the filters.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning, __name__)
            self.pid = os.fork()
            if self.pid:
                child_connection.close()
                child_sentinel.close()
                return
        try:
            os.setsid()
            _kill_group_on_close(child_sentinel)
            gc.freeze()  # Otherwise the collector would touch, and so copy, the parent's objects.
            _serve_job(self._job, watch, child_connection)
        finally:
            os._exit(1)


def _serve_job(job: Job, watch: Watch | None, connection: Connection) -> NoReturn:
    _discard_inherited_pools()
    close_after_fork(connection)
    initialize_worker(connection)
    job.settings.apply()
    while True:
        run_request(partial(call_work, job.work, job.items[connection.recv()], watch))


def _discard_inherited_pools() -> None:
    """They are the parent's children, which a worker can neither wait for nor watch."""
    reusable_executor._executor = None  # Neither library has a public way to do this.
    if forkserver := sys.modules.get("multiprocessing.forkserver"):
        with suppress(OSError, TypeError):  # None if the server never started
            os.close(forkserver._forkserver._forkserver_alive_fd)
        forkserver._forkserver.__init__()


def _wait_for_imports(*, except_thread: int) -> None:
    """A fork deadlocks if it needs a module that another thread was importing."""
    deadline = time.monotonic() + _IMPORT_TIMEOUT
    while pending := {i for i in _find_imports() if i[0] != except_thread} - _stalled_imports:
        if time.monotonic() > deadline:
            _stalled_imports.update(pending)
        time.sleep(0.01)


def _find_imports() -> set[tuple[int, int]]:
    """Return the imports in progress, as (thread, frame) identifiers."""
    return {
        (thread, id(frame))
        for thread, innermost in sys._current_frames().items()
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>"
    }


def _kill_group_on_close(sentinel: Connection) -> None:
    """Have the kernel kill this process group when the parent's end of `sentinel` closes."""
    import fcntl

    fcntl.fcntl(sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if sentinel.poll():
        os._exit(1)
