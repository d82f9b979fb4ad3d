"""A table of unparsed cells, with the file location of each for error messages."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.table.factorization import factorize_integers, get_code_dtype

MAX_ROWS = 100_000_000
MAX_HEADER_ROW = 200  # rows
UNNAMED_PREFIX = "unnamed column "

_NUMERIC = re.compile(r"[-+−($€£]*\d")
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d")
_MONTH = re.compile(r"(19|20)\d\d([-/]?\d\d|[- ]?[QWM]\d\d?)$|\d\d?[-/.](19|20)\d\d$")
TOTAL_PATTERN = re.compile(
    r"(grand |sub)?(totals?|totale|totaal|sum|summe|suma|gesamt\w*|average|mean|min|max)\b", re.I
)


@dataclass(frozen=True)
class Layout:
    """Optional hints for reading a file."""

    columns: tuple[str, ...] = ()  # expected names, which identify the header row and the sheet
    availability_column: str | None = None  # in it, a date and a midnight timestamp differ
    sheet: str | None = None
    encoding: str | None = None
    timezone: str | None = None
    ignore: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Table:
    """`cells` is indexed by row number, as the user's editor or spreadsheet counts rows."""

    cells: pd.DataFrame
    location: str | pd.Categorical  # the file's name, or each row's where there are several
    typed: bool = False  # true for Parquet, frames and databases, whose text stays text
    comma_separated: bool = False
    heading: str | None = None  # in an unpivoted table, the column of the original headings
    notes: str = ""  # the titles, units and remarks around the data
    short_rows: pd.Index | None = None  # rows that end before a column that most rows fill

    def __len__(self) -> int:
        return len(self.cells)

    def format_location(self, position: int, column: str | None = None) -> str:
        location = self.location if isinstance(self.location, str) else self.location[position]
        row = f"{location}, row {self.cells.index[position]}"
        if column and self.heading:
            column = self.cells[self.heading].iloc[position]
        return row if column is None else f'{row}, column "{column}"'

    def take(self, rows: np.ndarray | slice) -> Table:
        location = self.location if isinstance(self.location, str) else self.location[rows]
        return replace(self, cells=self.cells.iloc[rows], location=location)

    def get_column(self, name: str) -> Column:
        return Column(self, name, *_factorize_cells(self.cells[name]))

    def drop_cells(self) -> Table:
        """Return a copy that retains only the row locations, to release the memory of the cells."""
        return replace(self, cells=self.cells[[]])


@dataclass(frozen=True, eq=False)
class Column:
    """A factorized column, so that each distinct cell is parsed once."""

    table: Table
    name: str
    codes: np.ndarray
    distinct: pd.Index

    def to_text(self) -> pd.Series:
        """Return the distinct cells as trimmed text, with "" for an empty cell."""
        cells = self.distinct
        text = cells if cells.dtype == "str" else [to_text(cell) for cell in cells]
        trimmed = pd.Series(text, dtype="str").fillna("").str.strip()
        is_non_ascii = ~trimmed.str.isascii()
        trimmed[is_non_ascii] = trimmed[is_non_ascii].str.normalize("NFC").str.replace("\xa0", " ")
        return trimmed

    def reject_cells(self, is_invalid: Any, cause: str) -> None:
        """Raise `InputError` for the first row whose distinct cell is flagged in `is_invalid`, if
        any.
        """
        if not np.any(is_invalid):
            return
        rows = np.flatnonzero(np.asarray(is_invalid)[self.codes])
        cell = to_text(self.distinct[self.codes[rows[0]]]).strip()
        formatted = f'"{cell:.60}"' if cell else "the empty cell"
        count_suffix = f" ({len(rows):,} such rows)" if len(rows) > 1 else ""
        raise InputError(
            f"{self.table.format_location(rows[0], self.name)}: {formatted}{count_suffix} {cause}"
        )


def _factorize_cells(cells: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each row's code, and the distinct cells in order of first appearance."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        codes, used = factorize_integers(cells.array.codes)
        labels = pd.Series(pd.Categorical.from_codes(used, dtype=cells.dtype))
        return codes, pd.Index(labels.to_numpy())
    if isinstance(cells.array, pd.arrays.DatetimeArray):
        codes, ticks = factorize_integers(cells.array.asi8)
        return codes, pd.DatetimeIndex(ticks, dtype=cells.dtype)
    try:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    except TypeError, NotImplementedError:  # unhashable cells, such as lists
        codes, distinct = pd.factorize(cells.map(str, "ignore"), use_na_sentinel=False)
    return codes.astype(get_code_dtype(len(distinct))), distinct


def is_number(cell: Any) -> bool:
    """Return whether `cell` has a numeric type other than bool."""
    return isinstance(cell, Real | Decimal) and not isinstance(cell, bool)


def to_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, date | time):
        return cell.isoformat()
    return str(cell).removesuffix(".0") if is_number(cell) else str(cell)


def normalize_column_name(name: object) -> str:
    """Return `name` without case, whitespace and underscores, for comparing spellings."""
    return re.sub(r"[\s_\ufeff]|^#", "", unicodedata.normalize("NFKC", str(name)).casefold())


