"""Show a run's progress: one line in a notebook, and progress bars elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from backtest_pipeline.engine.execution.executor import Progress
from backtest_pipeline.reporting.progress import show_progress_bars

_BAR_WIDTH = 20
_UPDATE_INTERVAL = 0.1  # Jupyter drops output that comes too fast.


def open_progress_display() -> AbstractContextManager[Progress]:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return _open_progress_line() if hasattr(shell, "kernel") else show_progress_bars()


@contextmanager
def _open_progress_line() -> Iterator[Progress]:
    """Yield a callback that updates one output line, without widgets. Clear it on exit."""
    from IPython.display import display

    line = display({"text/plain": "Reading the data"}, raw=True, display_id=True)
    started = last_update = time.monotonic()

    def update_progress(stage: str, done: int, total: int) -> None:
        nonlocal last_update
        if (now := time.monotonic()) - last_update > _UPDATE_INTERVAL or not done:
            bar, last_update = "━" * (_BAR_WIDTH * done // total), now
            text = f"{bar:┈<{_BAR_WIDTH}} {stage} {done}/{total}, {now - started:.0f} s"
            line.update({"text/plain": text}, raw=True)

    try:
        yield update_progress
    finally:
        line.update({"text/plain": ""}, raw=True)
