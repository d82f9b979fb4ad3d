"""Workers as Windows and macOS start them."""

import os
import subprocess
import sys

import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline.runtime.workers.pool import WorkerFailure, map_in_workers
from backtest_pipeline_tests import shops, user_model


@pytest.fixture(autouse=True)
def spawn_only(monkeypatch):
    monkeypatch.setenv("BACKTEST_START_METHOD", "spawn")
    monkeypatch.delattr(os, "fork", raising=False)


def test_a_worker_is_reused_with_the_callers_current_directory_and_variables(tmp_path, monkeypatch):
    def describe_process(_):
        return os.getpid(), os.getcwd(), os.environ.get("UPLIFT")  # noqa: PTH109

    (first,) = map_in_workers(describe_process, [None])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UPLIFT", "2")
    (second,) = map_in_workers(describe_process, [None])
    assert first[0] != os.getpid()
    assert second == (first[0], str(tmp_path), "2")


def test_the_timeout_excludes_the_interpreters_start_up():
    def exit_or_sleep(seconds):
        return __import__("time").sleep(seconds) if seconds else os._exit(3)

    assert list(map_in_workers(exit_or_sleep, [0, 0.01, 60], lambda _: 0.4, max_workers=1)) == [
        WorkerFailure("ended its process (exit status 3)"),
        None,
        WorkerFailure("did not finish within 0.4 seconds"),
    ]


@pytest.mark.slow
def test_no_two_folds_of_user_code_share_a_process(tmp_path):
    user_model.write_study(tmp_path, 'print(os.getpid(), file=open(HERE / "pids", "a"))\nreturn 1')
    assert run_backtest(tmp_path, audit=False, workers=1).ok
    pids = (tmp_path / "pids").read_text().split()
    assert len(set(pids)) == len(pids) == 3


@pytest.mark.slow
def test_a_library_estimator_needs_no_interpreter_per_fold(monkeypatch):
    commands, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda c, **k: commands.append(c) or popen(c, **k))
    boosted = {"estimator": "lightgbm.LGBMRegressor", "params": {"n_estimators": 5, "verbose": -1}}
    result = run_backtest(
        shops.make_study(models={"m": boosted}), sources=shops.make_frames(), workers=1
    )
    assert (result.verdict, result.unwatched) == ("clean", {})
    assert len([command for command in commands if command[0] == sys.executable]) <= 1


@pytest.mark.slow
def test_a_module_that_audits_itself_at_import_is_rejected(tmp_path):
    (tmp_path / "unguarded.py").write_text(
        "import pandas as pd\n"
        "from backtest_pipeline import audit\n"
        "def forecast(sources, origin): return sources['s'].y.to_numpy()[:1]\n"
        "days = pd.date_range('2026-01-01', periods=9)\n"
        "frame = pd.DataFrame({'day': days, 'available_at': days, 'y': range(9)})\n"
        "audit(forecast, {'s': frame}, '2026-01-05')\n"
    )
    command = [sys.executable, "-c", "import unguarded"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert 'if __name__ == "__main__"' in process.stderr
