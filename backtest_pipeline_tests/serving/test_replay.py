import json

import pandas as pd

from backtest_pipeline import run_backtest
from backtest_pipeline.ingest.load import load_source
from backtest_pipeline.ingest.source_storage import save_source_table
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    approve_model,
    invoke_cli,
    issue_forecast,
    travel_to,
    write_study,
)


def run_replay(file, origin):
    return invoke_cli("replay", file, "--origin", origin, "--out", file.parent / "out")


def test_an_issued_forecast_is_rebuilt_after_its_source_files_changed_and_went(tmp_path):
    approve_model(file := write_study(tmp_path, quantiles=[0.1, 0.9]), "ridge", "canary", ["a"])
    issue_forecast(file, "2024-04-08 06:01")
    write_study(tmp_path, shops.make_frames(seed=1), quantiles=[0.1, 0.9])
    issue_forecast(file, "2024-04-15 06:01")
    for source in tmp_path.glob("*.parquet"):
        source.unlink()
    for origin in ("2024-04-08 06:00", "2024-04-08", "2024-04-15T0600", "2024-04-15T08:00+02:00"):
        completed = run_replay(file, origin)
        assert (completed.exit_code, completed.stdout[:20]) == (0, "Matches: all 21 rows")


def test_a_backtest_is_replayed_and_an_edit_of_a_model_shows_as_differences(tmp_path):
    file = shops.write_study(tmp_path)
    run_backtest(file, out=tmp_path / "out", audit=False)
    assert run_replay(file, "2024-04-08").exit_code == 0
    shops.write_study(
        tmp_path, models={"naive": shops.NAIVE, "ridge": shops.RIDGE | {"params": {"alpha": 99}}}
    )
    completed = run_replay(file, "2024-04-08")
    assert completed.exit_code == 1
    assert "Differs: 21 figures, among the 42 rows" in completed.stdout
    assert 'Changed since then: the settings of "ridge".' in completed.stdout
    assert "An upgrade" not in completed.stdout
    for origin, message in {
        "2024-04-09": "nearest origin is Mon 2024-04-08",
        "x": "not a time",
    }.items():
        completed = run_replay(file, origin)
        assert (completed.exit_code, message in completed.stderr) == (2, True)


def test_a_replay_does_not_trust_the_stored_forecast_and_names_a_new_package(tmp_path):
    issue_forecast(file := write_study(tmp_path), "2024-04-08 06:01")
    stored = tmp_path / "out" / "store" / "issued" / "2024-04-08T0600.parquet"
    rows = pd.read_parquet(stored)
    rows.loc[3, "forecast"] += 0.001
    rows.to_parquet(stored)
    record = json.loads(stored.with_suffix(".json").read_text())
    del record["checksum"]
    record["provenance"]["versions"]["numpy"] = "1.0"
    stored.with_suffix(".json").write_text(json.dumps(record))
    completed = run_replay(file, "2024-04-08")
    assert (completed.exit_code, completed.stdout[:18]) == (1, "Differs: 1 figures")
    assert "numpy (1.0 to " in completed.stdout


def test_a_year_of_mondays_stores_each_row_at_most_twice(tmp_path):
    study, store = shops.make_study(), Store(tmp_path)
    sales = shops.make_frames(days=500)["sales"]
    for monday in pd.date_range("2024-04-01", periods=52, freq="7D"):
        with travel_to(monday):
            known = sales[sales["reported"] < monday.tz_localize("UTC")]
            save_source_table(store, study.sources["sales"], load_source(study, "sales", known))
    assert len(known) < len(pd.read_parquet(store.root / "snapshots" / "parts")) < 2 * len(known)
