"""A fold's labels in the array layout of the statistical methods."""

from dataclasses import dataclass

import numpy as np

from backtest_pipeline.features.rows import Rows
from backtest_pipeline.history.labels import NO_PERIOD, Labels
from backtest_pipeline.ingest.table.ranges import expand_range_indices, expand_ranges
from backtest_pipeline.models.statistical.smoothing import MAX_PERIODS

_SEASONS = 8  # seasons used to estimate the indices of a long season


@dataclass(frozen=True, eq=False)
class RecentLabels:
    values: np.ndarray  # (series, period), each series ending at its latest label
    steps_ahead: np.ndarray  # (series, horizon): periods after that label

    @classmethod
    def from_rows(
        cls, labels: Labels, rows: Rows, season: int, since: int = NO_PERIOD
    ) -> RecentLabels:
        """Build for `rows`, with the same horizons for each series, as from `Rows.from_product`.

        A method's flattened result aligns with `rows`. A series' latest label is included even if
        it precedes `since`.
        """
        series = np.unique(rows.series)
        periods = rows.periods.reshape(len(series), -1)
        # Under a negative `lead`, periods that are to be forecast may have first reports.
        latest = labels.find_at_or_before(series, periods[:, 0] - 1)
        latest = np.where(latest < 0, labels.get_series_window(series).start, latest)
        return cls.from_last_periods(
            labels, series, labels.get_periods(latest), periods, season, since
        )

    @classmethod
    def from_last_periods(
        cls,
        labels: Labels,
        series: np.ndarray,
        last: np.ndarray,
        periods: np.ndarray,
        season: int,
        since: int = NO_PERIOD,
    ) -> RecentLabels:
        """Build from the labels up to `last`, to forecast its `periods`. Series may repeat."""
        length = np.clip(last - since + 1, 1, max(MAX_PERIODS, _SEASONS * season))
        window = labels.get_window(series, last, length)
        row_indices, positions = (
            expand(window.start, window.end) for expand in (expand_range_indices, expand_ranges)
        )
        past = labels.get_periods(positions)
        # A skipped hour is a gap, and a repeated hour is one slot.
        if clock := labels.get_local_clock(season):
            past, last, periods = (
                clock.to_slots(past),
                clock.get_max_slots(last),
                clock.to_slots(periods),
            )
        offsets = last[row_indices] - past
        values = np.full((len(series), offsets.max(initial=0) + 1), np.nan)
        values[row_indices, -1 - offsets] = labels.get_cells(positions)[0]
        # Extrapolate a stale series' trend for no longer than it was observed.
        skipped = np.maximum(periods[:, 0] - last - window.count, 0) // season * season
        return cls(values, np.maximum(periods - (last + skipped)[:, None], 1))
