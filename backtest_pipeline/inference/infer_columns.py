"""Infer the role of each column of an undeclared table."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.inference.row_counts import count_distinct_rows
from backtest_pipeline.ingest.parsing.dates import DateOrder
from backtest_pipeline.ingest.parsing.period_columns import (
    find_dated_columns,
    find_numbered_columns,
    flag_margin_rows,
)
from backtest_pipeline.ingest.parsing.times import is_time_column, read_times
from backtest_pipeline.ingest.parsing.values import is_numeric_column, read_values
from backtest_pipeline.ingest.readers.file_discovery import find_files
from backtest_pipeline.ingest.readers.files import read_table
from backtest_pipeline.ingest.readers.table import (
    UNNAMED_PREFIX,
    Column,
    Layout,
    Table,
    concatenate_tables,
    normalize_column_name,
    strip_margins,
)
from backtest_pipeline.ingest.row_filter import match_cells
from backtest_pipeline.ingest.validation.values import find_total_column

SettingsDict = dict[str, Any]  # a subset of a source's settings, as in a study file

PERIOD_END_PATTERN = r"end|ending|ended|he|to|until|bis|ende|fin"
_AVAILABLE_AT_PATTERN = (
    r"available|availability|publi\w+|reported|issued?|updated?|as ?of|vintage|version|created"
    r"|loaded|ingested|recorded|received|revis\w+|snapshot|released?|known|modified|confirmed"
)
_PERIOD_PATTERN = (
    r"ds|dt|date\w*|datum|\w*time|timestamp|ts|day|week|month|year|period|tag|jahr|fecha|at"
)
_HOUR_PATTERN = r"hour\w*|hr|he|stunde|heure|hora"
IDENTIFIER_PATTERN = (
    r"id|code|key|no|nr|nbr|store|shop|item|sku|product|dept|station|site|series|location|zone"
)
ANNOTATION_PATTERN = (
    r"status|flag|dst\w*|notes?|comments?|remarks?|quality|revision|version|vintage"
)
TRANSACTION_PATTERN = (
    r"receipt|invoice|order|transaction|txn|trans|ticket|basket|bill|line|customer|client|member"
    r"|cashier|till|register|payment|paid|tender|cash|card|bon|beleg\w*|rechnung\w*|kunde\w*|kasse"
)
_TARGET_PATTERN = (
    r"y|target|values?|actuals?|sales|sold|demand|load|count|quantity|qty|units|orders|trips"
    r"|volume|revenue|consumption|visits|umsatz|menge|absatz"
)
_COVARIATE_PATTERN = (
    r"temp|temperatur\w*|rain\w*|precip\w*|humidity|price|preis|promo\w*|discount|holiday"
)
_CALENDAR_PATTERN = r"year|quarter|month|week|weekday|day|dow|hour|index"
_SAMPLE_SIZE = 50  # rows
_MIN_PERIOD_COLUMNS = 5


def matches_column_name(name: str, pattern: str) -> bool:
    """Return whether a word of `name` matches `pattern`, as "ending" does in HourEnding."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()
    return re.search(rf"\b({pattern})\b", spaced) is not None


