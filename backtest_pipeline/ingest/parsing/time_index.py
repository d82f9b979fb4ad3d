"""Infer a source's period grid from its time column, and align each row's date to it."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.dates import DAY
from backtest_pipeline.ingest.parsing.daylight_saving import (
    Instants,
    compute_closing_instants,
    resolve_row_instants,
)
from backtest_pipeline.ingest.parsing.period_length import (
    AmbiguousStepError,
    infer_step,
    is_all_midnights,
    is_all_month_ends,
    is_retail_calendar,
    to_seconds,
)
from backtest_pipeline.ingest.parsing.times import ParsedTimes
from backtest_pipeline.ingest.table.factorization import take_times

_EVENTS_HINT = "If they are events, such as sales lines, state `rows: events` and a rule."


def get_column_zone(study: Study, name: str, column: str) -> str:
    """Return the time zone of the naive times in `column`. A name such as time_utc implies one."""
    match = re.search(
        r"(?<![a-z])(?:utc|gmt)(?![a-z]) ?(?:([-+]) ?(\d\d?)(:?\d\d)?)?", column.lower()
    )
    declared_zone = study.sources[name].timezone
    if match and not match[1]:
        return "UTC"
    if match and not declared_zone and int(match[2]) <= 12 and (match[3] or "00").endswith("00"):
        return f"Etc/GMT{'-' if match[1] == '+' else '+'}{int(match[2])}"  # POSIX inverts the sign
    return declared_zone or study.timezone


@dataclass(frozen=True, eq=False)
class DateResolver:
    """A source's time column, with the other columns needed to disambiguate its rows."""

    study: Study
    name: str
    times: ParsedTimes
    series: pd.DataFrame
    available_at: np.ndarray | None
    values: pd.DataFrame

    @property
    def source(self) -> Source:
        return self.study.sources[self.name]

    @property
    def zone(self) -> str:
        return get_column_zone(self.study, self.name, self.times.column.name)

    def resolve_dates(self) -> tuple[pd.DatetimeIndex, PeriodGrid]:
        """Return each row's date (NaT for an empty row in a skipped hour) and the grid."""
        step = self._choose_step()
        dated_end = self._is_dated_by_end(step)
        if step.unit == "second":
            codes, distinct = pd.factorize(self._resolve_instants(step, dated_end), size_hint=1024)
            dates = pd.DatetimeIndex(distinct).tz_localize("UTC").tz_convert(self.study.timezone)
        else:
            codes, dates = self.times.column.codes, pd.DatetimeIndex(self._local_times)
        if step == BUSINESS_DAY:
            return self._resolve_business_days(dates)
        grid = PeriodGrid.from_dates(dates, step, self.study.timezone, dated_end)
        on_grid = grid.to_dates(grid.to_periods(dates))
        # Other sources may date a day or a month by any timestamp within it.
        if self.name == self.study.target_source or grid.is_sub_daily:
            is_off_grid = to_microseconds(on_grid) != to_microseconds(dates)
            self._reject_off_grid_dates(is_off_grid, codes, on_grid, step)
        # Code -1, an empty row, selects the appended NaT.
        return take_times(on_grid.insert(len(on_grid), pd.NaT), codes), grid

    def _resolve_business_days(
        self, dates: pd.DatetimeIndex
    ) -> tuple[pd.DatetimeIndex, PeriodGrid]:
        """Like `resolve_dates`, with NaT for an empty row on a non-business day.

        Publishers often list holidays without a value.
        """
        study, codes = self.study, self.times.column.codes
        if study.frequency != BUSINESS_DAY:
            raise InputError(
                f"{self._config_location}: only a study of business days can have a source of "
                "them. State `frequency: 1 day` on the source."
            )
        grid = PeriodGrid.from_frequency(BUSINESS_DAY, study.timezone, study.holidays)
        on_grid = grid.to_dates(grid.to_periods(dates))
        is_off_grid = on_grid != dates.normalize()
        self.times.column.reject_cells(
            is_off_grid & np.isin(np.arange(len(dates)), codes[self._has_value]),
            "has a value, but is no business day. Remove the row, change the study's `holidays`, "
            "or state `frequency: 1 day`.",
        )
        return take_times(on_grid.where(~is_off_grid), codes), grid

    @property
    def _has_value(self) -> np.ndarray:
        """A mask of the rows that have a value."""
        measures = self.values.select_dtypes("number")
        return (measures if measures.shape[1] else self.values).notna().any(axis=1).to_numpy()

    @cached_property
    def _local_times(self) -> np.ndarray:
        """The distinct cells as local times. Midnights denote their dates, regardless of offset."""
        times = self.times
        wall = times.wall - times.hour_24 * np.timedelta64(1, "D")
        if is_all_midnights(wall):
            return wall
        instants = pd.DatetimeIndex(Instants.from_times(times, self.zone, wall).early).tz_localize(
            "UTC"
        )
        return instants.tz_convert(self.study.timezone).tz_localize(None).to_numpy()

    @cached_property
    def _is_date_only(self) -> bool:
        """Whether the cells name days or longer periods, and not times of day."""
        is_single_timestamp = len(self._local_times) == 1 and self.times.has_time.any()
        return is_all_midnights(self._local_times) and not (
            is_single_timestamp and self.study.frequency.unit == "second"
        )

    def _choose_step(self) -> Duration:
        frequency, source, span = self.study.frequency, self.source, self.times.span
        is_target = self.name == self.study.target_source
        if source.frequency:
            step = source.frequency
        elif source.first_period:
            step = frequency
        elif is_target and source.aggregate is None:
            step = span if span and span.seconds > frequency.seconds else frequency
        elif span and span != DAY:
            step = span
        else:
            step = self._infer_step()
        if (
            is_target
            and step != frequency
            and (step.seconds > frequency.seconds or not source.aggregate)
        ):
            hint = ", or name the column of hours as `time_of_day`" if step == DAY else ""
            hint = ", or state `aggregate: sum`" if step.seconds < frequency.seconds else hint
            raise InputError(
                f'{self._config_location}: the target "{self.name}" has periods of {step}, '
                f"and the study of {frequency}. Change the study's `frequency`{hint}."
            )
        return step

    def _infer_step(self) -> Duration:
        if self._is_date_only:
            times = self._local_times.astype("M8[D]")
        else:
            instants = Instants.from_times(self.times, self.zone)
            times = instants.early
        try:
            return infer_step(
                np.unique(times),
                self._is_date_only,
                DAY if self.study.frequency == BUSINESS_DAY else self.study.frequency,
                lambda: self._compute_series_gaps(times),
                sparse=self.source.is_sparse,
            )
        except AmbiguousStepError as error:
            choices = " or ".join(f"`frequency: {step}`" for step in error.args)
            raise InputError(
                f'{self._config_location}: the dates of source "{self.name}" do not show how long '
                "a period "
                f"each row describes. State it on the source, such as {choices}. {_EVENTS_HINT}"
            ) from None

    def _compute_series_gaps(self, times: np.ndarray) -> np.ndarray:
        rows = self.series.assign(_time=to_seconds(times)[self.times.column.codes], _all=0)
        rows = rows.drop_duplicates().sort_values("_time")
        return rows.groupby([*self.series, "_all"])["_time"].diff().dropna().to_numpy()

    def _is_dated_by_end(self, step: Duration) -> bool:
        if self.times.has_ranges or self.times.span not in (None, DAY):
            return False
        if step.unit == "month" and is_all_month_ends(self._local_times):
            return True
        if "dated" not in self.source.model_fields_set and step != DAY:
            names = f"{self.source.time} {self.source.time_of_day}".lower()
            has_end_name = re.search(r"(hour|week|period|interval)[ _]?end", names) is not None
            self.times.column.reject_cells(
                self.times.hour_24 | has_end_name,
                "seems to name the end of its period. State `dated: end` on the source, "
                "or `dated: start` if it does not.",
            )
        return self.source.dated == "end"

    def _resolve_instants(self, step: Duration, dated_end: bool) -> np.ndarray:
        times, codes = self.times, self.times.column.codes
        if dated_end:
            keys = (
                self.series
                if self.available_at is None
                else self.series.assign(_at=self.available_at)
            )
            instants = compute_closing_instants(times, self.zone, step, keys)
        else:
            instants = Instants.from_times(times, self.zone)
        result = resolve_row_instants(times, instants, self.series, self.available_at, self.values)
        if instants.skipped.any():
            skipped = instants.skipped[codes]
            times.column.reject_cells(
                np.isin(np.arange(len(times.wall)), codes[skipped & self._has_value]),
                f"does not exist in {self.zone}: the clocks went forward. If the times are by a "
                "clock that never changes, state the source's `timezone`, such as UTC or Etc/GMT-1 "
                "(which is UTC+1). Otherwise remove the row.",
            )
            result[skipped] = np.datetime64("NaT", "us")
        return result

    def _reject_off_grid_dates(
        self, is_off_grid: np.ndarray, codes: np.ndarray, on_grid: pd.DatetimeIndex, step: Duration
    ) -> None:
        if not is_off_grid.any():
            return
        rows = np.flatnonzero(is_off_grid[codes] & (codes >= 0))
        if step.unit == "month" and is_retail_calendar(self._local_times):
            raise InputError(
                f"{self._config_location}: the dates are months of four or five weeks, "
                "as in a 4-4-5 retail "
                "calendar. Date each by the calendar month that it stands for, such as 2025-02, "
                "or bring weekly rows and state `frequency: 1 week`."
            )
        date_format = "%a %Y-%m-%d %H:%M" if step.unit == "second" else "%a %Y-%m-%d"
        self.times.column.reject_cells(
            np.isin(np.arange(len(self.times.wall)), self.times.column.codes[rows]),
            f"does not fit periods of {step}: its period is dated "
            f"{on_grid[codes[rows[0]]]:{date_format}}. Correct the date, `frequency` or `dated`. "
            "If the "
            "rows are finer than the study's periods, state a rule such as `aggregate: sum`. "
            + _EVENTS_HINT,
        )

    @property
    def _config_location(self) -> str:
        return self.study.format_config_location("sources", self.name)
