"""The rows that an origin forecasts, and their features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from backtest_pipeline.features.availability_schema import AvailabilityRecord, select_latest_records
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.ingest.table.record_keys import encode_record_keys
from backtest_pipeline.runtime.dependencies import EMPTY_ACCESS_LOG, AccessLog

# "target": in the target's units; becomes "scaled" after the target's transform. "reference": used
# to scale other features. "covariate": a user-supplied number, possibly in the target's units.
# "history": a number derived from the target's history.
Kind = Literal["target", "scaled", "history", "number", "covariate", "category", "reference"]


@dataclass(frozen=True, eq=False)
class Rows:
    """(series, period, horizon) triples, with the archive's series and period indices."""

    series: np.ndarray
    periods: np.ndarray
    horizons: np.ndarray

    def __len__(self) -> int:
        return len(self.series)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.series, self.periods, self.horizons

    def __getitem__(self, index: np.ndarray | slice) -> Rows:
        return Rows(*(array[index] for array in self.arrays))

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Rows:
        """Return the due rows: every horizon of every series that has a known label."""
        horizons = np.arange(1, snapshot.study.horizon + 1)
        return cls.from_product(snapshot, snapshot.labels.present_series, horizons)

    @classmethod
    def from_product(cls, snapshot: Snapshot, series: np.ndarray, horizons: np.ndarray) -> Rows:
        """Return the Cartesian product of `series` and `horizons` at the snapshot's origin."""
        tiled = np.tile(horizons, len(series))
        periods = tiled + (snapshot.period + snapshot.study.lead - 1)
        return cls(np.repeat(series, len(horizons)), periods, tiled)

    @classmethod
    def from_parts(cls, parts: Sequence[Rows]) -> Rows:
        return cls(*map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))

    def to_columns(self, names: pd.Index) -> dict[str, Any]:
        """Return columns for storage. Series are stored by name, since a new series shifts the
        indices.
        """
        series = pa.DictionaryArray.from_arrays(self.series, pa.array(names, pa.string()))
        return {"series": series, "period": self.periods, "horizon": self.horizons}

    @classmethod
    def from_table(cls, table: pa.Table, names: pd.Index) -> Rows:
        series_column = table["series"].combine_chunks()
        series = names.get_indexer(series_column.dictionary.to_pylist())[
            series_column.indices.to_numpy()
        ]
        return cls(series, table["period"].to_numpy(), table["horizon"].to_numpy())

    def to_user_frame(self, snapshot: Snapshot) -> pd.DataFrame:
        """Return the rows as user code receives them: the target's key columns, and `horizon`."""
        source, keys = snapshot.study.target_source, snapshot.get_series_keys(self.series)
        keys[snapshot.study.sources[source].time] = snapshot.grid.to_dates(self.periods)
        return snapshot.to_user_frame(source, keys).assign(horizon=self.horizons)


@dataclass(frozen=True, eq=False)
class Feature:
    kind: Kind
    values: np.ndarray

    def __getitem__(self, index: np.ndarray | slice) -> Feature:
        return Feature(self.kind, self.values[index])


@dataclass(frozen=True, eq=False)
class FeatureRows:
    """Rows and their features, each as available at the row's own origin."""

    rows: Rows
    features: dict[str, Feature]
    availability: tuple[AvailabilityRecord, ...] = ()  # for the availability schema
    access_log: AccessLog = EMPTY_ACCESS_LOG  # of the user's feature function

    def __getitem__(self, index: np.ndarray | slice) -> FeatureRows:
        features = {name: feature[index] for name, feature in self.features.items()}
        return FeatureRows(self.rows[index], features, self.availability, self.access_log)

    def select_rows(self, rows: Rows) -> FeatureRows:
        """Return the subset `rows`. `self.rows` must contain them, and be sorted by series and
        period.
        """
        keys, requested_keys = (
            encode_record_keys(row_set.series, row_set.periods) for row_set in (self.rows, rows)
        )
        return self[keys.searchsorted(requested_keys)]

    @classmethod
    def from_parts(cls, parts: Sequence[FeatureRows]) -> FeatureRows:
        """Concatenate `parts`. A feature that a part lacks is NaN in that part's rows."""
        if len(parts) == 1:
            return parts[0]
        features = {}
        for name in dict.fromkeys(name for part in parts for name in part.features):
            part_features = [part.features.get(name) for part in parts]
            values = [
                feature.values if feature else np.full(len(part.rows), np.nan)
                for feature, part in zip(part_features, parts, strict=True)
            ]
            kinds = {feature.kind for feature in part_features if feature}
            kind = "category" if "category" in kinds else kinds.pop()
            features[name] = Feature(kind, np.concatenate(values))
        return cls(
            Rows.from_parts([part.rows for part in parts]),
            features,
            select_latest_records(record for part in parts for record in part.availability),
            AccessLog.merge(part.access_log for part in parts),
        )

    def merge_features(self, other: FeatureRows) -> FeatureRows:
        """Return these rows with the features of `other` added. Both must have the same rows."""
        access_log = AccessLog.merge([self.access_log, other.access_log])
        features, availability = (
            self.features | other.features,
            self.availability + other.availability,
        )
        return FeatureRows(self.rows, features, availability, access_log)

    @property
    def staleness(self) -> np.ndarray:
        """For each row, the number of periods between its series' latest label and horizon 1."""
        return self.features["periods_ahead"].values - self.rows.horizons
