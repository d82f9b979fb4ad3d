"""Whether worker processes are forked or spawned."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

START_METHOD_VARIABLE = "BACKTEST_START_METHOD"


def can_fork() -> bool:
    """Return True on Linux, unless `BACKTEST_START_METHOD=spawn` selects the portable path.

    macOS has `fork`, but its system libraries crash after one. The portable path also uses
    neither seccomp nor Landlock, so it behaves on Linux as it does on Windows and macOS.
    """
    return sys.platform == "linux" and os.environ.get(START_METHOD_VARIABLE) != "spawn"


_is_fork_allowed = ContextVar("is_fork_allowed", default=True)


def should_fork() -> bool:
    """Return whether the next worker is forked."""
    return can_fork() and _is_fork_allowed.get()


@contextmanager
def disable_forks() -> Iterator[None]:
    """Spawn the workers that start inside the block, even where they could be forked."""
    token = _is_fork_allowed.set(False)
    try:
        yield
    finally:
        _is_fork_allowed.reset(token)
