"""Publication statistics of a source: delays, revisions, pauses and gaps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds, to_tick
from backtest_pipeline.history.column_history import ColumnHistory
from backtest_pipeline.history.holdout_mask import MaskedSourceTable
from backtest_pipeline.ingest.table.factorization import find_distinct
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.table.versions import END_OF_TIME, VersionedTable

_SAMPLED_ORIGIN_COUNT = 15
_PAUSE_FACTOR = 3  # multiple of the 90th percentile of the interval between versions
_EDGE_TOLERANCE = 3  # periods by which a series may start late or end early unreported
DATED_END_HINT = (
    "If each date is the last day of its period, state `dated: end` in the source, or every "
    "forecast is a period off. If it is the first, state `dated: start`."
)


@dataclass(frozen=True)
class Revisions:
    """Revision statistics of promptly published values, from the first to the last version."""

    share: float
    first_revision_delay: float  # the median, in microseconds
    size: float  # the median, relative to the first version; NaN if that was always zero
    upward_share: float


@dataclass(frozen=True, eq=False)
class PublicationStats:
    """Statistics of one column of a dated source. Instants are in microseconds."""

    versions: VersionedTable
    column: str

    @property
    def grid(self) -> PeriodGrid:
        assert self.versions.grid
        return self.versions.grid

    @cached_property
    def _values(self) -> np.ndarray:
        return self.versions.get_cells(self.column, np.arange(len(self.versions.available_at)))[0]

    @cached_property
    def _records(self) -> pd.DataFrame:
        """Each record's first and last row with a value, and the end of its period."""
        rows = np.flatnonzero(self._has_value)
        record = np.cumsum(~self.versions.is_revision)[rows]
        first = rows[np.diff(record, prepend=-1) != 0]
        last = rows[np.diff(record, append=-1) != 0]
        codes, periods = pd.factorize(self.versions.periods[first])
        ends = to_microseconds(self.grid.get_starts(periods + 1))[codes]
        return pd.DataFrame({"first": first, "last": last, "ends": ends})

    @cached_property
    def _live_records(self) -> pd.DataFrame:
        """The records whose period ended at or after the source's first availability time."""
        return self._records[self._records["ends"] >= self.versions.first_available_at]

    @property
    def bulk_load_size(self) -> int:
        """The number of values in the first publication if that was a bulk load, and otherwise
        0.
        """
        available_at = np.sort(self.versions.available_at[self._records["first"]])
        counts = np.unique(available_at, return_counts=True)[1]
        return int(counts[0]) if len(counts) == 1 or counts[0] > 3 * np.median(counts) else 0

    @property
    def delays(self) -> np.ndarray:
        """The time from each period's end to its first value. Negative for forecasts and plans."""
        return (
            self.versions.available_at[self._live_records["first"]] - self._live_records["ends"]
        ).to_numpy()

    @property
    def revisions(self) -> Revisions | None:
        if not len(delays := self.delays):
            return None
        # A value first published long after its period already includes unobserved revisions.
        median_delay = np.median(delays)
        prompt_records = self._live_records[
            delays <= median_delay + max(abs(median_delay), self.grid.step.seconds * 10**6)
        ]
        first, last = prompt_records["first"].to_numpy(), prompt_records["last"].to_numpy()
        rows = np.flatnonzero(self._has_value)
        changes = np.append(
            rows[1:][self._values[rows[1:]] != self._values[rows[:-1]]], END_OF_TIME
        )
        next_change = changes[np.searchsorted(changes, first, side="right")]
        revised = next_change <= last
        if not revised.any():
            return None
        first, last, available_at = first[revised], last[revised], self.versions.available_at
        size = upward_share = np.nan
        if self._values.dtype != object:
            initial_values, differences = (
                self._values[first],
                self._values[last] - self._values[first],
            )
            size = pd.Series(
                np.abs(differences[initial_values != 0] / initial_values[initial_values != 0])
            ).median()
            upward_share = np.mean(differences > 0)
        revision_delay = float(np.median(available_at[next_change[revised]] - available_at[first]))
        return Revisions(float(revised.mean()), revision_delay, float(size), float(upward_share))

    @property
    def withdrawal_count(self) -> int:
        empty = ~self._has_value
        return int(np.count_nonzero(empty[1:] & ~empty[:-1] & self.versions.is_revision[1:]))

    def find_pauses(self, available_at: np.ndarray) -> list[tuple[int, int]]:
        """Return the (start, end) of each unusually long interval in `available_at`, longest
        first.
        """
        intervals = np.diff(available_at)
        if not len(intervals):
            return []
        typical_interval = max(
            np.quantile(intervals, 0.9, method="lower"), self.grid.step.seconds * 10**6
        )
        pause_indices = [
            n
            for n in np.argsort(-intervals, kind="stable")
            if intervals[n] > _PAUSE_FACTOR * typical_interval
        ]
        return [(int(available_at[n]), int(available_at[n + 1])) for n in pause_indices]

    @cached_property
    def _history(self) -> ColumnHistory:
        return ColumnHistory(self.versions, self.column)

    @cached_property
    def _has_value(self) -> np.ndarray:
        return pd.notna(self.versions.get_values(self.column, slice(None)))

    @cached_property
    def spans(self) -> pd.DataFrame:
        """By series name: the `first` and `last` period with a value, and the `gaps` between."""
        labels = self._history.get_labels(END_OF_TIME)
        ends = {"first": labels.earliest_periods, "last": labels.latest_periods}
        spans = pd.DataFrame(
            ends | {"size": labels.get_series_window(labels.present_series).count},
            labels.present_series,
        )
        spans["gaps"] = spans["last"] - spans["first"] + 1 - spans["size"]
        return spans.set_axis(self.versions.index[spans.index])

    @property
    def late_starts(self) -> pd.Series:
        """The first period of each series that starts well after the lower quartile of starts."""
        first = self.spans["first"]
        return first[first > first.quantile(0.25, "lower") + _EDGE_TOLERANCE].sort_values(
            ascending=False
        )

    @property
    def early_ends(self) -> pd.Series:
        last = self.spans["last"]
        return last[last < last.quantile(0.75, "higher") - _EDGE_TOLERANCE].sort_values()

    def get_latest_periods(self, origin: pd.Timestamp) -> pd.Series:
        """Return the latest period whose value was known at `origin`, by series name."""
        known = self._history.get_labels(to_tick(origin))
        return pd.Series(known.latest_periods, self.versions.index[known.present_series])

    def choose_typical_origin(self, origins: list[pd.Timestamp]) -> pd.Timestamp:
        """Return the origin, from an even sample of `origins`, whose latest value has the median
        age.
        """

        def compute_age(origin: pd.Timestamp) -> float:
            latest = self.get_latest_periods(origin)
            return (
                self.grid.locate_instant(origin) - compute_typical_latest_period(latest)
                if len(latest)
                else np.inf
            )

        sample_indices = np.unique(
            np.linspace(0, len(origins) - 1, _SAMPLED_ORIGIN_COUNT).astype(int)
        )
        return sorted((origins[n] for n in sample_indices), key=compute_age)[
            (len(sample_indices) - 1) // 2
        ]


def list_publication_times(table: SourceTable) -> np.ndarray:
    """Return the distinct availability times of `table`, including those of masked rows."""
    masked_times = (
        table.masked_available_at if isinstance(table, MaskedSourceTable) else np.arange(0)
    )
    return np.union1d(find_distinct(to_microseconds(table.frame[AVAILABLE_AT])), masked_times)


def compute_typical_latest_period(latest: pd.Series) -> int:
    """Return the upper quartile of `latest`: the latest period of most active series."""
    return int(latest.quantile(0.75, "higher"))


def is_published_early(versions: VersionedTable, column: str) -> bool:
    """Return whether periods longer than a day are typically published before they end.

    That suggests that they are dated by their last day.
    """
    source, stats = versions.source, PublicationStats(versions, column)
    is_declared = source.assumption or "dated" in source.model_fields_set
    if is_declared or stats.grid.step.seconds <= 86_400:
        return False
    return bool(len(stats.delays) and np.median(stats.delays) < 0)
