import runpy
from pathlib import Path

import pandas as pd
import pytest

from backtest_pipeline.config.loading import load_study

DATA = Path(__file__).resolve().parents[2] / "data"


def compute_daily_sums(hourly):
    days = runpy.run_path(str(DATA / "derive_auckland.py"))["daily_sums"](hourly)
    return dict(zip(days["date"].dt.day, days["pedestrians"], strict=True))


@pytest.fixture
def hourly():
    """Three of the source's days, from 06:00 to 05:59, with 1, 10 and 100 people an hour."""
    return pd.DataFrame(
        {"date": f"2025-03-0{n + 1}", "hour": f"{h}:00-{h}:59", "year": 2025, "Quay": 10.0**n}
        for n in range(3)
        for h in [*range(6, 24), *range(6)]
    )


def test_hours_after_midnight_count_for_the_next_date(hourly):
    assert compute_daily_sums(hourly) == {2: 6 * 1 + 18 * 10, 3: 6 * 10 + 18 * 100}


@pytest.mark.parametrize(("column", "value"), [("Quay", None), ("Quay", 0), ("hour", "7:00-7:59")])
def test_a_day_without_its_noon_count_is_left_out(hourly, column, value):
    hourly.loc[30, column] = value
    assert list(compute_daily_sums(hourly)) == [3]


def test_the_counts_cover_the_studys_26_weeks():
    study = load_study(DATA / "auckland.yaml")
    source = study.sources[study.target_source]
    counts = pd.read_csv(DATA / source.path, parse_dates=[source.time])
    origins = study.origins.list_until(pd.Timestamp("2030-01-01", tz="UTC"), study.timezone)
    days = pd.date_range(origins[0].date(), periods=26 * 7)
    scored = counts[counts[source.time].isin(days)]
    assert len(origins) == 26
    assert not counts.duplicated(source.keys).any()
    assert scored[study.target_column].gt(0).sum() > 0.99 * 21 * len(days)
