"""Ordinary demand whose right forecast is known, and a backtest of one model on it."""

import numpy as np
import pandas as pd

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops

DAYS = pd.date_range("2023-07-03", "2024-10-13")
ORIGIN = pd.Timestamp("2024-10-07")
PROFILE = np.array([0.8, 0.9, 1, 1, 1.1, 1.5, 0.7])[DAYS.day_of_week]
RIDGE = shops.RIDGE
TREES = {"estimator": "sklearn.ensemble.HistGradientBoostingRegressor", "params": {"max_iter": 50}}
AUTO = {"method": "auto"}


def add_noise(values, spread, seed=0):
    return values * np.random.default_rng(seed).lognormal(0, spread, len(values))


def to_long_frame(series, times=DAYS, column="y"):
    parts = [pd.DataFrame({"s": f"s{n}", "t": times, column: v}) for n, v in enumerate(series)]
    return pd.concat(parts, ignore_index=True)


def run_study(sales, model, plan=None, notice="14 days", weeks=1, audit=False, **overrides):
    """Backtest `model` on the last `weeks` Mondays. `plan` has columns that are known ahead."""
    sources = {"y": {"series": "s", "time": "t", "available_after": "0 hours"}}
    frames = {"y": sales}
    if plan is not None:
        sources["plan"] = {"series": "s", "time": "t", "available_before": notice}
        frames["plan"] = plan
    first = ORIGIN - pd.Timedelta(weeks=weeks - 1)
    settings = {
        "frequency": "1 day",
        "origins": {"every": "Monday 06:00", "from": str(first.date()), "to": str(ORIGIN.date())},
        "horizon": 7,
        "sources": sources,
        "models": {"naive": shops.NAIVE, "mine": model},
    }
    return run_backtest(
        shops.make_single_source_study(**settings | overrides),
        sources=frames,
        audit=audit,
        workers=1,
    )


def compute_forecasts(*arguments, **overrides):
    result = run_study(*arguments, **overrides)
    assert result.folds["error"].dropna().tolist() == []
    return result.forecasts.query("model == 'mine'")
