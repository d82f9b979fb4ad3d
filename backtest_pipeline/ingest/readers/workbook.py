"""Read Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from datetime import date, datetime, time, timedelta
from typing import Any

import pandas as pd
from python_calamine import CalamineWorkbook, CellError

from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.ingest.readers.table import (
    MAX_HEADER_ROW,
    TOTAL_PATTERN,
    Layout,
    Table,
    apply_header,
    find_header,
    format_notes,
    normalize_column_name,
)

Rows = list[list[Any]]

_FORMULA_WITHOUT_RESULT = re.compile(rb"(?:</f>|<f\b[^>]*/>)\s*(?:<v\s*/>|<v></v>|</c>)")
_FORMULA_WITH_RESULT = re.compile(rb"(?:</f>|<f\b[^>]*/>)\s*<v>(?!0?<)")


def read_workbook(data: bytes, location: str, layout: Layout) -> Table:
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    names = book.sheet_names
    if layout.sheet is not None:
        names = [
            name
            for name in names
            if normalize_column_name(name) == normalize_column_name(layout.sheet)
        ]
        if not names:
            raise InputError(
                f'{location} has no sheet "{layout.sheet}". Its sheets are '
                f"{', '.join(book.sheet_names)}.{suggest_closest(layout.sheet, book.sheet_names)}"
            )
    sheets = {name: _read_sheet_rows(book, name, merges=_is_xlsx(data)) for name in names}
    sheet = _choose_sheet(sheets, location, layout)
    rows = sheets[sheet]
    position, _ = find_header(rows[:MAX_HEADER_ROW], layout.columns)
    header = rows[position]
    for column, name in enumerate(header):
        if (
            layout.availability_column
            and normalize_column_name(name) == normalize_column_name(layout.availability_column)
            and _is_xlsx(data)
        ):
            _restore_midnights(rows, column, data, sheet)
    body = pd.DataFrame(rows, index=range(1, len(rows) + 1), dtype=object).iloc[position + 1 :]
    label = location if len(book.sheet_names) == 1 else f'{location}, sheet "{sheet}"'
    if _is_xlsx(data):
        ignored = set(map(normalize_column_name, layout.ignore))
        ignored_columns = {
            n for n, name in enumerate(header, 1) if normalize_column_name(name) in ignored
        }
        _reject_unevaluated_formulas(data, sheet, label, position + 1, ignored_columns)
    return Table(apply_header(header, body), label, notes=format_notes(rows[:position]))


def _read_sheet_rows(book: CalamineWorkbook, name: str, merges: bool) -> Rows:
    """Return the sheet's rows from cell A1. A vertically merged cell is repeated in each row."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [[_to_displayed_value(cell) for cell in row] for row in cells]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _to_displayed_value(cell: Any) -> Any:
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, datetime) and cell.microsecond:  # round-off from summing 1/24 per row
        return (cell + timedelta(seconds=0.5)).replace(microsecond=0)
    if isinstance(cell, timedelta):  # which is how 24:00 is stored
        return "{}:{:02}".format(*divmod(round(cell.total_seconds() / 60), 60))
    return cell


def _choose_sheet(sheets: dict[str, Rows], location: str, layout: Layout) -> str:
    scores = {
        name: (find_header(rows[:MAX_HEADER_ROW], layout.columns)[1], len(rows[0]) > 1)
        for name, rows in sheets.items()
        if rows
    }
    if not scores:
        raise InputError(f"{location} is empty. Export it again.")
    best_sheets = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best_sheets) > 1:
        raise InputError(
            f"{location}: the sheets {', '.join(best_sheets)} could each hold the table. "
            f"Name one, as in `sheet: {best_sheets[0]}`."
        )
    return best_sheets[0]


def _is_xlsx(data: bytes) -> bool:
    return b"xl/workbook.xml" in data


def _reject_unevaluated_formulas(
    data: bytes, sheet: str, label: str, header: int, ignored_columns: set[int]
) -> None:
    """Raise `InputError` for a formula without a result. Libraries store none, or 0 for each."""
    with zipfile.ZipFile(io.BytesIO(data)) as parts:
        xml = b"".join(parts.read(n) for n in parts.namelist() if n.startswith("xl/worksheets/"))
        needs_recalculation = b'fullCalcOnLoad="1"' in parts.read("xl/workbook.xml")
    has_placeholder_zeros = (
        needs_recalculation and b"</f>" in xml and not _FORMULA_WITH_RESULT.search(xml)
    )
    if not (has_placeholder_zeros or _FORMULA_WITHOUT_RESULT.search(xml)):
        return
    from openpyxl import load_workbook

    books = (
        load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
        for data_only in (False, True)
    )
    for formula_row, value_row in zip(
        *(book[sheet].iter_rows(header) for book in books), strict=True
    ):
        if TOTAL_PATTERN.fullmatch(
            str(next((cell.value for cell in formula_row if cell.value), ""))
        ):
            continue
        for cell, result in zip(formula_row, value_row, strict=True):
            has_no_result = has_placeholder_zeros or (
                result.value is None and result.data_type == "n"
            )
            if cell.data_type == "f" and has_no_result and cell.column not in ignored_columns:
                raise InputError(
                    f"{label}, cell {cell.coordinate}: the formula has no stored value. Open the "
                    "workbook in a spreadsheet and save it, or list the column under `ignore`."
                )


def _restore_midnights(rows: Rows, column: int, data: bytes, sheet: str) -> None:
    """Restore midnight datetimes, which Calamine returns as dates, from the number format."""
    if not any(type(row[column]) is date for row in rows):
        return
    from openpyxl import load_workbook

    cells = load_workbook(io.BytesIO(data), read_only=True)[sheet].iter_rows(
        min_row=1, max_row=len(rows), min_col=column + 1, max_col=column + 1
    )
    for row, (cell,) in zip(rows, cells, strict=False):
        number_format = re.sub(r'\[.*?\]|".*?"', "", cell.number_format or "")
        if type(row[column]) is date and "h" in number_format.lower():
            row[column] = datetime.combine(row[column], time())
