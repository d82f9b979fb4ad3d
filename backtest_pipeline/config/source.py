"""Source settings: location, columns and availability."""

import codecs
import re
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import BeforeValidator, Field, field_validator, model_validator

from backtest_pipeline.config.availability import Availability
from backtest_pipeline.config.settings import Moment, Names, OneOrMore, make_validation_error
from backtest_pipeline.config.timing.durations import Duration, Frequency, Length

Rule = Literal["sum", "mean", "min", "max", "first", "last"]
EventRule = Rule | Literal["count"]
Cell = Annotated[str, BeforeValidator(str)]  # YAML parses some as numbers, dates or booleans
NIXTLA_COLUMNS = {"series": "unique_id", "time": "ds"}


class Source(Availability):
    path: str | None = None
    """A file, folder or glob, relative to the study file."""
    query: str | None = None
    """A SQL query, in place of `path`."""
    url_env: str | None = None
    """The environment variable that holds the database's SQLAlchemy URL."""
    timeout: Length = Duration(1800, "second")
    """How long the query may take."""
    series: Names = ()
    """The columns that name a series. Without any, all series share the source."""
    time_of_day: str | None = None
    """The column of hours, where `time` holds only the date."""
    dated: Literal["start", "end"] = "start"
    """`end` where `time` names a period's last day or closing instant."""
    first_period: Moment | None = None
    """The date of period 1, where periods are numbered, as in `d_1`."""
    rows: Literal["events", "periods"] | None = None
    """`events` for a log, such as lines on receipts. `periods` drops repeated rows."""
    frequency: Frequency | None = None
    """The length of the source's periods, where its dates do not show it."""
    aggregate: EventRule | dict[str, EventRule] | None = None
    """How to combine events or finer periods: `sum`, `mean`, `min`, `max`, `first`, `last` or
    `count`, for all columns or by column."""
    wide: str | None = None
    """Names the values of a table with a column for each series or, beside `series`, each
    period."""
    absent: dict[str, bool | float | str | None] = Field(default={})
    """What a period without a row means: `{units: 0}`, or `null` for unknown."""
    known_ahead: dict[str, Length] = Field(default={})
    """Columns that are planned in advance: `{Promo: 21 days}`."""
    where: dict[str, Annotated[tuple[Cell, ...], OneOrMore, Field(min_length=1)]] = Field(
        default={}
    )
    """Read only these rows: `{country: [DE, AT]}`."""

    sheet: str | None = None
    """The sheet, where several have the source's columns."""
    encoding: str | None = None
    """For text that is not UTF-8, UTF-16 or Windows-1252, such as `cp1251`."""
    date_order: Literal["day_first", "month_first", "year_first"] | None = None
    """`day_first`, `month_first` or `year_first`, where no date shows it."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where no number in the file shows it."""
    timezone: str | None = None
    """The zone of its times, where that is not the study's."""
    missing: Names = ()
    """Further signs for no value, such as `[-999]`."""
    text: Names = ()
    """Columns of codes that look like numbers."""
    ignore: Names = ()
    """Columns to leave out."""

    @model_validator(mode="before")
    @classmethod
    def _apply_default_columns(cls, value: Any) -> Any:
        if isinstance(value, dict) and not value.keys() & {"series", "time", "wide"}:
            return value | NIXTLA_COLUMNS
        if isinstance(value, dict) and value.get("wide") and value.get("series"):
            return {"time": "date"} | value
        return value

    @field_validator("url_env")
    @classmethod
    def _validate_url_env(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"\w+", name):
            raise ValueError("write the name of an environment variable, not the URL itself.")
        return name

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f'"{encoding}" is not an encoding, such as cp1251.') from None

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, zone: str | None) -> str | None:
        if zone is not None and zone not in available_timezones():
            raise ValueError(f'"{zone}" is not a time zone, such as UTC or Europe/Zurich.')
        return zone

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if self.path and self.query:
            raise make_validation_error("state `path` or `query`, not both.", "query")
        if (self.query is None) != (self.url_env is None):
            raise make_validation_error(
                "a `query` goes with `url_env`, the variable that holds the URL."
            )
        if self.query and self.available == "from_file_name":
            raise make_validation_error(
                "a query has no file name. State `available_at`.", "available"
            )
        if self.time is None and self.wide:
            raise make_validation_error(
                "`wide` needs `time`, or `series` where the columns are dates.", "wide"
            )
        for key in ("time_of_day", "frequency", "first_period", "rows", "known_ahead"):
            if self.time is None and getattr(self, key):
                raise make_validation_error(f"`{key}` needs a `time` column.", key)
        if self.time_of_day and (self.has_period_columns or self.first_period):
            raise make_validation_error(
                "`time_of_day` needs a column of dates. Leave it out.", "time_of_day"
            )
        step = self.frequency
        if step and (not step.count or (step.unit == "second" and step.count >= 86_400)):
            raise make_validation_error(
                'write a length above zero, and 24 hours as "1 day".', "frequency"
            )
        roles = [*self.keys, self.wide, self.time_of_day]
        for column in filter(None, roles):
            if roles.count(column) > 1 or column == "available_at":
                raise make_validation_error(
                    f'the name "{column}" is used for two things. Rename one.'
                )
        if self.available_at in self.series_columns:
            raise make_validation_error(
                "the `available_at` column cannot also name a series.", "available_at"
            )
        return self

    @model_validator(mode="after")
    def _validate_event_settings(self) -> Self:
        rules = self.aggregate.values() if isinstance(self.aggregate, dict) else [self.aggregate]
        if not self.is_event_log:
            if "count" in rules:
                raise make_validation_error(
                    "`count` counts events. State `rows: events`.", "aggregate"
                )
            return self
        if not self.aggregate:
            raise make_validation_error(
                "state how events are combined, such as `aggregate: sum`.", "rows"
            )
        if self.known_ahead:
            raise make_validation_error(
                "an event that is known ahead gives away that it will happen. Keep the plan in a "
                "source of its own, with `available_before`.",
                "known_ahead",
            )
        for key in ("wide", "frequency", "first_period", "dated"):
            if getattr(self, key) not in (None, "start"):
                raise make_validation_error(f"`{key}` has no effect on events. Leave it out.", key)
        return self

    @model_validator(mode="after")
    def _validate_known_ahead(self) -> Self:
        if self.known_ahead and (self.wide or self.available == "always"):
            hint = "`available_before`" if self.wide else "only `available: always`"
            raise make_validation_error(
                f"`known_ahead` has no effect here. State {hint}.", "known_ahead"
            )
        for column, lead_time in self.known_ahead.items():
            if column in (*self.keys, self.available_at, self.time_of_day):
                raise make_validation_error(
                    f'"{column}" is not a column of values.', "known_ahead", column
                )
            if self.available_before and lead_time.seconds <= self.available_before.seconds:
                raise make_validation_error(
                    f"all columns are known {self.available_before} ahead already. State a longer "
                    "notice, or leave it out.",
                    "known_ahead",
                    column,
                )
        return self

    @property
    def is_event_log(self) -> bool:
        return self.rows == "events"

    @property
    def has_period_columns(self) -> bool:
        """Whether the table has a row for each series, and a column for each period."""
        return bool(self.wide and self.series)

    @property
    def is_sparse(self) -> bool:
        """Whether `absent` declares a value for periods without a row."""
        return any(value is not None for value in self.absent.values())

    @property
    def declared_availability(self) -> str | None:
        ahead = [
            f"{c} known {lead_time} before its period" for c, lead_time in self.known_ahead.items()
        ]
        return ", ".join(filter(None, [super().declared_availability, *ahead])) or None

    @property
    def series_columns(self) -> list[str]:
        """The columns that name a series once the source is loaded."""
        return ["series"] if self.wide and not self.series else list(self.series)

    @property
    def keys(self) -> list[str]:
        """The columns that identify a record. A record has one row for each version."""
        return self.series_columns + ([self.time] if self.time else [])

    def get_rule(self, column: str) -> Rule | None:
        """Return the aggregation rule of `column`, with `count` mapped to `sum`."""
        rule = self.get_event_rule(column)
        return "sum" if rule == "count" else rule

    def get_event_rule(self, column: str) -> EventRule | None:
        return self.aggregate.get(column) if isinstance(self.aggregate, dict) else self.aggregate
