import os
import platform
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline.errors import WorkerDied
from backtest_pipeline.runtime.workers.pool import map_in_parallel, map_in_workers
from backtest_pipeline.runtime.workers.resources import limit_cores
from backtest_pipeline_tests import shops

# It kills the Dask worker that started it at the second origin, the first time only.
FRAGILE = """
import os, time
from sklearn.linear_model import Ridge
class Fragile(Ridge):
    def fit(self, X, y):
        if len(X) == {rows} and not os.path.exists({note!r}):
            open({note!r}, "w").close()
            os.kill(os.getppid(), 9)
            time.sleep(9)
        return super().fit(X, y)
"""


def write_fragile_study(directory, note, **changes):
    rows = 3 * 90  # three shops, from 8 January to 6 April
    (directory / "fragile.py").write_text(FRAGILE.format(rows=rows, note=note))
    return shops.write_study(directory, models={"m": {"estimator": "fragile.Fragile"}}, **changes)


def test_results_do_not_depend_on_the_number_of_workers():
    boosted = {"estimator": "lightgbm.LGBMRegressor", "params": {"n_estimators": 5, "verbose": -1}}
    study = shops.make_study(
        models={"ridge": shops.RIDGE, "boosted": boosted}, quantiles=[0.1, 0.9]
    )
    one, three = (
        run_backtest(study, sources=shops.make_frames(), audit=False, workers=n) for n in (1, 3)
    )
    assert one.ok
    pd.testing.assert_frame_equal(one.forecasts, three.forecasts, check_exact=True)


def test_a_worker_that_dies_at_this_packages_own_work_is_named_by_its_item():
    with limit_cores(2), pytest.raises(WorkerDied, match="died at 3"):
        list(map_in_parallel(lambda n: n == 3 and os._exit(1), range(5)))


def test_an_error_in_a_worker_is_raised_here_and_outcomes_keep_their_order():
    with limit_cores(2):
        assert list(map_in_parallel(lambda n: time.sleep(0.1 * (n == 0)) or n, range(4))) == [
            0,
            1,
            2,
            3,
        ]
        with pytest.raises(ZeroDivisionError):
            list(map_in_parallel(lambda n: 1 / n, range(3)))


def test_a_fork_gives_no_warning_though_the_callers_own_still_does(recwarn):
    with limit_cores(2):
        assert list(map_in_parallel(abs, [-1, -2])) == [1, 2]
    assert not recwarn.list
    with ThreadPoolExecutor(1) as thread:
        os.waitpid(thread.submit(lambda: os.fork() or os._exit(0)).result(), 0)
    assert "use of fork" in str(recwarn.pop(DeprecationWarning).message)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_result_though_a_worker_dies_halfway(tmp_path):
    from distributed import Client, LocalCluster

    (directory := tmp_path / "study").mkdir()
    note = tmp_path / "died"
    file = write_fragile_study(directory, str(note))
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=0, **options) as cluster:
        # The workers start elsewhere, so the study's module can only reach them by the network.
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        workers = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
        try:
            with Client(cluster, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=120)
            remote = run_backtest(file, dask=cluster.scheduler_address)
            ended = sorted(worker.poll() is not None for worker in workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert (note.exists(), ended, remote.verdict) == (True, [False, True], "clean")
    pd.testing.assert_frame_equal(remote.forecasts, run_backtest(file, audit=False).forecasts)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators take no such hint")
def test_a_worker_reuses_the_memory_of_its_last_task():
    def pages_touched(_):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        arrays = [np.ones(50_000) for _ in range(100)]  # some 10,000 pages
        return len(arrays), resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    *_, (_, last) = map_in_workers(pages_touched, range(3), max_workers=1)
    assert last < 1000
