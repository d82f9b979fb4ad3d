"""The interface of a model kind. Code outside models/ never depends on a specific kind."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest_pipeline.config.code.importing import resolve_reference
from backtest_pipeline.config.models import ModelSettings
from backtest_pipeline.config.study import Study
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.feature_spec import FeatureSpec
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.features.user_functions import hash_arguments
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.identity import Identity
from backtest_pipeline.runtime.portable.imports import invalidate_modules

Key = tuple[str, pd.Timestamp]  # a model, and an origin
SERIES_PER_TASK = 250  # per worker task, for a model that `splits_by_series`


class TrainingSummary(NamedTuple):
    fitted_at: str  # the origin, in ISO form
    rows: int
    first_period: int
    last_period: int

    @classmethod
    def from_periods(cls, origin: pd.Timestamp, periods: np.ndarray) -> TrainingSummary:
        return cls(origin.isoformat(), len(periods), int(periods.min()), int(periods.max()))


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's output for a fold's rows, before intervals and fallback. NaN marks a missing
    forecast.
    """

    rows: Rows
    forecast: np.ndarray
    # the model's native quantiles, if any
    quantiles: dict[float, np.ndarray] = field(default_factory=dict)
    error: str | None = None
    traceback: str = ""  # of that error, where the model raised it
    seconds: float = 0
    trained_on: TrainingSummary | None = None
    chosen: str | None = None  # the candidate that a tuned model selected
    weights: tuple[float, ...] = ()  # of its members, in their order
    other_rows: pd.DataFrame | None = None  # forecasts for series or cases that the fold lacks
    # records of the cells outside feature rows, for the availability schema
    availability: tuple[AvailabilityRecord, ...] = ()
    # inputs recorded for the audit to compare
    recorded: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_error(cls, rows: Rows, error: str, traceback: str = "") -> Prediction:
        return cls(rows, np.full(len(rows), np.nan), error=error, traceback=traceback)

    def __getitem__(self, index: np.ndarray) -> Prediction:
        quantiles = {level: values[index] for level, values in self.quantiles.items()}
        return replace(
            self, rows=self.rows[index], forecast=self.forecast[index], quantiles=quantiles
        )

    @classmethod
    def from_parts(cls, parts: Sequence[Prediction]) -> Prediction:
        """Concatenate the predictions for a fold's series ranges. One failed part fails all."""
        if len(parts) == 1:
            return parts[0]
        rows, seconds = (
            Rows.from_parts([part.rows for part in parts]),
            sum(p.seconds for p in parts),
        )
        if first_failure := next((part for part in parts if part.error), None):
            return replace(
                cls.from_error(rows, str(first_failure.error), first_failure.traceback),
                seconds=seconds,
            )
        trained_on = None
        if trained := [part.trained_on for part in parts if part.trained_on]:
            origins, counts, firsts, lasts = zip(*trained, strict=True)
            trained_on = TrainingSummary(origins[0], sum(counts), min(firsts), max(lasts))
        levels = sorted({level for part in parts for level in part.quantiles})
        return cls(
            rows,
            np.concatenate([part.forecast for part in parts]),
            {
                level: np.concatenate([part.get_quantile(level) for part in parts])
                for level in levels
            },
            seconds=seconds,
            trained_on=trained_on,
        )

    def get_quantile(self, level: float) -> np.ndarray:
        return self.quantiles[level] if level in self.quantiles else self.forecast * np.nan

    @property
    def is_blank(self) -> bool:
        return not np.isfinite(self.forecast).any()

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(str(list(self.quantiles)).encode())
        others = [] if self.other_rows is None else [self.other_rows["forecast"]]
        for values in (self.forecast, *self.quantiles.values(), *others):
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class PastForecasts:
    """A model's forecasts at earlier origins. It contains no actuals: those come from the fold."""

    rows: Rows  # with the fold's series indices
    forecast: np.ndarray
    origin: np.ndarray  # the position of each row's origin

    def __getitem__(self, index: np.ndarray) -> PastForecasts:
        return PastForecasts(self.rows[index], self.forecast[index], self.origin[index])


@dataclass(frozen=True, eq=False)
class Upstream:
    """The predictions that a forecast depends on. None is from after its origin."""

    series: pd.Index  # the series names that the predictions' indices refer to
    predictions: Mapping[Key, Prediction] = field(default_factory=dict)

    def get_prediction(self, name: str, fold: Fold) -> Prediction:
        prediction = self.predictions[name, fold.origin]
        return replace(prediction, rows=self._reindex_series(prediction.rows, fold))

    def select_series(self, names: pd.Index) -> Upstream:
        if names is self.series:
            return self
        new_indices, selected = names.get_indexer(self.series), {}
        for key, prediction in self.predictions.items():
            part = prediction[new_indices[prediction.rows.series] >= 0]
            selected[key] = replace(
                part, rows=replace(part.rows, series=new_indices[part.rows.series])
            )
        return Upstream(names, selected)

    def _reindex_series(self, rows: Rows, fold: Fold) -> Rows:
        if self.series is fold.snapshot.series:
            return rows
        return replace(rows, series=fold.snapshot.series.get_indexer(self.series)[rows.series])

    def get_past_forecasts(self, name: str, fold: Fold) -> PastForecasts:
        past, empty = self._list_earlier_predictions(name, fold), np.arange(0)
        rows = Rows.from_parts(
            [Rows(empty, empty, empty), *(prediction.rows for prediction in past)]
        )
        return PastForecasts(
            self._reindex_series(rows, fold),
            np.concatenate([empty, *(prediction.forecast for prediction in past)]).astype(float),
            np.repeat(np.arange(len(past)), [len(prediction.rows) for prediction in past]),
        )

    def get_past_quantile(self, name: str, fold: Fold, level: float) -> np.ndarray:
        """Return the model's native quantile for the rows of `get_past_forecasts`, or NaN."""
        return np.concatenate(
            [
                [],
                *(
                    prediction.get_quantile(level)
                    for prediction in self._list_earlier_predictions(name, fold)
                ),
            ]
        )

    def _list_earlier_predictions(self, name: str, fold: Fold) -> list[Prediction]:
        keys = sorted(key for key in self.predictions if key[0] == name and key[1] < fold.origin)
        return [self.predictions[key] for key in keys]


