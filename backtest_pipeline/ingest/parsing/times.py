"""Parse cells into dates and times, each with an optional time of day and UTC offset."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import get_args
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.ingest.parsing.dates import DateOrder, ParsedDate, parse_date
from backtest_pipeline.ingest.readers.table import Column, Table

FIRST_YEAR, LAST_YEAR = 1701, 8999

_TIMESTAMP_PATTERN = (
    r"^(?P<day>.*?)"
    r"(?:[t ,_]+(?P<hour>\d\d?)[:h](?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]\.?m\.?|uhr)? ?(?P<zone>.*))?$"
)
_RANGE_PATTERN = (
    r"^(.*\d{4}.*?|.*\d[./]\d+[./]\d.*?)(?: ?\(?utc\)?)?"
    r"(?: - | ?[–—~] ?| to | bis ).*?( ?\(?utc\)?)?$"
    r"|^(\d{4}-\d\d-\d\d[^/]*)/\d{4}-.*$|^(\d+[./]\d+[./]\d+(?: \d+:\d\d)?)-\d+[./]\d+[./].*$"
)
_SHORT_TIME_EXPANSIONS = {
    r"( \d\d?) ?([ap]m)$": r"\1:00 \2",
    r"(-\d\dt\d\d)(z?)$": r"\1:00\2",
    r"(\d[-./]\d+ \d\d?)\.(\d\d)$": r"\1:\2",
}
_COMPACT_PATTERN = r"^((?:19|20)\d{6})[t_ :]?(\d\d)(\d\d)?(\d\d)?(z|[-+][\d:]+)?$"
_EXCEL_EPOCH = np.datetime64("1899-12-30", "us")
_NOT_A_DATE_MESSAGE = "is not a date. Write it as 2025-01-31 or 2025-01-31 06:00."
_NUMBERED_PERIODS_MESSAGE = (
    "is not a date. If the periods are numbered, state the date of period 1, such as "
    "`first_period: 2025-01-06`."
)


@dataclass(frozen=True, eq=False)
class ParsedTimes:
    """A column of dates or times. Each array has an entry for each of its distinct cells."""

    column: Column
    wall: np.ndarray  # the wall-clock time as written, in microseconds
    offset: np.ndarray  # ahead of UTC; NaT where the cell gives none
    has_time: np.ndarray  # has a time of day
    hour_24: np.ndarray  # is written 24:00, which `wall` holds as the next midnight
    has_dst_flag: np.ndarray  # has the suffix DST or *, which disambiguates a repeated time
    span: Duration | None = None  # the period length that the dates denote, if all agree
    has_ranges: bool = False  # the cells are ranges, of which these are the starts

    @property
    def has_offset(self) -> np.ndarray:
        return ~np.isnat(self.offset)


def is_time_column(table: Table, name: str) -> bool:
    """Return whether most of the first cells of column `name` are full dates, in any date order."""
    text = table.take(np.arange(min(len(table), 50))).get_column(name).to_text()
    parts = _split_timestamps(text[text != ""].str.lower())[0]
    dates = [
        not day.isdigit()
        and len(re.findall(r"\d+|[a-z]+", day)) >= 3
        and _is_date_in_any_order(day)
        for day in parts["day"]
    ]
    return 2 * sum(dates) > len(dates)


def _is_date_in_any_order(day: str) -> bool:
    return any(parse_date(day, order) for order in get_args(DateOrder))


def read_times(
    table: Table, names: Sequence[str], zone: str = "UTC", order: DateOrder | None = None
) -> dict[str, ParsedTimes]:
    """Return the times of each column in `names`. One column may determine the date order of
    another.
    """
    columns = [table.get_column(name) for name in names]
    times = {
        c.name: _convert_datetimes(c) for c in columns if isinstance(c.distinct, pd.DatetimeIndex)
    }
    text_columns = [
        _TextTimes.from_column(column) for column in columns if column.name not in times
    ]
    inferred_orders = {
        orders[0]
        for text_column in text_columns
        if len(orders := text_column.find_best_orders()) == 1
    }
    for text_column in text_columns:
        times[text_column.column.name] = text_column.parse_times(
            order or text_column.resolve_order(inferred_orders), zone
        )
    for parsed in times.values():
        first, after = np.datetime64(str(FIRST_YEAR)), np.datetime64(str(LAST_YEAR + 1))
        is_out_of_range = (parsed.wall < first) | (parsed.wall >= after)
        parsed.column.reject_cells(
            is_out_of_range, f"is outside the years {FIRST_YEAR} to {LAST_YEAR}."
        )
    return times


def _convert_datetimes(column: Column) -> ParsedTimes:
    _reject_empty_cells(column, column.distinct.isna())
    times = column.distinct
    # Round up, so that a nanosecond availability time never moves before an origin.
    wall = times.tz_localize(None)
    times, wall = times.as_unit("us"), wall.ceil("us").as_unit("us").to_numpy()
    offset = np.full(len(wall), "NaT", "m8[us]")
    if times.tz is not None:
        offset = (times.tz_localize(None) - times.tz_convert(None)).to_numpy()
    all_false = np.zeros(len(wall), dtype=bool)
    return ParsedTimes(column, wall, offset, ~all_false, all_false, all_false)


def _reject_empty_cells(column: Column, empty: object) -> None:
    column.reject_cells(empty, "needs a date. Fill it in, or remove the row.")


def _split_timestamps(text: pd.Series) -> tuple[pd.DataFrame, bool]:
    """Return each cell's day, hour, minute, second, AM/PM and zone, and whether any is a range."""
    text = text.reset_index(drop=True)
    is_range = text.str.match(_RANGE_PATTERN)
    text[is_range] = text[is_range].str.replace(_RANGE_PATTERN, r"\1\2\3\4", regex=True)
    has_no_colon = ~text.str.contains(":", regex=False)
    for pattern, replacement in _SHORT_TIME_EXPANSIONS.items():
        text[has_no_colon] = text[has_no_colon].str.replace(pattern, replacement, regex=True)
    is_numeric = text.str.fullmatch(r"\d{5}([.,]\d+)?|\d{8}[t_ :]?\d+(\.\d+)?(z|[-+][\d:]+)?")
    text[is_numeric] = pd.array(
        [_expand_numeric_timestamp(cell) for cell in text[is_numeric]], dtype="str"
    )
    parts = pc.extract_regex(pa.array(text.str.replace("\n", " "), pa.string()), _TIMESTAMP_PATTERN)
    return pa.table(parts).to_pandas(), bool(is_range.any())


