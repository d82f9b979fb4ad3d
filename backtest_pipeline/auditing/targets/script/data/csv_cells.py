"""Change some cells of a CSV file, and keep every other byte."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Mapping, Sequence
from compression import zstd
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.targets.script.data.headers import normalize_column_names
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.values import extract_numbers
from backtest_pipeline.ingest.readers.delimited import find_dialect
from backtest_pipeline.ingest.readers.file_discovery import is_hidden, select_table_files
from backtest_pipeline.ingest.readers.table import Table

_COMPRESSORS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
_UTF16_CODECS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_DIGITS = re.compile(r"[-+−]?(?:\d(?:[\d.,']|[ \xa0\u202f\udca0](?=\d))*|[.,]\d+)(?:[eE][-+]?\d+)?")


class CsvCells:
    """`tables` holds one table, whose index counts the file's rows from 1."""

    def __init__(self, file: Path, name: str, expected: Sequence[str]) -> None:
        self._file, self._member = file, ""
        self._zip_members: dict[str, bytes] = {}
        data = self._read_decompressed(name)
        # Bytes that are not UTF-8 pass through as they are, whatever their encoding.
        self._codec = _UTF16_CODECS.get(data[:2], "utf-8")
        text = data.decode(self._codec, "surrogateescape")
        head = io.StringIO(
            _decode_escaped_bytes(text[:1_000_000]).replace("\0", ""), newline=None
        ).read()
        if expected[0] == normalize_column_names([""])[0]:  # as pandas saves an index
            head = expected[0] + head.removeprefix('""')
        dialect = find_dialect(head, name, expected)
        self._separator = mark = dialect.separator
        self._cell = re.compile(rf'\ufeff? *"(?:[^"]|"")*"[^{mark}\r\n]*|[^{mark}\r\n]*')
        cell = self._cell.pattern
        self._rows = re.findall(rf"((?:{cell})(?:[{mark}](?:{cell}))*)(\r\n|\r|\n|$)", text)
        rows, header_index = [self._split_row(row) for row, _ in self._rows], len(dialect.titles)
        header = [_unquote_cell(cell) for cell in rows[header_index]]
        if expected[0].isdigit() and expected[0] not in header:  # an index, with no header
            header, header_index = [str(n) for n in range(dialect.width)], -1
        elif dialect.width == len(header) + 1 and rows[header_index + 1][-1].strip():
            header.insert(0, "")  # R writes no heading above its row names
        self._positions = {name: n for n, name in enumerate(normalize_column_names(header))}
        cells = {
            name: [
                _unquote_cell(row[n]) if n < len(row) else "" for row in rows[header_index + 1 :]
            ]
            for name, n in self._positions.items()
        }
        frame = pd.DataFrame(cells, pd.RangeIndex(header_index + 2, len(rows) + 1), dtype="str")
        self.tables = [Table(frame, name, comma_separated=mark == ",")]
        self._decimal_marks: dict[str, str] = {}

    def parse_numbers(self, table: Table, column: str) -> np.ndarray:
        values, self._decimal_marks[column] = extract_numbers(table, column)
        return values

    def write(self, changes: Sequence[Mapping[str, pd.Series]], destination: Path) -> None:
        """Write a copy with `changes`: for each table, the new numbers by column and row."""
        rows: dict[int, list[str]] = {}
        for name, values in changes[0].items():
            index, mark = self._positions[name], self._decimal_marks[name]
            for row, value in zip(values.index - 1, values.tolist(), strict=True):
                cells = rows.get(row) or rows.setdefault(row, self._split_row(self._rows[row][0]))
                cells[index] = replace_cell_number(cells[index], value, mark)
        text = "".join(
            (self._separator.join(rows[n]) if n in rows else row) + end
            for n, (row, end) in enumerate(self._rows)
        )
        data = text.encode(self._codec, "surrogateescape")
        if self._member:
            with zipfile.ZipFile(destination, "w") as archive:
                for member, content in (self._zip_members | {self._member: data}).items():
                    archive.writestr(member, content)
        else:
            compressor = _COMPRESSORS.get(self._file.suffix.lower())
            destination.write_bytes(compressor.compress(data) if compressor else data)

    def _read_decompressed(self, name: str) -> bytes:
        if self._file.suffix.lower() == ".zip":
            with zipfile.ZipFile(self._file) as archive:
                self._zip_members = {
                    member_name: archive.read(member_name) for member_name in archive.namelist()
                }
            paths = [Path(member_name) for member_name in self._zip_members]
            tables = select_table_files(
                [path for path in paths if not any(map(is_hidden, path.parts))]
            )
            if len(tables) != 1:
                raise InputError(f"{name} holds {len(tables)} tables. Extract it, and name one.")
            self._member = tables[0].as_posix()
            return self._zip_members[self._member]
        compressor = _COMPRESSORS.get(self._file.suffix.lower())
        return (
            compressor.decompress(self._file.read_bytes())
            if compressor
            else self._file.read_bytes()
        )

    def _split_row(self, row: str) -> list[str]:
        """Cells with their quotes and spaces, so that joining them gives the row back."""
        if '"' not in row:
            cells = row.split(self._separator)
        else:
            cells, index = [], 0
            while index <= len(row) and (match := self._cell.match(row, index)):
                cells.append(match[0])
                index = match.end() + 1
        if self._separator != " ":
            return cells
        aligned, padding = [], ""
        for cell in cells:
            if cell:
                aligned.append(padding + cell)
            padding = "" if cell else f"{padding} "
        return aligned


def _decode_escaped_bytes(text: str) -> str:
    """Decode the surrogate-escaped bytes in `text` as Windows-1252, and drop the BOM."""
    if text.isascii():
        return text
    text = re.sub(
        "[\udc80-\udcff]", lambda c: bytes([ord(c[0]) % 256]).decode("cp1252", "replace"), text
    )
    return text.replace("\ufeff", "")


def _unquote_cell(cell: str) -> str:
    text = _decode_escaped_bytes(cell).strip()
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def replace_cell_number(cell: str, value: float, decimal_mark: str) -> str:
    """Return `cell` with `value` as its number, keeping its quotes, units and integer format."""
    match = _DIGITS.search(cell)
    assert match
    value *= 100 if "%" in cell else 1
    text = f"{value:.15g}" if abs(value) < 1e15 else f"{value:.0f}"
    if decimal_mark in match[0] and text.lstrip("-").isdigit():
        text += ".0"
    before, after = cell[: match.start()], cell[match.end() :]
    if re.search(r"[-(−]", before) or after.startswith("-"):  # as in -$5, (5) and 5-
        text = text.lstrip("-")
    return before + text.replace(".", decimal_mark) + after
