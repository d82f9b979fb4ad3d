"""Resample values from a source's periods to the study's."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Rule, Source
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.history.label_arrays import LabelArrays
from backtest_pipeline.history.labels import NO_PERIOD, Cells, Labels
from backtest_pipeline.ingest.parsing.values import cast_to_column_type
from backtest_pipeline.ingest.table.versions import Cutoff, VersionedTable


def resample_column(
    grid: PeriodGrid,
    versions: VersionedTable,
    column: str,
    series: np.ndarray,
    periods: np.ndarray,
    cutoff: Cutoff,
    last: np.ndarray | int = -NO_PERIOD,
) -> Cells:
    """Return `column` for `periods` of `grid`, reading source periods up to `last`."""
    group_indices, source_periods = map_periods(grid, periods, versions.grid)
    cutoff, last = (
        np.take(limit, group_indices) if np.ndim(limit) else limit for limit in (cutoff, last)
    )
    rows = versions.find_latest_rows(series[group_indices], source_periods, cutoff)
    rows[source_periods > last] = -1
    cells = fill_absent(versions.source, column, versions.get_cells(column, rows))
    return aggregate_cells(cells, group_indices, len(series), versions.source.get_rule(column))


def fill_absent(source: Source, column: str, cells: Cells) -> Cells:
    """Return `cells` with missing values replaced by the column's `absent` value, if it has one."""
    values, known_at = cells
    if (absent := source.absent.get(column)) is None:
        return cells
    return np.where(pd.isna(values), cast_to_column_type(values, absent), values), known_at


def resample_labels(
    arrays: LabelArrays, source_grid: PeriodGrid, grid: PeriodGrid, rule: Rule | None
) -> LabelArrays:
    """Return `arrays` aggregated to `grid`. A partly known period has no value."""
    known = Labels.from_arrays(arrays)
    if not len(known):
        return arrays
    codes, distinct = pd.factorize(known.periods)
    periods = grid.locate_instants(source_grid.get_starts(distinct))[codes]
    is_group_start = np.append(True, (np.diff(periods) != 0) | (np.diff(known.series) != 0))
    series, periods = known.series[is_group_start], periods[is_group_start]
    group_indices, source_periods = map_periods(grid, periods, source_grid)
    values, known_at = aggregate_cells(
        known.get_cells(known.find_positions(series[group_indices], source_periods)),
        group_indices,
        len(series),
        rule,
    )
    is_complete = ~np.isnan(values)
    bounds = series[is_complete].searchsorted(np.arange(len(arrays.bounds)))
    return LabelArrays(
        periods[is_complete], values[is_complete], known_at[is_complete], bounds, grid
    )


def map_periods(
    grid: PeriodGrid, periods: np.ndarray, source_grid: PeriodGrid | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return (indices into `periods`, source periods) for the source periods that make up each.

    A finer period belongs to the period in which it starts. Otherwise each of `periods` maps to the
    one source period that contains its midpoint.
    """
    indices = np.arange(len(periods))
    if source_grid is None:
        return indices, np.zeros_like(periods)
    if (source_grid.step, source_grid.phase) == (grid.step, grid.phase):
        return indices, periods
    starts, ends = grid.get_nominal_starts(periods), grid.get_starts(periods + 1)
    if source_grid.step.seconds >= grid.step.seconds:
        return indices, source_grid.locate_instants(starts + (ends - starts) / 2)
    microsecond = pd.Timedelta(microseconds=1)
    first, last = (
        source_grid.locate_instants(starts - microsecond) + 1,
        source_grid.locate_instants(ends - microsecond),
    )
    counts = last - first + 1
    group_indices = np.repeat(indices, counts)
    return group_indices, (first - np.cumsum(counts) + counts)[group_indices] + np.arange(
        len(group_indices)
    )


def aggregate_cells(
    cells: Cells, group_indices: np.ndarray, count: int, rule: Rule | None
) -> Cells:
    """Return one value for each of `count` groups, missing unless all of its cells are known."""
    values, known_at = cells
    if len(group_indices) == count:
        return cells
    starts = np.searchsorted(group_indices, np.arange(count))
    ends = np.append(starts[1:], len(group_indices))
    if rule in ("first", "last"):
        combined = values[starts if rule == "first" else ends - 1]
    else:
        ufunc = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}[str(rule)]
        combined = ufunc.reduceat(values, starts) / (ends - starts if rule == "mean" else 1)
    combined[np.logical_or.reduceat(pd.isna(values), starts)] = None
    return combined, np.maximum.reduceat(known_at, starts)