def validate_row_count(row_count: int, location: str) -> None:
    if row_count > MAX_ROWS:
        raise InputError(
            f"{location} is past the limit of {MAX_ROWS:,} rows. Keep fewer series or less history."
        )


def find_header(rows: Sequence[Sequence[Any]], expected: Collection[str]) -> tuple[int, int]:
    """Return the index of the header in `rows`, and the number of `expected` names that it
    contains.
    """
    expected_names = {normalize_column_name(name) for name in expected}
    non_empty_cells = [[text for cell in row if (text := to_text(cell).strip())] for row in rows]
    max_width = max(map(len, non_empty_cells), default=0)

    def score_row(position: int) -> tuple[int, bool, bool, int, int]:
        cells = non_empty_cells[position]
        words = {cell for cell in cells if not _NUMERIC.match(cell)}
        match_count = len(expected_names.intersection(map(normalize_column_name, cells[:1000])))
        has_date = any(_DATE.match(cell) for cell in cells[:20])
        periods = {cell for cell in cells[:40] if _DATE.match(cell) or _MONTH.match(cell)}
        if len(periods) >= 5 and 2 * len(periods) > len(cells[:40]):
            words, has_date = set(cells), False  # a column for each period
        return match_count, 2 * len(cells) > max_width, not has_date, len(words), -position

    match_count, *_, position = max(map(score_row, range(len(rows))), default=(0, 0))
    return -position, match_count


def apply_header(header: Sequence[Any], body: pd.DataFrame) -> pd.DataFrame:
    """Return `body` with named columns, without empty rows, repeated headers and empty margins."""
    names = [" ".join(to_text(cell).split()) for cell in header]
    names += [""] * (body.shape[1] - len(names))
    is_empty, is_header = np.ones(len(body), dtype=bool), np.ones(len(body), dtype=bool)
    selected = []
    for position, name in enumerate(names):
        # After the first column few rows can still be empty or a header, so check only those.
        rows = np.flatnonzero(is_empty | is_header) if name and position else slice(None)
        text = body.iloc[rows, position].astype("str").fillna("").str.strip()
        is_blank = (text == "").to_numpy()
        is_empty[rows] &= is_blank
        is_header[rows] &= (text == name).to_numpy()
        if name or not is_blank.all():
            selected.append(position)
    labels = [
        unicodedata.normalize("NFC", names[n]) or f"{UNNAMED_PREFIX}{n + 1}" for n in selected
    ]
    body = body[body.columns[selected]].set_axis(labels, axis=1)
    return body[~(is_empty | is_header)] if (is_empty | is_header).any() else body


def format_notes(rows: Iterable[Iterable[Any]]) -> str:
    return "".join(" ".join(map(to_text, row)) + "\n" for row in rows)


def strip_margins(table: Table, time_column: str) -> Table:
    """Return `table` without unit rows below the header, or totals and notes below the data."""
    time_index = list(table.cells.columns).index(time_column)

    def is_margin(position: int, is_footer: bool) -> bool:
        cells = [to_text(cell).strip() for cell in table.cells.iloc[position]]
        non_empty = [cell for cell in cells if cell]
        is_undated = not re.search(r"\d", cells[time_index])
        if (
            is_footer
            and is_undated
            and any(TOTAL_PATTERN.match(cell) for cell in (*non_empty[:1], cells[time_index]))
        ):
            return True
        if (
            is_footer
            and len(non_empty) == 1
            and re.search(r"[^\W\d]{4}.*[\s:]|^[#*`©(]", non_empty[0])
        ):
            return is_undated or len(cells) > 1
        if not is_undated or any(_NUMERIC.match(cell) for cell in non_empty):
            return False
        # Unlike a margin, an undated data row shares a cell value with other rows.
        return not any(
            cell and (table.cells.iloc[:, n] == cell).sum() > 1 for n, cell in enumerate(cells)
        )

    first, last = 0, len(table)
    while first < min(last - 1, 3) and is_margin(first, is_footer=False):
        first += 1
    while last > max(first + 1, len(table) - 50) and is_margin(last - 1, is_footer=True):
        last -= 1
    margins = [*table.cells.iloc[:first].to_numpy(), *table.cells.iloc[last:].to_numpy()]
    return replace(table.take(slice(first, last)), notes=table.notes + format_notes(margins))


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return the rows of all `tables`, using the first spelling of each column name."""
    tables = [table for table in tables if len(table)] or tables[:1]
    if len(tables) == 1:
        return tables[0]
    validate_row_count(sum(map(len, tables)), f"{tables[0].location} with the other files")
    spellings: dict[str, str] = {}
    frames = [
        table.cells.rename(
            columns=lambda name: spellings.setdefault(normalize_column_name(name), name)
        )
        for table in tables
    ]
    for table, frame in zip(tables, frames, strict=True):
        for name in frame.columns[frame.columns.duplicated()]:
            raise InputError(f'{table.location} has two columns called "{name}". Rename one.')
    locations = pd.Categorical([table.location for table in tables])
    return Table(
        pd.concat(frames),
        locations.repeat([len(table) for table in tables]),
        all(table.typed for table in tables),
        all(table.comma_separated for table in tables),
        tables[0].heading,
        "".join(dict.fromkeys(table.notes for table in tables)),
    )
