"""Run a backtest and assemble its `Result`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.findings import AuditResult
from backtest_pipeline.engine.backtest import Backtest, OriginForecasts
from backtest_pipeline.evaluation import checks
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.evaluation.scores import score_forecasts
from backtest_pipeline.evaluation.totals import score_totals


def compute_result(backtest: Backtest, origins: Sequence[pd.Timestamp]) -> Result:
    """Run `backtest` at `origins` and score it. A model that leaks or bypasses gets no scores."""
    study, all_forecasts = backtest.study, backtest.generate_forecasts(origins)
    verdicts = {name: backtest.verdicts[name] for name in backtest.models}
    eligible_forecasts = {
        name: [origin_forecasts.models[name] for origin_forecasts in all_forecasts]
        for name, verdict in verdicts.items()
        if not verdict.is_disqualified
    }
    contexts = [origin_forecasts.context for origin_forecasts in all_forecasts]
    forecasts, covariates = score_forecasts(
        backtest.archive, backtest.actuals, contexts, eligible_forecasts
    )
    audit_result = AuditResult.from_parts(verdict.overall for verdict in backtest.verdicts.values())
    inputs = [s for s in study.sources if s not in study.condition_sources | study.totals_sources]
    check_results = [
        checks.build_known_before_origin_check(origin_forecasts)
        for origin_forecasts in all_forecasts
    ]
    check_results += [
        check
        for origin_forecasts in all_forecasts
        for check in checks.build_forecast_checks(origin_forecasts)
    ]
    # The holdout runs only two of the models, and a source may be there for another.
    if backtest.audit and study.models.keys() <= set(backtest.models):
        check_results += checks.build_unused_source_checks(inputs, audit_result)
    check_results += checks.build_suspicious_score_checks(
        forecasts, covariates, study.baseline_model
    )
    return Result(
        study,
        forecasts,
        _build_fold_table(backtest, all_forecasts),
        {name: verdict.name for name, verdict in verdicts.items()},
        audit_result.leaking_sources,
        check_results,
        backtest.plan.skipped,
        covariates,
        totals=score_totals(backtest, contexts, eligible_forecasts),
        inputs={name: backtest.get_model_inputs(name) for name in backtest.models},
        weights=_build_ensemble_weights(backtest, all_forecasts, eligible_forecasts),
        unwatched={
            name: verdict.overall.unwatched
            for name, verdict in verdicts.items()
            if verdict.overall.unwatched and not verdict.is_disqualified
        },
    )


def _build_ensemble_weights(
    backtest: Backtest, all_forecasts: list[OriginForecasts], names: Iterable[str]
) -> pd.DataFrame | None:
    rows = [
        (name, origin_forecasts.origin, member, weight)
        for name in names
        for origin_forecasts in all_forecasts
        if (weights := origin_forecasts.models[name].prediction.weights)
        for member, weight in zip(
            backtest.folds.forecasters[name].list_members(), weights, strict=True
        )
    ]
    return pd.DataFrame(rows, columns=["model", "origin", "member", "weight"]) if rows else None


def _build_fold_table(backtest: Backtest, all_forecasts: list[OriginForecasts]) -> pd.DataFrame:
    folds = pd.DataFrame(
        [
            _build_fold_record(origin_forecasts, name)
            for origin_forecasts in all_forecasts
            for name in origin_forecasts.models
        ]
    )
    for column in ("train_start", "train_end", "test_start", "test_end"):
        folds[column] = _periods_to_times(folds[column], backtest.archive.grid.get_starts)
    folds["trained_to"] = _periods_to_times(
        folds["trained_to"], backtest.archive.grid.to_event_times
    )
    folds["fitted_at"] = pd.to_datetime(folds["fitted_at"], utc=True)
    return folds.astype({"fitted_at": folds["origin"].dtype, "chosen": "str"})


def _periods_to_times(
    periods: pd.Series, to_times: Callable[[np.ndarray], pd.DatetimeIndex]
) -> pd.Index:
    numbers = periods.astype(float)
    return to_times(numbers.fillna(0).to_numpy(int)).where(numbers.notna())


def _build_fold_record(origin_forecasts: OriginForecasts, name: str) -> dict[str, Any]:
    forecast, audit, periods = (
        origin_forecasts.models[name],
        origin_forecasts.audits[name],
        origin_forecasts.context.rows.periods,
    )
    prediction, trained = forecast.prediction, forecast.prediction.trained_on
    return {
        "model": name,
        "origin": origin_forecasts.origin,
        "status": "failed" if prediction.error else "incomplete" if forecast.error else "ok",
        "error": forecast.error,
        "verdict": audit.verdict if audit else "unaudited",
        "fitted_at": trained and trained.fitted_at,
        "train_start": trained and trained.first_period,
        "train_end": trained and trained.last_period + 1,
        "trained_to": trained and trained.last_period,
        "train_rows": trained.rows if trained else 0,
        "test_start": periods.min(),
        "test_end": periods.max() + 1,
        "test_rows": len(periods),
        "seconds": prediction.seconds,
        "reused": name in origin_forecasts.reused,
        "chosen": prediction.chosen,
    }
