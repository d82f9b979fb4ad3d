import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.history import conditions
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline_tests import shops

DAYS = pd.date_range("2024-01-01", periods=112)
ORIGINS = list(shops.ORIGINS[:2])
MODELS = {"naive": shops.NAIVE, "ridge": shops.RIDGE}
CLOSED_DAYS = pd.to_datetime(["2024-02-06", "2024-03-26", "2024-04-03"])


def make_store_sales():
    """Return sales of 100 plus the weekday number, with 0 on Sundays and three closed days."""
    frame = pd.concat([pd.DataFrame({"s": name, "t": DAYS}) for name in "ab"], ignore_index=True)
    is_closed = (frame["t"].dt.day_of_week == 6) | (
        frame["t"].isin(CLOSED_DAYS) & (frame["s"] == "a")
    )
    return frame.assign(
        y=np.where(is_closed, 0, 100.0 + frame["t"].dt.day_of_week), open=1 * ~is_closed
    )


def make_study(source=None, **changes):
    source = {"known_ahead": {"open": "21 days"}} if source is None else source
    return shops.make_single_source_study(
        "1 day", ORIGINS, 7, source=source, **{"models": MODELS} | changes
    )


@pytest.mark.parametrize("strategy", ["direct", "recursive"])
def test_closed_days_are_forecast_as_zero_feed_no_lag_and_are_not_scored(strategy):
    models = MODELS | {"ridge": shops.RIDGE | {"strategy": strategy}}
    closed = make_study(zero_when={"y.open": 0}, quantiles=[0.1, 0.9], models=models)
    result = run_backtest(closed, sources={"y": make_store_sales()})
    assert (result.verdict, result.ok) == ("clean", True)
    rows, days = result.forecasts, result.forecasts["event_time"].dt.tz_localize(None)
    is_closed = (days.dt.day_of_week == 6) | (days.isin(CLOSED_DAYS) & (rows["series"] == "a"))
    assert (rows.loc[is_closed, ["forecast", "q0.1", "q0.9"]] == 0).all(axis=None)
    assert rows["actual"].isna().equals(is_closed)
    # Also on the days that follow a closed one by a week.
    np.testing.assert_allclose(rows["forecast"][~is_closed], rows["actual"][~is_closed], rtol=0.01)


def test_a_stock_out_does_not_train_and_is_forecast_like_any_day():
    stock = pd.DataFrame({"s": "a", "t": CLOSED_DAYS, "state": "Sold out"})
    sales = make_store_sales().query("t.dt.day_of_week < 6").drop(columns="open")
    sources = {
        name: {"series": "s", "time": "t", "available_after": "0 days"} for name in ("y", "stock")
    }
    sources["y"]["absent"], sources["stock"]["frequency"] = {"y": None}, "1 day"
    excluding = make_study(sources=sources, exclude={"stock.state": "sold out"})
    result = run_backtest(excluding, sources={"y": sales, "stock": stock})
    assert all(check.passed for check in result.checks if check.name != "not_too_good")
    rows = result.forecasts.query("series == 'a'").set_index("event_time").tz_localize(None)
    assert rows.loc["2024-04-03", "actual"].isna().all()
    assert rows.loc[["2024-04-02", "2024-04-03", "2024-04-10"], "forecast"].between(100, 103).all()
    assert "stock" in build_identity(excluding, "naive").sources
    assert (
        build_identity(excluding, "naive").digest
        != build_identity(make_study(sources=sources), "naive").digest
    )


