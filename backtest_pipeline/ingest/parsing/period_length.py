"""Infer the period length of a source from its dates."""

from collections.abc import Callable

import numpy as np

from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.ingest.parsing.dates import DAY

_SECONDS_PER_DAY = 86_400
_CALENDAR_STEPS = [Duration(n, "day") for n in (7, 14, 28)] + [
    Duration(n, "month") for n in (1, 2, 3, 6, 12)
]


class AmbiguousStepError(Exception):
    """The dates fit more than one step. `args` holds the most likely ones."""


def to_seconds(times: np.ndarray) -> np.ndarray:
    return times.astype("M8[s]").view("int64")


def is_all_midnights(times: np.ndarray) -> bool:
    return bool((times == times.astype("M8[D]")).all())


def is_all_month_ends(dates: np.ndarray) -> bool:
    return _is_all_month_starts(dates.astype("M8[D]") + np.timedelta64(1, "D"))


def is_retail_calendar(dates: np.ndarray) -> bool:
    gaps = np.diff(np.unique(dates.astype("M8[D]"))).astype(int)
    return len(gaps) > 2 and bool(np.isin(gaps, (28, 35, 42)).all()) and gaps.max() > 28


def _is_all_month_starts(dates: np.ndarray) -> bool:
    return bool((dates == dates.astype("M8[M]")).all())


def infer_step(
    times: np.ndarray,
    in_days: bool,
    frequency: Duration,
    series_gaps: Callable[[], np.ndarray],
    sparse: bool,
) -> Duration:
    """Return `frequency`, unless the sorted, distinct `times` clearly have another step.

    `series_gaps` returns the seconds between consecutive dates within each series. `sparse` means
    that the source declares a value for periods without a row.
    """
    gaps = np.diff(to_seconds(times))
    default_step = DAY if in_days and frequency.unit == "second" else frequency
    if not len(gaps) and (in_days or default_step.unit == "second"):
        return default_step
    if not _is_aligned(times, default_step, in_days) and not (in_days and _is_monthly(times)):
        return _infer_unaligned_step(gaps, in_days, default_step)
    if np.median(gaps) < 1.5 * default_step.seconds:
        return default_step
    return _infer_coarser_step(times, series_gaps(), in_days, default_step, sparse)


def _is_aligned(times: np.ndarray, step: Duration, in_days: bool) -> bool:
    if step.unit != "second" and not in_days:
        return False
    if step.unit != "month":
        return not (np.diff(to_seconds(times)) % step.seconds).any()
    return (
        _is_monthly(times) and not (np.diff(times.astype("M8[M]").view("int64")) % step.count).any()
    )


def _is_monthly(dates: np.ndarray) -> bool:
    """Return whether all `dates` fall on the same day of the month, or on month ends."""
    return is_all_month_ends(dates) or len(np.unique(dates - dates.astype("M8[M]"))) == 1


def _infer_unaligned_step(gaps: np.ndarray, in_days: bool, default_step: Duration) -> Duration:
    """Return the step of dates that are not aligned with the study's grid."""
    gap_gcd = int(np.gcd.reduce(gaps)) if len(gaps) else 0
    is_regular = len(gaps) > 0 and np.mean(gaps == gap_gcd) >= 0.5
    if in_days:
        if is_regular and gap_gcd % (7 * _SECONDS_PER_DAY) == 0:
            return Duration(gap_gcd // _SECONDS_PER_DAY, "day")
        if (
            len(gaps) >= 4
            and np.median(gaps) > 6 * _SECONDS_PER_DAY
            and np.mean(_flag_similar_gaps(gaps, np.median(gaps))) >= 0.8
        ):
            raise AmbiguousStepError(DAY, default_step)
        return DAY
    if not is_regular or not 0 < gap_gcd < _SECONDS_PER_DAY:
        raise AmbiguousStepError(Duration(3600, "second"), DAY)
    return Duration(gap_gcd, "second")


def _flag_similar_gaps(gaps: np.ndarray, length: float) -> np.ndarray:
    return np.abs(gaps - length) <= 0.15 * length


def _infer_coarser_step(
    times: np.ndarray, gaps: np.ndarray, in_days: bool, default_step: Duration, sparse: bool
) -> Duration:
    """Return a step longer than `default_step` if the dates are regular, else `default_step`.

    This distinguishes a weekly price, with a row every week, from promotions on some Mondays.
    """
    if not len(gaps):
        return default_step
    median_gap = float(np.quantile(gaps, 0.5, method="lower"))
    steps = _CALENDAR_STEPS if in_days else [Duration(int(median_gap), "second")]
    steps = [
        s
        for s in steps
        if abs(median_gap / s.seconds - 1) <= 0.1 and s.seconds > default_step.seconds
    ]
    if not steps or (
        not in_days and (median_gap >= _SECONDS_PER_DAY or _SECONDS_PER_DAY % median_gap)
    ):
        return default_step
    step = next((s for s in reversed(steps) if _is_aligned(times, s, in_days)), steps[-1])
    is_aligned, regularity = (
        _is_aligned(times, step, in_days),
        np.mean(_flag_similar_gaps(gaps, step.seconds)),
    )
    if sparse:
        is_ambiguous = is_aligned and regularity >= 0.9 and len(gaps) >= 8
    elif is_aligned and regularity >= 0.85 and len(times) >= (3 if step.unit == "month" else 5):
        return step
    else:
        is_ambiguous = regularity >= 0.6 and (is_aligned or len(gaps) >= 4)
        is_ambiguous |= is_aligned and step.unit == "month"
    if is_ambiguous:
        raise AmbiguousStepError(default_step, step)
    return default_step
