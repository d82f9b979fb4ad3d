"""Parse cells into series names, numbers, booleans and text."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.readers.table import Column, Table, is_number, to_text
from backtest_pipeline.ingest.table.factorization import get_code_dtype

DecimalMark = Literal[".", ","]

_MISSING_TEXT_TOKENS = ["", "-", "–", "—", "n/a", "#n/a", "null", "\\n"]
# In a text column the additional tokens are valid values: NA is North America.
_MISSING_NUMBER_TOKENS = [
    *_MISSING_TEXT_TOKENS,
    "na",
    "nan",
    "none",
    "<na>",
    "n.a.",
    "n/e",
    "nd",
    ":",
    "#nv",
    "--",
    ".",
    "..",
    "...",
]
_IDENTIFIER_PATTERN = r"0\d|\d{16}"  # a leading zero, or more digits than a float holds
_TRUE, _FALSE = ["true", "yes", "wahr", "vrai"], ["false", "no", "falsch", "faux"]
_SIGN_REPLACEMENTS = {
    "\u2019": "'",
    r"^[−–]": "-",
    r"\s*[$€£¥]\s*": "",
    r"^\((.*)\)$": r"-\1",
    r"^(.*\d)-$": r"-\1",
}


def _build_number_pattern(decimal: str, thousands: str) -> str:
    integer_part = rf"\d+|[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}"
    ungrouped = rf"(\d+(\{decimal}\d*)?|\{decimal}\d+)(e[-+]?\d+)?"
    return rf"[-+]?((({integer_part})(\{decimal}\d*)?|{ungrouped})( ?%)?|inf|infinity)"


_NUMBER_PATTERNS: dict[DecimalMark, str] = {
    ".": _build_number_pattern(".", ","),
    ",": _build_number_pattern(",", "."),
}


def read_series(table: Table, name: str) -> pd.Categorical:
    """Return series names verbatim, including 01 and NA. Typed integers stay integers."""
    column = table.get_column(name)
    labels = column.distinct
    missing_message = "names no series. Fill it in, or remove the row."
    column.reject_cells(labels.isna(), missing_message)
    if labels.dtype.kind in "iuf" and _can_cast_to_int64(labels.to_numpy()):
        labels = labels.astype("int64")
    else:
        labels = pd.Index(column.to_text(), dtype="str")
        column.reject_cells(labels == "", missing_message)
    ranks, categories = pd.factorize(labels, sort=True)
    codes = ranks.astype(get_code_dtype(len(categories)))[column.codes]
    return pd.Categorical.from_codes(codes, categories, validate=False)


def _can_cast_to_int64(numbers: np.ndarray) -> bool:
    return bool(((numbers % 1 == 0) & (np.abs(numbers) < 2**63)).all())


def cast_to_column_type(column: Any, value: bool | float | str) -> str | float:
    """Return a study file's `value` as text or a number, to match `column`. May raise
    `ValueError`.
    """
    if column.dtype.kind not in "biufM":
        return to_text(value)
    word = str(value).lower()
    return float(word in _TRUE if word in _TRUE + _FALSE else value)


def is_numeric_column(table: Table, name: str) -> bool:
    """Return whether column `name` is mostly numbers, with either decimal mark."""
    if (kind := table.cells[name].dtype.kind) != "O":
        return kind in "iuf"
    cells = _TextValues.from_column(table.get_column(name), ())
    return cells.is_numeric() and not cells.missing.all()


def extract_numbers(table: Table, name: str) -> tuple[np.ndarray, DecimalMark]:
    """Return a text column's numbers (NaN for other cells) and its inferred decimal mark."""
    cells = _TextValues.from_column(table.get_column(name), ())
    mark = cells.infer_decimal_mark() or "."
    return replace(cells, missing=~cells.matches_by_mark[mark]).parse_numbers(mark).astype(
        float
    ), mark


