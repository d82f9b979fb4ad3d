"""Bugs that forecasters commit, and honest habits that resemble them. Model-labelled."""

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import audit
from backtest_pipeline_tests.auditing.shops import (
    KEYS,
    ORIGIN,
    TODAY,
    WEEK,
    compute_mean_units,
    forecast_without_leak,
    make_sources,
    select_latest_versions,
    take_snapshot,
)


def deduplicates_before_the_cut(sources, origin):
    sales = select_latest_versions(sources["sales"])
    return compute_mean_units(sales[sales["available_at"] < origin])


def uses_lag_shorter_than_horizon(sources, origin):
    sales = sources["sales"].drop_duplicates(["shop", "day"])
    sales = sales.assign(forecast=sales.groupby("shop")["units"].shift(3))
    return sales.loc[sales["day"].isin(WEEK), ["shop", "day", "forecast"]]


def reads_utc_as_local_time(sources, origin):
    sales = sources["sales"]
    in_new_york = sales["available_at"].dt.tz_convert("America/New_York").dt.tz_localize(None)
    return compute_mean_units(select_latest_versions(sales[in_new_york < origin.tz_localize(None)]))


def keeps_only_shops_that_survive(sources, origin):
    still_open = select_latest_versions(sources["shops"]).query("open")["shop"]
    level = forecast_without_leak(sources, origin)
    return level + 0.1 * level[level.index.isin(still_open)].mean()


def encodes_format_by_its_mean_sales(sources, origin):
    formats = take_snapshot(sources["shops"], origin).set_index("shop")["format"]
    encoding = sources["sales"].groupby(sources["sales"]["shop"].map(formats))["units"].mean()
    return (forecast_without_leak(sources, origin) + formats.map(encoding)) / 2


def averages_price_over_whole_month(sources, origin):
    prices = select_latest_versions(sources["prices"])
    month = prices[prices["day"].dt.month == origin.month].groupby("shop")["price"].mean()
    return (forecast_without_leak(sources, origin) * 2.5 / month).dropna()


def holds_out_the_last_fifth_of_the_file(sources, origin):
    sales = sources["sales"]
    return compute_mean_units(
        take_snapshot(sales[sales["day"] < sales["day"].quantile(0.5)], origin)
    )


def samples_before_the_cut(sources, origin):
    return compute_mean_units(
        take_snapshot(sources["sales"].sample(frac=0.8, random_state=0), origin)
    )


def trusts_the_days_that_are_never_restated(sources, origin):
    sales = sources["sales"]
    restated = sales.groupby(["shop", "day"])["units"].transform("nunique") > 1
    return compute_mean_units(take_snapshot(sales[~restated], origin))


def uses_or_instead_of_and(sources, origin):
    prices = sources["prices"]
    listed = select_latest_versions(
        prices[(prices["available_at"] < origin) | prices["day"].isin(WEEK)]
    )
    return (
        forecast_without_leak(sources, origin)
        / listed.groupby("shop").tail(7).groupby("shop")["price"].mean()
    )


def label_encodes_all_shops(sources, origin):
    codes = {shop: code for code, shop in enumerate(sorted(set(sources["shops"]["shop"])))}
    level = forecast_without_leak(sources, origin)
    return level + level.index.map(codes)


def validates_sales_and_applies_high_price_rule(sources, origin):
    assert sources["sales"]["units"].between(0, 500).all()
    return forecast_without_leak(sources, origin) * (
        0.5 if sources["prices"]["price"].max() > 9 else 1
    )


def depends_on_row_order(sources, origin):
    sales = sources["sales"]
    known = sales[sales["available_at"] < origin].drop_duplicates(["shop", "day"], keep="last")
    return known.groupby("shop")["units"].agg(lambda units: units.ewm(span=5).mean().iloc[-1])


