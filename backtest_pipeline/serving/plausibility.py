"""Validate a forecast against the last issues and each series' history, before it is issued."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.formatting import format_count, format_list
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.models.cold_start import COLD_START
from backtest_pipeline.models.inactive_series import count_inactivity_periods, is_inactive
from backtest_pipeline.serving.value_range import ValueRange

RECENT_ISSUE_COUNT = 3

_WIDESPREAD_SHARE = 0.2  # of the series. Smaller shares often close for a week.
_MIN_COLLAPSE_PERIODS = 5  # longer than a holiday closure
_COVARIATE_ORIGINS = 12
_MAX_MISSING_SHARE = 0.25  # of the values that a covariate usually has


@dataclass(frozen=True)
class ValidationWarning:
    """A reason to flag some or all rows of an issue as suspect."""

    finding: str
    series: Collection[str] | None = None  # None where it concerns the whole forecast


def compute_max_magnitudes(rows: pd.DataFrame) -> pd.Series:
    """Return the largest absolute forecast of each series."""
    return rows["forecast"].abs().groupby(rows["series"]).max()


def _keep_if_widespread(selected: pd.Series, all_series: pd.Series) -> pd.Series:
    return selected if len(selected) >= _WIDESPREAD_SHARE * len(all_series) else selected[:0]


class PlausibilityChecker:
    """Plausibility checks at one origin. `recent_issues` has the rows of each, earliest first."""

    def __init__(self, snapshot: Snapshot, recent_issues: Sequence[pd.DataFrame]) -> None:
        self._snapshot, self._study = snapshot, snapshot.study
        self._recent_issues = [rows[rows["model"] != COLD_START] for rows in recent_issues]
        self.range = ValueRange(snapshot)

    def collect_warnings(self, rows: pd.DataFrame) -> list[ValidationWarning]:
        warnings = [
            *self._check_missing_series(rows),
            *self._check_rescaled_history(),
            *self.check_values(rows),
        ]
        return [*warnings, *self._check_new_labels(), *self._check_future_dates()]

    def describe_out_of_range(self, magnitudes: pd.Series, subject: str) -> str:
        name = (magnitudes / self.range.peak[magnitudes.index]).idxmax()
        series_clause = f" for {name}" if len(magnitudes) > 1 else ""
        return (
            f"{subject} far out of range for {format_list(list(magnitudes.index))}: "
            f"{magnitudes[name]:,.6g}{series_clause}, whose other values reach "
            f"{self.range.peak[name]:,.6g}."
        )

    def _check_missing_series(self, rows: pd.DataFrame) -> Iterator[ValidationWarning]:
        """Warn of recently issued series that `rows` lacks, unless they just became inactive."""
        dropped: set[str] = set()
        for issued_rows in self._recent_issues:
            if missing := set(issued_rows["series"].unique()) - set(rows["series"].unique()):
                dropped |= missing - set(self._find_retained_series(issued_rows["origin"].iloc[0]))
        if dropped:
            yield ValidationWarning(
                f"{format_count(len(dropped), 'series')} of the last forecasts vanished from "
                f'"{self._study.target_source}": {format_list(sorted(dropped))}. Is the export '
                "whole?"
            )

    def _find_retained_series(self, origin: pd.Timestamp) -> pd.Index:
        """Return the series that were active at `origin` and have since lost few values."""
        past_snapshot = self._snapshot.get_earlier_snapshot(origin.tz_convert(self._study.timezone))
        if not len(series := past_snapshot.reported.present_series):
            return past_snapshot.series[:0]
        current_labels, latest, silent_after = (
            self._snapshot.reported,
            past_snapshot.reported.latest_periods,
            self._study.live.silent_after,
        )
        lost_periods = latest - current_labels.get_periods(
            current_labels.find_at_or_before(series, latest)
        )
        is_retained = lost_periods <= count_inactivity_periods(self._study.frequency, silent_after)
        return past_snapshot.series[
            series[is_retained & ~is_inactive(past_snapshot, series, silent_after)]
        ]

    def _check_rescaled_history(self) -> Iterator[ValidationWarning]:
        """Warn if the last issue is out of the history's range, as after a change of units."""
        for issued_rows in self._recent_issues[-1:]:
            magnitudes = compute_max_magnitudes(
                issued_rows[~issued_rows["suspect"]] if "suspect" in issued_rows else issued_rows
            )
            high, low = (
                self.range.select_above_limit(magnitudes),
                self.range.select_below_floor(magnitudes),
            )
            selections = (
                self.range.select_extreme(magnitudes),
                _keep_if_widespread(high, magnitudes),
                _keep_if_widespread(low, magnitudes),
            )
            if affected := sorted({name for selection in selections for name in selection.index}):
                yield ValidationWarning(
                    f"The history of {format_list(affected)} no longer fits the last forecast. "
                    "Have its units changed?",
                    affected,
                )

    def check_values(
        self, rows: pd.DataFrame, subject: str = "The forecast is"
    ) -> Iterator[ValidationWarning]:
        """Yield warnings for forecasts or quantiles in `rows` outside their series' range."""
        magnitudes = compute_max_magnitudes(rows)
        if len(high := self.range.select_above_limit(magnitudes)):
            yield ValidationWarning(self.describe_out_of_range(high, subject), list(high.index))
        bounds = rows.filter(regex=r"^q\d").abs().max(axis=1).groupby(rows["series"]).max()
        if len(wide := self.range.select_extreme(bounds).drop(high.index, errors="ignore")):
            yield ValidationWarning(
                self.describe_out_of_range(wide, "A quantile is"), list(wide.index)
            )
        if len(low := _keep_if_widespread(self.range.select_below_floor(magnitudes), magnitudes)):
            yield ValidationWarning(
                f"{subject} far below the usual range for {format_list(list(low.index))}.",
                list(low.index),
            )
        if names := list(
            self.range.select_wrong_sign(rows.groupby("series")["forecast"].min()).index
        ):
            yield ValidationWarning(
                f"{subject} far below zero for {format_list(names)}, unlike any value.", names
            )

    def _check_new_labels(self) -> Iterator[ValidationWarning]:
        """Warn of new target values out of range, which a normal-looking forecast may hide."""
        labels, previous = self.range.labels, self._earlier_snapshots[-1:]
        is_new = labels.known_at >= (to_tick(previous[0].origin) if previous else 0)
        values = pd.Series(
            np.abs(labels.values[is_new]), self._snapshot.series[labels.series[is_new]]
        )
        by_series = values.groupby(level=0)
        if len(high := self.range.select_above_limit(by_series.max())):
            subject = f"A new value of {self._study.target} is"
            yield ValidationWarning(self.describe_out_of_range(high, subject), list(high.index))
        low = list(
            self.range.select_below_floor(
                by_series.max()[by_series.count() >= _MIN_COLLAPSE_PERIODS]
            ).index
        )
        if 2 * len(low) > len(self.range.peak):
            yield ValidationWarning(
                f"Every new value of {self._study.target} is far below the usual range for "
                f"{format_list(low)}. Has the export written zeros, or changed its units?",
                low,
            )

    def _check_future_dates(self) -> Iterator[ValidationWarning]:
        """Warn of target values dated in the future, unless that is normal, as for bookings."""
        current, *previous = (
            snapshot.reported.select_periods(
                snapshot.period + 1, snapshot.reported.latest_periods.max(initial=0)
            )
            for snapshot in (self._snapshot, *self._earlier_snapshots[-1:])
        )
        if len(current) > 2 * sum(map(len, previous)):
            series = list(self._snapshot.series[current.present_series])
            date = self._snapshot.grid.to_dates(current.latest_periods.max(keepdims=True))[0]
            yield ValidationWarning(
                f"{self._study.target} has a value dated {date:%Y-%m-%d}, which has not come yet. "
                f"Look for a mistyped date in {format_list(series)}.",
                series,
            )

    def check_covariates(
        self, references: Collection[str], expected: Mapping[str, float]
    ) -> tuple[list[ValidationWarning], dict[str, float]]:
        """Return warnings for covariates with too many nulls, and minimum non-null shares.

        The next issue passes those shares back as `expected`, which is the only reference for a
        column whose whole history is empty.
        """
        warnings, min_shares = [], {}
        for reference in references:
            shares = [
                self._compute_non_null_shares(snapshot, reference).mean()
                for snapshot in self._earlier_snapshots
            ]
            low, high = np.quantile(shares or [0], [0.2, 0.8])
            min_shares[reference] = float(low - max(_MAX_MISSING_SHARE * low, 3 * (high - low)))
            if not high:
                min_shares[reference] = expected.get(reference, 0)
            non_null_shares = self._compute_non_null_shares(self._snapshot, reference)
            if non_null_shares.mean() < min_shares[reference]:
                incomplete = non_null_shares.index[non_null_shares < min_shares[reference]]
                finding = (
                    f"{reference} came empty: it lacks {1 - non_null_shares.mean():.0%} of its "
                    "values for the periods ahead."
                )
                warnings.append(ValidationWarning(finding, list(incomplete)))
        return warnings, min_shares

    def _compute_non_null_shares(self, snapshot: Snapshot, reference: str) -> pd.Series:
        """Return each active series' share of forecast rows where `reference` is not null."""
        series = snapshot.reported.present_series
        series = series[~is_inactive(snapshot, series, self._study.live.silent_after)]
        due = Rows.from_product(snapshot, series, np.arange(1, self._study.horizon + 1))
        known = pd.notna(snapshot.get_values(reference, due.series, due.periods)[0])
        return pd.Series(known.reshape(len(series), -1).mean(axis=1), snapshot.series[series])

    @cached_property
    def _earlier_snapshots(self) -> list[Snapshot]:
        """Snapshots at the cadence's last origins, including any before the study's first."""
        origins, now = self._study.origins, self._snapshot.origin
        since = now - pd.Timedelta(
            seconds=origins.mean_interval_seconds * (_COVARIATE_ORIGINS + 0.5)
        )
        earlier_origins = [
            origin
            for origin in origins.list_scheduled_times(since, now, self._study.timezone)
            if origin < now
        ]
        return [
            snapshot
            for snapshot in map(self._snapshot.get_earlier_snapshot, earlier_origins)
            if len(snapshot.reported)
        ]
