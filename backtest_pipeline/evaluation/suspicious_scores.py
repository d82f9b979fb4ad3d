"""Detect implausibly good scores, the only sign of a wrong `available_at`."""

import numpy as np
import pandas as pd

from backtest_pipeline.ingest.table.factorization import to_categorical
from backtest_pipeline.metrics import divide_or_nan, sum_by_slice

_MIN_ROWS = 20
_MIN_ROWS_PER_SERIES_FIT = 10
_MODEL_RATIO = 0.1  # of the baseline's error
_FEATURE_RATIO = 0.15  # of the smaller of the baseline's error and the series' own variation
_KEYS = ["origin", "series", "horizon"]
_HINT = "Check that the data is really known as early as the study says. The audit cannot tell."


def find_suspicious_scores(
    forecasts: pd.DataFrame, covariates: pd.DataFrame, baseline: str
) -> list[tuple[str | None, str | None, str]] | None:
    """Return (model, source, message) for each model or feature implausibly close to the actuals.

    Return None if there are too few actuals or the baseline has no error.
    """
    models, actual = to_categorical(forecasts["model"]), forecasts["actual"].to_numpy(dtype=float)
    residuals = forecasts["forecast"].to_numpy(dtype=float) - actual
    sums = sum_by_slice(models.codes, np.abs(residuals, out=residuals), ~np.isnan(residuals))
    errors = pd.Series(divide_or_nan(*sums), models.categories)
    is_baseline_row = (models == baseline) & ~np.isnan(actual)
    if np.count_nonzero(is_baseline_row) < _MIN_ROWS or not errors[baseline] > 0:
        return None
    findings: list[tuple[str | None, str | None, str]] = [
        (
            str(model),
            None,
            f"Its mean absolute error is {error_ratio:.1%} of the baseline's, which is implausibly "
            "good. " + _HINT,
        )
        for model, error_ratio in (errors / errors[baseline]).items()
        if error_ratio < _MODEL_RATIO
    ]
    numeric_columns = covariates.drop(columns=_KEYS).select_dtypes("number").columns
    if not len(numeric_columns):
        return findings
    rows = forecasts.loc[is_baseline_row, [*_KEYS, "forecast", "actual"]]
    rows = rows.merge(covariates[[*_KEYS, *numeric_columns]], on=_KEYS)
    for column in numeric_columns:
        present = rows.loc[rows[column].notna(), ["series", "forecast", "actual", column]]
        # Also fit on ranks, to detect monotonic transforms of the target such as a logarithm.
        ranked = np.sort(present["actual"])[present[column].rank(method="min").to_numpy(int) - 1]
        error_ratio = min(
            _compute_residual_ratio(present, x) for x in (present[column].to_numpy(), ranked)
        )
        if error_ratio < _FEATURE_RATIO:
            message = (
                f"{column} nearly equals the target: a curve through it leaves {error_ratio:.1%} "
                f"of the baseline's error. {_HINT}"
            )
            findings.append((None, column.partition(".")[0], message))
    return findings


def _compute_residual_ratio(rows: pd.DataFrame, feature: np.ndarray) -> float:
    """Return the error of a linear fit on `feature`, relative to the reference error.

    The fit is per series if there are enough rows, and pooled otherwise.
    """
    if len(rows) < _MIN_ROWS:
        return np.inf
    series = pd.factorize(rows["series"])[0]
    if len(rows) < _MIN_ROWS_PER_SERIES_FIT * (series.max() + 1):
        series = np.zeros_like(series)

    def compute_series_mean(values: np.ndarray) -> np.ndarray:
        return (np.bincount(series, values) / np.bincount(series))[series]

    x, y = (values - compute_series_mean(values) for values in (feature, rows["actual"].to_numpy()))
    variance = compute_series_mean(x * x)
    slope = compute_series_mean(x * y) / np.where(variance > 0, variance, np.inf)
    reference_error = min((rows["forecast"] - rows["actual"]).abs().mean(), np.abs(y).mean())
    return np.abs(y - slope * x).mean() / reference_error if reference_error > 0 else np.inf
