"""The data that was known at one origin."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.horizon import resolve_horizon
from backtest_pipeline.config.timing.periods import PeriodGrid, to_tick
from backtest_pipeline.history.labels import Cells, Labels
from backtest_pipeline.history.resampling import map_periods
from backtest_pipeline.history.snapshot_batch import (
    BulkHistory,
    SnapshotBatch,
    compute_typical_staleness,
)
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT

if TYPE_CHECKING:
    from backtest_pipeline.history.archive import Archive


class Snapshot:
    """For each source and record, the latest row that was known before the origin.

    Series and periods use the target's numbering. Only training origins have `bulk_histories`: see
    `Archive.get_training_batch`. A snapshot gives access to earlier snapshots, but not to rows
    published later. `study.horizon` is the number of periods of this origin.
    """

    def __init__(
        self, archive: Archive, origin: pd.Timestamp, bulk_histories: Mapping[str, BulkHistory] = {}
    ) -> None:
        self._archive, self.origin = archive, origin
        self.study, self.grid = resolve_horizon(archive.study, archive.grid, origin), archive.grid
        self.bulk_histories = {
            s: bulk_history
            for s, bulk_history in bulk_histories.items()
            if to_tick(origin) <= bulk_history.versions.first_available_at
        }

    @cached_property
    def batch(self) -> SnapshotBatch:
        """A batch that holds only this origin, at index 0."""
        return SnapshotBatch(self._archive, pd.DatetimeIndex([self.origin]), self.bulk_histories)

    def get_earlier_snapshot(self, origin: pd.Timestamp) -> Snapshot:
        self._reject_later_origin(origin)
        return self._archive.get_snapshot(origin)

    def get_training_batch(self, origins: pd.DatetimeIndex) -> SnapshotBatch:
        self._reject_later_origin(origins.max())
        return self._archive.get_training_batch(origins)

    def get_training_snapshot(self, batch: SnapshotBatch, origin_index: int) -> Snapshot:
        self._reject_later_origin(batch.origins[origin_index])
        return Snapshot(self._archive, batch.origins[origin_index], batch.bulk_histories)

    def _reject_later_origin(self, origin: pd.Timestamp) -> None:
        if origin > self.origin:
            raise ValueError(f"{origin} is after the origin, {self.origin}.")

    @property
    def series(self) -> pd.Index:
        """The series names, by series index. Only `labels` shows which exist at the origin."""
        return self._archive.series

    @property
    def series_hashes(self) -> np.ndarray:
        return self._archive.series_hashes

    @property
    def memory_bytes(self) -> int:
        """The memory usage of the archive's frames."""
        return sum(
            int(versions.frame.memory_usage().sum()) for versions in self._archive.versions.values()
        )

    def get_series_keys(self, series: np.ndarray) -> pd.DataFrame:
        """Return the target's series columns for the indices in `series`."""
        return pd.DataFrame(self._archive.target.series, pd.RangeIndex(len(self.series))).take(
            series
        )

    def get_source_grid(self, source: str) -> PeriodGrid | None:
        return self._archive.versions[source].grid

    def list_value_columns(self, source: str) -> list[str]:
        versions = self._archive.versions[source]
        return [
            name for name in versions.frame if name not in (*versions.source.keys, AVAILABLE_AT)
        ]

    def get_attributes(self, source: str, columns: list[str]) -> pd.DataFrame:
        """Return the known rows of an undated `source`: its series columns as text, and
        `columns`.
        """
        self._archive.map_series(source)  # raises if the series columns cannot be matched
        versions = self._archive.versions[source]
        rows = versions.find_known_rows(self.get_cutoff(source))
        table = versions.frame[versions.source.series_columns].take(rows).astype(str)
        for column in columns:
            values = versions.get_values(column, rows)
            table[f"{source}.{column}"] = pd.Series(values, table.index, dtype=values.dtype)
        return table

    def get_naive_columns(self, source: str) -> tuple[str, ...]:
        return self._archive.tables[source].naive

    def to_user_frame(self, source: str, frame: pd.DataFrame) -> pd.DataFrame:
        return self._archive.to_user_frame(source, frame)

    @cached_property
    def period(self) -> int:
        """The period that contains the origin."""
        return self.grid.locate_instant(self.origin)

    def get_cutoff(self, source: str) -> int:
        """Return the instant before which a row of `source` must be available to be read."""
        return int(self.batch.get_cutoffs(source)[0])

    @cached_property
    def labels(self) -> Labels:
        """The target's known values."""
        return self.batch.get_labels(0, np.arange(0))[0]

    @property
    def reported(self) -> Labels:
        """The target's known values, including periods that match `exclude` or `zero_when`."""
        return self._archive.reported.get_labels(to_tick(self.origin))

    @cached_property
    def staleness(self) -> int:
        return compute_typical_staleness(self.labels, self.period)

    def get_values(self, reference: str, series: np.ndarray, periods: np.ndarray) -> Cells:
        return self.batch.get_values(reference, 0, series, periods)

    def get_latest_values(self, reference: str, series: np.ndarray, periods: np.ndarray) -> Cells:
        return self.batch.get_latest_values(reference, 0, series, periods)

    def find_non_default_periods(
        self, reference: str, default_value: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labelled series and periods in which `reference` differs from
        `default_value`.
        """
        name, _, column = reference.partition(".")
        versions, labelled_series = self._archive.versions[name], self.labels.present_series
        assert versions.grid
        rows = versions.find_non_default_rows(column, default_value, self.get_cutoff(name))
        group_indices, periods = map_periods(versions.grid, versions.periods[rows], self.grid)
        series, row_positions = versions.join_series_rows(
            rows[group_indices], self._archive.map_series(name)[labelled_series]
        )
        return labelled_series[series], periods[row_positions]

    def match_zero_when(self, series: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """Return a mask of the (series, period) pairs that were known to match `zero_when`."""
        return self._archive.match_conditions(
            self.study.zero_when, series, periods, to_tick(self.origin)
        )

    def match_zero_when_by_name(self, keys: pd.DataFrame, periods: np.ndarray) -> np.ndarray:
        """Like `match_zero_when`, by the series columns as text. The target may lack the series."""
        return self._archive.match_zero_when_by_name(keys, periods, to_tick(self.origin))

    def match_exclude(self, series: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """Return a mask of the (series, period) pairs that were known to match `exclude`."""
        return self._archive.match_conditions(
            self.study.exclude, series, periods, to_tick(self.origin)
        )

    def to_frames(self) -> dict[str, pd.DataFrame]:
        """Return the known rows of each source, in the form that user code receives."""
        frames = {}
        for name, versions in self._archive.versions.items():
            rows = versions.find_known_rows(self.get_cutoff(name))
            if name in self.bulk_histories:
                rows = rows[versions.periods[rows] <= self.batch.get_last_periods(name)[0]]
            frames[name] = self._archive.to_user_frame(name, versions.frame.take(rows))
        return frames

    def get_latest_available_at(self) -> int:
        """Return the latest availability time of the rows in `to_frames()`."""
        return max(
            int(
                versions.available_at[versions.find_known_rows(self.get_cutoff(name))].max(
                    initial=MIN_AVAILABLE_AT
                )
            )
            for name, versions in self._archive.versions.items()
        )


class UnfilteredSnapshot(Snapshot):
    """The snapshot for a `raw` function, which receives every row and must filter them itself."""

    def to_frames(self) -> dict[str, pd.DataFrame]:
        return {
            name: self.to_user_frame(name, frame) for name, frame in self._archive.frames.items()
        }
