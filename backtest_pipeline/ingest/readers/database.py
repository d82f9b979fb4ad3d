"""Run a SQL query. The database URL may contain a password, so no message includes it."""

import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.request import url2pathname

import pandas as pd

from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.errors import InputError, TimedOut
from backtest_pipeline.ingest.readers.files import convert_frame_to_table
from backtest_pipeline.ingest.readers.table import Table, validate_row_count
from backtest_pipeline.runtime.workers.pool import WorkerFailure, map_in_workers

if TYPE_CHECKING:
    import sqlalchemy

# Lets the worker's timeout expire before the server's, so that the error is always `TimedOut`.
_SERVER_TIMEOUT_MARGIN = 0.5  # seconds
# For this transaction only. A shorter timeout that the server already has stays in force.
_SET_STATEMENT_TIMEOUT = (
    "select set_config('statement_timeout', least(nullif(setting::int, 0), {})::text, true) "
    "from pg_settings where name = 'statement_timeout'"
)


def read_query(query: str, url_env: str, timeout: Duration, location: str) -> Table:
    """Run `query` in a transaction that is rolled back, on the database that `url_env` names.

    It runs in a worker process, which can be killed at `timeout` wherever the driver blocks.
    """
    (rows,) = map_in_workers(
        lambda statement: _fetch_rows(statement, url_env, timeout, location),
        [query],
        lambda _: timeout.seconds,
    )
    if isinstance(rows, WorkerFailure):
        raise TimedOut(
            f"{location} {rows.cause}. Look for a lock in the database, narrow the query, or "
            "raise the source's `timeout`."
        )
    return convert_frame_to_table(rows, location)


def _fetch_rows(query: str, url_env: str, timeout: Duration, location: str) -> pd.DataFrame:
    deadline = time.monotonic() + timeout.seconds + _SERVER_TIMEOUT_MARGIN
    import sqlalchemy

    url = os.environ.get(url_env, "").strip()
    if not url:
        raise InputError(
            f"{location}: the environment variable {url_env} is not set. "
            "Set it to the database's SQLAlchemy URL."
        )
    try:
        # These drivers would create an empty database.
        if (file := _get_database_file(sqlalchemy.make_url(url))) and not file.exists():
            raise InputError(
                f"{location}: the database file in {url_env} does not exist. Check its path, "
                "which is relative to the working directory unless it is absolute."
            )
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        connection = engine.connect()
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"{location}: install the database's driver, {error.name}.") from None
    except Exception as error:  # a driver's connection error may quote parts of the URL
        raise InputError(
            f"{location}: cannot connect to the database in {url_env} ({type(error).__name__}). "
            "Check the URL, the password and the network."
        ) from None
    rows: list[tuple[object, ...]] = []
    try:
        with connection:
            if engine.dialect.name == "sqlite":  # whose driver commits some statements at once
                connection.exec_driver_sql("PRAGMA query_only = ON")
            elif engine.dialect.name == "postgresql":  # whose queries outlive a killed client
                milliseconds = min(max(int(1000 * (deadline - time.monotonic())), 1), 2**31 - 1)
                connection.exec_driver_sql(_SET_STATEMENT_TIMEOUT.format(milliseconds))
            result = connection.execution_options(no_parameters=True).exec_driver_sql(query)
            names = list(result.keys())
            for batch in result.partitions(100_000):
                rows += map(tuple, batch)
                validate_row_count(len(rows), location)
    except sqlalchemy.exc.SQLAlchemyError as error:
        cause = str(getattr(error, "orig", error))
        for secret in filter(None, (url, engine.url.password, engine.url.host)):
            cause = cause.replace(secret, "***")
        raise InputError(f"{location} failed: {' '.join(cause.split()):.300}") from None
    return pd.DataFrame(rows, columns=names)


def _get_database_file(url: sqlalchemy.URL) -> Path | None:
    """Return the local file of a SQLite or DuckDB `url`, and None for any other database."""
    backend, database = url.get_backend_name(), url.database or ":memory:"
    if backend == "sqlite" and "uri" in url.query and database.startswith("file:"):
        is_in_memory = url.query.get("mode") == "memory" or database == "file::memory:"
        return None if is_in_memory else Path(url2pathname(database, require_scheme=True))
    if backend == "sqlite" and database != ":memory:":
        return Path(database)
    # A prefix such as "md:" or "s3:" names a remote database. One letter is a Windows drive.
    if backend == "duckdb" and not re.match(r":memory:|\w{2,}:", database):
        return Path(database).expanduser()
    return None
