"""Horizons that are declared as durations."""

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from backtest_pipeline import load_study, run_backtest
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline_tests import live_shops, shops

ZONE = "Europe/Berlin"
AUTUMN = {"every": "day 00:00", "from": "2024-10-26", "to": "2024-10-28"}
SPRING = {"every": "day 00:00", "from": "2024-03-30", "to": "2024-04-01"}


def generate_hourly_frame(day, series="ab"):
    times = pd.date_range(end=pd.Timestamp(day, tz=ZONE), periods=30 * 24, freq="h")
    noise = np.random.default_rng(0).normal(0, 0.1, len(times))
    return pd.concat(
        shops.make_counting_series(times, s).assign(y=50 + times.hour + noise) for s in series
    )


def make_day_ahead_study(origins=AUTUMN, horizon="1 day", **changes):
    return shops.make_single_source_study("1 hour", origins, horizon, timezone=ZONE, **changes)


@pytest.mark.parametrize(
    ("origins", "until", "hours"),
    [
        (AUTUMN, "2024-10-30", [24, 25, 24]),
        pytest.param(SPRING, "2024-04-03", [24, 23, 24], marks=pytest.mark.slow),
    ],
)
def test_every_kind_forecasts_the_whole_day_of_a_clock_change(origins, until, hours):
    models = {"naive": {"seasonal_naive": 24}, "theta": {"method": "theta"}}
    models |= {
        strategy: shops.RIDGE | {"strategy": strategy}
        for strategy in ("direct", "per_horizon", "recursive")
    }
    study = make_day_ahead_study(
        origins, models=models, quantiles=[0.1, 0.9], training={"window": "1 week"}
    )
    result = run_backtest(
        study, sources={"y": generate_hourly_frame(until)}, audit=False, workers=1
    )
    rows = result.forecasts
    assert rows.groupby(["model", "series", "origin"]).size().tolist() == hours * 10
    assert (rows["event_time"].dt.date == rows["origin"].dt.date).all()
    assert not rows["fallback"].any()
    assert (rows["forecast"] - rows["actual"]).abs().groupby(rows["model"]).mean().max() < 1


def test_the_long_day_is_audited_clean_and_summed_whole():
    models = {"naive": {"seasonal_naive": 24}, "ridge": shops.RIDGE}
    study = make_day_ahead_study(
        ["2024-10-27 00:00"], models=models, levels=["total"], sum_over=[4]
    )
    frame = generate_hourly_frame("2024-10-30")
    result = run_backtest(study, sources={"y": frame}, workers=1)
    assert result.verdict == "clean"
    totals = result.totals.query("model == 'ridge' and periods == 1")
    sunday = frame[frame["t"].dt.strftime("%m-%d") == "10-27"].groupby("t")["y"].sum()
    assert totals["event_time"].tolist() == sunday.index.tolist()
    assert totals["actual"].tolist() == pytest.approx(sunday.tolist())


def test_the_long_day_is_issued_whole(tmp_path):
    generate_hourly_frame("2024-10-27").to_parquet(tmp_path / "y.parquet")
    source = {"path": "y.parquet", "series": "s", "time": "t", "available_after": "0 hours"}
    settings = {"sources": {"y": source}, "target": "y.y", "features": None, "horizon": "1 day"}
    settings |= {"timezone": ZONE, "frequency": "1 hour", "models": {"naive": shops.NAIVE}}
    file = shops.write_study(
        tmp_path, origins={"every": "day 00:00", "from": "2024-10-26"}, **settings
    )
    live_shops.approve_model(file, "naive")
    forecast = live_shops.issue_forecast(file, "2024-10-26 22:01")[-1]
    assert live_shops.read_issued_forecast(tmp_path, forecast.key).groupby(
        "series"
    ).size().tolist() == [25, 25]
    assert load_study(file).model_dump()["horizon"] == "1 day"


@pytest.mark.parametrize(
    ("frequency", "dates", "horizon", "changes", "periods"),
    [
        ("1 day", "D", "1 month", {}, [29, 31, 30]),
        ("1 day", "D", "1 month", {"lead": 29}, [31, 31, 30]),
        ("1 day", "D", "2 weeks", {}, [14, 14, 14]),
        ("1 week", "W-MON", "10 days", {}, [2, 2, 2]),
        ("1 month", "MS", "1 year", {}, [12, 12, 12]),
        ("1 business day", "B", "1 month", {}, [21, 21, 22]),
        ("1 hour", "h", "36 hours", {}, [36, 36, 36]),
    ],
)
def test_a_duration_takes_the_periods_that_begin_in_it(frequency, dates, horizon, changes, periods):
    study = shops.make_single_source_study(
        frequency, ["2024-02-01", "2024-03-01", "2024-04-01"], horizon, **changes
    )
    frame = shops.make_counting_series(pd.date_range("2023-01-01", "2024-06-01", freq=dates))
    rows = run_backtest(study, sources={"y": frame}, audit=False, workers=1).forecasts
    assert rows.groupby("origin").size().tolist() == periods


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": "30 minutes"}, "less than one period"),
        ({"horizon": "a while"}, "is not a duration"),
        ({"horizon": "5 business days"}, "as a number of periods"),
        ({"horizon": "3 years"}, "past the limit of 20,000"),
        ({"sum_over": [24]}, "may be only 23"),
    ],
)
def test_what_a_duration_cannot_give_is_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        make_day_ahead_study(**changes)


def test_a_one_day_horizon_has_a_different_identity_from_24_or_25_hours():
    digests = {
        build_identity(make_day_ahead_study(horizon=h), "naive").digest for h in ("1 day", 24, 25)
    }
    assert len(digests) == 3


@pytest.mark.parametrize("reconcile", ["bottom_up", "mint"])
def test_sums_learn_from_an_earlier_day_that_was_longer(reconcile):
    sums = {"levels": ["total"], "reconcile": reconcile, "quantiles": [0.1, 0.9]}
    study = make_day_ahead_study(models={"naive": {"seasonal_naive": 24}}, **sums)
    result = run_backtest(
        study, sources={"y": generate_hourly_frame("2024-10-30")}, audit=False, workers=1
    )
    assert result.totals.groupby("origin").size().tolist() == [24, 25, 24]
    assert not result.forecasts["fallback"].any()
