"""A forecast as a CSV file, a Parquet file or a workbook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.formatting import escape_formula
from backtest_pipeline.storage.store import write_atomically, write_parquet

SUFFIXES = (".csv", ".xlsx", ".parquet")
_MAX_SHEET_ROWS = 1_048_575  # below the header
_MAX_COLUMN_WIDTH = 60


def list_output_paths(path: Path, has_totals: bool) -> list[Path]:
    """Return `path`, plus a totals file unless `path` is a workbook, which holds both."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: name a file that ends in .csv, .xlsx or .parquet.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    has_totals_file = has_totals and path.suffix.lower() != ".xlsx"
    return [path, path.with_suffix(f".totals{path.suffix}")] if has_totals_file else [path]


def write_forecast(
    path: Path, rows: pd.DataFrame, totals: pd.DataFrame | None, metadata: Mapping[str, str]
) -> None:
    """Write `rows` and `totals` to `list_output_paths(path)`. Only .xlsx stores `metadata`."""
    tables = {"Forecast": rows} | ({} if totals is None else {"Totals": totals})
    files, suffix = list_output_paths(path, totals is not None), path.suffix.lower()
    try:
        if suffix == ".xlsx":
            _write_workbook(
                path, tables | {"About": pd.DataFrame(metadata.items(), columns=["what", "value"])}
            )
        for file, table in zip(files, tables.values(), strict=True) if suffix != ".xlsx" else ():
            (_write_csv if suffix == ".csv" else write_parquet)(file, table)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot write the forecast: {error.strerror}.") from None


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    texts = {name: table[name].map(escape_formula) for name in table.select_dtypes("str")}
    with write_atomically(path) as temporary_path:
        table.assign(**texts).to_csv(temporary_path, index=False, lineterminator="\n")


def _write_workbook(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    from openpyxl import Workbook

    if (max_rows := max(map(len, tables.values()))) > _MAX_SHEET_ROWS:
        raise InputError(
            f"{path}: a sheet holds {_MAX_SHEET_ROWS:,} rows, and this needs {max_rows:,}. "
            "Name a .csv or .parquet file."
        )
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        book = Workbook(write_only=True)
        for title, table in tables.items():
            _fill_sheet(book.create_sheet(title), table)
        book.save(file)


def _fill_sheet(sheet: Any, table: pd.DataFrame) -> None:
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    def create_cell(value: Any, number_format: str) -> Any:
        if isinstance(value, str):
            value = ILLEGAL_CHARACTERS_RE.sub(lambda match: repr(match[0])[1:-1], value)
        sheet_cell = WriteOnlyCell(sheet, None if pd.isna(value) else value)
        if isinstance(value, str):
            sheet_cell.data_type = "s"  # or else =1+1 is a formula, and #N/A an error
        sheet_cell.number_format = number_format
        return sheet_cell

    # Excel has no time zones, so write the study's wall-clock time.
    times = {name: table[name].dt.tz_localize(None) for name in table.select_dtypes("datetimetz")}
    table = table.assign(**times)
    number_formats = [_choose_number_format(table[name]) for name in table]
    for column_number, (name, number_format) in enumerate(
        zip(table, number_formats, strict=True), 1
    ):
        content_width = table[name].str.len().max() if number_format == "@" else len(number_format)
        sheet.column_dimensions[get_column_letter(column_number)].width = min(
            max(content_width, len(name) + 2) + 2, _MAX_COLUMN_WIDTH
        )
    sheet.freeze_panes = "A2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(number_formats))}{len(table) + 1}"
    header = [create_cell(name, "@") for name in table]
    for header_cell in header:
        header_cell.font = Font(bold=True)
    sheet.append(header)
    for row in table.itertuples(index=False):
        sheet.append(list(map(create_cell, row, number_formats, strict=True)))


def _choose_number_format(column: pd.Series) -> str:
    if column.dtype.kind == "M":
        return "yyyy-mm-dd" if (column == column.dt.normalize()).all() else "yyyy-mm-dd hh:mm"
    if column.dtype.kind == "f":
        return "#,##0.00" if column.abs().max() >= 1 else "General"
    return "General" if column.dtype.kind in "iub" else "@"
