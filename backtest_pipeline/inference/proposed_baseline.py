"""The baseline of a first study: the last value or the seasonal naive, whichever has less error."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import count_periods_per_year, get_default_season
from backtest_pipeline.config.timing.origins import Origins, get_default_cadence
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.labels import NO_PERIOD
from backtest_pipeline.inference.infer_columns import SettingsDict

_TRIAL_ORIGIN_COUNT = 26
_LAST_VALUE = {"last_value": {"seasonal_naive": 1}}


def choose_baseline(archive: Archive, first_origin: pd.Timestamp) -> SettingsDict:
    """Return the baseline's settings, chosen on data before `first_origin` to avoid selection
    bias.
    """
    frequency = archive.study.frequency
    season, name = get_default_season(frequency), "last_week"
    if frequency.unit == "second":
        name = "yesterday"
    elif frequency.seconds >= 7 * 86_400:
        season, name = count_periods_per_year(frequency), "last_year"
    if season == 1:
        return _LAST_VALUE
    errors = _compute_naive_errors(archive, first_origin, season)
    is_seasonal = (
        errors[1].sum() <= errors[0].sum() if errors.size else get_default_season(frequency) > 1
    )
    return {name: {"seasonal_naive": season}} if is_seasonal else _LAST_VALUE


def _compute_naive_errors(archive: Archive, origin: pd.Timestamp, season: int) -> np.ndarray:
    """Return the absolute errors of the last value and the seasonal naive, where both have
    forecasts.
    """
    study, snapshot = archive.study, archive.get_snapshot(origin)
    origins = study.origins
    if not origins.every:
        origins = Origins.model_validate(
            {"every": get_default_cadence(study.frequency), "from": origin}
        )
    since = origin - pd.Timedelta(
        seconds=min(_TRIAL_ORIGIN_COUNT * origins.mean_interval_seconds, 30 * 365 * 86_400)
    )
    earlier_origins = pd.DatetimeIndex(origins.list_scheduled_times(since, origin, study.timezone))
    periods = (
        archive.grid.locate_instants(earlier_origins) if len(earlier_origins) else np.arange(0)
    )
    lookback = snapshot.staleness + 2 * season
    labels = snapshot.labels.select_periods(
        periods.min(initial=snapshot.period) - lookback, snapshot.period
    )
    due_rows, errors = Rows.from_snapshot(snapshot), [np.empty((2, 0))]
    for period in periods:
        target_periods = due_rows.periods + (period - snapshot.period)
        known_labels = labels.select_periods(NO_PERIOD, int(period) - snapshot.staleness)
        actuals = labels.get_cells(labels.find_positions(due_rows.series, target_periods))[0]
        forecasts = [
            known_labels.get_cells(
                known_labels.find_seasonal_lag(due_rows.series, target_periods, lag)
            )[0]
            for lag in (1, season)
        ]
        errors.append(np.abs(np.array(forecasts) - actuals))
    all_errors = np.hstack(errors)
    return all_errors[:, ~np.isnan(all_errors).any(axis=0)]
