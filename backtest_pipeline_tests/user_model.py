"""The shops study, with a user-defined model in mine.py."""

import textwrap
from unittest.mock import patch

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops

FUNCTION = {"function": "mine:forecast"}
ESTIMATOR = {"estimator": "mine.Model"}
STEP = shops.RIDGE | {
    "steps": [
        {
            "transformer": "sklearn.preprocessing.FunctionTransformer",
            "params": {"func": {"import": "mine.step"}},
        }
    ]
}
FEATURES = shops.RIDGE | {
    "features": {"recent_means": 7, "function": "mine:features"},
    "training": {"window": "2 weeks"},
}
MODELS_BY_EXTENSION_POINT = {
    "function": FUNCTION,
    "estimator": ESTIMATOR,
    "step": STEP,
    "features": FEATURES,
}
FIRST_ORIGIN = {"at": "2024-04-01 06:00"}

# Wherever the code sits, its result follows `factor`. Only a function is told the origin's day.
_MODULE = """
import os, subprocess, sys, time
from pathlib import Path
import pandas as pd
HERE = Path(__file__).parent
{top}
def factor(day=None):
{body}
def forecast(sources, origin, rows):
    means = sources["sales"].groupby("shop")["sales"].mean()
    return rows.assign(forecast=rows["shop"].map(means) * factor(origin.day))
def features(sources, origin, rows):
    return rows.assign(late=rows["horizon"] ** float(factor()))
def step(matrix):
    return matrix.clip(max=factor())
def __getattr__(name):
    if name != "Model":
        raise AttributeError(name)
    from sklearn.linear_model import Ridge
    class Model(Ridge):
        def fit(self, matrix, labels):
            return super().fit(matrix, labels * factor())
    return Model
"""


def write_study(directory, body="return 1", model=FUNCTION, top="", **overrides):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    (directory / "mine.py").write_text(_MODULE.format(top=textwrap.dedent(top), body=body))
    return shops.write_study(
        directory, **{"models": {"naive": shops.NAIVE, "mine": model}} | overrides
    )


def run_study(directory, **options):
    """Run with a store and, by default, no audit. Skip the HTML report, which takes half the
    time.
    """
    with patch("backtest_pipeline.reporting.page.render_report", return_value=""):
        return run_backtest(directory, **{"out": directory / "out", "audit": False} | options)


def get_user_model_values(result, column="forecast"):
    table = result.forecasts if column in result.forecasts else result.folds
    return table[column][table["model"] == "mine"].tolist()
