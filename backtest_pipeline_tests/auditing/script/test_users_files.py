import ctypes
import os
from pathlib import Path

import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.workers.start_method import can_fork
from backtest_pipeline_tests.auditing.script.bakery import READ_CODE, run_audit, write_sales

HISTORY = "pred = [sum(sold[:50]) / 50] * 10\n"


def read_directory_contents(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


@pytest.fixture
def external_directory(tmp_path):
    """A directory outside the project, with data and an earlier plan."""
    directory = tmp_path / "elsewhere"
    write_sales(directory / "sales.csv")
    for name in ("plan.csv", "plan.parquet", "notes.txt"):
        (directory / name).write_text("mine")
    return directory


def test_script_changes_none_of_the_users_files(tmp_path, external_directory):
    Path("linked").symlink_to(external_directory)
    code = f"""
        import os, pathlib, shutil
        {HISTORY}
        open("sales.csv", "a").write("spoilt")
        open("linked/notes.txt", "a").write(" and more")
        assert open("../elsewhere/notes.txt").read() == "mine and more"
        pathlib.Path("{external_directory}/plan.csv").write_text("new")
        os.makedirs("{external_directory}/new/folder")
        assert os.path.isdir("{external_directory}/new/folder")
        shutil.copy2("sales.csv", "{external_directory}/new/a.csv")
        shutil.copy2("{external_directory}/new/a.csv", "{external_directory}/new/b.csv")
        os.rename("{external_directory}/plan.parquet", "{external_directory}/new/plan.parquet")
        shutil.rmtree("{external_directory}")
    """
    Path("plan.py").touch()
    before = read_directory_contents(tmp_path)
    assert run_audit(code).verdict == "clean"
    assert read_directory_contents(tmp_path) == before | {
        Path("plan.py").resolve(): Path("plan.py").read_bytes()
    }


@pytest.mark.parametrize("path", ["../elsewhere/sales.csv", "{}/sales.csv", "linked/sales.csv"])
def test_changed_copy_is_read_by_any_way_to_the_file(external_directory, path):
    Path("linked").symlink_to(external_directory)
    read = READ_CODE.replace("sales.csv", path.format(external_directory))
    assert (
        run_audit(HISTORY, data=f"{external_directory}/sales.csv:day", read=read).verdict == "clean"
    )


NATIVE = {
    "polars.csv": """
        import polars as pl
        pl.read_csv(DATA).select("day", f=pl.col("sold").shift(10)).tail(10).write_csv(OUT)
    """,
    "pyarrow.parquet": """
        import pandas as pd
        pd.read_csv(DATA, index_col=0)[["sold"]].shift(10).tail(10).to_parquet(OUT)
    """,
    "duckdb.csv": """
        import duckdb
        plan = duckdb.sql(f"select day + 10 as day, sold from '{DATA}' limit 10 offset 40").df()
        duckdb.sql(f"copy plan to '{OUT}'")
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("output", NATIVE)
def test_libraries_that_open_files_themselves_get_the_copies_too(external_directory, output):
    paths = f"DATA, OUT = '{external_directory}/sales.csv', '{external_directory}/{output}'\n"
    (external_directory / output).write_text("mine")
    before = read_directory_contents(external_directory)
    result = run_audit(
        NATIVE[output],
        f"{external_directory}/{output}",
        f"{external_directory}/sales.csv:day",
        paths,
    )
    assert result.verdict == "clean"
    assert read_directory_contents(external_directory) == before


@pytest.mark.skipif(
    not can_fork() or ctypes.CDLL(None).syscall(444, None, 0, 1) < 3,
    reason="needs Linux's Landlock",
)
def test_subprocess_cannot_write_to_the_users_files(external_directory):
    Path("overwrite.sh").write_text(f"echo new > {external_directory}/notes.txt")
    with pytest.raises(InputError, match="line 5 failed"):
        run_audit("import os\nassert not os.system('sh overwrite.sh')")
    assert (external_directory / "notes.txt").read_text() == "mine"


def test_output_file_of_an_earlier_day_is_not_taken_for_this_runs():
    Path("plan.csv").write_text("day,loaves\n2024-02-20,100\n")
    with pytest.raises(InputError, match=r'made no variable or file "plan\.csv"'):
        run_audit(HISTORY, "plan.csv")


def test_environments_and_large_files_are_not_copied():
    for name in (".git/HEAD", "venv/pyvenv.cfg", "weights.bin", "small.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    os.truncate("weights.bin", 2**30)
    code = f"""
        import os, pathlib, posix, stat
        paths = [pathlib.Path(top, name) for top, _, names, _ in os.fwalk() for name in names]
        copies = [path.stem for path in paths if stat.S_ISREG(posix.lstat(path).st_mode)]
        assert sorted(copies) == ["plan", "sales", "small"]
        assert os.path.getsize("weights.bin") == 2**30 and len(os.listdir("venv")) == 1
        {HISTORY}
    """
    assert run_audit(code).verdict == "clean"


@pytest.mark.slow
def test_mirror_without_links_merges_real_and_changed_files(external_directory, monkeypatch):
    monkeypatch.setenv("BACKTEST_START_METHOD", "spawn")
    (external_directory / "package").mkdir()
    (external_directory / "package" / "__init__.py").write_text("from .settings import SCALE")
    (external_directory / "package" / "settings.py").write_text("SCALE = 2")
    code = f"""
        import os, sys
        sys.path.append("../elsewhere")
        from package import SCALE
        os.chdir("../elsewhere")
        os.remove("plan.csv")
        os.rename("package", "renamed")
        expected = ["notes.txt", "plan.parquet", "renamed", "sales.csv"]
        assert sorted(os.listdir()) == expected and not os.path.exists("package/settings.py")
        assert open("renamed/settings.py").read() == f"SCALE = {{SCALE}}"
        {HISTORY}
    """
    before = read_directory_contents(external_directory)
    assert run_audit(code).verdict == "clean"
    assert read_directory_contents(external_directory) == before


DATABASE_WRITERS = {
    "sqlite uri": """
        import pathlib, sqlite3
        path = pathlib.Path(os.environ["DATABASE"])
        sqlite3.connect(path.as_uri(), uri=True).execute(CREATE)
        sqlite3.connect(f"file:{path}?mode=ro", uri=True).execute("select * from t")
    """,
    "duckdb attach": """
        import duckdb
        duckdb.sql(f"attach if not exists '{os.environ['DATABASE']}' as log; use log; {CREATE}")
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DATABASE_WRITERS)
def test_a_database_is_created_in_the_mirror_without_landlock(
    external_directory, monkeypatch, name
):
    monkeypatch.setenv("BACKTEST_START_METHOD", "spawn")
    monkeypatch.setenv("DATABASE", str(external_directory / "log.db"))
    before = read_directory_contents(external_directory)
    code = f"""
        import os
        CREATE = "create table if not exists t (n int)"
        {DATABASE_WRITERS[name]}
        {HISTORY}
    """
    assert run_audit(code).verdict == "clean"
    assert read_directory_contents(external_directory) == before
