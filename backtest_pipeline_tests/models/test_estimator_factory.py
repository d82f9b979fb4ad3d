"""An estimator's loss determines which labels it is trained on."""

import numpy as np
import pytest
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import PoissonRegressor

from backtest_pipeline_tests.demand import (
    DAYS,
    PROFILE,
    add_noise,
    compute_forecasts,
    to_long_frame,
)

BAG_OF_POISSON = BaggingRegressor(PoissonRegressor(), n_estimators=2)


def test_a_tweedie_loss_of_power_zero_takes_a_negative_target():
    sales = to_long_frame([add_noise(100 * PROFILE, 0.01) - 100])
    model = {"estimator": "sklearn.linear_model.TweedieRegressor", "params": {"alpha": 0.001}}
    rows = compute_forecasts(sales, model)
    assert rows["forecast"].tolist() == pytest.approx(100 * PROFILE[-7:] - 100, abs=3)


def test_a_loss_for_counts_is_found_inside_another_estimator():
    sales = to_long_frame(np.random.default_rng(0).poisson(40, (5, len(DAYS))))
    rows = compute_forecasts(sales, {"estimator": f"{__name__}:BAG_OF_POISSON"})
    assert rows["forecast"].mean() == pytest.approx(40, rel=0.1)
