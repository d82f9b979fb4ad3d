"""One audited forecast on request. It is not issued, approved or recorded in the ledger."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origin_argument import parse_origin_argument
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.evaluation.releases import collect_assumptions
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.formatting import format_count, format_list, format_timestamp
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.holdout_mask import mask_holdout
from backtest_pipeline.history.plan_coverage import PlanCoverage
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.launch.approval import get_active_decision, get_locked_holdout_start
from backtest_pipeline.models.editions import collect_model_dependencies
from backtest_pipeline.models.inactive_series import is_inactive
from backtest_pipeline.serving.forecast_time import (
    BEFORE_HOLDOUT_REASON,
    choose_origin,
    extend_study_to_origin,
    find_data_complete_time,
    has_zero_filled_target,
)
from backtest_pipeline.serving.served_forecast import (
    build_cold_start_rows,
    build_forecast_rows,
    compute_backtest_totals,
)
from backtest_pipeline.storage.store import Store
from backtest_pipeline.verdicts import PASSING


class AuditFailed(InputError):
    """The model did not pass, so there is no forecast."""


@dataclass(frozen=True, eq=False)
class NextForecast:
    rows: pd.DataFrame
    totals: pd.DataFrame | None
    metadata: dict[str, str]
    failures: list[str]  # why some rows are not the model's, or are missing
    warnings: list[str]


def compute_next_forecast(
    study: Study,
    tables: Mapping[str, SourceTable],
    model: str,
    at: pd.Timestamp | None,
    cache: Cache,
    executor: Executor,
    audit: bool = True,
) -> NextForecast:
    """Return the forecast of `model` at `at`, or at a default origin if `at` is None.

    Raises `AuditFailed` if the model does not pass the audit.
    """
    validate_model_name(study, model)
    study = study if get_locked_holdout_start(study) else study.remove_holdout()
    archive = Archive(study, mask_holdout(study, tables))
    origin, origin_reason = choose_origin(archive, at, pd.Timestamp.now(tz="UTC"))
    if missing_input := _describe_missing_inputs(archive, tables, model, origin):
        raise InputError(f"There is no forecast from {format_origin(origin)}. {missing_input}")
    backtest = Backtest(
        extend_study_to_origin(study, origin),
        archive.tables,
        [study.baseline_model, model],
        audit=audit,
        cache=cache,
        executor=executor,
        now=origin,
    )
    if reason := backtest.plan.skipped.get(origin):
        raise InputError(f"There is no forecast from {format_origin(origin)}: {reason}")
    (forecasts,), verdict = backtest.generate_forecasts([origin]), backtest.verdicts[model]
    forecast = forecasts.models[model]
    if verdict.name not in PASSING and (verdict.is_disqualified or not forecast.prediction.error):
        findings = "\n".join(map(str, verdict.overall.findings[:3]))
        raise AuditFailed(f'No forecast: the verdict on "{model}" is {verdict.name}.\n{findings}')
    rows = build_forecast_rows(backtest, forecasts, model).assign(fallback=forecast.fallback)
    failures = []
    if forecast.error:
        failures.append(
            f'"{model}" failed, and the rows marked `fallback` are not its own: {forecast.error}'
        )
    metadata = {
        "Study": study.name,
        "Model": model,
        "Origin": f"{format_origin(origin)}, {origin_reason}",
    }
    metadata |= {"Time zone": study.timezone, "Audit": verdict.name} | _describe_extent(
        backtest, origin, rows
    )
    try:
        if (cold_start_rows := build_cold_start_rows(backtest, origin)) is not None:
            rows = pd.concat([rows, cold_start_rows.assign(fallback=False)], ignore_index=True)
            metadata["Cold start"] = format_list(cold_start_rows["series"].unique())
    except InputError as error:
        failures.append(f"New series are left out. {error}")
    assumed = collect_assumptions(study, [model], [origin])
    metadata |= {f'Assumed of "{name}"': claim for name, claim in assumed.items()}
    warning_messages = _collect_warnings(backtest, origin)
    if forecast.missed and forecast.fallback.any():
        fallback_name = "the seasonal naive" if model == study.baseline_model else "the baseline"
        warning_messages.append(
            f'"{model}" had issued no forecast for {forecast.fallback.sum():,} of '
            f"{format_count(len(forecast.fallback), 'row')}. They are marked `fallback`, and "
            f"{fallback_name} fills them."
        )
    decision = get_active_decision(study)
    if decision and decision.model == model and decision.decision != "launch":
        warning_messages.append(
            f'"{model}" did not pass every gate on the holdout. {decision.reason}'
        )
    if origin_reason == BEFORE_HOLDOUT_REASON:
        warning_messages.append(
            f"This forecast is from {format_origin(origin)}, since a later one would show the "
            "locked holdout. To forecast from all the data, first run `backtest holdout`."
        )
    return NextForecast(
        rows,
        compute_backtest_totals(backtest, forecasts, rows),
        metadata,
        failures,
        warning_messages,
    )


def validate_model_name(study: Study, model: str) -> None:
    if model not in study.models:
        hint = suggest_closest(model, study.models) or f" It has {format_list(list(study.models))}."
        raise InputError(
            f'{study.format_config_location("models")}: there is no model "{model}".{hint}'
        )


def _describe_missing_inputs(
    archive: Archive, tables: Mapping[str, SourceTable], model: str, origin: pd.Timestamp
) -> str | None:
    """Return a message if a covariate does not cover the horizon, else None.

    Files that were exported for a backtest often end with the target.
    """
    study, snapshot = archive.study, archive.get_snapshot(origin)
    for source, coverage_gap in (
        PlanCoverage(study, tables).find_shortfalls(origin, issued=True).items()
    ):
        return f"{study.format_config_location('sources', source)}: {coverage_gap}"
    rows, parts = Rows.from_snapshot(snapshot), sorted(collect_model_dependencies(study, model))
    used = filter(None, (study.models[name].get_features(study) for name in parts))
    for column in (column for features in used for column in features.columns):
        if pd.isna(snapshot.get_values(column, rows.series, rows.periods)[0]).all():
            return (
                f'"{model}" uses {column}, which was not known then for any period ahead. '
                "Extend that source, or choose an earlier origin."
            )
    return None


def _describe_extent(
    backtest: Backtest, origin: pd.Timestamp, rows: pd.DataFrame
) -> dict[str, str]:
    latest = backtest.archive.get_snapshot(origin).labels.latest_periods.max(keepdims=True)
    first, last = map(format_timestamp, rows["event_time"].agg(["min", "max"]))
    return {
        "Newest value": format_timestamp(backtest.archive.grid.to_dates(latest)[0]),
        "Forecast": f"{format_count(rows['series'].nunique(), 'series')}, {first} to {last}",
    }


def _collect_warnings(backtest: Backtest, origin: pd.Timestamp) -> list[str]:
    archive, fold, messages = backtest.archive, backtest.folds.get_fold(origin), []
    series = fold.series
    if inactive := list(archive.series[series[is_inactive(fold.snapshot, series)]]):
        messages.append(
            f"Stopped reporting, and forecast from old values: {format_list(inactive)}."
        )
    complete_at = find_data_complete_time(archive)
    if has_zero_filled_target(archive) and origin >= archive.study.frequency.add_to(complete_at):
        messages.append(
            f"No row has come since {format_origin(complete_at)}, so the periods since count as "
            "zeros."
        )
    return messages


@dataclass(eq=False)
class OnDemandForecaster:
    """Implements `Result.forecast`. It holds the run's data, and caches the latest forecast."""

    study: Study
    tables: Mapping[str, SourceTable]
    store: Store | None
    audit: bool
    _cached_forecast: dict[tuple, NextForecast] = field(default_factory=dict)

    def __call__(self, model: str, at: object, totals: bool) -> pd.DataFrame:
        if totals and not self.study.has_totals:
            raise InputError("the study has no totals. Add `levels` or `sum_over`.")
        origin = None if at is None else parse_origin_argument(self.study, str(at), "at")
        if (key := (model, origin)) not in self._cached_forecast:
            with Executor() as executor:
                cache = Cache(self.store, self.study.directory)
                forecasts = compute_next_forecast(
                    self.study, self.tables, model, origin, cache, executor, self.audit
                )
            self._cached_forecast = {key: forecasts}
        forecasts = self._cached_forecast[key]
        for message in (*forecasts.failures, *forecasts.warnings):
            warnings.warn(message, stacklevel=3)
        return (
            forecasts.totals if totals and forecasts.totals is not None else forecasts.rows
        ).copy()
