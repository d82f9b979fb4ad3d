import dagster as dg
import pandas as pd

from backtest_pipeline import definitions_for, run_backtest
from backtest_pipeline_tests import shops

SECOND = "2024-04-08T0600"


def materialize_assets(file, output_directory, names, **options):
    defs = definitions_for([(file, output_directory)])
    selection = [dg.AssetKey(["shops", name]) for name in names]
    return dg.materialize(defs.assets, selection=selection, resources=defs.resources, **options)


def test_one_partition_alone_gives_what_the_whole_backtest_gives_there(tmp_path):
    file, output_directory = shops.write_study(tmp_path, quantiles=[0.1, 0.9]), tmp_path / "out"
    run = materialize_assets(
        file, output_directory, ["features", "forecasts", "scores", "report"], partition_key=SECOND
    )
    assert [check.passed for check in run.get_asset_check_evaluations()].count(True) >= 5
    expected = run_backtest(file, audit=False).forecasts.query("origin == @shops.ORIGINS[1]")
    alone = pd.read_parquet(output_directory / "forecasts.parquet").query(
        "origin == @shops.ORIGINS[1]"
    )
    pd.testing.assert_frame_equal(alone.reset_index(drop=True), expected.reset_index(drop=True))


def test_scores_materialized_by_hand_still_obey_the_verdict(tmp_path):
    (tmp_path / "mine.py").write_text(
        'def forecast(s, origin, rows): return rows.assign(forecast=s["sales"]["sales"].mean())'
    )
    models = {"naive": shops.NAIVE, "mine": {"function": "mine:forecast", "raw": True}}
    run = materialize_assets(
        shops.write_study(tmp_path, models=models),
        tmp_path / "out",
        ["scores"],
        partition_key=SECOND,
    )
    (event,) = run.get_asset_materialization_events()
    assert [name for name in event.materialization.metadata if "mae" in name] == ["naive: mae"]


def test_one_deployment_holds_many_studies(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    defs = definitions_for([shops.write_study(tmp_path / name, name=name) for name in "ab"])
    dg.Definitions.validate_loadable(defs)
    keys = {key.to_user_string() for key in defs.resolve_asset_graph().get_all_asset_keys()}
    assert keys >= {f"{s}/{a}" for s in "ab" for a in ("raw/sales", "features", "scores", "report")}


def test_a_users_own_jobs_keep_their_executor_when_the_definitions_are_merged(tmp_path):
    study_definitions, user_job = (
        definitions_for([shops.write_study(tmp_path)]),
        dg.job(name="theirs")(lambda: None),
    )
    for executor in (None, dg.multiprocess_executor):
        user_definitions = dg.Definitions(jobs=[user_job], executor=executor)
        merged, alone = (
            dg.Definitions.merge(study_definitions, user_definitions),
            user_definitions.resolve_job_def("theirs"),
        )
        assert merged.resolve_job_def("theirs").executor_def.name == alone.executor_def.name
        assert merged.resolve_job_def("shops_backtest").executor_def.name == "in_process"
