import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn

from backtest_pipeline.metrics import (
    Errors,
    compute_metric,
    compute_metric_arrays,
    list_metric_names,
)

# The errors are +2, -5, +3, 0 and -10.
PAPER = Errors(
    actual=np.array([10.0, 20, 0, 0, 40]),
    forecast=np.array([12.0, 15, 3, 0, 30]),
    scale=np.array([2, 5, np.nan, 0, 2.5]),
    quantiles={0.1: np.array([8.0, 10, 1, 0, 20]), 0.9: np.array([14.0, 20, 5, 2, 35])},
    under=3,
    over=1,
    squared_scale=np.array([4, 4, np.nan, 25, 25]),
    paths=np.array([0, 0, 1, 2, 2]),
)
ON_PAPER = {
    "mae": 20 / 5,
    "rmse": (138 / 5) ** 0.5,
    "bias": -10 / 5,
    "relative_bias": -10 / 70,
    "wape": 20 / 70,
    "mape": (0.2 + 0.25 + 0.25) / 3,
    "smape": (4 / 22 + 10 / 35 + 2 + 20 / 70) / 4,
    "mase": (1 + 1 + 4) / 3,
    "rmsse": ((29 / 2 / 4) ** 0.5 + (100 / 2 / 25) ** 0.5) / 2,
    "p90": 5 + 0.6 * 5,
    "cost": (5 + 3 * 15) / 5,
    "pinball": ((0.2 + 1 + 0.9 + 0 + 2) + (0.4 + 0 + 0.5 + 0.2 + 4.5)) / 10,
    "coverage": 3 / 5,
    "width": (6 + 10 + 4 + 2 + 15) / 5,
    "interval_score": (37 + 10 * 1 + 10 * 5) / 5,
}


def overall(name, errors):
    return compute_metric(name, errors, np.zeros(len(errors.actual), int))[0]


@pytest.mark.parametrize("name", list_metric_names(2))
def test_metric_equals_the_value_worked_out_on_paper(name):
    assert overall(name, PAPER) == pytest.approx(ON_PAPER[name])


def test_metrics_equal_scikit_learns_on_each_slice():
    random = np.random.default_rng(0)
    actual, forecast = random.normal(5, 10, (2, 300))
    slices = random.integers(3, size=300)
    errors = Errors(actual, forecast, np.ones(300), {0.3: forecast})
    references = {
        "mae": sklearn.mean_absolute_error,
        "rmse": sklearn.root_mean_squared_error,
        "mape": sklearn.mean_absolute_percentage_error,
        "pinball": lambda a, f: sklearn.mean_pinball_loss(a, f, alpha=0.3),
    }
    for name, reference in references.items():
        expected = [reference(actual[slices == n], forecast[slices == n]) for n in range(3)]
        assert compute_metric(name, errors, slices) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["wape", "mape", "smape", "mase"])
def test_ratio_with_nothing_to_divide_by_is_missing(name):
    assert np.isnan(overall(name, Errors(*np.zeros((3, 4)), {})))


def test_row_without_an_interval_is_neither_covered_nor_missed():
    edges = {0.1: np.array([0, np.nan]), 0.9: np.array([2, np.nan])}
    assert overall("coverage", Errors(*np.ones((3, 2)), edges)) == 1


@pytest.mark.parametrize("block", [2, 3, 100])
def test_metrics_that_are_measured_together_keep_their_names(monkeypatch, block):
    monkeypatch.setattr("backtest_pipeline.runtime.chunks._CHUNK_SIZE", block)
    found = compute_metric_arrays(sorted(ON_PAPER), PAPER, np.zeros(5, int))
    assert {name: only for name, (only,) in found.items()} == pytest.approx(ON_PAPER)


def test_p90_equals_pandas_on_slices_of_any_size_with_missing_errors():
    random = np.random.default_rng(0)
    slices = random.permutation(np.arange(12).repeat(np.arange(1, 13)))
    forecast = np.where((random.random(78) < 0.2) | (slices == 3), np.nan, random.normal(size=78))
    expected = pd.Series(abs(forecast)).groupby(slices).quantile(0.9)
    found = compute_metric("p90", Errors(np.zeros(78), forecast, np.ones(78), {}), slices)
    np.testing.assert_allclose(found, expected)
