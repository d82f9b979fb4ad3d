"""Build one model's candidate forecast, depending on as little of the study as possible."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.backtest import Backtest, OriginForecasts
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.checks import build_forecast_checks
from backtest_pipeline.features.construction import select_feature_columns
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.models.base import PastForecasts
from backtest_pipeline.models.editions import collect_model_dependencies
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.models.registry import LAST_RESORT
from backtest_pipeline.serving.served_forecast import (
    build_cold_start_rows,
    build_forecast_rows,
    sum_served_rows,
)
from backtest_pipeline.serving.value_range import ValueRange

_OPTIONAL_SETTINGS = ("features", "weight", "levels", "sum_over", "cold_start")
_ALL_COLUMNS = Features(all_columns=True)


@dataclass(frozen=True, eq=False)
class CandidateForecast:
    """One model's forecast at an origin, before the plausibility checks."""

    rows: pd.DataFrame
    failure: str | None  # why it cannot be issued
    incomplete_series: list[str]  # the series with a fallback row
    past: PastForecasts  # for the intervals of sums
    inputs: dict[str, str]  # see `Identity.inputs`
    covariates: list[str]  # those that it reads
    members: dict[str, np.ndarray]  # of an ensemble: each one's forecast for `rows`


def build_candidates(
    study: Study,
    tables: Mapping[str, SourceTable],
    model: str,
    origins: Sequence[pd.Timestamp],
    **backtest_options: Any,
) -> list[CandidateForecast]:
    """Return the candidate of `model` at each of `origins`, ignoring any holdout lock.

    If the full study fails, the model runs on `isolate_model(study, model)`. `backtest_options` are
    passed to `Backtest`.
    """
    study, backtest_options = study.remove_holdout(), backtest_options | {"now": origins[-1]}
    if model == LAST_RESORT:
        return [_build_last_resort_candidate(study, tables, origin) for origin in origins]
    if tables.keys() == study.sources.keys():
        # Whatever fails here fails again in the backtest, which reports it.
        with suppress(Exception):
            return _run_backtest_candidates(
                Backtest(study, tables, [model], **backtest_options), origins
            )
    study = isolate_model(study, model)
    if missing := sorted(study.sources.keys() - tables.keys()):
        raise InputError(f'"{model}" needs the source "{missing[0]}".')
    required_tables = {name: tables[name] for name in study.sources}
    backtest_options.pop("executor", None)  # The cluster may be the cause of the failure.
    return _run_backtest_candidates(
        Backtest(study, required_tables, [model], **backtest_options), origins
    )


def build_cold_start_candidate(
    study: Study, tables: Mapping[str, SourceTable], origin: pd.Timestamp, **backtest_options: Any
) -> pd.DataFrame | None:
    """Return the cold-start rows at `origin`, ignoring any holdout lock."""
    return build_cold_start_rows(
        Backtest(study.remove_holdout(), tables, [], now=origin, **backtest_options), origin
    )


def compute_issued_totals(
    study: Study,
    tables: Mapping[str, SourceTable],
    origin: pd.Timestamp,
    rows: pd.DataFrame,
    served: Mapping[str, CandidateForecast],
) -> pd.DataFrame | None:
    """Return the totals of `rows`, or None if `study` has none."""
    if not study.has_totals:
        return None
    needed = {name.partition(".")[0] for name in study.level_attributes} | study.condition_sources
    if missing := sorted(needed - tables.keys()):
        raise InputError(f'they need the source "{missing[0]}".')
    fold = Fold(Archive(study, tables).get_snapshot(origin), FeatureCache())
    return sum_served_rows(fold, rows, lambda name: served[name].past)


def isolate_model(study: Study, model: str) -> Study:
    """Return `study` without the models, sources and settings that `model` does not need."""
    if model == LAST_RESORT:
        return _build_minimal_study(study, {study.target_source, *study.condition_sources})
    identity, parts = build_identity(study, model), collect_model_dependencies(study, model)
    needed = {name for part in parts for name in build_identity(study, part).sources}
    overrides = {
        "baseline": model,
        "models": {name: settings for name, settings in study.models.items() if name in parts},
        "sources": {
            name: settings
            for name, settings in study.sources.items()
            if name in needed or name == study.target_source
        },
    }
    study = study.model_copy(update=overrides)
    for key in _OPTIONAL_SETTINGS:
        reduced = study.model_copy(update=_get_default_settings(key))
        study = reduced if build_identity(reduced, model).digest == identity.digest else study
    return study