class TableProfile:
    """A table's columns, classified by role. Settings in `stated` override the inference."""

    def __init__(self, name: str, table: Table, stated: SettingsDict) -> None:
        self.name, self.table, self.stated = name, table, stated
        ignored = {normalize_column_name(name) for name in stated.get("ignore", ())}
        self.columns = [
            name
            for name in self.table.cells
            if normalize_column_name(name) not in ignored and self.table.cells[name].notna().any()
        ]
        self._codes: dict[str, np.ndarray] = {}
        names = [name for name in self.table.cells if normalize_column_name(name) not in ignored]
        dated, numbered = find_dated_columns(names), find_numbered_columns(names)
        if len(dated) < _MIN_PERIOD_COLUMNS or len(numbered) > 2 * len(dated):
            dated = []
        headings = {*dated, *(numbered if len(numbered) > 50 else ())}
        self.dates = [
            column_name
            for column_name in self.columns
            if column_name not in headings and self._has_periods(column_name)
        ]
        # If a date column exists, headings such as 1001 and d_1 probably name series, not periods.
        is_long = "time" in stated or (
            self.dates and all(column_name.isdigit() for column_name in dated)
        )
        periods = [] if is_long else dated or numbered
        self.periods = periods if len(periods) >= _MIN_PERIOD_COLUMNS else []
        self.periods_are_numbered = not dated

    def resolve_column(self, name: str) -> str:
        """Return the table's spelling of the user-supplied `name`, or raise `InputError`."""
        columns = list(self.table.cells)
        for column in [name] if name in columns else columns:
            if normalize_column_name(column) == normalize_column_name(name):
                return column
        raise InputError(
            f'{self.name} has no column "{name}". '
            f"{self._describe_columns()}{suggest_closest(name, columns)}"
        )

    @property
    def available_at_column(self) -> str | None:
        """The date column whose name suggests publication times, if any."""
        time = None if self.periods else self._infer_time_column(None)
        return next(
            (
                name
                for name in self.dates
                if name != time and matches_column_name(name, _AVAILABLE_AT_PATTERN)
            ),
            None,
        )

    def infer_roles(self, available_at: str | None) -> tuple[SettingsDict, list[str]]:
        """Return the time and series settings, and the columns that could be the target."""
        time = self._infer_time_column(available_at)
        if not self.table.typed:
            self.table, self._codes = strip_margins(self.table, time), {}
        for name, allowed_values in self.stated.get("where", {}).items():
            is_selected = match_cells(
                self.table.get_column(self.resolve_column(name)), allowed_values
            )
            self.table, self._codes = (
                self.table.take(is_selected) if is_selected.any() else self.table,
                {},
            )
        time_of_day = self._infer_time_of_day_column(time)
        time_columns = [time, *filter(None, [time_of_day])]
        other_columns, numbers = self.list_non_time_columns(time, time_of_day, available_at)
        series = [self.resolve_column(name) for name in self.stated.get("series", ())]
        if not series and "wide" not in self.stated:
            series = self._infer_series_columns(time_columns, other_columns, numbers)
        values = [name for name in numbers if name not in series]
        return {"series": series, "time": time, "time_of_day": time_of_day}, values

    def list_non_time_columns(
        self, time: str, time_of_day: str | None, available_at: str | None
    ) -> tuple[list[str], list[str]]:
        """Return the columns that hold no times, and the numeric ones among them."""
        other_columns = [
            name
            for name in self.columns
            if name not in (time, time_of_day, available_at, *self.dates)
            and not name.startswith(UNNAMED_PREFIX)
        ]
        text = [self.resolve_column(name) for name in self.stated.get("text", ())]
        return other_columns, [
            column_name
            for column_name in other_columns
            if column_name not in text and is_numeric_column(self.table, column_name)
        ]

    def infer_row_keys(self, available_at: str | None) -> list[str]:
        """Return the fewest columns that identify a row, in a table with a column per period."""
        columns = list(self.table.cells)
        has_values = self.table.cells[self.periods].fillna("").ne("").any(axis=1).to_numpy()
        self.table, self._codes = self.table.take(has_values), {}
        names = [
            column_name
            for column_name in self.columns
            if column_name not in (*self.periods, available_at, *self.dates)
        ]
        label_columns = [
            column_name
            for column_name in names
            if matches_column_name(column_name, IDENTIFIER_PATTERN)
            or not is_numeric_column(self.table, column_name)
        ]
        leading_columns = [
            column_name
            for column_name in names
            if columns.index(column_name) < columns.index(self.periods[0])
        ]
        candidates = (
            [column_name for column_name in leading_columns if column_name in label_columns]
            or leading_columns
            or label_columns
        )
        if not candidates:
            raise InputError(f"{self.name} has no column that names its rows. Add one.")
        self.table = self.table.take(~flag_margin_rows(self.table, candidates, self.periods))
        key_columns: list[str] = []
        while True:
            best_column = max(
                candidates, key=lambda name: self.count_distinct([*key_columns, name])
            )
            if key_columns and self.count_distinct(
                [*key_columns, best_column]
            ) == self.count_distinct(key_columns):
                return [name for name in columns if name in key_columns]
            key_columns.append(best_column)

    def find_total_column(self, values: list[str]) -> str | None:
        """Return the column of `values` that is the sum of the others, or None."""
        stated = self.stated
        parsed = read_values(
            self.table,
            values,
            numbers=values,
            decimal=stated.get("decimal"),
            missing=stated.get("missing", ()),
        )
        return find_total_column(pd.DataFrame(parsed))

    def _infer_time_column(self, available_at: str | None) -> str:
        if "time" in self.stated:
            return self.resolve_column(self.stated["time"])
        dates = [name for name in self.dates if name != available_at]
        if not dates:
            raise InputError(
                f"{self.name} has no column that looks like dates. {self._describe_columns()} "
                "Name one with `time`."
            )

        def rank_candidate(name: str) -> tuple[bool, bool, bool]:
            return (
                matches_column_name(name, _AVAILABLE_AT_PATTERN),
                self._is_plain_number(name),
                matches_column_name(name, PERIOD_END_PATTERN),
            )

        return min(dates, key=rank_candidate)

    def _infer_time_of_day_column(self, time: str) -> str | None:
        if "time_of_day" in self.stated:
            return self.resolve_column(self.stated["time_of_day"])
        dates = self.table.get_column(time).to_text()
        if dates.str.contains(r"\d:\d\d").any() and not dates.str.contains("00:00").all():
            return None
        for name in sorted(
            self.columns, key=lambda name: matches_column_name(name, PERIOD_END_PATTERN)
        ):
            pattern = r"\d\d?:\d\d.*" + (
                r"|[01]?\d|2[0-4]" if matches_column_name(name, _HOUR_PATTERN) else ""
            )
            if self._sample_column(name).to_text().str.fullmatch(pattern).all() and (
                self.count_distinct([time, name]) > 1.5 * self.count_distinct([time])
            ):
                return name
        return None

    def _infer_series_columns(
        self, time_columns: list[str], other_columns: list[str], numbers: list[str]
    ) -> list[str]:
        """Return the fewest columns that distinguish the rows of one period."""
        if "unique_id" in other_columns:
            return ["unique_id"]
        other_columns = [name for name in other_columns if name != self.stated.get("target")]
        # A receipt number also distinguishes rows, but does not recur across periods.
        other_columns = [
            column_name
            for column_name in other_columns
            if not matches_column_name(column_name, TRANSACTION_PATTERN)
            or self._is_recurring(column_name, time_columns)
        ]
        repeated = [
            name for name in other_columns if 2 * self.count_distinct([name]) <= len(self.table)
        ]
        codes = [
            name
            for name in numbers
            if matches_column_name(name, IDENTIFIER_PATTERN)
            and not matches_column_name(name, _TARGET_PATTERN)
        ]
        names = [name for name in repeated if name not in numbers or name in codes]
        candidates = [name for name in names if not matches_column_name(name, ANNOTATION_PATTERN)]
        # Any other numeric column is a series key only if each value occurs in most periods.
        candidates += [
            name
            for name in repeated
            if name not in names
            and not matches_column_name(name, ANNOTATION_PATTERN)
            and [name]
            != [
                column_name
                for column_name in numbers
                if matches_column_name(column_name, _TARGET_PATTERN)
            ]
            and self._is_recurring(name, time_columns)
        ]
        key_columns: list[str] = []
        while candidates:
            best_column = max(
                candidates,
                key=lambda name: self.count_distinct([*time_columns, *key_columns, name]),
            )
            if (
                self.count_distinct([*time_columns, *key_columns, best_column])
                < self.count_distinct([*time_columns, *key_columns]) + 2
            ):
                break
            key_columns.append(best_column)
        return [name for name in other_columns if name in key_columns]

    def _is_recurring(self, name: str, time_columns: list[str]) -> bool:
        """Return whether each value of column `name` has a row in most periods."""
        return 1.25 * self.count_distinct([*time_columns, name]) > self.count_distinct(
            time_columns
        ) * self.count_distinct([name])

    def encode_columns(self, columns: list[str]) -> pd.DataFrame:
        """Return `columns` with an integer code for each distinct value."""
        for name in set(columns) - self._codes.keys():
            self._codes[name] = self.table.get_column(name).codes
        return pd.DataFrame({name: self._codes[name] for name in columns}, range(len(self.table)))

    def count_distinct(self, columns: list[str]) -> int:
        return len(count_distinct_rows(self.encode_columns(columns)))

    def _sample_column(self, name: str) -> Column:
        """Return middle rows of column `name`, which avoids header units and footer totals."""
        first = len(self.table) // 4
        rows = np.arange(first, min(first + _SAMPLE_SIZE, max(3 * first, 1)))
        return self.table.take(rows).get_column(name)

    def _is_plain_number(self, name: str) -> bool:
        """Return whether column `name` has only numbers, such as 40190 or 2024, which may not be
        dates.
        """
        return self._sample_column(name).to_text().str.fullmatch(r"[-+]?\d*([.,]\d+)?").all()

    def _has_periods(self, name: str) -> bool:
        if self.table.cells[name].dtype.kind == "M":
            return True
        if self._is_plain_number(name):
            if not matches_column_name(name, f"{_PERIOD_PATTERN}|{_AVAILABLE_AT_PATTERN}"):
                return False
        elif is_time_column(self.table, name):
            return True
        for order in get_args(DateOrder):  # months, quarters, years, 20250131 and the like
            with suppress(InputError):
                return bool(read_times(self._sample_column(name).table, [name], order=order))
        return False

    def _describe_columns(self) -> str:
        columns = [f"{name:.80}" for name in self.table.cells]
        return f"Its columns are {', '.join(columns[:30])}{', ..' if len(columns) > 30 else ''}."


