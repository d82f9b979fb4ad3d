"""Sample a fold's training rows without enumerating them (bottom-k sampling).

Each row has a hash that depends only on its series name, origin and horizon, and the rows with the
lowest hashes are selected. The sample is thus identical in every process, and mostly unchanged at
the next origin.
"""

from collections.abc import Iterator
from functools import cached_property
from math import ceil, floor, log2

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.timing.horizon import compute_horizon_ends
from backtest_pipeline.features.calendar import count_holidays
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.ingest.table.factorization import get_code_dtype
from backtest_pipeline.ingest.table.ranges import expand_range_indices, expand_ranges

_HASH_RANGE = 1 << 40
# In a sample, `all_series` features are estimated from a panel: a subset of the series.
_MIN_PANEL_SERIES = 32
_PANEL_ROWS = 6  # panel rows per sampled row, if that gives a larger panel
_MAX_STEPS = 10_000  # a large sample may exceed this
_RARE_SHARE = 0.1  # a category below this share is rare, and may fill this share of the sample
_MAX_TOTAL_RARE_SHARE = 0.4
_MODE_SAMPLE_ROWS = 2000  # rows used to find a column's mode


def hash_integers(numbers: np.ndarray) -> np.ndarray:
    return (pd.util.hash_array(numbers) % _HASH_RANGE).astype(np.int64)


