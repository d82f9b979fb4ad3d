"""Choose the origin of an on-demand forecast, and the origins on which it is calibrated."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import Origins, format_origin
from backtest_pipeline.config.timing.periods import to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.table.derived import compute_period_ends, get_fill_values
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT

BEFORE_HOLDOUT_REASON = "the last before the locked holdout"

_SECOND = pd.Timedelta(seconds=1)
_WEEK_SECONDS = 7 * 86_400


def choose_origin(
    archive: Archive, at: pd.Timestamp | None, now: pd.Timestamp
) -> tuple[pd.Timestamp, str]:
    """Return the origin and the reason for it. The study has a `holdout` only while locked."""
    study = archive.study
    now = now.tz_convert(study.timezone).ceil("s").as_unit("us")
    locked_from = study.holdout and study.holdout.get_start(study.timezone)
    if at is not None:
        _validate_requested_origin(archive, at, now, locked_from)
        return at, "as asked"
    if locked_from and locked_from <= now:
        if not (earlier := study.origins.list_until(locked_from - _SECOND, study.timezone)):
            raise InputError(
                f"{study.format_config_location('holdout')}: the holdout locks every origin."
            )
        return earlier[-1], BEFORE_HOLDOUT_REASON
    complete_at = find_data_complete_time(archive)
    if (now - complete_at).total_seconds() < _get_max_data_age(archive):
        return now, "now"
    return complete_at, "the first moment at which all the data was known"


def _validate_requested_origin(
    archive: Archive, at: pd.Timestamp, now: pd.Timestamp, locked_from: pd.Timestamp | None
) -> None:
    study = archive.study
    if at > now:
        raise InputError(
            f"{format_origin(at)} has not come yet, so nobody knows what will be known then. To "
            "forecast further ahead, raise `horizon` or `lead`."
        )
    if locked_from and at >= locked_from:
        raise InputError(
            f"{study.format_config_location('holdout')}: a forecast from {format_origin(at)} would "
            f"show the holdout, which is locked from {format_origin(locked_from)}. Choose an "
            "earlier time, or first run `backtest holdout`."
        )
    if not len(archive.get_snapshot(at).labels):
        raise InputError(
            f"No value of {study.target} was known at {format_origin(at)}. Choose a later time."
        )


def find_data_complete_time(archive: Archive) -> pd.Timestamp:
    """Return the time just after the last target value, and all other rows of that period, arrived.

    Later rows of plans and calendars are ignored, so that the origin does not pass the data.
    """
    study, grid = archive.study, archive.grid
    source, table = study.sources[study.target_source], archive.tables[study.target_source]
    has_value = table.frame[study.target_column].notna()
    last = to_microseconds(table.frame[AVAILABLE_AT][has_value]).max()
    if source.is_event_log:  # an event's period has no label until it ends
        latest = grid.to_periods(pd.DatetimeIndex([table.frame[source.time][has_value].max()]))
        last = max(last, compute_period_ends(grid, latest)[0])
    (end,) = compute_period_ends(
        grid, grid.locate_instants(pd.DatetimeIndex(np.array([last]), dtype="M8[us, UTC]"))
    )
    for other_table in archive.tables.values():
        available_at = to_microseconds(other_table.frame[AVAILABLE_AT])
        last = available_at.max(where=available_at < end, initial=last)
    step = pd.Timedelta(minutes=1) if study.frequency.seconds > 60 else _SECOND
    instant = pd.Timestamp(last, unit="us", tz="UTC").floor(step) + step
    return instant.tz_convert(study.timezone).as_unit("us")


def has_zero_filled_target(archive: Archive) -> bool:
    """Return whether the periods after the target's last row are filled with zeros."""
    study, name = archive.study, archive.study.target_source
    filled = get_fill_values(study, name, archive.tables[name].frame)
    return study.target_column in filled and study.sources[name].assumption is not None


def _get_max_data_age(archive: Archive) -> float:
    """Return the age in seconds at which data counts as stale."""
    study, step = archive.study, archive.study.frequency.seconds
    return (
        step
        if has_zero_filled_target(archive)
        else min(step * study.horizon, max(step, _WEEK_SECONDS))
    )


def extend_study_to_origin(study: Study, origin: pd.Timestamp) -> Study:
    """Return `study` with origins that include `origin`.

    On the study's cadence, the forecast equals the backtest's. Any other `origin` becomes the only
    one, and is trained and calibrated on similar times.
    """
    origins, zone = study.origins, study.timezone
    if origins.from_ is None:
        is_on_cadence = origin in origins.list_until(origin, zone)
    else:
        is_on_cadence = origin >= to_zone(
            origins.from_, zone
        ) and origin in origins.list_scheduled_times(origin, origin, zone)
    origins = origins.model_copy(update={"to": None}) if is_on_cadence else Origins(at=(origin,))
    return study.model_copy(update={"origins": origins, "keep": False})
