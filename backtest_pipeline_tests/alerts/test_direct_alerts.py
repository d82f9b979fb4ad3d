"""Under cron, a run that cannot start or cannot use its outbox still sends an alert."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from backtest_pipeline import load_study
from backtest_pipeline.alerts.receivers import RECEIVERS_VARIABLE
from backtest_pipeline.config.results_directory import open_owned_store
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import LIVE, invoke_cli, travel_to, write_study
from backtest_pipeline_tests.receiver import Receiver

OUTPUT_DIRECTORY = Path("results/shops")


@pytest.fixture
def receiver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Receiver() as listening:
        monkeypatch.setenv(RECEIVERS_VARIABLE, listening.url)
        yield listening


@pytest.fixture
def file(tmp_path):
    file = write_study(
        tmp_path, models={"naive": shops.NAIVE}, origins=LIVE | {"from": "2024-04-15"}
    )
    open_owned_store(load_study(file), tmp_path / OUTPUT_DIRECTORY)
    return file


def run_command(*arguments, time="2024-04-15 06:01"):
    with travel_to(time):
        return invoke_cli("run", *arguments).exit_code


def replace_in_file(file, old, new):
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("inject_fault", "cause"),
    [
        (lambda file: replace_in_file(file, "horizon", "horizn"), 'unknown key "horizn"'),
        (lambda file: replace_in_file(file, "name: shops", "name: stores"), 'was called "shops"'),
        (Path.unlink, "cannot read the study file"),
    ],
    ids=["a typo", "a new name", "a lost file"],
)
def test_each_monday_without_a_run_has_one_alert(inject_fault, cause, file, receiver):
    inject_fault(file)
    assert [run_command(file), run_command(file), run_command(".", time="2024-04-22 06:01")] == [
        2,
        2,
        2,
    ]
    messages = [message["message"] for message in receiver.messages]
    assert [cause in message for message in messages] == [True, True]
    assert len((OUTPUT_DIRECTORY / "alerts.jsonl").read_text().splitlines()) == 2


def test_a_typo_in_another_study_or_in_one_that_has_ended_sends_nothing(file, receiver):
    file.with_name("trial.yaml").write_text("horizn: 7")
    assert run_command("trial.yaml") == run_command("trial.yaml", "--out", OUTPUT_DIRECTORY) == 2
    replace_in_file(file, "  from:", "  to: '2024-04-22'\n  from:")
    open_owned_store(load_study(file), OUTPUT_DIRECTORY)
    replace_in_file(file, "horizon", "horizn")
    assert (run_command(file), receiver.messages) == (2, [])


def test_a_deployment_that_counts_as_a_copy_alerts_and_writes_nothing(file, receiver):
    Path("v2").mkdir()
    before = sorted(OUTPUT_DIRECTORY.rglob("*"))
    assert run_command(shutil.copy(file, "v2")) == 2
    (message,) = receiver.messages
    assert (
        "belongs to the study" in message["message"]
        and sorted(OUTPUT_DIRECTORY.rglob("*")) == before
    )


def test_a_full_disk_blocks_the_forecast_but_not_the_alert(file, receiver, monkeypatch):
    def sync(descriptor, real=os.fsync):
        if str(OUTPUT_DIRECTORY) in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    assert (run_command(file), (OUTPUT_DIRECTORY / "issued").exists()) == (2, False)
    (message,) = receiver.messages
    assert "no room on the disk" in message["message"]
