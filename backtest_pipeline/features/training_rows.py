"""Build the features of rows from many training origins in batches."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.features.construction import assemble_features
from backtest_pipeline.features.lags import LagFeatures
from backtest_pipeline.features.rows import FeatureRows, Rows
from backtest_pipeline.features.sampling import hash_integers, select_lowest_hashes
from backtest_pipeline.features.scaled_features import scale_lags
from backtest_pipeline.features.scaling import Transform
from backtest_pipeline.history.labels import Cells, Labels
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.ingest.table.ranges import expand_range_indices, expand_ranges
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT
from backtest_pipeline.runtime.workers.resources import map_in_threads

MEDIAN_STALENESS = "usual staleness"  # of the series at a row's origin
_BATCH_ROWS = 1 << 16  # including the panel's rows
_BATCH_READS = 1 << 21  # rows of a source


@dataclass(frozen=True, eq=False)
class RowBuilder:
    """Builds training features. A row's features do not depend on which rows are built with it.

    Cross-series features come from a panel: a share of the series that varies with the origin.
    """

    training_batch: SnapshotBatch
    config: Features  # from `expand_all_columns`
    difference: int | None
    transform: Transform
    series_hashes: np.ndarray
    panel_share: float

    def build_rows(self, origin_index: np.ndarray, rows: Rows) -> FeatureRows:
        """Return the features of `rows`, which must be sorted by origin and series."""

        def build_in_series_order(positions: np.ndarray) -> FeatureRows:
            # The sources are sorted by series.
            by_series = positions[np.argsort(rows.series[positions], kind="stable")]
            return self._build_batch(origin_index[by_series], rows[by_series])[
                np.argsort(by_series)
            ]

        starts = np.flatnonzero(np.diff(self._assign_batches(origin_index, rows)[origin_index])) + 1
        return FeatureRows.from_parts(
            map_in_threads(build_in_series_order, np.split(np.arange(len(origin_index)), starts))
        )

    def _assign_batches(self, origin_index: np.ndarray, rows: Rows) -> np.ndarray:
        """Return a batch index for each origin. Batches bound peak memory."""
        origin_count = len(self.training_batch)
        is_run_start = np.append(True, (np.diff(rows.series) != 0) | (np.diff(origin_index) != 0))
        series = np.bincount(origin_index[is_run_start], minlength=origin_count)
        panel = np.where(series, self.panel_share * len(self.series_hashes), 0)
        row_counts = np.bincount(origin_index, minlength=origin_count)
        built_counts = row_counts + self.config.all_series * panel * np.minimum(
            row_counts, self.training_batch.study.horizon
        )
        reads = (series + panel) * self.training_batch.estimate_rows_read(
            self.config.columns, self.config.latest
        )
        load = np.maximum(built_counts / _BATCH_ROWS, reads / _BATCH_READS)
        return (np.cumsum(load) - load).astype(np.int32)

    def _build_batch(self, origin_index: np.ndarray, rows: Rows) -> FeatureRows:
        training_batch, study = self.training_batch, self.training_batch.study
        panel_origin_index, panel = self._select_panel(np.unique(origin_index))
        labels, series_indices = training_batch.get_labels(
            np.append(origin_index, panel_origin_index), np.append(rows.series, panel)
        )
        series_indices, panel = np.split(series_indices, [len(rows)])
        first = training_batch.periods + study.lead
        last = first + study.horizon - 1
        lag_features = LagFeatures(
            study, labels, Rows(series_indices, rows.periods, rows.horizons), last[origin_index]
        )
        cross_series = (
            self._compute_cross_series(labels, panel_origin_index, panel, origin_index, rows)
            if self.config.all_series
            else None
        )
        lags = lag_features.compute_features(self.config, self.difference, cross_series)

        latest = labels.find_at_or_before(panel, last[panel_origin_index])
        staleness = np.where(
            latest < 0, np.nan, first[panel_origin_index] - 1 - labels.get_periods(latest)
        )
        median_staleness, known_at = (
            np.full(len(training_batch), np.nan),
            np.full(len(training_batch), MIN_AVAILABLE_AT),
        )
        medians = pd.Series(staleness).groupby(panel_origin_index).median()
        median_staleness[medians.index] = medians
        np.maximum.at(known_at, panel_origin_index, labels.get_cells(latest)[1])
        lags[MEDIAN_STALENESS] = (
            "reference",
            (median_staleness[origin_index], known_at[origin_index]),
        )
        feature_rows = assemble_features(
            training_batch, origin_index, rows, self.config, lag_features, lags
        )
        return scale_lags(feature_rows, self.transform)

    def _select_panel(self, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the panel's (origin index, series) pairs, sorted by series."""
        hashes, offsets = (
            hash_integers(self.series_hashes),
            hash_integers(self.training_batch.ticks[origins]),
        )
        position, series = select_lowest_hashes(
            np.arange(len(hashes)), hashes, offsets, self.panel_share
        )
        order = np.argsort(series, kind="stable")
        return origins[position[order]], series[order]

    def _compute_cross_series(
        self,
        labels: Labels,
        panel_origin_index: np.ndarray,
        panel: np.ndarray,
        origin_index: np.ndarray,
        rows: Rows,
    ) -> dict[str, Cells]:
        """Return each row's `all_series` features, from the panel at the same origin and
        horizon.
        """
        study = self.training_batch.study
        step_index, steps = pd.factorize(
            origin_index * study.horizon + rows.horizons - 1, sort=True
        )
        step_origins, horizon_index = np.divmod(steps, study.horizon)
        ranges = (
            step_origins.searchsorted(panel_origin_index),
            step_origins.searchsorted(panel_origin_index, "right"),
        )
        step = expand_ranges(*ranges)
        first = (self.training_batch.periods + study.lead)[step_origins]
        panel_rows = Rows(
            panel[expand_range_indices(*ranges)],
            (first + horizon_index)[step],
            horizon_index[step] + 1,
        )
        lag_features = LagFeatures(study, labels, panel_rows, first[step] + study.horizon - 1)
        by_step = lag_features.compute_cross_series(self.config, self.difference, step, len(steps))
        return {
            name: (v[step_index], known_at[step_index]) for name, (v, known_at) in by_step.items()
        }
