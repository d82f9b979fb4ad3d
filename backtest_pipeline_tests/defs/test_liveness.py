import multiprocessing
import os
import time
from contextlib import suppress

import dagster as dg
import pytest
import time_machine

from backtest_pipeline.defs.deployment.instance import open_instance
from backtest_pipeline.defs.deployment.liveness import fail_dead_runs, hold_run_lock


@dg.job
def idle():
    pass


@pytest.fixture
def instance(tmp_path):
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    with open_instance(tmp_path) as instance:
        yield instance


def create_run(instance, status, **options):
    run = instance.create_run_for_job(idle, status=dg.DagsterRunStatus[status], **options)
    instance.report_engine_event("on its way", run)
    return run


def get_status_after(seconds, instance, run):
    with time_machine.travel(time.time() + seconds):
        fail_dead_runs(instance, lambda _: True)
    return instance.get_run_by_id(run.run_id).status.name


def test_a_run_whose_process_died_fails_and_its_re_execution_does_not(instance):
    parent = create_run(instance, "STARTED")

    def exit_holding_lock():
        with hold_run_lock(instance, parent.run_id):
            os._exit(9)

    process = multiprocessing.get_context("fork").Process(target=exit_holding_lock)
    process.start()
    process.join()
    lineage = {"parent_run_id": parent.run_id, "root_run_id": parent.run_id}
    child = create_run(
        instance, "STARTING", tags=instance.get_run_by_id(parent.run_id).tags, **lineage
    )
    assert [get_status_after(0, instance, run) for run in (parent, child)] == [
        "FAILURE",
        "STARTING",
    ]


def test_a_run_lives_while_a_process_holds_it_and_between_the_processes_of_its_steps(instance):
    run = create_run(instance, "STARTED")
    with hold_run_lock(instance, run.run_id):
        assert get_status_after(3 * 86_400, instance, run) == "STARTED"
    assert get_status_after(3600, instance, run) == "STARTED"
    assert get_status_after(2 * 86_400, instance, run) == "FAILURE"


def test_a_run_that_never_starts_fails_after_a_quarter_of_an_hour(instance):
    run = create_run(instance, "STARTING")
    assert [get_status_after(n * 60, instance, run) for n in (14, 16)] == ["STARTING", "FAILURE"]


def test_a_run_whose_end_could_not_be_stored_fails_and_its_lock_goes_later(instance, tmp_path):
    run = create_run(instance, "STARTED")
    with suppress(OSError), hold_run_lock(instance, run.run_id):
        raise OSError
    assert get_status_after(0, instance, run) == "FAILURE"
    get_status_after(2 * 86_400, instance, run)
    assert not list((tmp_path / "processes").iterdir())
