import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from backtest_pipeline import InputError, Study, run_backtest
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.models.hierarchy import reconciled
from backtest_pipeline.models.hierarchy.mint import compute_mint_adjustments
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline_tests import chain, shops

ONE_ORIGIN = {"at": "2024-05-06 06:00"}
NAIVE = {"naive": shops.NAIVE}
MEDIAN = """
def forecast(sources, origin, rows):
    sales = sources["sales"].merge(sources["items"], on="item")
    recent = sales.groupby(["shop", "item"]).tail(21)
    usual = recent.groupby(["shop", "item"])["units"].median().rename("forecast")
    return rows.merge(usual.reset_index())
"""


def reconcile_densely(summing, base, errors):
    """Wickramasuriya et al. (2019), with dense matrices and a loop over the pairs."""
    count, covariance = errors.shape[1], np.cov(errors)
    scaled = (errors.T - errors.mean(axis=1)).T / errors.std(axis=1, ddof=1, keepdims=True)
    pairs = [a * b for i, a in enumerate(scaled) for j, b in enumerate(scaled) if i != j]
    variances = sum(count / (count - 1) ** 3 * ((w - w.mean()) ** 2).sum() for w in pairs)
    shrinkage = min(1, variances / sum((w.sum() / (count - 1)) ** 2 for w in pairs))
    inverse = np.linalg.inv(shrinkage * np.diag(np.diag(covariance)) + (1 - shrinkage) * covariance)
    return np.linalg.solve(summing.T @ inverse @ summing, summing.T @ inverse @ base)


def build_study(**changes):
    return Study.model_validate(chain.make_settings(chain.make_frames(), **changes))


def test_reconciled_forecasts_are_the_textbooks_for_the_same_base_forecasts_and_errors():
    tables, mint_study = chain.make_frames(), build_study(reconcile="mint", origins=ONE_ORIGIN)
    backtest = Backtest(mint_study, load_sources(mint_study, tables), ["ridge"], audit=False)
    (forecast,), predictions = (
        backtest.generate_forecasts(backtest.plan.origins),
        backtest.predictions.results,
    )
    series = chain.with_attributes(pd.DataFrame({"series": backtest.archive.series}))
    members = {"total=total": np.ones(8)}
    for level, columns in list(chain.GROUPS.items())[1:]:
        names = series[columns].agg("/".join, axis=1)
        members |= {f"{level}={name}": names == name for name in names.unique()}
    summing = np.vstack([*members.values(), np.eye(8)])
    actual = tables["sales"].pivot(index=["shop", "item"], columns="date", values="units")

    def get_base_forecasts(origin):
        sums = predictions["ridge:sums", origin].other_rows.pivot(index="sum", columns="horizon")
        return np.vstack(
            [sums.loc[list(members)], predictions["ridge:series", origin].forecast.reshape(8, 7)]
        )

    errors = [
        summing @ actual[pd.date_range(origin.date(), periods=7)].to_numpy()
        - get_base_forecasts(origin)
        for origin in backtest.plan.list_tracked_origins(forecast.origin)
    ]
    expected = reconcile_densely(summing, get_base_forecasts(forecast.origin), np.hstack(errors))
    assert forecast.models["ridge"].columns["forecast"] == pytest.approx(expected.ravel())
    assert abs(expected - get_base_forecasts(forecast.origin)[-8:]).max() > 0.01
    # The sums' own forecasts are of the sums, and not of some series.
    assert get_base_forecasts(forecast.origin)[:7] == pytest.approx(
        (summing @ expected)[:7], rel=0.15
    )


def test_thirty_thousand_series_are_reconciled_without_a_square_matrix():
    random, count = np.random.default_rng(0), 30_000
    series = np.arange(count)
    sums = np.concatenate([0 * series, 1 + series % 10, 11 + series // 10])
    matrix = csr_array((np.ones(len(sums)), (sums, np.tile(series, 3))))
    errors = random.normal(size=(count, 30))
    errors = np.vstack([1e-4 * random.normal(size=(matrix.shape[0], 30)), errors])
    expected = matrix @ random.normal(size=(count, 2))
    tracemalloc.start()
    changes = compute_mint_adjustments(matrix, expected, errors)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # error-free sums are matched exactly
    assert matrix @ changes == pytest.approx(expected, abs=1e-3)
    assert peak < 100e6


def test_your_own_function_and_a_tuned_model_are_reconciled_audited_and_add_up(tmp_path):
    (tmp_path / "mine.py").write_text(MEDIAN)
    tuned = shops.RIDGE | {"grid": {"params": {"alpha": [1]}}, "tune": True}
    models = {"mine": {"function": "mine:forecast"}, "tuned": tuned}
    changes = chain.SINGLE_ORIGIN | {"models": models, "quantiles": []}
    result = run_backtest(chain.write_study(tmp_path, reconcile="mint", **changes))
    assert (result.verdict, result.ok) == ("clean", True)
    chain.assert_adds_up(result.totals, result.forecasts, by=["model"])
    recent = chain.make_frames()["sales"].query("'2024-04-15' <= date <= '2024-05-05'")
    medians = recent.groupby(["shop", "item"])["units"].median().repeat(7).to_numpy()
    moved = result.forecasts.query("model == 'mine'")["forecast"] / medians - 1
    assert 0 < moved.abs().max() < 0.1


def test_weights_from_future_errors_fail_the_audit(monkeypatch):
    original = reconciled.Reconciled.collect_past_errors

    def collect_future_errors(self, fold, *rest):
        later = fold.snapshot._archive.get_snapshot(fold.origin + pd.Timedelta(days=30))
        return original(self, replace(fold, snapshot=later), *rest)

    monkeypatch.setattr(reconciled.Reconciled, "collect_past_errors", collect_future_errors)
    result = chain.run_study(
        audit=True, reconcile="mint", lead=3, models=NAIVE, quantiles=[], **chain.SINGLE_ORIGIN
    )
    assert (result.verdict, result.leaking_sources) == ("leak", ["sales"])


def test_silent_series_and_closed_days_stay_as_they_are_and_the_rest_is_reconciled():
    tables = chain.with_opening(chain.make_frames())
    tables["sales"] = tables["sales"].query("shop != 'a' or date < '2024-02-15'")
    plain, mint = (
        chain.run_study(
            tables, origins=ONE_ORIGIN, models={"ridge": shops.RIDGE}, reconcile=method
        ).forecasts
        for method in ("bottom_up", "mint")
    )
    shop = plain["series"].str[0]
    untouched = (shop == "a") | ((shop == "b") & (plain["horizon"] == 7))
    assert ((plain["forecast"] == mint["forecast"]) == untouched).all()
    assert mint["forecast"].tolist() == pytest.approx(plain["forecast"].tolist(), rel=0.1)


def test_too_many_sums_are_refused_before_any_fit(monkeypatch):
    monkeypatch.setattr(reconciled, "MAX_SUMS", 6)
    with pytest.raises(InputError, match="the levels have 7 sums, and `mint` takes up to 6"):
        chain.run_study(reconcile="mint")


def test_an_approval_outlasts_new_sums_unless_they_move_the_forecasts():
    def get_digest(**changes):
        return build_identity(build_study(**changes), "ridge").digest

    assert get_digest() == get_digest(levels=[], sum_over=[], weight="items.price")
    assert (
        len(
            {
                get_digest(),
                get_digest(reconcile="mint"),
                get_digest(reconcile="mint", levels="total"),
            }
        )
        == 3
    )
