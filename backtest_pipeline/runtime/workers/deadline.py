"""A time limit on work in this process."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from backtest_pipeline.errors import TimedOut

_REPEAT_INTERVAL = 60  # seconds; the work may catch the error and block again

if sys.platform == "win32":
    _SIGNAL = signal.SIGABRT  # Dagster installs its own handlers for SIGINT, SIGTERM and SIGBREAK.

    def _interrupt_main_thread() -> None:
        _thread.interrupt_main(_SIGNAL)

else:
    _SIGNAL = signal.SIGALRM

    def _interrupt_main_thread() -> None:
        """A real signal also interrupts a blocking system call."""
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)


@contextmanager
def limit_time(seconds: float, message: str) -> Iterator[None]:
    """Raise `TimedOut(message)` in the block after `seconds`. Effective in the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    finished = threading.Event()

    def raise_timeout(*_: object) -> None:
        if not finished.is_set():
            raise TimedOut(message)

    def run_timer() -> None:
        timeout = min(seconds, threading.TIMEOUT_MAX)
        while not finished.wait(timeout):
            _interrupt_main_thread()
            timeout = _REPEAT_INTERVAL

    previous_handler = signal.signal(_SIGNAL, raise_timeout)
    timer = threading.Thread(target=run_timer, daemon=True)
    timer.start()
    try:
        yield
    finally:
        finished.set()
        timer.join()
        # None stands for a native handler, such as that of `-X faulthandler` for SIGABRT.
        signal.signal(_SIGNAL, previous_handler or signal.SIG_DFL)
