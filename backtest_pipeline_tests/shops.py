"""Test data: three shops with late and revised sales, and rain forecasts."""

import numpy as np
import pandas as pd
from ruamel.yaml import YAML

from backtest_pipeline import Study
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources

RIDGE = {"estimator": "sklearn.linear_model.Ridge"}
NAIVE = {"seasonal_naive": 7}
ORIGINS = pd.date_range("2024-04-01 06:00", periods=3, freq="7D", tz="UTC")


def make_frames(days=140, shops=("a", "b", "c"), seed=0):
    """Sales are first reported, 10% low, 2 days after their day begins, and corrected after 9.

    The rain is forecast 7 days and 1 day ahead at 06:00, so some rows fall on the origins, and
    observed the day after.
    """
    rng = np.random.default_rng(seed)
    keys = pd.MultiIndex.from_product([shops, pd.date_range("2024-01-01", periods=days)])
    keys = keys.to_frame(index=False, name=["shop", "date"])
    rain = rng.normal(size=len(keys))
    level = np.repeat(100.0 * 3 ** (np.arange(len(shops)) % 8), days)
    weekday = 1 + 0.3 * np.sin(2 * np.pi * keys["date"].dt.day_of_week / 7)
    sales = level * weekday * np.exp(0.2 * rain + rng.normal(0, 0.03, len(keys)))

    def make_version(available_at_column, hours, **values):
        published = (keys["date"] + pd.Timedelta(hours=hours)).dt.tz_localize("UTC")
        return keys.assign(**{available_at_column: published}, **values)

    reports = [
        make_version("reported", 48, sales=0.9 * sales),
        make_version("reported", 216, sales=sales),
    ]
    weather = [
        make_version("issued", hours, rain=rain + rng.normal(0, error, len(keys)))
        for hours, error in {6 - 168: 0.3, 6 - 24: 0.2, 30: 0}.items()
    ]
    return {
        "sales": pd.concat(reports, ignore_index=True),
        "weather": pd.concat(weather, ignore_index=True),
    }


def make_settings(**overrides):
    return {
        "name": "shops",
        "timezone": "UTC",
        "frequency": "1 day",
        "target": "sales.sales",
        "sources": {
            name: {
                "path": f"{name}.parquet",
                "series": "shop",
                "time": "date",
                "available_at": column,
            }
            for name, column in {"sales": "reported", "weather": "issued"}.items()
        },
        "origins": {"every": "Monday 06:00", "from": "2024-04-01", "to": "2024-04-15"},
        "horizon": 7,
        "features": {
            "seasonal_lags": {"season": 7, "count": 2},
            "recent_means": [7],
            "calendar": ["weekday"],
            "columns": ["weather.rain"],
        },
        "models": {"naive": NAIVE, "ridge": RIDGE},
    } | overrides


def make_study(**overrides):
    return Study.model_validate(make_settings(**overrides))


def make_archive(tables=None, **overrides):
    shops_study = make_study(**overrides)
    return Archive(shops_study, load_sources(shops_study, tables or make_frames()))


def write_study(directory, tables=None, **overrides):
    """Write the study and its data to `directory`, and return the study file."""
    for name, frame in (tables or make_frames()).items():
        frame.to_parquet(directory / f"{name}.parquet")
    YAML().dump(make_settings(**overrides), directory / "study.yaml")
    return directory / "study.yaml"


def make_single_source_study(
    frequency, origins, horizon, delay="0 hours", source=None, **overrides
):
    """A study of one frame, called y, with the columns s, t and y."""
    source_settings = {"series": "s", "time": "t", "available_after": delay} | (source or {})
    source_settings = {key: value for key, value in source_settings.items() if value is not None}
    return make_study(
        **{
            "frequency": frequency,
            "target": "y.y",
            "sources": {"y": source_settings},
            "origins": origins if isinstance(origins, dict) else {"at": origins},
            "horizon": horizon,
            "features": None,
            "models": {"naive": {"seasonal_naive": 1}},
        }
        | overrides
    )


def make_counting_series(times, series="a"):
    """A series whose value is its position."""
    return pd.DataFrame({"s": series, "t": times, "y": np.arange(len(times), dtype=float)})
