"""Trace a worker's file system calls through seccomp, whichever library makes them.

The worker installs a filter, which needs no privilege and which its threads and child processes
inherit. Each call that names a file then blocks until the parent has recorded it. No call is
denied: this is not a sandbox.
"""

import ctypes
import os
import platform
import select
import signal
import struct
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

import psutil

from backtest_pipeline.runtime.tracing.file_log import FileLog
from backtest_pipeline.runtime.workers.request_loop import (
    MessageKind,
    get_parent_connection,
    send_message,
)
from backtest_pipeline.runtime.workers.start_method import can_fork

# Each call's operation, its numbers on x86-64 and Arm, and whether it takes a directory descriptor.
_SYSTEM_CALLS = [
    ("open", 2, None, False),
    ("open", 257, 56, True),
    ("open2", 437, 437, True),
    ("create", 85, None, False),
    ("rename", 82, None, False),
    ("rename", 264, 38, True),
    ("rename", 316, 276, True),
    ("remove", 87, None, False),
    ("remove", 263, 35, True),
    ("mkdir", 83, None, False),
    ("mkdir", 258, 34, True),
    ("look", 4, None, False),
    ("look", 6, None, False),
    ("look", 21, None, False),
    ("look", 262, 79, True),
    ("look", 269, 48, True),
    ("look", 332, 291, True),
    ("look", 439, 439, True),
    ("execute", 59, 221, False),
    ("connect", 42, 203, False),
]
# The architecture's code, the number of the call `seccomp`, and the column above.
_MACHINES = {"x86_64": (0xC000003E, 317, 0), "aarch64": (0xC00000B7, 277, 1)}
_ARCHITECTURE, _SECCOMP, _COLUMN = _MACHINES.get(platform.machine(), (0, 0, 0))
_CALLS_BY_NUMBER = {
    n: (operation, has_directory_descriptor)
    for operation, *numbers, has_directory_descriptor in _SYSTEM_CALLS
    if (n := numbers[_COLUMN]) is not None
}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
_FLAGS = 1 | 4 | 8 | 16  # all threads, no slowing against speculation, a listener; since Linux 5.7
# Since Linux 5.19: a signal does not cancel a call that the parent is already recording.
_WAIT_KILLABLE = 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_AT_FDCWD = -100
_NAME_SERVICES = (b"nscd", b"/run/systemd")  # libc queries these, for example for a user name


def is_supported() -> bool:
    """Return whether to try seccomp. The kernel may still refuse it, as on WSL 2 and gVisor."""
    return can_fork() and platform.machine() in _MACHINES


def start_tracing() -> bool:
    """In the worker, have the parent's `SeccompListener` trace it. Return False if it cannot."""
    connection = get_parent_connection()
    send_message(MessageKind.ATTACH)
    listener = _install_filter() if connection.recv() else -1
    connection.send(listener >= 0)
    if listener >= 0:
        send_handle(connection, listener, os.getppid())
        os.close(listener)
        _restart_interrupted_calls()
    return listener >= 0


def _restart_interrupted_calls() -> None:
    """Give later signal handlers SA_RESTART: a traced `stat` blocks, so it could fail with EINTR.

    A one-shot alarm is a timeout, and must still interrupt a blocking read or wait.
    """
    set_handler, set_timer = signal.signal, signal.setitimer

    def update_restart_flag(number: int) -> None:
        is_timeout = number == signal.SIGALRM and not signal.getitimer(signal.ITIMER_REAL)[1]
        signal.siginterrupt(number, is_timeout)

    def set_restarting_handler(number: int, handler: Any) -> Any:
        previous_handler = set_handler(number, handler)
        update_restart_flag(number)
        return previous_handler

    def set_restarting_timer(*arguments: Any) -> tuple[float, float]:
        previous_timer = set_timer(*arguments)
        update_restart_flag(signal.SIGALRM)
        return previous_timer

    vars(signal).update(signal=set_restarting_handler, setitimer=set_restarting_timer)


