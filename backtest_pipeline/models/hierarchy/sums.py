"""The sums of one forecast, with their quantiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.models.base import PastForecasts
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.hierarchy.history import iter_past_origins
from backtest_pipeline.models.hierarchy.structure import Hierarchy
from backtest_pipeline.models.hierarchy.sum_intervals import compute_sum_quantiles
from backtest_pipeline.models.inactive_series import is_inactive
from backtest_pipeline.models.intervals.conformal import format_quantile_column

_MIN_KNOWN_SHARE = 0.85  # share of a past sum's terms that need actuals for its error to count


@dataclass(frozen=True, eq=False)
class Totals:
    hierarchy: Hierarchy
    columns: dict[str, np.ndarray]  # forecast and the quantiles, for each of the hierarchy's rows

    def get_audited_values(self) -> dict[str, Any]:
        """Return the values that the audit compares."""
        members = self.hierarchy.matrix.indices
        return {"sums": self.hierarchy.labels.to_numpy(), "members": members, **self.columns}


def compute_totals(
    fold: Fold,
    series: np.ndarray,
    columns: Mapping[str, np.ndarray],
    past: PastForecasts,
    new_forecasts: pd.DataFrame | None = None,
) -> Totals:
    """Return the sums of `columns`, which contain every horizon of `series`.

    Args:
        past: the earlier forecasts of the model that serves each series.
        new_forecasts: the same columns, and `series`, for series without history. They have no
            past errors, so their quantiles are summed.
    """
    hierarchy = Hierarchy.from_snapshot(fold.snapshot, series)
    summed = {name: hierarchy.aggregate_values(values) for name, values in columns.items()}
    if levels := fold.study.quantiles:
        names = list(map(format_quantile_column, levels))
        summed_quantiles = np.column_stack([summed[name] for name in names])
        bounds = _compute_quantiles(
            fold,
            hierarchy,
            summed["forecast"],
            summed_quantiles,
            _compute_past_sums(fold, hierarchy, series, past),
        )
        summed |= dict(zip(names, bounds.T, strict=True))
    totals = Totals(hierarchy, summed)
    return (
        totals
        if new_forecasts is None or new_forecasts.empty
        else _add_new_series(fold, series, totals, new_forecasts)
    )


def _add_new_series(
    fold: Fold, series: np.ndarray, totals: Totals, new_forecasts: pd.DataFrame
) -> Totals:
    extended = Hierarchy.from_snapshot(
        fold.snapshot, series, new_forecasts["series"].unique().tolist()
    )
    extended_keys, original_keys = (
        pd.MultiIndex.from_arrays(list(h.build_row_keys().values()))
        for h in (extended, totals.hierarchy)
    )
    positions, zeros = (
        extended_keys.get_indexer(original_keys),
        np.zeros(len(series) * extended.horizon),
    )
    columns = {
        name: extended.aggregate_values(np.append(zeros, new_forecasts[name]))
        for name in totals.columns
    }
    for name, values in totals.columns.items():
        columns[name][positions] += values
    return Totals(extended, columns)


def _compute_past_sums(
    fold: Fold, hierarchy: Hierarchy, series: np.ndarray, past: PastForecasts
) -> np.ndarray:
    """Return past forecasts and actuals by origin and row, summed over the terms with an actual.

    Otherwise one stock-out among a thousand series would leave their total without any error.
    """
    inactive, past_sums = is_inactive(fold.snapshot, series)[:, None], []
    for past_origin in iter_past_origins(fold.snapshot, series, past):
        known = np.isfinite(past_origin.forecast + past_origin.actual)
        count, due = (
            hierarchy.aggregate_values(known),
            hierarchy.aggregate_values(known | (past_origin.has_forecast & ~inactive)),
        )
        sums = [
            hierarchy.aggregate_values(np.where(known, values, 0))
            for values in (past_origin.forecast, past_origin.actual)
        ]
        past_sums.append(np.where((count > 0) & (count >= _MIN_KNOWN_SHARE * due), sums, np.nan))
    return np.stack(past_sums, axis=1) if past_sums else np.empty((2, 0, 0))


def _compute_quantiles(
    fold: Fold,
    hierarchy: Hierarchy,
    forecast: np.ndarray,
    summed_quantiles: np.ndarray,
    past: np.ndarray,
) -> np.ndarray:
    """Return each row's quantiles, using `summed_quantiles` for a sum with too few past errors."""
    levels, bounds = np.array(fold.study.quantiles), summed_quantiles.copy()
    for rows in hierarchy.iter_row_groups() if past.size else ():
        estimated = compute_sum_quantiles(
            forecast[rows], past[0][:, rows], past[1][:, rows], levels
        )
        bounds[rows] = np.where(np.isnan(estimated), summed_quantiles[rows], estimated)
    # A sum without uncertainty, such as a closed week, keeps its zero-width interval.
    is_deterministic = (summed_quantiles == forecast[:, None]).all(axis=1, keepdims=True)
    return np.where(is_deterministic, summed_quantiles, np.maximum(bounds, fold.lower_bound))
