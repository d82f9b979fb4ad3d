"""What the probes need to know about a source, independent of the origin."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.probes.frames import (
    compute_sort_order,
    contains_times,
    is_sorted,
    is_time,
    to_ordinals,
)
from backtest_pipeline.auditing.probes.perturbation import NEW_LABEL, get_observed_range
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT


class RecordIndex(NamedTuple):
    """With the rows in `order`, each record's versions are adjacent, the earliest first."""

    order: np.ndarray | slice
    edges: np.ndarray  # where each record starts, and where the last one ends
    is_last_of_series: np.ndarray  # by record


class SourceStructure:
    """The keys, order and value ranges of `frame`. They are cached, so `frame` must not change."""

    def __init__(self, frame: pd.DataFrame, keys: list[str]) -> None:
        self.frame, self.keys = frame, keys
        self.time = next((key for key in reversed(keys) if is_time(frame[key])), None)
        self.series = [key for key in keys if key != self.time]
        self._by_key = [*self.series, *([self.time] if self.time else []), AVAILABLE_AT]

    @cached_property
    def period_column(self) -> str | None:
        """The key that dates a record, even if its dates are text."""
        return self.time or next(
            (key for key in self.keys if contains_times(self.frame[key])), None
        )

    @cached_property
    def series_keys(self) -> list[str]:
        """The keys that distinguish series.

        There are none if consecutive periods have one record each: a unit, a weekday's name or a
        row ID then only labels the single series.
        """
        keys = [key for key in self.series if key != self.period_column]
        if self.period_column is None or not keys or not len(self.frame):
            return keys
        order, edges, is_last_of_series = self.records
        if is_last_of_series.sum() == 1:
            return []
        periods = to_ordinals(self.frame[self.period_column])[order][edges[:-1]]
        sample_size = 1 << 16  # In a large source, the first records nearly always suffice.
        if any(len(pd.unique(sample)) < len(sample) for sample in (periods[:sample_size], periods)):
            return keys
        gaps = np.diff(np.sort(periods))  # Events of many series need never coincide.
        return [] if np.isclose(gaps, np.median(gaps), rtol=0.1).mean() > 0.5 else keys

    @cached_property
    def availability_aliases(self) -> list[str]:
        """Columns that repeat `available_at` in another zone. Correct code may filter on them."""
        localize_available_at = self.frame[AVAILABLE_AT].dt.tz_localize
        others = self.frame.columns.difference([AVAILABLE_AT, *self.keys], sort=False)
        return [
            name
            for name in others
            if is_time(self.frame[name])
            and (self.frame[name].dt.tz_localize(None) - localize_available_at(None)).abs().max()
            <= pd.Timedelta(days=2)
        ]

    @cached_property
    def value_columns(self) -> list[str]:
        fixed = {AVAILABLE_AT, *self.keys, *self.availability_aliases}
        return [name for name in self.frame if name not in fixed]

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The range of the numbers in each value column."""
        return {name: get_observed_range(self.frame[name]) for name in self.value_columns}

    @cached_property
    def sorted_by(self) -> list[str]:
        """The columns by which the source is sorted, which a pipeline may rely on."""
        time = [self.time] if self.time else []
        orders = (
            self._by_key,
            [*self.keys, AVAILABLE_AT],
            [AVAILABLE_AT, *self.keys],
            [AVAILABLE_AT],
            [*time, *self.series, AVAILABLE_AT],
            [*self.series, AVAILABLE_AT],
            [*self.series, *time],
            time,
        )
        return next((names for names in orders if is_sorted(self.frame, names)), [])

    @property
    def is_in_key_order(self) -> bool:
        return self.sorted_by == self._by_key

    @cached_property
    def records(self) -> RecordIndex:
        order = (
            slice(None) if self.is_in_key_order else compute_sort_order(self.frame, self._by_key)
        )
        new_series = self._find_group_starts(self.series, order)
        starts = np.flatnonzero(
            new_series | self._find_group_starts([self.time] if self.time else [], order)
        )
        is_last_of_series = np.append(new_series[starts[1:]], True)
        return RecordIndex(order, np.append(starts, len(self.frame)), is_last_of_series)

    def _find_group_starts(self, names: list[str], order: Any) -> np.ndarray:
        starts = np.zeros(len(self.frame), bool)
        starts[0] = True
        for name in names:
            values = to_ordinals(self.frame[name])[order]
            starts[1:] |= values[1:] != values[:-1]
        return starts

    @cached_property
    def record_keys(self) -> np.ndarray:
        """Each record's series and period. Complex numbers sort by one part and then the other."""
        order, edges, is_last_of_series = self.records
        return (
            np.cumsum(is_last_of_series)
            - is_last_of_series
            + 1j * to_ordinals(self.frame[self.time])[order][edges[:-1]]
        )

    @cached_property
    def periods(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.frame[self.time].unique()).dropna().sort_values()

    @cached_property
    def new_label(self) -> Any:
        """A series name that the source does not have, or None."""
        if not self.series_keys:
            return None
        column = self.frame[self.series_keys[0]]
        # A new category goes last: the codes of known rows are part of those rows.
        categorical = isinstance(column.dtype, pd.CategoricalDtype)
        labels = column.cat.categories if categorical else column
        if pd.api.types.infer_dtype(labels) == "string" and len(labels):
            return labels.max() + "~" if categorical else NEW_LABEL
        if labels.dtype.kind in "iu" and labels.max() < np.iinfo(labels.dtype.type).max:
            return labels.max() + 1
        return None

    @cached_property
    def dtype_with_new_label(self) -> pd.CategoricalDtype:
        """The dtype of a categorical series column, extended by `new_label`."""
        return self.frame[self.series_keys[0]].array[:0].add_categories([self.new_label]).dtype
