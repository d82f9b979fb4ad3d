import pytest

from backtest_pipeline import load_study, run_backtest
from backtest_pipeline.engine.execution.cluster import WorkerPayload
from backtest_pipeline.run import Run
from backtest_pipeline.runtime.tracing.file_log import get_file_id
from backtest_pipeline_tests import shops, user_model

MODEL = """
from pathlib import Path

def forecast(sources, origin, rows):
    names = ["weight.txt", "tables/nested/weight.txt", "../common/weight.txt"]
    total = sum(int((Path(__file__).parent / name).read_text()) for name in names)
    return rows.assign(forecast=sources["sales"]["sales"].max() * total)
"""


@pytest.mark.slow
def test_a_dask_worker_gets_the_allowed_files_and_directories(tmp_path):
    from distributed import LocalCluster

    for name in ("study", "study/tables/nested", "common"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "weight.txt").write_text("2")
    (tmp_path / "study/mine.py").write_text(MODEL)
    model = {"function": "mine:forecast", "allow_files": ["weight.txt", "tables", "../common"]}
    file = shops.write_study(
        tmp_path / "study", models={"m": model}, origins={"at": "2024-04-01 06:00"}
    )
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster:
        result = run_backtest(file, dask=cluster.scheduler_address)
    assert (result.ok, result.verdict) == (True, "clean")
    known_sales = shops.make_frames()["sales"].query("reported < '2024-04-01 06:00Z'")["sales"]
    assert set(result.forecasts["forecast"]) == {6 * known_sales.max()}


def test_a_workers_copy_of_a_source_in_an_allowed_directory_is_still_a_source(tmp_path):
    model = user_model.FUNCTION | {"allow_files": "tables"}
    study = load_study(
        user_model.write_study(tmp_path, model=model, origins=user_model.FIRST_ORIGIN)
    )
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/all.parquet").hardlink_to(tmp_path / "sales.parquet")
    payload = WorkerPayload(Run(study, None).load_sources().folds)

    folds = payload.unpack_folds()

    policy = folds.get_access_policy(folds.forecasters["mine"])
    assert folds.study.directory != tmp_path
    assert get_file_id(folds.study.directory / "tables/all.parquet") in policy.source_files
