"""Point-of-sale test data: sales lines, their daily sums, and studies of them."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.table.versions import END_OF_TIME

ZONE = "Europe/Zurich"
DAYS = pd.date_range("2024-02-05", "2024-04-21")  # the clocks go forward on 31 March
EVENTS = {"rows": "events", "aggregate": "sum"}
ABSENT_AS_ZERO = {"absent": {"units": 0}}
WITH_AVAILABLE_AT = {"available_at": "seen", "available_after": None}
NAIVE = {"naive": {"seasonal_naive": 7}}
NAIVE_AND_LINEAR = NAIVE | {"linear": {"estimator": "sklearn.linear_model.Ridge"}}


def generate_sales_lines(seed):
    """Return shuffled sales lines. Scones start in March, and only the last Sunday has a sale."""
    random = np.random.default_rng(seed)
    rows = [
        (item, day + pd.Timedelta(seconds=int(second)), int(random.integers(1, 3)))
        for item, rate, first in (("tea", 4, 0), ("cake", 0.5, 0), ("scone", 0.7, 30))
        for day in DAYS[first:]
        if day.day_of_week < 6
        for second in random.integers(4 * 3600, 24 * 3600, random.poisson(rate))
    ]
    rows += [("tea", DAYS[-1] + pd.Timedelta(hours=9), 1), *rows[:5]]
    return pd.DataFrame(rows, columns=["item", "at", "units"]).sample(frac=1, random_state=seed)


def sum_by_day(log, zeros):
    sums = log.groupby(["item", log["at"].dt.normalize()])["units"].sum()
    if zeros:
        first_days = log.groupby("item")["at"].min().dt.normalize()
        days = [(item, day) for item, first in first_days.items() for day in DAYS[first <= DAYS]]
        sums = sums.reindex(pd.MultiIndex.from_tuples(days, names=["item", "at"]), fill_value=0)
    return sums.reset_index()


def make_study(source=(), others=(), **settings):
    till = {"series": "item", "time": "at", "available_after": "1 hour"} | dict(source)
    defaults = {
        "name": "till",
        "timezone": ZONE,
        "frequency": "1 day",
        "target": "till.units",
        "sources": {"till": till} | dict(others),
        "origins": {"every": "Monday 06:00", "from": "2024-04-08", "to": "2024-04-15"},
        "horizon": 7,
        "models": NAIVE,
    }
    return Study.model_validate(defaults | settings)


def build_archive(frame, source=(), **settings):
    study = make_study(source, **settings)
    return Archive(study, load_sources(study, None if frame is None else {"till": frame}))


def get_labels(archive, origin=None):
    """Return the labels known at `origin`, or the actuals if it is None, keyed like "item
    01-31".
    """
    if origin is None:
        labels = archive.labels.get_labels(END_OF_TIME)
    else:
        labels = archive.get_snapshot(pd.Timestamp(origin, tz=ZONE)).labels
    names = archive.series[labels.series] + archive.grid.to_dates(labels.periods).strftime(" %m-%d")
    return dict(zip(names, labels.values, strict=True))


def make_frame(*rows, columns=("item", "at", "units", "seen")):
    return pd.DataFrame(rows, columns=columns[: len(rows[0])])