def _expand_numeric_timestamp(cell: str) -> str:
    """Return 202401310600, a spreadsheet serial number or a Unix time in ISO format."""
    if compact := re.fullmatch(_COMPACT_PATTERN, cell):
        day, hour, minute, second, zone = compact.groups("")
        return f"{day} {hour}:{minute or '00'}:{second or '00'}{zone}"
    if re.fullmatch(r"[2-6]\d{4}([.,]\d+)?", cell):
        seconds = round(float(cell.replace(",", ".")) * 86_400)
        timestamp = _EXCEL_EPOCH + np.timedelta64(seconds, "s")
        return str(timestamp.astype("M8[D]" if cell.isdigit() else "M8[s]")).lower()
    if unix := re.fullmatch(r"(1\d{9})\.?(\d{3}|\d{6}|\d{9}|(?<=\.)\d+)?", cell):
        return f"{np.datetime64(int(unix[1]), 's')}.{unix[2] or 0}z".lower()
    return cell


@dataclass(frozen=True, eq=False)
class _TextTimes:
    column: Column
    parts: pd.DataFrame
    ranges: bool
    day_codes: np.ndarray
    dates_by_order: dict[DateOrder, list[ParsedDate | None]]  # of each distinct day, in each order

    @classmethod
    def from_column(cls, column: Column) -> _TextTimes:
        text = column.to_text().str.lower()
        _reject_empty_cells(column, text == "")
        is_non_ascii = ~text.str.isascii()
        text[is_non_ascii] = text[is_non_ascii].str.normalize("NFKC")
        parts, ranges = _split_timestamps(text)
        codes, days = pd.factorize(parts["day"])
        dates_by_order = {
            order: [parse_date(day, order) for day in days] for order in get_args(DateOrder)
        }
        return cls(column, parts, ranges, codes, dates_by_order)

    def find_best_orders(self) -> list[DateOrder]:
        """Return the date orders that parse the most dates."""
        parsed = {
            order: [d.first for d in days if d] for order, days in self.dates_by_order.items()
        }
        max_count = max(map(len, parsed.values()))
        orders = [order for order, days in parsed.items() if len(days) == max_count]
        if max_count and "year_first" in orders[1:]:
            # 15/01/24 could be 2015-01-24, but consecutive dates would then span decades.
            spread = {order: max(parsed[order]) - min(parsed[order]) for order in orders}
            if spread["year_first"] >= min(spread[order] for order in orders[:-1]):
                orders.pop()
        return orders

    def resolve_order(self, inferred_orders: set[DateOrder]) -> DateOrder:
        orders = self.find_best_orders()
        orders = [order for order in orders if order in inferred_orders] or orders
        first = self.dates_by_order[orders[0]]
        for other in orders[1:]:
            pairs = zip(first, self.dates_by_order[other], strict=True)
            differs = np.array([a != b for a, b in pairs])
            self.column.reject_cells(
                differs[self.day_codes] & all(first),
                "can be read in two orders, and so can every other date. State "
                f"`date_order: {orders[0]}` or `date_order: {other}` on the source.",
            )
        return orders[0]

    def parse_times(self, order: DateOrder, zone: str) -> ParsedTimes:
        days = self.dates_by_order[order]
        dates = np.array([day.first if day else None for day in days], "M8[D]")[self.day_codes]
        parses_in_any_order = np.array(
            [any(candidates) for candidates in zip(*self.dates_by_order.values(), strict=True)]
        )
        is_numbered = self.parts["day"].str.fullmatch(r"([a-z]+[ _]?)?\d{1,4}").all()
        self.column.reject_cells(
            ~parses_in_any_order[self.day_codes],
            _NUMBERED_PERIODS_MESSAGE if is_numbered else _NOT_A_DATE_MESSAGE,
        )
        self.column.reject_cells(
            np.isnat(dates),
            f"is not a date when read {order.replace('_', ' ')}. Write all dates one way, "
            "or state the source's `date_order`.",
        )
        spans = [day.span for day in days if day]
        most_common_span = max(set(spans), key=spans.count)
        self.column.reject_cells(
            np.array([span != most_common_span for span in spans])[self.day_codes],
            f"does not name {most_common_span}, as the other dates do. Write all dates one way.",
        )
        clock = self._parse_time_of_day()
        timed = (self.parts["hour"] != "").to_numpy()
        offset, flagged = self._parse_offsets(zone, int(dates.max().astype(object).year))
        span = None if timed.any() else most_common_span
        hour_24 = clock == np.timedelta64(24, "h")
        times = ParsedTimes(
            self.column, dates + clock, offset, timed, hour_24, flagged, span, self.ranges
        )
        return _drop_false_offsets(times, clock)

    def _parse_time_of_day(self) -> np.ndarray:
        hour, minute, second = (
            ("0" + self.parts[part].str.replace(",", "."))
            .astype("float64[pyarrow]")
            .to_numpy(float)
            for part in ("hour", "minute", "second")
        )
        am, pm = (self.parts["half"].str.startswith(half).to_numpy() for half in "ap")
        is_invalid = (minute > 59) | (second >= 61) | (am & (hour > 12)) | (pm & (hour > 23))
        seconds = np.where(am | pm, hour % 12 + 12 * pm, hour) * 3600 + minute * 60 + second
        self.column.reject_cells(
            is_invalid | (seconds > 86_400), "has no such time of day. Correct it."
        )
        return np.ceil(np.round(seconds * 1e6, 3)).astype("m8[us]")

    def _parse_offsets(self, zone: str, year: int) -> tuple[np.ndarray, np.ndarray]:
        codes, suffixes = pd.factorize(self.parts["zone"].str.strip("() "))
        sample_instants = [datetime(year, month, 15, tzinfo=ZoneInfo(zone)) for month in (1, 7)]
        offsets_by_abbreviation = {
            str(instant.tzname()).lower(): instant.utcoffset() for instant in sample_instants
        }
        naive_suffixes = {
            "",
            "dst",
            "*",
            zone.lower(),
            "/".join(offsets_by_abbreviation),
            "/".join(reversed(offsets_by_abbreviation)),
        }
        offsets = np.array(
            [offsets_by_abbreviation.get(suffix, _parse_offset(suffix)) for suffix in suffixes],
            "m8[us]",
        )
        self.column.reject_cells(
            (np.isnat(offsets) & ~suffixes.isin(naive_suffixes))[codes],
            f"ends in something that is no offset, and no name of the time in {zone}. "
            "Write an offset such as +01:00, or state the source's `timezone`.",
        )
        return offsets[codes], suffixes.isin(["dst", "*"])[codes]


def _parse_offset(suffix: str) -> np.timedelta64 | None:
    match = re.fullmatch(
        r"(?:z|utc|gmt)|(?:utc|gmt)? ?([-+−])([012]?\d)(?::?([0-5]\d))?(?: utc|\[.*\])?", suffix
    )
    if match is None:
        return None
    minutes = int(match[2] or 0) * 60 + int(match[3] or 0)
    return np.timedelta64(minutes if match[1] == "+" else -minutes, "m")


def _drop_false_offsets(times: ParsedTimes, clock: np.ndarray) -> ParsedTimes:
    """Return `times` without offsets that are really range ends, as in 00:00-01:00, 01:00-02:00."""
    if not times.has_offset.all() or len(np.unique(times.offset)) < 3:
        return times
    lengths = (-times.offset - clock) % np.timedelta64(1, "D")
    if np.mean(lengths == np.median(lengths)) < 0.9:
        return times
    return replace(times, offset=np.full_like(times.offset, "NaT"), has_ranges=True)
