import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp
from statsmodels.tsa.stattools import adfuller

from backtest_pipeline.evaluation.diagnostics.drift import diagnose_fold
from backtest_pipeline.evaluation.diagnostics.stationarity import compute_stationarity, run_adf_test
from backtest_pipeline.evaluation.diagnostics.summary import compute_permutation_importance


def make_feature_rows(random, origins, rows):
    """Return features in which `weather` is nearly constant within an origin."""
    origin = np.repeat(np.arange(origins), rows)
    columns = {
        "weather": random.normal(size=origins)[origin] + 0.3 * random.normal(size=len(origin)),
        "lag": random.normal(size=len(origin)),
        "region": pd.Categorical(random.choice(["north", "south", None], len(origin))),
    }
    return pd.DataFrame(columns, index=pd.Index(origin, name="origin"))


@pytest.mark.parametrize("test_rows", [7, 400])
def test_rows_correlated_within_an_origin_give_few_false_positives(test_rows):
    random = np.random.default_rng(0)
    folds = [
        diagnose_fold(make_feature_rows(random, 60, 20), make_feature_rows(random, 1, test_rows))
        for _ in range(150)
    ]
    for feature in ("weather", "lag", "region"):
        assert np.mean([fold["drift"][feature]["p"] <= 0.05 for fold in folds]) <= 0.08


@pytest.mark.parametrize(
    "planted", [{"weather": 9.0}, {"lag": -1.5}, {"lag": np.nan}, {"region": "east"}]
)
def test_planted_drift_is_found_in_that_feature_alone(planted):
    random = np.random.default_rng(1)
    train, test = make_feature_rows(random, 100, 20), make_feature_rows(random, 1, 400)
    diagnosis = diagnose_fold(train, test.assign(**planted))
    assert [name for name, drift in diagnosis["drift"].items() if drift["p"] <= 0.05] == list(
        planted
    )
    assert diagnosis["consistency"] == pytest.approx(2 / 3)
    json.dumps(diagnosis, allow_nan=False)


def test_distance_is_scipys_within_a_step():
    random = np.random.default_rng(0)
    train, test = make_feature_rows(random, 100, 20), make_feature_rows(random, 1, 400)
    for name in ("weather", "lag"):
        expected = ks_2samp(train[name], test[name]).statistic
        assert diagnose_fold(train, test)["drift"][name]["ks"] == pytest.approx(
            expected, abs=1 / 60
        )


def test_few_origins_and_empty_columns_give_no_score_and_no_nan():
    random = np.random.default_rng(0)
    train, test = (make_feature_rows(random, n, 3).assign(empty=np.nan, one=1) for n in (5, 1))
    diagnosis = json.loads(json.dumps(diagnose_fold(train, test), allow_nan=False))
    assert (diagnosis["consistency"], diagnosis["drift"]["empty"]) == (None, {"ks": 0, "p": None})


def test_projection_follows_the_direction_that_features_share():
    shared = np.random.default_rng(0).normal(size=500)
    train = pd.DataFrame({"a": shared, "b": 100 * shared})
    pca = diagnose_fold(train, train[:1] * 0 + train.mean() + 3 * train.std(ddof=0))["pca"]
    assert pca["explained"] == [1, 0]
    assert abs(pca["test"][0][0]) == pytest.approx(3 * 2**0.5, abs=0.01)


def test_only_the_feature_that_the_model_reads_is_important():
    random = np.random.default_rng(0)
    test = make_feature_rows(random, 1, 2000)
    actual = test["lag"].to_numpy() + random.normal(size=2000)
    actual[:5] = np.nan
    lag = test["lag"].to_numpy()
    shuffled = pd.DataFrame(
        {"": lag, "weather": lag, "lag": random.permutation(lag), "region": lag}
    )
    # Shuffled, the error's variance goes from 1 to 3.
    assert compute_permutation_importance(shuffled, actual) == {
        "weather": 0,
        "lag": pytest.approx(3**0.5 - 1, abs=0.1),
        "region": 0,
    }


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("length", [25, 60, 700])
def test_dickey_fuller_equals_statsmodels(length):
    noise = np.random.default_rng(length).normal(size=length)
    for values in (noise, noise.cumsum(), 1e6 + noise + 3 * np.sin(np.arange(length))):
        statistic, p, lags, *_ = adfuller(values)
        diagnosis = run_adf_test(values)
        assert (diagnosis["statistic"], diagnosis["lags"]) == pytest.approx(
            (statistic, lags), rel=1e-4
        )
        # the libraries use different p-value tables
        assert diagnosis["p"] == pytest.approx(p, abs=0.005)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("length", [30, 400])
def test_an_exact_pattern_has_no_noise_to_test(length):
    steps = np.arange(length, dtype=float)
    for values in (steps**2, np.sin(steps), 0.9**steps, *(steps % n for n in range(2, 11))):
        assert run_adf_test(values) is None


def test_stationarity_tells_noise_from_a_random_walk_and_skips_what_it_cannot_test():
    random = np.random.default_rng(0)
    wide = pd.DataFrame(
        {"noise": random.normal(size=400), "walk": random.normal(size=400).cumsum(), "zero": 0.0},
        index=pd.date_range("2025-01-01", periods=400, name="event_time"),
    ).assign(ramp=np.arange(400.0))
    labels = wide.melt(var_name="series", ignore_index=False).reset_index()
    diagnosis = compute_stationarity(labels.sample(frac=1, random_state=0))
    assert {name: test["p"] < 0.05 for name, test in diagnosis["series"].items()} == {
        "noise": True,
        "walk": False,
    }
    assert diagnosis["rolling"]["mean"][-1] == pytest.approx(wide.sum(axis=1)[-20:].mean())
    assert diagnosis["rolling"]["spread"][-1] == pytest.approx(wide.sum(axis=1)[-20:].std())
    for row_count in (0, 1, 2):
        assert (
            json.loads(json.dumps(compute_stationarity(labels[:row_count]), allow_nan=False))[
                "total"
            ]
            is None
        )
