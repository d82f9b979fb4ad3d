import pandas as pd
import pytest
from pydantic import ValidationError

from backtest_pipeline import InputError
from backtest_pipeline.config.timing.origins import Origins, format_origin_key

NOW = pd.Timestamp("2030-01-01", tz="UTC")


def list_origins(every, first, last, zone="Europe/Zurich", now=NOW):
    return Origins.model_validate({"every": every, "from": first, "to": last}).list_until(now, zone)


def test_monday_six_is_wall_clock_time_in_summer_and_winter():
    actual = list_origins("Monday 06:00", "2025-03-20", "2025-03-31")
    assert [str(origin.tz_convert("UTC")) for origin in actual] == [
        "2025-03-24 05:00:00+00:00",
        "2025-03-31 04:00:00+00:00",
    ]


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        ("4 weeks", ["01-06 00:00", "02-03 00:00", "03-03 00:00"]),
        ("4 weeks friday 16:30", ["01-10 16:30", "02-07 16:30"]),
        ("month 06:00", ["01-06 06:00", "02-06 06:00", "03-06 06:00"]),
        ("0 6 1,20 * *", ["01-20 06:00", "02-01 06:00", "02-20 06:00", "03-01 06:00"]),
    ],
)
def test_cadences_count_from_the_first_day_to_the_last_inclusive(every, expected):
    assert [f"{o:%m-%d %H:%M}" for o in list_origins(every, "2025-01-06", "2025-03-06")] == expected


def test_a_skipped_time_moves_only_its_own_origin():
    actual = list_origins("day 02:30", "2025-03-29", "2025-03-31")
    assert [f"{origin:%H:%M}" for origin in actual] == ["02:30", "03:00", "02:30"]


def test_the_repeated_hour_gives_two_origins_with_their_own_keys():
    keys = [
        format_origin_key(origin) for origin in list_origins("1 hour", "2025-10-26", "2025-10-26")
    ]
    assert len(set(keys)) == len(keys) == 25


def test_origins_in_the_future_are_not_run():
    now = pd.Timestamp("2025-01-13 05:30", tz="Europe/Zurich")
    assert len(list_origins("Monday 06:00", "2025-01-06", "2025-12-31", now=now)) == 1


@pytest.mark.parametrize("every", ["*/485 * * * *", "Mondey 06:00", "3 days Monday", "0 days"])
def test_a_cadence_that_would_mean_something_else_is_refused(every):
    with pytest.raises(ValidationError, match=r"not a schedule|evenly"):
        list_origins(every, "2025-01-06", "2025-02-01")


def test_too_many_origins_are_refused():
    with pytest.raises(InputError, match="limit of 20,000"):
        list_origins("1 minute", "2000-01-01", "2025-01-01")
