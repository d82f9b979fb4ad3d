"""Slices that are computed from the scored rows. Each assigns a label to every row."""

from calendar import day_name, month_name
from collections.abc import Callable

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.evaluation.releases import label_release_periods
from backtest_pipeline.evaluation.slicing.levels import SUM_SLICES

TAIL_SHARE = 0.05
MIN_HISTORY = 13
MAX_LEVELS = 4


def _flag_peaks(rows: pd.DataFrame, study: Study) -> np.ndarray:
    # Overlapping horizons repeat a period, which still counts once.
    actuals = rows.drop_duplicates(["series", "event_time"]).groupby("series", observed=False)
    series, actual = rows["series"].cat.codes.to_numpy(), rows["actual"].to_numpy()
    threshold = actuals["actual"].quantile(0.9).to_numpy()[series]
    # In a series that is nearly always zero, the zeros are not peaks.
    return (actual >= threshold) & (actual > actuals["actual"].min().to_numpy()[series])


def _flag_low_volume(rows: pd.DataFrame, study: Study) -> np.ndarray:
    volume = rows["actual"].abs().groupby(rows["series"], observed=False).mean()
    low = (volume <= volume.quantile(0.25)) & (volume < volume.max())
    return low.to_numpy()[rows["series"].cat.codes.to_numpy()]


def _flag_new_series(rows: pd.DataFrame, study: Study) -> np.ndarray:
    max_history = rows.groupby("origin")["history"].transform("max")
    has_short_history = rows["history"] < max(4 * study.season_length, MIN_HISTORY)
    return (has_short_history & (rows["history"] < max_history / 2)).to_numpy()


def _label_weekdays(rows: pd.DataFrame, study: Study) -> pd.Categorical:
    return pd.Categorical.from_codes(rows["event_time"].dt.day_of_week, list(day_name))


def _label_months(rows: pd.DataFrame, study: Study) -> pd.Categorical:
    return pd.Categorical.from_codes(rows["event_time"].dt.month - 1, list(month_name)[1:])


LABEL_FUNCTIONS: dict[str, Callable[[pd.DataFrame, Study], object]] = {
    "peak": _flag_peaks,
    "low_volume": _flag_low_volume,
    "new_series": _flag_new_series,
    "hour": lambda rows, study: rows["event_time"].dt.hour,
    "weekday": _label_weekdays,
    "month": _label_months,
    "release": label_release_periods,
}
ROW_KEYS = ["origin", "series", "horizon"]
SLICES = ("model", *ROW_KEYS, "event_time", "group", "holiday", *LABEL_FUNCTIONS, *SUM_SLICES)


def label_covariate(values: pd.Series) -> pd.Categorical:
    """Label numbers as low, usual or high. Text and low-cardinality values label themselves."""
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > MAX_LEVELS:
        numbers = values.astype(float)
        low, median, high = numbers.quantile([TAIL_SHARE, 0.5, 1 - TAIL_SHARE])
        # A tail that is one common value, such as no rain, is not unusual.
        is_low, is_high = _flag_tail(-numbers, -low, -median), _flag_tail(numbers, high, median)
        codes = np.select([numbers.isna(), is_low, is_high], [3, 0, 2], 1)
        return pd.Categorical.from_codes(codes, ["low", "usual", "high", "unknown"])
    codes, levels = pd.factorize(values, sort=True)
    names = [f"{level:g}" if isinstance(level, float) else str(level) for level in levels]
    return pd.Categorical(np.array([*names, "unknown"], dtype=object)[codes])


def _flag_tail(numbers: pd.Series, threshold: float, median: float) -> pd.Series:
    is_in_tail = numbers >= threshold
    return (
        is_in_tail
        if threshold > median and is_in_tail.mean() <= 2 * TAIL_SHARE
        else numbers > threshold
    )
