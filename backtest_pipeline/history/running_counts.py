"""Handle versions of the target that were published before their period ended.

Such an *early* version is either a running count or a final value published at closing time. The
revisions of the series' previous early versions decide which.
"""

import numpy as np
import pandas as pd

from backtest_pipeline.ingest.table.derived import compute_period_ends
from backtest_pipeline.ingest.table.ranges import expand_range_indices, expand_ranges
from backtest_pipeline.ingest.table.versions import END_OF_TIME, VersionedTable, find_known_ends
from backtest_pipeline.runtime.chunks import iter_chunks

_LOOKBACK_RECORD_COUNT = 28  # previous early records by which the next is classified
_FINAL_VALUE_TOLERANCE = 0.05  # relative difference from later versions
_CONFIRMATION_PERIODS = 3  # a more recent record may still await its final value
_PERIOD_END_TOLERANCE = 0.001  # share of a period, so that 23:59 counts as the end of the day


def defer_running_counts(versions: VersionedTable, column: str) -> VersionedTable:
    """Return `versions` with each early version available only from when it is a valid label.

    A version that is replaced before then takes its successor's availability time, and so is never
    visible.
    """
    if versions.source.assumption or versions.source.is_event_log:
        return versions
    if not any(
        _flag_early_versions(versions, column, block).any()
        for block in iter_chunks(len(versions.available_at))
    ):
        return versions
    records, available_at = _EarlyRecords(versions, column), versions.available_at.copy()
    first, late, after = records.first, records.late, records.after
    replaced_at = np.where(late < after, available_at.take(late, mode="clip"), END_OF_TIME)
    since, rows = np.minimum(records.compute_label_times(), replaced_at), expand_ranges(first, late)
    available_at[rows] = np.maximum(available_at[rows], since[expand_range_indices(first, late)])
    return versions.with_available_at(available_at)


def _compute_effective_ends(versions: VersionedTable, rows: np.ndarray | slice) -> np.ndarray:
    grid = versions.grid
    assert grid
    tolerance = round(_PERIOD_END_TOLERANCE * grid.step.seconds * 10**6)
    return compute_period_ends(grid, versions.periods[rows]) - tolerance


def _flag_early_versions(versions: VersionedTable, column: str, rows: slice) -> np.ndarray:
    """Return a mask of the `rows` that were published during their period.

    A value published before its period began, such as a day-ahead price, is not a running count.
    """
    assert versions.grid
    available_at = versions.available_at[rows]
    early = (available_at < _compute_effective_ends(versions, rows)) & ~pd.isna(
        versions.get_values(column, rows)
    )
    early[early] = available_at[early] > compute_period_ends(
        versions.grid, versions.periods[rows][early] - 1
    )
    return early


class _EarlyRecords:
    """The records that have an early version, by series and period, as row ranges of `versions`."""

    def __init__(self, versions: VersionedTable, column: str) -> None:
        self._versions, self._values = versions, versions.get_values(column, slice(None))
        early = np.flatnonzero(_flag_early_versions(versions, column, slice(None)))
        starts = np.append(np.flatnonzero(~versions.is_revision), len(versions.available_at))
        after = starts[starts.searchsorted(early, "right")]
        is_record_start = np.diff(after, prepend=0) != 0
        # The rows of each record's first and last early version.
        self.first, self.last = early[is_record_start], early[np.roll(is_record_start, -1)]
        self.after = after[is_record_start]  # the row after each record's last version
        self.ends = _compute_effective_ends(versions, self.first)
        self.late = find_known_ends(versions.available_at, self.first, self.after, self.ends)
        self.series = versions.bounds.searchsorted(self.first, "right") - 1

    def compute_label_times(self) -> np.ndarray:
        published = self._versions.available_at[self.first]
        superseded_count, confirmed_count, lead_time = self._summarize_previous_records(published)
        is_final = confirmed_count > superseded_count
        has_no_evidence = (confirmed_count + superseded_count == 0) & (
            self._find_first_late_publications() > published
        )
        # A deferred version becomes a label once the series' early versions prove to be final.
        released_at = pd.Series(np.where(is_final, published, END_OF_TIME)[::-1])
        released_at = released_at.groupby(self.series[::-1]).cummin().to_numpy()[::-1]
        return np.select(
            [is_final, has_no_evidence], [self.ends - lead_time, self.ends], released_at
        )

    def _summarize_previous_records(self, published: np.ndarray) -> np.ndarray:
        """Return three statistics of the records that precede each record, as of `published`.

        They are the number superseded, the number confirmed, and the longest time before its
        period's end at which a confirmed one was final.
        """
        periods, superseded_at = (
            self._versions.periods[self.first],
            self._compute_superseded_times(),
        )
        # A value that was incremented is only known to be final when its period ends.
        record_lead_time = np.where(
            self._flag_differences(self.first, self.last), 0, self.ends - published
        )
        superseded_count, confirmed_count, lead_time = statistics = np.zeros(
            (3, len(periods)), np.int64
        )
        for lag in range(1, _LOOKBACK_RECORD_COUNT + 1):
            previous, current = slice(None, -lag), slice(lag, None)
            is_same_series, is_superseded = (
                self.series[previous] == self.series[current],
                superseded_at[previous] <= published[current],
            )
            is_confirmed = (
                is_same_series
                & ~is_superseded
                & (periods[current] - periods[previous] >= _CONFIRMATION_PERIODS)
            )
            superseded_count[current] += is_same_series & is_superseded
            confirmed_count[current] += is_confirmed
            np.maximum(
                lead_time[current],
                record_lead_time[previous],
                out=lead_time[current],
                where=is_confirmed,
            )
        return statistics

    def _compute_superseded_times(self) -> np.ndarray:
        """Return when a version first showed that each record's last early version was not
        final.
        """
        rows, record_indices = (
            expand_ranges(self.late, self.after),
            expand_range_indices(self.late, self.after),
        )
        differs, superseded_at = (
            self._flag_differences(self.last[record_indices], rows),
            np.full(len(self.last), END_OF_TIME),
        )
        np.minimum.at(
            superseded_at, record_indices[differs], self._versions.available_at[rows[differs]]
        )
        return superseded_at

    def _flag_differences(self, rows: np.ndarray, later: np.ndarray) -> np.ndarray:
        values = self._values
        return np.abs(values[rows] - values[later]) > _FINAL_VALUE_TOLERANCE * np.abs(values[later])

    def _find_first_late_publications(self) -> np.ndarray:
        """Return when each record's series first published after a period's end, except in bulk."""
        versions, ends = self._versions, _compute_effective_ends(self._versions, slice(None))
        is_late = (
            (versions.available_at >= ends)
            & (ends > versions.first_available_at)
            & ~pd.isna(self._values)
        )
        available_at = np.where(is_late, versions.available_at, END_OF_TIME)
        return np.minimum.reduceat(available_at, versions.bounds[:-1])[self.series]
