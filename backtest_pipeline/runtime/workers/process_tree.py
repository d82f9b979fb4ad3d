"""A child interpreter that ends, with all its descendants, when it is killed or its parent ends."""

import ctypes
import multiprocessing
import os
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import connection as connections
from multiprocessing.connection import Connection
from weakref import WeakSet

import psutil

# For SetInformationJobObject: the information class, the structure's size and its LimitFlags.
_EXTENDED_LIMITS, _EXTENDED_LIMITS_SIZE, _KILL_ON_JOB_CLOSE = 9, 144, 0x2000

_uninherited_connections: WeakSet[Connection] = WeakSet()


class ProcessTree:
    """Runs `python -c code`. The code calls `connect_to_parent` for its end of `connection`."""

    def __init__(self, code: str, environment: Mapping[str, str]) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            self._start_process(["-P", "-c", code], environment, child_connection.fileno())
        self.pid = self._process.pid

    if sys.platform == "win32":

        def _start_process(
            self, arguments: list[str], environment: Mapping[str, str], handle: int
        ) -> None:
            os.set_handle_inheritable(handle, True)
            # As in `multiprocessing`, bypass the launcher of a virtual environment, whose child
            # would start outside the job object.
            self._process = subprocess.Popen(
                [sys._base_executable, *arguments, str(handle)],
                env={**environment, "__PYVENV_LAUNCHER__": sys.executable},
                stdin=subprocess.DEVNULL,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C goes to the parent
            )
            kernel = ctypes.WinDLL("kernel32")
            kernel.CreateJobObjectW.restype = ctypes.c_void_p
            self._job_object = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
            limits = struct.pack("16xI", _KILL_ON_JOB_CLOSE).ljust(_EXTENDED_LIMITS_SIZE, b"\0")
            kernel.SetInformationJobObject(self._job_object, _EXTENDED_LIMITS, limits, len(limits))
            process_handle = ctypes.c_void_p(self._process._handle)
            kernel.AssignProcessToJobObject(self._job_object, process_handle)

        def _kill_processes(self) -> None:
            self._process.kill()
            ctypes.WinDLL("kernel32").CloseHandle(self._job_object)

    else:

        def _start_process(
            self, arguments: list[str], environment: Mapping[str, str], handle: int
        ) -> None:
            child_sentinel, self._sentinel = multiprocessing.Pipe(duplex=False)
            close_after_fork(self.connection, self._sentinel)
            with child_sentinel:
                descriptors = [handle, child_sentinel.fileno()]
                self._process = subprocess.Popen(
                    [sys.executable, *arguments, *map(str, descriptors)],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,
                )

        def _kill_processes(self) -> None:
            with suppress(psutil.Error):  # Descendants may have left the process group.
                for process in psutil.Process(self.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
            kill_process_group(self.pid)
            self._sentinel.close()

    def kill(self) -> int:
        """Return the child's exit status, negative for a signal."""
        self._kill_processes()
        self.connection.close()
        return self._process.wait()


def connect_to_parent() -> Connection:
    """In the child of a `ProcessTree`, return the connection to the parent."""
    handles = [int(argument) for argument in sys.argv[1:]]
    if sys.platform == "win32":
        os.set_handle_inheritable(handles[0], False)
        return connections.PipeConnection(handles[0])

    def kill_group_on_close() -> None:
        connections.wait([handles[1]])
        kill_process_group(os.getpid())

    for descriptor in handles:
        os.set_inheritable(descriptor, False)
    threading.Thread(target=kill_group_on_close, daemon=True).start()
    close_after_fork(connection := Connection(handles[0]))
    return connection


def kill_process_group(leader_pid: int) -> None:
    # The group may be empty or not yet created. macOS reports a group of zombies as EPERM.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)


def close_after_fork(*pipe_ends: Connection) -> None:
    """Keep `pipe_ends` out of forks, so that the other end sees EOF when this process ends."""
    _uninherited_connections.update(pipe_ends)


def _close_inherited_connections() -> None:
    while _uninherited_connections:
        _uninherited_connections.pop().close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_connections)
