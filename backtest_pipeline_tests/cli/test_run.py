import json

import dagster as dg
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline.ingest.table import versions
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import invoke_cli

KEYS = ["2024-04-01T0600", "2024-04-08T0600", "2024-04-15T0600"]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)


def get_check_statuses(home, asset, check):
    key = dg.AssetCheckKey(dg.AssetKey(asset), check)
    with dg.DagsterInstance.from_config(str(home)) as instance:
        history = instance.event_log_storage.get_asset_check_execution_history(key, 100)
    return {
        record.partition: record.status.name for record in reversed(history) if record.partition
    }


def test_a_run_writes_its_results_and_leaves_each_origins_checks_in_dagster(tmp_path):
    file = shops.write_study(tmp_path, quantiles=[0.1, 0.9])
    completed = invoke_cli("run", file)
    output_directory, home = tmp_path / "results" / "shops", tmp_path / "results" / ".dagster"
    assert completed.exit_code == 0, completed.output
    assert "Verdict: clean" in completed.stdout
    assert (output_directory / "report.html").exists()
    pd.testing.assert_frame_equal(
        pd.read_parquet(output_directory / "forecasts.parquet"), run_backtest(file).forecasts
    )
    for asset, check in [
        ("features", "known_before_origin"),
        ("forecasts", "no_leakage"),
        ("forecasts", "positive_control"),
        ("scores", "not_too_good"),
    ]:
        assert get_check_statuses(home, ["shops", asset], check) == dict.fromkeys(KEYS, "SUCCEEDED")

    sliced = invoke_cli(
        "metrics", file, "--by", "horizon", "--where", "series=a", "--format", "json"
    )
    assert [row["rows"] for row in json.loads(sliced.stdout)] == [3] * 14

    before = (output_directory / "summary.json").read_bytes()
    (tmp_path / "weather.parquet").unlink()
    refused = invoke_cli("run", file)
    assert (refused.exit_code, (output_directory / "summary.json").read_bytes()) == (2, before)
    assert "study.yaml, line" in refused.stderr and "weather.parquet" in refused.stderr


@pytest.mark.slow
def test_the_energy_example_leaks_weather_until_one_character_is_deleted(tmp_path):
    assert invoke_cli("init", "energy", "--example", "energy").exit_code == 0
    file, code = tmp_path / "energy" / "study.yaml", tmp_path / "energy" / "pipeline.py"
    file.write_text(file.read_text().replace("2025-02-28", "2025-02-24"))

    def run_example():
        completed = invoke_cli("run", file, "--out", "out")
        summary = json.loads((tmp_path / "out" / "summary.json").read_text())
        checked = get_check_statuses(
            tmp_path / "out" / "dagster", ["energy", "forecasts"], "no_leakage"
        )
        return (
            completed.exit_code,
            summary["leaking_sources"],
            list(summary["models"]),
            list(checked.values()),
        )

    assert run_example() == (1, ["weather"], ["last_week"], ["FAILED"])
    code.write_text(code.read_text().replace("<=", "<"))
    assert run_example() == (0, [], ["last_week", "ours"], ["SUCCEEDED"])


@pytest.mark.slow
def test_a_blocking_check_stops_the_run_and_the_summary_is_still_written(tmp_path, monkeypatch):
    real, second = versions.is_known, shops.ORIGINS[1].value // 1000
    monkeypatch.setattr(versions, "is_known", lambda s, o: real(s, o) | (s == o) & (o == second))
    completed = invoke_cli("run", shops.write_study(tmp_path), "--out", "out")
    assert completed.exit_code == 1
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["verdict"] == "leak"
    check_statuses = get_check_statuses(
        tmp_path / "out" / "dagster", ["shops", "features"], "known_before_origin"
    )
    # The third origin trains on the second's rows.
    assert [check_statuses[key] for key in KEYS] == ["SUCCEEDED", "FAILED", "FAILED"]


def test_names_that_are_not_identifiers_never_become_paths(tmp_path):
    file = shops.write_study(tmp_path, name="../x y", models={"../<b>|=1": shops.NAIVE}, keep=True)
    assert invoke_cli("run", file).exit_code == 0
    (summary,) = tmp_path.glob("results/*/summary.json")
    assert list(json.loads(summary.read_text())["models"]) == ["../<b>|=1"]


def test_dagster_home_is_the_instance_when_it_is_set(tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    invoke_cli("run", shops.write_study(tmp_path, models={"naive": shops.NAIVE}), "--no-audit")
    with dg.DagsterInstance.from_config(str(tmp_path / "home")) as instance:
        assert [run.status.name for run in instance.get_runs()] == ["SUCCESS"]
        assert not instance.telemetry_enabled
