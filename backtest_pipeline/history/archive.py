"""All versions of all sources, from which point-in-time snapshots are taken."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from backtest_pipeline.config.scoring import Conditions
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import localize_wall_clock
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.history.column_history import ColumnHistory
from backtest_pipeline.history.conditions import Condition, MatchIntervals
from backtest_pipeline.history.resampling import resample_labels
from backtest_pipeline.history.running_counts import defer_running_counts
from backtest_pipeline.history.snapshot import Snapshot, UnfilteredSnapshot
from backtest_pipeline.history.snapshot_batch import BulkHistory, SnapshotBatch
from backtest_pipeline.ingest.table.derived import derive_versions, needs_trailing_fill
from backtest_pipeline.ingest.table.ranges import expand_ranges
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.table.versions import VersionedTable
from backtest_pipeline.storage.store import compute_fingerprint


class Archive:
    """The indexed sources of a study. Models access them only through `get_snapshot`."""

    def __init__(
        self,
        study: Study,
        tables: Mapping[str, SourceTable],
        indexed: Mapping[str, VersionedTable] = {},
    ) -> None:
        self.study, self.tables = study, dict(tables)
        self.versions = {
            name: indexed.get(name)
            or VersionedTable(study.sources[name], derive_versions(study, name, table))
            for name, table in tables.items()
        }
        self.grid = _choose_study_grid(study, tables[study.target_source])
        self._series_mappings: dict[str, np.ndarray] = {}
        self._histories: dict[str, ColumnHistory] = {}
        self._bulk_histories: dict[tuple, BulkHistory] = {}
        self._filled_archives: dict[pd.Timestamp, Archive] = {}

    def get_snapshot(self, origin: pd.Timestamp, unfiltered: bool = False) -> Snapshot:
        return (UnfilteredSnapshot if unfiltered else Snapshot)(self._fill_until(origin), origin)

    def _fill_until(self, origin: pd.Timestamp) -> Archive:
        """Return an archive with the fill values that are due by `origin` after a source's last
        row.

        They are not actuals. Without them, a filled zero would reveal that a later row exists.
        """
        study = self.study
        if origin not in self._filled_archives:
            extended_versions = {
                name: VersionedTable(
                    study.sources[name], derive_versions(study, name, table, origin)
                )
                for name, table in self.tables.items()
                if needs_trailing_fill(study, name, table, origin)
            }
            if not extended_versions:
                return self
            self._filled_archives = {
                origin: Archive(study, self.tables, self.versions | extended_versions)
            }
        return self._filled_archives[origin]

    def get_training_batch(self, origins: pd.DatetimeIndex) -> SnapshotBatch:
        """Return the snapshots of a fold's `origins`, of which the last is the forecast origin.

        Origins before a source's first availability time read its bulk-loaded history as the first
        three origins after that time saw it.
        """
        filled, bulk_histories = self._fill_until(origins[-1]), {}
        for name, versions in filled.versions.items():
            first = int(
                np.searchsorted(to_microseconds(origins), versions.first_available_at, side="right")
            )
            if 0 < first < len(origins):
                bulk_history = BulkHistory(
                    versions, tuple(origins[first : first + 3]), filled.labels, self.grid
                )
                bulk_histories[name] = filled._bulk_histories.setdefault(
                    (name, bulk_history.reference_origins), bulk_history
                )
        return SnapshotBatch(filled, origins, bulk_histories)

    @cached_property
    def labels(self) -> ColumnHistory:
        """The target on the study's grid, without periods that match `exclude` or `zero_when`."""
        study = self.study
        if not (
            conditions := self._build_conditions(study.exclude)
            + self._build_conditions(study.zero_when)
        ):
            return self.reported
        return self._build_target_history(
            MatchIntervals.from_parts(
                [condition.compute_intervals(self.target) for condition in conditions]
            )
        )

    @cached_property
    def reported(self) -> ColumnHistory:
        """The target on the study's grid, including periods that match `exclude` or `zero_when`."""
        return self._build_target_history(None)

    @cached_property
    def _label_versions(self) -> VersionedTable:
        return defer_running_counts(self.target, self.study.target_column)

    def _build_target_history(self, excluded: MatchIntervals | None) -> ColumnHistory:
        target, column, regrid = self._label_versions, self.study.target_column, None
        if target.grid and target.grid != self.grid:
            regrid = partial(
                resample_labels,
                source_grid=target.grid,
                grid=self.grid,
                rule=target.source.get_rule(column),
            )
        return ColumnHistory(target, column, regrid, excluded)

    def match_conditions(
        self, conditions: Conditions, series: np.ndarray, periods: np.ndarray, cutoff: int
    ) -> np.ndarray:
        """Return a mask of the (series, period) pairs known before `cutoff` to match any
        condition.
        """
        masks = [
            condition.is_met(series, periods, cutoff)
            for condition in self._build_conditions(conditions)
        ]
        return np.any([np.zeros(len(series), dtype=bool), *masks], axis=0)

    def match_zero_when_by_name(
        self, keys: pd.DataFrame, periods: np.ndarray, cutoff: int
    ) -> np.ndarray:
        """Like `match_conditions` for `zero_when`, but `keys` holds the series columns as text.

        The series in `keys` need not exist in the target.
        """
        is_match, row_indices = np.zeros(len(keys), dtype=bool), np.arange(len(keys))
        for reference, condition in zip(
            self.study.zero_when, self._build_conditions(self.study.zero_when), strict=True
        ):
            names = [
                "/".join(row)
                for row in keys[self._get_join_columns(reference.partition(".")[0])].to_numpy()
            ]
            is_match |= replace(
                condition, source_series=condition.versions.index.get_indexer(names)
            ).is_met(row_indices, periods, cutoff)
        return is_match

    def _build_conditions(self, conditions: Conditions) -> list[Condition]:
        parsed = [
            (reference.partition("."), accepted_values)
            for reference, accepted_values in conditions.items()
        ]
        return [
            Condition(
                self.versions[name], column, accepted_values, self.grid, self.map_series(name)
            )
            for (name, _, column), accepted_values in parsed
        ]

    def get_history(self, reference: str) -> ColumnHistory:
        """Return the history of `reference`, a "source.column", on its source's grid."""
        name, _, column = reference.partition(".")
        return self._histories.setdefault(reference, ColumnHistory(self.versions[name], column))

    def with_frames(self, frames: Mapping[str, pd.DataFrame]) -> Archive:
        """Return an archive of `frames`, reusing the index of each identical frame object."""
        tables = {name: replace(table, frame=frames[name]) for name, table in self.tables.items()}
        unchanged = {
            name: self.versions[name]
            for name, frame in self.frames.items()
            if frames[name] is frame
        }
        return Archive(self.study, tables, unchanged)

    def select_series(self, series: np.ndarray) -> Archive:
        """Return an archive of the target's `series` and the matching rows of other sources.

        Attributes of series that the target lacks are retained, since cold start forecasts those.
        """
        frames = self.frames
        for name, source in self.study.sources.items():
            if not source.series_columns:
                continue
            bounds = self._loaded_bounds[name]
            all_series = np.arange(len(bounds) - 1)
            try:
                source_series = np.setdiff1d(self.map_series(name)[series], [-1])
                if not source.time:
                    source_series = np.union1d(
                        source_series, np.setdiff1d(all_series, self.map_series(name))
                    )
            except InputError:  # only the user's own code can read it
                source_series = all_series[:: len(self.series) // len(series)]
            source_series = source_series if len(source_series) else all_series[:1]
            frame = frames[name].take(
                expand_ranges(bounds[source_series], bounds[source_series + 1])
            )
            frames[name] = frame.reset_index(drop=True).assign(
                **{c: frame[c].array.remove_unused_categories() for c in source.series_columns}
            )
        return self.with_frames(frames)

    @cached_property
    def _loaded_bounds(self) -> dict[str, np.ndarray]:
        return {
            name: (
                versions
                if versions.frame is self.tables[name].frame
                else VersionedTable(versions.source, self.tables[name])
            ).bounds
            for name, versions in self.versions.items()
        }

    @property
    def digest(self) -> str:
        """The fingerprint of all rows of all sources."""
        return compute_fingerprint(
            {name: table.digest.compute_fingerprint() for name, table in self.tables.items()}
        )

    @property
    def frames(self) -> dict[str, pd.DataFrame]:
        return {name: table.frame for name, table in self.tables.items()}

    @property
    def target(self) -> VersionedTable:
        return self.versions[self.study.target_source]

    @cached_property
    def series(self) -> pd.Index:
        """The target's series names by index. Without series columns, the target column's name."""
        series_columns = self.target.source.series_columns
        return (
            self.target.index
            if series_columns
            else pd.Index([self.study.target_column], dtype=object)
        )

    @cached_property
    def series_hashes(self) -> np.ndarray:
        """A hash of each series name, so that seeded sampling depends on the name alone."""
        return pd.util.hash_array(self.series.to_numpy(), categorize=False)

    def map_series(self, name: str) -> np.ndarray:
        """Return the index in source `name` of each target series, or -1 where it is absent."""
        if name not in self._series_mappings:
            target, join_columns = self.target, self._get_join_columns(name)
            names = (
                target.index
                if join_columns == target.source.series_columns
                else target.format_series_names(join_columns)
            )
            self._series_mappings[name] = self.versions[name].index.get_indexer(names)
        return self._series_mappings[name]

    def _get_join_columns(self, name: str) -> list[str]:
        """Return the target's series columns that correspond to those of source `name`."""
        target_columns, source_columns = (
            self.target.source.series_columns,
            self.study.sources[name].series_columns,
        )
        if set(source_columns) <= set(target_columns):
            return source_columns
        if len(source_columns) == len(target_columns):
            return target_columns
        raise InputError(
            f"{self.study.format_config_location('sources', name, 'series')}: "
            f'the series of "{name}" '
            f"({', '.join(source_columns)}) cannot be matched to the target's "
            f"({', '.join(target_columns) or 'none'}). Name them by the same columns, "
            "or by some of them."
        )

    def to_user_frame(self, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        """Return rows of source `name` with the column names, dtypes and time zone of the input."""
        source, naive = self.study.sources[name], self.tables[name].naive
        columns = {c: np.asarray(frame[c].array) for c in source.series_columns if c in frame}
        if source.available_at not in (None, AVAILABLE_AT) and AVAILABLE_AT in frame:
            columns[source.available_at] = frame[AVAILABLE_AT]
        user_frame = frame.assign(**columns).reset_index(drop=True)
        if source.time and source.time not in naive and user_frame[source.time].dt.tz is None:
            user_frame[source.time] = localize_wall_clock(
                pd.DatetimeIndex(user_frame[source.time]), self.grid.zone
            )
        for column in set(naive) & (set(user_frame) - {AVAILABLE_AT}):
            if user_frame[column].dt.tz is not None:
                user_frame[column] = (
                    user_frame[column].dt.tz_convert(self.grid.zone).dt.tz_localize(None)
                )
        return user_frame


def _choose_study_grid(study: Study, target: SourceTable) -> PeriodGrid:
    """Return the target's grid, or the default grid if the target's periods are finer."""
    assert target.grid is not None
    if target.grid.step == study.frequency:
        return target.grid
    return PeriodGrid.from_frequency(study.frequency, study.timezone, study.holidays)
