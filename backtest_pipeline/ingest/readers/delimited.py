"""Read delimited text, detecting the separator and any title rows above the header."""

import csv
import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as arrow_csv

from backtest_pipeline.config.text_encoding import decode_text
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.readers.table import (
    MAX_HEADER_ROW,
    Layout,
    Table,
    apply_header,
    find_header,
    format_notes,
    validate_row_count,
)

_SEPARATORS = ",;\t| "
_SAMPLE_LENGTH = 4_000_000  # characters
_OPEN_FIELD = r'"[^"]*+(?:""[^"]*+)*+'  # a quoted field of RFC 4180, up to its closing quote


@dataclass(frozen=True)
class Dialect:
    separator: str
    titles: list[list[str]]
    header: list[str]
    header_line_count: int  # up to and including the header
    width: int  # of most rows
    score: tuple[float, ...]


def read_delimited(data: io.BytesIO, location: str, layout: Layout) -> Table:
    """Return the cells in `data`. Each intermediate copy is released early, which halves peak
    memory.
    """
    with data:
        hint = "state its `encoding`, such as cp1251"
        text = decode_text(data.getvalue(), location, layout.encoding, hint)
    text = text.replace("\0", "").replace("\ufeff", "").rstrip("\x1a")
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    if not text or text.isspace():
        raise InputError(f"{location} is empty. Export it again.")
    validate_row_count(text.count("\n"), location)
    dialect = find_dialect(text, location, layout.columns)
    body_bytes = _extract_body_bytes(text, dialect)
    del text
    body = _parse_body(body_bytes, dialect, location)
    del body_bytes
    named_column_count = max(
        (n + 1 for n, name in enumerate(dialect.header) if name.strip()), default=0
    )
    for _, extra_column in body.iloc[:, named_column_count:].items():
        for row in extra_column.index[extra_column.fillna("").str.strip() != ""]:
            raise InputError(
                f"{location}, row {row}: more cells than the header. Put quotes around cells that "
                "hold the separator, such as numbers with a comma."
            )
    cells = apply_header(dialect.header, body)
    # Only a cell that a row lacks is null: an empty one is "".
    short_rows = [cells.index[:0]]
    for _, column in cells.items():
        if column.hasnans and 2 * (column.fillna("") != "").sum() > len(column):
            short_rows.append(column.index[column.isna()])
    return Table(
        cells,
        location,
        comma_separated=dialect.separator == ",",
        notes=format_notes(dialect.titles),
        short_rows=short_rows[0].append(short_rows[1:]).unique(),
    )


def find_dialect(text: str, location: str, expected: Collection[str]) -> Dialect:
    # Decimal commas and title rows mislead csv.Sniffer, so score each separator by its header.
    candidates = (
        _parse_dialect(text[:_SAMPLE_LENGTH], separator, expected) for separator in _SEPARATORS
    )
    if not (dialects := [dialect for dialect in candidates if dialect]):
        raise InputError(f"{location} is not a table. Look for an open quote in its first row.")
    return max(dialects, key=lambda dialect: dialect.score)


def _parse_dialect(head: str, separator: str, expected: Collection[str]) -> Dialect | None:
    """Return the layout of `head` if split by `separator`, or None if no row can be parsed."""
    reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
    rows, lines = [], []
    # With a wrong `separator`, a closing quote may open a field that exceeds the size limit.
    with suppress(csv.Error):
        for row in islice(reader, MAX_HEADER_ROW):
            rows.append(row)
            lines.append(reader.line_num)
    if not rows:
        return None
    position, match_count = find_header(rows, expected)
    header, row_widths = rows[position], [len(row) for row in rows[position:] if row]
    aligned_share = row_widths.count(len(header)) / max(len(row_widths), 1)
    score = (match_count, separator != " ", len(header) > 1, aligned_share, len(header))
    return Dialect(
        separator, list(rows[:position]), header, lines[position], mode(row_widths or [1]), score
    )


def _extract_body_bytes(text: str, dialect: Dialect) -> pa.Buffer:
    separator = dialect.separator
    # Both patterns consume quoted fields whole, since the spaces inside those are data.
    if separator == " ":
        text = re.sub(f'(?m)((?<![^ \n]){_OPEN_FIELD}")|^ +| +(?= |$)', r"\1", text)
    elif ' "' in text:
        text = re.sub(f'(?m)(^|[{separator}]) *({_OPEN_FIELD}")', r"\1\2", text)
    start = sum(
        len(line.encode()) + 1
        for line in text[:_SAMPLE_LENGTH].split("\n")[: dialect.header_line_count]
    )
    return pa.py_buffer(memoryview(text.encode())[start:] or b"\n")


def _parse_body(body_bytes: pa.Buffer, dialect: Dialect, location: str) -> pd.DataFrame:
    """Return the rows below the header, as text."""
    separator, width = dialect.separator, dialect.width
    line_count = np.count_nonzero(np.frombuffer(body_bytes, np.uint8)[:-1] == ord("\n")) + 1
    ragged: dict[int, str] = {}

    def collect_ragged_row(row: Any) -> str:
        ragged[row.number] = row.text
        return "skip"

    names = [str(n) for n in range(width)]
    regular_rows = arrow_csv.read_csv(
        body_bytes,
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=collect_ragged_row,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    ).to_pandas()
    if len(regular_rows) + len(ragged) < line_count:
        _check_multiline_fields(str(body_bytes, "utf-8"), dialect, location)
    row_numbers = pd.RangeIndex(1, len(regular_rows) + len(ragged) + 1).difference(list(ragged))
    body = regular_rows.set_axis(row_numbers).set_axis(range(width), axis=1)
    if ragged:
        rows = [next(csv.reader([text], delimiter=separator), []) for text in ragged.values()]
        ragged_rows = pd.DataFrame(rows, list(ragged), dtype="str")
        body = pd.concat([body, ragged_rows]).sort_index()
    body = body.reindex(columns=range(max(body.shape[1], len(dialect.header)))).astype("str")
    body.index += dialect.header_line_count
    return body


def _check_multiline_fields(text: str, dialect: Dialect, location: str) -> None:
    """Raise `InputError` if a quoted field with a line break results from a stray quote.

    Such a field is not closed as RFC 4180 requires, or is closed by a second stray quote and then
    spans lines that are rows themselves.
    """
    separator = dialect.separator
    pattern = rf'(?<![^{separator}\n]){_OPEN_FIELD}(?:(" *(?![^{separator}\n]))|"|\z)'
    for field in re.finditer(pattern, text):
        if "\n" not in field[0]:
            continue
        start, end = text.rfind("\n", 0, field.start()) + 1, text.find("\n", field.end())
        lines = text[start : end if end >= 0 else None].split("\n")
        if not field[1] or _has_repeated_row_layout(lines, dialect):
            row = dialect.header_line_count + text.count("\n", 0, start) + 1
            raise InputError(f"{location}, row {row}: a quote is never closed. Close or remove it.")


def _has_repeated_row_layout(lines: list[str], dialect: Dialect) -> bool:
    """Return whether `lines[0]` and a later line are full rows with digits in the same columns."""
    first, *others = (
        [cell.lstrip(' "-')[:1].isdigit() for cell in line.split(dialect.separator)]
        for line in lines
    )
    return len(first) >= len(dialect.header) and any(first) and first in others
