"""Series that have stopped reporting."""

import numpy as np

from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.history.snapshot import Snapshot

_INACTIVE_SECONDS, _INACTIVE_PERIODS = 28 * 86_400, 6


def is_inactive(
    snapshot: Snapshot, series: np.ndarray, threshold: Duration | None = None
) -> np.ndarray:
    """Return a mask of the `series` that have stopped reporting. Each must have a label.

    The lag is measured from the latest label of any series, so an outage marks none as inactive.
    """
    labels = snapshot.reported
    latest_periods = labels.latest_periods[labels.present_series.searchsorted(series)]
    # Ignore future dates (typos or bookings), which would make the other series look late.
    latest_past_periods = labels.get_periods(
        labels.find_at_or_before(labels.present_series, snapshot.period)
    )
    return latest_past_periods.max() - latest_periods > count_inactivity_periods(
        snapshot.study.frequency, threshold
    )


def count_inactivity_periods(frequency: Duration, threshold: Duration | None = None) -> float:
    """Return how many periods a series may lag behind the others and still be active."""
    step = frequency.seconds
    return (
        threshold.seconds if threshold else max(_INACTIVE_SECONDS, _INACTIVE_PERIODS * step)
    ) / step
