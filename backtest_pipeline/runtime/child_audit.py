"""The interface between the audit and a model whose code runs in a child interpreter.

`auditing` and `models` do not import each other, so both import this.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import pandas as pd


class ChildWatch(NamedTuple):
    """See `watch_child` and `forward_access_event` in auditing/isolation/watch.py."""

    watch_start: Callable[[Iterable[Path]], AbstractContextManager]
    forward_event: Callable[..., None]
    needs_file_events: bool  # False where the kernel reports the child's files


_NO_WATCH = ChildWatch(nullcontext, lambda *_: None, needs_file_events=False)
current_child_watch = ContextVar("current_child_watch", default=_NO_WATCH)


class HeldTable(NamedTuple):
    """A value in a forecaster's globals or parameters, as a frame."""

    name: str
    table: pd.DataFrame
    # Given a changed `table` and the positions of its changed columns, updates the value.
    write_back: Callable[[pd.DataFrame, list[int]], None]


class ExternalTableHolder(ABC):
    """An object that stands for a forecaster in another process."""

    @abstractmethod
    def list_held_tables(self) -> list[HeldTable]: ...
