"""Decide whether a file that a call read and modified holds a source's data, or is only a log."""

import mmap
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import pandas as pd

from backtest_pipeline.auditing.probes.source_structure import SourceStructure
from backtest_pipeline.runtime.dependencies import get_write_ahead_log

_ROWS_SAMPLED = 1000
_MIN_VALUES = 20
_MLFLOW_KEY = "run_uuid"  # Its metrics have a `timestamp` and a `value`, as many sources do.


def contains_source(file: Path, sources: Sequence[SourceStructure]) -> bool:
    """Inspect the tables of a SQLite file. Search any other file for the sources' column names."""
    with suppress(sqlite3.DatabaseError):
        return any(
            _is_source_copy(table, source)
            for table in _iter_table_samples(file)
            for source in sources
        )
    for part in filter(None, (file, get_write_ahead_log(file))):
        with (
            suppress(OSError, ValueError),  # it is gone, or empty
            part.open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            names = {str(name) for source in sources for name in source.frame}
            found_names = {name for name in names if content.find(name.encode(), 0) >= 0}
            if any(_has_source_columns(found_names, source) for source in sources):
                return True
    return False


def _iter_table_samples(file: Path) -> Iterator[pd.DataFrame]:
    """Yield the first rows of each table, without waiting for a lock: its holder may be blocked."""
    uri = f"{file.as_uri()}?{'mode=ro' if get_write_ahead_log(file) else 'immutable=1'}"
    with closing(sqlite3.connect(uri, uri=True, timeout=0)) as database:
        database.text_factory = bytes
        names = database.execute("select name from sqlite_master where type = 'table'").fetchall()
        for name in (name.decode().replace('"', '""') for (name,) in names):
            rows = database.execute(f'select * from "{name}" limit {_ROWS_SAMPLED}')
            yield pd.DataFrame(rows.fetchall(), columns=[column[0] for column in rows.description])


def _is_source_copy(table: pd.DataFrame, source: SourceStructure) -> bool:
    if _MLFLOW_KEY not in table and _has_source_columns(set(table), source):
        return True
    values = source.frame[source.value_columns].select_dtypes("number")
    columns = (column.dropna().drop_duplicates() for _, column in table.items())
    return any(
        column.isin(values[name]).mean() > 0.9
        for column in columns
        if column.dtype.kind in "if" and len(column) >= _MIN_VALUES and not _is_counter(column)
        for name in values
    )


def _has_source_columns(names: set[str], source: SourceStructure) -> bool:
    return bool(names & set(source.keys)) and bool(names & set(source.value_columns))


def _is_counter(distinct: pd.Series) -> bool:
    """Return True for IDs, steps and horizons, whose values occur in any source of counts."""
    return distinct.is_monotonic_increasing or distinct.max() - distinct.min() == len(distinct) - 1
