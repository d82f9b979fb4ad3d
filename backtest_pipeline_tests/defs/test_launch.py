import dagster as dg
import pytest

from backtest_pipeline import definitions_for, load_study
from backtest_pipeline.launch.approval import get_locked_holdout_start
from backtest_pipeline.launch.ledger import get_ledger
from backtest_pipeline_tests import towns


@pytest.fixture
def file(tmp_path):
    return towns.write_study(tmp_path)


def materialize_assets(file, names, key):
    defs = definitions_for([(file, file.parent / "out")])
    selection = [dg.AssetKey(["towns", name]) for name in names]
    run = dg.materialize(
        defs.assets, selection=selection, resources=defs.resources, partition_key=key
    )
    events = run.get_asset_materialization_events()
    return {event.asset_key.path[-1]: event.materialization.metadata for event in events}


def run_holdout_job(file, confirm, **options):
    job = definitions_for([(file, file.parent / "out")]).resolve_job_def("towns_spend_holdout")
    config = {"ops": {"towns_holdout": {"config": {"model": "weekly", "confirm": confirm}}}}
    return job.execute_in_process(config, raise_on_error=False, **options)


def test_materializing_everything_at_a_holdout_origin_shows_and_spends_nothing(file):
    names = ["features", "forecasts", "scores", "report", "launch_decision"]
    metadata = materialize_assets(file, names, "2024-03-04T0600")
    assert "locked" in metadata["scores"]["skipped"].value
    assert not [name for name in metadata["scores"] if "mae" in name]
    assert "still unused" in metadata["launch_decision"]["holdout"].value
    assert get_locked_holdout_start(load_study(file))


def test_scores_that_only_the_ui_showed_are_in_the_ledger(file):
    materialize_assets(file, ["scores"], "2024-02-26T0600")
    (run,) = get_ledger(load_study(file)).read()
    assert list(run.origins) == ["2024-02-26T06:00:00+01:00"]


def test_the_job_spends_the_holdout_only_when_a_person_confirms(file):
    assert not run_holdout_job(file, "").success
    assert not run_holdout_job(file, "spend", tags={"dagster/schedule_name": "weekly"}).success
    assert get_locked_holdout_start(load_study(file))
    (event,) = run_holdout_job(file, "spend").get_asset_materialization_events()
    assert event.asset_key.path == ["towns", "launch_decision"]
    assert event.materialization.metadata["decision"].value == "launch"
