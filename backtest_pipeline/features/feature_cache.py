"""Cache feature rows between folds. Only feature function output is retained for all origins."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.construction import build_function_features, build_serving_features
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.lags import LagFeatures
from backtest_pipeline.features.rows import FeatureRows, Rows
from backtest_pipeline.features.training_rows import RowBuilder
from backtest_pipeline.history.labels import Cells
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.runtime.dependencies import AccessLog


class FeatureFunctionError(Exception):
    """The user's feature function failed at an origin, in the process that built its rows."""


class FeatureProvenance(NamedTuple):
    """The availability records and file accesses behind a set of feature rows."""

    availability: tuple[AvailabilityRecord, ...]
    access_log: AccessLog


class _Sample(NamedTuple):
    settings: Any  # the other inputs that determine its features
    ticks: np.ndarray  # of the training origins
    origin_index: np.ndarray  # each row's index into `ticks`
    feature_rows: FeatureRows


class FeatureCache:
    """Feature rows shared between folds. The audit creates an empty cache for every probe."""

    def __init__(self) -> None:
        # A str is an error message.
        self.function_outputs: dict[tuple[Any, ...], FeatureRows | str] = {}
        self.provenance_by_origin: dict[pd.Timestamp, list[FeatureProvenance]] = defaultdict(list)
        self._served: tuple[Any, FeatureRows] | None = None
        self._cross_series: dict[tuple[Any, ...], dict[str, Cells]] = {}
        self._samples: dict[tuple[Any, ...], _Sample] = {}

    def get_serving_features(self, snapshot: Snapshot, spec: FeatureSpec) -> FeatureRows:
        """Return the features of all rows that are due at the snapshot's origin."""
        key = snapshot.origin, spec.config, spec.difference
        if not self._served or self._served[0] != key:
            self._served = None
            rows = Rows.from_snapshot(snapshot)
            self._served = key, build_serving_features(snapshot, rows, spec.config, spec.difference)
        feature_rows = self._served[1]
        return (
            feature_rows.merge_features(self.get_function_features(snapshot, spec))
            if spec.config.function
            else feature_rows
        )

    def get_serving_subset(self, snapshot: Snapshot, spec: FeatureSpec, rows: Rows) -> FeatureRows:
        """Return the features of `rows`, a subset of the due rows, without building the other
        rows.
        """
        by_horizon, horizon_index = (
            self.get_cross_series_features(snapshot, spec),
            rows.horizons - 1,
        )
        cross_series = {
            name: (values[horizon_index], known_at[horizon_index])
            for name, (values, known_at) in by_horizon.items()
        }
        feature_rows = build_serving_features(
            snapshot, rows, spec.config, spec.difference, cross_series
        )
        if not spec.config.function:
            return feature_rows
        return feature_rows.merge_features(
            self.get_function_features(snapshot, spec).select_rows(rows)
        )

    def get_cross_series_features(self, snapshot: Snapshot, spec: FeatureSpec) -> dict[str, Cells]:
        """Return the `all_series` features of the due rows, indexed by horizon."""
        key = snapshot.origin, spec.config, spec.difference
        if spec.config.all_series and key not in self._cross_series:
            rows, horizon = Rows.from_snapshot(snapshot), snapshot.study.horizon
            lag_features = LagFeatures(
                snapshot.study, snapshot.labels, rows, int(rows.periods.max())
            )
            self._cross_series[key] = lag_features.compute_cross_series(
                spec.config, spec.difference, rows.horizons - 1, horizon
            )
        return self._cross_series.get(key, {})

    def get_function_features(self, snapshot: Snapshot, spec: FeatureSpec) -> FeatureRows:
        """Return the feature function's output for all due rows, since it may compare rows.

        Raises `FeatureFunctionError` if a failure is cached for this origin.
        """
        if (key := build_function_cache_key(snapshot, spec)) not in self.function_outputs:
            function = str(spec.config.function)
            output = build_function_features(
                snapshot, Rows.from_snapshot(snapshot), function, spec.record_arguments
            )
            self.function_outputs[key] = output
        if isinstance(cached := self.function_outputs[key], str):
            raise FeatureFunctionError(cached)
        return cached

    def get_training_features(
        self, spec: FeatureSpec, builder: RowBuilder, origin_index: np.ndarray, rows: Rows
    ) -> FeatureRows:
        """Return `builder.build_rows(origin_index, rows)`, reusing the rows of the previous
        sample.
        """
        ticks, horizon = builder.training_batch.ticks, builder.training_batch.study.horizon
        reference_origins_by_source = {
            source: bulk_history.reference_origins
            for source, bulk_history in builder.training_batch.bulk_histories.items()
        }
        cache_key = spec.config, spec.difference, spec.transform, spec.training, spec.max_rows
        settings, previous = (
            (builder.panel_share, reference_origins_by_source),
            self._samples.pop(cache_key, None),
        )
        if not previous or previous.settings != settings:
            feature_rows = builder.build_rows(origin_index, rows)
        else:
            timeline = np.union1d(previous.ticks, ticks)

            def encode_row_keys(
                ticks: np.ndarray, origin_index: np.ndarray, rows: Rows
            ) -> np.ndarray:
                first = timeline.searchsorted(ticks) * len(builder.series_hashes)
                return (first[origin_index] + rows.series) * horizon + rows.horizons

            cached_keys, requested_keys = (
                encode_row_keys(previous.ticks, previous.origin_index, previous.feature_rows.rows),
                encode_row_keys(ticks, origin_index, rows),
            )
            positions = cached_keys.searchsorted(requested_keys).clip(max=len(cached_keys) - 1)
            uncached = np.flatnonzero(cached_keys[positions] != requested_keys)
            positions[uncached] = len(cached_keys) + np.arange(len(uncached))
            added = (
                [builder.build_rows(origin_index[uncached], rows[uncached])]
                if len(uncached)
                else []
            )
            feature_rows = FeatureRows.from_parts([previous.feature_rows, *added])[positions]
        self._samples[cache_key] = _Sample(settings, ticks, origin_index, feature_rows)
        return feature_rows

    def record_provenance(self, origin: pd.Timestamp, feature_rows: FeatureRows) -> FeatureRows:
        """Record that the fold at `origin` used `feature_rows`, and return them unchanged."""
        self.provenance_by_origin[origin].append(
            FeatureProvenance(feature_rows.availability, feature_rows.access_log)
        )
        return feature_rows


def build_function_cache_key(snapshot: Snapshot, spec: FeatureSpec) -> tuple[Any, ...]:
    reference_origins_by_source = tuple(
        (source, bulk_history.reference_origins)
        for source, bulk_history in snapshot.bulk_histories.items()
    )
    return spec.config.function, spec.record_arguments, snapshot.origin, reference_origins_by_source
