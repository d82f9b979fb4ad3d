"""A progress bar for each stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn


@contextmanager
def show_progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback (stage, completed, total) that draws a bar for each stage on stderr."""
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # No refresh thread and no redirection: the audit forks, and the user's code may print.
    bars = Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    tasks: dict[str, TaskID] = {}

    def update_progress(stage: str, completed: int, total: int) -> None:
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=completed, total=total, refresh=True)

    try:
        yield update_progress
    finally:
        if tasks:
            bars.stop()
