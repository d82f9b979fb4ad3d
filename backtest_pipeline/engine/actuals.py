"""The actuals that forecasts are scored against, and whether they may still be revised."""

from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.holdout_mask import MaskedSourceTable
from backtest_pipeline.history.labels import Labels
from backtest_pipeline.ingest.table.derived import compute_period_ends
from backtest_pipeline.ingest.table.versions import END_OF_TIME

_MIN_REVISED_SHARE = 0.25  # a source usually revises when at least this share of its values changes
_SETTLED_TOLERANCE = 0.01
_ARRIVAL_QUANTILE = 0.99  # a value later than this share of first reports counts as missing


class Actuals:
    def __init__(self, archive: Archive, now: pd.Timestamp) -> None:
        self._archive, self._target = archive, archive.target
        self._settled_after = archive.study.truth.settled_after
        available_at, table = self._target.available_at, archive.tables[archive.study.target_source]
        if isinstance(table, MaskedSourceTable):
            available_at = np.append(available_at, table.masked_available_at)
        # An availability time in the future does not extend the archive.
        self._archive_end = available_at.max(
            where=available_at <= to_microseconds(pd.DatetimeIndex([now])), initial=0
        )

    def get_values(self, rows: Rows) -> np.ndarray:
        return self.labels.get_cells(self.labels.find_positions(rows.series, rows.periods))[0]

    def is_closed(self, rows: Rows) -> np.ndarray:
        """Return a mask of the rows that meet `zero_when`. These have no actual."""
        return self._archive.match_conditions(
            self._archive.study.zero_when, rows.series, rows.periods, END_OF_TIME
        )

    def is_excluded(self, rows: Rows) -> np.ndarray:
        return self._archive.match_conditions(
            self._archive.study.exclude, rows.series, rows.periods, END_OF_TIME
        )

    def is_provisional(self, rows: Rows) -> np.ndarray:
        """Return a mask of the rows whose actual is too recent to score."""
        if self._target.source.assumption:
            return np.zeros(len(rows), dtype=bool)
        grid = self._archive.grid
        settles_at = self._get_settlement_times(grid, rows.periods) + (
            0 if self._settled_after else self.settling_delay
        )
        has_settling_period = self._settled_after is not None or self.settling_delay > 0
        return (
            has_settling_period
            & (settles_at > self._archive_end)
            & ~np.isnan(self.get_values(rows))
        )

    def is_pending(self, rows: Rows) -> np.ndarray:
        """Return a mask of the rows that have no actual yet and may still get one."""
        labels, grid = self.labels, self._archive.grid
        actuals, known_at = labels.get_cells(labels.find_positions(rows.series, rows.periods))
        has_arrived = known_at <= self._archive_end
        latest = labels.find_at_or_before(rows.series, rows.periods)
        periods_since_label = rows.periods - labels.get_periods(latest)
        elapsed = self._archive_end - to_microseconds(grid.get_starts(rows.periods + 1))
        arrival_delay = self._arrival_delay
        is_active = (
            periods_since_label
            <= self._archive.study.horizon + arrival_delay / 1e6 / grid.step.seconds
        )
        is_expected = (rows.periods > labels.latest_periods.max()) | (
            is_active & (elapsed < arrival_delay)
        )
        is_expected &= ~(self.is_closed(rows) | self.is_excluded(rows))
        return np.where(np.isnan(actuals), is_expected, ~has_arrived)

    @cached_property
    def _arrival_delay(self) -> float:
        """Microseconds after a period's end by which nearly every first report has arrived."""
        target = self._target
        assert target.grid
        ends = compute_period_ends(target.grid, target.periods)
        delays = (target.available_at - ends)[
            ~target.is_revision & (ends >= target.first_available_at)
        ]
        return float(np.quantile(delays, _ARRIVAL_QUANTILE)) if len(delays) else 0

    @cached_property
    def labels(self) -> Labels:
        history = self._archive.labels
        if self._settled_after is None:
            return history.get_labels(END_OF_TIME)
        versions = history.versions
        assert versions.grid
        # A version published exactly at the settlement time counts, unlike one at an origin.
        rows = versions.find_known_rows(
            self._get_settlement_times(versions.grid, versions.periods) + 1
        )
        return history.build_labels(rows, END_OF_TIME)

    def _get_settlement_times(self, grid: PeriodGrid, periods: np.ndarray) -> np.ndarray:
        """Return the end of each period, plus `settled_after`."""
        codes, unique = pd.factorize(periods)
        ends = grid.get_starts(unique + 1)
        return to_microseconds(self._settled_after.add_to(ends) if self._settled_after else ends)[
            codes
        ]

    @cached_property
    def settling_delay(self) -> int:
        """Microseconds after a period's end by which its value has typically stopped changing.

        It is the median age at which revised values came within 1% of their latest version. History
        that was loaded in bulk is uninformative, and is excluded.
        """
        target = self._target
        if not target.is_revision.any() or target.grid is None:
            return 0
        values, _ = target.get_cells(
            self._archive.study.target_column, np.arange(len(target.available_at))
        )
        ends = self._get_settlement_times(target.grid, target.periods)
        keep = ~np.isnan(values) & (ends >= target.first_available_at)
        record = np.cumsum(~target.is_revision)[keep]
        values, ages = values[keep], (target.available_at - ends)[keep]
        if not len(record):
            return 0
        first = np.append(True, record[1:] != record[:-1])
        record = np.cumsum(first) - 1
        starts, latest = np.flatnonzero(first), values[np.append(first[1:], True)]
        changed = values[starts] != latest
        if changed.mean() < _MIN_REVISED_SHARE:
            return 0
        # Each revised record settles at its first later version that is close to its newest.
        close = ~first & (abs(values - latest[record]) <= _SETTLED_TOLERANCE * abs(latest[record]))
        settled = np.minimum.reduceat(np.where(close, ages, END_OF_TIME), starts)
        return int(np.quantile(settled[changed], 0.5, method="higher"))
