import re
import runpy
import socket
from pathlib import Path

import dagster as dg
import pytest

from backtest_pipeline_tests import live_shops, shops
from backtest_pipeline_tests.receiver import Receiver
from backtest_pipeline_tests.servers import (
    assert_text_visible,
    block_external_requests,
    find_free_port,
    start_server,
    wait_for_tick,
    wait_until,
    write_live_study,
)


@pytest.mark.slow
def test_a_leak_materialized_in_a_browser_shows_there_alerts_once_and_is_not_published(
    tmp_path, browser_page
):
    (tmp_path / "mine.py").write_text(live_shops.LEAKING_CODE)
    file, key = write_live_study(
        tmp_path, models={"naive": shops.NAIVE, "mine": live_shops.USER_MODEL}
    )
    live_shops.approve_model(file, "mine")
    page, outside = browser_page, block_external_requests(browser_page)
    command = "backtest_pipeline", "ui", file, "--out", tmp_path / "out"
    with (
        Receiver(up=False) as receiver,
        start_server(tmp_path, *command, BACKTEST_ALERT_URLS=receiver.url) as address,
    ):
        page.goto(f"{address}/locations/backtest_pipeline.definitions/jobs/shops_backtest")
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("dialog").get_by_role("button", name="Latest").click()
        page.get_by_role("dialog").get_by_role("button", name="Launch").click()
        page.get_by_role("dialog").wait_for(state="detached")
        page.goto("about:blank")  # The UI polls, which would slow the run.

        wait_until(lambda: receiver.rejected_count)
        receiver.is_up = True
        wait_until(lambda: receiver.messages)
        with live_shops.open_dagster_instance(tmp_path) as instance:
            wait_for_tick(instance, "shops_alerts")
            (run,) = instance.get_runs()

        (alert,) = receiver.messages
        page.goto(re.search(r"http\S+no_leakage", alert["message"])[0])
        assert_text_visible(page, re.compile("mine: LEAK +sales"))

    assert (run.status, outside) == (dg.DagsterRunStatus.SUCCESS, [])
    for part in ("Study: shops", f"no_leakage on forecasts failed at {key}", "LEAK  sales"):
        assert part in alert["message"]
    assert alert["message"].endswith(f"{address}/runs/{run.run_id}")
    assert set(live_shops.read_issued_forecast(tmp_path, key)["model"]) == {"naive"}
    for stored_file in filter(Path.is_file, tmp_path.rglob("*")):
        assert Receiver.SECRET.encode() not in stored_file.read_bytes()


def test_a_port_that_is_taken_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = "--out", tmp_path / "out", "--port", taken.getsockname()[1]
        completed = live_shops.invoke_cli("ui", shops.write_study(tmp_path), *options)
    assert (completed.exit_code, "Choose another --port" in completed.stderr) == (2, True)


def test_a_restart_goes_on_past_a_broken_study_and_a_first_start_refuses_it(tmp_path, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.setenv("BACKTEST_ALERT_URLS", "jsn://127.0.0.1")
    monkeypatch.chdir(tmp_path)
    served = []
    monkeypatch.setattr(
        "backtest_pipeline.defs.deployment.services.run_services", lambda *a: served.append(a[-1])
    )
    good = (file := shops.write_study(tmp_path)).read_text()
    ends = []
    for text in (good + "typo: 1", good, good + "typo: 1"):
        file.write_text(text)
        ends.append(live_shops.invoke_cli("ui", ".", "--port", find_free_port()))
    assert [end.exit_code for end in ends] == [2, 0, 0]
    assert served == [[(file, tmp_path / "results" / "shops")]] * 2
    assert 'unknown key "typo"' in ends[2].stderr and "receiver 1 is not a URL" in ends[1].stderr


def test_the_checkouts_workspace_loads_both_examples(tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(Path(__file__).parents[2] / "data")
    monkeypatch.chdir(tmp_path)
    defs = runpy.run_module("backtest_pipeline.definitions")["defs"]
    dg.Definitions.validate_loadable(defs)
    assert defs.resolve_job_def("auckland_backtest")
    assert defs.resolve_sensor_def("rides_live_alerts").default_status.name == "RUNNING"
    schedule = defs.resolve_schedule_def("rides_live_schedule")
    assert (schedule.cron_schedule, schedule.default_status.name) == ("0 6 * * 1", "RUNNING")
