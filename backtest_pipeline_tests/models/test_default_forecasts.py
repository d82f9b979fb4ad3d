"""With default settings, forecasts of synthetic demand match the generating process."""

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError
from backtest_pipeline_tests.demand import (
    AUTO,
    DAYS,
    ORIGIN,
    PROFILE,
    RIDGE,
    TREES,
    add_noise,
    compute_forecasts,
    run_study,
    to_long_frame,
)

FLAT = np.ones(len(DAYS))
FOREST = {"estimator": "sklearn.ensemble.ExtraTreesRegressor", "params": {"n_estimators": 10}}
parametrize_trained_models = pytest.mark.parametrize(
    "model", [RIDGE, TREES, AUTO], ids=["ridge", "trees", "auto"]
)


@pytest.mark.parametrize(
    "model", [RIDGE, TREES, FOREST, AUTO], ids=["ridge", "trees", "forest", "auto"]
)
def test_skewed_sales_are_forecast_at_their_mean_and_steady_ones_beside_them_too(model):
    skewed = [add_noise(50 * FLAT, 0.8, n) for n in range(12)]
    rows = compute_forecasts(
        to_long_frame(skewed + [add_noise(50 * FLAT, 0.05, n) for n in range(20, 28)]), model
    )
    is_skewed = rows["series"].astype(str).str[1:].astype(int) < 12
    assert rows[is_skewed]["forecast"].mean() == pytest.approx(50 * np.exp(0.8**2 / 2), rel=0.12)
    assert rows[~is_skewed]["forecast"].mean() == pytest.approx(50, rel=0.05)


def test_a_loss_for_the_median_gives_the_median():
    model = TREES | {"params": {"loss": "absolute_error", "max_iter": 50}}
    rows = compute_forecasts(
        to_long_frame([add_noise(50 * FLAT, 0.8, n) for n in range(20)]), model
    )
    assert rows["forecast"].mean() == pytest.approx(50, rel=0.15)


def test_the_band_around_a_mean_has_the_median_in_its_middle():
    sales = to_long_frame([add_noise(50 * FLAT, 0.8, n) for n in range(20)])
    assert compute_forecasts(sales, RIDGE, quantiles=[0.5])["q0.5"].mean() == pytest.approx(
        50, rel=0.1
    )


@parametrize_trained_models
def test_intermittent_sales_are_forecast_at_their_mean(model):
    random = np.random.default_rng(0)
    sales = to_long_frame(8 * (random.random((20, len(DAYS))) < 0.25))
    assert compute_forecasts(sales, model)["forecast"].mean() == pytest.approx(2, rel=0.15)


@parametrize_trained_models
@pytest.mark.parametrize("factor", [9, 0], ids=["promotion", "closed"])
def test_a_rare_flagged_day_is_forecast_in_full(model, factor):
    flag = np.isin(np.arange(len(DAYS)), [50, 170, 262, 340, len(DAYS) - 5])
    sales = to_long_frame(
        [add_noise(40 * PROFILE * np.where(flag, factor, 1), 0.05, n) for n in range(16)]
    )
    by_day = compute_forecasts(sales, model, to_long_frame([flag] * 16, column="flag")).groupby(
        "horizon"
    )["forecast"]
    assert by_day.mean()[3] == pytest.approx(40 * factor, rel=0.15, abs=3)
    assert by_day.mean()[4] == pytest.approx(40, rel=0.05)


@pytest.mark.parametrize("model", [RIDGE, TREES], ids=["ridge", "trees"])
@pytest.mark.parametrize("factor", [5, 0.2])
def test_a_step_in_level_is_followed_from_the_second_week_on(model, factor):
    level = np.where(ORIGIN - pd.Timedelta(weeks=4) > DAYS, 60, 60 * factor)
    rows = compute_forecasts(to_long_frame([add_noise(level * PROFILE, 0.04)]), model, weeks=3)
    means = rows.groupby("origin")["forecast"].mean().tolist()
    assert means == pytest.approx([60 * factor] * 3, rel=0.15)


def test_a_new_kiosk_among_large_shops_keeps_its_own_size():
    sales = to_long_frame([10 * PROFILE, *(add_noise(2000 * PROFILE, 0.05, n) for n in range(4))])
    sales = sales[(sales["s"] != "s0") | (sales["t"] >= ORIGIN - pd.Timedelta(days=5))]
    rows = compute_forecasts(sales, RIDGE).query("series == 's0'")
    assert rows["forecast"].mean() == pytest.approx(10, rel=0.25)


@parametrize_trained_models
def test_a_barcode_typed_as_a_quantity_months_ago_leaves_no_trace(model):
    sales = to_long_frame([add_noise(30 * PROFILE, 0.05, n) for n in range(3)])
    sales.loc[len(DAYS) - 150, "y"] = 4006381333931
    rows = compute_forecasts(sales, model)
    assert (rows["forecast"] / rows["actual"] - 1).abs().mean() < 0.08


