"""Reject the writes that bypass the mirror."""

from __future__ import annotations

import errno
import os
import struct
import sys
from contextlib import suppress

from .paths import INSTALLED, is_within
from .redirect import WRITE_FLAGS, suspend_redirection

# Landlock, from Linux 5.13. Its calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
_WRITE_REMOVE_AND_MAKE = 0b1_1111_1111_0010
_MOVE, _TRUNCATE = 1 << 13, 1 << 14  # from versions 2 and 3


def reject_unredirected_write(event: str, arguments: tuple) -> None:
    """An audit hook for Python code that opens a file without `open`, as `io.FileIO` does."""
    if event != "open" or isinstance(arguments[0], int) or not arguments[2] & WRITE_FLAGS:
        return
    with suspend_redirection() as mirror:
        path = os.fsdecode(arguments[0])
        if (
            mirror is None
            or path.lower() == os.devnull
            or is_within(path, mirror.writable_prefixes)
        ):
            return
        if not is_within(os.path.realpath(path), (*mirror.writable_prefixes, *INSTALLED)):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)


def enforce_landlock(writable_directories: list[str]) -> bool:
    """Limit writes by this process and its descendants. Return False if Landlock is missing."""
    if sys.platform != "linux":
        return False
    import ctypes

    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 2:  # version 1 rejects every move between directories
        return False
    rights = _WRITE_REMOVE_AND_MAKE | _MOVE | (_TRUNCATE if version > 2 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    if rules < 0:
        return False
    for directory in writable_directories:
        with suppress(OSError):
            descriptor = os.open(directory, os.O_PATH)
            libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_enforced = libc.syscall(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return is_enforced