class Forecaster(ABC):
    """A model kind. Subclasses must define only `predict`. Construction imports no user code."""

    features: FeatureSpec | None = None  # the feature rows that it is trained on
    refit_every: int | None = None  # None where a fit cannot serve a later origin
    splits_by_series = False  # whether a fold's `series_range` leaves its forecasts unchanged
    reconcilable = True  # whether `reconcile: mint` may run it on aggregates and adjust it
    raw = False  # whether its code also receives rows from after the origin

    def __init__(self, study: Study, name: str, settings: ModelSettings) -> None:
        self.study, self.name, self.settings = study, name, settings
        self.traits: dict[str, Any] = {}  # what `load_code` returned, perhaps in another process

    def __getstate__(self) -> dict[str, Any]:
        """Omit what `load_code` imported, so that a worker imports only the models that it runs."""
        return {name: value for name, value in vars(self).items() if name not in ("code", "fitter")}

    @cached_property
    def identity(self) -> Identity:
        return Identity.from_settings(self.study, self.settings)

    @property
    def is_external(self) -> bool:
        """Whether it runs external code, which is confined to separate, monitored processes."""
        return self.identity.is_external

    def list_members(self) -> list[str]:
        """Return the models whose forecasts it uses. It inherits their audit verdicts."""
        return self.settings.list_members()

    def list_dependencies(
        self, origin: pd.Timestamp, earlier_origins: Sequence[pd.Timestamp]
    ) -> list[Key]:
        """Return the (model, origin) predictions needed at `origin`, given `earlier_origins`."""
        return [
            (name, member_origin)
            for name in self.list_members()
            for member_origin in (*earlier_origins, origin)
        ]

    def load_code(self) -> dict[str, Any]:
        """Import the code and return its `traits`. Raise `InputError` for invalid settings."""
        identity = self.identity
        invalidate_modules(self.study.directory, identity.code, identity.parts["code"])
        # Referenced here, so that the audit finds the caches and tables that they reference.
        self.code = [
            resolve_reference(self.study, reference, "models", self.name)
            for reference in identity.references
        ]
        return {}

    def preload_resources(self) -> None:  # noqa: B027
        """Load expensive state shared by all folds, in the process that forks for each fold."""

    def validate_first_fold(self, first_fold: Fold) -> None:  # noqa: B027
        """Raise `InputError` if the model cannot run on `first_fold`."""

    def fit(self, fold: Fold) -> Any:
        """Return the state for `predict`, at this origin or, with `refit_every`, a later one."""
        return None

    @abstractmethod
    def predict(self, fitted: Any, fold: Fold, upstream: Upstream) -> Prediction: ...

    def estimate_memory(self, fold: Fold) -> float:
        """Return the approximate bytes that a worker needs for `fold`, excluding the labels."""
        return 3 * fold.snapshot.memory_bytes if self.is_external else 100 * len(fold.rows)

    def build_audit_model(self) -> Forecaster:
        """Return the model that the probes rerun at every origin.

        Expensive or external code is replaced by a recorder of its inputs: if the inputs are
        unchanged, so is the output.
        """
        return _RecordedSnapshot(self.study, self.name, self.settings) if self.is_external else self

    def list_probed_sources(self, fold: Fold) -> set[str]:
        """Return the sources whose known values should affect the audit model."""
        return set(self.identity.sources)

    def export_artifacts(self, fitted: Any, fold: Fold) -> dict[str, bytes]:
        """Return the contents of the files to store for `keep: true`, by file name."""
        return {}

    def predict_with_permutations(self, fitted: Any, fold: Fold) -> pd.DataFrame | None:
        """Return forecasts for permutation importance, or None if the model has no features.

        The rows are the fold's among `fold.sampled_rows`. Each permuted feature has a column, and
        the column "" holds the unpermuted forecasts.
        """
        return None


class _RecordedSnapshot(Forecaster):
    """Records input digests. It gets no future rows, so `raw` code is also audited directly."""

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        digests = hash_arguments(fold.snapshot, fold.rows)
        return Prediction(fold.rows, np.ones(len(fold.rows)), recorded=digests)

    def list_probed_sources(self, fold: Fold) -> set[str]:
        return {self.study.target_source}  # Only real runs show which other sources it uses.