def _install_filter() -> int:
    count = len(_CALLS_BY_NUMBER)
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, count + 1, _ARCHITECTURE), (_LOAD, 0, 0, 0)]
    program += [(_JUMP_IF_EQUAL, count - n, 0, number) for n, number in enumerate(_CALLS_BY_NUMBER)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc, filter_header = ctypes.CDLL(None), struct.pack("HP", len(program), ctypes.addressof(code))
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    for flags in (_FLAGS | _WAIT_KILLABLE, _FLAGS):
        listener = libc.syscall(*map(ctypes.c_ulong, (_SECCOMP, _SET_FILTER, flags)), filter_header)
        if listener >= 0:
            break
    return listener


class SeccompListener:
    """In the parent, passes a worker's system calls to a `FileLog`."""

    def __init__(self, descriptor: int, log: FileLog) -> None:
        self._descriptor, self._log = descriptor, log
        self._child_processes: list[psutil.Process] = []

    @classmethod
    def attach(cls, pid: int, connection: Connection, log: FileLog) -> SeccompListener | None:
        """The parent's side of `start_tracing`. Return None if the worker cannot be traced."""
        try:
            Path(f"/proc/{pid}/mem").open("rb").close()
            connection.send(True)
        except OSError:
            connection.send(False)
        if not connection.recv():
            return None
        os.set_inheritable(descriptor := recv_handle(connection), False)
        return cls(descriptor, log)

    def fileno(self) -> int:
        return self._descriptor

    def serve_notification(self) -> None:
        import fcntl

        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        if not any(events & select.POLLIN for _, events in poller.poll(0)):
            return
        notification = bytearray(_NOTIFICATION.size)
        with suppress(FileNotFoundError):  # A signal cancelled the call.
            fcntl.ioctl(self._descriptor, _RECEIVE, notification)
            notification_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(
                notification
            )
            try:
                self._record_call(thread, *_CALLS_BY_NUMBER[number], arguments)
            except PermissionError:
                self._log.is_complete = False
            except OSError, OverflowError, psutil.Error:
                pass  # The caller has died, or the call will fail in the same way.
            fcntl.ioctl(
                self._descriptor, _SEND, struct.pack("QqiI", notification_id, 0, 0, _CONTINUE)
            )

    def close(self) -> None:
        """Close the listener, and kill the programs that left the worker's process group."""
        for process in self._child_processes:
            with suppress(psutil.Error):
                process.kill()
        os.close(self._descriptor)

    def _record_call(
        self, thread: int, operation: str, has_directory_descriptor: bool, arguments: list[int]
    ) -> None:
        log = self._log
        if operation == "connect":
            address = _read_memory(thread, arguments[1], min(arguments[2] & 0xFFFF, 128))
            log.is_complete &= any(service in address for service in _NAME_SERVICES)
            return
        path, rest = (
            self._read_path(thread, has_directory_descriptor, arguments),
            arguments[1 + has_directory_descriptor :],
        )
        if not path:
            return
        if operation == "open":
            log.record_open(path, rest[0], rest[1])
        elif operation == "open2":
            log.record_open(path, *struct.unpack("QQ", _read_memory(thread, rest[0], 16)))
        elif operation == "create":
            log.record_open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, rest[0])
        elif operation == "rename":
            log.record_rename(path, self._read_path(thread, has_directory_descriptor, rest))
        elif operation == "remove":
            log.record_removal(path)
        elif operation == "mkdir":
            log.record_mkdir(path, rest[0])
        elif operation == "look":
            log.record_stat(path)
        else:
            self._child_processes.append(psutil.Process(thread))
            log.record_execution(path)

    def _read_path(self, thread: int, has_directory_descriptor: bool, arguments: list[int]) -> str:
        name = os.fsdecode(
            _read_memory(thread, arguments[has_directory_descriptor], 4096).partition(b"\0")[0]
        )
        if not name or name.startswith("/"):
            return name.replace("/proc/self/", f"/proc/{thread}/", 1)
        directory_descriptor = (
            ctypes.c_int(arguments[0]).value if has_directory_descriptor else _AT_FDCWD
        )
        link = "cwd" if directory_descriptor == _AT_FDCWD else f"fd/{directory_descriptor}"
        self._log.uses_working_directory |= link == "cwd" and name != "."
        return f"{Path(f'/proc/{thread}/{link}').readlink()}/{name}"


def _read_memory(thread: int, address: int, length: int) -> bytes:
    descriptor = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, length, address)
    finally:
        os.close(descriptor)
