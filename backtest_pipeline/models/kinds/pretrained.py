"""pretrained: amazon/chronos-2"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self
from zlib import crc32

import numpy as np
import pandas as pd
from pydantic import model_validator

from backtest_pipeline.config.features import Features, resolve_features
from backtest_pipeline.config.models import DEFAULT_TIMEOUT, ModelSettings, Release
from backtest_pipeline.config.settings import Count, Moment, make_validation_error, to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import Length
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.availability_schema import AvailabilityRecord, select_latest_records
from backtest_pipeline.features.construction import select_feature_columns
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals.quantiles import MEDIAN, interpolate_quantiles
from backtest_pipeline.models.pretrained import network
from backtest_pipeline.models.pretrained.contexts import Batch, Contexts
from backtest_pipeline.models.pretrained.weights import Weights, require_pretrained_extra
from backtest_pipeline.runtime.workers.resources import map_in_threads

# Release dates, from the README of chronos-forecasting.
_RELEASED = {"amazon/chronos-2": "2025-10-20"}
_RELEASED |= {f"amazon/chronos-bolt-{n}": "2024-11-26" for n in ("tiny", "mini", "small", "base")}
_COVARIATES = ("columns", "latest", "all_columns", "holidays")
_DEFAULT_CONTEXT, _MAX_CONTEXT, _THREE_WEEKS = 512, 2048, 21 * 86_400
_INTEGRATION_LEVELS = list((np.arange(200) + 0.5) / 200)
_MEAN_BATCH_ROWS = 5000
_WORKER_BYTES = 1.5e9  # of a worker, with PyTorch and Chronos-2

Quantiles = dict[float, np.ndarray]


class PretrainedSettings(ModelSettings):
    kind = "pretrained"
    ignored_keys = frozenset({"cost", "rank_by"})
    has_every_quantile = True

    pretrained: str
    """Chronos-2 or Chronos-Bolt: a name on the Hugging Face hub, or a folder."""
    revision: str | None = None
    """A commit or tag on the hub. By default the one first downloaded."""
    released: Moment | None = None
    """When the weights were published. Known for Amazon's models."""
    context: Count | None = None
    """How many periods of history it sees. By default 512, or more for short periods."""
    features: Features | None = None
    """Its covariates. By default the study's."""
    timeout: Length = DEFAULT_TIMEOUT
    """How long one fold may take."""

    @model_validator(mode="after")
    def _validate_features(self) -> Self:
        explicit = self.features.model_dump(exclude_defaults=True) if self.features else {}
        for key in (key for key in explicit if key not in (*_COVARIATES, "defaults")):
            choices = ", ".join(f"`{choice}`" for choice in _COVARIATES)
            raise make_validation_error(
                f"a pretrained model reads the history itself. It takes {choices}.", "features", key
            )
        return self

    def build_forecaster(self, study: Study, name: str) -> Forecaster:
        return Pretrained(study, name, self)

    def resolve_weights(self, study: Study) -> Weights:
        with self.add_error_location(study):
            return Weights.from_name(self.pretrained, self.revision, study.directory)

    @contextmanager
    def add_error_location(self, study: Study) -> Iterator[None]:
        """Prefix any `InputError` in the block with this model's location in the study file."""
        try:
            yield
        except InputError as error:
            name = next((name for name, model in study.models.items() if model == self), "")
            raise InputError(
                f"{study.format_config_location('models', name, 'pretrained')}: {error}"
            ) from None

    def get_declared_settings(self, study: Study) -> list[Any]:
        """Identify the weights by their revision, regardless of how they were named."""
        excluded = {"pretrained", "revision", "released", "features", "timeout"}
        return [
            self.model_dump(exclude_defaults=True, exclude=excluded),
            self.resolve_weights(study).revision,
        ]

    def get_features(self, study: Study) -> Features:
        defaults = Features(all_columns=True, holidays=study.holidays)
        block = resolve_features(self.features or study.features, defaults)
        return Features(**{key: getattr(block, key) for key in _COVARIATES})

    def get_declared_features(self, study: Study) -> Features:
        return self.get_features(study)  # excludes the study's lags from the identity

    def get_feature_override(self) -> Features | None:
        return self.features

    def get_source_names(self, study: Study) -> set[str]:
        config = self.get_features(study)
        referenced = {
            name.partition(".")[0] for name in (study.target, *config.columns, *config.latest)
        }
        return set(study.sources) if config.all_columns else referenced

    def describe_model(self, study: Study) -> str:
        weights = self.resolve_weights(study)
        revision_label = "with the digest" if weights.directory else "at the revision"
        return f"{weights.name} {revision_label} {weights.revision}"

    def get_release(self, study: Study) -> Release:
        day = self.released or _RELEASED.get(self.pretrained.lower())
        return Release(to_zone(pd.Timestamp(day), study.timezone) if day else None)

    def get_timeout_seconds(self) -> float:
        return self.timeout.seconds

    def get_max_workers(self) -> int | None:
        return 1 if network.can_use_gpu() else None  # each worker would copy the model to it


