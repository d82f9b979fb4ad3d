"""Vectorized access to the snapshots of several origins."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds, to_tick
from backtest_pipeline.history.column_history import ColumnHistory
from backtest_pipeline.history.labels import NO_PERIOD, Cells, Labels
from backtest_pipeline.history.resampling import fill_absent, map_periods, resample_column
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT, VersionedTable

if TYPE_CHECKING:
    from backtest_pipeline.history.archive import Archive

# The index of each row's origin, or one index for all rows.
type OriginIndex = np.ndarray | int


def compute_typical_staleness(labels: Labels, period: int) -> int:
    """Return the age in periods, at `period`, of the latest label of most active series."""
    latest = np.sort(labels.latest_periods)
    return max(1, period - int(latest[len(latest) * 3 // 4])) if len(latest) else 1


@dataclass(frozen=True, eq=False)
class BulkHistory:
    """Bulk-loaded history as seen from `reference_origins`, the first origins after the load."""

    versions: VersionedTable
    reference_origins: tuple[pd.Timestamp, ...]
    labels: ColumnHistory
    grid: PeriodGrid

    @property
    def cutoff(self) -> int:
        return to_tick(self.reference_origins[-1])

    @cached_property
    def staleness(self) -> int:
        """The smallest typical staleness of the target's labels at the reference origins."""
        labels, grid = self.labels, self.grid
        return min(
            compute_typical_staleness(labels.get_labels(to_tick(o)), grid.locate_instant(o))
            for o in self.reference_origins
        )

    @cached_property
    def latest_period_offset(self) -> int:
        """The source's latest known period minus the period of the last reference origin."""
        assert self.versions.grid
        latest = self.versions.periods[self.versions.find_known_rows(self.cutoff)].max()
        return int(latest) - self.versions.grid.locate_instant(self.reference_origins[-1])