def infer_target(values: list[str], has_several_series: bool) -> str | None:
    """Return the column of `values` to forecast, or None if each seems to be a separate series."""
    measures = [
        name
        for name in values
        if not matches_column_name(
            name, f"{_COVARIATE_PATTERN}|{_CALENDAR_PATTERN}|{IDENTIFIER_PATTERN}"
        )
    ]
    outcomes = [
        name
        for name in values
        if matches_column_name(name, _TARGET_PATTERN)
        and not matches_column_name(name, _COVARIATE_PATTERN)
    ]
    for candidates in (outcomes, measures):
        if 0 < len(candidates) < len(values):
            return "y" if "y" in candidates else candidates[0]
    return values[0] if has_several_series or len(values) == 1 else None


def read_source_files(path: str, stated: SettingsDict) -> Table:
    try:
        files = find_files(Path.cwd(), path)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(str(error)) from None
    required_columns = [stated[key] for key in ("time", "available_at", "target") if key in stated]
    layout = Layout(
        tuple(required_columns),
        None,
        stated.get("sheet"),
        stated.get("encoding"),
        ignore=tuple(stated.get("ignore", ())),
    )
    tables = [read_table(file, layout, location) for location, file in files.items()]
    for table in tables:
        for name in table.cells.columns[table.cells.columns.duplicated()]:
            raise InputError(f'{table.location} has two columns called "{name}". Rename one.')
    table = concatenate_tables(tables)
    if not len(table):
        raise InputError(f"{tables[0].location} has no rows of data. Export it again.")
    return table