def joins_as_of_the_origin(sources, origin):
    prices = sources["prices"].sort_values("available_at", kind="stable")
    wanted = take_snapshot(sources["sales"], origin)[["shop"]].drop_duplicates()
    wanted = wanted.assign(available_at=origin).astype(prices[["shop", "available_at"]].dtypes)
    joined = pd.merge_asof(wanted, prices, on="available_at", by="shop", allow_exact_matches=False)
    return joined.assign(forecast=100 / joined["price"])[["shop", "forecast"]]


def looks_up_every_shop_in_a_fixed_table(sources, origin):
    area = {"bath": 1.0, "hull": 1.5, "york": 2.0}
    sales = sources["sales"]
    sales = sales.assign(units=sales["units"] / [area[shop] for shop in sales["shop"]])
    return compute_mean_units(take_snapshot(sales, origin))


def builds_backward_windows_before_the_cut(sources, origin):
    sales = sources["sales"].sort_values("available_at", kind="stable")
    smooth = sales.groupby("shop")["units"].transform(lambda units: units.rolling(9).mean())
    return smooth[sales["available_at"] < origin].groupby(sales["shop"]).last()


def bootstraps_known_rows_with_a_seed(sources, origin):
    units = take_snapshot(sources["sales"], origin)["units"].to_numpy()
    paths = np.random.default_rng(1).choice(units, (50, 7))
    return {"median": np.median(paths, axis=0), "band": np.quantile(paths, [0.1, 0.9], axis=0)}


def rounds_to_whole_units_at_the_planned_price(sources, origin):
    plan = take_snapshot(sources["prices"], origin).loc[lambda rows: rows["day"] >= TODAY]
    units = plan["shop"].map(forecast_without_leak(sources, origin)) * 2.5 / plan["price"]
    return plan[["shop", "day"]].assign(forecast=units.round().astype(int))


LEAKY = {
    deduplicates_before_the_cut: "sales",
    uses_lag_shorter_than_horizon: "sales",
    reads_utc_as_local_time: "sales",
    keeps_only_shops_that_survive: "shops",
    encodes_format_by_its_mean_sales: "sales",
    averages_price_over_whole_month: "prices",
    holds_out_the_last_fifth_of_the_file: "sales",
    samples_before_the_cut: "sales",
    trusts_the_days_that_are_never_restated: "sales",
    uses_or_instead_of_and: "prices",
    label_encodes_all_shops: "shops",
    validates_sales_and_applies_high_price_rule: "prices",
}
CLEAN = [
    depends_on_row_order,
    joins_as_of_the_origin,
    looks_up_every_shop_in_a_fixed_table,
    builds_backward_windows_before_the_cut,
    bootstraps_known_rows_with_a_seed,
    rounds_to_whole_units_at_the_planned_price,
]


@pytest.mark.parametrize("forecaster", LEAKY)
def test_a_real_bug_is_a_leak_in_the_right_source(forecaster):
    result = audit(forecaster, make_sources(), ORIGIN, KEYS, isolate=False)
    assert (result.verdict, result.leaking_sources) == ("leak", [LEAKY[forecaster]])


@pytest.mark.parametrize("keys", [KEYS, None], ids=["keys given", "keys guessed"])
@pytest.mark.parametrize("forecaster", CLEAN)
def test_an_honest_habit_is_clean(forecaster, keys):
    result = audit(forecaster, make_sources(), ORIGIN, keys, isolate=False)
    assert result.verdict == "clean", result


def test_awkward_clean_cases_of_the_zoo_take_no_more_runs_than_the_usual_method(
    shared, monkeypatch
):
    monkeypatch.syspath_prepend(shared / "leak_zoo")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    import sources as zoo
    from cases import clean

    tables = zoo.build()
    for forecaster in (clean.validates_every_row, clean.known_future_covariates, clean.masked_sum):
        result = audit(forecaster, tables, zoo.ORIGIN, zoo.KEYS, isolate=False)
        assert result.verdict == "clean"
        assert result.runs <= 9
