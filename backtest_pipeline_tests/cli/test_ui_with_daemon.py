"""`backtest ui` with its real daemon, in a browser that blocks and records outside requests."""

import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest

from backtest_pipeline.defs.deployment.liveness import fail_dead_runs
from backtest_pipeline_tests import live_shops, shops
from backtest_pipeline_tests.receiver import Receiver
from backtest_pipeline_tests.servers import (
    assert_text_visible,
    block_external_requests,
    start_server,
    wait_for_tick,
    wait_until,
    write_live_study,
)

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
WITH_MINE = {"naive": shops.NAIVE, "mine": live_shops.USER_MODEL}


@pytest.fixture
def page(browser_page):
    outside = block_external_requests(browser_page)
    yield browser_page
    assert outside == []


@contextmanager
def deploy_studies(directory, *others):
    """A live study with a model that crashes, and the others. Each has had one `backtest run`."""
    (directory / "mine.py").write_text(live_shops.FAILING_CODE)
    files, home = [write_live_study(directory, models=WITH_MINE)[0], *others], directory / "home"
    with Receiver() as receiver:
        settings = {"DAGSTER_HOME": str(home), "BACKTEST_ALERT_URLS": receiver.url}
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            for name, value in settings.items():
                patch.setenv(name, value)
            for file in files:
                assert live_shops.invoke_cli("run", file).exit_code in (0, 1)
        with (
            start_server(directory, "backtest_pipeline", "ui", *files, **settings) as address,
            dg.DagsterInstance.from_config(str(home)) as instance,
        ):
            yield SimpleNamespace(
                address=address, instance=instance, alerts=receiver.messages, files=files
            )


@pytest.fixture(scope="module")
def three_study_ui(tmp_path_factory):
    plain = {"models": {"naive": shops.NAIVE}, "origins": {"at": ["2024-04-01 06:00"]}}
    locked = {"models": WITH_MINE, "holdout": {"from": "2024-04-15"}}
    others = [
        shops.write_study(tmp_path_factory.mktemp(name), name=name, **changes)
        for name, changes in {"locked": locked, "edited": plain}.items()
    ]
    others[0].with_name("mine.py").write_text(live_shops.LEAKING_CODE)
    with deploy_studies(tmp_path_factory.mktemp("three"), *others) as ui:
        yield ui


def re_execute_run(page, ui):
    """Re-execute the live study's run from its page. It must end as before, with no new alert."""

    def list_runs():
        return ui.instance.get_runs(dg.RunsFilter(job_name="shops_backtest"))

    def has_ended():
        # The sensor's own test, so that no moment of the run escapes it.
        fail_dead_runs(ui.instance, lambda _: True)
        return len(list_runs()) == 2 and list_runs()[0].is_finished

    wait_for_tick(ui.instance, "shops_alerts")
    (parent,) = list_runs()
    page.goto(f"{ui.address}/runs/{parent.run_id}")
    assert_text_visible(page, re.compile(r"complete failed on shops/forecasts\.\s+mine: OSError"))
    page.get_by_role("button", name="Re-execute all").click()
    page.wait_for_url(lambda url: parent.run_id not in url)
    page.goto("about:blank")  # The UI polls, which would slow the run.
    wait_until(has_ended)
    wait_for_tick(ui.instance, "shops_alerts")
    child, _ = list_runs()
    assert (child.parent_run_id, child.status.name) == (parent.run_id, "SUCCESS")
    titles = [alert["title"] for alert in ui.alerts if alert["title"].startswith("shops")]
    assert titles == ["shops: complete on forecasts failed"]


def test_a_run_of_the_command_is_re_executed_while_the_sensors_run(three_study_ui, page):
    re_execute_run(page, three_study_ui)
    page.goto(f"{three_study_ui.address}/runs")
    assert_text_visible(page, "failed_checks: complete")


def test_a_locked_origins_checks_are_skipped_and_hide_no_leak(three_study_ui, page):
    page.goto(f"{three_study_ui.address}/assets/locked/forecasts?view=checks&checkDetail=complete")
    assert_text_visible(page, "Execution history")
    page.get_by_role("tab", name="Partitions").last.click()
    for count in (r"Passed\s*\(2\)", r"Skipped\s*\(1\)"):
        assert_text_visible(page, re.compile(count))
    assert_text_visible(page, re.compile(r"no_leakage\s*Failed"))


def test_a_typo_in_one_study_of_three_shows_its_reason_and_alerts(three_study_ui, page):
    file = three_study_ui.files[-1]
    good = file.read_text()
    file.write_text(good.replace("horizon", "horizn"))
    (alert,) = wait_until(
        lambda: [a for a in three_study_ui.alerts if a["title"].startswith("edited")]
    )
    assert 'unknown key "horizn"' in alert["message"]
    page.goto(alert["message"].split()[-1])
    page.get_by_text("View error").click()
    assert_text_visible(page, 'unknown key "horizn"')
    page.goto(f"{three_study_ui.address}/jobs")
    for job in ("shops_backtest", "locked_backtest"):
        assert_text_visible(page, job)
    assert not page.get_by_text("edited_backtest").count()
    file.write_text(good)
    assert_text_visible(page, "edited_backtest")


def test_on_postgres_west_of_utc_no_run_is_taken_for_dead(postgres_address, page, tmp_path):
    pytest.importorskip("dagster_postgres")
    manual = (CHECKOUT / "docs/reference/live.md").read_text("utf-8")
    (settings,) = re.findall(r"(?s)```yaml\n(storage:.*?)```", manual)
    settings = settings.replace("USER:PASSWORD@HOST:PORT/DATABASE", postgres_address)
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "dagster.yaml").write_text(settings)
    with deploy_studies(tmp_path) as ui:
        re_execute_run(page, ui)
        record = ui.instance.get_run_records(limit=1)[0]
        assert record.end_time - record.update_timestamp.timestamp() > 6 * 3600


def test_the_ui_re_executes_a_run_in_a_directory_with_url_characters(page, tmp_path):
    (directory := tmp_path / "Q1%20plan? #2").mkdir()
    with deploy_studies(directory) as ui:
        re_execute_run(page, ui)
    assert [path.name for path in tmp_path.iterdir()] == [directory.name]


def test_the_checkouts_page_asks_for_nothing_outside(page, tmp_path):
    for name in ("workspace.yaml", "dagster.yaml", ".env", "data"):
        (tmp_path / name).symlink_to(CHECKOUT / name)
    with start_server(tmp_path, "dagster_webserver", "-w", "workspace.yaml") as address:
        page.goto(f"{address}/jobs")
        for job in ("auckland_backtest", "rides_live_backtest"):
            assert_text_visible(page, job)
