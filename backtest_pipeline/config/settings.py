"""The base class and field types of all study settings."""

from functools import cache
from typing import Annotated, Any
from zoneinfo import available_timezones

import pandas as pd
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from backtest_pipeline.config.timing.durations import localize_wall_clock
from backtest_pipeline.errors import suggest_closest


def make_validation_error(message: str, *key_path: str | int) -> PydanticCustomError:
    """Return a validation error at `key_path`, which is relative to the model that raises it."""
    return PydanticCustomError("study", "{message}", {"message": message, "place": key_path})


class Settings(BaseModel):
    """A frozen part of a study, which refuses keys that it does not know."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        populate_by_name=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value if isinstance(value, dict) else ():
            if key not in keys and key not in cls.model_fields:
                hint = suggest_closest(key, keys) or f" The keys here are {', '.join(keys)}."
                raise make_validation_error(f'unknown key "{key}".{hint}', key)
        return value


def _parse_timestamp(value: Any) -> pd.Timestamp:
    try:
        if len(str(value)) < len("2025-1-6"):
            raise ValueError
        moment = pd.to_datetime(str(value), format="ISO8601").as_unit("us")
    except ValueError:
        raise ValueError(
            f'"{value}" is not a date. Write it as 2025-01-06 or "2025-01-06 06:00".'
        ) from None
    return moment


def to_zone(moment: pd.Timestamp, zone: str) -> pd.Timestamp:
    """Return `moment` in `zone`. A naive `moment` is interpreted as local time there."""
    return moment.tz_convert(zone) if moment.tz else localize_wall_clock(moment, zone)


@cache
def _get_zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def _normalize_zone(zone: str) -> str:
    zones = _get_zone_names()
    if zone.lower() not in zones:
        hint = suggest_closest(zone, zones.values()) or " Write one such as Europe/Zurich."
        raise ValueError(f'"{zone}" is not a time zone.{hint}')
    return zones[zone.lower()]


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Moment = Annotated[
    pd.Timestamp,
    PlainValidator(_parse_timestamp),
    PlainSerializer(str),
    WithJsonSchema({"type": "string", "examples": ["2025-01-06", "2025-01-06 06:00"]}),
]
Zone = Annotated[str, AfterValidator(_normalize_zone)]
OneOrMore = BeforeValidator(_to_list)
Names = Annotated[tuple[str, ...], OneOrMore]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