class SnapshotBatch:
    """The snapshots of `origins`. Series and periods use the target's numbering.

    Only training origins have `bulk_histories`.
    """

    def __init__(
        self, archive: Archive, origins: pd.DatetimeIndex, bulk_histories: Mapping[str, BulkHistory]
    ) -> None:
        self._archive, self.origins, self.bulk_histories = archive, origins, bulk_histories
        self.study, self.grid, self.ticks = archive.study, archive.grid, to_microseconds(origins)

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, keep: np.ndarray | slice) -> SnapshotBatch:
        return SnapshotBatch(self._archive, self.origins[keep], self.bulk_histories)

    @cached_property
    def periods(self) -> np.ndarray:
        """The period that contains each origin."""
        return self.grid.locate_instants(self.origins)

    @property
    def is_target_on_grid(self) -> bool:
        return self._archive.target.grid == self.grid

    def flag_bulk_origins(self, source: str) -> np.ndarray:
        """Return a mask of the origins that predate `source` and read its bulk history."""
        return self.ticks <= (
            self.bulk_histories[source].versions.first_available_at
            if source in self.bulk_histories
            else MIN_AVAILABLE_AT
        )

    def get_cutoffs(self, source: str) -> np.ndarray:
        """Return, for each origin, the instant before which rows of `source` must be available."""
        if source not in self.bulk_histories:
            return self.ticks
        return np.where(
            self.flag_bulk_origins(source), self.bulk_histories[source].cutoff, self.ticks
        )

    def get_validation_cutoffs(self, source: str) -> np.ndarray:
        """Return each origin, or the last reference origin where it reads bulk history.

        Schema validation uses this, so it is computed independently of `get_cutoffs`.
        """
        reference_origin = (
            self.bulk_histories[source].reference_origins[-1]
            if source in self.bulk_histories
            else self.origins[0]
        )
        return np.where(self.flag_bulk_origins(source), to_tick(reference_origin), self.ticks)

    def get_last_periods(self, source: str) -> np.ndarray:
        """Return the last period of `source` that each origin may read.

        Bulk history is read to the same offset from the origin as it had from the last reference
        origin, and never into the periods for which the archive holds real versions.
        """
        versions, uses_bulk = self._archive.versions[source], self.flag_bulk_origins(source)
        if versions.grid is None or not uses_bulk.any():
            return np.full(len(self), -NO_PERIOD)
        load_period = versions.grid.locate_instant(
            pd.Timestamp(versions.first_available_at, unit="us", tz="UTC")
        )
        last = (
            versions.grid.locate_instants(self.origins)
            + self.bulk_histories[source].latest_period_offset
        )
        return np.where(uses_bulk, np.minimum(last, load_period - 1), -NO_PERIOD)

    @cached_property
    def last_label_periods(self) -> np.ndarray:
        """For each origin, the last period whose label it may read."""
        source = self.study.target_source
        if not (uses_bulk := self.flag_bulk_origins(source)).any():
            return np.full(len(self), -NO_PERIOD)
        return np.where(uses_bulk, self.periods - self.bulk_histories[source].staleness, -NO_PERIOD)

    def is_series_known(self, origin_index: OriginIndex, series: np.ndarray) -> np.ndarray:
        return self._archive.target.has_begun(
            series, self.get_cutoffs(self.study.target_source)[origin_index]
        )

    def get_labels(
        self, origin_index: OriginIndex, series: np.ndarray
    ) -> tuple[Labels, np.ndarray]:
        """Return the target's known labels, and the index of each row's series in them."""
        source = self.study.target_source
        labels, label_series, origin_index = self._get_known_labels(
            self._archive.labels, source, origin_index, series
        )
        if self.flag_bulk_origins(source)[origin_index].any():
            labels = labels.select_periods(NO_PERIOD, self.last_label_periods[origin_index])
        return labels, label_series

    def get_earlier_labels(
        self,
        origin_index: OriginIndex,
        series: np.ndarray,
        periods: np.ndarray,
        lookback: np.ndarray,
    ) -> Cells:
        """Return the versions of the labels that were known `lookback` microseconds before the
        origin.
        """
        versions = self._archive.labels.versions
        rows = versions.find_latest_rows(series, periods, self.ticks[origin_index] - lookback)
        return versions.get_cells(self.study.target_column, rows)

    def get_values(
        self, reference: str, origin_index: OriginIndex, series: np.ndarray, periods: np.ndarray
    ) -> Cells:
        """Return `reference` for `periods`: aggregated if finer, forward-filled if coarser."""
        name, _, column = reference.partition(".")
        versions = self._archive.versions[name]
        if self._is_coarser(name):
            return self.get_latest_values(reference, origin_index, series, periods)
        source_series, limits = (
            self._archive.map_series(name)[series],
            (self.get_cutoffs(name)[origin_index], self.get_last_periods(name)[origin_index]),
        )
        return resample_column(self.grid, versions, column, source_series, periods, *limits)

    def get_latest_values(
        self, reference: str, origin_index: OriginIndex, series: np.ndarray, periods: np.ndarray
    ) -> Cells:
        """Return `reference` in the latest known period at or before each of `periods`."""
        archive, (name, _, column) = self._archive, reference.partition(".")
        source_series = archive.map_series(name)[series]
        known, label_series, _ = self._get_known_labels(
            archive.get_history(reference), name, origin_index, source_series
        )
        group_indices, source_periods = map_periods(self.grid, periods, archive.versions[name].grid)
        last_source_periods = source_periods[
            np.searchsorted(group_indices, np.arange(len(series)), side="right") - 1
        ]
        positions = known.find_at_or_before(
            label_series, np.minimum(last_source_periods, self.get_last_periods(name)[origin_index])
        )
        return fill_absent(self.study.sources[name], column, known.get_cells(positions))

    def is_dated(self, reference: str) -> bool:
        """Return whether the source of `reference`, a "source.column", has a time column."""
        return self._archive.versions[reference.partition(".")[0]].grid is not None

    def estimate_rows_read(self, values: Iterable[str], latest: Iterable[str]) -> float:
        """Return the maximum rows read per series and origin, over the labels and the given
        columns.
        """
        coarser_columns = [
            column for column in values if self._is_coarser(column.partition(".")[0])
        ]
        histories = [
            self._archive.labels,
            *map(self._archive.get_history, [*coarser_columns, *latest]),
        ]
        max_cutoff = max(
            [
                self.ticks.max(),
                *(bulk_history.cutoff for bulk_history in self.bulk_histories.values()),
            ]
        )
        return max(column.estimate_rows_read(max_cutoff) for column in histories)

    def _is_coarser(self, source: str) -> bool:
        grid = self._archive.versions[source].grid
        return grid is not None and grid.step.seconds > self.grid.step.seconds

    def _get_known_labels(
        self, history: ColumnHistory, source: str, origin_index: OriginIndex, series: np.ndarray
    ) -> tuple[Labels, np.ndarray, OriginIndex]:
        """Return the known labels, each row's series index in them, and each such series' origin
        index.
        """
        cutoffs = self.get_cutoffs(source)
        if isinstance(origin_index, int):
            return history.get_labels(int(cutoffs[origin_index])), series, origin_index
        label_series, pairs = pd.factorize(series * len(self) + origin_index, sort=True)
        series, origin_index = np.divmod(pairs, len(self))
        return history.get_series_labels(series, cutoffs[origin_index]), label_series, origin_index
