"""The forecast for one origin, shared by the backtest, audit, holdout, production and replay."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.features.feature_cache import FeatureFunctionError
from backtest_pipeline.features.lags import forecast_seasonal_naive
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.hierarchy.sums import Totals, compute_totals
from backtest_pipeline.models.intervals.conformal import format_quantile_column
from backtest_pipeline.models.intervals.quantiles import (
    apply_output_settings,
    complete_quantiles,
    get_quantile_levels,
)
from backtest_pipeline.runtime.portable.tracebacks import describe_with_line, format_user_traceback

Columns = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Forecast:
    """One model at one origin, with a value in every row."""

    prediction: Prediction
    columns: Columns  # forecast, and the study's quantiles
    fallback: np.ndarray  # the rows for which the model gave no forecast
    totals: Totals | None = None
    missed: bool = False  # no forecast had been issued for those rows, which is not a failure

    @property
    def error(self) -> str | None:
        if self.prediction.error or self.missed or not (missing := int(self.fallback.sum())):
            return self.prediction.error
        return f"{missing:,} of {len(self.fallback):,} forecasts are missing or not finite."


def forecast_origin(
    model: Forecaster,
    fold: Fold,
    upstream: Upstream,
    fit_origin: pd.Timestamp,
    fallback: Forecast | None = None,
) -> Forecast:
    """Fit, predict, add intervals, zero closed periods, fill failed rows, and compute totals.

    Intervals depend on the predictions of earlier origins, so a backtest first makes all of those
    in parallel. It then passes this origin's prediction in `upstream`, and it is not made again.
    """
    prediction = upstream.predictions.get((model.name, fold.origin))
    if prediction is None:
        (prediction,), _ = predict_origins(
            model, fold.get_earlier_fold(fit_origin), [(fold, upstream)]
        )
    past = upstream.get_past_forecasts(model.name, fold)
    levels, point = get_quantile_levels(fold.study, model.settings), model.settings.point
    columns = _to_columns(fold, complete_quantiles(fold, prediction, past, levels, point))
    if (closed := fold.snapshot.match_zero_when(fold.rows.series, fold.rows.periods)).any():
        columns = {name: np.where(closed, 0.0, values) for name, values in columns.items()}
    failed = ~np.logical_and.reduce([np.isfinite(values) for values in columns.values()])
    if failed.any():
        fallback_columns = fallback.columns if fallback else _forecast_last_resort(fold, upstream)
        columns = {
            name: np.where(failed, fallback_columns[name], values)
            for name, values in columns.items()
        }
    totals = None
    if fold.study.has_totals:
        # If the fallback fills every row, its errors calibrate the totals.
        fallback_totals = fallback and prediction.is_blank and fallback.totals
        totals = fallback_totals or compute_totals(fold, fold.series, columns, past)
    missed = model.settings.can_omit_forecasts(fold.study) and not prediction.error
    return Forecast(prediction, columns, failed, totals, missed)


def predict_origins(
    model: Forecaster, fit_fold: Fold, folds: Sequence[tuple[Fold, Upstream]]
) -> tuple[list[Prediction], Any]:
    """Fit once on `fit_fold`, and return the predictions for `folds` and the fitted model.

    A failure is recorded in its prediction, never raised.
    """
    start_time, predictions = time.perf_counter(), []
    try:
        fitted = model.fit(fit_fold)
    except (Exception, SystemExit) as error:
        return [_make_failed_prediction(fold, error) for fold, _ in folds], None
    for fold, upstream in folds:
        try:
            prediction = model.predict(fitted, fold, upstream)
            if prediction.forecast.shape != (len(fold.rows),):
                raise ValueError(
                    f"it gave {prediction.forecast.size} values for {len(fold.rows)} rows."
                )
            prediction = apply_output_settings(model.settings, prediction)
        except (Exception, SystemExit) as error:
            prediction = _make_failed_prediction(fold, error)
        predictions.append(replace(prediction, seconds=time.perf_counter() - start_time))
        start_time = time.perf_counter()
    return predictions, fitted


def format_model_error(error: BaseException) -> str:
    return str(error) if isinstance(error, FeatureFunctionError) else describe_with_line(error)


def _make_failed_prediction(fold: Fold, error: BaseException) -> Prediction:
    return Prediction.from_error(fold.rows, format_model_error(error), format_user_traceback(error))


def _to_columns(fold: Fold, prediction: Prediction) -> Columns:
    quantile_columns = {
        format_quantile_column(level): prediction.quantiles[level] for level in fold.study.quantiles
    }
    return {"forecast": prediction.forecast, **quantile_columns}


def _forecast_last_resort(fold: Fold, upstream: Upstream) -> Columns:
    """Return the seasonal naive forecast, for when the baseline itself has failed or leaked."""
    values, _ = forecast_seasonal_naive(fold.snapshot.labels, fold.rows, fold.study.season_length)
    prediction, empty_history = (
        Prediction(fold.rows, values),
        Upstream(upstream.series).get_past_forecasts("", fold),
    )
    return _to_columns(
        fold, complete_quantiles(fold, prediction, empty_history, fold.study.quantiles)
    )
