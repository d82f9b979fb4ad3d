"""Process pools, other programs and native code, with and without fork and Landlock."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from backtest_pipeline.auditing.targets.script.running import read_monitor, runner
from backtest_pipeline.cli import main
from backtest_pipeline.errors import InputError
from backtest_pipeline_tests.auditing.script.bakery import READ_CODE, get_reported_line, run_audit

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the scripts use POSIX commands")
CLEAN_FORECAST = "pred = [sum(sold[:50]) / 50] * 10\n"
FORECAST_FROM_LEVEL = "pred = {day: level + sold[49] for day in days[50:]}\n"
# The path is computed at run time, so only redirection within the reading process can change it.
COMPUTED_PATH = "os.path.join(os.environ['PROJECT'], 'sales.csv')"
SUM_WITH_AWK = "awk -F, '{s += $2} END {print s}' "


@pytest.fixture(autouse=True)
def export_project_directory(project, monkeypatch):
    monkeypatch.setenv("PROJECT", str(project))


@pytest.fixture(params=["default", "spawn"])
def start_method(request, monkeypatch):
    if request.param == "spawn":
        monkeypatch.setenv("BACKTEST_START_METHOD", "spawn")


@pytest.fixture
def without_landlock(monkeypatch):
    monkeypatch.setenv("BACKTEST_START_METHOD", "spawn")


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    "pool",
    [
        "ProcessPoolExecutor(1, get_context('forkserver'))",
        "ProcessPoolExecutor(1, get_context('spawn'))",
        "__import__('joblib').externals.loky.get_reusable_executor(1)",
    ],
    ids=["forkserver", "spawn", "loky"],
)
def test_pool_worker_reads_the_perturbed_data(pool):
    code = f"""
        import os
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context
        def compute_mean():
            return sum(float(row["sold"]) for row in csv.DictReader(open({COMPUTED_PATH}))) / 60
        if __name__ == "__main__":
            level = {pool}.submit(compute_mean).result()
            {FORECAST_FROM_LEVEL}
    """
    result = run_audit(code)
    assert (get_reported_line(result), result.unwatched) == (7, [])


@pytest.mark.slow
def test_python_subprocess_with_its_own_environment_reads_the_perturbed_data(start_method):
    Path("total.py").write_text(
        f"import csv, os\nrows = csv.DictReader(open({COMPUTED_PATH}))\n"
        "print(sum(float(row['sold']) for row in rows))"
    )
    code = f"""
        import os, subprocess, sys
        environment = dict(PROJECT=os.environ["PROJECT"])
        level = float(subprocess.check_output([sys.executable, "total.py"], env=environment))
        {FORECAST_FROM_LEVEL}
    """
    result = run_audit(code)
    assert (get_reported_line(result), result.unwatched) == (3, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression",
    [
        f"duckdb.execute('select avg(sold) from read_csv(?)', [{COMPUTED_PATH}]).fetchone()[0]",
        f"duckdb.sql('select avg(sold) from read_csv($p)', params=dict(p={COMPUTED_PATH}))"
        ".fetchall()[0][0]",
        f"float(subprocess.getoutput({SUM_WITH_AWK!r} + {COMPUTED_PATH}))",
        "sum(io.FileIO('PROJECT_LITERAL/sales.csv').read()) / 100",
    ],
    ids=["positional parameter", "named parameter", "shell command", "literal"],
)
def test_absolute_path_leads_native_code_to_the_perturbed_data(expression, project):
    expression = expression.replace("PROJECT_LITERAL", str(project))
    module = "duckdb" if "duckdb" in expression else "subprocess"
    result = run_audit(f"import io, os, {module}\nlevel = {expression}\n{FORECAST_FROM_LEVEL}")
    assert get_reported_line(result) == 2


@pytest.mark.parametrize(
    "expression",
    [
        pytest.param(f"sum(io.FileIO({COMPUTED_PATH}).read())", id="FileIO"),
        pytest.param("float(os.popen('sh total.sh').read())", marks=pytest.mark.slow, id="program"),
    ],
)
def test_read_of_the_real_data_file_is_a_bypass(expression, start_method):
    Path("total.sh").write_text(f'{SUM_WITH_AWK}"$PROJECT/sales.csv"')
    modification_time = Path("sales.csv").stat().st_mtime_ns
    result = run_audit(f"import io, os\nlevel = {expression}\n{FORECAST_FROM_LEVEL}")
    assert (result.verdict, result.findings[0].source) == ("bypass", "sales.csv")
    assert Path("sales.csv").stat().st_mtime_ns == modification_time


def test_single_read_by_an_unrelated_program_is_no_bypass(monkeypatch):
    def open_monitor(file):
        monitor = read_monitor.open_read_monitor(file)
        reset, pending_reads = monitor.reset, [file]
        monitor.reset = lambda: (reset(), pending_reads and pending_reads.pop().read_bytes())
        return monitor

    monkeypatch.setattr(runner, "open_read_monitor", open_monitor)
    assert run_audit(CLEAN_FORECAST).verdict == "clean"


@pytest.mark.slow
def test_missing_read_monitor_is_reported_only_if_a_program_ran(monkeypatch):
    monkeypatch.setattr(runner, "open_read_monitor", lambda file: None)
    assert run_audit(CLEAN_FORECAST).unwatched == []
    sentence = run_audit(f"import os\nos.system('true')\n{CLEAN_FORECAST}").unwatched[-1]
    assert "inotify" in sentence and "sales.csv" in sentence


def test_subprocess_write_without_landlock_goes_to_a_copy_and_is_reported(
    without_landlock, project
):
    Path("notes.txt").write_text("original")
    Path("large.bin").write_bytes(bytes(3 * 2**20))
    Path("plan.py").write_text(
        f"{READ_CODE}{CLEAN_FORECAST}import os\n"
        f"assert not os.system('echo new > {project}/notes.txt; echo new > large.bin')\n"
        "assert not os.system('echo newer >> \"$PROJECT/notes.txt\"')\n"
        "assert open('notes.txt').read() == 'new\\nnewer\\n'\n"
    )
    arguments = ["audit", "plan.py", "--data=sales.csv:day", "--output=pred", "--format=json"]
    report = json.loads(CliRunner().invoke(main, arguments).stdout)
    assert report["verdict"] == "clean"
    assert "Landlock" in report["unwatched"][0] and "echo" in report["unwatched"][0]
    assert Path("notes.txt").read_text() == "original"
    assert Path("large.bin").stat().st_size == 3 * 2**20


def test_unredirected_python_write_is_rejected_without_landlock(without_landlock):
    Path("notes.txt").write_text("original")
    with pytest.raises(InputError, match="PermissionError"):
        run_audit("import io, os\nio.FileIO(os.environ['PROJECT'] + '/notes.txt', 'w')")
    assert Path("notes.txt").read_text() == "original"


# Starts a process in a new session, and records both pids.
HANGING_SCRIPT = """\
import os, subprocess, time
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
with open(os.path.expanduser("~/.cache/pids"), "w") as file:
    file.write(f"{os.getpid()} {child.pid}\\n")
