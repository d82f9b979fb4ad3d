"""A team's own pipeline: demand is a daily profile plus a response to the temperature."""

import numpy as np
import pandas as pd

KEYS = ["region", "hour"]


def forecast(
    sources: dict[str, pd.DataFrame], origin: pd.Timestamp, rows: pd.DataFrame
) -> pd.DataFrame:
    demand, weather = sources["demand"], sources["weather"]
    demand = newest(demand[demand["available_at"] < origin])
    weather = newest(weather[weather["available_at"] <= origin])

    history = demand.merge(weather, on=KEYS).dropna(subset=["megawatts", "temperature"])
    future = rows[KEYS].merge(weather, on=KEYS, how="left")
    future["forecast"] = np.nan
    for region, past in history.groupby("region"):
        weights = np.linalg.lstsq(features(past), past["megawatts"])[0]
        here = future["region"] == region
        future.loc[here, "forecast"] = features(future[here]) @ weights
    return future[[*KEYS, "forecast"]]


def newest(versions: pd.DataFrame) -> pd.DataFrame:
    """The newest version of each region's hour."""
    return versions.sort_values([*KEYS, "available_at"]).drop_duplicates(KEYS, keep="last")


def features(frame: pd.DataFrame) -> np.ndarray:
    """A column for each hour of the day, one for the weekend and one for the temperature."""
    clock = frame["hour"].dt.tz_convert("Europe/Zurich").dt
    return np.column_stack([np.eye(24)[clock.hour], clock.day_of_week >= 5, frame["temperature"]])
