"""What the UI shows of checks that failed, or that never ran."""

import dagster as dg
import pytest

from backtest_pipeline import definitions_for
from backtest_pipeline.defs.partitions import build_range_tags
from backtest_pipeline_tests import shops

FIRST, SECOND, LOCKED = "2024-04-01T0600", "2024-04-08T0600", "2024-04-22T0600"
FAILS_LATER = """
def forecast(sources, origin, rows):
    assert origin.day == 1, "no feed"
    return rows.assign(forecast=sources["sales"]["sales"].mean())
"""


def execute_backtest_job(directory, tags, instance=None):
    (directory / "mine.py").write_text(FAILS_LATER)
    file = shops.write_study(
        directory,
        origins={"every": "Monday 06:00", "from": "2024-04-01", "to": "2024-04-22"},
        holdout={"from": "2024-04-22"},
        models={"naive": shops.NAIVE, "mine": {"function": "mine:forecast"}},
    )
    job = definitions_for([(file, directory / "out")]).resolve_job_def("shops_backtest")
    return job.execute_in_process(instance=instance, tags=tags)


@pytest.fixture(scope="module")
def full_range_run(tmp_path_factory):
    with dg.DagsterInstance.ephemeral() as instance:
        tags = build_range_tags(FIRST, LOCKED)
        yield execute_backtest_job(tmp_path_factory.mktemp("whole"), tags, instance), instance


def get_checks_by_name(run, key):
    return {c.check_name: c for c in run.get_asset_check_evaluations() if c.partition == key}


def get_metadata(run, asset, key=None):
    materializations = [event.materialization for event in run.get_asset_materialization_events()]
    (materialization,) = (
        m for m in materializations if m.asset_key.path[-1] == asset and m.partition == key
    )
    return materialization.metadata


def test_only_fresh_is_judged_at_a_locked_origin(full_range_run):
    assert list(get_checks_by_name(full_range_run[0], LOCKED)) == ["fresh"]
    assert [check.passed for check in get_checks_by_name(full_range_run[0], FIRST).values()] == [
        True
    ] * 6


def test_a_locked_origin_alone_passes_nothing_and_inherits_no_failure(tmp_path):
    run = execute_backtest_job(tmp_path, {"dagster/partition": LOCKED, "failed_checks": "complete"})
    assert list(get_checks_by_name(run, LOCKED)) == ["fresh"]
    assert get_metadata(run, "scores", LOCKED)["skipped"]
    assert run.dagster_run.tags["failed_checks"] == "none"


def test_a_model_that_crashed_passes_no_audit_and_shows_no_scores(full_range_run):
    run, _ = full_range_run
    for name in ("no_leakage", "positive_control"):
        check = get_checks_by_name(run, SECOND)[name]
        assert not check.passed and "mine: Not audited" in check.metadata["finding"].value
    assert "mine: mae" in get_metadata(run, "scores", FIRST)
    for asset_metadata in (get_metadata(run, "scores", SECOND), get_metadata(run, "report")):
        assert [name for name in asset_metadata if "mine" in name] == ["mine: not scored"]
        assert "naive: mae" in asset_metadata


def test_a_run_names_its_failed_checks_and_its_log_ends_with_their_findings(full_range_run):
    run, instance = full_range_run
    assert run.dagster_run.tags["failed_checks"] == "complete"
    (line,) = (e.user_message for e in instance.all_logs(run.run_id)[-6:] if e.level == 40)
    assert line.startswith("complete failed on shops/forecasts.") and "no feed" in line