def read_values(
    table: Table,
    names: Iterable[str],
    *,
    numbers: Collection[str] = (),
    text: Collection[str] = (),
    unused: Collection[str] = (),
    decimal: DecimalMark | None = None,
    missing: Collection[str] = (),
) -> dict[str, Any]:
    """Return each column in `names` as an array of one type.

    Those in `numbers` must be numbers, and those in `text` stay text. A column that is mostly
    numbers must be so throughout, unless it is `unused`: then it is left as text. `missing`
    lists additional missing-value tokens.
    """
    arrays: dict[str, Any] = {
        name: None if name in text else _convert_typed_column(table.cells[name]) for name in names
    }
    text_columns = {
        n: _TextValues.from_column(table.get_column(n), missing)
        for n, values in arrays.items()
        if values is None
    }
    numeric = [
        name
        for name, cells in text_columns.items()
        if name in numbers or (name not in text and cells.is_numeric())
    ]
    marks = {text_columns[name].infer_decimal_mark() for name in numeric} - {None}
    inferred_mark = next(iter(marks)) if len(marks) == 1 else None
    for name in numeric:
        with suppress(*([InputError] if name in unused else [])):
            arrays[name] = text_columns[name].parse_numbers(
                decimal or text_columns[name].infer_decimal_mark() or inferred_mark
            )
    for name, cells in text_columns.items():
        if arrays[name] is None:
            arrays[name] = cells.parse_booleans_or_text(verbatim=name in text)
    sentinels = pd.to_numeric(pd.Series(list(missing)), errors="coerce").dropna()
    for name, values in arrays.items():
        if (
            len(sentinels)
            and values.dtype.kind in "if"
            and (is_sentinel := np.isin(values, sentinels)).any()
        ):
            arrays[name] = np.where(is_sentinel, np.nan, values)
    for name in numbers:
        if arrays[name].dtype.kind == "b":
            arrays[name] = pd.array(arrays[name]).to_numpy("float64", na_value=np.nan)
        elif arrays[name].dtype.kind not in "if":
            raise InputError(
                f"{table.format_location(0, name)}: this column holds times, not numbers."
            )
    return arrays


def _convert_typed_column(cells: pd.Series) -> Any:
    """Return the values of a typed column, or None if its cells must be parsed."""
    kind = cells.dtype.kind
    if kind == "b":
        return cells.astype("boolean").array if cells.hasnans else cells.to_numpy(bool)
    if kind in "iu" and not cells.hasnans:
        return cells.to_numpy("int64")
    if kind in "iuf":
        return cells.to_numpy("float64", na_value=np.nan)
    if kind == "M":
        return pd.DatetimeIndex(cells).as_unit("us").array
    return cells.dt.total_seconds().to_numpy() if kind == "m" else None


