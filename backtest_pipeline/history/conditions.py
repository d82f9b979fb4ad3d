"""Evaluate `exclude` and `zero_when`: which periods match, and when that became known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.history.label_arrays import LabelArrays
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.history.resampling import map_periods, resample_column
from backtest_pipeline.ingest.parsing.values import cast_to_column_type
from backtest_pipeline.ingest.readers.table import to_text
from backtest_pipeline.ingest.row_filter import normalize_text
from backtest_pipeline.ingest.table.ranges import expand_range_indices, expand_ranges
from backtest_pipeline.ingest.table.record_keys import encode_record_keys
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.ingest.table.versions import (
    END_OF_TIME,
    MIN_AVAILABLE_AT,
    Cutoff,
    VersionedTable,
    is_known,
)
from backtest_pipeline.runtime.chunks import iter_chunks


class MatchIntervals(NamedTuple):
    """Intervals in which a (series, period) was known to match a condition, sorted by series."""

    series: np.ndarray
    periods: np.ndarray
    since: np.ndarray
    until: np.ndarray

    @classmethod
    def from_parts(cls, parts: Sequence[MatchIntervals]) -> MatchIntervals:
        joined = [np.concatenate(array) for array in zip(*parts, strict=True)]
        order = np.argsort(joined[0], kind="stable")
        return cls(*(array[order] for array in joined))

    def drop_matches(self, arrays: LabelArrays, series: np.ndarray, cutoffs: Cutoff) -> LabelArrays:
        """Return `arrays`, which hold `series`, without the labels that match at `cutoffs`."""
        ranges = self.series.searchsorted(series), self.series.searchsorted(series, "right")
        series_indices, interval_indices = expand_range_indices(*ranges), expand_ranges(*ranges)
        cutoffs = np.broadcast_to(cutoffs, len(series))[series_indices]
        is_covered = is_known(self.since[interval_indices], cutoffs) & ~is_known(
            self.until[interval_indices], cutoffs
        )
        keep = np.ones(len(arrays.values) + 1, dtype=bool)  # the extra element absorbs position -1
        keep[
            Labels.from_arrays(arrays).find_positions(
                series_indices[is_covered], self.periods[interval_indices[is_covered]]
            )
        ] = False
        return arrays.take(np.flatnonzero(keep[:-1]))

    def find_first_change(self, arrays: LabelArrays) -> int:
        """Return the earliest time at which an interval began or ended for an already known
        label.
        """
        labels = Labels.from_arrays(arrays)
        positions = labels.find_positions(self.series, self.periods)
        known_at = np.where(positions < 0, END_OF_TIME, labels.get_cells(positions)[1])
        ends = (times[times > known_at] for times in (self.since, self.until))
        return int(min(times.min(initial=END_OF_TIME) for times in ends))


@dataclass(frozen=True, eq=False)
class Condition:
    """A test that `column` has one of `accepted_values`. Finer periods are aggregated first."""

    versions: VersionedTable
    column: str
    accepted_values: Sequence[Any]
    grid: PeriodGrid  # the study's
    source_series: np.ndarray  # for each of the target's series, its index in the source

    def is_met(self, series: np.ndarray, periods: np.ndarray, cutoff: Cutoff) -> np.ndarray:
        lookup_arguments = self.source_series[series], periods, cutoff
        return _match_values(
            resample_column(self.grid, self.versions, self.column, *lookup_arguments)[0],
            self.accepted_values,
        )

    def compute_intervals(self, target: VersionedTable) -> MatchIntervals:
        series, periods = self._find_candidates(target)
        parts = [
            self._compute_block_intervals(series[block], periods[block])
            for block in iter_chunks(len(series))
        ]
        return (
            MatchIntervals.from_parts(parts)
            if parts
            else MatchIntervals(series, periods, series, series)
        )

    def _compute_block_intervals(self, series: np.ndarray, periods: np.ndarray) -> MatchIntervals:
        versions, pair_indices = self.versions, np.arange(len(series))
        # The value can change only when a version of one of its source periods is published.
        group_indices, source_periods = map_periods(self.grid, periods, versions.grid)
        ranges = versions.find_record_ranges(
            self.source_series[series][group_indices], source_periods
        )
        record = np.append(pair_indices, group_indices[expand_range_indices(*ranges)])
        available_at = np.append(
            np.full(len(pair_indices), MIN_AVAILABLE_AT - 1),
            versions.available_at[expand_ranges(*ranges)],
        )
        order = np.lexsort([available_at, record])
        record, since = record[order], available_at[order]
        until = np.where(np.diff(record, append=-1) == 0, np.roll(since, -1), END_OF_TIME)
        record, since, until = (array[since < until] for array in (record, since, until))
        is_met = self.is_met(series[record], periods[record], since + 1)
        return MatchIntervals(
            series[record[is_met]], periods[record[is_met]], since[is_met], until[is_met]
        )

    def _find_candidates(self, target: VersionedTable) -> tuple[np.ndarray, np.ndarray]:
        """Return a superset of the (series, period) pairs that have a label and ever match."""
        versions = self.versions
        absent = versions.source.absent.get(self.column)
        requires_row = (
            absent is None
            or not _match_values(np.array([absent], dtype=object), self.accepted_values)[0]
        )
        rows = np.flatnonzero(
            _match_values(versions.get_values(self.column, slice(None)), self.accepted_values)
        )
        if requires_row and versions.grid == self.grid:
            series, row_positions = versions.join_series_rows(rows, self.source_series)
            periods = versions.periods[rows[row_positions]]
        else:
            assert target.grid
            series = np.arange(len(self.source_series))
            if requires_row and versions.grid is None:
                series = np.unique(versions.join_series_rows(rows, self.source_series)[0])
            ranges = target.bounds[series], target.bounds[series + 1]
            series = series[expand_range_indices(*ranges)]
            codes, target_periods = pd.factorize(target.periods[expand_ranges(*ranges)])
            periods = self.grid.locate_instants(target.grid.get_nominal_starts(target_periods))[
                codes
            ]
        keys = encode_record_keys(series, periods)
        is_first = np.diff(keys, prepend=keys[:1] - 1) != 0
        return series[is_first], periods[is_first]


def _match_values(values: np.ndarray, accepted_values: Sequence[Any]) -> np.ndarray:
    if values.dtype != object:
        # A file may hold 0.1 in single precision.
        numbers = np.array([cast_to_column_type(values, value) for value in accepted_values])
        return np.isin(values, np.append(numbers, numbers.astype(np.float32)))
    codes, distinct = pd.factorize(values)
    return np.append(_normalize_values(distinct).isin(_normalize_values(accepted_values)), False)[
        codes
    ]


def _normalize_values(values: Any) -> pd.Series:
    return normalize_text(pd.Series([to_text(value) for value in values], dtype="str"))


def validate_conditions(study: Study, versions: Mapping[str, VersionedTable]) -> None:
    """Raise `InputError` for a condition that can never match, and so would be silently ignored."""
    for key in ("exclude", "zero_when"):
        for reference, accepted_values in getattr(study, key).items():
            name, _, column = reference.partition(".")
            location = f'{study.format_config_location(key, reference)}: "{reference}"'
            _validate_condition_values(versions[name].frame[column], accepted_values, location)
            if (
                key == "zero_when"
                and study.lead >= 0
                and _is_published_after_period(versions[name], column)
            ):
                raise InputError(
                    f"{location} is never known before its period is over, so no forecast can use "
                    "it. If it is planned, say so with `known_ahead`. If not, use `exclude`."
                )


def _validate_condition_values(
    column: pd.Series, accepted_values: Sequence[Any], location: str
) -> None:
    if column.dtype.kind == "M":
        raise InputError(f"{location} holds dates. Name a column that flags the periods.")
    if column.dtype.kind in "biuf":
        for value in accepted_values:
            try:
                cast_to_column_type(column, value)
            except ValueError:
                raise InputError(f'{location} holds numbers, and "{value}" is not one.') from None
        return
    observed = sorted(map(str, column.dropna().unique()))
    for value in (
        v
        for v in accepted_values
        if observed and not _normalize_values([v]).isin(_normalize_values(observed)).all()
    ):
        # A text value that has not occurred yet is not an error.
        if (suggestion := suggest_closest(value, observed[:1000])) or not isinstance(value, str):
            hint = suggestion or f" It holds {', '.join(f'{cell:.40}' for cell in observed[:10])}."
            raise InputError(f'{location} is never "{to_text(value)}".{hint}')


def _is_published_after_period(versions: VersionedTable, column: str) -> bool:
    """Return whether `column` is always published after its period ends.

    Availability times that all come from one bulk load are not evidence of that.
    """
    source, grid = versions.source, versions.grid
    if grid is None or column in source.known_ahead or source.available == "when_recorded":
        return False
    rows = versions.frame[column].notna().to_numpy()
    first = versions.frame[AVAILABLE_AT][rows].groupby(versions.periods[rows]).min()
    ends = grid.get_starts(first.index.to_numpy() + 1)
    return first.nunique() > 1 and bool((pd.DatetimeIndex(first) >= ends).all())
