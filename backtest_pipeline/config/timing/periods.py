"""The period grid, which numbers periods with consecutive integers."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import load_holiday_calendar
from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration, localize_wall_clock
from backtest_pipeline.config.timing.local_clock import LocalClock, build_local_clock

_MICROSECONDS = {"second": 10**6, "day": 86_400 * 10**6}
_EPOCH = np.datetime64("1970-01-01")
_FIRST_MONDAY = 4  # days after the epoch
_HOLIDAY_YEARS = tuple(range(1950, 2100))


@dataclass(frozen=True)
class PeriodGrid:
    """Sub-daily periods count elapsed time; longer ones count the zone's days or months.

    A source's time column holds a period's *date*: zone-aware for periods under a day, a naive
    midnight otherwise. That is its start or, if `dated_end`, its last day or closing instant.

    A weekend or holiday belongs to the business day after it. So Friday ends when Saturday
    begins, and an origin on Saturday forecasts Monday first.
    """

    step: Duration
    zone: str
    phase: int = 0  # in units of `step`: where period 0 starts, counted from 1970-01-01
    dated_end: bool = False
    # For business days only. It is omitted from the repr, on which stored digests depend.
    holidays: str | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        # Stored digests hash this text, so it must not follow the class name.
        return (
            f"Grid(step={self.step!r}, zone={self.zone!r}, phase={self.phase!r}, "
            f"dated_end={self.dated_end!r})"
        )

    @classmethod
    def from_frequency(cls, step: Duration, zone: str, holidays: str | None) -> PeriodGrid:
        """Return the default grid for `step`: weeks start on Monday, and hours follow `zone`."""
        if step == BUSINESS_DAY:
            return cls(step, zone, holidays=holidays)
        if step.unit == "second":
            return cls.from_dates(pd.DatetimeIndex(["2020-01-01"], tz=zone), step, zone, False)
        return cls(step, zone, _FIRST_MONDAY % step.count if step.unit == "day" else 0)

    @classmethod
    def from_dates(
        cls, dates: pd.DatetimeIndex, step: Duration, zone: str, dated_end: bool
    ) -> PeriodGrid:
        """Return the grid with the phase that most of `dates` have."""
        grid = cls(step, zone, 0, dated_end)
        starts = grid._to_units(dates) + (dated_end and not grid.is_sub_daily)
        phases, counts = np.unique(starts % step.count, return_counts=True)
        return replace(grid, phase=int(phases[counts.argmax()]))

    @property
    def is_sub_daily(self) -> bool:
        return self.step.unit == "second"

    @property
    def local_clock(self) -> LocalClock | None:
        """The local clock if offset transitions shift sub-daily periods, and otherwise None."""
        return (
            build_local_clock(self.zone, self.step.count, self.phase) if self.is_sub_daily else None
        )

    def to_periods(self, dates: pd.DatetimeIndex) -> np.ndarray:
        """Return the period of each date. A date is on the grid if `to_dates` returns it
        unchanged.
        """
        shift = self.phase + (self.dated_end and self.is_sub_daily)
        units = self._to_units(dates)
        return (units - shift) // self.step.count if shift or self.step.count > 1 else units

    def to_dates(self, periods: np.ndarray) -> pd.DatetimeIndex:
        """Return the date of each period, as the source's time column holds it."""
        dates = _to_datetime_index(self.to_date_ticks(periods))
        return dates.tz_localize("UTC").tz_convert(self.zone) if self.is_sub_daily else dates

    def to_date_ticks(self, periods: np.ndarray) -> np.ndarray:
        """Return `to_dates(periods)` in microseconds."""
        offset = _MICROSECONDS["day"] if self.dated_end and not self.is_sub_daily else 0
        return self._to_ticks(periods + self.dated_end) - offset

    def to_event_times(self, periods: np.ndarray) -> pd.DatetimeIndex:
        """Return `to_dates(periods)`, localized to `zone`."""
        dates = self.to_dates(periods)
        return dates if self.is_sub_daily else localize_wall_clock(dates, self.zone)

    def locate_instants(self, instants: pd.DatetimeIndex) -> np.ndarray:
        """Return the period that contains each of `instants`."""
        local = instants.tz_convert(self.zone)
        units = self._to_units(local if self.is_sub_daily else local.tz_localize(None))
        return (units - self.phase) // self.step.count

    def locate_instant(self, instant: pd.Timestamp) -> int:
        return _locate_tick(self, to_tick(instant))

    def get_starts(self, periods: np.ndarray) -> pd.DatetimeIndex:
        """Return the instant at which each period begins, which is also the end of the previous
        one.
        """
        if self.is_sub_daily:
            return self._to_naive_times(periods).tz_localize("UTC").tz_convert(self.zone)
        if self.step == BUSINESS_DAY:
            return localize_wall_clock(
                self._to_naive_times(np.asarray(periods) - 1) + pd.Timedelta(days=1), self.zone
            )
        return localize_wall_clock(self._to_naive_times(periods), self.zone)

    def get_nominal_starts(self, periods: np.ndarray) -> pd.DatetimeIndex:
        """Like `get_starts`, except that a business day starts on its own date."""
        return (
            self.to_event_times(periods) if self.step == BUSINESS_DAY else self.get_starts(periods)
        )

    def get_start(self, period: int) -> pd.Timestamp:
        return _get_period_start(self, int(period))

    def to_wall_clock(self, periods: np.ndarray) -> pd.DatetimeIndex:
        """Return the naive local time at which each period begins."""
        return (
            self.get_starts(periods).tz_localize(None)
            if self.is_sub_daily
            else self._to_naive_times(periods)
        )

    def _to_naive_times(self, periods: np.ndarray) -> pd.DatetimeIndex:
        return _to_datetime_index(self._to_ticks(periods))

    def _to_ticks(self, periods: np.ndarray) -> np.ndarray:
        units = np.asarray(periods, dtype=np.int64) * self.step.count + self.phase
        if self.step.unit == "month":
            return units.view("M8[M]").astype("M8[us]").view(np.int64)
        if self.step == BUSINESS_DAY:
            days = np.busday_offset(
                _EPOCH, units, "forward", busdaycal=_build_business_calendar(self.holidays)
            )
            return days.astype("M8[us]").view(np.int64)
        return units * _MICROSECONDS[self.step.unit]

    def _to_units(self, times: pd.DatetimeIndex) -> np.ndarray:
        ticks = to_microseconds(times)
        if self.step.unit == "month":
            return ticks.view("M8[us]").astype("M8[M]").view(np.int64)
        if self.step == BUSINESS_DAY:
            workdays = _build_business_calendar(self.holidays)
            days = ticks.view("M8[us]").astype("M8[D]")
            zero, days = (
                np.busday_offset(d, 0, "forward", busdaycal=workdays) for d in (_EPOCH, days)
            )
            return np.busday_count(zero, days, busdaycal=workdays)
        return ticks // _MICROSECONDS[self.step.unit]


