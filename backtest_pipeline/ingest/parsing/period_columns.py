"""Parse tables that have one column per period, and numbered periods."""

import re
from collections import Counter
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration, localize_wall_clock
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.dates import DateOrder, parse_date
from backtest_pipeline.ingest.parsing.values import is_numeric_column
from backtest_pipeline.ingest.readers.table import (
    TOTAL_PATTERN,
    UNNAMED_PREFIX,
    Table,
    to_text,
    validate_row_count,
)

_NUMBERED_PERIOD_PATTERN = r"[^\W\d]*[ _]?(\d{1,7})"


def find_dated_columns(names: list[str]) -> list[str]:
    """Return the `names` that are periods of the most common length.

    A year column among month columns is their total, and is omitted.
    """
    spans = {name: span for name in names if (span := _parse_span(name))}
    most_common = Counter(spans.values()).most_common(1)
    return [name for name, span in spans.items() if span == most_common[0][0]]


def find_numbered_columns(names: list[str]) -> list[str]:
    """Return the `names` that share the most common prefix before a number, such as d_1 and d_2."""
    stems = {
        name: name.rstrip("0123456789")
        for name in names
        if re.fullmatch(_NUMBERED_PERIOD_PATTERN, name)
    }
    most_common = Counter(stems.values()).most_common(1)
    return [name for name, stem in stems.items() if stem == most_common[0][0]]


def _parse_span(name: str) -> Duration | None:
    if re.fullmatch(r"[2-6]\d{4}", name):  # a spreadsheet's day number
        return Duration(1, "day")
    day = re.sub(r"[t ,]+\d\d?:\d\d.*", "", name.lower())
    return next(
        (parsed.span for order in get_args(DateOrder) if (parsed := parse_date(day, order))), None
    )


def unpivot_table(table: Table, source: Source) -> Table:
    """Return one row per non-empty cell, without total rows and columns that are not periods."""
    keys = list(filter(None, [*source.series, source.available_at]))
    names = [name for name in table.cells if name not in keys]
    periods = find_numbered_columns(names) if source.first_period else find_dated_columns(names)
    _validate_period_headings(table, names, periods)
    table = table.take(~flag_margin_rows(table, list(source.series), periods))
    validate_row_count(len(table) * len(periods), str(table.location))
    cells = table.cells[periods].set_axis(range(len(periods)), axis=1)
    non_empty_rows = [
        np.flatnonzero(column.notna() & ~column.isin([""])) for _, column in cells.items()
    ]
    long_cells = table.cells[keys].astype("category").iloc[np.concatenate(non_empty_rows)]
    long_cells[source.time] = pd.Categorical(periods).repeat(list(map(len, non_empty_rows)))
    long_cells[source.wide] = pd.concat(
        [cells[n].iloc[rows] for n, rows in enumerate(non_empty_rows)]
    ).array
    return replace(table, cells=long_cells, heading=source.time)


def flag_margin_rows(table: Table, series: list[str], periods: list[str]) -> np.ndarray:
    """Return a mask of total rows, and of rows with neither a name nor a number, such as units."""
    is_margin, is_unnamed = np.zeros(len(table), dtype=bool), np.ones(len(table), dtype=bool)
    for column in map(table.get_column, series):
        series_names = column.to_text().str.rstrip(": ")
        is_margin |= np.array([bool(TOTAL_PATTERN.fullmatch(word)) for word in series_names], bool)[
            column.codes
        ]
        is_unnamed &= (series_names == "").to_numpy()[column.codes]
    for row in np.flatnonzero(is_unnamed):
        is_margin[row] = not re.search(r"\d", "".join(map(to_text, table.cells.iloc[row][periods])))
    return is_margin


def _validate_period_headings(table: Table, names: list[str], periods: list[str]) -> None:
    if not periods:
        raise InputError(
            f"{table.location} has no column that is named by a date, such as 2025-01 or Jan 2025. "
            "If they are numbered, as d_1 is, state the date of the first, such as "
            "`first_period: 2025-01-06`. If each column is a series, leave out `series`."
        )
    # Next to the periods, a heading with digits is more likely a mistyped period than a comment.
    first, last = names.index(periods[0]), names.index(periods[-1])
    period_names = set(periods)
    for index, name in enumerate(names):
        is_adjacent = index in (first - 1, last + 1) and re.search(r"\d\d", name)
        if name in period_names or not (first < index < last or is_adjacent):
            continue
        is_total = any(map(TOTAL_PATTERN.match, name.split())) or re.match(
            r"(?i)(q|h|fy|ytd)\b|(q|h|fy)\d", name
        )
        is_index = is_adjacent and name.startswith(UNNAMED_PREFIX)
        if not (is_total or is_index or _parse_span(name)) and is_numeric_column(table, name):
            raise InputError(
                f'{table.location}: the column "{name:.60}" stands among the periods, and names '
                "none. Correct its heading, or list it under `ignore`."
            )


def convert_period_numbers(table: Table, study: Study, name: str) -> Table:
    """Return `table` with period numbers replaced by dates."""
    source, zone = study.sources[name], study.timezone
    assert source.first_period
    column, step = table.get_column(str(source.time)), source.frequency or study.frequency
    numbers = column.to_text().str.extract(f"^{_NUMBERED_PERIOD_PATTERN}$")[0]
    column.reject_cells(
        numbers.isna(), "is not a period's number. Correct it, or drop `first_period`."
    )
    first = pd.DatetimeIndex([source.first_period]).tz_localize(None)
    first = localize_wall_clock(first, zone) if step.unit == "second" else first
    grid = PeriodGrid.from_dates(first, step, zone, source.dated == "end")
    grid = PeriodGrid.from_frequency(step, zone, study.holidays) if step == BUSINESS_DAY else grid
    dates = grid.to_dates(grid.to_periods(first) + numbers.to_numpy(int) - 1)
    return replace(table, cells=table.cells.assign(**{column.name: dates.take(column.codes)}))