def select_lowest_hashes(
    series: np.ndarray, hashes: np.ndarray, offsets: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (offset index, series) pairs whose hash plus offset is in the lowest `share`.

    The sum is taken modulo `_HASH_RANGE`.
    """
    order = np.argsort(hashes, kind="stable")
    wrapped_hashes, range_starts = (
        np.append(hashes[order], hashes[order] + _HASH_RANGE),
        -offsets % _HASH_RANGE,
    )
    ranges = (
        wrapped_hashes.searchsorted(range_starts),
        wrapped_hashes.searchsorted(range_starts + int(share * _HASH_RANGE)),
    )
    return expand_range_indices(*ranges), series[order].take(expand_ranges(*ranges), mode="wrap")


class Sampler:
    """Samples rows. A *step* is one horizon of one training origin, and a row is a series at a
    step.

    Rows are identified by integer keys, which sort by series, origin and horizon.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        training_batch: SnapshotBatch,
        labels: Labels,
        config: Features | None,
    ) -> None:
        """`config`, from `expand_all_columns`, defines the rare rows. With None, no row is rare."""
        self._snapshot, self._training_batch, self._labels, self._config = (
            snapshot,
            training_batch,
            labels,
            config,
        )
        study, self._hashes = training_batch.study, hash_integers(snapshot.series_hashes)
        self._origin_index, horizon_index = np.divmod(
            np.arange(len(training_batch) * study.horizon), study.horizon
        )
        self._horizons, self._periods = (
            horizon_index + 1,
            training_batch.periods[self._origin_index] + study.lead + horizon_index,
        )
        self._offsets = hash_integers(
            hash_integers(training_batch.ticks)[self._origin_index] + horizon_index
        )
        is_due = (
            self._periods
            < compute_horizon_ends(study, training_batch.grid, training_batch.periods)[
                self._origin_index
            ]
        )
        counts = labels.count_by_period(self._periods) * is_due
        self._steps, self.max_row_count = np.flatnonzero(counts), int(counts.sum())
        self._series_per_step = self.max_row_count / max(len(self._steps), 1)
        self._earliest_periods = np.zeros(len(self._hashes), dtype=np.int64)
        self._earliest_periods[snapshot.labels.present_series] = snapshot.labels.earliest_periods

    def decode_keys(self, keys: np.ndarray) -> tuple[np.ndarray, Rows]:
        """Return the origin index of each of `keys`, and the rows."""
        series, steps = np.divmod(keys, max(len(self._origin_index), 1))
        return self._origin_index[steps], Rows(series, self._periods[steps], self._horizons[steps])

    def decode_keys_by_origin(self, keys: np.ndarray) -> tuple[np.ndarray, Rows]:
        """Like `decode_keys` for sorted `keys`, but ordered by origin, series and horizon."""
        # NumPy radix-sorts narrow integers.
        narrow_index = self._origin_index.astype(get_code_dtype(len(self._training_batch)))
        return self.decode_keys(
            keys[np.argsort(narrow_index.take(keys % len(narrow_index)), kind="stable")]
        )

    def compute_panel_share(self, limit: float) -> float:
        """Return the panel's share of the series: a power of two, so it rarely changes between
        folds.
        """
        panel = max(_MIN_PANEL_SERIES, _PANEL_ROWS * limit / len(self._steps))
        return 2.0 ** -floor(log2(max(self._series_per_step / panel, 1)))

    def get_panel_rows(self, keys: np.ndarray, share: float) -> Rows:
        """Return the panel's due rows at the steps of `keys`, whether or not they have labels."""
        steps, series = (
            np.unique(keys % len(self._origin_index)),
            self._snapshot.labels.present_series,
        )
        offsets = hash_integers(self._training_batch.ticks)[self._origin_index[steps]]
        position, series = select_lowest_hashes(series, self._hashes[series], offsets, share)
        is_due = self._is_due(series, steps[position])
        return self.decode_keys(
            np.sort(series[is_due] * len(self._origin_index) + steps[position[is_due]])
        )[1]

    def draw_keys(self, series: np.ndarray, limit: float) -> tuple[np.ndarray, bool]:
        """Return the keys of at most `limit` rows of `series`, and whether those are all their
        rows.
        """
        # `all_series` needs a panel at each step, so the steps of a long history are subsampled.
        max_steps = max(
            _MAX_STEPS,
            _PANEL_ROWS
            * limit
            / max(min(self._series_per_step, len(series), _MIN_PANEL_SERIES), 1),
        )
        steps = self._steps
        if len(steps) > max_steps:
            steps = steps[
                hash_integers(self._offsets[steps]) < max_steps / len(steps) * _HASH_RANGE
            ]
        keys = self._draw_lowest(steps, series, limit + 1)
        if len(keys) <= limit and len(steps) == len(self._steps):
            return np.sort(keys), True
        rare_category_count = 2 + len(self._flagged_labels)
        quota = int(limit * min(_RARE_SHARE, _MAX_TOTAL_RARE_SHARE / rare_category_count))
        drawn = np.concatenate([*(self._draw_rare(series, quota) if self._config else ()), keys])
        return np.sort(pd.unique(drawn)[: int(limit)]), False

    def _draw_lowest(self, steps: np.ndarray, series: np.ndarray, count: float) -> np.ndarray:
        """Return the `count` keys with the lowest hashes. The initial `share` affects only
        speed.
        """
        label_share = self._labels.get_series_window(series).count.sum() / max(len(self._labels), 1)
        share = 1.2 * count / max(len(steps) * self._series_per_step * label_share, 1)
        while True:
            position, drawn = select_lowest_hashes(
                series, self._hashes[series], self._offsets[steps], min(share, 1)
            )
            keys = self._select_trainable(drawn, steps[position], count)
            if share >= 1 or len(keys) >= count:
                return keys
            share *= min(1.2 * count / max(len(keys), 1), 16)

    def _select_trainable(self, series: np.ndarray, steps: np.ndarray, count: float) -> np.ndarray:
        """Return the `count` lowest-hash keys that have a label and were due at their origin."""
        keep = (self._labels.find_positions(series, self._periods[steps]) >= 0) & self._is_due(
            series, steps
        )
        series, steps = series[keep], steps[keep]
        keys = series * len(self._origin_index) + steps
        if len(keys) < count == np.inf:
            return keys
        return keys[
            np.argsort((self._hashes[series] + self._offsets[steps]) % _HASH_RANGE)[: int(count)]
        ]

    def _is_due(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        training_batch, origin_index = self._training_batch, self._origin_index[steps]
        return training_batch.is_series_known(origin_index, series) & (
            self._earliest_periods[series] <= training_batch.last_label_periods[origin_index]
        )

    def _draw_rare(self, series: np.ndarray, quota: int) -> Iterator[np.ndarray]:
        """Yield up to `quota` keys each for holidays, new series, and each flag column."""
        if len(self._holiday_steps):
            yield self._draw_lowest(self._holiday_steps, series, quota)
        if len(new_series := series[self._earliest_periods[series] > self._new_series_cutoff]):
            since = self._periods[self._steps] >= self._earliest_periods[new_series].min()
            yield self._draw_lowest(self._steps[since], new_series, quota)
        steps = self._steps[np.argsort(self._periods[self._steps], kind="stable")]
        steps_per_period = len(steps) / (np.ptp(self._periods[steps]) + 1)
        for flagged, periods in self._flagged_labels:
            series_range = slice(
                flagged.searchsorted(series[0]), flagged.searchsorted(series[-1], "right")
            )
            flagged, periods = flagged[series_range], periods[series_range]
            # Prefer many labels at a few horizons to a few labels at all horizons.
            hashes = (self._hashes[flagged] + hash_integers(periods)) % _HASH_RANGE
            count = ceil(quota * min(1, 8 / steps_per_period))
            selection = (
                hashes <= np.partition(hashes, count)[count] if len(hashes) > count else slice(None)
            )
            ranges = [
                self._periods[steps].searchsorted(periods[selection], s) for s in ("left", "right")
            ]
            candidates = (
                flagged[selection][expand_range_indices(*ranges)],
                steps[expand_ranges(*ranges)],
            )
            yield self._select_trainable(*candidates, quota)

    @cached_property
    def _holiday_steps(self) -> np.ndarray:
        """The steps on holidays and, for daily or finer grids, on the adjacent days."""
        grid, code = self._snapshot.grid, self._config and self._config.holidays
        if not code:
            return self._steps[:0]
        days = (-1, 0, 1) if grid.step.seconds <= 86_400 else (0,)
        periods = self._periods[self._steps]
        return self._steps[sum(count_holidays(grid, periods, code, day) for day in days) > 0]

    @cached_property
    def _new_series_cutoff(self) -> float:
        """A series that starts after this period has under a quarter of the older series'
        history.
        """
        labels = self._snapshot.labels
        return (
            labels.latest_periods.max()
            - (labels.latest_periods.max() - np.quantile(labels.earliest_periods, 0.1)) / 4
        )

    @cached_property
    def _flagged_labels(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each nearly constant column, the labelled (series, periods) where it is not its
        mode.
        """
        snapshot, labels, flagged = self._snapshot, self._labels, []
        columns = self._config.columns if self._config else ()
        if not (dated := [c for c in columns if snapshot.get_source_grid(c.partition(".")[0])]):
            return []
        _, sample = self.decode_keys(
            self._draw_lowest(self._steps, labels.present_series, _MODE_SAMPLE_ROWS)
        )
        for reference in dated:
            values = pd.Series(snapshot.get_values(reference, sample.series, sample.periods)[0])
            shares = values.value_counts(normalize=True, dropna=False)
            if shares.max() > 1 - _RARE_SHARE:
                series, periods = snapshot.find_non_default_periods(reference, shares.idxmax())
                labelled = labels.find_positions(series, periods) >= 0
                flagged.append((series[labelled], periods[labelled]))
        return flagged
