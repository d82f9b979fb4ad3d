from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm, poisson, skellam

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.models.hierarchy import structure, sums
from backtest_pipeline.models.hierarchy.sum_intervals import compute_sum_quantiles
from backtest_pipeline_tests import chain, shops
from backtest_pipeline_tests.live_shops import FAILING_CODE, invoke_cli

GROUP_KEYS = ["model", "origin"]
NAIVE = {"naive": shops.NAIVE}
VERSIONED_SHOPS = {"shops": {"series": "shop", "available_at": "since"}}


def get_future_snapshot(fold):
    return fold.snapshot._archive.get_snapshot(fold.origin + pd.Timedelta(days=30))


def build_tables_with_move(moved_at):
    """Return tables in which shop b moves to the south region at `moved_at`."""
    tables = chain.make_frames()
    before = tables["shops"].assign(since=pd.Timestamp("2023-01-01", tz="UTC"))
    after = pd.DataFrame(
        {"shop": ["b"], "region": "south", "since": pd.Timestamp(moved_at, tz="UTC")}
    )
    return tables | {"shops": pd.concat([before, after])}


def test_sums_equal_those_of_pandas_and_a_missing_part_leaves_no_actual():
    tables = chain.make_frames()
    tables["sales"] = tables["sales"].drop(index=130)  # a/bun on Friday 10 May
    result = chain.run_study(tables, audit=True)
    assert (result.verdict, [check for check in result.checks if "shops" in str(check.source)]) == (
        "clean",
        [],
    )
    for column in ("forecast", "actual"):
        chain.assert_adds_up(result.totals, result.forecasts, column, GROUP_KEYS)
    assert result.totals["actual"].isna().sum() == 2 * (3 + 4)  # by model: a day and a week
    first = result.totals.query("periods == 7")
    assert (first["event_time"] == first["origin"].dt.normalize()).all()
    assert np.isfinite(result.totals[["q0.1", "q0.9"]]).all(axis=None)


def test_a_closed_day_counts_as_zero_in_a_sum_and_a_stock_out_leaves_the_sum_unknown():
    tables = chain.with_opening(chain.make_frames())
    tables["sales"]["sold_out"] = tables["sales"].index.isin([*range(3, 120, 7), 130])  # a/bun
    result = chain.run_study(tables, models=NAIVE, exclude={"sales.sold_out": True})
    rows = chain.with_attributes(result.forecasts)
    rows.loc[(rows["region"] == "north") & (rows["horizon"] == 7), "actual"] = 0
    for column in ("forecast", "actual"):
        chain.assert_adds_up(result.totals, rows, column, GROUP_KEYS)
    assert result.totals["actual"].isna().sum() == 3 + 4
    closed = result.totals.query("series == 'north' and horizon == 7")
    assert (closed[["forecast", "q0.9"]] == 0).all(axis=None)
    assert result.metrics(where={"level": "shops.region"})["rows"].item() == 2 * 14 - 2 - 1
    # A stock-out in every past week still leaves the total a record, and so a narrow interval.
    week = result.totals.query("level == 'total' and periods == 7")
    assert (week["q0.9"] / week["forecast"]).between(1.01, 1.08).all()


def test_a_series_is_in_the_sum_that_it_was_known_to_be_in_at_the_origin():
    result = chain.run_study(
        build_tables_with_move("2024-05-13 06:00"), sources=VERSIONED_SHOPS, models=NAIVE
    )
    chain.assert_adds_up(result.totals, result.forecasts, by=GROUP_KEYS)
    result = chain.run_study(
        build_tables_with_move("2024-05-13 05:59"), sources=VERSIONED_SHOPS, models=NAIVE
    )
    north = result.totals.query("series == 'north' and periods == 7")["actual"]
    sales = chain.make_frames()["sales"].set_index("date").sort_index()
    first, second = sales["2024-05-06":"2024-05-12"], sales["2024-05-13":"2024-05-19"]
    assert north.tolist() == [
        first.query("shop <= 'b'")["units"].sum(),
        second.query("shop == 'a'")["units"].sum(),
    ]


def test_a_series_without_the_attribute_has_a_sum_of_its_own_and_numbers_name_sums_plainly():
    tables = chain.make_frames() | {
        "shops": pd.DataFrame({"shop": ["a", "b", "c"], "region": [1, 1, 20]})
    }
    totals = chain.run_study(
        tables, models=NAIVE, levels=["total", "shops.region"], sum_over=[]
    ).totals
    assert list(totals["series"].unique()) == ["total", "(unknown)", "1", "20"]
    by_level = totals.groupby("level")["forecast"].sum()
    assert by_level["total"] == by_level["shops.region"]


def test_regions_from_after_the_origin_fail_the_audit(monkeypatch):
    original = structure._read_level_attributes

    def read_future_attributes(snapshot, *rest):
        return original(
            snapshot._archive.get_snapshot(snapshot.origin + pd.Timedelta(days=30)), *rest
        )

    monkeypatch.setattr(structure, "_read_level_attributes", read_future_attributes)
    result = chain.run_study(
        build_tables_with_move("2024-05-20"),
        audit=True,
        sources=VERSIONED_SHOPS,
        models=NAIVE,
        **chain.SINGLE_ORIGIN,
    )
    assert (result.verdict, result.totals) == ("leak", None)
    assert "shops" in result.leaking_sources


