"""Faults planted in the built-in path. A check must fail on each."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.evaluation.scoring import compute_result
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.features.sampling import Sampler
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.table import versions
from backtest_pipeline.models.estimator.regressor import FittedRegressor
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals import conformal
from backtest_pipeline_tests import shops

TWO = {"every": "Monday 06:00", "from": "2024-04-01", "to": "2024-04-08"}


SIZES = [
    pytest.param(3, id="audited whole"),
    pytest.param(5000, id="5,000 series", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=SIZES)
def tables(request):
    return shops.make_frames(days=105, shops=[f"shop {n}" for n in range(request.param)])


@pytest.fixture(scope="module")
def run_study(tables):
    """The sources are loaded once, as the faults lie further on."""
    study = shops.make_study(origins=TWO, training={"window": "4 weeks", "max_rows": 5000})
    raws = load_sources(study, tables)

    def run(**changes):
        changed = shops.make_study(origins=TWO, training=study.training, **changes)
        with Executor() as executor:
            backtest = Backtest(changed, raws, executor=executor)
            return compute_result(backtest, backtest.plan.origins)

    return run


def get_failed_checks(result):
    return {check.name for check in result.checks if not check.passed}


def get_all_labels(fold):
    return fold.snapshot._archive.labels.get_labels(versions.END_OF_TIME)


def test_the_built_in_path_is_clean_with_a_result_for_each_origin_and_model(run_study):
    result = run_study(quantiles=[0.1, 0.9])
    assert (result.verdict, get_failed_checks(result)) == ("clean", set())
    names = [check.name for check in result.checks]
    assert [names.count(n) for n in ("known_before_origin", "no_leakage", "positive_control")] == [
        2,
        4,
        4,
    ]


def test_le_in_as_of_fails_the_schema_and_the_audit(run_study, monkeypatch):
    monkeypatch.setattr(versions, "is_known", lambda stamps, origin: stamps <= origin)
    result = run_study()
    assert get_failed_checks(result) == {"known_before_origin", "no_leakage"}
    # No sale is published at an origin, so only the planted rows can show that leak.
    assert result.leaking_sources == ["sales", "weather"]
    assert result.summary()["models"] == {}


def test_the_newest_version_whatever_its_date_fails_both(run_study, monkeypatch):
    real = versions.VersionedTable.find_latest_rows
    monkeypatch.setattr(
        versions.VersionedTable,
        "find_latest_rows",
        lambda self, s, p, _: real(self, s, p, versions.END_OF_TIME),
    )
    result = run_study()
    assert get_failed_checks(result) >= {"known_before_origin", "no_leakage"}
    assert (result.verdicts, result.leaking_sources) == (
        {"naive": "clean", "ridge": "leak"},
        ["weather"],
    )


def test_a_scaler_fitted_on_the_whole_archive_fails_the_audit(run_study, monkeypatch):
    real = FittedRegressor.fit

    def fit(fold, *rest):
        learner, rain = real(fold, *rest), fold.snapshot._archive.frames["weather"]["rain"]
        numbers = learner.encoder.numbers | {"weather.rain": (rain.mean(), rain.std())}
        return replace(learner, encoder=replace(learner.encoder, numbers=numbers))

    monkeypatch.setattr(FittedRegressor, "fit", fit)
    result = run_study()
    assert (get_failed_checks(result), result.leaking_sources) == ({"no_leakage"}, ["weather"])
    assert result.folds.query("model == 'ridge'")["verdict"].tolist() == ["leak", "leak"]


def test_training_on_final_labels_fails_the_audit(run_study, monkeypatch):
    def final(fold, training):
        labels = get_all_labels(fold)
        return labels[labels.periods < fold.snapshot.period - 1]

    monkeypatch.setattr(Fold, "get_training_labels", final)
    assert run_study().verdicts == {"naive": "clean", "ridge": "leak"}


def test_calibrating_on_future_errors_fails_the_audit(run_study, monkeypatch):
    real = conformal.compute_past_errors

    def known_errors(fold, past_forecasts, unit):
        later = fold.snapshot._archive.get_snapshot(fold.origin + pd.Timedelta(days=30))
        return real(replace(fold, snapshot=later), past_forecasts, unit)

    monkeypatch.setattr(conformal, "compute_past_errors", known_errors)
    result = run_study(quantiles=[0.1, 0.9])
    assert (result.verdicts, result.leaking_sources) == (
        {"naive": "leak", "ridge": "leak"},
        ["sales"],
    )


def test_a_list_of_series_from_the_future_fails_the_audit(run_study, monkeypatch):
    def due(snapshot):
        return Rows.from_product(
            snapshot, np.arange(len(snapshot._archive.series)), np.arange(1, 8)
        )

    monkeypatch.setattr(Rows, "from_snapshot", due)
    assert run_study(models={"naive": shops.NAIVE}).verdict == "leak"


def test_old_training_rows_that_peek_without_their_stamps_showing_it_fail_the_audit(
    run_study, monkeypatch
):
    real = SnapshotBatch.get_values

    def values(self, reference, *where):
        peek = [min(o + pd.Timedelta(days=9), max(o, shops.ORIGINS[0])) for o in self.origins]
        later = real(SnapshotBatch(self._archive, pd.DatetimeIndex(peek), {}), reference, *where)
        return later[0], real(self, reference, *where)[1]

    monkeypatch.setattr(SnapshotBatch, "get_values", values)
    result = run_study()
    assert (get_failed_checks(result), result.leaking_sources) == ({"no_leakage"}, ["weather"])


def test_a_leak_in_the_oldest_training_rows_alone_faults_the_model_at_every_origin(
    run_study, monkeypatch
):
    real = SnapshotBatch.get_values

    def values(self, reference, origin_index, *rows):
        found, stamps = real(self, reference, origin_index, *rows)
        oldest = self.origins[origin_index] < shops.ORIGINS[0] - pd.Timedelta(weeks=3)
        return found + oldest * self._archive.frames["weather"]["rain"].max(), stamps

    monkeypatch.setattr(SnapshotBatch, "get_values", values)
    result = run_study()
    assert (get_failed_checks(result), result.leaking_sources) == ({"no_leakage"}, ["weather"])
    assert result.folds["verdict"].tolist() == ["clean", "leak", "clean", "leak"]


@pytest.mark.parametrize("is_bad", [np.isnan, np.signbit])
def test_dropping_a_record_for_its_final_value_fails_the_audit(run_study, monkeypatch, is_bad):
    real = versions.VersionedTable.find_known_rows

    def known_rows(self, origin, subset=slice(None)):
        places, lasts = (
            real(self, origin, subset),
            np.flatnonzero(np.append(~self.is_revision[1:], True)),
        )
        rows = np.arange(len(self.frame))[subset][places]
        return places[~is_bad(self.frame.iloc[:, -1].to_numpy()[lasts[lasts.searchsorted(rows)]])]

    monkeypatch.setattr(versions.VersionedTable, "find_known_rows", known_rows)
    assert run_study(models={"naive": shops.NAIVE}).verdict == "leak"


@pytest.mark.parametrize(
    ("extra", "verdict"),
    [
        (lambda archive: len(archive.target.frame), "leak"),
        (lambda archive: np.random.default_rng().random(), "nondeterministic"),
    ],
)
def test_a_count_of_all_rows_leaks_and_noise_is_told_from_it(
    run_study, monkeypatch, extra, verdict
):
    real = SnapshotBatch.get_values

    def values(self, *where):
        found, stamps = real(self, *where)
        return found + extra(self._archive), stamps

    monkeypatch.setattr(SnapshotBatch, "get_values", values)
    assert run_study().verdicts == {"naive": "clean", "ridge": verdict}


def test_probes_that_do_not_reach_the_code_fail_the_positive_control(run_study, monkeypatch):
    monkeypatch.setattr(Archive, "with_frames", lambda self, *_: self)
    result = run_study()
    assert (result.verdict, get_failed_checks(result), result.ok) == (
        "inconclusive",
        {"positive_control"},
        False,
    )


def test_a_sample_that_depends_on_series_yet_to_appear_fails_the_audit(monkeypatch):
    real = Sampler.__init__

    def by_number(self, snapshot, *rest):
        real(self, snapshot, *rest)
        self._hashes = (self._hashes * len(snapshot.series)) % 2**40

    monkeypatch.setattr(Sampler, "__init__", by_number)
    study = shops.make_study(origins=TWO, training={"max_rows": 100})
    assert run_backtest(study, sources=shops.make_frames()).verdicts["ridge"] == "leak"


def test_an_unused_source_is_only_a_warning(run_study):
    result = run_study(models={"naive": shops.NAIVE})
    (warning,) = [check for check in result.checks if not check.passed]
    assert (warning.source, warning.warning, result.ok) == ("weather", True, True)


@pytest.mark.parametrize("disguise", [lambda y: y, lambda y: 3 * y + 7, np.log])
def test_a_copy_of_the_target_that_claims_to_be_known_a_week_early_is_too_good(disguise):
    frames = shops.make_frames()
    final = frames["sales"].tail(420)
    early = (final["date"] - pd.Timedelta(days=7)).dt.tz_localize("UTC")
    frames["weather"] = final[["shop", "date"]].assign(issued=early, rain=disguise(final["sales"]))
    result = run_backtest(
        shops.make_study(origins=TWO, training={"window": "4 weeks"}), sources=frames
    )
    assert (result.verdict, result.ok, get_failed_checks(result)) == (
        "clean",
        True,
        {"not_too_good"},
    )
    assert any("weather.rain nearly equals the target" in check.message for check in result.checks)
