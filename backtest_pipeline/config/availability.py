"""Availability settings, shared by study sources and the stand-alone audit."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from backtest_pipeline.config.settings import Settings, make_validation_error
from backtest_pipeline.config.timing.durations import Length


class Availability(Settings):
    _AVAILABLE_OPTIONS: ClassVar = (
        "`available`, which is `always`, `from_file_name` or `when_recorded`"
    )

    time: str | None = None
    """The column that names the period. Without it, the source holds attributes."""
    available_at: str | None = None
    """The column that says when each row was published."""
    available_after: Length | None = None
    """Rows are known this long after their period ends."""
    available_before: Length | None = None
    """Rows are known this long before their period starts."""
    available: Literal["always", "from_file_name", "when_recorded"] | None = None
    """`always`, `from_file_name` for dated exports, or `when_recorded` for data that overwrites
    itself."""

    @model_validator(mode="after")
    def _validate_availability(self) -> Self:
        choices = (self.available_at, self.available_after, self.available_before, self.available)
        delay_of_first_load = self.available == "when_recorded" and self.has_delay
        if sum(choice is not None for choice in choices) != 1 + delay_of_first_load:
            raise make_validation_error(
                "state when its rows become known, with exactly one of `available_at: COLUMN`, "
                "`available_after: 2 days`, `available_before: 14 days` or "
                f"{self._AVAILABLE_OPTIONS}."
            )
        if self.time is None and (self.available_after or self.available_before):
            raise make_validation_error(
                "a delay counts from a period, so the source needs a `time` column."
            )
        return self

    @property
    def has_delay(self) -> bool:
        return self.available_after is not None or self.available_before is not None

    @property
    def assumption(self) -> str | None:
        """The declared rule if all availability times follow from it, and otherwise None."""
        return (
            self.declared_availability
            if self.available == "always" or (self.has_delay and not self.available)
            else None
        )

    @property
    def declared_availability(self) -> str | None:
        """A description of the declared availability, which no audit can verify."""
        suffix = ", for the history in its first load" if self.available == "when_recorded" else ""
        if self.available == "always":
            return "always known"
        if self.available_after is not None:
            return f"known {self.available_after} after each period ends{suffix}"
        if self.available_before is not None:
            return f"known {self.available_before} before each period starts{suffix}"
        return None
