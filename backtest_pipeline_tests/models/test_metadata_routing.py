import numpy as np
import pytest
import sklearn
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from backtest_pipeline import backtest, run_backtest
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.api import tables

TRAINING = {"half_life": "10 days"}


@pytest.mark.parametrize(
    "model",
    [
        shops.RIDGE | {"steps": ["sklearn.preprocessing.StandardScaler"]},
        {"estimator": "sklearn.ensemble.BaggingRegressor"},
    ],
)
def test_half_life_gives_the_same_forecasts_with_metadata_routing(model):
    study = shops.make_study(models={"m": model | {"training": TRAINING}})
    expected = run_backtest(study, sources=shops.make_frames(), audit=False)
    with sklearn.config_context(enable_metadata_routing=True):
        result = run_backtest(study, sources=shops.make_frames(), audit=False)
    assert result.ok
    np.testing.assert_allclose(result.forecasts["forecast"], expected.forecasts["forecast"])


def test_half_life_follows_an_estimators_own_routing_requests():
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        ridge = Ridge().set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        search = GridSearchCV(make_pipeline(scaler, ridge), {"ridge__alpha": [1.0]}, cv=2)
        models = {"search": search, "pipeline": make_pipeline(StandardScaler(), Ridge())}
        result = backtest(
            tables.build_sales(),
            models=models,
            training=TRAINING,
            audit=False,
            **tables.FAST_OPTIONS,
        )
    assert result.ok
    np.testing.assert_allclose(
        tables.get_model_column(result, "search"), tables.get_model_column(result, "pipeline")
    )
