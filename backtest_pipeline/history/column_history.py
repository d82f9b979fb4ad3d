"""Point-in-time access to one column of a source."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.history.conditions import MatchIntervals
from backtest_pipeline.history.label_arrays import LabelArrays
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.ingest.table.ranges import expand_ranges
from backtest_pipeline.ingest.table.versions import (
    END_OF_TIME,
    Cutoff,
    VersionedTable,
    find_known_ends,
)

Regrid = Callable[[LabelArrays], LabelArrays]


class ColumnHistory:
    """The values of `column` that were known before any cutoff.

    `regrid` resamples them from the source's periods to the periods that `excluded` refers to.
    """

    def __init__(
        self,
        versions: VersionedTable,
        column: str,
        regrid: Regrid | None = None,
        excluded: MatchIntervals | None = None,
    ) -> None:
        self.versions, self._column = versions, column
        self._regrid, self._excluded = regrid, excluded
        self._series = np.arange(len(versions.bounds) - 1)
        self._recent_results: dict[int, Labels] = {}

    def get_labels(self, cutoff: int) -> Labels:
        """Return the labels of all series that were known before `cutoff`."""
        if (labels := self._recent_results.get(cutoff)) is None:
            if self._get_shared_arrays(cutoff):
                labels = self.get_series_labels(self._series, cutoff)
            else:
                labels = self.build_labels(self.versions.find_known_rows(cutoff), cutoff)
            self._recent_results = dict([*self._recent_results.items()][-1:]) | {cutoff: labels}
        return labels

    def get_series_labels(self, series: np.ndarray, cutoffs: Cutoff) -> Labels:
        """Return the labels of each of `series` as of its cutoff, indexed by position in
        `series`.
        """
        if arrays := self._get_shared_arrays(np.max(cutoffs)):
            window = Labels.from_arrays(arrays).get_series_window(series)
            ends = find_known_ends(arrays.known_at, window.start, window.end, cutoffs)
            return Labels(arrays, window.start, ends)
        starts, ends = self.versions.find_candidate_ranges(series, cutoffs)
        rows, counts = expand_ranges(starts, ends), ends - starts
        known_positions = self.versions.find_known_rows(np.repeat(cutoffs, counts), subset=rows)
        arrays = self._build_arrays(
            rows[known_positions], known_positions.searchsorted(np.append(0, np.cumsum(counts)))
        )
        return Labels.from_arrays(self._drop_excluded(arrays, series, cutoffs))

    def build_labels(self, rows: np.ndarray, cutoff: int) -> Labels:
        """Return the labels in `rows`, one version per record, minus those excluded by `cutoff`."""
        arrays = self._build_arrays(rows, rows.searchsorted(self.versions.bounds))
        return Labels.from_arrays(self._drop_excluded(arrays, self._series, cutoff))

    def estimate_rows_read(self, cutoff: int) -> float:
        """Return the mean number of rows that `get_series_labels` reads per series."""
        return (
            0
            if self._get_shared_arrays(cutoff)
            else len(self.versions.available_at) / len(self.versions.bounds)
        )

    def _build_arrays(self, rows: np.ndarray | slice, bounds: np.ndarray) -> LabelArrays:
        """Return the non-null values in `rows`. Nulls are dropped last, so a null version withdraws
        the value.
        """
        versions = self.versions
        values = versions.get_values(self._column, rows)
        arrays = LabelArrays(
            versions.periods[rows], values, versions.available_at[rows], bounds, versions.grid
        )
        if (missing := pd.isna(values)).any():
            arrays = arrays.take(np.flatnonzero(~missing))
        return self._regrid(arrays) if self._regrid else arrays

    def _drop_excluded(
        self, arrays: LabelArrays, series: np.ndarray, cutoffs: Cutoff
    ) -> LabelArrays:
        return self._excluded.drop_matches(arrays, series, cutoffs) if self._excluded else arrays

    def _get_shared_arrays(self, cutoff: int) -> LabelArrays | None:
        """Return the arrays that all origins share, or None if they are not valid at `cutoff`.

        While values are published once and in order, each origin knows a prefix of each series and
        needs no copy.
        """
        arrays, until = self._first_versions
        return arrays if cutoff <= until else None

    @cached_property
    def _first_versions(self) -> tuple[LabelArrays | None, int]:
        """The first versions (None if out of order), and when one was first revised or excluded."""
        versions = self.versions
        revision_rows = np.flatnonzero(versions.is_revision)
        revision_rows = revision_rows[
            ~pd.isna(versions.get_values(self._column, revision_rows - 1))
        ]
        until = int(versions.available_at[revision_rows].min(initial=END_OF_TIME))
        if len(revision_rows):
            rows = versions.find_known_rows(until)
            arrays = self._build_arrays(rows, rows.searchsorted(versions.bounds))
        else:
            arrays = self._build_arrays(slice(None), versions.bounds)
        if self._excluded:
            until = min(until, self._excluded.find_first_change(arrays))
        arrays = self._drop_excluded(arrays, self._series, until)
        return arrays if arrays.is_published_in_order else None, until