class Pretrained(Forecaster):
    settings: PretrainedSettings

    @cached_property
    def weights(self) -> Weights:
        return self.settings.resolve_weights(self.study)

    def load_code(self) -> dict[str, Any]:
        weights, features = self.weights, self.settings.features
        with self.settings.add_error_location(self.study):
            require_pretrained_extra()
            takes_covariates = weights.supports_covariates()
            if features and features != Features() and not takes_covariates:
                raise InputError("Chronos-Bolt takes no `features`. Use amazon/chronos-2 for them.")
        return {"takes_covariates": takes_covariates}

    def preload_resources(self) -> None:
        network.load_pipeline(self.weights)

    def build_contexts(self, fold: Fold) -> Contexts:
        study, snapshot = self.study, fold.snapshot
        config = (
            self.settings.get_features(study) if self.traits["takes_covariates"] else Features()
        )
        references = dict.fromkeys([*select_feature_columns(snapshot, config), *config.latest])
        dated = [
            c
            for c in references
            if c != study.target and snapshot.get_source_grid(c.partition(".")[0])
        ]
        default_length = max(
            _DEFAULT_CONTEXT, _THREE_WEEKS // study.frequency.seconds, 3 * study.horizon
        )
        length = self.settings.context or min(int(default_length), _MAX_CONTEXT)
        return Contexts(fold, length, dated, config.holidays)

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        return self._predict_with_network(network.Network(self.weights), fold)

    def _predict_with_network(self, net: Any, fold: Fold) -> Prediction:
        contexts, lower_bound = self.build_contexts(fold), fold.lower_bound
        levels, horizon = sorted({*self.study.quantiles, MEDIAN}), fold.study.horizon

        def forecast_batch(series: np.ndarray) -> tuple[np.ndarray, tuple[AvailabilityRecord, ...]]:
            """Return a table of the mean and each of `levels`, and the availability records."""
            batch = contexts.build_batch(series)
            native_quantiles = {
                level: np.maximum(table[:, -horizon:].ravel(), lower_bound)
                for level, table in net.predict_quantiles(batch).items()
            }
            quantile_table = interpolate_quantiles(
                native_quantiles, native_quantiles[MEDIAN], levels, lower_bound
            )
            return np.column_stack(
                [self._estimate_mean(native_quantiles, batch.labels, lower_bound), quantile_table]
            ), batch.availability

        groups = contexts.split_series()
        results = (
            list(map(forecast_batch, groups))
            if net.is_sequential
            else map_in_threads(forecast_batch, groups)
        )
        mean, *quantiles = np.concatenate([table for table, _ in results]).T
        availability = select_latest_records(
            record for _, availability in results for record in availability
        )
        return Prediction(
            fold.rows, mean, dict(zip(levels, quantiles, strict=True)), availability=availability
        )

    def _estimate_mean(
        self, native_quantiles: Quantiles, labels: np.ndarray, lower_bound: float
    ) -> np.ndarray:
        """Integrate the quantiles, clipped to the union of the 80% interval and the label range.

        The outermost quantiles are unreliable.
        """
        count = len(native_quantiles[MEDIAN])
        min_labels, max_labels = (
            f(labels, axis=1).repeat(count // len(labels)) for f in (np.nanmin, np.nanmax)
        )
        means = []
        for rows in np.array_split(np.arange(count), 1 + count // _MEAN_BATCH_ROWS):
            batch_quantiles = {level: values[rows] for level, values in native_quantiles.items()}
            low, high, *grid_quantiles = interpolate_quantiles(
                batch_quantiles,
                batch_quantiles[MEDIAN],
                [0.1, 0.9, *_INTEGRATION_LEVELS],
                lower_bound,
            ).T
            bounds = np.minimum(low, min_labels[rows]), np.maximum(high, max_labels[rows])
            means.append(np.clip(grid_quantiles, *bounds).mean(axis=0))
        return np.concatenate(means)

    def estimate_memory(self, fold: Fold) -> float:
        return _WORKER_BYTES + super().estimate_memory(fold)

    def build_audit_model(self) -> Forecaster:
        recording = _RecordedPretrained(self.study, self.name, self.settings)
        recording.traits = self.traits
        return recording

    def list_probed_sources(self, fold: Fold) -> set[str]:
        return {
            name.partition(".")[0]
            for name in (self.study.target, *self.build_contexts(fold).columns)
        }


class _RecordedPretrained(Pretrained):
    """Runs the whole model with a recorder in place of the network."""

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        prediction = self._predict_with_network(recorder := _BatchRecorder(), fold)
        return replace(prediction, recorded=recorder.digests)

    def _estimate_mean(
        self, native_quantiles: Quantiles, labels: np.ndarray, lower_bound: float
    ) -> np.ndarray:
        return native_quantiles[MEDIAN]  # faster, and depends only on recorded inputs


class _BatchRecorder:
    is_sequential = True

    def __init__(self) -> None:
        self.digests: dict[str, int] = {}

    def predict_quantiles(self, batch: Batch) -> Quantiles:
        inputs = {"labels": batch.labels, "steps": np.array(batch.steps), **batch.covariates}
        for name, table in inputs.items():
            self.digests[name] = crc32(table.tobytes(), self.digests.get(name, 0))
        return dict.fromkeys([0.1, 0.5, 0.9], np.ones((len(batch.labels), batch.steps)))