@lru_cache(maxsize=16)
def _build_business_calendar(holidays: str | None) -> np.busdaycalendar:
    days = sorted(load_holiday_calendar(holidays, _HOLIDAY_YEARS)) if holidays else []
    return np.busdaycalendar(holidays=np.array(days, "M8[D]"))


def _to_datetime_index(ticks: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(ticks.view("M8[us]"), copy=False)


@lru_cache(maxsize=1 << 16)
def _locate_tick(grid: PeriodGrid, instant: int) -> int:
    return int(grid.locate_instants(pd.DatetimeIndex(np.array([instant]), dtype="M8[us, UTC]"))[0])


@lru_cache(maxsize=1 << 10)
def _get_period_start(grid: PeriodGrid, period: int) -> pd.Timestamp:
    return grid.get_starts(np.array([period]))[0]


def to_microseconds(times: pd.DatetimeIndex | pd.Series) -> np.ndarray:
    """Return `times` as integer microseconds since 1970, in UTC if they have a time zone."""
    array = times.array
    return (array if array.unit == "us" else array.as_unit("us")).asi8


def to_tick(instant: pd.Timestamp) -> int:
    """Return `instant` as integer microseconds since 1970, like `to_microseconds`."""
    return int(instant.as_unit("us").asm8.view(np.int64))
