"""Detect reads of the real data files, by any library or program, from outside the run."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from backtest_pipeline.runtime.workers.start_method import can_fork

_IN_OPEN = 0x20
# NTFS updates an access time that is over an hour old, and APFS and Linux one before the mtime.
_ACCESS_TIME_OFFSET_NS = 2 * 24 * 3600 * 10**9


class ReadMonitor(Protocol):
    """Monitors one file. The constructor raises OSError if the mechanism is not available."""

    def reset(self) -> None: ...
    def was_read(self) -> bool: ...
    def close(self) -> None: ...


def open_read_monitor(file: Path) -> ReadMonitor | None:
    """Return the first monitor that works for `file`, or None."""
    monitor_classes: list[type] = [AccessTimeMonitor]
    if sys.platform == "linux":
        monitor_classes.insert(0 if can_fork() else 1, InotifyMonitor)
    elif sys.platform == "win32":
        monitor_classes.append(ExclusiveLock)
    for monitor_class in monitor_classes:
        with suppress(OSError):
            monitor = monitor_class(file)
            if monitor_class is ExclusiveLock or _detects_read(monitor, file):
                return monitor
            monitor.close()
    return None


def _detects_read(monitor: ReadMonitor, file: Path) -> bool:
    """A mount option or a network file system can disable a mechanism without an error."""
    monitor.reset()
    with file.open("rb") as stream:
        stream.read(1)
    return monitor.was_read()


class InotifyMonitor:
    def __init__(self, file: Path) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "inotify_init1 failed")
        libc.inotify_add_watch(self._descriptor, bytes(file), _IN_OPEN)

    def reset(self) -> None:
        self.was_read()

    def was_read(self) -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(self._descriptor, 2**16))
        return False

    def close(self) -> None:
        os.close(self._descriptor)


class AccessTimeMonitor:
    """Backdates the file's access time, which a read then updates. The mtime is preserved."""

    def __init__(self, file: Path) -> None:
        self._file, self._original_time = file, file.stat().st_atime_ns
        self.reset()

    def reset(self) -> None:
        self._set_access_time(max(0, self._file.stat().st_mtime_ns - _ACCESS_TIME_OFFSET_NS))
        self._backdated_time = self._file.stat().st_atime_ns

    def was_read(self) -> bool:
        return self._file.stat().st_atime_ns != self._backdated_time

    def close(self) -> None:
        with suppress(OSError):
            self._set_access_time(self._original_time)

    def _set_access_time(self, time_ns: int) -> None:
        os.utime(self._file, ns=(time_ns, self._file.stat().st_mtime_ns))


class ExclusiveLock:
    """Opens the file without sharing on Windows, so that a read fails instead of being detected."""

    def __init__(self, file: Path) -> None:
        self._winapi = api = __import__("_winapi")
        self._handle = api.CreateFile(str(file), api.GENERIC_READ, 0, 0, api.OPEN_EXISTING, 0, 0)

    def reset(self) -> None:
        pass

    def was_read(self) -> bool:
        return False

    def close(self) -> None:
        self._winapi.CloseHandle(self._handle)
