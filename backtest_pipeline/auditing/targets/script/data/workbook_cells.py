"""Change some cells of a workbook, in its XML, since openpyxl would round all other numbers."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
from python_calamine import CalamineWorkbook

from backtest_pipeline.auditing.targets.script.data.csv_cells import replace_cell_number
from backtest_pipeline.auditing.targets.script.data.headers import normalize_column_names
from backtest_pipeline.ingest.parsing.values import extract_numbers
from backtest_pipeline.ingest.readers.table import MAX_HEADER_ROW, Table, find_header, to_text

_CELL = re.compile(r'<((?:\w+:)?)c ([^>]*?\br="([A-Z]+\d+)"[^>]*)(?<!/)>(.*?)</\1c>', re.S)


class WorkbookCells:
    """A table for each sheet. The stored results of formulas are changed like any other cell."""

    def __init__(self, file: Path, name: str, expected: Sequence[str]) -> None:
        self._data = file.read_bytes()
        book = CalamineWorkbook.from_filelike(io.BytesIO(self._data))
        self.tables: list[Table] = []
        self._decimal_marks: dict[tuple[str, str], str] = {}  # of numbers that are stored as text
        self._sheets: list[tuple[str, dict[str, int]]] = []  # the part, and each column's number
        for sheet, part in self._find_sheet_parts().items():
            worksheet = book.get_sheet_by_name(sheet, load_merged_cells=False)
            rows = worksheet.to_python(skip_empty_area=False)
            if rows:
                header_index, _ = find_header(rows[:MAX_HEADER_ROW], expected)
                names = normalize_column_names([to_text(cell) for cell in rows[header_index]])
                positions = {name: n for n, name in enumerate(names)}
                cells = pd.DataFrame(rows, range(1, len(rows) + 1), names, object).iloc[
                    header_index + 1 :
                ]
                self.tables.append(Table(cells, f'{name}, sheet "{sheet}"'))
                self._sheets.append((part, positions))

    def parse_numbers(self, table: Table, column: str) -> np.ndarray:
        values, self._decimal_marks[str(table.location), column] = extract_numbers(table, column)
        return values

    def _find_sheet_parts(self) -> dict[str, str]:
        with zipfile.ZipFile(io.BytesIO(self._data)) as parts:
            links = ElementTree.fromstring(parts.read("xl/_rels/workbook.xml.rels"))
            book = ElementTree.fromstring(parts.read("xl/workbook.xml"))
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        sheet_parts = {}
        for sheet in book.findall(".//{*}sheet"):
            target = next(targets[id_] for key, id_ in sheet.items() if key.endswith("}id"))
            if "worksheets/" in target:
                sheet_parts[sheet.get("name", "")] = (
                    target[1:] if target[0] == "/" else f"xl/{target}"
                )
        return sheet_parts

    def write(self, changes: Sequence[Mapping[str, pd.Series]], destination: Path) -> None:
        from openpyxl.utils import get_column_letter

        cells: dict[str, dict[str, float | str]] = {}
        for table, (part, positions), columns in zip(
            self.tables, self._sheets, changes, strict=True
        ):
            for name, values in columns.items():
                letter, decimal_mark = (
                    get_column_letter(positions[name] + 1),
                    self._decimal_marks[str(table.location), name],
                )
                for row, old, new in zip(
                    values.index, table.cells[name][values.index], values, strict=True
                ):
                    cell = (
                        replace_cell_number(old, new, decimal_mark) if isinstance(old, str) else new
                    )
                    cells.setdefault(part, {})[f"{letter}{row}"] = cell
        with (
            zipfile.ZipFile(io.BytesIO(self._data)) as book,
            zipfile.ZipFile(destination, "w") as copy,
        ):
            for part in book.namelist():
                content = book.read(part)
                copy.writestr(
                    part,
                    _replace_cell_values(content.decode(), cells[part])
                    if part in cells
                    else content,
                )


def _replace_cell_values(sheet: str, values: dict[str, float | str]) -> str:
    def rewrite_cell(cell: re.Match) -> str:
        prefix, attributes, reference, content = cell.groups()
        if (value := values.get(reference)) is None:
            return cell[0]
        if isinstance(value, str):
            attributes = re.sub(r'\bt="\w+"', "", attributes) + ' t="inlineStr"'
            content = f"<{prefix}is><{prefix}t>{escape(value)}</{prefix}t></{prefix}is>"
        else:
            content = re.sub(rf"(?<=<{prefix}v>)[^<]*", f"{value:.15g}", content)
        return f"<{prefix}c {attributes}>{content}</{prefix}c>"

    return _CELL.sub(rewrite_cell, sheet)