time.sleep(60)
"""


@pytest.fixture
def pid_file(tmp_path, monkeypatch):
    """A file in the cache directory, which a run shares with the user."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    file = tmp_path / "home" / ".cache" / "pids"
    file.parent.mkdir(parents=True)
    file.touch()
    return file


@pytest.mark.slow
def test_timeout_kills_the_process_tree(start_method, pid_file):
    with pytest.raises(InputError, match="had not ended"):
        run_audit(HANGING_SCRIPT, timeout=2)
    run_pid, child_pid = map(int, pid_file.read_text().split())
    assert wait_until(lambda: not is_running(run_pid) and not is_running(child_pid))


@pytest.mark.slow
def test_processes_die_with_a_killed_audit(start_method, pid_file, tmp_path):
    Path("plan.py").write_text(HANGING_SCRIPT)
    arguments = ["audit", "plan.py", "--data=sales.csv:day", "--output=pred"]
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[3]),
        "TMPDIR": str(tmp_path),
    }
    command = [sys.executable, "-m", "backtest_pipeline", *arguments]
    with subprocess.Popen(command, env=environment) as process:
        has_started = wait_until(pid_file.read_text, timeout=60)
        pids = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.kill()
    assert has_started and set(map(int, pid_file.read_text().split())) <= set(pids)
    assert wait_until(lambda: not any(map(is_running, pids)))
