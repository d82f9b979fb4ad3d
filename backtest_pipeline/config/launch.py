"""Launch settings: the holdout, the gates and the cold-start simulation."""

from typing import Annotated, Any, Self

import pandas as pd
from pydantic import BeforeValidator, Field, model_validator

from backtest_pipeline.config.settings import (
    Moment,
    Names,
    OneOrMore,
    Settings,
    make_validation_error,
    to_zone,
)
from backtest_pipeline.config.timing.durations import Length
from backtest_pipeline.config.timing.origins import get_end_of_day

Limit = Annotated[float, Field(allow_inf_nan=False)]
Label = Annotated[str, BeforeValidator(lambda v: str(v).lower() if isinstance(v, bool) else v)]


class Holdout(Settings):
    from_: Moment = Field(alias="from")
    """Its first day."""
    to: Moment | None = None
    """The day of its last origin. By default the study's last."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.to and self.to.date() < self.from_.date():
            raise make_validation_error("`to` is before `from`.", "to")
        return self

    def get_start(self, zone: str) -> pd.Timestamp:
        return to_zone(self.from_, zone)

    def get_end(self, zone: str) -> pd.Timestamp | None:
        return self.to and get_end_of_day(self.to, zone)


class Gate(Settings):
    metric: str
    """Any metric, your own too. Write 15% as 0.15."""
    relative: bool = False
    """Divide by the baseline's figure. Bias is compared by its size."""
    at_most: Limit | None = None
    """The upper limit."""
    at_least: Limit | None = None
    """The lower limit."""
    below: Limit | None = None
    """An upper limit that a tie fails."""
    where: dict[str, Annotated[tuple[Label, ...], OneOrMore, Field(min_length=1)]] = {}
    """Judge only a slice, such as `{horizon: 7}`."""
    each: str | None = None
    """The gate must hold for each `series`, or each value of another slice."""
    name: str | None = None
    """Its name in the report."""

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        upper_limits = [limit for limit in (self.at_most, self.below) if limit is not None]
        if not upper_limits and self.at_least is None:
            raise make_validation_error("a gate needs `at_most`, `at_least` or `below`.")
        if upper_limits and self.at_least is not None and self.at_least > min(upper_limits):
            raise make_validation_error(
                "`at_least` is above the upper limit, so nothing can pass.", "at_least"
            )
        return self


class ColdStart(Settings):
    share: float = Field(default=0.1, ge=0, lt=1)
    """The share of series that the rehearsal treats as new."""
    seed: int = 0
    """Seeds the choice of those."""
    history: Length | None = None
    """How much past counts as a short history. By default two seasons."""
    attributes: Names = ()
    """As `source.column`. By default all columns of sources without `time`."""
    region: str | None = None
    """The attribute that makes series neighbours. By default the first that is text."""
    estimator: str = "sklearn.linear_model.Ridge"
    """Learns a series' level from its attributes."""
    params: dict[str, Any] = {}
    """Its parameters."""
