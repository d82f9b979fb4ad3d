"""Dagster's SQLite event log, kept open for the length of a run.

Dagster builds an engine, opens the file, compiles the statement and empties the write-ahead log
for every statement, and each origin takes dozens. That would be about half the time of a run
with nothing new to do. The files are the same either way.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import dagster as dg
import sqlalchemy as sa
from dagster._core.storage.event_log import SqliteEventLogStorage
from dagster._core.storage.sqlite import SQLITE_BUSY_TIMEOUT_SECONDS


@contextmanager
def cache_event_log_connections(instance: dg.DagsterInstance | None) -> Iterator[None]:
    """Reuse SQLite engines of the event log within the block. Other storage types are unchanged."""
    log: Any = instance and instance.event_log_storage
    if type(log) is not SqliteEventLogStorage or "_connect" in vars(log):
        yield
        return
    with ExitStack() as exit_stack:

        @cache
        def get_engine(shard: str) -> sa.Engine:
            with SqliteEventLogStorage._connect(log, shard):  # creates the file, if need be
                timeout = {"timeout": SQLITE_BUSY_TIMEOUT_SECONDS}
                new_engine = sa.create_engine(
                    log.conn_string_for_shard(shard), connect_args=timeout
                )
            # With a write-ahead log, a power failure may lose the last events but cannot corrupt
            # the file.
            sa.event.listen(
                new_engine, "connect", lambda db, _: db.execute("PRAGMA synchronous=NORMAL")
            )
            exit_stack.callback(new_engine.dispose)
            return new_engine

        overrides = {
            "_connect": lambda shard: get_engine(shard).begin(),
            "has_table": cache(log.has_table),
        }
        vars(log).update(overrides)
        for name in overrides:
            exit_stack.callback(vars(log).pop, name)
        yield