def _build_minimal_study(study: Study, sources: set[str]) -> Study:
    overrides = {
        "baseline": LAST_RESORT,
        "models": {},
        "sources": {name: source for name, source in study.sources.items() if name in sources},
    }
    overrides |= _get_default_settings(*_OPTIONAL_SETTINGS, "reconcile", "training")
    if not study.condition_sources <= sources:
        overrides |= _get_default_settings("exclude", "zero_when")
    return study.model_copy(update=overrides)


def build_target_only_study(study: Study) -> Study:
    return _build_minimal_study(study, {study.target_source})


def _get_default_settings(*keys: str) -> dict[str, Any]:
    return {key: Study.model_fields[key].default for key in keys}


def _build_last_resort_candidate(
    study: Study, tables: Mapping[str, SourceTable], origin: pd.Timestamp
) -> CandidateForecast:
    """Return the last resort's candidate, from the target without outliers and with no cache."""
    name, target = study.target_source, tables[study.target_source]
    minimal_study = build_target_only_study(study)
    target = ValueRange(Archive(minimal_study, {name: target}).get_snapshot(origin)).drop_outliers(
        target
    )
    # An export may no longer reach back to the study's first origins.
    first_available_at, due = (
        target.frame[AVAILABLE_AT].min(),
        study.origins.list_until(origin, study.timezone),
    )
    if due and due[0] <= first_available_at < origin:
        first = next((item for item in due if item > first_available_at), origin).tz_localize(None)
        origins = study.origins.model_copy(update={"from_": first})
        study = study.model_copy(update={"origins": origins})

    def build_for_study(minimal_study: Study) -> CandidateForecast:
        required_tables = {
            item: target if item == name else tables[item] for item in minimal_study.sources
        }
        return _run_backtest_candidates(
            Backtest(minimal_study, required_tables, [LAST_RESORT], audit=False, now=origin),
            [origin],
        )[0]

    if study.condition_sources and study.condition_sources <= tables.keys():
        with suppress(InputError):
            return build_for_study(isolate_model(study, LAST_RESORT))
    return build_for_study(build_target_only_study(study))


def _run_backtest_candidates(
    backtest: Backtest, origins: Sequence[pd.Timestamp]
) -> list[CandidateForecast]:
    (model,) = backtest.models
    for origin in (origin for origin in origins if origin not in backtest.plan.origins):
        reason = backtest.plan.skipped.get(origin, "it is not one of the study's origins.")
        raise InputError(f"There is no forecast from {format_origin(origin)}: {reason}")
    return [
        _build_candidate(backtest, forecasts, model)
        for forecasts in backtest.generate_forecasts(origins)
    ]


def _build_candidate(
    backtest: Backtest, forecasts: OriginForecasts, model: str
) -> CandidateForecast:
    rows, forecast = build_forecast_rows(backtest, forecasts, model), forecasts.models[model]
    failed = [check for check in build_forecast_checks(forecasts) if not check.passed]
    reason = "".join(f" {check.message}" for check in failed if check.name == "complete")
    return CandidateForecast(
        rows,
        f'"{model}" failed {" and ".join(check.name for check in failed)}.{reason}'
        if failed
        else None,
        rows["series"][forecast.fallback].unique().tolist(),
        backtest.get_past_forecasts(model, forecasts.origin),
        backtest.get_model_inputs(model),
        _list_covariates(backtest, model, forecasts.origin),
        {
            name: backtest.predictions.results[name, forecasts.origin].forecast
            for name in backtest.folds.forecasters[model].settings.list_members()
        },
    )


def _list_covariates(backtest: Backtest, model: str, origin: pd.Timestamp) -> list[str]:
    """Return the covariates that `model` reads. Code that selects columns counts as reading all."""
    study, snapshot, columns = backtest.study, backtest.archive.get_snapshot(origin), set()
    for part in collect_model_dependencies(study, model) if model in study.models else ():
        features = study.models[part].get_features(study)
        if features:
            columns.update(select_feature_columns(snapshot, features))
        if part != model:  # An ensemble silently skips a missing vendor, so no gap would show.
            columns.update(study.models[part].get_forecast_columns())
        if study.models[part].reads_every_column or (features and features.function):
            columns.update(select_feature_columns(snapshot, _ALL_COLUMNS))
    return sorted(columns)
