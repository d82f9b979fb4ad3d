"""The file watch of Windows, macOS, WSL 2 and gVisor. Forks keep these tests quick."""

import json
import os
import shutil
import subprocess

import pytest
from pyarrow.csv import read_csv

from backtest_pipeline import audit, run_backtest
from backtest_pipeline.auditing.algorithm import ForecasterError
from backtest_pipeline.runtime.tracing import seccomp
from backtest_pipeline_tests import live_shops, user_model
from backtest_pipeline_tests.auditing.shops import ORIGIN, forecast_without_leak, make_sources
from backtest_pipeline_tests.user_model import FIRST_ORIGIN, FUNCTION

SALES = make_sources()["sales"]
# No hook wraps `OSFile`, so it stands for any native library.
READ_NATIVELY = "import pyarrow\nreturn len(pyarrow.OSFile(str({})).read())"


@pytest.fixture(autouse=True)
def no_seccomp(monkeypatch):
    monkeypatch.setattr(seccomp, "is_supported", lambda: False)


def count_with_polars(path):
    import polars

    return polars.scan_csv(source=path.with_name("*.csv")).collect().height


def count_with_duckdb(path):
    import duckdb

    return len(duckdb.connect().execute("select * from read_csv(?)", [str(path)]).fetchall())


def count_with_duckdb_sql(path):
    import duckdb

    return len(duckdb.sql(f"select * from '{path}'").fetchall())


def count_with_imported_alias(path):
    return read_csv(path).num_rows


def count_with_shell(path):
    return len(subprocess.check_output(f'sort < "{path}"', shell=True))


@pytest.mark.parametrize(
    "count_rows",
    [
        pytest.param(count_with_polars, marks=pytest.mark.slow),
        count_with_duckdb,
        count_with_duckdb_sql,
        count_with_imported_alias,
        count_with_shell,
    ],
)
def test_a_native_read_by_absolute_path_is_a_bypass(tmp_path, count_rows):
    SALES.to_csv(path := tmp_path / "all sales.csv")
    result = audit(
        lambda s, o: forecast_without_leak(s, o) + count_rows(path), {"sales": SALES.copy()}, ORIGIN
    )
    assert result.verdict == "bypass"
    assert "all sales.csv" in result.findings[0].evidence


def write_with_duckdb(path, value):
    import duckdb

    duckdb.sql(f"copy (select {value}) to '{path}'")


def write_with_shell(path, value):
    subprocess.run(f'echo {value} > "{path}"', shell=True, check=True)


def write_with_pandas(path, value):
    SALES.head(value).to_parquet(path)


@pytest.mark.parametrize("write_value", [write_with_duckdb, write_with_shell, write_with_pandas])
def test_a_probes_native_write_is_rolled_back(tmp_path, write_value):
    (path := tmp_path / "last run.csv").write_text("original")

    def forecast(sources, origin):
        write_value(path, len(sources["sales"]))
        return forecast_without_leak(sources, origin)

    assert audit(forecast, {"sales": SALES.copy()}, ORIGIN).verdict == "clean"
    assert path.read_text() == "original"


@pytest.mark.parametrize(
    ("path", "expected_name"),
    [('HERE / "sales.parquet"', "sales.parquet"), ('"exports/copy.bin"', "exports/copy.bin")],
)
def test_the_mirror_finds_a_read_that_no_hook_sees(tmp_path, monkeypatch, path, expected_name):
    monkeypatch.chdir(tmp_path)
    user_model.write_study(tmp_path, READ_NATIVELY.format(path), origins=FIRST_ORIGIN)
    (tmp_path / "exports").mkdir()
    shutil.copy(tmp_path / "sales.parquet", tmp_path / "exports" / "copy.bin")
    result = run_backtest(tmp_path)
    (message,) = [check.message for check in result.checks if "BYPASS" in check.message]
    assert (result.verdicts["mine"], f": {expected_name}." in message) == ("bypass", True)


def test_a_native_read_of_settings_or_of_an_allowed_file_is_clean(tmp_path):
    body = READ_NATIVELY.format('HERE / "a.toml"') + '+ pyarrow.OSFile(str(HERE / "w.csv")).size()'
    user_model.write_study(
        tmp_path, body, FUNCTION | {"allow_files": "w.csv"}, origins=FIRST_ORIGIN
    )
    (tmp_path / "a.toml").write_text("uplift = 2")
    (tmp_path / "w.csv").write_text("weight\n2")
    result = run_backtest(tmp_path)
    assert (result.verdicts["mine"], len(result.unwatched["mine"])) == ("clean", 1)


def test_the_terminal_the_report_and_the_summary_name_what_was_not_watched(tmp_path):
    study_file = user_model.write_study(
        tmp_path, 'os.system("hostname")\nreturn 1', origins=FIRST_ORIGIN
    )
    output = live_shops.invoke_cli("run", study_file, "--out", tmp_path / "out").output
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert (summary["verdict"], list(summary["unwatched"])) == ("clean", ["mine"])
    for text in (output, page, str(summary["unwatched"])):
        assert "seccomp" in text and "hostname" in text


def test_the_writes_of_a_run_that_crashes_are_rolled_back(tmp_path):
    (path := tmp_path / "notes.txt").write_text("original")

    def write_and_crash(sources, origin):
        path.write_text("overwritten")
        path.with_name("new.txt").write_text("created")
        os._exit(1)

    with pytest.raises(ForecasterError, match="exit status 1"):
        audit(write_and_crash, {"sales": SALES.copy()}, ORIGIN)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"notes.txt": "original"}
