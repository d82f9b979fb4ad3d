"""The horizon and origins of a first study, sized so that it runs quickly."""

from math import ceil

import numpy as np
import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration
from backtest_pipeline.config.timing.origins import Cadence, Origins, get_end_of_day
from backtest_pipeline.engine.last_origins import drop_trailing_outliers
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.comparison import compute_min_origins
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.inference.infer_columns import SettingsDict
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.ingest.table.versions import END_OF_TIME

_DEFAULT_ORIGIN_COUNT = 10
_SECOND = pd.Timedelta(seconds=1)
_DAY = Duration(1, "day")


def count_required_origins(frequency: Duration, horizon: int, spacing: float) -> int:
    """Return the origins needed for a significance test, which are more if horizons overlap."""
    calendar_factor = 7 / 5 if frequency == BUSINESS_DAY else 1
    # Subtract a tolerance, since month lengths and cron spacings are only averages.
    return compute_min_origins(
        max(1, ceil(horizon * frequency.seconds * calendar_factor / spacing - 0.05))
    )


def propose_schedule(archive: Archive, stated: SettingsDict, now: pd.Timestamp) -> SettingsDict:
    """Return the settings `horizon` and `origins`."""
    grid, frequency = archive.grid, archive.study.frequency
    periods = archive.labels.get_labels(END_OF_TIME).periods
    periods = periods[periods < grid.locate_instant(now)]
    distinct = np.unique(periods)
    if not len(distinct):
        raise InputError("No whole period with a value lies in the past. Check the dates.")
    horizon = stated.get("horizon") or max(
        1, min(_get_default_horizon(frequency), len(distinct) // 6)
    )
    # A stated horizon may be a duration, which the study has converted to periods.
    horizon_periods = archive.study.horizon if stated.get("horizon") else horizon
    origins = {"every": stated["every"]} | {
        key: stated[key] for key in ("from", "to") if key in stated
    }
    if "origins" in stated:
        origins = stated["origins"]
    elif len(origins) < 3:
        origins = _select_latest_origins(archive, origins, distinct, horizon_periods, now)
    return {"horizon": horizon, "origins": origins}


def _get_default_horizon(frequency: Duration) -> int:
    if frequency.unit == "month":
        return {1: 3, 3: 2}.get(frequency.count, 1)
    if frequency.unit == "second":
        return _DAY.seconds // frequency.seconds
    return {_DAY: 7, BUSINESS_DAY: 5}.get(frequency, 4)


def _select_latest_origins(
    archive: Archive, stated: SettingsDict, periods: np.ndarray, horizon: int, now: pd.Timestamp
) -> SettingsDict:
    """Return the settings for the latest origins whose whole horizon has values.

    Half of the history precedes them, or a quarter if only that leaves enough origins.
    """
    grid, zone = archive.grid, archive.study.timezone
    configured = archive.study.origins
    if configured.to:
        now = min(now, get_end_of_day(configured.to, zone))
    periods = periods[: max(1, np.searchsorted(periods, grid.locate_instant(now) + horizon))]
    periods = drop_trailing_outliers(periods)
    rows = archive.target.frame
    available_at = rows[AVAILABLE_AT][rows[archive.study.target_column].notna()]
    first_available_at, last_available_at = available_at.agg(["min", "max"]).dt.tz_convert(zone)
    last_covered_origin = grid.get_start(periods[-1] - horizon + 2) - _SECOND
    last = min(now, last_covered_origin, last_available_at).tz_convert(zone)
    middle = grid.get_start(periods[len(periods) // 2])
    cadence = Origins.model_validate({"from": str(middle.date())} | stated | {"to": None})
    first = to_zone(configured.from_, zone) if configured.from_ and "from" in stated else middle
    spacing = pd.Timedelta(seconds=Cadence.from_text(stated["every"]).compute_mean_interval(last))
    required_origin_count = count_required_origins(grid.step, horizon, spacing.total_seconds())
    target_count = max(_DEFAULT_ORIGIN_COUNT, required_origin_count)

    def list_origins_since(start: pd.Timestamp) -> list[pd.Timestamp]:
        start = max(start, first_available_at + _SECOND, last - 2 * target_count * spacing)
        return cadence.list_scheduled_times(start, last, zone)[-target_count:]

    origins = list_origins_since(first)
    if len(origins) < required_origin_count and "from" not in stated:
        extended = list_origins_since(grid.get_start(periods[len(periods) // 4]))
        origins = (
            extended[-required_origin_count:] if len(extended) >= required_origin_count else origins
        )
    if not origins:
        raise InputError(
            f'No origin "{stated["every"]}" has both known history before it and values after it. '
            f"The data has {len(periods):,} periods, up to {grid.get_start(periods[-1]):%Y-%m-%d}, "
            f"and the first became known on {first_available_at:%Y-%m-%d}. Bring more "
            "history, or state a shorter `horizon` or another `every`. If its times only say "
            "when the file was exported, state `available_after` in their place."
        )
    days = {"from": f"{origins[0]:%Y-%m-%d}", "to": f"{origins[-1]:%Y-%m-%d}"}
    return {"every": stated["every"]} | days | stated
