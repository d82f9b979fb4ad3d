import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline_tests.ingest.source_builders import format_utc, load_frame, load_text

WALL_CLOCK_FORMAT = "%Y-%m-%d %H:%M"


def make_times_around_transitions(step):
    starts = ("2024-03-30 20:00", "2024-10-26 20:00")
    runs = [pd.date_range(start, periods=40, freq=step, tz="Europe/Zurich") for start in starts]
    return runs[0].append(runs[1])


def assert_in_true_order(frame, instants, series=1):
    assert format_utc(frame["t"]) == format_utc(instants.to_series()) * series
    assert frame["y"].tolist() == list(range(len(instants))) * series


@pytest.mark.parametrize("arrange", ["forwards", "backwards", "twice", "by clock"])
@pytest.mark.parametrize("step", ["15min", "1h"])
def test_times_without_offsets_cross_both_clock_changes(step, arrange):
    instants = make_times_around_transitions(step)
    one = pd.DataFrame({"t": instants.strftime(WALL_CLOCK_FORMAT), "y": range(80)})
    input_frame = pd.concat([one.assign(c="a"), one.assign(c="b")])
    input_frame = {
        "forwards": input_frame,
        "backwards": input_frame[::-1],
        "twice": pd.concat([input_frame, input_frame]),
        "by clock": input_frame.sort_values("t", kind="stable"),
    }[arrange]
    assert_in_true_order(
        load_frame(input_frame, series="c", study_frequency=step).frame, instants, 2
    )


@pytest.mark.parametrize("time_format", ["%Y-%m-%dT%H:%M%z", "%d.%m.%Y %H:%M %Z"])
def test_shuffled_times_with_offsets_or_zone_names_cross_both_clock_changes(time_format):
    instants = make_times_around_transitions("15min")
    input_frame = pd.DataFrame({"t": instants.strftime(time_format), "y": range(80)})
    frame = load_frame(
        input_frame.sample(frac=1, random_state=0), study_frequency="15 minutes"
    ).frame
    assert_in_true_order(frame, instants)


def test_repeated_hour_in_shuffled_rows_is_refused():
    input_frame = pd.DataFrame(
        {"t": make_times_around_transitions("1h").strftime(WALL_CLOCK_FORMAT), "y": range(80)}
    )
    with pytest.raises(InputError, match="came twice"):
        load_frame(input_frame.sample(frac=1, random_state=0), study_frequency="1 hour")


def test_availability_times_disambiguate_repeated_hours():
    instants = make_times_around_transitions("1h")
    input_frame = pd.DataFrame(
        {
            "t": instants.strftime(WALL_CLOCK_FORMAT),
            "at": instants + pd.Timedelta("2h"),
            "y": range(80),
        }
    )
    frame = load_frame(
        input_frame.sample(frac=1, random_state=0), available_at="at", study_frequency="1h"
    ).frame
    assert_in_true_order(frame, instants)


@pytest.mark.parametrize("clock", ["old", "new"])
@pytest.mark.parametrize("step", ["15min", "1h"])
def test_period_ending_labels_may_follow_either_clock(step, clock):
    starts, length = make_times_around_transitions(step), pd.Timedelta(step)
    labels = (starts.tz_localize(None) if clock == "old" else starts) + length
    input_frame = {"t": labels.strftime(WALL_CLOCK_FORMAT), "y": range(80)}
    assert_in_true_order(
        load_frame(input_frame, dated="end", study_frequency=step).frame, starts + length
    )


@pytest.mark.parametrize(
    "time_format",
    [
        "{a:%d.%m.%Y %H:%M} - {b:%d.%m.%Y %H:%M} (CET/CEST)",
        "{a:%d/%m/%Y %T (%Z)} - {b:%d/%m/%Y %T (%Z)}",
        "{a:%F %H:%M}-{b:%H:%M}",
        "{a:%F %H:%M} – {b:%H:%M}",
    ],
)
def test_period_written_as_a_range_starts_where_the_range_does(time_format):
    instants = make_times_around_transitions("1h")
    ranges = [time_format.format(a=a, b=a + pd.Timedelta("1h")) for a in instants]
    assert_in_true_order(
        load_frame({"t": ranges, "y": range(80)}, study_frequency="1h").frame, instants
    )


def test_hours_in_a_column_of_their_own_end_at_24(tmp_path):
    text = "t,hour,y\n2024-01-15,23,1\n2024-01-15,24,2\n2024-01-16,1,3\n"
    declared = {"time_of_day": "hour", "study_frequency": "1 hour", "zone": "UTC"}
    frame = load_text(tmp_path, text, dated="end", **declared).frame
    assert format_utc(frame["available_at"]) == [
        "2024-01-15 23:00",
        "2024-01-16 00:00",
        "2024-01-16 01:00",
    ]
    with pytest.raises(InputError, match="`dated: end`"):
        load_text(tmp_path, text, **declared)


def test_skipped_hour_may_be_empty_but_cannot_hold_a_value():
    times = ["2024-03-31 01:00", "2024-03-31 02:00", "2024-03-31 03:00"]
    frame = load_frame({"t": times, "y": [1, np.nan, 3]}, study_frequency="1h").frame
    assert format_utc(frame["t"]) == ["2024-03-31 00:00", "2024-03-31 01:00"]
    with pytest.raises(InputError, match=r"row 2.*does not exist.*`timezone`"):
        load_frame({"t": times, "y": [1, 2, 3]}, study_frequency="1h")
    frame = load_frame({"t": times, "y": [1, 2, 3]}, study_frequency="1h", timezone="UTC").frame
    assert format_utc(frame["t"]) == times


def test_hours_in_kolkata_begin_at_half_past_in_utc():
    input_frame = {"t": ["2024-01-15 00:00", "2024-01-15 01:00"], "y": [1, 2]}
    frame = load_frame(input_frame, study_frequency="1 hour", zone="Asia/Kolkata").frame
    assert format_utc(frame["t"]) == ["2024-01-14 18:30", "2024-01-14 19:30"]
    assert format_utc(frame["available_at"]) == ["2024-01-14 19:30", "2024-01-14 20:30"]
