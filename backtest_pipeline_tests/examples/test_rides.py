from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.config.loading import load_study
from backtest_pipeline.examples import rides
from backtest_pipeline.examples.write import write_example

ZONE = "Europe/Zurich"
KEYS = ["city", "date"]
AVAILABLE_AT_COLUMNS = {
    "trips.parquet": "reported_at",
    "weather.parquet": "issued_at",
    "promotions.csv": "confirmed_at",
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_study(write_example("rides", tmp_path_factory.mktemp("rides"), cities=40))


@pytest.fixture(scope="module")
def tables():
    return rides.generate_tables(cities=40, weeks=104)


def select_version(table, available_at_column, keep):
    return (
        table.sort_values(available_at_column)
        .drop_duplicates(KEYS, keep=keep)
        .set_index(KEYS)
        .sort_index()
    )


@pytest.fixture(scope="module")
def final_trips(tables):
    return select_version(tables["trips.parquet"], "reported_at", "last")


@pytest.fixture(scope="module")
def log_residuals(final_trips):
    """The log of each day's trips over those of the same weekday, a week before and after."""
    trips = np.log(final_trips["trips"].clip(lower=1)).unstack("city")
    return (trips - (trips.shift(7) + trips.shift(-7)) / 2).unstack().dropna()


def test_every_column_that_the_study_names_is_in_its_file(study):
    named = [column.split(".") for column in (study.target, *study.features.columns)]
    for name, source in study.sources.items():
        path = study.directory / source.path
        frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
        identity = source.keys + ([source.available_at] if source.available_at else [])
        assert {column for owner, column in named if owner == name} <= set(frame)
        assert not frame.duplicated(identity).any()
    assert set(study.groups["critical"]) < set(pd.read_csv(study.directory / "cities.csv")["city"])


def test_the_last_of_26_origins_has_settled_actuals(study, tables):
    origins = study.origins.list_until(pd.Timestamp("2030-01-01", tz=ZONE), ZONE)
    sunday = pd.Timestamp(origins[-1].date() + timedelta(days=6))
    reports = tables["trips.parquet"]
    versions = reports[reports["date"] == sunday].groupby("city").size()
    assert len(origins) == 26
    assert versions.tolist() == [3] * 40


def test_first_reports_run_low_and_some_are_late(tables, final_trips):
    first = select_version(tables["trips.parquet"], "reported_at", "first").reset_index()
    days_later = (first["reported_at"].dt.tz_localize(None) - first["date"]).dt.days
    assert first["trips"].sum() / final_trips["trips"].sum() == pytest.approx(0.9, abs=0.01)
    assert days_later.min() == 1
    assert 0.05 < (days_later > 1).mean() < 0.2


def test_later_weather_forecasts_correlate_more_with_trips(tables, log_residuals):
    early, late = (
        select_version(tables["weather.parquet"], "issued_at", which)["rain"].corr(log_residuals)
        for which in ("first", "last")
    )
    assert late < early - 0.05 < -0.2


def test_promotions_lift_trips_unless_they_are_cancelled(tables, log_residuals):
    discount = select_version(tables["promotions.csv"], "confirmed_at", "last")["discount"]
    lift = log_residuals.reindex(discount.index)
    assert lift[discount > 0].mean() > 0.15
    assert abs(lift[discount == 0].mean()) < 0.06


def test_some_promotions_are_confirmed_after_their_weeks_origin(tables):
    plans = tables["promotions.csv"].query("discount > 0")
    monday = plans["date"] - pd.to_timedelta(plans["date"].dt.day_of_week, unit="D")
    late = plans["confirmed_at"].dt.tz_localize(None) > monday + pd.Timedelta(hours=6)
    assert 0.05 < late.mean() < 0.3


def test_trips_fall_on_the_national_day(log_residuals):
    assert log_residuals.xs("2025-08-01", level="date").mean() < -0.15


def test_population_predicts_the_level_of_a_city(tables, final_trips):
    population = tables["cities.csv"].set_index("city")["population"]
    level = final_trips.groupby("city")["trips"].mean()
    assert level.max() > 30 * level.min()
    assert 0.8 < np.log(level).corr(np.log(population)) < 0.99


def test_a_city_opens_during_the_backtest(study, tables):
    opened = tables["trips.parquet"].groupby("city")["date"].min()
    assert opened.between(study.origins.from_, study.origins.to).sum() == 1


@pytest.mark.parametrize("days_later", [1, 70])
def test_a_later_archive_only_adds_rows(days_later):
    day = date(2026, 3, 28)
    before = rides.generate_tables(12, 12, day)
    after = rides.generate_tables(12, 12, day + timedelta(days=days_later))
    midnight = pd.Timestamp("2026-03-29", tz=ZONE)
    for file, available_at_column in AVAILABLE_AT_COLUMNS.items():
        pd.testing.assert_frame_equal(
            after[file][after[file][available_at_column] < midnight], before[file]
        )
    assert len(after["trips.parquet"]) > len(before["trips.parquet"])
    pd.testing.assert_frame_equal(after["cities.csv"], before["cities.csv"])


def test_a_live_study_has_eight_origins_so_far(tmp_path):
    study = load_study(write_example("rides", tmp_path, cities=5, until=date(2026, 6, 3)))
    origins = study.origins.list_until(pd.Timestamp("2026-06-03 12:00", tz=ZONE), ZONE)
    assert study.origins.is_live
    assert (len(origins), origins[-1]) == (8, pd.Timestamp("2026-06-01 06:00", tz=ZONE))
    assert pd.read_parquet(tmp_path / "trips.parquet")["date"].max() == pd.Timestamp("2026-06-02")
