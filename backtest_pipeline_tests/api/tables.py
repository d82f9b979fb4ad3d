import numpy as np
import pandas as pd

DAYS = pd.date_range("2024-01-01", "2024-03-24")  # twelve weeks, from a Monday
FAST_OPTIONS = {
    "horizon": 7,
    "origins": 1,
    "available_after": "1 day",
    "progress": False,
    "quantiles": [],
}


def build_sales(days=DAYS, shops=("north", "south")):
    """A weekly pattern with noise, about 100 in the first shop and 200 in the second."""
    frame = pd.MultiIndex.from_product([shops, days], names=["shop", "day"]).to_frame(index=False)
    level = 100 * (1 + pd.factorize(frame["shop"])[0])
    noise = np.random.default_rng(0).normal(0, 4, len(frame))
    return frame.assign(units=(level + 10 * frame["day"].dt.day_of_week + noise).round(2))


def forecast_known_mean(sources, origin, rows, times=1):
    means = sources["data"].groupby("shop")["units"].mean()
    return rows.assign(forecast=times * rows["shop"].map(means))


def get_model_column(result, model, column="forecast"):
    return result.forecasts.loc[result.forecasts["model"] == model, column].to_numpy()