flags = st.dictionaries(
    st.tuples(st.sampled_from("abz"), st.integers(0, 7), st.integers(-2, 12)),
    st.sampled_from([0.0, 1.0, np.nan]),
    max_size=14,
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(flags, st.sampled_from([None, 1]))
def test_a_label_is_excluded_while_the_latest_known_flag_matches(flags, absent):
    flags = {("a", 8, 20): 0.0, ("b", 9, 20): 0.0} | flags
    day = [DAYS[0] + pd.Timedelta(days=n) for n in range(-2, 22)]
    stock = pd.DataFrame(
        [(s, day[t + 2], day[at + 2], out) for (s, t, at), out in flags.items()],
        columns=["s", "t", "at", "out"],
    )
    sources = {
        "y": {"series": "s", "time": "t", "available_after": "0 days"},
        "stock": {
            "series": "s",
            "time": "t",
            "available_at": "at",
            "frequency": "1 day",
            "absent": {"out": absent},
        },
    }
    study = make_study(sources=sources, exclude={"stock.out": 1})
    sales = pd.concat([shops.make_counting_series(DAYS[:8], name) for name in "ab"])
    archive = Archive(study, load_sources(study, {"y": sales, "stock": stock}))

    def list_expected_labels(name, now):
        def get_flag(t):
            known = [
                out for (s, u, at), out in sorted(flags.items()) if (s, u) == (name, t) and at < now
            ]
            return absent if not known or np.isnan(known[-1]) else known[-1]

        return [t for t in range(8) if t + 1 < now and get_flag(t) != 1]

    for now in range(14):
        cutoff = to_tick(day[now + 2].tz_localize("UTC"))
        assert archive.labels.get_labels(cutoff).values.tolist() == list_expected_labels(
            "a", now
        ) + list_expected_labels("b", now)
        two = archive.labels.get_series_labels(
            np.array([1, 0]), np.array([cutoff, cutoff - 86_400 * 10**6])
        )
        assert two.values.tolist() == list_expected_labels("b", now) + list_expected_labels(
            "a", now - 1
        )


@pytest.mark.parametrize(
    ("source", "table", "excluded_count"),
    [
        ({"series": "s", "available": "always"}, {"s": ["7", "8"], "out": [1, 0]}, 112),
        ({"series": "s", "available": "always"}, {"s": ["7", "8"], "out": [0, 0]}, 0),
        (
            {"time": "t", "available_after": "0 days", "frequency": "1 month"},
            {"t": pd.to_datetime(["2024-01-01", "2024-02-01"]), "out": [0, 1]},
            29 * 500,
        ),
    ],
)
def test_a_flag_of_a_whole_series_or_month_takes_little_memory(
    monkeypatch, source, table, excluded_count
):
    monkeypatch.setattr("backtest_pipeline.runtime.chunks._CHUNK_SIZE", 1000)
    sources = {"y": {"series": "s", "time": "t", "available_after": "0 days"}, "flag": source}
    study = make_study(sources=sources, exclude={"flag.out": 1})
    sales = pd.concat([shops.make_counting_series(DAYS, str(n)) for n in range(500)])
    archive = Archive(study, load_sources(study, {"y": sales, "flag": pd.DataFrame(table)}))
    tracemalloc.start()
    labels = archive.labels
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(labels.get_labels(conditions.END_OF_TIME)) == len(sales) - excluded_count
    assert peak < 100 * len(sales)


def test_a_number_in_single_precision_matches():
    frame = make_store_sales().assign(
        cut=lambda rows: np.where(rows["open"], 0, 0.1).astype("float32")
    )
    study = make_study(exclude={"y.cut": 0.1})
    labels = Archive(study, load_sources(study, {"y": frame})).get_snapshot(ORIGINS[0]).labels
    assert labels.values.min() == 100


def test_a_week_is_closed_by_the_rule_that_aggregates_its_days():
    frame = make_store_sales()
    frame.loc[
        frame["t"].between("2024-03-25", "2024-04-07") & (frame["s"] == "b"), ["y", "open"]
    ] = 0
    source = {
        "known_ahead": {"open": "21 days"},
        "aggregate": {"y": "sum", "open": "max"},
        "frequency": "1 day",
        "rows": "periods",
    }
    weekly = shops.make_single_source_study(
        "1 week", ORIGINS[:1], 2, source=source, zero_when={"y.open": 0}
    )
    rows = run_backtest(weekly, sources={"y": frame}).forecasts.query("series == 'b'")
    assert rows["forecast"].tolist() == [0, 615]
    np.testing.assert_array_equal(rows["actual"], [np.nan, 615])


def test_excluding_by_a_flag_that_came_after_the_origin_fails_the_audit(monkeypatch):
    monkeypatch.setattr(
        conditions, "is_known", lambda available_at, _: available_at < conditions.END_OF_TIME
    )
    stock = pd.DataFrame({"s": "a", "t": DAYS, "out": 1 * DAYS.isin(CLOSED_DAYS)})
    delays = {"y": "0 days", "stock": "10 days"}
    sources = {n: {"series": "s", "time": "t", "available_after": d} for n, d in delays.items()}
    excluding = make_study(sources=sources, exclude={"stock.out": 1}, models={"naive": shops.NAIVE})
    result = run_backtest(excluding, sources={"y": make_store_sales(), "stock": stock})
    assert (result.verdict, result.leaking_sources) == ("leak", ["stock"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zero_when": {"y.open": 0}, "source": {}}, "never known before.*`known_ahead`"),
        ({"zero_when": {"y.opne": 0}}, 'Did you mean "open"'),
        ({"exclude": {"y.open": "shut"}}, 'holds numbers, and "shut" is not one'),
        ({"exclude": {"y.note": "closd"}}, 'Did you mean "closed"'),
        ({"exclude": {"y.open": [0, 1]}}, "`exclude` and `zero_when` left no value"),
        ({"exclude": {"y.note": True}}, "It holds closed, trading"),
    ],
)
def test_a_condition_that_could_never_hold_is_refused(changes, message):
    frame = make_store_sales().assign(note=lambda rows: np.where(rows["open"], "trading", "closed"))
    with pytest.raises(InputError, match=message):
        run_backtest(make_study(**changes), sources={"y": frame})
