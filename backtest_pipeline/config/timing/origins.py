"""The schedule of forecast origins."""

import re
from calendar import day_name
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice, takewhile
from typing import Annotated, Self

import pandas as pd
from cronsim import CronSim, CronSimError
from pydantic import Field, field_validator, model_validator

from backtest_pipeline.config.settings import (
    Moment,
    OneOrMore,
    Settings,
    make_validation_error,
    to_zone,
)
from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration, localize_wall_clock
from backtest_pipeline.errors import InputError

MAX_ORIGINS = 20_000
MAX_TRAINING_ORIGINS = 100_000

_WEEKDAYS = {name.lower()[:n]: day for day, name in enumerate(day_name) for n in (3, None)}
_CRON_RANGES = (59, 23, 31, 12, 7)


@dataclass(frozen=True)
class Cadence:
    """`every`, parsed: a cron string, or a step with an optional weekday and time of day."""

    cron: str | None = None
    step: Duration = Duration(7, "day")  # noqa: RUF009
    weekday: int | None = None
    time_of_day: pd.Timedelta | None = None

    @classmethod
    def from_text(cls, text: str) -> Cadence:
        words = text.lower().replace(",", " ").split()
        if len(text.split()) == 5 and re.match(r"[\d*]\S*\s+[\d*]\S*\s+[\d*L]", text):
            return cls(cron=_validate_cron(text))
        weekdays = [_WEEKDAYS[word] for word in words if word in _WEEKDAYS]
        clocks = [word for word in words if re.fullmatch(r"([01]?\d|2[0-3]):[0-5]\d", word)]
        step_text = " ".join(w for w in words if w not in {*_WEEKDAYS, *clocks, "at", "on"})
        try:
            step = Duration.parse_length(step_text or ("week" if weekdays else "day"))
            is_weekly = step.unit == "day" and step.count % 7 == 0
            if not (words and step.count) or len(weekdays) > is_weekly or len(clocks) > 1:
                raise ValueError
        except ValueError:
            raise ValueError(
                f'"{text}" is not a schedule. Write "Monday 06:00", "day 06:00", "4 weeks", '
                '"2 weeks Monday 06:00", "6 hours", or a cron string such as "0 6 * * 1,4".'
            ) from None
        time_of_day = pd.Timedelta(f"{clocks[0]}:00") if clocks else None
        return cls(None, step, weekdays[0] if weekdays else None, time_of_day)

    def list_origins(
        self, anchor: pd.Timestamp, first: pd.Timestamp, last: pd.Timestamp, limit: int
    ) -> list[pd.Timestamp]:
        """Return the origins from `first` to `last`, inclusive. Steps count from `anchor`."""
        if self.cron:
            ticks = CronSim(self.cron, (first - pd.Timedelta(seconds=1)).to_pydatetime())
            candidates = (pd.Timestamp(instant).as_unit("us") for instant in ticks)
        else:
            start = self.get_first_wall_clock(anchor)
            elapsed = (first.tz_localize(None) - start).total_seconds() - 86_400
            skipped_step_count = int(elapsed // self.step.seconds) - 1
            candidates = (self._get_nth_origin(start, n, anchor) for n in count(skipped_step_count))
        origins_in_range = (
            instant for instant in takewhile(lambda t: t <= last, candidates) if instant >= first
        )
        origins = list(islice(origins_in_range, limit + 1))
        if len(origins) > limit:
            raise InputError(
                f"origins: more than the limit of {limit:,} from {first:%Y-%m-%d} to "
                f"{last:%Y-%m-%d}. Use a longer `every`, fewer days or a shorter `training.window`."
            )
        return origins

    def compute_mean_interval(self, start: pd.Timestamp) -> float:
        """Return the mean number of seconds between consecutive origins from `start` on."""
        if self.cron is None:
            return self.step.seconds
        times = list(islice(CronSim(self.cron, start.tz_localize(None).to_pydatetime()), 25))
        return (times[-1] - times[0]).total_seconds() / 24

    def get_first_wall_clock(self, anchor: pd.Timestamp) -> pd.Timestamp:
        start = anchor.tz_localize(None)
        if self.time_of_day is not None:
            start = start.normalize() + self.time_of_day
        if self.weekday is not None:
            start += pd.Timedelta(days=(self.weekday - start.day_of_week) % 7)
        return start

    def _get_nth_origin(self, start: pd.Timestamp, n: int, anchor: pd.Timestamp) -> pd.Timestamp:
        if self.step.unit == "second":
            return (self.step * n).add_to(localize_wall_clock(start, anchor.tz))
        # Step on the wall clock, so that one skipped 02:30 does not move all later origins.
        wall_clock = (self.step * n).add_to(start.tz_localize("UTC")).tz_localize(None)
        return localize_wall_clock(wall_clock, anchor.tz)


def _validate_cron(text: str) -> str:
    try:
        CronSim(text, pd.Timestamp("2000-01-01").to_pydatetime())
    except CronSimError as error:
        raise ValueError(f'"{text}" is not a valid cron string: {error}.') from None
    for field, max_value in zip(text.split(), _CRON_RANGES, strict=True):
        if any(int(step) > max_value for step in re.findall(r"/(\d+)", field)):
            raise ValueError(
                f'The step in "{field}" is longer than that cron field, so it would not repeat '
                'evenly. Write a duration, such as "485 minutes".'
            )
    return text


def get_default_cadence(frequency: Duration) -> str:
    """Return the default `every` for `frequency`."""
    if frequency.unit == "second":
        return "day 06:00"
    is_weekly = frequency in (Duration(1, "day"), BUSINESS_DAY, Duration(7, "day"))
    return "Monday 06:00" if is_weekly else f"{frequency} 06:00"


class Origins(Settings):
    """When forecasts are made: the last few times, every so often between two days, or a list."""

    every: str | None = None
    """Such as `Monday 06:00`, `day 06:00`, `4 weeks`, or a cron string."""
    last: int | None = Field(default=None, ge=1, le=MAX_ORIGINS, strict=True)
    """In place of `from`: so many of the newest origins whose horizon the data covers."""
    from_: Moment | None = Field(default=None, alias="from")
    """The first day."""
    to: Moment | None = None
    """The last day. With `from` and no `to`, the study is live."""
    at: Annotated[tuple[Moment, ...], OneOrMore, Field(max_length=MAX_ORIGINS)] = ()
    """A list of times, in place of the other keys."""

    @field_validator("every")
    @classmethod
    def _validate_cadence(cls, every: str | None) -> str | None:
        if every is not None:
            Cadence.from_text(every)
        return every

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if self.at and (self.every or self.from_ or self.to or self.last):
            raise make_validation_error("give `at` alone, or the other keys, but not both.", "at")
        if self.last and self.from_:
            raise make_validation_error("give `last` or `from`, but not both.", "last")
        if not (self.at or self.last or (self.every and self.from_)):
            raise make_validation_error(
                "give `last`, or `every` and `from` (and `to`, unless the study is live), or `at`."
            )
        if self.from_ and self.to and self.to.date() < self.from_.date():
            raise make_validation_error("`to` is before `from`.", "to")
        return self

    @property
    def is_live(self) -> bool:
        return self.from_ is not None and self.to is None

    @property
    def mean_interval_seconds(self) -> float:
        """The mean number of seconds from one origin to the next."""
        assert self.every
        return _compute_mean_interval(self.every, self.from_ or pd.Timestamp("2001-01-01"))

    def with_cadence(self, frequency: Duration | None) -> Self:
        if self.last and frequency and not self.every:
            return self.model_copy(update={"every": get_default_cadence(frequency)})
        return self

    def with_range(self, first: pd.Timestamp, last: pd.Timestamp) -> Origins:
        """Return origins with the same cadence, from `first` to `last`."""
        # A `to` at midnight would include its whole day.
        to = last + pd.Timedelta(seconds=int(last == last.normalize()))
        return Origins(every=self.every, from_=first, to=to)  # type: ignore[call-arg]

    def list_until(self, now: pd.Timestamp, zone: str) -> list[pd.Timestamp]:
        """Return the study's origins up to `now`, in order.

        With `last`, the list is empty until the origins have been resolved from the data.
        """
        if self.from_ is None:
            return sorted({at for moment in self.at if (at := to_zone(moment, zone)) <= now})
        last = now if self.to is None else min(now, get_end_of_day(self.to, zone))
        return self.list_scheduled_times(to_zone(self.from_, zone), last, zone, MAX_ORIGINS)

    def list_scheduled_times(
        self, first: pd.Timestamp, last: pd.Timestamp, zone: str, limit: int = MAX_TRAINING_ORIGINS
    ) -> list[pd.Timestamp]:
        """Return the instants of `every` from `first` to `last`, which may precede `from`."""
        assert self.every and self.from_
        anchor = to_zone(self.from_, zone)
        return Cadence.from_text(self.every).list_origins(
            anchor, first.tz_convert(zone), last, limit
        )


def get_end_of_day(moment: pd.Timestamp, zone: str) -> pd.Timestamp:
    """Return the last instant of the day of `moment`, or `moment` itself if it has a time of
    day.
    """
    instant = to_zone(moment, zone)
    if moment != moment.normalize():
        return instant
    return Duration(1, "day").add_to(instant) - pd.Timedelta(microseconds=1)


def format_origin_key(origin: pd.Timestamp) -> str:
    """Return the name of `origin` in partitions and file names, unique even in a repeated hour."""
    wall_clock = origin.tz_localize(None)
    key = f"{wall_clock:%Y-%m-%dT%H%M}{f'{wall_clock:%S}' if origin.second else ''}"
    return key if localize_wall_clock(wall_clock, origin.tz) == origin else f"{key}b"


def format_origin(origin: pd.Timestamp) -> str:
    """Return `origin` as it appears in messages."""
    return f"{origin:%a %Y-%m-%d %H:%M}"


@lru_cache(maxsize=16)  # Called for every fold.
def _compute_mean_interval(every: str, start: pd.Timestamp) -> float:
    return Cadence.from_text(every).compute_mean_interval(start)
