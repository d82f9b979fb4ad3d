"""Parse durations such as "15 minutes", "2 days" and "1 month"."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

Unit = Literal["second", "day", "business day", "month"]

_UNITS: dict[str, tuple[int, Unit]] = {
    "year": (12, "month"),
    "quarter": (3, "month"),
    "month": (1, "month"),
    "week": (7, "day"),
    "day": (1, "day"),
    "business day": (1, "business day"),
    "hour": (3600, "second"),
    "minute": (60, "second"),
    "second": (1, "second"),
}
_SPELLINGS = {"h": "hour", "min": "minute", "d": "day", "w": "week", "daily": "day"} | {
    spelling: name for name in _UNITS for spelling in (name, f"{name}s", f"{name}ly")
}
_SECONDS = {"second": 1, "day": 86_400, "business day": 86_400, "month": 2_629_746}
_MAX_YEARS = 200


@dataclass(frozen=True)
class Duration:
    """Hours and shorter are elapsed time. Days and longer follow the calendar."""

    count: int
    unit: Unit

    @classmethod
    def parse_length(cls, text: Any) -> Duration:
        duration = cls.parse_frequency(text)
        if duration.unit == "business day":
            raise ValueError(f'only a `frequency` can be "{text}". Write this in days.')
        return duration

    @classmethod
    def parse_frequency(cls, text: Any) -> Duration:
        if isinstance(text, Duration):
            return text
        match = re.fullmatch(r"(\d{1,9})?\s*((?:business )?[a-z]+)", str(text).strip().lower())
        if match is None or match[2] not in _SPELLINGS:
            raise ValueError(
                f'"{text}" is not a duration. Write a whole number and a unit, '
                'such as "15 minutes", "2 days" or "1 month".'
            )
        size, unit = _UNITS[_SPELLINGS[match[2]]]
        duration = cls(int(match[1] or 1) * size, unit)
        if unit == "business day" and duration.count != 1:
            raise ValueError(f'"{text}" is not a frequency. Write "1 business day" or "1 week".')
        if duration.seconds > _MAX_YEARS * 12 * _SECONDS["month"]:
            raise ValueError(f'"{text}" is past the limit of {_MAX_YEARS} years.')
        return duration

    @property
    def seconds(self) -> int:
        """The nominal length in seconds, for comparing durations."""
        return self.count * _SECONDS[self.unit]

    def __mul__(self, times: int) -> Duration:
        return Duration(self.count * times, self.unit)

    def add_to(self, instant: Any) -> Any:
        """Return the time-zone-aware `instant`, a scalar or an index, plus this duration."""
        if self.unit == "second":
            return instant + pd.Timedelta(seconds=self.count)
        if self.unit == "day":
            step = pd.Timedelta(days=self.count)
        elif self.unit == "business day":
            step = pd.offsets.BusinessDay(self.count)
        else:
            step = pd.DateOffset(months=self.count)
        return localize_wall_clock(instant.tz_localize(None) + step, instant.tz)

    def subtract_from(self, instant: Any) -> Any:
        return (self * -1).add_to(instant)

    def __str__(self) -> str:
        return (
            f"0 {'hour' if self.unit == 'second' else self.unit}s"
            if self.count == 0
            else self.to_canonical_text()
        )

    def to_canonical_text(self) -> str:
        """Return the duration in the largest exact unit, even at zero. Approvals depend on this
        text.
        """
        name, size = next(
            (name, size)
            for name, (size, unit) in _UNITS.items()
            if unit == self.unit and name != "quarter" and self.count % size == 0
        )
        count = self.count // size
        return f"{count} {name}{'' if count == 1 else 's'}"


BUSINESS_DAY = Duration(1, "business day")


def localize_wall_clock(wall_clock: Any, zone: Any) -> Any:
    """Return `wall_clock` in `zone`: the first of a repeated time, or the end of a skipped hour."""
    return wall_clock.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")


Length = Annotated[
    Duration,
    PlainValidator(Duration.parse_length),
    PlainSerializer(Duration.to_canonical_text),
    WithJsonSchema({"type": "string", "examples": ["15 minutes", "2 days", "1 month"]}),
]
Frequency = Annotated[
    Duration,
    PlainValidator(Duration.parse_frequency),
    PlainSerializer(str),
    WithJsonSchema(
        {"type": "string", "examples": ["1 hour", "1 day", "1 business day", "1 month"]}
    ),
]
