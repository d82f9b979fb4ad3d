"""A fold's training window, and the earlier origins that produce its training rows."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.config.timing.horizon import get_horizon_span
from backtest_pipeline.config.timing.origins import (
    MAX_TRAINING_ORIGINS,
    Cadence,
    Origins,
    get_end_of_day,
)
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.config.training import Training
from backtest_pipeline.errors import InputError

_SECONDS_PER_DAY = 86_400
_WEEK = Duration(7, "day")
_MIN_ORIGINS_PER_WINDOW = 8
_MIN_PERIOD = -(1 << 40)


@dataclass(frozen=True)
class TrainingWindow:
    """The first and last period whose labels may be used for training."""

    first: int
    last: int


def compute_training_window(
    grid: PeriodGrid, origin: pd.Timestamp, training: Training
) -> TrainingWindow:
    end = training.gap.subtract_from(origin) if training.gap else origin
    starts = [training.window.subtract_from(end)] if training.window else []
    starts += [to_zone(training.from_, grid.zone)] if training.from_ else []
    first = grid.locate_instant(max(starts)) if starts else _MIN_PERIOD
    return TrainingWindow(first, grid.locate_instant(end) - 1)


def list_training_origins(
    study: Study, training: Training, since: pd.Timestamp, origin: pd.Timestamp
) -> pd.DatetimeIndex:
    """Return the training origins from `since` on, followed by `origin`."""
    step = _choose_step(study, training)
    interval_seconds = step.seconds if step else study.origins.mean_interval_seconds
    if (origin - since).total_seconds() > MAX_TRAINING_ORIGINS * interval_seconds:
        raise InputError(
            f"{study.format_config_location('training')}: "
            f"training from {since.date()} on takes more than the limit "
            f"of {MAX_TRAINING_ORIGINS:,} origins. Set `training.window` or `training.from`."
        )
    if step:
        return _list_origins_by_step(step, since, origin, study.timezone)
    years = [
        _list_origins_in_year(study.origins, study.timezone, n)
        for n in range(since.year, origin.year + 1)
    ]
    origins = years[0].append(years[1:])
    return origins[origins.searchsorted(since) : origins.searchsorted(origin, side="right")]


def _choose_step(study: Study, training: Training) -> Duration | None:
    """Return the interval between training origins, or None to use the study's cadence.

    If that cadence would leave most labels unused, the origins are one horizon apart.
    """
    step = get_horizon_span(study)
    if step.unit == "second" and step.count % _SECONDS_PER_DAY == 0:
        step = Duration(step.count // _SECONDS_PER_DAY, "day")  # same time of day across DST
    if study.origins.every is None:
        return step
    gap = study.origins.mean_interval_seconds
    if gap < 2 * step.seconds:
        return None
    if step.unit == "month" or (
        training.window and training.window.seconds < _MIN_ORIGINS_PER_WINDOW * gap
    ):
        return step
    # In whole weeks, so that each horizon falls on the weekday that it has when served.
    return _WEEK * ceil(step.seconds / _WEEK.seconds) if gap > _WEEK.seconds else None


@lru_cache(maxsize=512)
def _list_origins_in_year(origins: Origins, zone: str, year: int) -> pd.DatetimeIndex:
    first = to_zone(pd.Timestamp(year, 1, 1), zone)
    last = get_end_of_day(pd.Timestamp(year, 12, 31), zone)
    return pd.DatetimeIndex(
        origins.list_scheduled_times(first, last, zone), dtype=f"M8[us, {zone}]"
    )


@lru_cache(maxsize=16)
def _list_origins_by_step(
    step: Duration, since: pd.Timestamp, origin: pd.Timestamp, zone: str
) -> pd.DatetimeIndex:
    last = origin - pd.Timedelta(seconds=step.seconds / 2)
    earlier = Cadence(step=step).list_origins(origin, since, last, 2 * MAX_TRAINING_ORIGINS)
    return pd.DatetimeIndex([*earlier, origin], dtype=f"M8[us, {zone}]")
