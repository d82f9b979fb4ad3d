"""The decorator for functions that take and return frames of unique_id, ds and y."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

_OFFSET_OPTION = "infer_freq_returns_offset"


@dataclass(frozen=True)
class NixtlaLayout:
    per_series: bool
    level: float | None
    covariates: tuple[str, ...] | bool | None  # None: all if the function takes `X_df`


@dataclass(frozen=True)
class NixtlaArguments:
    """What one call may receive."""

    df: pd.DataFrame
    h: int
    future: pd.DataFrame
    X_df: pd.DataFrame | None


def nixtla_layout(
    function: Callable | None = None,
    *,
    per_series: bool = False,
    level: float | None = None,
    covariates: Sequence[str] | bool | None = None,
) -> Any:
    """Makes a model of a function that calls statsforecast, mlforecast, Prophet or the like.

    The function gets `df`: the known values as unique_id, ds and y, with gaps inside a series
    interpolated. By name it may ask for `h`, the steps from the stalest series' end to the last
    horizon; `freq`; `future`, the unique_id and ds that are due; and `X_df`, the covariates for
    the `h` steps after each series' end. It returns the library's own frame. Columns such as
    AutoETS-lo-80 become its quantiles.

    Args:
        per_series: call it once for each series.
        level: the percentage between Prophet's yhat_lower and yhat_upper, to use them.
        covariates: the "source.column" names to add to `df`, `future` and `X_df`, as known at the
            origin. True selects every numeric column that is known for a forecast period, and is
            the default for a function that takes `X_df`.
    """
    names = [covariates] if isinstance(covariates, str) else covariates
    layout = NixtlaLayout(
        per_series, level, names if names is None or isinstance(names, bool) else tuple(names)
    )

    def set_layout(function: Callable) -> Callable:
        function.nixtla_layout = layout  # type: ignore[attr-defined]
        return function

    return set_layout if function is None else set_layout(function)


def get_layout(function: Callable) -> NixtlaLayout | None:
    while isinstance(function, partial) and not hasattr(function, "nixtla_layout"):
        function = function.func
    return getattr(function, "nixtla_layout", None)


def infer_frequency(dates: pd.DatetimeIndex, business_days: bool) -> Any:
    """Return the frequency of `dates`, under the name that this version of pandas has for it."""
    # pandas 3.1 warns unless this option is set, and earlier releases do not have it.
    has_option = hasattr(getattr(pd.options, "future", None), _OFFSET_OPTION)
    with pd.option_context(f"future.{_OFFSET_OPTION}", False) if has_option else nullcontext():
        name = dates.inferred_freq
    if name or not business_days:
        return name
    holidays = pd.bdate_range(dates[0], dates[-1]).difference(dates)
    return pd.offsets.CustomBusinessDay(holidays=list(holidays))