@pytest.mark.parametrize("model", [RIDGE, TREES], ids=["ridge", "trees"])
def test_a_holiday_that_moves_is_told_from_the_others_by_its_name(model):
    weeks = pd.date_range("2017-01-02", "2024-06-24", freq="7D")
    whitsun = ["2017-06-05", "2018-05-21", "2019-06-10", "2020-06-01", "2021-05-24", "2022-06-06"]
    busy = weeks.isin(pd.to_datetime([*whitsun, "2023-05-29", "2024-05-20"]))
    sales = to_long_frame([add_noise(np.where(busy, 150.0, 100), 0.02, n) for n in range(6)], weeks)
    weekly = {
        "frequency": "1 week",
        "horizon": 3,
        "origins": ["2024-05-06 06:00"],
        "holidays": "DE",
    }
    by_week = compute_forecasts(sales, model, **weekly).groupby("horizon")["forecast"].mean()
    assert by_week.tolist() == pytest.approx(
        [100, 100, 150], rel=0.07
    )  # the first has Ascension Day


@parametrize_trained_models
def test_a_plan_in_the_targets_units_serves_shops_of_every_size(model):
    plans = [add_noise(4.0**n * FLAT, 0.5, n) for n in range(6)]
    sales = to_long_frame([add_noise(plan, 0.02, 9) for plan in plans])
    rows = compute_forecasts(sales, model, to_long_frame(plans, column="planned"))
    assert (rows["forecast"] / rows["actual"] - 1).abs().mean() < 0.06


@pytest.mark.parametrize(
    "model",
    [
        TREES | {"params": {"loss": "poisson", "max_iter": 30}},
        {"estimator": "sklearn.linear_model.PoissonRegressor"},
        {"estimator": "sklearn.linear_model.TweedieRegressor", "params": {"power": 1.3}},
    ],
    ids=["trees", "poisson", "tweedie"],
)
def test_a_loss_for_counts_forecasts_their_mean(model):
    sales = to_long_frame(np.random.default_rng(0).poisson(4 * PROFILE, (20, len(DAYS))))
    assert compute_forecasts(sales, model)["forecast"].mean() == pytest.approx(4, rel=0.12)


def test_a_loss_for_counts_forecasts_the_mean_of_slow_sellers_too():
    rates = np.repeat([0.2, 0.6, 3], 10)
    sales = to_long_frame(np.random.default_rng(0).poisson(rates[:, None], (30, len(DAYS))))
    rows = compute_forecasts(sales, {"estimator": "sklearn.linear_model.PoissonRegressor"})
    rate = rates[rows["series"].astype(str).str[1:].astype(int)]
    assert (rows["forecast"] - rate).abs().sum() < 0.15 * rate.sum()


def test_a_delisted_item_with_a_short_history_does_not_come_back():
    sales = to_long_frame([add_noise(50 * PROFILE, 0.1, n) for n in range(4)]).query(
        "t > '2024-04-25'"
    )
    sales.loc[(sales["s"] == "s0") & (sales["t"] > "2024-08-30"), "y"] = 0
    rows = compute_forecasts(sales, RIDGE, weeks=4).query("series == 's0'")
    assert rows.groupby("origin")["forecast"].mean().max() < 10


def test_a_loss_for_counts_says_why_it_fails_on_a_target_that_is_often_negative():
    sales = to_long_frame([add_noise(PROFILE, 0.1) - 1])
    folds = run_study(sales, {"estimator": "sklearn.linear_model.PoissonRegressor"}).folds
    assert "often negative" in folds["error"].dropna().item()


def test_a_classifier_needs_the_target_as_it_is():
    sales, model = (
        to_long_frame([DAYS.day_of_week < 5]).astype({"y": int}),
        {"estimator": "sklearn.tree.DecisionTreeClassifier"},
    )
    with pytest.raises(InputError, match="transform: none"):
        run_study(sales, model)
    assert (
        compute_forecasts(sales, model | {"transform": "none"})["forecast"].tolist()
        == [1] * 5 + [0] * 2
    )


@pytest.mark.parametrize("grouped", [{"per_series": True}, {"strategy": "per_horizon"}])
def test_trees_for_a_series_or_horizon_do_without_a_column_that_it_lacks(grouped):
    prices = [add_noise(FLAT, 0.2, n) for n in range(2)]
    sales, plan = (
        to_long_frame([add_noise(30 * PROFILE, 0.03, n) for n in range(2)]),
        to_long_frame(prices, column="price"),
    )
    sales = sales[(sales["s"] == "s0") | (sales["t"] > "2024-06")]
    model = TREES | {"params": {"max_iter": 3}} | grouped
    rows = compute_forecasts(sales, model, plan[plan["s"] == "s0"], notice="2 days")
    assert (rows["forecast"] / rows["actual"] - 1).abs().mean() < 0.08
