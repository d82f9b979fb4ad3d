"""A chain for tests: four shops in two regions sell two items. A fifth shop is about to open."""

import numpy as np
import pandas as pd
from ruamel.yaml import YAML

from backtest_pipeline import Study, run_backtest
from backtest_pipeline_tests.shops import NAIVE, RIDGE

REGIONS = {"a": "north", "b": "north", "c": "south", "d": "south", "e": "south"}
PRICES = {"bun": 2.0, "cake": 15.0}
GROUPS = {"total": [], "shops.region": ["region"], "shops.region/item": ["region", "item"]}
ORIGINS = pd.date_range("2024-05-06 06:00", periods=2, freq="7D", tz="UTC")
LIVE = {"every": "Monday 06:00", "from": "2024-05-06"}
SHORT_TRAINING = {"window": "3 weeks"}  # leaves one earlier origin to calibrate on
SINGLE_ORIGIN = {"origins": {"at": "2024-05-06 06:00"}, "training": SHORT_TRAINING}


def make_frames(days=140, seed=0, shops="abcd"):
    random = np.random.default_rng(seed)
    keys = [list(shops), list(PRICES), pd.date_range("2024-01-01", periods=days)]
    sales = pd.MultiIndex.from_product(keys).to_frame(index=False, name=["shop", "item", "date"])
    level = np.repeat(20.0 + 10 * np.arange(2 * len(shops)), days)
    sales["units"] = random.poisson(level * (1 + 0.3 * (sales["date"].dt.day_of_week >= 5)))
    table = pd.DataFrame({"shop": REGIONS.keys(), "region": REGIONS.values()})
    return {
        "sales": sales,
        "shops": table,
        "items": pd.DataFrame({"item": PRICES.keys(), "price": PRICES.values()}),
    }


def with_range(tables):
    """Which shop carries which item, and on how much shelf. It names the fifth shop's series."""
    carried = tables["shops"][["shop"]].merge(tables["items"][["item"]], how="cross")
    return tables | {"range": carried.assign(shelf=[2.0, 3, 4, 5, 6, 7, 8, 9, 5, 6])}


def with_opening(tables):
    """The north closes on Sundays, and so will the fifth shop."""
    days = pd.DataFrame({"date": pd.date_range("2024-01-01", "2024-06-30")})
    days = tables["shops"][["shop"]].merge(days, how="cross")
    opening = days.assign(open=1 - (days["date"].dt.day_of_week == 6) * days["shop"].isin([*"abe"]))
    sales = tables["sales"].merge(opening)
    return tables | {
        "opening": opening,
        "sales": sales.assign(units=sales["units"] * sales.pop("open")),
    }


def make_settings(tables, **overrides):
    sources = {
        "sales": {"series": ["shop", "item"], "time": "date", "available_after": "1 hour"},
        "shops": {"series": "shop", "available": "always"},
        "items": {"series": "item", "available": "always"},
        "range": {"series": ["shop", "item"], "available": "always"},
        "opening": {"series": "shop", "time": "date", "available_before": "28 days"},
    } | overrides.pop("sources", {})
    return {
        "name": "chain",
        "timezone": "UTC",
        "frequency": "1 day",
        "target": "sales.units",
        "sources": {name: {"path": f"{name}.parquet"} | sources[name] for name in tables},
        "origins": LIVE | {"to": "2024-05-13"},
        "horizon": 7,
        "features": {"seasonal_means": {"season": 7, "count": 4}, "calendar": ["weekday"]},
        "models": {"naive": NAIVE, "ridge": RIDGE},
        "levels": ["total", "shops.region", ["shops.region", "item"]],
        "sum_over": [3, 7],
        "quantiles": [0.1, 0.9],
        "zero_when": {"opening.open": 0} if "opening" in tables else {},
    } | overrides


def run_study(tables=None, audit=False, **overrides):
    tables = tables or make_frames()
    study = Study.model_validate(make_settings(tables, **overrides))
    return run_backtest(study, sources=tables, audit=audit, workers=1)


def write_study(directory, tables=None, **overrides):
    tables = tables or make_frames()
    for name, frame in tables.items():
        frame.to_parquet(directory / f"{name}.parquet")
    YAML().dump(make_settings(tables, **overrides), directory / "study.yaml")
    return directory / "study.yaml"


def with_attributes(rows):
    rows = rows.copy()
    rows[["shop", "item"]] = rows["series"].str.split("/", expand=True)
    return rows.assign(region=rows["shop"].map(REGIONS), price=rows["item"].map(PRICES))


def sum_with_pandas(rows, column, by=()):
    """Indexed by `by`, level, series, horizon and periods. A missing part makes a missing sum."""
    rows, parts = with_attributes(rows), []
    for level, columns in (GROUPS | {"series": ["shop", "item"]}).items():
        named = rows.assign(
            level=level, series=rows[columns].agg("/".join, axis=1) if columns else "total"
        )
        if level != "series":
            parts.append(named.assign(periods=1))
        parts += [named[named["horizon"] <= n].assign(horizon=1, periods=n) for n in (3, 7)]
    keys = [*by, "level", "series", "horizon", "periods"]
    return pd.concat(parts).groupby(keys)[column].sum(skipna=False)


def assert_adds_up(totals, rows, column="forecast", by=()):
    expected = sum_with_pandas(rows, column, by)
    actual = totals.set_index(expected.index.names)[column].sort_index()
    pd.testing.assert_series_equal(actual, expected)
