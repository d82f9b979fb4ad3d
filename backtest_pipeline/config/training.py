"""Settings that select the labels on which a model trains."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from backtest_pipeline.config.settings import Moment, Settings, make_validation_error
from backtest_pipeline.config.timing.durations import Length


def _parse_expanding_keyword(value: Any) -> Any:
    return None if str(value).lower() == "expanding" else value


Window = Annotated[Length | None, BeforeValidator(_parse_expanding_keyword)]


def _parse_max_rows(value: Any, validate: Any) -> Any:
    try:
        return validate(value.lower().replace(",", "") if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError("give a whole number of 2 or more, such as 200000, or `all`.") from None


MaxRows = Annotated[
    Annotated[int, Field(ge=2)] | Literal["all"] | None, WrapValidator(_parse_max_rows)
]


class Training(Settings):
    window: Window = None
    """Learn only from this much history, such as `52 weeks`. By default `expanding`."""
    from_: Moment | None = Field(default=None, alias="from")
    """Learn from nothing before this day."""
    min: Length | None = None
    """Skip origins with less history."""
    gap: Length | None = None
    """End the training window this long before the origin."""
    half_life: Length | None = None
    """A value this much older counts half as much."""
    max_rows: MaxRows = None
    """The size of the training sample, or `all`. By default 50,000, and more for a model per
    horizon or series."""

    @model_validator(mode="after")
    def _validate_durations(self) -> Self:
        for key in ("window", "half_life"):
            if (length := getattr(self, key)) and not length.count:
                raise make_validation_error("it must be longer than zero.", key)
        return self
