"""One origin's snapshot, the rows to forecast, and the training data."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.training_origins import (
    compute_training_window,
    list_training_origins,
)
from backtest_pipeline.config.training import Training
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.rows import FeatureRows, Rows
from backtest_pipeline.features.sampling import Sampler
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.models.training_set import TrainingSet, build_training_set

DIAGNOSTIC_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Fold:
    """The data available to a model at one origin. It gives access to earlier folds only."""

    snapshot: Snapshot
    _cache: FeatureCache
    # The audit limits the training origins, since earlier ones were audited in their own folds.
    max_training_origins: int | None = None
    share_of_series: float = 1  # share of the study's series that the audit left in the snapshot
    series_range: range | None = None  # the series to forecast, if other workers forecast the rest

    @property
    def study(self) -> Study:
        return self.snapshot.study

    @property
    def origin(self) -> pd.Timestamp:
        return self.snapshot.origin

    def get_earlier_fold(self, origin: pd.Timestamp) -> Fold:
        return (
            self
            if origin == self.origin
            else replace(self, snapshot=self.snapshot.get_earlier_snapshot(origin))
        )

    @cached_property
    def series(self) -> np.ndarray:
        """The indices of the series that this fold forecasts."""
        present = self.snapshot.labels.present_series
        return present[self.locate_series_range(present)]

    @cached_property
    def rows(self) -> Rows:
        due = Rows.from_snapshot(self.snapshot)
        return due[self.locate_series_range(due.series)]

    def locate_series_range(self, series: np.ndarray) -> slice:
        """Return the slice of the sorted `series` that lies in `series_range`."""
        if self.series_range is None:
            return slice(None)
        return slice(*series.searchsorted([self.series_range.start, self.series_range.stop]))

    @property
    def sampled_rows(self) -> np.ndarray:
        """The indices of at most `DIAGNOSTIC_ROWS` of all due rows, for diagnostics."""
        count = len(self.snapshot.labels.present_series) * self.study.horizon
        if count <= DIAGNOSTIC_ROWS:
            return np.arange(count)
        return np.sort(np.random.default_rng(0).choice(count, DIAGNOSTIC_ROWS, replace=False))

    @cached_property
    def lower_bound(self) -> float:
        """Zero if the target has never been negative, else -inf."""
        labels = self.snapshot.labels
        return (
            -np.inf if labels.get_series_window(labels.present_series).has_negative().any() else 0.0
        )

    def compute_mase_scales(self) -> np.ndarray:
        """Return each series' mean absolute seasonal difference in the study's training window."""
        labels, count = self.get_training_labels(self.study.training), len(self.snapshot.series)
        return labels.compute_mean_seasonal_change(np.arange(count), self.study.season_length)

    def get_all_features(self, spec: FeatureSpec) -> FeatureRows:
        """Return the features of all due rows, regardless of `series_range`."""
        return self._cache.record_provenance(
            self.origin, self._cache.get_serving_features(self.snapshot, spec)
        )

    def get_features(self, spec: FeatureSpec) -> FeatureRows:
        """Return the features of `self.rows`."""
        if self.series_range is None:
            return self.get_all_features(spec)
        feature_rows = self._cache.get_serving_subset(self.snapshot, spec, self.rows)
        return self._cache.record_provenance(self.origin, feature_rows)

    def get_training_labels(self, training: Training) -> Labels:
        window = compute_training_window(self.snapshot.grid, self.origin, training)
        return self.snapshot.labels.select_periods(window.first, window.last)

    def get_training_batch(self, training: Training) -> SnapshotBatch:
        """Return the snapshots of earlier origins that forecast a labelled period in the window."""
        study, grid, labels = self.study, self.snapshot.grid, self.get_training_labels(training)
        if not len(labels):
            return self.snapshot.batch[:0]
        earliest_period = int(labels.earliest_periods.min()) - study.horizon + 1
        since = grid.get_start(min(earliest_period - study.lead, self.snapshot.period))
        batch = self.snapshot.get_training_batch(
            list_training_origins(study, training, since, self.origin)
        )
        periods = batch.periods[:-1, None] + study.lead + np.arange(study.horizon)
        return batch[np.flatnonzero(labels.count_by_period(periods).any(axis=1))]

    def count_max_training_rows(self, training: Training) -> int:
        """Return an upper bound on the unsampled rows. It includes late series' first rows."""
        labels = self.get_training_labels(training)
        return Sampler(self.snapshot, self.get_training_batch(training), labels, None).max_row_count

    def get_training_set(self, spec: FeatureSpec) -> TrainingSet:
        return build_training_set(self, spec, self._cache)
