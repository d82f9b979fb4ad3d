"""What a fork inherits, and what seccomp changes, must not affect a model."""

import os
import signal
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import pytest

from backtest_pipeline.auditing.isolation.isolated_call import call_in_isolation
from backtest_pipeline.runtime.workers.start_method import can_fork

pytestmark = pytest.mark.skipif(not can_fork(), reason="requires fork")


def call_in_worker(function):
    (outcome,) = call_in_isolation(lambda *_: function(), [{}], pd.Timestamp(0), 120)
    return outcome.error or outcome.output


def compute_in_process_pool():
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(abs, -100).result()


def test_a_model_may_use_a_process_pool_after_the_caller_has():
    assert compute_in_process_pool() == call_in_worker(compute_in_process_pool) == 100


def test_a_periodic_signal_does_not_fail_file_system_calls(tmp_path):
    def count_failures():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        failure_count = 0
        for _ in range(150):
            (tmp_path / "directory").mkdir()
            failure_count += not (tmp_path.exists() and os.access(tmp_path, os.R_OK))
            (tmp_path / "directory").rmdir()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return failure_count

    assert call_in_worker(count_failures) == 0


def test_an_alarm_still_interrupts_a_blocking_read():
    def read_with_timeout():
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        os.read(os.pipe()[0], 1)

    assert "ZeroDivisionError" in call_in_worker(read_with_timeout)
