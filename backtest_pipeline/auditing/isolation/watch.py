"""Watch one call of a model's code in a worker: through seccomp, or else through Python hooks."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from joblib import cpu_count

from backtest_pipeline.auditing.isolation.access_log import (
    FileAccessPolicy,
    HookRecord,
    build_access_log,
)
from backtest_pipeline.runtime.child_audit import ChildWatch, current_child_watch
from backtest_pipeline.runtime.dependencies import AccessLog
from backtest_pipeline.runtime.installation import (
    WELL_KNOWN_LIBRARIES,
    get_module_file,
    get_user_modules,
    is_installed,
    is_user_file,
)
from backtest_pipeline.runtime.tracing import seccomp
from backtest_pipeline.runtime.tracing.access_hooks import (
    FILE_EVENTS,
    guard_event_handler,
    install_access_hooks,
)
from backtest_pipeline.runtime.tracing.file_log import FileLog
from backtest_pipeline.runtime.workers.pool import WorkerFailure, preload_modules
from backtest_pipeline.runtime.workers.request_loop import finalize_call


@dataclass
class _EventSink:
    """Receives the hooks' events for the call that is running in this worker."""

    log: FileLog | None  # None where the parent logs files, through seccomp
    record: HookRecord = field(default_factory=HookRecord)
    is_starting_child: bool = False

    def add_event(self, kind: str, *arguments: Any) -> None:
        record = self.record
        if kind in FILE_EVENTS:
            if self.log and not record.is_library_file(arguments[0]):
                self.log.add_event(kind, *arguments)
        elif kind == "variable":
            name, caller_file = arguments
            record.variables.add(name)
            if (
                caller_file
                and is_user_file(caller_file)
                and not record.is_library_file(caller_file)
            ):
                record.user_variables.add(name)
        elif kind == "list" and not record.is_library_file(arguments[0]):
            record.listed_directories.add(arguments[0])
        elif kind == "use" and not record.is_library_file(arguments[0]):
            record.used_files.add(arguments[0])
        elif kind == "execute":
            record.programs.add(arguments[0])
        elif kind == "module" and not record.is_library_file(arguments[1]):
            record.module_files[arguments[0]] = arguments[1]


_sink: _EventSink | None = None


def forward_access_event(kind: str, *arguments: Any) -> None:
    """Add an event of `access_hooks`, or `("module", name, file)`, to the running call's record."""
    if (sink := _sink) and not sink.is_starting_child:
        sink.add_event(kind, *arguments)


@contextmanager
def watch_child(library_directories: Iterable[Path]) -> Iterator[None]:
    """Enclose the start of an interpreter that forwards its own events, and nothing else.

    The worker's events are ignored inside the block. For the rest of the call, files and programs
    under `library_directories` count as installed libraries.
    """
    sink = _sink or _EventSink(None)
    for directory in library_directories:
        sink.record.library_directories |= {directory.absolute(), directory.resolve()}
    sink.is_starting_child = True
    try:
        yield
    finally:
        sink.is_starting_child = False


class CallWatch:
    """The `Watch` for `map_in_workers` that turns each outcome into a (result, `AccessLog`) pair.

    With `rollback_writes`, the call's output is discarded and its writes are rolled back.
    """

    def __init__(self, policy: FileAccessPolicy, rollback_writes: bool) -> None:
        self._policy, self._uses_seccomp = policy, seccomp.is_supported()
        self.allows_reuse = not (policy.runs_user_code or self._uses_seccomp)
        get_user_modules()  # Cached here, so that forks inherit the result.
        cpu_count(only_physical_cores=True)  # Likewise, or LightGBM would start lscpu in each fork.
        self._backup_directory = (
            Path(tempfile.mkdtemp(prefix="audit-")) if rollback_writes else None
        )
        self._log = FileLog(
            policy.directory, frozenset(policy.source_files), self._backup_directory
        )
        self._listener: seccomp.SeccompListener | None = None

    def run_in_worker(self, work: Callable[[], Any]) -> Any:
        global _sink
        with ExitStack() as stack:
            if self._backup_directory:
                stack.enter_context(_discard_output())
            is_traced = self._uses_seccomp and seccomp.start_tracing()
            self._log.uses_hooks, self._log.is_complete = not is_traced, is_traced
            _install_hooks_once(report_files=not is_traced)
            sys.modules["builtins"] = sys.modules.pop("builtins")  # Later imports follow this key.
            sink = _sink = _EventSink(None if is_traced else self._log)
            forward_child_event = guard_event_handler()(forward_access_event)
            child_watch = ChildWatch(watch_child, forward_child_event, not is_traced)
            stack.callback(current_child_watch.reset, current_child_watch.set(child_watch))
            try:
                result = work()
                finalize_call()
            finally:
                _sink = None
        for name in reversed(list(takewhile("builtins".__ne__, reversed(sys.modules)))):
            sink.record.module_files[name] = get_module_file(sys.modules.get(name))
        return result, sink.record, sink.log

    def attach(self, pid: int, connection: Connection) -> Any:
        with suppress(EOFError, ConnectionError):
            self._listener = seccomp.SeccompListener.attach(pid, connection, self._log)
        return self._listener

    def serve(self) -> None:
        assert self._listener
        self._listener.serve_notification()

    def finish(self, outcome: Any) -> tuple[Any, AccessLog]:
        if self._listener:
            self._listener.close()
        has_failed = isinstance(outcome, WorkerFailure)
        result, record, log = (outcome, HookRecord(), None) if has_failed else outcome
        access_log = build_access_log(log := log or self._log, record, self._policy)
        if self._backup_directory:
            log.rollback_writes()
            # Windows cannot delete read-only files.
            shutil.rmtree(self._backup_directory, ignore_errors=True)
        preload_modules(
            name
            for name, file in record.module_files.items()
            if name.partition(".")[0] in WELL_KNOWN_LIBRARIES and file and is_installed(file)
        )
        return result, access_log


@cache
def _install_hooks_once(*, report_files: bool) -> None:
    install_access_hooks(forward_access_event, report_files=report_files)


@contextmanager
def _discard_output() -> Iterator[None]:
    """Redirect Python's streams, and the descriptors that native code and programs write to."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with Path(os.devnull).open("w", encoding="utf-8") as null:
        for descriptor in saved:
            os.dup2(null.fileno(), descriptor)
        try:
            with redirect_stdout(null), redirect_stderr(null):
                yield
        finally:
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)
