"""Convert a run's output to a frame, and identify its forecast columns."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.ingest.parsing.values import extract_numbers, is_numeric_column
from backtest_pipeline.ingest.readers.files import read_table
from backtest_pipeline.ingest.readers.table import normalize_column_name

_FORECAST = re.compile(r"pred|forecast|hat|fcst|fcast|fc\b|prognos|estimate", re.I)
_ERROR = re.compile(
    r"\b(err\w*|resid\w*|miss|diff\w*|delta|bias|loss|hit|correct|covered|actuals?|true|truth"
    r"|observed|[sw]?m?ape|r?ms?a?e|mase|ae|se|pe)\b",
    re.I,
)


@dataclass(frozen=True)
class ScriptRun:
    error: str | None = None
    output: pd.DataFrame = field(default_factory=pd.DataFrame)
    # The variables that the output derives from, or is used with.
    related_variables: dict[str, pd.DataFrame] = field(default_factory=dict)
    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    notes: Any = None


def to_array(column: Any) -> np.ndarray:
    """Deserialize a `column` from the script's interpreter."""
    if isinstance(column, list):
        return np.array(column, dtype=object)
    kind, shape, data = column
    return np.frombuffer(data, kind).reshape(shape or (1,))


def to_frame(columns: dict[str, Any]) -> pd.DataFrame:
    """Deserialize `columns`. A multidimensional array gives a column per index within a row."""
    flat = {}
    for name, array in ((name, to_array(column)) for name, column in columns.items()):
        if array.ndim > 1 and len(columns) == 1 and len(array) == 1:
            array = array[0]
        rows = array.reshape(len(array), -1) if array.size else np.empty((0, 1))
        for n in range(rows.shape[1]):
            flat[f"{name}[{n}]" if rows.shape[1] > 1 else name] = pd.Series(rows[:, n])
    return pd.DataFrame(flat)


def read_output(file: Path) -> pd.DataFrame:
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # bare numbers
        bare = np.loadtxt(file, delimiter=",", ndmin=1)
        return to_frame({"": (bare.dtype.str, bare.shape, bare.tobytes())})
    with file.open("rb") as stream:
        if (first := stream.read(1)) in (b",", b";"):  # pandas gives an index no heading
            frame = pd.read_csv(file, sep=first.decode(), decimal="." if first == b"," else ",")
            return frame.rename(columns={"Unnamed: 0": "index 0"})
    table = read_table(file)
    cells = table.cells.loc[:, ~table.cells.columns.duplicated()]
    text_columns = [name for name in cells if cells[name].dtype.kind == "O" and not table.typed]
    numbers = {n: extract_numbers(table, n)[0] for n in text_columns if is_numeric_column(table, n)}
    return cells.assign(**numbers).reset_index(drop=True)


def list_numeric_columns(output: pd.DataFrame) -> list[str]:
    return [n for n in output if output[n].dtype.kind in "iufb" and not n.startswith("index ")]


def resolve_output_columns(output: pd.DataFrame, name: str, column: str) -> list[str]:
    exact = [label for label in output if label == column or label.startswith(f"{column}[")]
    matches = exact or [
        label for label in output if normalize_column_name(label) == normalize_column_name(column)
    ]
    if not matches:
        columns = [label for label in output if label and not label.startswith("index ")]
        listed = f"Its columns are {', '.join(columns[:30])}." if columns else "It has none."
        raise InputError(
            f'{name} has no column "{column}". {listed}{suggest_closest(column, columns)}'
        )
    return matches


def infer_forecast_columns(output: pd.DataFrame, data_columns: Sequence[str]) -> list[str]:
    """Select forecast columns by name, excluding actuals and errors, which change with the data."""
    numbers = list_numeric_columns(output)
    spaced = {name: re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name) for name in numbers}
    candidates = [n for n in numbers if not _ERROR.search(spaced[n])] or numbers
    if named := [name for name in candidates if _FORECAST.search(spaced[name])]:
        return named
    return [
        n
        for n in candidates
        if normalize_column_name(n) not in map(normalize_column_name, data_columns)
    ] or candidates


def exclude_error_columns(
    output: pd.DataFrame, columns: list[str], actuals: list[str]
) -> list[str]:
    """Return `columns` without those that are another's error against one of `actuals`.

    If two columns are each other's error, the earlier one is kept.
    """
    values = {name: output[name].to_numpy(float) for name in (*columns, *actuals)}
    errors: set[str] = set()
    with np.errstate(all="ignore"):
        for forecast, other in permutations(columns[:20], 2):
            for actual in (values[name] for name in actuals[:20] if forecast not in errors):
                absolute_error = np.abs(values[forecast] - actual)
                error_variants = (
                    absolute_error,
                    absolute_error**2,
                    absolute_error / np.abs(actual),
                    100 * absolute_error / np.abs(actual),
                )
                size, rounding = np.abs(values[other]), 0.01 * np.nanmedian(np.abs(values[other]))
                is_smaller = np.nanmean(absolute_error) <= np.nanmean(
                    np.abs(values[other] - actual)
                )
                if is_smaller and any(
                    np.allclose(size, f, 0.01, rounding, True) for f in error_variants
                ):
                    errors.add(other)
    return [name for name in columns if name not in errors]
