"""python run_mlforecast.py FOLDER {ridge,boosted} [as_of]

Backtests a workload with mlforecast, and prints the seconds and the WAPE as JSON. mlforecast pins
an older pandas, so this runs in another environment, and imports nothing of this project.

By default it runs mlforecast's own cross-validation, which reads final values. `as_of` is for the
versioned workload: it refits at each origin on what was known then, and gives the honest WAPE.
"""

import json
import os
import sys
import time
from pathlib import Path

import pandas as pd
from mlforecast import MLForecast
from mlforecast.lag_transforms import RollingMean
from mlforecast.target_transforms import LocalStandardScaler
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

ESTIMATORS = {
    "ridge": Ridge(),
    "boosted": HistGradientBoostingRegressor(early_stopping=False, random_state=0),
}
ALIASES = {"hour": "h", "day": "D", "week": "W-MON", "month": "MS"}
LAGS = {"hour": [24, 48, 72, 168], "day": [7, 14, 21, 28], "week": [1, 2, 3, 52], "month": [12, 24]}
WINDOWS = {"hour": [24, 168], "day": [7, 28], "week": [4, 13], "month": [3, 12]}
CALENDAR = {"hour": ["hour", "dayofweek"], "day": ["dayofweek", "month"]}
AVAILABLE_AT_COLUMNS = {
    "trips": "reported_at",
    "weather": "issued_at",
    "promotions": "confirmed_at",
}
ROW = ["unique_id", "ds"]


def build_pipeline(model, frequency, **options):
    return MLForecast(
        models={"forecast": ESTIMATORS[model]},
        freq=ALIASES[frequency],
        lags=LAGS[frequency],
        lag_transforms={1: [RollingMean(window) for window in WINDOWS[frequency]]},
        date_features=CALENDAR.get(frequency, ["month"]),
        **options,
    )


def backtest_panel(directory, shape, model):
    scaled = build_pipeline(
        model,
        shape["frequency"],
        target_transforms=[LocalStandardScaler()],
        num_threads=os.cpu_count(),
    )
    panel = pd.read_parquet(directory / "panel.parquet")
    return scaled.cross_validation(
        panel, n_windows=shape["origins"], h=shape["horizon"], step_size=shape["step"]
    )


def backtest_final_rides(directory, shape, model):
    trips, inputs = take_snapshot(read_rides(directory), pd.Timestamp.max.tz_localize("UTC"))
    return build_pipeline(model, "day").cross_validation(
        trips.merge(inputs, on=ROW), n_windows=shape["origins"], h=7, static_features=[]
    )


def backtest_rides_as_of(directory, shape, model):
    versions, forecasts = read_rides(directory), []
    actuals, _ = take_snapshot(versions, pd.Timestamp.max.tz_localize("UTC"))
    for monday in pd.date_range(end=actuals["ds"].max(), periods=shape["origins"], freq="W-MON"):
        trips, inputs = take_snapshot(versions, monday.tz_localize("UTC") + pd.Timedelta(hours=6))
        fitted = build_pipeline(model, "day").fit(trips.merge(inputs, on=ROW), static_features=[])
        # The counts are late, so the days before Monday are forecast too, and thrown away.
        latest_date, sunday = trips["ds"].max(), monday + pd.Timedelta(days=6)
        ahead = fitted.predict((sunday - latest_date).days, X_df=inputs[inputs["ds"] > latest_date])
        forecasts.append(ahead[ahead["ds"] >= monday])
    return pd.concat(forecasts).merge(actuals, on=ROW)


def read_rides(directory):
    """Return each source's versions, indexed and sorted by availability time."""
    return [
        pd.read_parquet(directory / f"{name}.parquet")
        .rename(columns={"city": "unique_id", "date": "ds", "trips": "y"})
        .astype({"unique_id": "category", "ds": "M8[ns]"})
        .set_index(available_at_column)
        .sort_index(kind="stable")
        for name, available_at_column in AVAILABLE_AT_COLUMNS.items()
    ]


def take_snapshot(versions, origin):
    """Return the trips and the joined inputs, in their latest versions before `origin`."""
    trips, weather, promotions = (
        rows[rows.index < origin].drop_duplicates(ROW, keep="last") for rows in versions
    )
    inputs = weather.merge(promotions, "left", on=ROW).fillna({"discount": 0})
    return trips.astype({"y": "float64"}), inputs


def main(directory, model, as_of=None):
    shape = json.loads(Path(directory, "shape.json").read_text())
    backtest = (
        backtest_rides_as_of
        if as_of
        else backtest_final_rides
        if shape["versioned"]
        else backtest_panel
    )
    started = time.perf_counter()
    rows = backtest(Path(directory), shape, model)
    seconds = time.perf_counter() - started
    wape = (rows["forecast"] - rows["y"]).abs().sum() / rows["y"].abs().sum()
    print(json.dumps({"seconds": seconds, "wape": float(wape)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