@dataclass(frozen=True, eq=False)
class _TextValues:
    """A column's distinct cells, and the decimal marks with which each parses as a number."""

    column: Column
    text: pd.Series
    normalized: pd.Series  # in lower case, with plain digits and signs
    stored: np.ndarray  # the value where the cell is a number and not text, else NaN
    missing: np.ndarray
    matches_by_mark: dict[DecimalMark, np.ndarray]

    @classmethod
    def from_column(cls, column: Column, also_missing: Collection[str]) -> _TextValues:
        text = column.to_text()
        text[text.isin(also_missing)] = ""
        normalized = text.str.lower()
        missing = normalized.isin(_MISSING_NUMBER_TOKENS).to_numpy()
        needs_cleanup = normalized.str.contains(r"[^0-9.,e+-]|-$")
        cleaned = normalized[needs_cleanup].str.normalize("NFKC")
        for pattern, replacement in _SIGN_REPLACEMENTS.items():
            cleaned = cleaned.str.replace(pattern, replacement, regex=True)
        normalized[needs_cleanup] = cleaned
        stored = np.full(len(text), np.nan)
        if column.distinct.dtype != "str":
            stored[:] = [float(cell) if is_number(cell) else np.nan for cell in column.distinct]
        matches_by_mark = {
            m: normalized.str.fullmatch(g).to_numpy() & np.isnan(stored)
            for m, g in _NUMBER_PATTERNS.items()
        }
        return cls(column, text, normalized, stored, missing, matches_by_mark)

    def is_numeric(self) -> bool:
        numeric = ~np.isnan(self.stored)
        if self.column.table.typed:
            return bool(numeric.any() or (self.text == "").all())
        if (self.text.str.isdigit() | self.missing).all() and self.text.str.match(
            _IDENTIFIER_PATTERN
        ).any():
            return False
        numeric |= self.matches_by_mark["."] | self.matches_by_mark[","]
        return self._count_rows(numeric) >= self._count_rows(~numeric & ~self.missing)

    def _count_rows(self, mask: np.ndarray) -> int:
        return int(np.count_nonzero(mask[self.column.codes]))

    def infer_decimal_mark(self) -> DecimalMark | None:
        """Return the decimal mark that most cells imply, or None. 1.234 is ambiguous."""
        point, comma = self.matches_by_mark["."], self.matches_by_mark[","]
        points, commas = self._count_rows(point & ~comma), self._count_rows(comma & ~point)
        return None if not points + commas else "." if points >= commas else ","

    def parse_numbers(self, mark: DecimalMark | None) -> np.ndarray:
        mark = mark or self._get_default_mark()
        is_parsable = self.matches_by_mark[mark]
        is_invalid = ~(is_parsable | self.missing) & np.isnan(self.stored)
        self.column.reject_cells(
            is_invalid & (self.matches_by_mark["."] | self.matches_by_mark[","]),
            f'does not fit the decimal mark "{mark}". Write all numbers one way, '
            "or state the source's `decimal`.",
        )
        self.column.reject_cells(
            is_invalid,
            "is not a number. Correct it or leave it empty. If the column is not meant as "
            "numbers, list it under the source's `text` or `ignore`.",
        )
        digits = self.normalized[is_parsable]
        is_percent = digits.str.endswith("%").to_numpy()
        for sign in " '%.,".replace(mark, ""):
            digits = digits.str.replace(sign, "")
        parsed = digits.str.replace(",", ".").astype("float64[pyarrow]").to_numpy("float64")
        values = self.stored.copy()
        values[is_parsable] = np.where(is_percent, parsed / 100, parsed)
        are_integers = (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
        return (values.astype("int64") if are_integers else values)[self.column.codes]

    def _get_default_mark(self) -> DecimalMark:
        """Return ".", or raise `InputError` if that could misread a thousands separator."""
        numbers = self.matches_by_mark["."]
        has_point = numbers & self.normalized.str.contains(".", regex=False).to_numpy()
        has_separator = has_point | (
            numbers & self.normalized.str.contains(",", regex=False).to_numpy()
        )
        # In a comma-separated file, 1.250 in every row is a decimal, and "1,250" with 980 is an
        # integer. But 1.250 with 980 is ambiguous, since German spreadsheets write integers so.
        is_conventional = has_point.any() != (numbers & ~has_separator).any()
        if not (self.column.table.comma_separated and is_conventional):
            self.column.reject_cells(
                has_separator,
                "could have a decimal mark or a thousands mark, and no cell shows which. "
                'State `decimal: "."` or `decimal: ","` on the source.',
            )
        return "."

    def parse_booleans_or_text(self, verbatim: bool) -> Any:
        """Return booleans if every cell is one, and text otherwise."""
        codes, typed = self.column.codes, self.column.table.typed
        true, false = (self.normalized.isin(words).to_numpy() for words in (_TRUE, _FALSE))
        verbatim |= typed and any(isinstance(cell, str) for cell in self.column.distinct)
        # Without any true value, "NO" is the country code of Norway.
        is_country_code = not true.any() and (self.text == "NO").any()
        if not (verbatim or is_country_code) and (true | false | self.missing).all():
            flags = pd.arrays.BooleanArray(true[codes], self.missing[codes])
            return flags if self.missing.any() else true[codes]
        empty = self.text.str.lower().isin([""] if verbatim else _MISSING_TEXT_TOKENS)
        return self.text.mask(empty).array.take(codes)
