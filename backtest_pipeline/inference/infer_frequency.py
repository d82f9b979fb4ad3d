"""The frequency, dating and time zone that an undeclared file's times suggest."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration
from backtest_pipeline.errors import InputError
from backtest_pipeline.inference.infer_columns import PERIOD_END_PATTERN, matches_column_name
from backtest_pipeline.ingest.parsing.dates import DAY
from backtest_pipeline.ingest.parsing.period_length import (
    AmbiguousStepError,
    infer_step,
    is_all_midnights,
    to_seconds,
)
from backtest_pipeline.ingest.parsing.times import ParsedTimes

_HOUR = np.timedelta64(1, "h")
_CLOCK_CHANGE_MONTHS = (3, 4, 9, 10, 11)


def infer_frequency(times: ParsedTimes, zone: str) -> Duration:
    if times.span and times.span != DAY:
        return times.span
    timestamps = times.wall
    if times.has_offset.all() and not is_all_midnights(timestamps):
        timestamps = timestamps - times.offset
        local = pd.DatetimeIndex(timestamps, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()
        timestamps = local if is_all_midnights(local) else timestamps
    in_days = is_all_midnights(timestamps)
    distinct = np.unique(timestamps.astype("M8[D]") if in_days else timestamps)
    try:
        step = infer_step(
            distinct, in_days, DAY, lambda: np.diff(to_seconds(distinct)), sparse=False
        )
    except AmbiguousStepError as error:
        choices = " or ".join(f"`frequency: {step}`" for step in dict.fromkeys(error.args))
        raise InputError(
            f'The times in "{times.column.name}" do not show how long a period each row '
            f"describes. State it, such as {choices}. If they are events, such as sales lines, "
            "state `rows: events`."
        ) from None
    if step != DAY or not in_days:
        return step
    weekdays = np.bincount(pd.DatetimeIndex(distinct).day_of_week, minlength=7)
    return BUSINESS_DAY if weekdays[:5].min() >= 4 and not weekdays[5:].any() else DAY


def is_dated_by_end(
    times: ParsedTimes, available_at: ParsedTimes | None, step: Duration, column_name: str
) -> bool:
    """Return whether there is evidence that `times` are period ends.

    The default is False, since a start mistaken for an end would be available a period too early.
    """
    if step in (DAY, BUSINESS_DAY) or times.has_ranges or times.span not in (None, DAY):
        return False
    if times.hour_24.any() or matches_column_name(column_name, PERIOD_END_PATTERN):
        return True
    if available_at is None or step.unit != "day":
        return False
    # A week that is reported a few days after its date cannot have begun on that date.
    reported = (
        pd.Series(available_at.wall[available_at.column.codes]).groupby(times.column.codes).min()
    )
    delays = (reported - times.wall[reported.index]).dt.total_seconds()
    return bool(delays.between(0, step.seconds - 2 * DAY.seconds).mean() > 0.25)


def has_local_clock_times(times: ParsedTimes) -> bool:
    """Return whether `times` have UTC offsets, or skip or repeat an hour at a daylight saving
    change.
    """
    if is_all_midnights(times.wall):
        return False
    if times.has_offset.any():
        return bool(times.offset[times.has_offset].astype("int64").any())
    timestamps, row_counts = np.unique(times.wall[times.column.codes], return_counts=True)
    if len(timestamps) < 2:
        return False
    gaps, gap_starts = np.diff(timestamps), pd.DatetimeIndex(timestamps[:-1])
    is_transition = (
        (gap_starts.day_of_week == 6)
        & (gap_starts.hour < 4)
        & gap_starts.month.isin(_CLOCK_CHANGE_MONTHS)
    )
    is_irregular = (gaps == np.median(gaps) + _HOUR) | (
        row_counts[:-1] == 2 * np.median(row_counts)
    )
    return bool(times.has_dst_flag.any() or (is_irregular & is_transition).any())
