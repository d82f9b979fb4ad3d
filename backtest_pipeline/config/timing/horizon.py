"""The horizon: a number of periods, or a duration whose period count can vary by origin."""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, PlainSerializer, ValidationInfo, WithJsonSchema, WrapValidator

from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration
from backtest_pipeline.config.timing.local_clock import find_offset_transitions
from backtest_pipeline.config.timing.periods import PeriodGrid

if TYPE_CHECKING:
    from backtest_pipeline.config.study import Study

MAX_HORIZON = 20_000


@dataclass(frozen=True)
class _HorizonBounds:
    duration: Duration
    min_periods: int  # ignoring holidays
    max_periods: int


class DurationHorizon(int):
    """A horizon declared as a duration.

    Its value is the period count of one origin in a snapshot's study, and elsewhere the maximum
    over all origins.
    """

    bounds: _HorizonBounds

    @classmethod
    def from_periods(cls, periods: int, bounds: _HorizonBounds) -> DurationHorizon:
        horizon = cls(periods)
        horizon.bounds = bounds
        return horizon


def get_horizon_duration(horizon: int) -> Duration | None:
    return horizon.bounds.duration if isinstance(horizon, DurationHorizon) else None


def get_horizon_span(study: Study) -> Duration:
    return get_horizon_duration(study.horizon) or study.frequency * study.horizon


def get_min_periods(horizon: int) -> int:
    return horizon.bounds.min_periods if isinstance(horizon, DurationHorizon) else horizon


def compute_horizon_ends(study: Study, grid: PeriodGrid, periods: np.ndarray) -> np.ndarray:
    """Return the first period after the horizon, for origins in `periods`.

    A duration counts from the start of horizon 1, and includes each period that begins within it.
    """
    first_periods = periods + study.lead
    if not isinstance(study.horizon, DurationHorizon):
        return first_periods + study.horizon
    ends = study.horizon.bounds.duration.add_to(grid.get_nominal_starts(first_periods))
    last_periods = grid.locate_instants(ends - pd.Timedelta(microseconds=1))
    return np.clip(
        last_periods + (grid.get_nominal_starts(last_periods) < ends),
        first_periods + 1,
        first_periods + study.horizon.bounds.max_periods,
    )


def compute_horizon_end(study: Study, grid: PeriodGrid, origin: pd.Timestamp) -> int:
    return int(compute_horizon_ends(study, grid, np.array([grid.locate_instant(origin)]))[0])


def resolve_horizon(study: Study, grid: PeriodGrid, origin: pd.Timestamp) -> Study:
    """Return `study` with `horizon` set to the number of periods at `origin`."""
    if not isinstance(study.horizon, DurationHorizon):
        return study
    periods = compute_horizon_end(study, grid, origin) - grid.locate_instant(origin) - study.lead
    return study.model_copy(
        update={"horizon": DurationHorizon.from_periods(periods, study.horizon.bounds)}
    )


def _compute_seconds_range(duration: Duration, frequency: Duration, zone: str) -> tuple[int, int]:
    """Return the minimum and maximum seconds of `duration`. DST counts only for a sub-daily
    `frequency`.
    """
    min_seconds = max_seconds = duration.seconds
    if duration.unit == "month":
        starts = np.arange(48) + np.array([[0], [duration.count]])
        lengths = np.diff(starts.astype("M8[M]").astype("M8[s]").astype(np.int64), axis=0)
        min_seconds, max_seconds = int(lengths.min()), int(lengths.max())
    if frequency.unit == "second" and duration.unit != "second":
        dst_shift = int(np.ptp(find_offset_transitions(zone)[1][-2:]))
        return min_seconds - dst_shift, max_seconds + dst_shift
    return min_seconds, max_seconds


def _build_duration_horizon(duration: Duration, frequency: Duration, zone: str) -> DurationHorizon:
    if duration.seconds < frequency.seconds:
        raise ValueError(f"{duration} is less than one period, which is {frequency}.")
    if duration.unit == frequency.unit:
        min_periods = max_periods = ceil(duration.count / frequency.count)
    else:
        min_seconds, max_seconds = _compute_seconds_range(duration, frequency, zone)
        min_period_seconds, max_period_seconds = _compute_seconds_range(frequency, frequency, zone)
        min_periods, max_periods = (
            ceil(min_seconds / max_period_seconds),
            ceil(max_seconds / min_period_seconds),
        )
    if frequency == BUSINESS_DAY:
        min_periods, max_periods = (
            min_periods // 7 * 5 + max(min_periods % 7 - 2, 0),
            max_periods // 7 * 5 + min(max_periods % 7, 5),
        )
    if max_periods > MAX_HORIZON:
        raise ValueError(
            f"{duration} is {max_periods:,} periods, past the limit of {MAX_HORIZON:,}."
        )
    return DurationHorizon.from_periods(
        max_periods, _HorizonBounds(duration, max(min_periods, 1), max_periods)
    )


def _parse_horizon(value: Any, validate_periods: Any, info: ValidationInfo) -> int:
    value = get_horizon_duration(value) or value
    if not (isinstance(value, Duration) or (isinstance(value, str) and value[-1:].isalpha())):
        return validate_periods(value)
    if "business" in str(value).lower():
        raise ValueError("write business days as a number of periods, such as 5, or in weeks.")
    duration = Duration.parse_length(value)
    if not info.data.keys() >= {"frequency", "timezone"}:  # their own errors are reported
        return 1
    return _build_duration_horizon(duration, info.data["frequency"], info.data["timezone"])


def _serialize_horizon(horizon: int) -> int | str:
    return str(duration) if (duration := get_horizon_duration(horizon)) else horizon


Horizon = Annotated[
    int,
    Field(ge=1, le=MAX_HORIZON),
    WrapValidator(_parse_horizon),
    PlainSerializer(_serialize_horizon),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "integer", "minimum": 1, "maximum": MAX_HORIZON},
                {"type": "string", "examples": ["1 day", "2 weeks", "1 month"]},
            ]
        }
    ),
]
