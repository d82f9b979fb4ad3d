"""The commands on Python for Windows. `.ci/windows-setup` installs it under Wine."""

import json
import os
import subprocess
from http.client import HTTPConnection
from pathlib import Path

import pandas as pd
import psutil
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops, user_model
from backtest_pipeline_tests.servers import find_free_port, is_listening, wait_until

WINDOWS_PYTHON = os.environ.get("WINDOWS_PYTHON")
ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WINDOWS_PYTHON, reason="requires WINDOWS_PYTHON"),
]

LEAKING_SCRIPT = """\
import pandas as pd
sales = pd.read_csv("sales.csv", parse_dates=["date"])
train, test = sales[:-7], sales[-7:]
level = sales.y.mean()
pred = test[["date"]].assign(forecast=level + 0.1 * train.y.iloc[-1])
"""
PYTHON_API_SCRIPT = """\
import subprocess, sys, time
import pandas as pd, psutil
from backtest_pipeline import backtest
from backtest_pipeline.errors import TimedOut
from backtest_pipeline.runtime.workers.deadline import limit_time
from backtest_pipeline.runtime.workers.pool import map_in_workers

frame = pd.DataFrame({"date": pd.date_range("2025-01-01", periods=90), "y": range(90)})
def constant(sources, origin, rows):
    return rows.assign(forecast=42.0)
result = backtest(
    frame, horizon=2, origins=1, available_after="0 days", models=[constant], audit=False
)
print(sys.platform, result.forecasts.query("model == 'constant'").forecast.tolist())

def start_program(_):
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid
(pid,) = map_in_workers(start_program, [None])
try:
    with limit_time(3, "timed out"):
        list(map_in_workers(time.sleep, [600]))
except TimedOut as error:
    time.sleep(3)
    print(error, psutil.pid_exists(pid))
"""


def start_python(directory, *arguments):
    return subprocess.Popen(
        [WINDOWS_PYTHON, *map(str, arguments)],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": f"Z:{ROOT}", "DAGSTER_HOME": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )


def run_python(directory, *arguments, expected_status=0):
    with start_python(directory, *arguments) as process:
        output, errors = process.communicate(timeout=1500)
    assert process.returncode == expected_status, output + errors
    return output


def run_command(directory, *arguments, **options):
    return run_python(directory, "-m", "backtest_pipeline", *arguments, **options)


def test_a_function_model_and_an_estimator_forecast_as_on_linux(tmp_path):
    directory = tmp_path / "Łódź shops"
    directory.mkdir()
    models = {"naive": shops.NAIVE, "ridge": shops.RIDGE, "mine": user_model.FUNCTION}
    user_model.write_study(directory, models=models, origins=user_model.FIRST_ORIGIN)
    expected = run_backtest(directory, audit=False).forecasts
    assert "Verdict: clean" in run_command(directory, "run", "study.yaml", "--workers", 1)
    actual = pd.read_parquet(directory / "results" / "shops" / "forecasts.parquet")
    assert set(actual["model"]) == set(models)
    assert actual["forecast"].tolist() == pytest.approx(expected["forecast"].tolist(), rel=1e-5)


def test_a_model_is_approved_and_gives_the_next_forecast(tmp_path):
    shops.write_study(
        tmp_path,
        models={"naive": {"seasonal_naive": 1}, "weekly": shops.NAIVE},
        holdout={"from": "2024-04-15", "to": "2024-04-15"},
        gates=[{"metric": "wape", "at_most": 0.9}],
    )
    run_command(tmp_path, "holdout", "study.yaml", "--model", "weekly")
    decision = json.loads((tmp_path / "results" / "shops" / "decision.json").read_text("utf-8"))
    assert (decision["decision"], decision["model"]) == ("launch", "weekly")
    run_command(tmp_path, "forecast", "study.yaml", "--model", "weekly", "-o", "next.csv")
    expected = run_backtest(tmp_path, audit=False).forecast("weekly")["forecast"]
    actual = pd.read_csv(tmp_path / "next.csv")["forecast"]
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=1e-5)


def test_the_script_audit_names_the_leaking_line(tmp_path):
    sales = shops.make_frames(shops=["a"])["sales"].drop_duplicates("date")
    sales.assign(y=sales["sales"])[["date", "y"]].to_csv(tmp_path / "sales.csv", index=False)
    (tmp_path / "model.py").write_text(LEAKING_SCRIPT)
    options = "--data", "sales.csv:date", "--output", "pred", "--format", "json"
    report = json.loads(run_command(tmp_path, "audit", "model.py", *options, expected_status=1))
    assert (report["verdict"], report["findings"][0]["line"]) == ("leak", 4)


def test_a_frame_is_backtested_and_a_time_limit_ends_a_workers_programs(tmp_path):
    (tmp_path / "script.py").write_text(PYTHON_API_SCRIPT)
    assert run_python(tmp_path, "script.py").splitlines()[-2:] == [
        "win32 [42.0, 42.0]",
        "timed out False",
    ]


def test_the_ui_serves_a_study(tmp_path):
    def query_jobs():
        assert process.poll() is None, process.communicate()
        if not is_listening(port):
            return None
        connection = HTTPConnection("127.0.0.1", port, timeout=300)
        query = "{repositoriesOrError {... on RepositoryConnection {nodes {jobs {name}}}}}"
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/graphql", json.dumps({"query": query}), headers)
        return connection.getresponse().read().decode()

    shops.write_study(tmp_path)
    port = find_free_port()
    arguments = "-m", "backtest_pipeline", "ui", "study.yaml", "--port", port
    with start_python(tmp_path, *arguments) as process:
        try:
            assert "shops_backtest" in wait_until(query_jobs)
        finally:  # Wine detaches the processes that a Windows program starts.
            for each in psutil.process_iter(["cwd"]):
                if each.info["cwd"] == str(tmp_path) and each.pid != os.getpid():
                    each.kill()
