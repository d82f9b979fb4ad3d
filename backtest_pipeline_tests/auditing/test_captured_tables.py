"""Which tables count as copies of a source's future, and that changing them reaches the code."""

import pandas as pd
import pytest

from backtest_pipeline.auditing.isolation.captured_tables import (
    find_captured_tables,
    with_perturbed_captured_tables,
)
from backtest_pipeline.auditing.probes.definitions import ProbedSource, build_source_structure
from backtest_pipeline_tests.api.tables import build_sales

ORIGIN = pd.Timestamp("2024-03-18 06:00")
STAMPED = build_sales().assign(available_at=lambda df: df["day"] + pd.Timedelta(days=2))
STRUCTURE = build_source_structure("sales", STAMPED, ["shop", "day"], ORIGIN)
SOURCES = [ProbedSource("sales", STRUCTURE, ORIGIN, unrevised=False, seed=0)]

COPIES = {
    "dates as text": (lambda df: df.astype({"day": str}), lambda df: df["units"].mean()),
    "not yet reported": (lambda df: df, lambda df: df["units"][df["day"] < ORIGIN].sum()),
    "pivoted": (
        lambda df: df.pivot(index="day", columns="shop", values="units"),
        lambda df: df["north"].max() + df["north"].sum(),
    ),
    "renamed": (lambda df: df[:84].set_axis(["id", "ds", "y"], axis=1), lambda df: df["y"][83]),
    "its lags": (lambda df: df.assign(lag=df["units"].shift()), lambda df: df["lag"].iloc[-1]),
    "by week": (lambda df: df.resample("W", on="day")[["units"]].sum(), lambda df: df.iat[-1, 0]),
    "grouped": (lambda df: df.groupby("shop"), lambda groups: groups["units"].mean().sum()),
    "an array": (lambda df: df["units"].to_numpy(), lambda values: values[-1]),
    "a lookup": (
        lambda df: df.set_index(["shop", "day"])["units"].to_dict(),
        lambda lookup: sum(lookup.values()),
    ),
    "a mean": (lambda df: df["units"].mean(), float),
    "means by shop": (lambda df: df.groupby("shop")["units"].mean(), lambda means: means["south"]),
    "spreads by weekday": (
        lambda df: df.groupby(["shop", df["day"].dt.day_of_week])["units"].std().to_dict(),
        lambda spreads: spreads["north", 2],
    ),
}
OTHERS = {
    "the past": lambda df: df[df["day"] < "2024-03-17"],
    "its means": lambda df: df[df["day"] < "2024-03-17"].groupby("shop")["units"].mean(),
    "a third": lambda _: 1 / 3,
    "events with a column of the same name": lambda df: df.loc[[0, 44, 79], ["day"]].assign(
        units=2
    ),
}


def make_forecaster(held, look_up=None):
    return lambda sources, origin: look_up(held)


@pytest.mark.parametrize("form", COPIES)
def test_a_copy_of_the_future_is_found_and_changed(form):
    copy_of, look_up = COPIES[form]
    mine = make_forecaster(copy_of(build_sales()), look_up)
    before = mine({}, ORIGIN)
    assert find_captured_tables(mine, SOURCES) == ["held"]
    assert with_perturbed_captured_tables(mine, SOURCES)({}, ORIGIN) != pytest.approx(before)


@pytest.mark.parametrize("form", OTHERS)
def test_what_tells_nothing_of_the_future_is_left_alone(form):
    assert find_captured_tables(make_forecaster(OTHERS[form](build_sales())), SOURCES) == []
