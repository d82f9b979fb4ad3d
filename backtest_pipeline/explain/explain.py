"""Explain one of a backtest's forecasts. The forecast is read from the result, not recomputed."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.execution.executor import Executor, Task
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.forecast import format_model_error
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.explain.choices import resolve_origin, resolve_series, select_forecast_rows
from backtest_pipeline.explain.explanation import Explanation
from backtest_pipeline.explain.history import build_history
from backtest_pipeline.explain.plain_features import to_display_features
from backtest_pipeline.features.construction import select_feature_columns
from backtest_pipeline.features.rows import Feature, Rows
from backtest_pipeline.formatting import format_list, format_percent
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.holdout_mask import get_mask_start, mask_holdout
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.ingest.table.versions import END_OF_TIME
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.runtime.workers.pool import WorkerFailure
from backtest_pipeline.serving.next_forecast import validate_model_name
from backtest_pipeline.verdicts import DISQUALIFYING


def explain_result(
    result: Result, tables: Mapping[str, SourceTable], series: Any, origin: Any, model: str | None
) -> Explanation:
    """Explain a forecast of `result`, which was computed from `tables`.

    A `series`, `origin` or `model` of None is selected automatically.
    """
    study = result.study
    archive = Archive(study, mask_holdout(study, tables))
    folds = Folds(archive, pd.Timestamp.now(tz="UTC"))
    model = model or next(iter(result.rank_models(result.metrics())), get_first_candidate(study))
    validate_model_name(study, model)
    return build_explanation(
        folds,
        result,
        model,
        None if series is None else resolve_series(folds.archive.series, series),
        None if origin is None else resolve_origin(folds, origin),
    )


def get_first_candidate(study: Study) -> str:
    candidates = (name for name in study.models if name != study.baseline_model)
    return next(candidates, study.baseline_model)


def build_explanation(
    folds: Folds, result: Result, model: str, series: str | None, origin: pd.Timestamp | None
) -> Explanation:
    """Return the explanation. Any locked holdout must be masked in `folds`."""
    if (verdict := result.verdicts[model]) in DISQUALIFYING:
        raise InputError(
            f'"{model}" has no forecast to explain, since the audit\'s verdict on it is {verdict}. '
            "The report of the run says why."
        )
    forecasts = result.forecasts
    forecast_rows, selection_note = select_forecast_rows(
        forecasts[forecasts["model"] == model], series, origin
    )
    series, origin = forecast_rows["series"].iloc[0], forecast_rows["origin"].iloc[0]
    fold, series_index = folds.get_fold(origin), folds.archive.series.get_loc(series)
    rows, periods = (
        fold.rows[fold.rows.series == series_index],
        pd.DatetimeIndex(forecast_rows["event_time"]),
    )
    fold_record = result.folds.set_index(["model", "origin"]).loc[model, origin]
    chosen = fold_record["chosen"] if pd.notna(fold_record["chosen"]) else None
    model_inputs = _get_model_inputs(folds, chosen or model, fold, rows)
    notes = [*filter(None, [selection_note]), *_describe_model(result, model, origin, fold_record)]
    notes += (
        [f"Its features could not be made: {model_inputs}"] if isinstance(model_inputs, str) else []
    )
    features = (
        {}
        if isinstance(model_inputs, str)
        else to_display_features(fold.study.frequency, model_inputs)
    )
    names = [chosen] if chosen else folds.study.models[model].list_members()
    all_model_rows = forecasts[(forecasts["origin"] == origin) & (forecasts["series"] == series)]
    members = {
        n: all_model_rows["forecast"][all_model_rows["model"] == n].to_numpy() for n in names
    }
    return Explanation(
        model,
        series,
        origin,
        notes,
        build_history(folds.archive, fold.snapshot, series_index),
        pd.DataFrame(features, periods),
        _build_forecast_frame(folds, fold, rows, forecast_rows),
        pd.DataFrame({name: values for name, values in members.items() if len(values)}, periods),
    )


def _describe_model(
    result: Result, model: str, origin: pd.Timestamp, fold_record: pd.Series
) -> list[str]:
    study, settings = result.study, result.study.models[model]
    kind = f"{settings.kind}: {getattr(settings, settings.kind)}"
    if members := settings.list_members():
        kind = f"{settings.kind} of {format_list(members, 20)}"
    notes = [f"{kind}. Audit: {result.verdicts[model]}. Times are in {study.timezone}."]
    if description := settings.describe_model(study):
        notes.append(f"It is {description}.")
    if pd.notna(fold_record["fitted_at"]) and fold_record["train_rows"]:
        notes.append(
            f"It was fitted on {fold_record['fitted_at']:%Y-%m-%d}, to "
            f"{fold_record['train_rows']:,} rows from {fold_record['train_start']:%Y-%m-%d} on."
        )
    if pd.notna(fold_record["chosen"]):
        notes.append(f"It took the forecast of {fold_record['chosen']}, the best until then.")
    if (weights := result.weights) is not None:
        weights = weights[(weights["model"] == model) & (weights["origin"] == origin)]
        weight_texts = [
            f"{n} {format_percent(w, digits=0)}" for n, w in weights[["member", "weight"]].values
        ]
        notes += [f"Weights: {', '.join(weight_texts)}."] if weight_texts else []
    if study.reconcile == "mint":
        notes.append("Forecasts are then adjusted to agree with the forecasts of their totals.")
    if pd.notna(fold_record["error"]):
        notes.append(f"It failed at this origin: {fold_record['error']}")
    return notes


def _get_model_inputs(folds: Folds, name: str, fold: Fold, rows: Rows) -> dict[str, Feature] | str:
    """Return the features of `rows`, or an error message if they cannot be built."""
    settings, series = folds.study.models[name], int(rows.series[0])
    # In a reconciled model, one of its members holds the features.
    parts = [folds.forecasters[member] for member in folds.with_members([name])]
    learner = next((part for part in parts if part.features and part.settings == settings), None)
    if learner is None:
        return _read_source_columns(folds.study, name, fold, rows)
    task = Task(fold.origin, learner.name, series)
    if not (learner.features and learner.features.config.function):
        return _compute_series_features(folds, task)
    with Executor() as executor:  # The user's code runs only in a worker.
        ((_, outcome, _),) = executor.map_isolated("", _compute_series_features, folds, [task])
    return f"the function {outcome.cause}." if isinstance(outcome, WorkerFailure) else outcome


def _compute_series_features(folds: Folds, task: Task) -> dict[str, Feature] | str:
    model, fold = folds.forecasters[task.model], folds.get_fold(task.origin)
    assert model.features
    if model.features.config.function:
        try:
            model.load_code()
            fold.get_all_features(model.features)
        except (Exception, SystemExit) as error:
            return format_model_error(error)
    return fold.get_all_features(model.features)[fold.rows.series == task.detail].features


def _read_source_columns(study: Study, name: str, fold: Fold, rows: Rows) -> dict[str, Feature]:
    """Return the source values known at the origin, for a model without feature rows."""
    settings, snapshot = study.models[name], fold.snapshot
    feature_settings = settings.get_features(study) or Features(
        all_columns=settings.reads_every_column
    )
    readers = {
        column: (column, snapshot.get_values)
        for column in (
            *settings.get_forecast_columns(),
            *select_feature_columns(snapshot, feature_settings),
        )
    }
    readers |= {
        f"latest:{column}": (column, snapshot.get_latest_values)
        for column in feature_settings.latest
    }
    features = {}
    for label, (column, read) in readers.items():
        with suppress(InputError):  # Only the user's own code can match that source's series.
            features[label] = Feature("covariate", read(column, rows.series, rows.periods)[0])
    return features


def _build_forecast_frame(
    folds: Folds, fold: Fold, rows: Rows, forecast_rows: pd.DataFrame
) -> pd.DataFrame:
    archive, study = folds.archive, folds.study
    is_locked = np.zeros(len(rows), bool)
    if study.holdout:
        is_locked = archive.grid.get_starts(rows.periods) >= get_mask_start(study, archive.grid)
    reasons = {
        "the model failed, so this is a fallback's": forecast_rows["fallback"],
        "none was issued": forecast_rows["forecast"].isna(),
        "0 by `zero_when`": fold.snapshot.match_zero_when(rows.series, rows.periods),
        "in the locked holdout": is_locked,
        "left out by `exclude`": archive.match_conditions(
            study.exclude, rows.series, rows.periods, END_OF_TIME
        ),
        "the actual may still be revised": forecast_rows["provisional"],
    }
    forecast_columns = forecast_rows.set_index("event_time").filter(
        regex=r"^(horizon|forecast|q\d.*)$"
    )
    actual = forecast_rows["actual"].to_numpy()
    return forecast_columns.assign(
        actual=actual,
        error=forecast_columns["forecast"] - actual,
        note=np.select([np.asarray(mask) for mask in reasons.values()], list(reasons), ""),
    )
