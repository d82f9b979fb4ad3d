"""Runs that are killed, fill the disk, or run concurrently. Each is forked, to skip the imports."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pytest

from backtest_pipeline_tests import live_shops, shops
from backtest_pipeline_tests.live_shops import invoke_cli, travel_to

NOW = "2024-04-15 06:01"


def start_run(directory, max_file_size=None):
    def run_command():
        os.setsid()
        if max_file_size:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        with travel_to(NOW):
            completed = invoke_cli("run", directory / "study.yaml", "--out", directory / "out")
        sys.exit(completed.exit_code if not max_file_size or "room" in completed.stderr else 99)

    process = multiprocessing.get_context("fork").Process(target=run_command)
    process.start()
    return process


def wait_for_exit_code(process):
    process.join()
    return process.exitcode


def kill_after_timeout(process, seconds):
    process.join(seconds)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return wait_for_exit_code(process) == -signal.SIGKILL


def read_outputs(directory):
    output_directory = directory / "out"
    with live_shops.open_dagster_instance(directory) as instance:
        assert all(dagster_run.is_finished for dagster_run in instance.get_runs())
    return {
        "forecasts": pd.read_parquet(output_directory / "forecasts.parquet").to_csv(),
        "issued": pd.read_parquet(output_directory / "issued").drop(columns="issued_at").to_csv(),
        "models": json.loads((output_directory / "summary.json").read_text())["models"],
        "recorded": [
            len(pd.read_parquet(f))
            for f in sorted(output_directory.glob("store/recorded/*/*.parquet"))
        ],
    }


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """A study with a week to catch up on and new rows to record; and an undisturbed run of it."""
    start, control = (tmp_path_factory.mktemp(name) for name in ("start", "calm"))
    sales = shops.make_frames()["sales"].drop(columns="reported").drop_duplicates(["shop", "date"])
    source = {"path": "sales.parquet", "series": "shop", "time": "date", "available_after": "1 day"}
    settings = {"sources": {"sales": source}, "features": {"recent_means": [7]}}
    file = live_shops.write_study(start, {"sales": sales.query("date < '2024-04-01'")}, **settings)
    live_shops.approve_model(file, "ridge")
    live_shops.issue_forecast(file, "2024-04-01 06:01")
    live_shops.write_study(start, {"sales": sales.query("date < '2024-04-15'")}, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("DAGSTER_HOME", raising=False)
        shutil.copytree(start, control, dirs_exist_ok=True)
        with travel_to(NOW):
            assert (
                invoke_cli("run", control / "study.yaml", "--out", control / "out").exit_code == 0
            )
        yield start, read_outputs(control)


@pytest.mark.slow
def test_twenty_kills_at_seeded_moments_lose_nothing_and_change_no_result(scenario, tmp_path):
    start, undisturbed = scenario
    began = time.perf_counter()
    assert wait_for_exit_code(start_run(shutil.copytree(start, tmp_path / "timed"))) == 0
    length, chance = time.perf_counter() - began, random.Random(6)
    directory, published = shutil.copytree(start, tmp_path / "killed"), {}
    # In order, so that each run dies in work that the one before it had not reached.
    for share in sorted(chance.uniform(0.02, 0.8) for _ in range(20)):
        while not kill_after_timeout(start_run(directory), share * length):
            length *= 0.7
        published = {f: f.read_bytes() for f in directory.glob("out/issued/*.parquet")} | published
    assert wait_for_exit_code(start_run(directory)) == 0
    assert read_outputs(directory) == undisturbed
    assert {file: file.read_bytes() for file in published} == published


@pytest.mark.parametrize("max_file_size", [2_000, 600_000])
def test_a_full_disk_is_named_and_the_next_run_resumes(scenario, max_file_size, tmp_path):
    directory = shutil.copytree(scenario[0], tmp_path / "full")
    assert wait_for_exit_code(start_run(directory, max_file_size)) == 2
    assert wait_for_exit_code(start_run(directory)) == 0
    assert read_outputs(directory) == scenario[1]


def test_two_runs_at_once_do_not_damage_the_store(scenario, tmp_path):
    directory = shutil.copytree(scenario[0], tmp_path / "shared")
    assert list(map(wait_for_exit_code, [start_run(directory), start_run(directory)])) == [0, 0]
    assert read_outputs(directory) == scenario[1]


def test_the_store_holds_nothing_that_could_run(scenario):
    files = [
        file for file in (scenario[0] / "out").rglob("*") if file.is_file() and file.stat().st_size
    ]
    assert {file.suffix for file in files} == {".json", ".parquet", ".cache"}
    for file in (file for file in files if file.suffix == ".cache"):
        head, _, tables = file.read_bytes()[4:].partition(b"\n")
        assert json.loads(head).keys() == {"key", "notes", "access_log"}
        streams = pa.BufferReader(tables)
        while streams.tell() < streams.size():
            pa.ipc.open_stream(streams).read_all().validate(full=True)
