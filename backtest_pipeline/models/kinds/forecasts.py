"""forecasts: vendor.p50"""

from typing import Annotated

import numpy as np
from pydantic import Field

from backtest_pipeline.config.models import ModelSettings
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.fold import Fold


class ForecastsSettings(ModelSettings):
    kind = "forecasts"
    ignored_keys = frozenset({"quantiles", "cost", "rank_by"})

    forecasts: str
    """What a planner or vendor forecast, as `source.column`."""
    quantiles: dict[Annotated[float, Field(gt=0, lt=1)], str] = {}
    """Their quantiles: `{0.1: vendor.p10, 0.9: vendor.p90}`."""

    def build_forecaster(self, study: Study, name: str) -> Forecaster:
        return ProvidedForecasts(study, name, self)

    def get_forecast_columns(self) -> dict[str, tuple[str, ...]]:
        quantiles: dict[str, tuple[str, ...]]
        quantiles = dict.fromkeys(self.quantiles.values(), ("quantiles",))
        return quantiles | {self.forecasts: ("forecasts",)}

    def get_source_names(self, study: Study) -> set[str]:
        return {
            study.target_source,
            *(column.partition(".")[0] for column in self.get_forecast_columns()),
        }

    def can_omit_forecasts(self, study: Study) -> bool:
        return True


class ProvidedForecasts(Forecaster):
    settings: ForecastsSettings
    reconcilable = False  # they are scored as they were issued

    def validate_first_fold(self, first_fold: Fold) -> None:
        for reference, keys in self.settings.get_forecast_columns().items():
            if reason := self._find_column_problem(
                first_fold, reference, is_quantile=keys == ("quantiles",)
            ):
                location = self.study.format_config_location("models", self.name, *keys)
                raise InputError(f'{location}: "{reference}" {reason}')

    def _find_column_problem(self, fold: Fold, reference: str, is_quantile: bool) -> str | None:
        """Return the reason that column `reference` is unusable as forecasts, or None."""
        study, snapshot, (name, _, column) = self.study, fold.snapshot, reference.partition(".")
        source, grid = study.sources[name], snapshot.get_source_grid(name)
        if reference == study.target:
            return "is the target. Name a column of forecasts."
        if grid is None:
            return "has no periods. Give its source the `time` column of the period forecast."
        if grid.step.seconds > snapshot.grid.step.seconds:
            return f"forecasts periods of {grid.step}. Compare with it at that `frequency`."
        if grid.step.seconds < snapshot.grid.step.seconds:
            if is_quantile:
                return f"is for periods of {grid.step}, and quantiles do not add up. Leave it out."
            if not source.get_rule(column):
                return f"is for periods of {grid.step}. Give its source an `aggregate`."
        first_row = fold.rows[:1]
        if (
            column in source.keys
            or snapshot.get_values(reference, *first_row.arrays[:2])[0].dtype == object
        ):
            return "is not a column of numbers. Name one that holds forecasts."
        keys = snapshot.get_series_keys(fold.series)
        if len(source.series_columns) < len(keys.columns):
            shared = keys.filter(source.series_columns)
            if len(keys) > 1 and (shared.columns.empty or shared.duplicated().any()):
                return (
                    "has one forecast for several series. Give its source the `series` columns "
                    f"of the target: {', '.join(keys)}."
                )
        return None

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        rows, values, availability = fold.rows, {}, []
        for reference in self.settings.get_forecast_columns():
            cells, known_at = fold.snapshot.get_values(reference, rows.series, rows.periods)
            values[reference], source = cells.astype(float), reference.partition(".")[0]
            availability.append(
                AvailabilityRecord(reference, source, int(np.max(known_at)), to_tick(fold.origin))
            )
        quantiles = {level: values[column] for level, column in self.settings.quantiles.items()}
        return Prediction(
            rows, values[self.settings.forecasts], quantiles, availability=tuple(availability)
        )
