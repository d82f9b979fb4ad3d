"""A small chain of shops, with sales that are restated, price lists and a register of shops."""

import numpy as np
import pandas as pd

ORIGIN = pd.Timestamp("2026-02-02 07:00", tz="Europe/London")
TODAY = pd.Timestamp("2026-02-02")
WEEK = pd.date_range(TODAY, periods=7)
KEYS = {"sales": ["shop", "day"], "prices": ["shop", "day"], "shops": ["shop"]}
SHOPS = ["bath", "hull", "york"]


def make_sources():
    rng = np.random.default_rng(5)
    days = pd.date_range("2025-12-22", "2026-02-15")
    rows = pd.MultiIndex.from_product([SHOPS, days], names=["shop", "day"]).to_frame(index=False)

    def make_version(hours, **values):
        available_at = (rows["day"] + pd.Timedelta(hours=hours)).dt.tz_localize("UTC")
        return rows.assign(**values, available_at=available_at)

    units = rng.poisson(np.repeat([40, 70, 110], len(days)))
    sales = [
        make_version(29, units=units),
        make_version(125, units=units - rng.integers(0, 5, len(rows))),
    ]
    prices = [make_version(hours, price=rng.uniform(2, 3, len(rows))) for hours in (-230, -38)]
    shops = pd.DataFrame(
        {
            "shop": [*SHOPS, "hull"],
            "format": ["small", "small", "large", "large"],
            "open": [True, True, True, False],
            "available_at": pd.to_datetime(["2025-01-01"] * 3 + ["2026-02-10"], utc=True),
        }
    )
    frames = {"sales": pd.concat(sales), "prices": pd.concat(prices), "shops": shops}
    return {
        name: frame.sort_values([*KEYS[name], "available_at"], ignore_index=True)
        for name, frame in frames.items()
    }


def select_latest_versions(frame):
    keys = [key for key in ("shop", "day") if key in frame]
    return frame.sort_values([*keys, "available_at"]).drop_duplicates(keys, keep="last")


def take_snapshot(frame, origin):
    return select_latest_versions(frame[frame["available_at"] < origin])


def compute_mean_units(sales):
    return sales.groupby("shop")["units"].mean().rename("forecast")


def forecast_without_leak(sources, origin):
    return compute_mean_units(take_snapshot(sources["sales"], origin))
