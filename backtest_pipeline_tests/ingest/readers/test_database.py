import sqlite3
import time
from contextlib import closing

import pytest
import sqlalchemy

from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.errors import InputError, TimedOut
from backtest_pipeline.ingest.readers.database import read_query


def run_query(query, timeout_seconds=60):
    return read_query(query, "DB_URL", Duration(timeout_seconds, "second"), "the query").cells


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///missing.db",
        "sqlite+pysqlite:///missing.db?timeout=5",
        "sqlite:///file:missing.db?uri=true",
        "duckdb:///missing.duckdb",
    ],
)
def test_a_missing_database_file_is_reported_and_not_created(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DB_URL", url)
    with pytest.raises(InputError, match="DB_URL does not exist"):
        run_query("select 1")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite:///file:name?mode=memory&uri=true",
        "sqlite:///my%20sales.db",
        "sqlite:///file:my sales.db?mode=ro&uri=true",
    ],
)
def test_an_existing_or_in_memory_database_is_opened(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("my sales.db")) as connection:
        connection.execute("create table sales (y)")
    monkeypatch.setenv("DB_URL", url)
    assert run_query("select 7 as y")["y"].tolist() == [7]


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_postgresql_cancels_a_query_after_its_timeout(postgres_address, monkeypatch, driver):
    pytest.importorskip(driver)
    monkeypatch.setenv("DB_URL", url := f"postgresql+{driver}://{postgres_address}")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with pytest.raises(TimedOut):
        run_query("select pg_sleep(60)", timeout_seconds=3)
    time.sleep(2)
    with engine.connect() as connection:
        active = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
        assert connection.exec_driver_sql(active).scalar() == 0


@pytest.mark.slow
def test_a_shorter_postgresql_timeout_stays_in_force(postgres_address, monkeypatch):
    monkeypatch.setenv("DB_URL", f"postgresql://{postgres_address}?options=-cstatement_timeout=9s")
    assert run_query("show statement_timeout").iloc[0, 0] == "9s"
