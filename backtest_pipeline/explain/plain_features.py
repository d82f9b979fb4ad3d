"""Convert feature rows to readable names and to the units of the user's data."""

import calendar
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from backtest_pipeline.config.features import get_default_season
from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.features.lags import MIN_RELATIVE_CHANGE, RATIO_UNIT
from backtest_pipeline.features.rows import Feature
from backtest_pipeline.features.scaling import invert_log_ratio
from backtest_pipeline.reporting.text.feature_descriptions import describe_season

_SECONDS_PER_DAY = 86_400
_DISPLAY_NAMES = {
    "level": "recent level",
    "periods_ahead": "periods after the newest value",
    "last_year": "value a year before",
    "staleness": "age of the newest value, in periods",
    "day": "day of the month",
    "day_of_year": "day of the year",
    "week": "week of the year",
    "trend": "the date as a number",
    "holiday": "holidays",
    "holiday_name": "name of the holiday",
    "holiday_next": "holiday on the next day",
    "holiday_before": "holiday on the day before",
    "holiday_last_week": "holiday a week before",
    "holiday_coming": "holiday in the week after",
    "holiday_past": "holiday in the week before",
}
_REFERENCE_PERIODS = {
    "previous": "the period before",
    "next": "the period after",
    "newest": "the newest value's period",
    "lag": "the first lag's period",
}


def to_display_features(frequency: Duration, features: Mapping[str, Feature]) -> dict[str, Any]:
    """Return feature values by display name, without those that only scale other features."""
    return dict(
        _to_display_feature(frequency, name, features)
        for name, feature in features.items()
        if feature.kind != "reference" or name == "level"
    )


def _to_display_feature(
    frequency: Duration, name: str, features: Mapping[str, Feature]
) -> tuple[str, Any]:
    values = features[name].values
    if name.startswith(("function:", "latest:")):
        kind, _, label = name.partition(":")
        return f"{label}, {'from your function' if kind == 'function' else 'newest known'}", values
    if "." in name:  # a source's column
        column, _, reference = name.rpartition(" less ")
        is_change = column in features and reference in _REFERENCE_PERIODS
        return (
            f"{column}, change from {_REFERENCE_PERIODS[reference]}" if is_change else name,
            values,
        )
    if name in ("weekday", "month"):
        return name, np.array(calendar.day_abbr if name == "weekday" else calendar.month_abbr)[
            values
        ]
    if name == "year":
        return name, values.astype(int)
    if name == "zeros":
        return "share of recent values that are 0 or less", values
    if name == "revision":
        return "how values as young as the newest were later revised, %", _to_percent_change(values)
    if name.startswith("all_series_"):
        label = _describe_target_feature(frequency, name.removeprefix("all_series_"))
        return f"all series: {label} vs. level, %", _to_percent_change(values)
    if name == "last_year_change":
        last_year_values, unit = features["last_year"].values, features["unit"].values
        span = _format_duration(frequency, get_default_season(frequency)).removeprefix("1 ")
        return f"mean of the newest {span}, a year before", invert_log_ratio(
            -values, last_year_values, unit
        )
    if match := re.fullmatch(r"change_(\d+)_over_(\d+)", name):
        step, length = (_format_duration(frequency, count) for count in match.groups())
        change = (np.exp(values) - MIN_RELATIVE_CHANGE) * features["size"].values
        return f"usual change in {step}, over {length}", np.where(abs(change) < 1e-9, 0, change)
    if match := re.fullmatch(r"(\w+)_(sin|cos)", name):
        function_name = "sine" if match[2] == "sin" else "cosine"
        return f"{_DISPLAY_NAMES.get(match[1], match[1])} as a {function_name}", values
    return _DISPLAY_NAMES.get(name) or _describe_target_feature(frequency, name), values


def _to_percent_change(log_ratios: np.ndarray) -> np.ndarray:
    ones = np.ones(len(log_ratios))
    return 100 * (invert_log_ratio(log_ratios, ones, RATIO_UNIT * ones) - 1)


def _describe_target_feature(frequency: Duration, name: str) -> str:
    if match := re.fullmatch(r"lag_(\d+)x(\d+)", name):
        return (
            f"{_format_recency_rank(int(match[2]))} "
            f"value{describe_season(frequency, int(match[1]))}"
        )
    if match := re.fullmatch(r"seasonal_mean_(\d+)x(\d+)", name):
        return f"mean of {match[2]} values{describe_season(frequency, int(match[1]))}"
    if match := re.fullmatch(r"(?:(\d+)_back_|(last_year_))?mean_(\d+)", name):
        offset = (
            _format_duration(frequency, match[1]) if match[1] else "a year" if match[2] else None
        )
        span = _format_duration(frequency, match[3]).removeprefix("1 ")
        return f"mean of the newest {span}{f', {offset} before' if offset else ''}"
    return name


def _format_duration(frequency: Duration, periods: int | str) -> str:
    length = frequency * int(periods)
    if length.unit == "second" and length.count % _SECONDS_PER_DAY == 0:
        length = Duration(length.count // _SECONDS_PER_DAY, "day")
    return str(length)


def _format_recency_rank(n: int) -> str:
    suffix = "th" if n % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
    return "newest" if n == 1 else f"{n}{suffix} newest"
