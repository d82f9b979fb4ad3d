"""Detect late or incomplete sources at each origin, relative to their own delivery history."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import to_microseconds
from backtest_pipeline.ingest.table.factorization import factorize_integers
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.table.versions import END_OF_TIME, VersionedTable
from backtest_pipeline.runtime.chunks import iter_chunks, iter_series_chunks

_MIN_HISTORY, _DEFAULT_HISTORY, _MAX_HISTORY = 2, 28, 1000  # origins
_WEEK_SECONDS = 7 * 86_400
_DELAY_TOLERANCE = 0.25
_SHARE_TOLERANCE = 0.05
_STANDARD_ERRORS = 3.5
_MAX_TYPO_SHARE = 0.01  # of a source's rows
_NO_PERIOD = np.iinfo(np.int64).min // 2  # the latest period of a source with no values


@dataclass(frozen=True)
class Staleness:
    source: str
    finding: str


class FreshnessChecker:
    def __init__(self, study: Study, tables: Mapping[str, SourceTable], now: pd.Timestamp) -> None:
        self._staleness_by_origin: dict[pd.Timestamp, list[Staleness]] = {}
        self._checked_origins: dict[str, set[pd.Timestamp]] = {}  # by source
        steps = [table.grid.step.seconds for table in tables.values() if table.grid]
        origins, history = _extend_origins_backward(study, now, max(_WEEK_SECONDS, *steps))
        for name, table in tables.items():
            source = study.sources[name]
            # Attributes have no delay, and with `absent` a missing row is a value.
            # But an outage of the target must not be read as zeros.
            sparse = source.is_sparse and name != study.target_source
            if table.grid and len(origins) and not (sparse or source.available == "always"):
                findings = _DeliveryHistory(study, name, table, origins).check_origins(history)
                self._checked_origins[name] = set(findings)
                for origin, finding in findings.items():
                    if finding:
                        self._staleness_by_origin.setdefault(origin, []).append(
                            Staleness(name, finding)
                        )

    def get_stale_sources(self, origin: pd.Timestamp) -> list[Staleness]:
        return self._staleness_by_origin.get(origin, [])

    def list_checked_sources(self, origin: pd.Timestamp) -> list[str]:
        """Return the sources that had enough history at `origin` to be checked."""
        return [name for name, origins in self._checked_origins.items() if origin in origins]


def _extend_origins_backward(
    study: Study, now: pd.Timestamp, cycle: int
) -> tuple[pd.DatetimeIndex, int]:
    """Return the origins, extended backward on the cadence, and the history length in origins.

    A history spans four cycles, so that a pause at each weekend or month end counts as normal.
    """
    origins, history = study.origins.list_until(now, study.timezone), _DEFAULT_HISTORY
    if origins and study.origins.every:
        spacing = study.origins.mean_interval_seconds
        history = int(np.clip(4 * cycle / spacing, _DEFAULT_HISTORY, _MAX_HISTORY))
        span = pd.Timedelta(seconds=min(spacing * history, 520 * _WEEK_SECONDS))
        origins = study.origins.list_scheduled_times(origins[0] - span, origins[-1], study.timezone)
    return pd.DatetimeIndex(origins).as_unit("us"), history


class _DeliveryHistory:
    """The state of one source at each origin after its first availability time."""

    def __init__(
        self, study: Study, name: str, table: SourceTable, origins: pd.DatetimeIndex
    ) -> None:
        assert table.grid
        versions = VersionedTable(study.sources[name], table)
        self._grid, self._origins = (
            table.grid,
            origins[to_microseconds(origins) > versions.first_available_at],
        )
        self._ticks, self._origin_periods = (
            to_microseconds(self._origins),
            table.grid.locate_instants(self._origins),
        )
        values = table.frame.drop(columns=[*versions.source.keys, AVAILABLE_AT])
        values = values[[study.target_column]] if name == study.target_source else values
        self._versions = versions
        self._has_value = values.notna().any(axis=1).to_numpy() | (values.shape[1] == 0)
        # Ignore rare future dates, so that a typo does not count as the latest delivery.
        is_future_dated = (
            versions.dates > versions.available_at + (table.grid.step.seconds + 86_400) * 10**6
        )
        self._has_value &= ~is_future_dated | (is_future_dated.mean() > _MAX_TYPO_SHARE)
        # How far a plan reaches beyond the last period that is forecast does not matter.
        max_periods_ahead = (
            (study.lead + study.horizon - 1) * study.frequency.seconds // table.grid.step.seconds
        )
        self._latest_periods = np.minimum(
            self._find_latest_periods(), self._origin_periods + max(max_periods_ahead, 0)
        )
        self._delays = self._origin_periods - self._latest_periods

        gaps = np.diff(self._origin_periods)
        self._span = max(int(np.median(gaps)), 1) if len(gaps) else 1

    def _find_latest_periods(self) -> np.ndarray:
        """Return, for each origin, the latest period that had ever had a value."""
        versions, no_period = self._versions, _NO_PERIOD
        dates = np.full(len(self._ticks) + 1, no_period)
        for rows in iter_chunks(len(self._has_value)):
            first_seen = np.searchsorted(self._ticks, versions.available_at[rows], side="right")
            np.maximum.at(
                dates, first_seen, np.where(self._has_value[rows], versions.dates[rows], no_period)
            )
        latest = np.maximum.accumulate(dates)[:-1]
        has_period = latest != no_period
        latest[has_period] = self._grid.to_periods(
            pd.DatetimeIndex(latest[has_period].view("M8[us]"))
        )
        return latest

    def check_origins(self, history: int) -> dict[pd.Timestamp, str | None]:
        """Return a finding, or None if the source is fresh, for each origin with enough history."""
        precedes_delivery = np.diff(self._latest_periods, append=self._latest_periods[-1:]) > 0
        windows, periods, last_delivery_index = [], self._latest_periods.copy(), 0
        for index in range(len(self._origins)):
            last_delivery_index = (
                index if index and precedes_delivery[index - 1] else last_delivery_index
            )
            # Exclude an ongoing outage from the history, or it would become the norm.
            end = min(index, max(last_delivery_index + 1, _MIN_HISTORY))
            windows.append(slice(max(end - history, 0), end))
            delays = self._delays[windows[index]]
            typical = np.sort(delays)[len(delays) // 2] if end else self._delays[index]
            periods[index] = min(self._latest_periods[index], self._origin_periods[index] - typical)
        findings, (shares, series) = {}, self._compute_missing_shares(periods)
        for index, (origin, window) in enumerate(zip(self._origins, windows, strict=True)):
            if window.stop >= _MIN_HISTORY:
                # Count each delivery once, at its maximum delay.
                delays = self._delays[window]
                delivery_delays = delays[precedes_delivery[window]]
                delay_finding = self._describe_delay(
                    index,
                    _compute_typical_maximum(delivery_delays if len(delivery_delays) else delays),
                )
                findings[origin] = delay_finding or self._describe_missing_values(
                    shares[index], shares[window], series[index], periods[index]
                )
        return findings

    def _compute_missing_shares(self, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the missing shares at each origin, and the number of series that they cover.

        The shares are for the origin's entry of `periods`, and for the span that it ends. Only
        series that reported in that span or the two before it count.
        """
        counts, has_period = np.zeros((len(periods), 3)), self._latest_periods != _NO_PERIOD
        if has_period.any():
            offsets = np.array([3 * self._span, self._span, 1, 0])
            dates = self._grid.to_date_ticks(periods[has_period, None] - offsets)
            for bounds in iter_series_chunks(self._versions.bounds):
                counts[has_period] += self._count_reported_values(
                    bounds, self._ticks[has_period], dates
                )
        series = np.maximum(counts[:, 0], 1)
        present = np.column_stack([counts[:, 1], counts[:, 2] / self._span]) / series[:, None]
        return np.where(counts[:, :1] > 0, 1 - present, 0), series

    def _count_reported_values(
        self, bounds: np.ndarray, ticks: np.ndarray, edges: np.ndarray
    ) -> np.ndarray:
        """Count, per origin, the reporting series and the values in the last period and span.

        For each origin, `edges` has the dates just before the three spans, before the last span and
        before its last period, and then the date of that period.
        """
        versions, rows = self._versions, slice(bounds[0], bounds[-1])
        dates, available_at, has_value = (
            versions.dates[rows],
            versions.available_at[rows],
            self._has_value[rows],
        )
        # A version that only replaces one value with another changes nothing here.
        recent, replaces = dates > edges.min(), versions.is_revision[rows] & np.roll(has_value, 1)
        first_indices = np.flatnonzero(recent & has_value & ~replaces)
        withdrawn = np.flatnonzero(recent & ~has_value & replaces)
        until = np.full(len(first_indices), END_OF_TIME)
        until[np.searchsorted(first_indices, withdrawn) - 1] = available_at[withdrawn]
        series = np.repeat(
            np.arange(len(bounds) - 1), np.diff(first_indices.searchsorted(bounds - bounds[0]))
        )

        order = np.argsort(factorize_integers(dates[first_indices], sort=True)[0], kind="stable")
        first_indices, until, series = first_indices[order], until[order], series[order]
        since, edge_indices = (
            available_at[first_indices],
            dates[first_indices].searchsorted(edges, "right"),
        )
        counts = np.zeros((len(ticks), 3))
        for index, (tick, (start, span_start, period, end)) in enumerate(
            zip(ticks, edge_indices, strict=True)
        ):
            arrived = since[start:end] < tick
            is_valid = arrived[span_start - start :] & (until[span_start:end] >= tick)
            reporting = np.bincount(series[start:end][arrived])
            counts[index] = [
                np.count_nonzero(mask)
                for mask in (reporting, is_valid[period - span_start :], is_valid)
            ]
        return counts

    def _describe_delay(self, index: int, typical: np.ndarray) -> str | None:
        if self._delays[index] <= typical + _DELAY_TOLERANCE * abs(typical):
            return None
        excess_delay = self._grid.step * int(self._delays[index] - typical)
        latest = self._format_period(self._latest_periods[index])
        return f"Late: its newest value is for {latest}, which is {excess_delay} behind the usual."

    def _describe_missing_values(
        self, shares: np.ndarray, history: np.ndarray, series_count: int, period: int
    ) -> str | None:
        typical = _compute_typical_maximum(history)
        sampling_errors = _STANDARD_ERRORS * np.sqrt(typical * (1 - typical) / series_count)
        phrases = ("for", f"for the {self._grid.step * self._span} up to")
        for share, limit, sampling_error, phrase in zip(
            shares, typical, sampling_errors, phrases, strict=True
        ):
            if share > limit + sampling_error + _SHARE_TOLERANCE:
                return (
                    f"Incomplete: {share:.0%} of its values {phrase} {self._format_period(period)} "
                    f"are missing. Usually at most {limit:.0%} are."
                )
        return None

    def _format_period(self, period: int) -> str:
        date = self._grid.to_dates(np.array([period]))[0]
        return f"{date:%a %Y-%m-%d %H:%M}" if self._grid.is_sub_daily else f"{date:%a %Y-%m-%d}"


def _compute_typical_maximum(history: np.ndarray) -> np.ndarray:
    """Return the third highest value, so two outliers are ignored; fewer in a short `history`."""
    return np.sort(history, axis=0)[-1 - min(len(history) // 4, 2)]
