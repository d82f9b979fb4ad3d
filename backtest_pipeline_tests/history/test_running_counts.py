"""A running count is not a label, but a final value published before midnight is."""

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline.history import running_counts
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.table.versions import END_OF_TIME
from backtest_pipeline_tests import shops

DAYS = pd.date_range("2024-01-01", "2024-03-31")
MONDAY = "2024-03-18"


def make_reports(hours, value, days=DAYS, series="a"):
    """Return one row per day, published `hours` after the day begins."""
    available_at = pd.DatetimeIndex(days) + pd.to_timedelta(hours, unit="h")
    return pd.DataFrame({"s": series, "t": pd.DatetimeIndex(days), "y": value, "at": available_at})


def make_study(**changes):
    source = {"available_at": "at", "available_after": None}
    return shops.make_single_source_study("1 day", [f"{MONDAY} 06:00"], 2, source=source, **changes)


def build_archive(*parts):
    return Archive(make_study(), load_sources(make_study(), {"y": pd.concat(parts)}))


def get_known_labels(origin, *parts, series=0):
    """Return the labels of `series` known at `origin`, indexed by day."""
    archive = build_archive(*parts)
    labels = archive.get_snapshot(pd.Timestamp(origin, tz="UTC")).labels
    series_labels = labels[labels.series == series]
    return pd.Series(
        series_labels.values, archive.grid.to_dates(series_labels.periods).strftime("%m-%d")
    )


@pytest.mark.parametrize(("hours", "latest"), [(25, "03-17"), (40, "03-16"), (24 * 8, "03-10")])
def test_running_counts_are_not_labels_before_the_final_value(hours, latest):
    labels = get_known_labels(
        f"{MONDAY} 06:00", make_reports(5, 10), make_reports(17, 60), make_reports(hours, 100)
    )
    assert (labels.index[-1], set(labels)) == (latest, {100})


def test_a_first_running_count_is_not_a_label_if_values_arrive_the_next_day():
    regular_reports = make_reports(25, 100, DAYS.drop(["2024-03-14", "2024-03-17"]))
    labels = get_known_labels(
        f"{MONDAY} 06:00", regular_reports, make_reports(5, 10, ["2024-03-17", MONDAY])
    )
    assert (labels.index[-1], set(labels)) == ("03-16", {100})


def test_the_count_in_a_first_export_is_no_label_that_day():
    export = make_reports(0, 100, DAYS[DAYS <= MONDAY]).assign(at=pd.Timestamp(f"{MONDAY} 05:00"))
    assert get_known_labels(f"{MONDAY} 06:00", export).index[-1] == "03-17"


def test_counts_that_run_until_closing_time_are_a_label_when_the_day_ends():
    parts = make_reports(9, 10), make_reports(15, 60), make_reports(21, 100)
    assert get_known_labels(f"{MONDAY} 16:00", *parts).index[-1] == "03-17"
    assert set(get_known_labels(f"{MONDAY} 16:00", *parts)) == {100}
    assert get_known_labels("2024-03-19 00:00", *parts)["03-18"] == 100


@pytest.mark.parametrize(
    "later", [[], [make_reports(72, 103)]], ids=["final", "corrected a little"]
)
def test_a_figure_at_closing_time_is_a_label_that_evening(later):
    others = make_reports(5, 1, series="b"), make_reports(25, 9, series="b")
    labels = get_known_labels(f"{MONDAY} 18:01", make_reports(18, 100), *later, *others)
    assert (labels.index[-1], len(labels)) == ("03-18", 78)


def test_a_stray_morning_count_is_no_label_where_figures_come_at_closing_time():
    labels = get_known_labels(
        f"{MONDAY} 06:00", make_reports(18, 100), make_reports(5, 10, [MONDAY])
    )
    assert labels.index[-1] == "03-17"


def test_a_shop_that_reports_saturdays_at_noon_loses_no_label():
    hours = np.where(DAYS.day_of_week == 5, 13, 30)
    assert len(get_known_labels("2024-03-16 13:01", make_reports(hours, 100)).index) == 76


@pytest.mark.parametrize("hours", [-11, 0, 24 - 1 / 60])
def test_a_value_from_before_its_day_or_from_its_last_minute_is_a_label(hours):
    origin = pd.Timestamp(MONDAY) + pd.Timedelta(hours=hours, seconds=1)
    assert get_known_labels(origin, make_reports(hours, 50), make_reports(48, 100))["03-18"] == 50


def test_a_running_count_is_not_an_actual():
    archive = build_archive(make_reports(5, 10), make_reports(25, 100, DAYS[:-1]))
    assert set(archive.labels.get_labels(END_OF_TIME).values) == {100}


def generate_random_reports(seed):
    """Return reports at random times. About a third have later versions, some of them
    withdrawals.
    """
    rng, parts = np.random.default_rng(seed), []
    for series in "abc":
        for share in (1, 0.3, 0.3):
            days = DAYS[:40][rng.random(40) < share]
            values = rng.choice([100, 101, 30, np.nan], len(days), p=[0.7, 0.1, 0.15, 0.05])
            parts.append(make_reports(rng.uniform(-3, 40, len(days)), values, days, series))
    return pd.concat(parts)


@pytest.mark.parametrize("seed", range(2))
def test_later_rows_change_no_label(seed):
    frame = generate_random_reports(seed)
    full_archive = build_archive(frame)
    for origin in pd.date_range("2024-01-04", periods=20, freq="41h"):
        truncated_archive, at = (
            build_archive(frame[frame["at"] < origin]),
            origin.tz_localize("UTC"),
        )
        actual, expected = (
            full_archive.get_snapshot(at).labels,
            truncated_archive.get_snapshot(at).labels,
        )
        for part in ("series", "periods", "values", "known_at"):
            assert getattr(actual, part).tolist() == getattr(expected, part).tolist()


def test_no_model_uses_a_running_count_and_its_classification_is_audited(monkeypatch):
    models = {"naive": {"seasonal_naive": 1}, "ridge": shops.RIDGE, "ets": {"method": "ets"}}
    frame = pd.concat([make_reports(5, 10.0), make_reports(40, 100.0)])
    result = run_backtest(make_study(models=models), sources={"y": frame}, workers=1)
    assert result.verdict == "clean"
    assert result.forecasts["forecast"].tolist() == pytest.approx([100] * 6, rel=0.01)

    def compute_leaky_label_times(records):
        return np.where(records.late < records.after, END_OF_TIME, 0)

    monkeypatch.setattr(
        running_counts._EarlyRecords, "compute_label_times", compute_leaky_label_times
    )
    assert run_backtest(make_study(), sources={"y": frame}, workers=1).verdict == "leak"
