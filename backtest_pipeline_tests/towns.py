"""Three towns whose errors can be worked out on paper.

Zurich has 1,000 trips a day and 300 on Sundays. Bern and Chur gain one trip a day. From a Monday,
`latest` repeats Sunday, so its mean error over the week is 600 in Zurich and 4 in the others.
`weekly` repeats last week, so its error is 0 in Zurich and 7 in the others.
"""

import numpy as np
import pandas as pd
from click.testing import CliRunner
from ruamel.yaml import YAML

from backtest_pipeline import load_study
from backtest_pipeline.cli import main
from backtest_pipeline.run import Run

MODELS = {"latest": {"seasonal_naive": 1}, "weekly": {"seasonal_naive": 7}}
PLANNER = {"forecasts": "plans.p50", "quantiles": {0.1: "plans.p10", 0.9: "plans.p90"}}
CRITICAL = {
    "metric": "mae",
    "relative": True,
    "at_most": 1.05,
    "where": {"group": "critical"},
    "each": "series",
}
OVERALL = {"metric": "mae", "relative": True, "at_most": 0.95}


def make_trips(until="2024-03-31"):
    days = pd.date_range("2024-01-01", until)
    rising = 10.0 + np.arange(len(days))
    values = {
        "zurich": np.where(days.day_of_week == 6, 300.0, 1000),
        "bern": rising,
        "chur": rising,
    }
    return pd.concat(
        pd.DataFrame({"town": town, "day": days, "trips": town_trips})
        for town, town_trips in values.items()
    ).reset_index(drop=True)


def write_study(directory, frame=None, **overrides):
    """Development origins on 19 and 26 February; the holdout's on 4 and 11 March."""
    frame = make_trips() if frame is None else frame
    frame.to_parquet(directory / "trips.parquet")
    source = {"path": "trips.parquet", "series": "town", "time": "day"}
    source |= {"available_at": "at"} if "at" in frame else {"available_after": "0 hours"}
    settings = {
        "name": "towns",
        "timezone": "Europe/Zurich",
        "frequency": "1 day",
        "target": "trips.trips",
        "sources": {"trips": source},
        "origins": {"every": "Monday 06:00", "from": "2024-02-19", "to": "2024-03-11"},
        "horizon": 7,
        "models": MODELS,
        "groups": {"critical": ["bern"]},
        "holdout": {"from": "2024-03-04"},
    } | overrides
    file = directory / f"{settings['name']}.yaml"
    YAML().dump({key: value for key, value in settings.items() if value is not None}, file)
    return file


def make_origins_until(day):
    return {"every": "Monday 06:00", "from": "2024-02-19", "to": day}


def evaluate_holdout(file, model="weekly"):
    return Run(load_study(file), None).spend_holdout(model)[0]


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def write_planner_study(directory, skipped=(), days=7, **overrides):
    """Write a study whose planner forecasts `days` days each Sunday, with bias +2 and a range
    of 5.
    """
    actual = make_trips("2024-04-30")
    sundays = pd.date_range("2024-01-07", "2024-03-31", freq="7D").difference(
        pd.to_datetime(list(skipped))
    )
    plans = pd.concat(
        actual[(actual["day"] - sunday).dt.days.between(1, days)].assign(issued=sunday)
        for sunday in sundays
    )
    plans = plans.assign(p50=plans["trips"] + 2, p10=plans["trips"] - 3, p90=plans["trips"] + 7)
    plans.drop(columns="trips").to_parquet(directory / "plans.parquet")
    keys = {"series": "town", "time": "day"}
    sources = {
        "trips": {"path": "trips.parquet", "available_after": "0 hours"} | keys,
        "plans": {"path": "plans.parquet", "available_at": "issued"} | keys,
    }
    settings = {"sources": sources, "models": MODELS | {"planner": PLANNER}, "holdout": None}
    return write_study(directory, **settings | overrides)
