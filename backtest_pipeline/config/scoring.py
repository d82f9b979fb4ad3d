"""Scoring settings: which periods are scored, against which actuals, and at what cost."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from backtest_pipeline.config.settings import OneOrMore, Settings
from backtest_pipeline.config.timing.durations import Length

# Each is additive over rows and lower is better, so differences can be tested per origin.
Loss = Literal[
    "mae", "rmse", "wape", "mape", "smape", "mase", "rmsse", "cost", "pinball", "interval_score"
]


Conditions = dict[str, Annotated[tuple[bool | float | str, ...], OneOrMore, Field(min_length=1)]]


class TruthSettings(Settings):
    settled_after: Length | None = None
    """Score against the version known this long after the period's end."""


class Cost(Settings):
    """The cost of one unit of forecast too few, and of one too many."""

    under: float = Field(default=1, ge=0)
    """The cost of forecasting one unit too few."""
    over: float = Field(default=1, ge=0)
    """The cost of forecasting one unit too many."""


def _parse_latest_keyword(value: Any) -> Any:
    return {} if value == "latest" else value


TruthOrLatest = Annotated[TruthSettings, BeforeValidator(_parse_latest_keyword)]
