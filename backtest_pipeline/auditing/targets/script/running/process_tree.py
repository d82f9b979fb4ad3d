"""Kill a process with all its descendants, on request or when the audit dies."""

import ctypes
import os
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_CREATE_SUSPENDED, _CREATE_NO_WINDOW = 0x4, 0x0800_0000
_JOB_EXTENDED_LIMIT_INFORMATION, _JOB_KILL_ON_CLOSE = 9, 0x2000
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x0101
_TERMINATION_TIMEOUT = 0.3  # seconds for multiprocessing to release its semaphores

if sys.platform == "win32":
    POPEN_OPTIONS: dict[str, Any] = {"creationflags": _CREATE_SUSPENDED | _CREATE_NO_WINDOW}

    class ProcessTree:
        """A job object for a process that was started with `POPEN_OPTIONS`.

        Windows kills the job when its handle closes, which includes the death of this process.
        """

        def __init__(self, pid: int) -> None:
            self._kernel = kernel = ctypes.WinDLL("kernel32", use_last_error=True)
            kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
            self._job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
            limits = struct.pack("16xI124x", _JOB_KILL_ON_CLOSE)
            handle = ctypes.c_void_p(kernel.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, 0, pid))
            is_assigned = kernel.SetInformationJobObject(
                self._job, _JOB_EXTENDED_LIMIT_INFORMATION, limits, len(limits)
            ) and kernel.AssignProcessToJobObject(self._job, handle)
            error = ctypes.get_last_error()
            kernel.CloseHandle(handle)
            if not is_assigned:
                psutil.Process(pid).kill()
                raise ctypes.WinError(error)
            psutil.Process(pid).resume()

        def kill(self) -> None:
            self._kernel.TerminateJobObject(self._job, 1)
            self._kernel.CloseHandle(self._job)

else:
    POPEN_OPTIONS: dict[str, Any] = {"start_new_session": True}

    class ProcessTree:
        """The process group that `pid` leads, and the descendants that have left it."""

        def __init__(self, pid: int) -> None:
            self._root = psutil.Process(pid)

        def kill(self) -> None:
            processes = []
            with suppress(psutil.Error):
                processes = [self._root, *self._root.children(recursive=True)]
            deadline = time.monotonic() + _TERMINATION_TIMEOUT
            with suppress(OSError):  # the group is empty
                while time.monotonic() < deadline:
                    os.killpg(self._root.pid, signal.SIGTERM)
                    time.sleep(0.01)
                os.killpg(self._root.pid, signal.SIGKILL)
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()


class ProcessGuard:
    """Kills each process whose environment has `variable=value`, once closed or orphaned.

    It is a process of its own, so it survives a SIGKILL of the audit. Windows has job objects.
    """

    def __init__(self, variable: str, value: str) -> None:
        self._process = None
        if sys.platform != "win32":
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__), variable, value],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                **POPEN_OPTIONS,
            )

    def close(self) -> None:
        if self._process:
            self._process.communicate(b"\n")


def _kill_marked_processes(variable: str, value: str) -> None:
    earliest_start = psutil.Process().create_time() - 1
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.create_time() >= earliest_start and process.environ().get(variable) == value:
                os.killpg(os.getpgid(process.pid), signal.SIGKILL)


if __name__ == "__main__":
    sys.stdin.readline()
    _kill_marked_processes(*sys.argv[1:])
