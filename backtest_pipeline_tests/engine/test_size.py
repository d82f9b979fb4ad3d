import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.engine.audits import series_sample
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.execution import cluster, executor
from backtest_pipeline.features.encoding import Encoder
from backtest_pipeline.features.lags import LagFeatures
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.models.estimator import feature_model
from backtest_pipeline.models.kinds import estimator
from backtest_pipeline.runtime.workers.resources import limit_cores
from backtest_pipeline_tests import shops

MANY = [f"shop {n}" for n in range(400)]


def test_a_large_study_is_probed_on_a_few_series_that_turn_with_the_origin():
    archive = shops.make_archive(shops.make_frames(shops=MANY))
    first, second, again = (
        next(series_sample.iter_audit_samples(archive, o)) for o in shops.ORIGINS[[0, 1, 0]]
    )
    assert len(first.series) == len(second.series) == 42  # of 700 rows each
    assert first.series.equals(again.series)
    assert len(first.series.intersection(second.series)) < 15
    assert first.versions["weather"].index.equals(first.series)
    small = shops.make_archive()
    assert list(series_sample.iter_audit_samples(small, shops.ORIGINS[0])) == [small]


def test_the_series_that_are_not_probed_are_not_taken_for_new_ones():
    attributes = pd.DataFrame({"shop": [*MANY, "planned"], "size": np.arange(401)})
    sources = shops.make_settings()["sources"] | {
        "shops": {"series": "shop", "available": "always"}
    }
    archive = shops.make_archive(
        shops.make_frames(shops=MANY) | {"shops": attributes}, sources=sources
    )
    part = next(series_sample.iter_audit_samples(archive, shops.ORIGINS[0]))
    assert set(part.versions["shops"].index) == {*part.series, "planned"}


def test_tuning_and_intervals_are_audited_on_those_series(monkeypatch):
    monkeypatch.setattr(series_sample, "MAX_UNSAMPLED_ROWS", 0)
    monkeypatch.setattr(series_sample, "_SAMPLE_ROWS", 0)
    tuned = shops.RIDGE | {"grid": {"params": {"alpha": [1, 99]}}, "tune": True}
    frames = shops.make_frames(shops=MANY[:12])
    sales = frames["sales"]  # the first by name opens late, and so shifts the others' numbers
    frames["sales"] = sales[(sales["shop"] != "shop 0") | (sales["date"] > "2024-04-05")]
    study = shops.make_study(
        models={"tuned": tuned}, quantiles=[0.1, 0.9], origins={"at": list(shops.ORIGINS[:2])}
    )
    result = run_backtest(study, sources=frames)
    assert set(result.verdicts.values()) == {"clean"}
    assert all(check.passed for check in result.checks)


def record_fitting_processes(monkeypatch, directory, free_bytes, study, **options):
    original_fit = Encoder.fit

    def record_and_fit(*arguments):
        (directory / str(os.getpid())).touch()
        return original_fit(*arguments)

    monkeypatch.setattr(Encoder, "fit", record_and_fit)
    monkeypatch.setattr(executor, "get_free_memory", lambda: free_bytes)
    backtest = Backtest(study, load_sources(study, shops.make_frames()), audit=False, **options)
    with limit_cores(3):
        backtest.generate_forecasts(backtest.plan.origins)
    return len(list(directory.iterdir()))


@pytest.mark.parametrize(("free", "workers"), [(1e12, 3), (1e8, 1)])
def test_no_more_workers_start_than_memory_holds(monkeypatch, tmp_path, free, workers):
    study = shops.make_study(models={"ridge": shops.RIDGE})
    assert record_fitting_processes(monkeypatch, tmp_path, free, study) == workers


def test_one_origin_of_estimators_for_each_series_uses_every_core(monkeypatch, tmp_path):
    models = {"own": shops.RIDGE | {"per_series": True}}
    study = shops.make_study(models=models, origins={"at": [shops.ORIGINS[0]]})
    assert record_fitting_processes(monkeypatch, tmp_path, 1e12, study) == 3


def test_a_share_of_the_series_builds_the_features_of_no_others(monkeypatch):
    backtest = Backtest(
        study := shops.make_study(features=None), load_sources(study, shops.make_frames())
    )
    folds, spec = backtest.folds, backtest.folds.forecasters["ridge"].features
    whole = {origin: folds.get_fold(origin).get_all_features(spec) for origin in shops.ORIGINS}
    for origin in shops.ORIGINS:
        folds.get_fold(origin, series_range=range(1)).get_features(spec)
    real, sizes = LagFeatures.get_lags, set()
    monkeypatch.setattr(LagFeatures, "get_lags", lambda *a: sizes.add(len(a[0].rows)) or real(*a))
    for origin in shops.ORIGINS:
        own = folds.get_fold(origin, series_range=range(1, 2)).get_features(spec).features
        assert list(own) == list(whole[origin].features)
        for name, feature in whole[origin][7:14].features.items():
            np.testing.assert_array_equal(own[name].values, feature.values)
    assert sizes == {7}


def test_the_estimate_of_memory_counts_all_series_where_they_are_not_split(monkeypatch):
    monkeypatch.setattr(feature_model, "MAX_ROWS", 10)
    monkeypatch.setattr(estimator, "_ROWS_PER_SERIES", 100)
    monkeypatch.setattr(feature_model, "SERIES_PER_TASK", 1)

    def needed(keep=False, **model):
        study = shops.make_study(
            models={"own": shops.RIDGE | {"per_series": True} | model}, keep=keep
        )
        folds = Backtest(study, load_sources(study, shops.make_frames())).folds
        return folds.forecasters["own"].estimate_memory(folds.get_fold(shops.ORIGINS[0]))

    assert needed(keep=True) == needed(strategy="recursive") > 2 * needed()


def test_a_run_that_cannot_fit_is_refused_before_it_starts(monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"needs about 0.4 GB.*`training.max_rows`"):
        record_fitting_processes(monkeypatch, tmp_path, 1e6, shops.make_study())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_dask_splits_by_series_and_ends_once_no_worker_is_left(monkeypatch, tmp_path):
    from distributed import Client, LocalCluster

    models = {"own": shops.RIDGE | {"per_series": True}}
    study = shops.make_study(models=models, origins={"at": [shops.ORIGINS[0]]})
    raws, counts = load_sources(study, shops.make_frames()), []
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=0, **options) as local:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address]
        command += ["--nthreads", "3", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        worker = subprocess.Popen(command, cwd=tmp_path)

        def forecasts(progress, dask=local.scheduler_address):
            with executor.Executor(1, dask, progress) as running:
                backtest = Backtest(study, raws, audit=False, executor=running)
                return pd.DataFrame(
                    backtest.generate_forecasts(backtest.plan.origins)[0].models["own"].columns
                )

        try:
            with Client(local, set_as_default=False) as client:
                client.wait_for_workers(1, timeout=120)
            remote = forecasts(lambda stage, _, total: counts.append((stage, total)))
            monkeypatch.setattr(cluster, "NO_WORKER_TIMEOUT", 1)
            with pytest.raises(InputError, match="No Dask worker has been left"):
                forecasts(lambda *_: worker.kill())
        finally:
            worker.kill()
            worker.wait()
    assert ("Forecasts", 3) in counts
    pd.testing.assert_frame_equal(remote, forecasts(None, None), check_exact=True)
