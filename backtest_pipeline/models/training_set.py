"""A fold's training rows: features as of each row's origin, and labels as of the fold's origin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.construction import expand_all_columns
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.rows import FeatureRows, Rows
from backtest_pipeline.features.sampling import Sampler
from backtest_pipeline.features.training_rows import MEDIAN_STALENESS, RowBuilder
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.ingest.table.versions import MIN_AVAILABLE_AT

if TYPE_CHECKING:
    from backtest_pipeline.models.fold import Fold

_MIN_AUDITED_ROWS = 200


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Feature rows and labels, sorted by origin, series and horizon."""

    feature_rows: FeatureRows
    labels: np.ndarray
    origins: pd.DatetimeIndex  # of each row
    panel: Callable[[], Rows]  # the rows that represent all series in these rows' periods
    # The per-series samples, if this is a sample and each series has an estimator.
    per_series: TrainingSet | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, keep: np.ndarray | slice) -> TrainingSet:
        return TrainingSet(
            self.feature_rows[keep], self.labels[keep], self.origins[keep], self.panel
        )


def build_training_set(fold: Fold, spec: FeatureSpec, cache: FeatureCache) -> TrainingSet:
    snapshot, labels = fold.snapshot, fold.get_training_labels(spec.training)
    full_batch, config = (
        fold.get_training_batch(spec.training),
        expand_all_columns(snapshot, spec.config),
    )
    training_batch = full_batch[-(fold.max_training_origins or 0) :]
    sampler = Sampler(snapshot, training_batch, labels, config if spec.oversample_rare else None)
    limit = spec.max_rows
    # Audit folds have fewer series and origins, and are sampled at the real fold's rate.
    audited_share = fold.share_of_series * len(training_batch) / max(len(full_batch), 1)
    if 0 < audited_share < 1 and sampler.max_row_count > limit * audited_share:
        limit = min(limit, max(limit * audited_share, _MIN_AUDITED_ROWS))
    keys, is_complete = sampler.draw_keys(labels.present_series, limit)
    if not len(keys):
        empty = FeatureRows(fold.rows[:0], {})
        return TrainingSet(empty, np.empty(0), training_batch.origins[:0], lambda: empty.rows)
    share = 1 if is_complete else sampler.compute_panel_share(limit)
    builder = RowBuilder(
        training_batch, config, spec.difference, spec.transform, snapshot.series_hashes, share
    )
    origin_index, rows = sampler.decode_keys_by_origin(keys)
    built = cache.get_training_features(spec, builder, origin_index, rows)
    max_staleness = _compute_max_staleness(
        fold, origin_index, built.features[MEDIAN_STALENESS].values
    )

    def finalize_rows(
        keys: np.ndarray, origin_index: np.ndarray, feature_rows: FeatureRows
    ) -> TrainingSet:
        if not (keep := feature_rows.staleness <= max_staleness).all():
            origin_index, feature_rows = origin_index[keep], feature_rows[keep]
        if spec.config.function and len(origin_index):
            feature_rows = feature_rows.merge_features(
                _collect_function_features(
                    fold, spec, cache, training_batch, origin_index, feature_rows.rows
                )
            )
        label_values, known_at = labels.get_cells(
            labels.find_positions(feature_rows.rows.series, feature_rows.rows.periods)
        )
        feature_rows = feature_rows.merge_features(
            FeatureRows(
                feature_rows.rows, {}, _build_fold_availability(fold, known_at, training_batch)
            )
        )
        panel = partial(sampler.get_panel_rows, keys, share)
        return TrainingSet(
            cache.record_provenance(fold.origin, feature_rows),
            label_values,
            training_batch.origins[origin_index],
            panel,
        )

    pooled = finalize_rows(keys, origin_index, built)
    if is_complete or spec.rows_per_series is None:
        return pooled
    series_limit = max(spec.max_rows // len(labels.present_series), spec.rows_per_series)
    series_keys = np.concatenate(
        [sampler.draw_keys(series, series_limit)[0] for series in fold.series[:, None]]
    )
    origin_index, rows = sampler.decode_keys_by_origin(series_keys)
    per_series = (
        finalize_rows(series_keys, origin_index, builder.build_rows(origin_index, rows))
        if len(series_keys)
        else pooled[:0]
    )
    return replace(pooled, per_series=per_series)


def _build_fold_availability(
    fold: Fold, labels_at: np.ndarray, training_batch: SnapshotBatch
) -> tuple[AvailabilityRecord, ...]:
    """Return the records checked against the fold's origin: labels and any bulk-loaded history."""
    origin, latest = to_tick(fold.origin), int(labels_at.max(initial=MIN_AVAILABLE_AT))
    return (
        AvailabilityRecord("the training labels", fold.study.target_source, latest, origin),
        *(
            AvailabilityRecord("the history of its first load", s, bulk_history.cutoff - 1, origin)
            for s, bulk_history in training_batch.bulk_histories.items()
        ),
    )


def _compute_max_staleness(
    fold: Fold, origin_index: np.ndarray, median_staleness: np.ndarray
) -> float:
    """Return the staleness limit. Rows far staler than both the median and now are atypical."""
    study, labels = fold.study, fold.snapshot.labels
    by_origin = np.full(origin_index.max() + 1, np.nan)
    by_origin[origin_index] = median_staleness
    first = fold.snapshot.period + study.lead
    latest = labels.find_at_or_before(labels.present_series, first + study.horizon - 1)
    current_staleness = first - 1 - labels.get_periods(latest[latest >= 0])
    medians = [
        np.median(values)
        for values in (by_origin[~np.isnan(by_origin)], current_staleness)
        if len(values)
    ]
    return max(medians, default=np.nan) + study.horizon


def _collect_function_features(
    fold: Fold,
    spec: FeatureSpec,
    cache: FeatureCache,
    training_batch: SnapshotBatch,
    origin_index: np.ndarray,
    rows: Rows,
) -> FeatureRows:
    parts = []
    for origin_rows in np.split(
        np.arange(len(origin_index)), np.flatnonzero(np.diff(origin_index)) + 1
    ):
        due = cache.get_function_features(
            fold.snapshot.get_training_snapshot(training_batch, origin_index[origin_rows[0]]), spec
        )
        parts.append(due.select_rows(rows[origin_rows]))
    return FeatureRows.from_parts(parts)
