"""A data file that the script reads, and copies of it with other values in some rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.targets.script.data.csv_cells import CsvCells
from backtest_pipeline.auditing.targets.script.data.dates import RowTimes, parse_row_times
from backtest_pipeline.auditing.targets.script.data.measures import find_non_measure_columns
from backtest_pipeline.auditing.targets.script.data.parquet_cells import ParquetCells
from backtest_pipeline.auditing.targets.script.data.probes import DataProbe, perturb_values
from backtest_pipeline.auditing.targets.script.data.workbook_cells import WorkbookCells
from backtest_pipeline.errors import InputError, describe_error, suggest_closest
from backtest_pipeline.ingest.readers.table import Table, normalize_column_name, strip_margins

_OTHER_FORMATS = ".xls .xlsb .ods .json .jsonl .pkl .pickle .feather .npy .h5 .db .sqlite .duckdb"


@dataclass(frozen=True)
class DatedTable:
    """The dated rows of a file, or of one of its sheets."""

    rows: pd.Index
    times: RowTimes
    numbers: dict[str, np.ndarray]
    unchanged: dict[str, str]  # the columns that no probe changes, each with the reason

    @property
    def measures(self) -> list[str]:
        return [name for name in self.numbers if name not in self.unchanged]

    def select_rows(self, probe: DataProbe) -> np.ndarray:
        times = self.times.get_times(probe.utc)
        later = times >= probe.cut
        if probe.rows == "first" and later.any():
            return times == times[later].min()
        return ~later if probe.rows == "earlier" else later


class DataFile:
    def __init__(self, argument: str, known: Collection[str]) -> None:
        """`argument` is FILE:TIME, where TIME may be several columns, as in `year+month`."""
        splits = [(argument[:n], argument[n + 1 :]) for n, c in enumerate(argument) if c == ":"]
        existing = [pair for pair in splits if Path(pair[0]).expanduser().is_file()]
        if not splits or (existing and not existing[0][1]):
            example = f"{argument.rstrip(':')}:date"
            raise InputError(f"--data {argument}: add the column of dates, as in {example}.")
        if not existing:
            raise InputError(f"--data {argument}: there is no file {splits[-1][0]}.")
        self.name, self.time = existing[0]
        self.path = Path(self.name).expanduser().resolve()
        self._cells = self._open()
        self._tables = [self._build_dated_table(table, known) for table in self._cells.tables]
        self.tables = [table for table in self._tables if table]
        self.columns = list(dict.fromkeys(c for table in self._cells.tables for c in table.cells))
        if not self.tables and self.time in self.columns:
            raise InputError(f'{self.name} has no dates in its column "{self.time}".')
        if not self.tables:
            raise InputError(
                f'{self.name} has no column "{self.time}". Its columns are '
                f"{', '.join(self.columns[:30])}.{suggest_closest(self.time, self.columns)}"
            )

    @property
    def measures(self) -> list[str]:
        return list(dict.fromkeys(name for table in self.tables for name in table.measures))

    def write(self, probe: DataProbe, destination: Path) -> bool:
        """Write a perturbed copy to `destination`. Return False, with no file, if nothing
        changes.
        """
        changes = [self.compute_changes(table, probe) if table else {} for table in self._tables]
        if any(changes):
            self._cells.write(changes, destination)
        return any(changes)

    def compute_changes(self, table: DatedTable, probe: DataProbe) -> dict[str, pd.Series]:
        """Return the perturbed values of `table`, by column and row."""
        selected_rows, changes = table.select_rows(probe), {}
        for name in table.measures:
            if probe.columns is None or (self.name, name) in probe.columns:
                old = table.numbers[name]
                new = perturb_values(old, probe, crc32(f"{self.name} {name}".encode()))
                if (rows := selected_rows & np.isfinite(old) & (new != old)).any():
                    changes[name] = pd.Series(new[rows], table.rows[rows])
        return changes

    def _open(self) -> CsvCells | ParquetCells | WorkbookCells:
        suffix = self.path.suffix.lower()
        if suffix in _OTHER_FORMATS.split():
            raise InputError(f"{self.name} is not CSV, Parquet or .xlsx. Save it as one of those.")
        expected = [self.time, *self.time.split("+")]
        try:
            with self.path.open("rb") as stream:
                start = stream.read(4)
            if not start:
                raise InputError(f"{self.name} is empty. Export it again.")
            if start == b"PAR1":
                return ParquetCells(self.path, self.name)
            is_workbook = start == b"PK\x03\x04" and suffix != ".zip"
            return (WorkbookCells if is_workbook else CsvCells)(self.path, self.name, expected)
        except InputError, MemoryError:
            raise
        except Exception as error:  # each library has its own errors for a damaged file
            raise InputError(f"{self.name} cannot be read ({describe_error(error)}).") from None

    def _build_dated_table(self, table: Table, known: Collection[str]) -> DatedTable | None:
        spellings = {normalize_column_name(name): name for name in table.cells} | {
            n: n for n in table.cells
        }
        requested = (
            [self.time] if normalize_column_name(self.time) in spellings else self.time.split("+")
        )
        parts = [
            spellings.get(name) or spellings.get(normalize_column_name(name), "")
            for name in requested
        ]
        if not all(parts):
            return None
        time, cells = parts[0], table.cells
        if len(parts) > 1:
            cells = cells.assign(**{time: _join_time_parts(cells[parts])})
        if cells[time].dtype.kind != "M":
            cells = cells[cells[time].astype(str).str.contains(r"\d", na=False)]
        if (cells := cells[cells[time].notna()]).empty:
            return None
        table = replace(table, cells=cells)
        table = table if table.typed else strip_margins(table, time)
        times, cells = parse_row_times(table, time), table.cells.drop(columns=parts)
        read = {name: self._cells.parse_numbers(table, name) for name in cells}
        numbers = {n: v for n, v in read.items() if _is_mostly_numeric(v, cells[n])}
        filled = [name for name in cells if (cells[name].astype(str) != "").any()]
        unchanged = {name: "holds no numbers" for name in filled if name not in numbers}
        unchanged |= find_non_measure_columns(cells, numbers, times.wall)
        unchanged |= {
            n: "is known ahead"
            for n in cells
            if normalize_column_name(n) in map(normalize_column_name, known)
        }
        return DatedTable(cells.index, times, numbers, unchanged)


def _join_time_parts(parts: pd.DataFrame) -> pd.Series:
    """A date and a time of day, or a year, a month, and perhaps a day and an hour."""
    text = parts.astype(str).apply(lambda column: column.str.removesuffix(".0"))
    first, *rest = (column for _, column in text.items())
    in_date = 2 if first.str.len().median() <= 4 else 0
    for position, column in enumerate(rest):
        is_bare_hour = position == in_date and not column.str.contains(":").any()
        first = (
            first + ("-" if position < in_date else " ") + column + (":00" if is_bare_hour else "")
        )
    return first


def _is_mostly_numeric(numbers: np.ndarray, cells: pd.Series) -> bool:
    is_finite = np.isfinite(numbers)
    return (
        is_finite.any()
        and is_finite.sum() >= cells[~is_finite].astype(str).str.contains(r"\d").sum()
    )
