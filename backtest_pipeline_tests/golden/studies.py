"""The studies whose forecasts are pinned.

`python -m backtest_pipeline_tests.golden.studies` pins them again, for a change that is meant to
move forecasts.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from ruamel.yaml import YAML

from backtest_pipeline import Study, run_backtest
from backtest_pipeline.examples.write import write_example

HERE = Path(__file__).parent
RIDGE = {"estimator": "sklearn.linear_model.Ridge"}
VARIANTS = {
    "recursive": RIDGE | {"strategy": "recursive", "refit_every": 2},
    "by_horizon": RIDGE | {"strategy": "per_horizon", "training": {"half_life": "8 weeks"}},
    "by_series": RIDGE | {"per_series": True, "transform": "scale", "difference": 7},
    "tuned": RIDGE | {"grid": {"params": {"alpha": [1, 300]}}, "tune": True},
    "defaults": RIDGE | {"features": {"last_year": True, "all_series": True, "recent_means": 7}},
}


def run_auckland(_directory):
    data = HERE.parents[1] / "data"
    settings = YAML(typ="safe", pure=True).load(data / "auckland.yaml")
    settings["sources"]["counts"]["path"] = str(data / "auckland_pedestrians.csv")
    # `auto` cannot be pinned: its networks magnify each processor's round-off.
    del settings["models"]["auto"]
    settings["models"]["boosted"] = {"estimator": "sklearn.ensemble.HistGradientBoostingRegressor"}
    settings["origins"]["from"] = "2025-10-27"
    return {"auckland": run_backtest(Study.model_validate(settings), audit=False).forecasts}


def run_rides(directory):
    file = write_example("rides", directory, cities=6, weeks=64)
    settings = YAML().load(file)
    settings["models"] |= VARIANTS
    settings["cold_start"] = {"share": 0.3}
    settings["origins"]["from"] = "2025-09-22"
    YAML().dump(settings, file)
    result = run_backtest(file, audit=False)
    return {"rides": result.forecasts, "rides_cold_start": result.cold_start}


def forecast_mean(sources, origin, rows):
    means = sources["sales"].groupby("shop")["units"].mean()
    return rows.assign(forecast=rows["shop"].map(means).astype(float))


def run_small_study(models, **settings):
    """Backtest `models` at three origins, on two seasonal series and an intermittent one."""
    days = pd.date_range("2024-01-01", periods=98)
    index = np.arange(len(days))
    noise = index**2 * 37 % 11
    units = {
        "a": 100 + 9 * (index % 7) + noise,
        "b": 30 + index // 3 + 2 * (index % 7) + noise[::-1],
        "c": (noise > 5) * (1 + index % 3),
    }
    sales = pd.concat(pd.DataFrame({"shop": k, "date": days, "units": v}) for k, v in units.items())
    vendor = sales.assign(p50=sales["units"] * 0.8 + 7).drop(columns="units")
    keys = {"series": "shop", "time": "date"}
    study = {
        "name": "shops",
        "timezone": "UTC",
        "frequency": "1 day",
        "target": "sales.units",
        "sources": {
            "sales": keys | {"path": "sales.csv", "available_after": "1 day"},
            "vendor": keys | {"path": "vendor.csv", "available_before": "14 days"},
        },
        "origins": {"every": "Monday 06:00", "from": "2024-03-11", "to": "2024-03-25"},
        "horizon": 7,
        "quantiles": [0.1, 0.9],
        "levels": ["total"],
        "sum_over": [7],
        "models": {"last_week": {"seasonal_naive": 7}} | models,
    }
    sources = {"sales": sales, "vendor": vendor}
    return run_backtest(Study.model_validate(study | settings), sources=sources, audit=False)


def run_model_kinds(_directory):
    """Return forecasts of the model kinds, and the totals, that the other studies lack."""
    bottom_up = run_small_study(
        {
            "ets": {"method": "ets"},
            "theta": {"method": "theta"},
            "croston": {"method": "croston"},
            "conformal": {"method": "theta", "intervals": "conformal", "point": "median"},
            "vendor": {"forecasts": "vendor.p50"},
            "function": {"function": "backtest_pipeline_tests.golden.studies:forecast_mean"},
            "equal": {"ensemble": ["ets", "vendor"]},
            "learned": {"ensemble": ["last_week", "theta", "vendor"], "weights": "learned"},
        }
    )
    mint = run_small_study({"theta": {"method": "theta"}}, reconcile="mint")
    assert not bottom_up.incomplete + mint.incomplete
    return {
        "kinds": bottom_up.forecasts,
        "kinds_totals": bottom_up.totals,
        "mint": mint.forecasts,
        "mint_totals": mint.totals,
    }


def select_pinned_columns(forecasts):
    return forecasts.filter(regex=r"^(case|model|origin|series|horizon|forecast|q0\.\d+)$")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in (
            run_auckland(scratch) | run_rides(scratch) | run_model_kinds(scratch)
        ).items():
            select_pinned_columns(rows).to_parquet(
                HERE / f"{name}.parquet", index=False, compression="zstd"
            )
