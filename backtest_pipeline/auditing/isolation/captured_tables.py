"""Copies of a source that a forecaster references, such as a frame in a notebook's variable.

Probes of the sources reach neither these copies nor statistics of them, so their future values are
perturbed in place. All of this runs only in the isolated process.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.isolation.captured_summaries import (
    compute_future_summaries,
    is_among,
    is_computed,
)
from backtest_pipeline.auditing.probes.definitions import ProbedSource
from backtest_pipeline.auditing.probes.frames import is_time
from backtest_pipeline.auditing.probes.perturbation import get_observed_range, perturb_column
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.runtime.child_audit import HeldTable
from backtest_pipeline.runtime.tracing.table_values import list_held_tables

_MIN_DISTINCT_VALUES = 5  # required to match a column by its values instead of its name
_SPARSE_GAP_RATIO = 4  # periods from one date to the next
_DATE = r"\d{4}-\d\d|\d\d?[-/.]\d\d?[-/.]\d\d"


def find_captured_tables(forecaster: Any, sources: Collection[ProbedSource]) -> list[str]:
    """Return names of referenced tables that hold source values not yet known at the origin."""
    return sorted({reference.name for reference, _, _ in _iter_future_cells(forecaster, sources)})


def with_perturbed_captured_tables(
    forecaster: Callable, sources: Collection[ProbedSource]
) -> Callable:
    """Wrap `forecaster` to perturb the future cells of the tables that it references."""

    def forecast_after_perturbation(frames: Any, origin: pd.Timestamp) -> Any:
        for reference, table, cells in list(_iter_future_cells(forecaster, sources)):
            perturbed = table.copy(deep=False)
            for position, rows in cells.items():
                column, draws = table.iloc[:, position], np.random.default_rng(0).random(len(rows))
                new = perturb_column(column, get_observed_range(column), rows, "blank", True, draws)
                # A single value has no range to perturb within.
                is_single_float = len(column) == 1 and column.dtype.kind == "f"
                perturbed.isetitem(position, 1.5 * column if is_single_float else new)
            reference.write_back(perturbed, list(cells))
        return forecaster(frames, origin)

    return forecast_after_perturbation


@dataclass(frozen=True, eq=False)
class _SourceColumn:
    source: ProbedSource
    name: str

    @cached_property
    def values(self) -> pd.Series:
        return self.source.frame[self.name]

    @cached_property
    def known(self) -> np.ndarray:
        return ~self.source.timeline.future & self.values.notna().to_numpy()

    @cached_property
    def times(self) -> pd.Series | None:
        time = self.source.timeline.structure.time
        return None if time is None else _to_wall_clock(self.source.frame[time], self.origin)

    @property
    def origin(self) -> pd.Timestamp:
        return self.source.timeline.origin

    @cached_property
    def first_unknown_period(self) -> pd.Timestamp:
        """The period after the latest known one, or NaT."""
        if self.times is None or not self.known.any():
            return pd.NaT
        return self.times[self.times > self.times[self.known].max()].min()

    @cached_property
    def _numbers(self) -> pd.Series:
        return self.values.dropna().astype(float)

    @cached_property
    def _distinct(self) -> pd.Index:
        return pd.Index(self._numbers.unique())

    @cached_property
    def _distinct_by_day(self) -> pd.Index:
        assert self.times is not None
        return pd.Index(_combine_with_day(self._numbers, self.times[self.values.notna()]).unique())

    @cached_property
    def _known_counts(self) -> pd.Series:
        """For each value that occurs in a future row, the number of known rows that have it."""
        later = self.values[self.source.timeline.future].dropna().unique()
        return self.values[self.known].value_counts().reindex(later, fill_value=0)

    def is_copied_in(self, column: pd.Series, time_column: pd.Series | None) -> bool:
        """Match `column` by name, or by values: all of them, or far more than by chance."""
        if column.name == self.name and not self._is_event_list(time_column):
            return True
        if not {column.dtype.kind, self.values.dtype.kind} <= set("iuf"):
            return False
        copy_values, source_values = column.dropna().astype(float), self._numbers
        if copy_values.nunique() < _MIN_DISTINCT_VALUES or copy_values.is_monotonic_increasing:
            return False
        if (
            len(copy_values) == len(source_values)
            and (np.sort(copy_values) == np.sort(source_values)).all()
        ):
            return True
        if time_column is None or self.times is None:
            candidates = self._distinct
        else:
            copy_values, candidates = (
                _combine_with_day(copy_values, time_column[copy_values.index]),
                self._distinct_by_day,
            )
        share, chance_share = (
            (candidates.get_indexer(copy_values + offset) >= 0).mean() for offset in (0, 1)
        )
        return share > 0.9 and chance_share < 0.5

    def _is_event_list(self, time_column: pd.Series | None) -> bool:
        """Return whether the dates are far apart and irregular, as in a table of holidays."""
        if time_column is None or self.times is None:
            return False
        copy_gaps, source_gaps = (
            np.diff(np.unique(times.dropna())) for times in (time_column, self.times)
        )
        if not (len(copy_gaps) and len(source_gaps)):
            return False
        return (
            copy_gaps.mean() > _SPARSE_GAP_RATIO * np.median(source_gaps)
            and copy_gaps.max() > 1.2 * copy_gaps.min()
        )

    def find_unknown_rows(
        self, column: pd.Series, time_columns: dict[Any, pd.Series]
    ) -> np.ndarray:
        """Return a mask of the rows of the copy `column` that were not known at the origin."""
        origin, unknown = self.origin.tz_localize(None), self.first_unknown_period
        if AVAILABLE_AT in time_columns:
            return (time_columns[AVAILABLE_AT] >= origin).to_numpy()
        if not time_columns:
            # Select the future values that occur more often in `column` than in the known rows.
            counts = column.value_counts()
            return column.isin(
                counts.index[counts > self._known_counts.reindex(counts.index)]
            ).to_numpy()
        after = [time_column >= origin for time_column in time_columns.values()]
        if not unknown <= origin:  # A plan has known rows ahead, so all of a row's times count.
            return np.all(after, axis=0)
        return np.any(after, axis=0) | np.all([c >= unknown for c in time_columns.values()], axis=0)


def _iter_future_cells(
    forecaster: Any, sources: Collection[ProbedSource]
) -> Iterator[tuple[HeldTable, pd.DataFrame, dict[int, np.ndarray]]]:
    """Yield each referenced table, with the rows to perturb in each of its columns."""
    originals = [_SourceColumn(source, name) for source in sources for name in source.columns]
    summaries = cache(lambda: np.sort(np.concatenate([*map(compute_future_summaries, sources)])))
    for reference in list_held_tables(forecaster) if originals else ():
        table = reference.table
        time_columns, cells = _find_time_columns(table, originals[0].origin), {}
        first = next(
            (time_column for name, time_column in time_columns.items() if name != AVAILABLE_AT),
            None,
        )
        for position, (_, column) in enumerate(table.reset_index(drop=True).items()):
            if original := next((o for o in originals if o.is_copied_in(column, first)), None):
                cells[position] = original.find_unknown_rows(column, time_columns)
        if cells and time_columns:  # Lags and the like, beside a copy, were made from it.
            derived_positions = [n for n, kind in enumerate(table.dtypes) if kind.kind == "f"]
            unknown = np.logical_or.reduce(list(cells.values()))
            cells |= {position: unknown for position in derived_positions if position not in cells}
        elif not time_columns:
            for position in (n for n, kind in enumerate(table.dtypes) if kind.kind == "f"):
                numbers = table.iloc[:, position].to_numpy(float, na_value=np.nan)
                if is_computed(numbers).any():
                    cells[position] = is_among(numbers, summaries()) | cells.get(position, False)
        if future := {n: np.flatnonzero(rows) for n, rows in cells.items() if rows.any()}:
            yield reference, table, future


def _find_time_columns(table: pd.DataFrame, origin: pd.Timestamp) -> dict[Any, pd.Series]:
    """Return the times in the index and columns of `table`, whether text, dates or periods."""
    levels = [table.index.get_level_values(n) for n in range(table.index.nlevels)]
    named = [(level.name or ("level", n), level) for n, level in enumerate(levels)]
    times = {name: _parse_times(pd.Index(cells)) for name, cells in (*named, *table.items())}
    return {
        name: _to_wall_clock(parsed, origin) for name, parsed in times.items() if parsed is not None
    }


def _parse_times(cells: pd.Index) -> pd.Series | None:
    if isinstance(cells, pd.PeriodIndex):
        return pd.Series(cells.start_time)
    if is_time(pd.Series(cells)):
        return pd.Series(cells)
    if cells.dtype.kind in "biufc" or cells.empty:
        return None
    if not pd.Series(cells[:20].astype(str)).str.match(_DATE).any():
        return None
    codes, texts = pd.factorize(cells.astype(str), use_na_sentinel=False)
    with warnings.catch_warnings(action="ignore"):
        has_offset = bool(texts.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[-+]\d\d:?\d\d)$").any())
        candidates = [
            pd.to_datetime(texts, "coerce", day_first, utc=has_offset)
            for day_first in (False, True)
        ]
    return pd.Series(min(candidates, key=lambda times: times.isna().sum())[codes])


def _to_wall_clock(times: pd.Series, origin: pd.Timestamp) -> pd.Series:
    has_zone = times.dt.tz is not None and origin.tz is not None
    return (times.dt.tz_convert(origin.tz) if has_zone else times).dt.tz_localize(None)


def _combine_with_day(numbers: pd.Series, times: pd.Series) -> pd.Series:
    """Return each (number, day) pair as a complex number, which an index looks up quickly."""
    return numbers + 1j * times.to_numpy().astype("M8[D]").astype(float)
