"""The plausible range of each series, estimated from its history."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backtest_pipeline.history.labels import Labels
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.ingest.table.versions import VersionedTable

# Chosen to give no warning at 410 origins of seven real data sets, among them flu seasons, counters
# with outages, promotions and intermittent parts. Other data may give rare false alarms.
_MIN_HISTORY = 400  # periods
_RECENT_ORIGINS = 4  # a level that lasts longer counts as normal
_PEAK_RANK = 3  # a value seen only twice is still an outlier
_JUMP_FACTOR, _MAX_JUMP_FACTOR = 3, 30  # times the peak
_MIN_NONZERO_COUNT = 30  # fewer nonzero values cannot show a series' variability
_EXTREME_FACTOR = 5  # times the limit
_LOW_QUANTILE, _COLLAPSE_FACTOR = 0.05, 4
_CHUNK_CELLS = 500_000


class ValueRange:
    """Limits on the absolute values of each series. A series with only zeros has no limit.

    `peak` starts at the third largest magnitude that is not recent, and rises through the larger
    ones until the ratio between two exceeds the jump factor, so a mistyped value cannot raise its
    own limit. The jump factor grows with the ratio of high values to the median, in that series or
    in most series.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, study = snapshot, snapshot.study
        recent = _RECENT_ORIGINS * max(
            round(study.origins.mean_interval_seconds / study.frequency.seconds), 1
        )
        length = max(_MIN_HISTORY, 4 * recent, 3 * study.season_length)
        self.labels = snapshot.reported.select_latest(length)
        series = self.labels.present_series
        chunks = np.array_split(series, len(series) * length // _CHUNK_CELLS + 1)
        statistics = zip(
            *(_compute_statistics(self.labels, chunk, length, recent) for chunk in chunks),
            strict=True,
        )
        floor, median, high, count, largest = map(np.concatenate, statistics)

        jump = pd.Series(np.minimum(_JUMP_FACTOR * high / median, _MAX_JUMP_FACTOR))
        jump = (
            jump.clip(lower=jump.median())
            .mask(count < _MIN_NONZERO_COUNT, _MAX_JUMP_FACTOR)
            .to_numpy()
        )
        peak = high
        for magnitude in largest.T:
            peak = np.where((magnitude > peak) & (magnitude <= peak * jump), magnitude, peak)
        names = snapshot.series[series]
        self.floor, self.peak = pd.Series(floor, names), pd.Series(peak, names)
        self.limit = self.peak * jump

    def select_above_limit(self, magnitudes: pd.Series) -> pd.Series:
        """Return the `magnitudes`, indexed by series, that exceed `limit`."""
        return magnitudes[magnitudes > self.limit.reindex(magnitudes.index)]

    def select_extreme(self, magnitudes: pd.Series) -> pd.Series:
        """Return the `magnitudes` that exceed `limit` by so much that they must be errors."""
        return magnitudes[magnitudes > _EXTREME_FACTOR * self.limit.reindex(magnitudes.index)]

    def select_below_floor(self, magnitudes: pd.Series) -> pd.Series:
        """Return the `magnitudes` below `floor`, which is NaN for series that often near zero."""
        return magnitudes[magnitudes < self.floor.reindex(magnitudes.index)]

    def select_wrong_sign(self, minimums: pd.Series) -> pd.Series:
        """Return the `minimums` that are far below zero, in series that were never negative."""
        signed_series = self._snapshot.series[self.labels.series[self.labels.values < 0]]
        is_far_below_zero = minimums < -self.peak.reindex(minimums.index) / _COLLAPSE_FACTOR
        return minimums[is_far_below_zero & ~minimums.index.isin(signed_series)]

    def drop_outliers(self, target: SourceTable) -> SourceTable:
        study = self._snapshot.study
        bounds = VersionedTable(study.sources[study.target_source], target).bounds
        limits = np.repeat(self.limit.reindex(self._snapshot.series).to_numpy(), np.diff(bounds))
        outliers = target.frame[study.target_column].abs().to_numpy() > limits
        return replace(target, frame=target.frame[~outliers].reset_index(drop=True))


def _compute_statistics(
    labels: Labels, series: np.ndarray, length: int, recent: int
) -> list[np.ndarray]:
    """Return each series' floor, and four statistics of its nonzero magnitudes.

    They are the median, the initial peak, the count, and the largest few in ascending order.
    """
    window = labels.get_series_window(series)
    indices = window.end[:, None] - 1 - np.arange(length)
    indices[indices < window.start[:, None]] = -1
    magnitudes = np.abs(labels.get_cells(indices.ravel())[0]).reshape(indices.shape)  # latest first
    above_zero = np.where(magnitudes > 0, magnitudes, np.nan)
    older_magnitudes, old_above_zero, all_above_zero = map(
        _sort_descending, (magnitudes[:, recent:], above_zero[:, recent:], above_zero)
    )
    low, median = (
        _compute_row_quantile(older_magnitudes, _LOW_QUANTILE),
        _compute_row_quantile(all_above_zero, 0.5),
    )
    # Series such as wind and flu fall to zero naturally, and get no floor.
    floor = np.where(
        low > _compute_row_quantile(older_magnitudes, 0.5) / _COLLAPSE_FACTOR,
        low / _COLLAPSE_FACTOR,
        np.nan,
    )
    high = np.fmax(median, old_above_zero[:, _PEAK_RANK - 1])
    largest = all_above_zero[:, recent + _PEAK_RANK :: -1].copy()
    return [floor, median, high, np.isfinite(all_above_zero).sum(axis=1), largest]


def _sort_descending(magnitudes: np.ndarray) -> np.ndarray:
    """Return each row in descending order, with NaN last."""
    return -np.sort(-magnitudes, axis=1)


def _compute_row_quantile(descending: np.ndarray, level: float) -> np.ndarray:
    """Return each row's quantile at `level`, rounded down, faster than `np.nanquantile`."""
    last = np.maximum(np.isfinite(descending).sum(axis=1) - 1, 0)
    return descending[np.arange(len(descending)), np.ceil((1 - level) * last).astype(int)]
