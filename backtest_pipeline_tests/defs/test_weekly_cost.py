import dagster as dg
import pytest

from backtest_pipeline import load_study
from backtest_pipeline.launch.ledger import get_ledger
from backtest_pipeline.monitoring import monitor
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    invoke_cli,
    open_dagster_instance,
    travel_to,
    write_study,
)


@pytest.mark.slow
def test_a_monday_logs_its_own_origin_and_all_of_them_only_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    real, monitored = monitor._Monitor.run, []
    monkeypatch.setattr(monitor._Monitor, "run", lambda self: monitored.append(1) or real(self))

    def list_logged_origins(day, season=7):
        file = write_study(tmp_path, models={"naive": shops.NAIVE | {"seasonal_naive": season}})
        with travel_to(f"2024-04-{day} 06:01"):
            invoke_cli("run", file, "--out", tmp_path / "out")
        with open_dagster_instance(tmp_path) as instance:
            kind = dg.DagsterEventType.ASSET_MATERIALIZATION
            entries = instance.all_logs(instance.get_run_ids()[0], of_type=kind)
        return sorted({key[8:10] for entry in entries if (key := entry.dagster_event.partition)})

    assert list_logged_origins("08") == ["01", "08"]
    assert list_logged_origins("22") == ["15", "22"]
    assert list_logged_origins("29") == ["29"]
    assert list_logged_origins("30", season=14) == ["01", "08", "15", "22", "29"]
    assert len(get_ledger(load_study(tmp_path)).read()) == len(monitored) == 4
