"""A database that a model both reads and writes may be its log, or a copy of the data."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import audit, load_study, run_backtest
from backtest_pipeline.launch.approval import is_still_approved
from backtest_pipeline_tests import shops, towns, user_model
from backtest_pipeline_tests.user_model import (
    FIRST_ORIGIN,
    FUNCTION,
    get_user_model_values,
    run_study,
)

SALES = shops.make_frames()["sales"]
LOGS_A_ROW = """
    import {0}
    globals()["database"] = database = {0}.connect(str(HERE / "w.db"))
    database.execute("insert into log values (1)")
    database.commit()
    return len(database.execute("select * from copy").fetchall())
"""
READS_A_WEIGHT = """
    import sqlite3
    return sqlite3.connect(HERE / "weights/w.db").execute("select w from weight").fetchone()[0]
"""


def write_database(file, journal="delete", **tables):
    with closing(sqlite3.connect(file)) as database:
        database.execute(f"pragma journal_mode = {journal}")
        database.execute("create table log (day)")
        for name, table in tables.items():
            table.to_sql(name, database, index=False)


@pytest.mark.parametrize(
    ("copy", "journal"),
    [
        (SALES, "delete"),
        (SALES.groupby("date", as_index=False)["sales"].sum(), "wal"),
        (SALES.add_prefix("old_"), "delete"),
        (shops.make_frames()["weather"], "delete"),
    ],
    ids=["as it is", "summed", "renamed", "another source"],
)
def test_a_row_of_log_does_not_excuse_a_copy_of_the_data(tmp_path, copy, journal):
    write_database(tmp_path / "w.db", journal, copy=copy)
    user_model.write_study(tmp_path, LOGS_A_ROW.format("sqlite3"), origins=FIRST_ORIGIN)
    assert run_backtest(tmp_path).verdicts["mine"] == "bypass"


@pytest.mark.parametrize(
    ("copy", "verdict"), [("from sales.parquet", "bypass"), ("select 1 as run", "clean")]
)
def test_a_duckdb_file_that_is_written_to_is_a_bypass_if_it_holds_the_data(tmp_path, copy, verdict):
    user_model.write_study(tmp_path, LOGS_A_ROW.format("duckdb"), origins=FIRST_ORIGIN)
    tables = f"create table log (day int); create table copy as {copy}"
    make = f"import duckdb; duckdb.connect('w.db').sql('{tables}')"
    subprocess.run([sys.executable, "-c", make], cwd=tmp_path, check=True)
    assert run_backtest(tmp_path).verdicts["mine"] == verdict


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_log_of_experiments_is_no_data_though_it_has_a_timestamp_and_a_value(tmp_path, journal):
    days, draws = pd.date_range("2024-01-01", periods=500), np.random.default_rng(0)
    counts = pd.DataFrame(
        {"timestamp": days, "value": draws.permutation(500), "available_at": days}
    )
    steps = {"step": [*range(25, 50), *range(25)], "id": range(0, 100, 2)}
    metrics = pd.DataFrame({"run_uuid": "a", "timestamp": 1, "value": draws.random(50)} | steps)
    write_database(tmp_path / "log.db", journal, metrics=metrics)
    left_open = []

    def forecaster(sources, origin):
        left_open.append(database := sqlite3.connect(tmp_path / "log.db"))
        database.execute("insert into log select count(*) from metrics")
        database.commit()
        return sources["counts"].query("available_at < @origin")["value"].mean()

    assert audit(forecaster, {"counts": counts}, "2024-06-01").verdict == "clean"
    with closing(sqlite3.connect(tmp_path / "log.db")) as database:
        assert database.execute("select distinct day from log").fetchall() == [(50,)]


def test_a_databases_journal_ends_reuse_and_approval_only_if_it_holds_a_change(tmp_path):
    (tmp_path / "weights").mkdir()
    write_database(file := tmp_path / "weights/w.db", "wal", weight=pd.DataFrame({"w": [1]}))
    model = FUNCTION | {"allow_files": "weights"}
    user_model.write_study(tmp_path, READS_A_WEIGHT, model, holdout={"from": "2024-04-15"})
    decision, first = (
        towns.evaluate_holdout(tmp_path / "study.yaml", "mine"),
        get_user_model_values(run_study(tmp_path)),
    )
    assert [name for name in decision.inputs if "w.db" in name] == ["file weights/w.db"]

    # It is another process, since to read the file here would drop this one's locks.
    viewer = "import sqlite3; db = sqlite3.connect('w.db', isolation_level=None)\n"
    viewer += "while True: print(db.execute(input()).fetchall(), flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", viewer], cwd=file.parent, **pipes) as program:

        def execute(statement):
            print(statement, file=program.stdin, flush=True)
            return program.stdout.readline()

        assert execute("select w from weight") == "[(1,)]\n"
        assert is_still_approved(load_study(tmp_path), decision)
        assert all(get_user_model_values(run_study(tmp_path), "reused"))
        execute("update weight set w = 2")
        assert not is_still_approved(load_study(tmp_path), decision)
        assert get_user_model_values(run_study(tmp_path)) == pytest.approx(
            [2 * value for value in first]
        )
        program.kill()
