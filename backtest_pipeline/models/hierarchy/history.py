"""The history of the sums, as known at an origin."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.models.base import PastForecasts
from backtest_pipeline.models.hierarchy.structure import Hierarchy
from backtest_pipeline.models.inactive_series import is_inactive
from backtest_pipeline.runtime.chunks import iter_chunks

_BATCH_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class PastOrigin:
    """Arrays of shape (series, horizon). A closed period has neither a forecast nor an actual."""

    forecast: np.ndarray
    actual: np.ndarray  # NaN where it is not known yet
    has_forecast: np.ndarray  # False also for a series that had not started then
    closed: np.ndarray


def iter_past_origins(
    snapshot: Snapshot, series: np.ndarray, past: PastForecasts
) -> Iterator[PastOrigin]:
    """Yield the forecasts of `series` at each earlier origin, with actuals known in `snapshot`."""
    # the last entry is for series that the fold lacks
    position = np.full(len(snapshot.series) + 1, -1)
    position[series] = np.arange(len(series))
    shape = len(series), snapshot.study.horizon
    row_indices = np.flatnonzero(
        (position[past.rows.series] >= 0) & (past.rows.horizons <= shape[1])
    )
    closed, actual = np.empty(len(row_indices), bool), np.empty(len(row_indices))
    for chunk in iter_chunks(len(row_indices)):
        coordinates = past.rows[row_indices[chunk]].arrays[:2]
        closed[chunk], actual[chunk] = (
            snapshot.match_zero_when(*coordinates),
            _lookup_labels(snapshot, *coordinates),
        )
    ends = row_indices.searchsorted(np.cumsum(np.bincount(past.origin)))
    for origin_rows in starmap(slice, pairwise([0, *ends])):
        rows = past.rows[row_indices[origin_rows]]
        cells = position[rows.series], rows.horizons - 1
        past_origin = PastOrigin(*np.full((2, *shape), np.nan), *np.zeros((2, *shape), bool))
        past_origin.forecast[cells] = np.where(
            closed[origin_rows], np.nan, past.forecast[row_indices[origin_rows]]
        )
        past_origin.actual[cells] = actual[origin_rows]
        past_origin.has_forecast[cells], past_origin.closed[cells] = (
            ~closed[origin_rows],
            closed[origin_rows],
        )
        yield past_origin


def aggregate_history(
    snapshot: Snapshot, hierarchy: Hierarchy, series: np.ndarray, periods: np.ndarray
) -> np.ndarray:
    """Return a (sum, period) array. `periods` must start at the earliest label's period.

    A series contributes 0 before its first value, while closed, and throughout if it is inactive.
    Any other gap makes the sum NaN.
    """
    inactive, has_started = is_inactive(snapshot, series), np.zeros((len(series), 1), bool)
    tables = [np.empty((len(hierarchy.names), 0))]
    for cell_series, cell_periods in iter_cell_batches(series, periods):
        values = _lookup_labels(snapshot, cell_series, cell_periods).reshape(len(series), -1)
        values[inactive] = np.nan
        has_started = np.logical_or.accumulate(~np.isnan(values), axis=1) | has_started[:, -1:]
        due, gaps = has_started.flatten(), np.flatnonzero(has_started & np.isnan(values))
        due[gaps] = ~snapshot.match_zero_when(cell_series[gaps], cell_periods[gaps])
        due = due.reshape(has_started.shape)
        sums = hierarchy.matrix @ np.where(due, values, 0)
        tables.append(np.where(hierarchy.matrix @ due > 0, sums, np.nan))
    return np.hstack(tables)


def iter_cell_batches(
    series: np.ndarray, periods: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the Cartesian product of `series` and `periods`, in batches of periods."""
    step = max(1, _BATCH_CELLS // max(1, len(series)))
    for start in range(0, len(periods), step):
        batch_periods = periods[start : start + step]
        yield series.repeat(len(batch_periods)), np.tile(batch_periods, len(series))


def _lookup_labels(snapshot: Snapshot, series: np.ndarray, periods: np.ndarray) -> np.ndarray:
    return snapshot.labels.get_cells(snapshot.labels.find_positions(series, periods))[0]