def test_calibrating_a_sum_on_future_errors_fails_the_audit(monkeypatch):
    original = sums._compute_past_sums
    monkeypatch.setattr(
        sums,
        "_compute_past_sums",
        lambda f, *rest: original(replace(f, snapshot=get_future_snapshot(f)), *rest),
    )
    result = chain.run_study(audit=True, models=NAIVE, lead=3, **chain.SINGLE_ORIGIN)
    assert (result.verdict, result.leaking_sources) == ("leak", ["sales"])


@pytest.mark.parametrize(("count", "origins"), [(300, 26), (1, 8)])
def test_a_sums_quantile_serves_its_share_with_many_errors_and_with_few(count, origins):
    random, served = np.random.default_rng(0), []
    for _ in range(3000 // count):
        noise = random.uniform(5, 50, (count, 1))
        actual = 1000 + noise * random.normal(size=(origins, count, 1))
        past_forecast = np.full(actual.shape, 1000.0)
        bounds = compute_sum_quantiles(
            past_forecast[0], past_forecast, actual, np.array([0.1, 0.9])
        )
        served.append(norm.cdf(bounds[:, 0], 1000, noise))
    assert np.concatenate(served).mean(axis=0) == pytest.approx([0.1, 0.9], abs=0.015)


def test_independent_days_need_far_less_stock_than_their_quantiles_add_up_to():
    result = chain.run_study(models=NAIVE)
    week = result.totals.query("level == 'series' and periods == 7")
    safety_stock, added = (
        (rows["q0.9"] - rows["forecast"]).sum() for rows in (week, result.forecasts)
    )
    # The error is the difference of two Poisson counts.
    assert safety_stock == pytest.approx(
        norm.ppf(0.9) * np.sqrt(2 * week["forecast"]).sum(), rel=0.3
    )
    assert safety_stock < added / 2


def test_slow_sellers_safety_stock_is_under_twice_what_their_errors_need():
    """A naive forecast of 500 series that sell nothing in most periods."""
    rate = (random := np.random.default_rng(0)).gamma(0.7, 1, (500, 1))
    actual = random.poisson(rate, (10, 500, 1)).astype(float)
    bounds = compute_sum_quantiles(actual[-1], actual[:-1], actual[1:], np.array([0.9]))[:, 0]
    sold = np.isfinite(bounds)
    assert poisson.cdf(bounds[sold], rate[sold]).mean() > 0.85
    needed = skellam.ppf(0.9, rate[sold], rate[sold]).mean()  # of the difference of two counts
    assert needed < (bounds - actual[-1])[sold].mean() < 2 * needed


def test_a_model_that_fails_has_the_baselines_totals(tmp_path):
    (tmp_path / "mine.py").write_text(FAILING_CODE)
    file = chain.write_study(
        tmp_path, models=NAIVE | {"mine": {"function": "mine:forecast"}}, **chain.SINGLE_ORIGIN
    )
    result = run_backtest(file, audit=False)
    chain.assert_adds_up(result.totals, result.forecasts, by=GROUP_KEYS)
    naive, mine = (rows for _, rows in result.totals.groupby("model", sort=False))
    assert (mine["q0.9"].tolist(), mine["fallback"].all()) == (naive["q0.9"].tolist(), True)


def test_a_backtests_totals_are_written_sliced_and_replayed(tmp_path):
    file, out = chain.write_study(tmp_path, models=NAIVE), tmp_path / "out"
    totals = run_backtest(file, out=out, audit=False).totals
    pd.testing.assert_frame_equal(pd.read_parquet(out / "totals.parquet"), totals)
    output = invoke_cli(
        "metrics",
        file,
        "--out",
        out,
        "--where",
        "level=total",
        "--metric",
        "mae",
        "--format",
        "csv",
    )
    days = totals.query("level == 'total' and periods == 1")
    assert float(output.stdout.split(",")[-1]) == pytest.approx(
        (days["forecast"] - days["actual"]).abs().mean()
    )
    replay = ["replay", file, "--out", out, "--origin", "2024-05-13"]
    assert invoke_cli(*replay).stdout.startswith(f"Matches: all {56 + len(totals) // 2} rows")
    chain.write_study(tmp_path, models=NAIVE, sum_over=[7])
    assert ", over 3" in invoke_cli(*replay).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"levels": ["totl"]}, 'there is no level "totl". Did you mean "total"?'),
        ({"levels": ["shop.region"]}, 'there is no source "shop". Did you mean "shops"?'),
        ({"levels": ["shops.regoin"]}, 'Did you mean "region"?'),
        ({"levels": [["shop", "item"], ["item", "shop"]]}, '"item/shop" is listed twice'),
        ({"levels": [["total", "item"]]}, "`total` is a level of its own"),
        ({"levels": ["sales.date"]}, "cannot group"),
        ({"levels": ["sales.units"]}, "cannot group"),
        ({"levels": [], "reconcile": "mint"}, "`mint` needs `levels`"),
        ({"sum_over": 14}, "needs a `horizon` as long, and that is 7"),
        ({"weight": "shops.region"}, '"shops.region" is not a column of numbers'),
        ({"weight": "sales.units"}, "what one unit is worth"),
        (
            {"gates": {"metric": "mae", "below": 1, "where": {"level": "region"}}},
            'no level "region"',
        ),
        ({"gates": {"metric": "mae", "below": 1, "where": {"periods": [3, 7]}}}, "`each: periods`"),
    ],
)
def test_a_mistake_in_the_totals_is_refused_with_its_line(changes, message, tmp_path):
    with pytest.raises(InputError, match=r"study\.yaml, line \d+") as error:
        run_backtest(load_study(chain.write_study(tmp_path, **changes)))
    assert message in str(error.value)
