"""Seeded results whose errors are known, for the tests of evaluation and reporting."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.evaluation.result import Result

ZONE = "Europe/Zurich"


def make_study(models=("naive", "boosted"), **settings):
    source = {"series": "city", "time": "date", "available_after": "2 days"}
    required = {
        "name": "rides",
        "timezone": ZONE,
        "frequency": "1 day",
        "target": "trips.trips",
        "sources": {"trips": source},
        "origins": {"every": "Monday 06:00", "from": "2025-01-06", "to": "2025-06-30"},
        "horizon": 7,
        "models": {model: {"seasonal_naive": 7} for model in models},
    }
    return Study.model_validate(required | settings)


def make_result(noise=None, series=6, origins=12, horizon=7, seed=0, **settings):
    """Each model's forecast is the actual plus normal noise of the given share of the level."""
    noise = noise or {"naive": 0.2, "boosted": 0.1}
    settings = {"quantiles": [0.1, 0.5, 0.9], "horizon": horizon} | settings
    study = make_study(noise, **settings)
    random = np.random.default_rng(seed)
    names = [f"city {n}" for n in range(series)] if isinstance(series, int) else series
    starts = pd.date_range("2025-01-06 06:00", periods=origins, freq="7D")
    week, city, step = np.indices((origins, len(names), horizon)).reshape(3, -1)
    day = 7 * week + step
    level = 100.0 * (1 + city)
    actual = level * random.uniform(0.7, 1.3, (len(names), day.max() + 1))[city, day]
    rows = pd.DataFrame(
        {
            "origin": starts.tz_localize(ZONE)[week],
            "series": np.array(names)[city],
            "event_time": (starts[0].normalize() + pd.to_timedelta(day, "D")).tz_localize(ZONE),
            "horizon": step + 1,
            "actual": actual.round(),
            "provisional": False,
            "fallback": False,
            "scale": level / 5,
            "history": 400 + 7 * week,
            "holiday": day % 30 == 3,
        }
    )
    normal = {0.1: -1.28155, 0.5: 0, 0.9: 1.28155}
    frames = []
    for model, share in noise.items():
        forecast = rows["actual"] + level * share * random.normal(size=len(rows))
        quantiles = {f"q{q}": forecast + normal[q] * level * share for q in study.quantiles}
        frames.append(rows.assign(model=model, forecast=forecast, **quantiles))
    forecasts = pd.concat(frames, ignore_index=True)
    return Result(study, forecasts, _build_folds(forecasts), dict.fromkeys(noise, "clean"))


def _build_folds(forecasts):
    tested = forecasts.groupby(["model", "origin"], sort=False)["event_time"]
    folds = tested.agg(test_start="min", test_end="max", test_rows="size").reset_index()
    fitted = folds["origin"].where(folds["model"] != "naive")
    return folds.assign(
        status="ok",
        error=None,
        verdict="clean",
        fitted_at=fitted,
        train_start=fitted - pd.Timedelta(days=364),
        train_end=fitted - pd.Timedelta(days=3),
        trained_to=fitted - pd.Timedelta(days=4),
        train_rows=2000,
        seconds=0.1,
    )
