"""A chain of coffee shops: its sales lines, promotions, opening days, prices and stock."""

import numpy as np
import pandas as pd

_SEED = 14
_DAYS = pd.date_range("2024-01-01", "2025-06-29", unit="us")  # to a Sunday
_PLANNED_DAYS = pd.date_range(_DAYS[0], _DAYS[-1] + pd.Timedelta(days=28), unit="us")
_SHOPS = pd.DataFrame(
    [
        ("Hamburg", "North", 1.5, False),
        ("Kiel", "North", 0.7, False),
        ("Munich", "South", 1.6, True),
        ("Ulm", "South", 0.6, False),
        ("Bonn", "West", 0.8, False),
        ("Cologne", "West", 1.3, True),
    ],
    columns=["shop", "region", "size", "opens_on_sunday"],
)
_ITEMS = pd.DataFrame(
    [
        ("beans", 12.5, 9.0, 0.10),
        ("cocoa", 6.0, 3.0, 0.35),
        ("filters", 2.5, 5.0, 0.05),
        ("grinder", 49.0, 0.6, 0.20),
        ("tea", 4.5, 6.0, 0.25),
    ],
    columns=["item", "price", "lines_a_day", "winter_rise"],
)
_WEEKDAY_FACTORS = np.array([0.85, 0.85, 0.9, 1.0, 1.2, 1.5, 0.7])
_CLOSED_ON = ("01-01", "05-01", "10-03", "12-25", "12-26")
_REFITS = {"Kiel": ("2024-08-05", "2024-08-14"), "Bonn": ("2025-03-10", "2025-03-15")}
_PROMOTED_WEEKS, _LIFT = 0.15, 3.0  # a discount of 20% sells 60% more


def generate_tables() -> dict[str, pd.DataFrame]:
    """Return the example's sources, by file name."""
    random = np.random.default_rng(_SEED)
    opening, promotions = _generate_opening_days(), _generate_promotions(random)
    days = opening[opening["date"] <= _DAYS[-1]].merge(_SHOPS).merge(_ITEMS, how="cross")
    days = days.merge(promotions).sort_values(["shop", "item", "date"], ignore_index=True)
    stock = _SHOPS.merge(_ITEMS, how="cross")
    on_hand = random.poisson(
        stock["size"] * stock["lines_a_day"] * random.uniform(3, 14, len(stock))
    )
    return {
        "till.csv": _generate_sales_lines(random, days),
        "promotions.csv": promotions,
        "opening.csv": opening,
        "shops.csv": _SHOPS[["shop", "region"]],
        "items.csv": _ITEMS[["item", "price"]],
        "stock.csv": stock[["shop", "item"]].assign(on_hand=on_hand),
    }


def _generate_opening_days() -> pd.DataFrame:
    days = _SHOPS.merge(pd.DataFrame({"date": _PLANNED_DAYS}), how="cross")
    closed = (days["date"].dt.day_of_week == 6) & ~days["opens_on_sunday"]
    closed |= days["date"].dt.strftime("%m-%d").isin(_CLOSED_ON)
    for shop, (first, last) in _REFITS.items():
        closed |= (days["shop"] == shop) & days["date"].between(first, last)
    return days[["shop", "date"]].assign(open=(~closed).astype(int))


def _generate_promotions(random: np.random.Generator) -> pd.DataFrame:
    """Return each item's daily discount. A promotion runs for a week, in every shop."""
    weeks = len(_ITEMS) * len(_PLANNED_DAYS) // 7
    discount = random.choice([0.1, 0.2, 0.3], weeks) * (random.random(weeks) < _PROMOTED_WEEKS)
    days = _ITEMS[["item"]].merge(pd.DataFrame({"date": _PLANNED_DAYS}), how="cross")
    return days.assign(discount=discount.repeat(7))


def _generate_sales_lines(random: np.random.Generator, days: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each sale. `days` holds every day of each shop and item, in order."""
    dates, series_count = days["date"].dt, len(days) // len(_DAYS)
    winter = 1 + days["winter_rise"] * np.cos(2 * np.pi * dates.day_of_year / 365)
    drift = np.exp(random.normal(0, 0.006, (series_count, len(_DAYS))).cumsum(axis=1)).ravel()
    weather = np.tile(random.lognormal(0, 0.08, len(_DAYS)), series_count)  # which all shops share
    rate = days["size"] * days["lines_a_day"] * _WEEKDAY_FACTORS[dates.day_of_week] * days["open"]
    counts = random.poisson(rate * winter * drift * weather * (1 + _LIFT * days["discount"]))
    lines = days.loc[days.index.repeat(counts), ["date", "shop", "item"]]
    minutes = pd.to_timedelta(random.integers(9 * 60, 19 * 60, len(lines)), "min")
    lines.insert(0, "sold_at", lines.pop("date") + minutes)
    lines["units"] = random.choice([1, 2, 3], len(lines), p=[0.8, 0.15, 0.05])
    return lines.sort_values("sold_at", kind="stable", ignore_index=True)
