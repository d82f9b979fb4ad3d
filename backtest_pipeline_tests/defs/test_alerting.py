import json

import dagster as dg
import pytest
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

from backtest_pipeline import definitions_for, load_study
from backtest_pipeline.defs.alerting import send_alerts
from backtest_pipeline.defs.deployment.instance import open_instance, write_ui_address
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline_tests import live_shops, shops
from backtest_pipeline_tests.live_shops import FAILING_CODE, USER_MODEL, invoke_cli, travel_to

MISSING_FUNCTION_MODEL = {"function": "gone:forecast"}


def read_alerts(directory):
    file = directory / "out" / "alerts.jsonl"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


@pytest.mark.slow
def test_a_backfill_of_several_runs_sends_one_alert_once_it_has_ended(tmp_path):
    (tmp_path / "mine.py").write_text(FAILING_CODE)
    file, output_directory = (
        shops.write_study(tmp_path, models={"mine": USER_MODEL}),
        tmp_path / "out",
    )
    job = definitions_for([(file, output_directory)]).resolve_job_def("shops_backtest")
    wiring = StudyContext(load_study(file), output_directory)
    backfill = PartitionBackfill("many", BulkActionStatus.REQUESTED, False, {}, 0.0)
    with open_instance(tmp_path / "home") as instance:
        instance.add_backfill(backfill)
        for key in ("2024-04-01T0600", "2024-04-08T0600"):
            job.execute_in_process(
                instance=instance,
                partition_key=key,
                asset_selection=[wiring.build_asset_key("forecasts")],
                tags={"dagster/backfill": "many"},
            )
            send_alerts(instance, wiring)
        assert read_alerts(tmp_path) == []
        instance.update_backfill(backfill.with_status(BulkActionStatus.COMPLETED_SUCCESS))
        for _ in range(2):
            send_alerts(instance, wiring)
    (alert,) = read_alerts(tmp_path)
    assert (
        "complete on forecasts failed at 2 origins, 2024-04-01T0600 to 2024-04-08" in alert["body"]
    )
    assert alert["body"].endswith("/runs/b/many")


@pytest.mark.slow
def test_a_missing_file_and_a_broken_candidate_alert_once_and_the_baseline_publishes(tmp_path):
    file = live_shops.write_study(
        tmp_path, models={"naive": shops.NAIVE, "mine": MISSING_FUNCTION_MODEL}
    )
    weather = (tmp_path / "weather.parquet").rename(tmp_path / "elsewhere")
    with travel_to("2024-04-01 06:01"):
        for _ in range(2):
            assert invoke_cli("run", file, "--out", tmp_path / "out").exit_code == 2
        weather.rename(tmp_path / "weather.parquet")
        assert invoke_cli("run", file, "--out", tmp_path / "out").exit_code == 2
    missing, broken = read_alerts(tmp_path)
    assert missing["title"] == "shops: schema on raw/weather failed"
    assert 'cannot import "gone:forecast"' in broken["body"]
    assert "2024-04-01T0600:\nstudy.yaml, line" in broken["body"]
    assert set(live_shops.read_issued_forecast(tmp_path, "2024-04-01T0600")["model"]) == {"naive"}


def test_a_blocking_check_does_not_stop_the_baseline_from_being_issued(tmp_path, monkeypatch):
    live_shops.approve_model(file := live_shops.write_study(tmp_path), "ridge")
    # The injected fault: a weather forecast counts as known at exactly its availability time.
    real = SnapshotBatch.get_cutoffs
    monkeypatch.setattr(
        SnapshotBatch, "get_cutoffs", lambda s, name: real(s, name) + (name == "weather")
    )
    with travel_to("2024-04-08 06:01"):
        assert invoke_cli("run", file, "--out", tmp_path / "out").exit_code == 1
    assert set(live_shops.read_issued_forecast(tmp_path, "2024-04-08T0600")["model"]) == {"naive"}
    (alert,) = read_alerts(tmp_path)
    assert "as_decided on issued" in alert["title"] and "known_before_origin" in alert["title"]
    with live_shops.open_dagster_instance(tmp_path) as instance:
        assert not instance.get_materialized_partitions(dg.AssetKey(["shops", "scores"]))


def test_a_link_opens_the_failed_check_at_the_port_where_the_ui_is(tmp_path, monkeypatch):
    monkeypatch.delenv("BACKTEST_UI_URL", raising=False)
    write_ui_address(tmp_path / "out" / "dagster", "http://127.0.0.1:4321")
    (tmp_path / "mine.py").write_text(FAILING_CODE)
    file = live_shops.write_study(tmp_path, models={"naive": shops.NAIVE, "mine": USER_MODEL})
    with travel_to("2024-04-01 06:01"):
        invoke_cli("run", file, "--out", tmp_path / "out")
    (alert,) = read_alerts(tmp_path)
    assert alert["title"] == "shops: complete on forecasts failed"
    check, run = (line for line in alert["body"].splitlines() if line.startswith("http"))
    assert check == "http://127.0.0.1:4321/assets/shops/forecasts?view=checks&checkDetail=complete"
    assert run.startswith("http://127.0.0.1:4321/runs/")
