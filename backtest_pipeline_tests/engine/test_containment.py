"""Users' code may exit, crash, hang or start programs. That costs its own fold, and no more."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline_tests import shops, user_model
from backtest_pipeline_tests.user_model import (
    FIRST_ORIGIN,
    FUNCTION,
    MODELS_BY_EXTENSION_POINT,
    get_user_model_values,
)

MISHAPS = {
    "os._exit(0)": "ended its process (exit status 0)",
    "sys.exit(4)": "SystemExit: 4",
    "os.kill(os.getpid(), 9)": "ended its process (signal 9)",
    "10**10**10": "did not finish within 2 seconds",  # it holds the interpreter's lock
}
STARTS_TWO = """
    for apart in ({apart}):
        pid = subprocess.Popen(["sleep", "100"], start_new_session=apart).pid
        open(HERE / "pids", "a").write(f"{{pid}} {{os.getpid()}} ")
    time.sleep({seconds})
    return 1
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def find_live_processes(directory):
    pids = set(map(int, (directory / "pids").read_text().split()))
    running = (p for p in psutil.process_iter(["status"]) if p.pid in pids)
    return [p for p in running if p.info["status"] != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(("mishap", "workers"), [*zip(MISHAPS, (1, 2, 2, 1), strict=True)])
def test_a_mishap_fails_its_own_fold_by_name(tmp_path, mishap, workers):
    user_model.write_study(
        tmp_path, f"return eval({mishap!r}) if day == 8 else 1", FUNCTION | {"timeout": "2 seconds"}
    )
    result = run_backtest(tmp_path, audit=workers == 2, workers=workers)
    (failed,) = result.failed_folds
    assert (failed["model"], failed["origin"]) == ("mine", shops.ORIGINS[1])
    assert MISHAPS[mishap] in failed["error"]
    assert get_user_model_values(result, "verdict")[1] == "unaudited"


@pytest.mark.parametrize("place", ["estimator", "step", "features"])
def test_an_exit_is_contained_wherever_the_code_sits(tmp_path, place):
    user_model.write_study(
        tmp_path, "os._exit(0)", MODELS_BY_EXTENSION_POINT[place], origins=FIRST_ORIGIN
    )
    result = run_backtest(tmp_path, audit=False, workers=1)
    assert result.folds["status"].tolist() == ["ok", "failed"]
    assert "exit status 0" in result.failed_folds[0]["error"]


def test_the_timeout_holds_for_scikit_learns_own_estimators():
    params = {"n_estimators": 10**6}
    slow = {"estimator": "sklearn.ensemble.GradientBoostingRegressor", "params": params}
    study = shops.make_study(models={"slow": slow | {"timeout": "1 second"}}, origins=FIRST_ORIGIN)
    (failed,) = run_backtest(
        study, sources=shops.make_frames(), audit=False, workers=1
    ).failed_folds
    assert "did not finish within 1 second" in failed["error"]


def test_a_module_that_ends_its_process_when_imported_is_refused(tmp_path):
    user_model.write_study(tmp_path, top="os._exit(0)")
    with pytest.raises(
        InputError, match=r'line \d+: importing the code of "mine" ended its process'
    ):
        run_backtest(tmp_path)


def test_programs_that_a_model_starts_end_with_its_fold(tmp_path):
    user_model.write_study(
        tmp_path, STARTS_TWO.format(apart="False, True", seconds=0), origins=FIRST_ORIGIN
    )
    assert run_backtest(tmp_path, audit=False).ok
    assert wait_until(lambda: not find_live_processes(tmp_path))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_a_run_that_is_killed_or_interrupted(tmp_path, how):
    user_model.write_study(
        tmp_path, STARTS_TWO.format(apart="False,", seconds=100), origins=FIRST_ORIGIN
    )
    start = "import signal; signal.signal(2, signal.default_int_handler); import runpy; "
    start += "runpy.run_module('backtest_pipeline', run_name='__main__')"
    command = [sys.executable, "-c", start, "run", "study.yaml"]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        assert wait_until(
            lambda: (tmp_path / "pids").exists() and len(find_live_processes(tmp_path)) == 2
        )
        os.killpg(process.pid, how)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    assert wait_until(lambda: not find_live_processes(tmp_path))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_one_worker_means_one_core_whatever_the_code_asks_for(tmp_path, monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    body = """
        import joblib, threadpoolctl
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return max(len(os.sched_getaffinity(0)), joblib.cpu_count(), *pools)
    """
    user_model.write_study(tmp_path, body, origins=FIRST_ORIGIN)
    one, two = (
        get_user_model_values(run_backtest(tmp_path, audit=False, workers=n))[0] for n in (1, 2)
    )
    assert two == 2 * one
