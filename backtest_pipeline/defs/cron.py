"""Cron strings on which Dagster ticks at each origin, or a fixed time before it.

Dagster has its own cron dialect, and its own rules for hours that daylight saving skips or repeats.
So it gets only plain numbers, in UTC wherever such an hour matters. It may then also tick between
origins, and skip.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from typing import Any

import pandas as pd
from cronsim import CronSim

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import localize_wall_clock
from backtest_pipeline.config.timing.origins import Cadence

_ALL_WEEKDAYS = set(range(7))  # Sunday is 0, as in cron
_SAMPLE_YEARS = 2  # years of daylight saving transitions to sample


@dataclass(frozen=True)
class CronSchedule:
    crons: list[str]
    zone: str

    def to_schedule_options(self, *extra_crons: str) -> dict[str, Any]:
        """Return the keyword arguments of a Dagster schedule that also ticks on `extra_crons`."""
        crons = [*self.crons, *extra_crons]
        return {
            "cron_schedule": crons if len(crons) > 1 else crons[0],
            "execution_timezone": self.zone,
        }


def build_cron_schedule(study: Study, lead_seconds: int = 0) -> CronSchedule:
    """Return a schedule that ticks `lead_seconds` before each origin of a live study."""
    assert study.origins.every and study.origins.from_
    cadence, zone, lead = (
        Cadence.from_text(study.origins.every),
        study.timezone,
        _to_timedelta(lead_seconds),
    )
    start = cadence.get_first_wall_clock(to_zone(study.origins.from_, zone))
    if not cadence.cron and cadence.step.unit == "second":  # Elapsed time ignores time zones.
        first = _round_to_minute(
            localize_wall_clock(start, zone).tz_convert("UTC") - lead, lead_seconds
        )
        interval_minutes = (
            max(gcd(cadence.step.count, 3600) // 60, 1) if cadence.step.count % 60 == 0 else 1
        )
        minutes = range(first.minute % interval_minutes, 60, interval_minutes)
        return CronSchedule([f"{_format_cron_field(minutes, 60)} * * * *"], "UTC")
    wall_clock = _list_wall_clock_times(cadence, start)
    instants = localize_wall_clock(wall_clock, zone) - lead
    wall_clock_instants = (wall_clock - lead).tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if not (wall_clock_instants == instants).all():
        return CronSchedule(
            _format_crons(_round_to_minute(instants.tz_convert("UTC"), lead_seconds)), "UTC"
        )
    days = "* *" if lead_seconds else _get_day_and_month_fields(cadence)
    return CronSchedule(
        _format_crons(_round_to_minute(wall_clock - lead, lead_seconds), days), zone
    )


def _list_wall_clock_times(cadence: Cadence, start: pd.Timestamp) -> pd.DatetimeIndex:
    """Return every possible wall-clock time of an origin in the sampled years."""
    weekdays, times = _ALL_WEEKDAYS, [start - start.normalize()]
    if cadence.cron:
        cron = CronSim(cadence.cron, start.to_pydatetime())
        times = [
            _to_timedelta(3600 * hour + 60 * minute)
            for hour in cron.hours
            for minute in cron.minutes
        ]
        if cron.day_and:  # Otherwise any weekday can match. "5L" is parsed as a tuple.
            weekdays = {(day[0] if isinstance(day, tuple) else day) % 7 for day in cron.weekdays}
    elif cadence.step.unit == "day" and cadence.step.count % 7 == 0:
        weekdays = {start.isoweekday() % 7}
    year = pd.Timestamp.now().year
    days = pd.date_range(f"{year - _SAMPLE_YEARS}-01-01", f"{year + _SAMPLE_YEARS}-12-31")
    days = days[_to_cron_weekdays(days).isin(weekdays)]
    return pd.DatetimeIndex((days.to_numpy()[:, None] + pd.to_timedelta(times).to_numpy()).ravel())


def _get_day_and_month_fields(cadence: Cadence) -> str:
    """Return the cron's day and month fields if they are plain numbers, else wildcards."""
    match = re.fullmatch(
        r"\S+\s+\S+\s+([\d,]+|\*)\s+([\d,]+|\*)\s+\*", (cadence.cron or "").strip()
    )
    return " ".join(match.groups()) if match else "* *"


def _format_crons(times: pd.DatetimeIndex, days: str = "* *") -> list[str]:
    """Return one cron string for each set of minutes that share their hours and weekdays."""
    table = pd.DataFrame(
        {"minute": times.minute, "hour": times.hour, "day": _to_cron_weekdays(times)}
    )
    minutes: dict[str, list[int]] = {}
    for minute, rows in table.drop_duplicates().groupby("minute"):
        other_fields = (
            f"{_format_cron_field(rows['hour'], 24)} {days} {_format_cron_field(rows['day'], 7)}"
        )
        minutes.setdefault(other_fields, []).append(minute)
    return [
        f"{_format_cron_field(minute_group, 60)} {other_fields}"
        for other_fields, minute_group in minutes.items()
    ]


def _format_cron_field(values: Iterable[int], value_count: int) -> str:
    distinct = sorted(set(values))
    return "*" if len(distinct) == value_count else ",".join(map(str, distinct))


def _to_cron_weekdays(times: pd.DatetimeIndex) -> pd.Index:
    return (times.day_of_week + 1) % 7


def _round_to_minute(times: pd.DatetimeIndex, lead_seconds: int) -> pd.DatetimeIndex:
    """Round up for a run, which must not precede its origin, and down for a recording."""
    return times.floor("min") if lead_seconds else times.ceil("min")


def _to_timedelta(seconds: int) -> pd.Timedelta:
    return pd.Timedelta(seconds=seconds)
