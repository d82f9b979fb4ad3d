"""Test the methods against statsmodels, reference loops and series with a known future."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.exponential_smoothing.ets import ETSModel
from statsmodels.tsa.forecasting.theta import ThetaModel
from statsmodels.tsa.holtwinters import ExponentialSmoothing
from statsmodels.tsa.seasonal import seasonal_decompose

from backtest_pipeline.models.statistical.columns import SeriesColumns
from backtest_pipeline.models.statistical.croston import forecast_croston
from backtest_pipeline.models.statistical.ets import forecast_ets
from backtest_pipeline.models.statistical.seasonality import estimate_seasonal_indices
from backtest_pipeline.models.statistical.smoothing import Form, Parameters, iter_smoothing_states
from backtest_pipeline.models.statistical.theta import forecast_theta

STEPS_AHEAD = np.arange(1, 13)
parametrize_smoothing_methods = pytest.mark.parametrize("method", [forecast_ets, forecast_theta])
parametrize_all_methods = pytest.mark.parametrize(
    "method", [forecast_ets, forecast_theta, forecast_croston]
)


def generate_seasonal_walk(periods=120, seed=0, season=12, amplitude=0.3):
    rng, times = np.random.default_rng(seed), np.arange(periods)
    level = 200 + times + rng.normal(0, 3, periods).cumsum()
    return level * (1 + amplitude * np.sin(2 * np.pi * times / season)) + rng.normal(0, 4, periods)


@pytest.mark.parametrize("seasonal", ["add", "mul"])
def test_the_recursion_is_that_of_statsmodels(seasonal):
    y, indices = generate_seasonal_walk(), np.sin(np.arange(12)) / 5 + (seasonal == "mul")
    known = {"initial_level": 200, "initial_trend": 1, "initial_seasonal": indices}
    expected = ExponentialSmoothing(
        y, "add", True, seasonal, seasonal_periods=12, initialization_method="known", **known
    ).fit(
        smoothing_level=0.4,
        smoothing_trend=0.1,
        smoothing_seasonal=0.3,
        damping_trend=0.9,
        optimized=False,
    )
    parameters = Parameters(*np.array([[0.4, 0.1, 0.3 / 0.6, 0.9, 200, 1]]).T)
    steps = iter_smoothing_states(
        y[:, None], parameters, indices[:, None].copy(), seasonal == "mul"
    )
    assert [forecast[0] for forecast, _, _ in steps] == pytest.approx(expected.fittedvalues)


@pytest.mark.parametrize("season", [7, 12])
@pytest.mark.parametrize("model", ["additive", "multiplicative"])
def test_seasonal_indices_are_those_of_statsmodels(season, model):
    y = generate_seasonal_walk(100, season=season)
    actual = estimate_seasonal_indices(
        SeriesColumns.from_rows(y[None]), season, model == "multiplicative"
    )
    assert actual[:, 0] == pytest.approx(
        seasonal_decompose(y, model, period=season).seasonal[:season]
    )


@pytest.mark.parametrize(
    "form", [Form("A", "N", "N"), Form("M", "A", "N"), Form("A", "Ad", "A"), Form("M", "A", "M")]
)
def test_a_fitted_form_forecasts_as_in_statsmodels(form):
    y, component_names = (
        generate_seasonal_walk(amplitude=0.1 * (form.season != "N")),
        {"A": "add", "Ad": "add", "M": "mul"},
    )
    error, trend, seasonal = map(component_names.get, form)
    expected = ETSModel(pd.Series(y), error, trend, form.trend == "Ad", seasonal, 12).fit(
        disp=False
    )
    actual = forecast_ets(y[None], 12, STEPS_AHEAD, [form])
    assert actual.mean[0] == pytest.approx(expected.forecast(12).to_numpy(), rel=0.01)
    if form.error == "A":
        # Our variance weights recent errors more, but grows at the same rate.
        ratios = actual.deviation[0] / np.sqrt(expected.get_prediction(120, 131).var_pred_mean)
        assert np.asarray(ratios) == pytest.approx(ratios.mean(), rel=0.02)
        assert ratios.mean() == pytest.approx(1, abs=0.2)


def test_theta_forecasts_as_in_statsmodels():
    y = generate_seasonal_walk()
    expected = ThetaModel(y, period=12).fit().forecast(12).to_numpy()
    # statsmodels fits the smoothing weight without removing the trend.
    assert forecast_theta(y[None], 12, STEPS_AHEAD).mean[0] == pytest.approx(expected, rel=0.005)


def test_croston_is_the_textbook_loop_and_a_gap_is_no_time_without_a_sale():
    y = np.array([0, 3, 0, 0, np.nan, np.nan, 0, 1, 5, 0, 0, 2, 0])
    size, interval = 11 / 4, 11 / 4
    for sale, waited in [(3, 2), (1, 4), (5, 1), (2, 3)]:
        size, interval = size + 0.1 * (sale - size), interval + 0.1 * (waited - interval)
    assert forecast_croston(y[None], 1, STEPS_AHEAD).mean == pytest.approx(
        0.95 * size / (interval - 0.05)
    )


def test_croston_forecasts_the_mean_of_slow_sales_and_a_median_of_zero():
    rng = np.random.default_rng(0)
    distribution = forecast_croston(4.0 * (rng.random((3000, 100)) < 0.25), 1, STEPS_AHEAD)
    assert distribution.mean.mean() == pytest.approx(1, rel=0.015)
    assert [np.median(q) for q in distribution.compute_quantiles([0.5, 0.9]).values()] == [0, 4]


@parametrize_smoothing_methods
def test_intervals_cover_a_random_walk(method):
    y = np.random.default_rng(0).normal(size=(300, 92)).cumsum(1) - 5
    low, high = method(y[:, :80], 1, STEPS_AHEAD).compute_quantiles([0.1, 0.9]).values()
    assert np.mean((low <= y[:, 80:]) & (y[:, 80:] <= high)) == pytest.approx(0.8, abs=0.07)


@parametrize_smoothing_methods
@pytest.mark.parametrize(("season", "seasons"), [(7, 20), (52, 5), (168, 8), (1440, 4)])
def test_the_seasonal_phase_is_preserved_across_gaps_and_late_labels(method, season, seasons):
    rng = np.random.default_rng(0)
    truth = np.resize(rng.uniform(50, 150, season), season * seasons + 15)
    y = truth[:-12] + rng.normal(0, 0.5, len(truth) - 12)
    y[rng.random(len(y)) < 0.05] = y[-3:] = y[:2] = np.nan
    assert method(y[None], season, STEPS_AHEAD).mean[0] == pytest.approx(truth[-12:], rel=0.05)


@parametrize_smoothing_methods
def test_a_day_that_is_never_open_does_not_disturb_the_others(method):
    week = np.array([10, 12, 14, 16, 30, 40, np.nan])
    distribution = method(np.tile(week, 10)[None], 7, np.arange(1, 7))
    assert distribution.mean[0] == pytest.approx(week[:6], rel=1e-3)


def build_edge_case_series():
    rows = np.full((12, 60), np.nan)
    rows[0], rows[1], rows[2], rows[3] = 7, 0, -3, generate_seasonal_walk(60) - 1000
    rows[4, -1], rows[5, -2:], rows[6, -4:], rows[7, [0, 30, 59]] = 5, [4, 6], [1, 9, 2, 8], 1
    rows[8], rows[9] = generate_seasonal_walk(60) * 1e200, np.where(np.arange(60) == 20, 1e9, 1e-9)
    rows[10, :40] = generate_seasonal_walk(40)
    return rows


@parametrize_all_methods
def test_edge_case_series_get_finite_forecasts_and_ordered_quantiles(method):
    distribution = method(build_edge_case_series(), 12, STEPS_AHEAD)
    low, high = distribution.compute_quantiles([0.1, 0.9]).values()
    assert np.isfinite([distribution.mean[:11], low[:11], high[:11]]).all()
    assert (low <= high)[:11].all()
    assert distribution.mean[[0, 1, 2, 4], -1] == pytest.approx([7, 0, -3, 5])
    assert high[3].max() < 0 <= low[4:11].min()
    assert np.isnan([distribution.mean[11], low[11]]).all()


@parametrize_all_methods
def test_a_forecast_is_the_same_to_the_bit_alone_and_among_others(method):
    rows = np.vstack(
        [
            build_edge_case_series()[3:11],
            generate_seasonal_walk(60, 1),
            generate_seasonal_walk(60, 2).clip(220) - 220,
        ]
    )
    rows[-2, [0, 1, 20, 21]] = np.nan
    together = method(rows, 12, STEPS_AHEAD)
    for n, row in enumerate(rows):
        alone = method(row[None, np.isfinite(row).argmax() :], 12, STEPS_AHEAD)
        assert alone.mean[0].tolist() == together.mean[n].tolist()
        assert (
            alone.compute_quantiles([0.9])[0.9][0].tolist()
            == together.compute_quantiles([0.9])[0.9][n].tolist()
        )
