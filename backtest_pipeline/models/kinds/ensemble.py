"""ensemble: [boosted, chronos]"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from backtest_pipeline.config.models import ModelSettings, Release
from backtest_pipeline.config.settings import Names, make_validation_error
from backtest_pipeline.config.study import Study
from backtest_pipeline.models import ensemble_weights
from backtest_pipeline.models.base import Forecaster, Key, Prediction, Upstream
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals.quantiles import (
    complete_quantiles,
    get_quantile_levels,
    needs_past_forecasts,
)


class EnsembleSettings(ModelSettings):
    kind = "ensemble"
    has_every_quantile = True

    ensemble: Annotated[Names, Field(max_length=100)]
    """The models to average."""
    weights: Literal["equal", "learned"] = "equal"
    """`learned` weighs them by their errors before each origin."""

    @model_validator(mode="after")
    def _validate_members(self) -> Self:
        if len(set(self.ensemble)) < max(len(self.ensemble), 2):
            raise make_validation_error("name two models or more, each once.", "ensemble")
        return self

    def build_forecaster(self, study: Study, name: str) -> Forecaster:
        return Ensemble(study, name, self)

    def list_members(self) -> list[str]:
        return list(self.ensemble)

    def get_declared_settings(self, study: Study) -> list[Any]:
        """Exclude the member names, since the members' identities are fingerprinted separately."""
        loss_keys = {"rank_by", "cost", "weight", "quantiles"}
        loss = study.model_dump(exclude_defaults=True, include=loss_keys)
        settings = self.model_dump(exclude_defaults=True, exclude={"ensemble"})
        return [self.kind, settings, loss] if self.weights == "learned" else [self.kind, settings]

    def get_source_names(self, study: Study) -> set[str]:
        references = [study.target, study.weight if self.weights == "learned" else None]
        return {name.partition(".")[0] for name in references if name}

    def can_omit_forecasts(self, study: Study) -> bool:
        return all(study.models[name].can_omit_forecasts(study) for name in self.ensemble)

    def get_release(self, study: Study) -> Release | None:
        releases = [
            member_release
            for name in self.ensemble
            if (member_release := study.models[name].get_release(study))
        ]
        return Release.from_latest(releases) if releases else None


class Ensemble(Forecaster):
    settings: EnsembleSettings

    def list_dependencies(
        self, origin: pd.Timestamp, earlier_origins: Sequence[pd.Timestamp]
    ) -> list[Key]:
        past = [
            (name, at)
            for name in self.list_members()
            if self._needs_past_forecasts(name)
            for at in earlier_origins
        ]
        return past + [(name, origin) for name in self.list_members()]

    def _needs_past_forecasts(self, name: str) -> bool:
        """Return whether weights, quantiles or a median need the past forecasts of `name`."""
        settings, member = self.settings, self.study.models[name]
        needs_median = settings.point == "median" and not member.has_every_quantile
        return (
            settings.weights == "learned"
            or needs_median
            or needs_past_forecasts(self.study, member)
        )

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        study, names, levels = (
            self.study,
            self.list_members(),
            get_quantile_levels(self.study, self.settings),
        )
        tables, failed = [], np.zeros(len(fold.rows), bool)
        for name in names:
            prediction, member = upstream.get_prediction(name, fold), study.models[name]
            if prediction.error:
                return Prediction.from_error(
                    fold.rows, f'Its member "{name}" failed. {prediction.error}'
                )
            member_levels = sorted({*levels, *get_quantile_levels(study, member)})
            prediction = complete_quantiles(
                fold,
                prediction,
                upstream.get_past_forecasts(name, fold),
                member_levels,
                member.point,
            )
            is_missing = ~np.isfinite(prediction.forecast)
            tables.append(
                np.where(
                    is_missing, np.nan, [prediction.forecast, *map(prediction.get_quantile, levels)]
                )
            )
            # Rows that a member never issued are left to the others. Rows where it failed are not.
            failed |= is_missing & (not member.can_omit_forecasts(study))
        weights = np.full(len(names), 1 / len(names))
        if self.settings.weights == "learned":
            weights = ensemble_weights.fit_ensemble_weights(fold, upstream, names)
        combined = ensemble_weights.compute_weighted_mean(np.array(tables), weights)
        forecast, *quantiles = np.where(failed, np.nan, combined)
        return Prediction(
            fold.rows,
            forecast,
            dict(zip(levels, quantiles, strict=True)),
            weights=tuple(weights.tolist()),
            # The labels are recorded so that the audit sees its probes reach the fold.
            recorded={"weights": weights, "labels": fold.snapshot.labels.select_latest(4).values},
        )

    def list_probed_sources(self, fold: Fold) -> set[str]:
        return {self.study.target_source}
