"""Resolve `origins: {last: N}` to dates, from the data."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.horizon import compute_horizon_ends
from backtest_pipeline.config.timing.origins import (
    MAX_TRAINING_ORIGINS,
    Cadence,
    format_origin,
    get_end_of_day,
)
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.engine.plan import HistoryRequirement
from backtest_pipeline.errors import InputError
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.ingest.table.versions import END_OF_TIME

# Steps such as "4 weeks" count from this Monday and New Year's Day, so that new data adds origins
# and does not shift the others.
_EPOCH = pd.Timestamp("2001-01-01")
_SECOND = pd.Timedelta(seconds=1)


def resolve_last_origins(
    study: Study, tables: Mapping[str, SourceTable], locked_from: pd.Timestamp | None
) -> Study:
    """Return `study` with `from` and `to` instead of `last`, or unchanged if it has no `last`.

    While a holdout is locked, the N origins precede it and its own follow. New data therefore does
    not shift the origins that models are developed on.
    """
    if not (origin_count := study.origins.last):
        return study
    archive, now = Archive(study, tables), pd.Timestamp.now(tz="UTC")
    end = min(now, get_end_of_day(study.origins.to, study.timezone)) if study.origins.to else now
    latest_period = find_latest_period(archive, now)
    origins = _list_covered_origins(
        archive, latest_period, min(end, locked_from - _SECOND) if locked_from else end
    )
    history = HistoryRequirement(archive)
    origins = [
        origin for origin in origins[-origin_count:] if not history.describe_shortfall(origin)
    ]
    if len(origins) < origin_count:
        raise InputError(_format_shortage_message(archive, origins, latest_period, locked_from))
    last = origins[-1]
    if locked_from and study.holdout:
        last = _list_covered_origins(archive, latest_period, end)[-1]
        # A holdout that states its end is not cut short where the data is still to come.
        holdout_end = None if study.origins.to else study.holdout.get_end(study.timezone)
        if holdout_end and last >= locked_from:
            last = max(last, holdout_end)
    return study.model_copy(update={"origins": study.origins.with_range(origins[0], last)})


def find_latest_period(archive: Archive, now: pd.Timestamp) -> int:
    """Return the last complete period that has a value."""
    periods = np.unique(archive.reported.get_labels(END_OF_TIME).periods)
    periods = periods[periods < archive.grid.locate_instant(now)]
    if not len(periods):
        raise InputError(
            f"{archive.study.format_config_location('origins')}: no whole period of "
            f"{archive.study.target} lies in the past. Check the dates."
        )
    return int(drop_trailing_outliers(periods)[-1])


def drop_trailing_outliers(periods: np.ndarray) -> np.ndarray:
    """Drop periods that lie far beyond the rest, since they do not mark the end of the data."""
    while len(periods) > 2 and periods[-1] - periods[-2] > periods[-2] - periods[0]:
        periods = periods[:-1]
    return periods


def _list_covered_origins(
    archive: Archive, latest_period: int, end: pd.Timestamp
) -> list[pd.Timestamp]:
    """Return the origins up to `end` whose horizon ends by `latest_period`: at least N, or all."""
    study, grid = archive.study, archive.grid
    assert study.origins.every and study.origins.last
    cadence = Cadence.from_text(study.origins.every)
    anchor = _get_anchor(cadence, grid)
    end = min(end, grid.get_start(latest_period + 1 - study.lead)).tz_convert(study.timezone)
    data_start = pd.Timestamp(archive.target.first_available_at, unit="us", tz="UTC").tz_convert(
        study.timezone
    )
    seconds, origins = cadence.compute_mean_interval(end) * study.origins.last, list[pd.Timestamp]()
    available_seconds = (end - data_start).total_seconds()
    while len(origins) < study.origins.last and available_seconds > 0:
        seconds = min(2 * seconds, available_seconds)
        first = end - pd.Timedelta(seconds=int(seconds))
        candidates = cadence.list_origins(anchor, first, end, MAX_TRAINING_ORIGINS)
        periods = grid.locate_instants(
            pd.DatetimeIndex(candidates, dtype=f"M8[us, {study.timezone}]")
        )
        ends = compute_horizon_ends(study, grid, periods)
        origins = [
            origin
            for origin, horizon_end in zip(candidates, ends, strict=True)
            if horizon_end <= latest_period + 1
        ]
        if seconds == available_seconds:
            break
    return origins


def _get_anchor(cadence: Cadence, grid: PeriodGrid) -> pd.Timestamp:
    """Return the time that `cadence` counts from: a period's first day for weeks and months."""
    epoch = to_zone(_EPOCH, grid.zone)
    is_aligned = cadence.step.unit == grid.step.unit and not grid.is_sub_daily
    return grid.get_start(grid.locate_instant(epoch)) if is_aligned else epoch


def _format_shortage_message(
    archive: Archive,
    origins: list[pd.Timestamp],
    latest_period: int,
    locked_from: pd.Timestamp | None,
) -> str:
    study = archive.study
    available = f"only {len(origins):,}, from {format_origin(origins[0])} on" if origins else "none"
    hint = f"Write `last: {len(origins)}`, or use" if origins else "Use"
    requirement = (
        "the history that `training.min` asks for"
        if HistoryRequirement(archive).minimums
        else "history"
    )
    return (
        f"{study.format_config_location('origins', 'last')}: of the {study.origins.last:,} "
        f'origins, every "{study.origins.every}", the data has room for {available}'
        f"{', before the holdout' if locked_from else ''}. An origin needs {requirement} that was "
        f"known before it, and values for its whole horizon; {study.target} ends on "
        f"{archive.grid.get_start(latest_period):%Y-%m-%d}. {hint} a shorter `every` or `horizon`, "
        "or more data."
    )
