import joblib
import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline_tests import shops

BOOSTED = {
    "estimator": "sklearn.ensemble.HistGradientBoostingRegressor",
    "params": {"max_iter": 20},
}
SELECT = {
    "transformer": "sklearn.feature_selection.SelectKBest",
    "params": {"k": 8, "score_func": {"import": "sklearn.feature_selection.f_regression"}},
}


def run_model(model, sources=None, audit=False, out=None, **changes):
    study = shops.make_study(models={"naive": shops.NAIVE, "m": model}, **changes)
    return run_backtest(study, sources=sources or shops.make_frames(), audit=audit, out=out)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "per_horizon"},
        {"strategy": "recursive"},
        {"per_series": True},
        {"refit_every": 2},
        {"transform": "scale"},
        {"difference": 7},
        {"steps": [SELECT]},
        {"training": {"half_life": "4 weeks"}},
        {"estimator": "sklearn.ensemble.RandomForestRegressor", "params": {"n_estimators": 10}},
    ],
    ids=str,
)
def test_every_way_to_fit_passes_the_audit_and_learns_the_rain(options):
    result = run_model(shops.RIDGE | options, audit=True, quantiles=[0.1, 0.9])
    mae = result.metrics().set_index("model")["mae"]
    assert (result.verdict, result.ok) == ("clean", True)
    assert mae["m"] < 0.75 * mae["naive"]


def test_a_recursive_model_steps_through_periods_with_late_labels():
    frame = shops.make_counting_series(pd.date_range("2024-01-01", periods=100))
    model = {"estimator": "sklearn.linear_model.LinearRegression", "transform": "none"}
    model |= {"strategy": "recursive", "features": {"seasonal_lags": {"season": 1}}}
    study = shops.make_single_source_study(
        "1 day", ["2024-03-25 06:00"], 7, "3 days", models={"m": model}
    )
    rows = run_backtest(study, sources={"y": frame}).forecasts
    assert rows["forecast"].tolist() == pytest.approx(list(range(84, 91)))


def test_an_unseeded_estimator_is_seeded():
    forest = {"estimator": "sklearn.ensemble.ExtraTreesRegressor", "params": {"n_estimators": 3}}
    pd.testing.assert_frame_equal(run_model(forest).forecasts, run_model(forest).forecasts)


@pytest.mark.parametrize(("shift", "negative"), [(0, False), (-30, True)])
def test_forecasts_are_negative_only_if_the_target_has_been(shift, negative):
    frame = shops.make_counting_series(pd.date_range("2024-01-01", periods=84))
    frame["y"] = 84 - frame["y"] + shift
    model = {"estimator": "sklearn.linear_model.LinearRegression", "transform": "none"}
    study = shops.make_single_source_study(
        "1 day", ["2024-03-25 06:00"], 7, models={"m": model}, quantiles=[0.1]
    )
    rows = run_backtest(study, sources={"y": frame}, audit=False).forecasts
    assert (rows[["forecast", "q0.1"]].min() < 0).tolist() == [negative] * 2


def test_refitting_at_every_second_origin_keeps_all_origins():
    folds = run_model(shops.RIDGE | {"refit_every": 2}).folds.query("model == 'm'")
    assert folds["origin"].tolist() == list(shops.ORIGINS)
    assert folds["fitted_at"].tolist() == list(shops.ORIGINS[[0, 0, 2]])


@pytest.mark.parametrize(
    ("training", "starts", "first_end"),
    [
        ({}, ["01-08"] * 3, "03-31"),
        ({"window": "4 weeks"}, ["03-04", "03-11", "03-18"], "03-31"),
        ({"window": "5 weeks", "from": "2024-03-06"}, ["03-06", "03-06", "03-11"], "03-31"),
        ({"window": "2 weeks", "gap": "7 days"}, ["03-11", "03-18", "03-25"], "03-25"),
    ],
)
def test_the_training_window_is_in_each_folds_record(training, starts, first_end):
    folds = run_model(shops.RIDGE, training=training).folds.query("model == 'm'")
    assert folds["train_start"].dt.strftime("%m-%d").tolist() == starts
    assert f"{folds['train_end'].iloc[0]:%m-%d}" == first_end
    assert (folds["train_rows"] == 3 * (folds["train_end"] - folds["train_start"]).dt.days).all()


def test_disjoint_blocks_train_on_their_whole_window():
    origins = {"every": "6 weeks Monday 06:00", "from": "2024-02-19", "to": "2024-05-13"}
    result = run_model(shops.RIDGE, origins=origins, training={"window": "4 weeks"})
    folds = result.folds.query("model == 'm'")
    assert folds["train_rows"].tolist() == [3 * 27] * 3  # Sunday's label is not in yet
    assert (folds["train_start"].array[1:] >= folds["test_end"].array[:-1]).all()


def test_origins_with_too_little_history_are_skipped_and_listed():
    result = run_model(shops.RIDGE, training={"min": "14 weeks"})
    assert list(result.skipped) == [shops.ORIGINS[0]]
    assert result.summary()["origins"] == 2


def test_keep_stores_the_training_rows_with_their_weights_and_the_model(tmp_path):
    run_model(
        shops.RIDGE | {"per_series": True},
        out=tmp_path,
        keep=True,
        training={"half_life": "7 days"},
    )
    directory = tmp_path / "folds" / "m" / "2024-04-01T0600"
    rows = (
        pd.read_parquet(directory / "training.parquet")
        .query("series == 'a'")
        .set_index("event_time")
    )
    assert rows["weight"]["2024-03-20"] / rows["weight"]["2024-03-13"] == pytest.approx(2)
    sales = shops.make_frames()["sales"].query(
        "shop == 'a' and '2024-03-13' <= date <= '2024-03-13'"
    )["sales"]
    assert rows["label"]["2024-03-13"] == pytest.approx(sales.iloc[1])
    assert set(joblib.load(directory / "model.joblib")["estimators"]) == {
        (s, None, None) for s in "abc"
    }


def test_quantiles_from_the_estimators_own_loss_never_cross():
    model = BOOSTED | {"intervals": "quantile_loss"}
    native = run_model(model, quantiles=[0.1, 0.48, 0.5, 0.9], audit=True)
    bounds = native.forecasts.filter(like="q0.")
    assert native.ok and (np.diff(bounds, axis=1) >= 0).all()
    assert not bounds.equals(
        run_model(BOOSTED, quantiles=[0.1, 0.48, 0.5, 0.9]).forecasts[bounds.columns]
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"estimator": "sklearn.linear_model.Rigde"}, "cannot import"),
        (shops.RIDGE | {"params": {"alfa": 1}}, 'Did you mean "alpha"'),
        (shops.RIDGE | {"params": {"alpha": -1}}, "must be a float in the range"),
        (shops.RIDGE | {"intervals": "quantile_loss"}, "works with HistGradient"),
        ({"estimator": "sklearn.preprocessing.StandardScaler"}, "no fit and predict"),
        ({"function": "nowhere:forecast"}, "beside the study file or installed"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused_before_anything_runs(model, message):
    with pytest.raises(InputError, match=message):
        run_model(model)
