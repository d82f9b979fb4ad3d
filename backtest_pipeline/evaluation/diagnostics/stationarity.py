"""Stationarity tests of the target."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.runtime.chunks import iter_chunks
from backtest_pipeline.runtime.workers.resources import get_thread_pools

MAX_SERIES = 20
MAX_PERIODS = 1000
MIN_PERIODS = 20
MAX_POINTS = 300


def compute_stationarity(labels: pd.DataFrame) -> dict[str, Any]:
    """Return ADF tests of the total and sampled series, and the total's rolling statistics.

    `labels` has the columns series, event_time and value. The first two may be categoricals.
    """
    series, period = pd.Categorical(labels["series"]), pd.Categorical(labels["event_time"])
    values = labels["value"].to_numpy(dtype=float)
    sums, counts = _sum_by_category(series, lambda rows: values[rows])
    means = sums / np.maximum(counts, 1)
    # A missing series counts at its mean, or each gap and each late report would be a dip.
    deviations, report_counts = _sum_by_category(
        period, lambda rows: values[rows] - means[series.codes[rows]]
    )
    total = pd.Series(deviations + means.sum(), period.categories)[report_counts > 0].sort_index()
    names = series.categories[counts > 0].sort_values()
    tests = {}
    for name in names[np.sort(np.random.default_rng(0).permutation(len(names))[:MAX_SERIES])]:
        rows = np.flatnonzero(series == name)
        series_values = values[rows[period.categories[period.codes[rows]].argsort()]]
        tests[str(name)] = run_adf_test(series_values[np.isfinite(series_values)])
    window = max(2, len(total) // 20)
    plotted_positions = np.unique(np.linspace(window - 1, len(total) - 1, MAX_POINTS).astype(int))
    plotted_positions = plotted_positions if len(total) >= window else plotted_positions[:0]
    return {
        "total": run_adf_test(total.to_numpy()),
        "series": {name: test for name, test in tests.items() if test},
        "rolling": {
            "window": window,
            "event_time": [time.isoformat() for time in total.index[plotted_positions]],
            "mean": total.rolling(window).mean().to_numpy()[plotted_positions].tolist(),
            "spread": total.rolling(window).std().to_numpy()[plotted_positions].tolist(),
        },
    }


def _sum_by_category(
    groups: pd.Categorical, get_values: Callable[[slice], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum and the count of the finite values in each category of `groups`."""
    sums, counts = np.zeros(len(groups.categories)), np.zeros(len(groups.categories), dtype=int)
    for rows in iter_chunks(len(groups)):
        values = get_values(rows)
        finite = np.isfinite(values)
        codes = groups.codes[rows][finite].astype(np.intp)
        np.add.at(sums, codes, values[finite])
        np.add.at(counts, codes, 1)
    return sums, counts


def run_adf_test(values: np.ndarray) -> dict[str, float] | None:
    """Return the augmented Dickey-Fuller test (constant, lags by AIC), or None if infeasible."""
    values = values[-MAX_PERIODS:]
    if len(values) < MIN_PERIODS or np.ptp(values) == 0:
        return None
    # Four times as fast as statsmodels' `adfuller`, which fits a regression for each lag.
    from arch.unitroot import ADF
    from arch.utility.exceptions import InfeasibleTestException

    test = ADF((values - values.mean()) / values.std(), trend="c", method="aic")
    try:
        # On matrices this small, BLAS threads mostly wait for each other.
        with np.errstate(divide="ignore", invalid="ignore"), get_thread_pools().limit(limits=1):
            return {"statistic": float(test.stat), "p": float(test.pvalue), "lags": int(test.lags)}
    except InfeasibleTestException:  # an exact pattern, or almost nothing but zeros
        return None
