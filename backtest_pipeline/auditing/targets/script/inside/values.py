"""Any library's tables, arrays and objects, as columns of built-in types.

A column is a list of cells, or an array's type, shape and bytes.
"""

from __future__ import annotations

import io
import pickle
import re
import sys
import types
import zlib
from array import array
from contextlib import suppress
from datetime import date
from numbers import Number
from pathlib import PurePath
from typing import Any

_MAX_NUMBERS = 200_000  # of a fitted object
_CODE_TYPES = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
# Their other objects, such as a groupby or a lazy query, only point at tables.
_NON_MODEL_LIBRARIES = (
    "pandas",
    "polars",
    "duckdb",
    "_duckdb",
    "pyarrow",
    "matplotlib",
    "seaborn",
    "plotly",
)
_ABSOLUTE_PATH = re.compile(r"/|\\\\|[A-Za-z]:[/\\]")
_DATE = re.compile(r"\d{4}[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d|\d\d?[- ][A-Za-z]{3}[- ]\d\d")


def get_library_name(value: Any) -> str:
    return str(type(value).__module__).split(".")[0]


def is_pandas(value: Any) -> bool:
    return get_library_name(value) == "pandas"


def summarize_value(value: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the kind of `value` (table, number or object) and its numeric and date columns."""
    if value is None or isinstance(value, (*_CODE_TYPES, str, io.IOBase)):
        return None
    with suppress(Exception):
        columns = serialize_columns(value, include_text=False)
        if columns:
            is_number = isinstance(value, Number) or getattr(value, "shape", None) == ()
            return "number" if is_number else "table", columns
    if get_library_name(value) in _NON_MODEL_LIBRARIES:
        return None
    collector = _NumberCollector(io.BytesIO(), 4)
    with suppress(Exception):  # it holds too much, or something that cannot be pickled
        collector.dump(value)
    return "object", {"": _pack_numbers(collector.numbers)}


def serialize_columns(value: Any, include_text: bool = True) -> dict[str, Any] | None:
    """Return the columns of `value`, or None for a non-table.

    Unless `include_text`, text columns are omitted or hashed.
    """
    cells = _extract_columns(value)
    if cells is None:
        return None
    columns = {name: _serialize_column(element, include_text) for name, element in cells.items()}
    return {name: column for name, column in columns.items() if column is not None}


def _extract_columns(value: Any) -> dict[str, Any] | None:
    kind, library = type(value).__name__, get_library_name(value)
    if library == "pandas" and kind in ("DataFrame", "Series"):
        columns = value.items() if kind == "DataFrame" else [(value.name or "", value)]
        return {
            **_extract_index_columns(value.index),
            **{str(name): column for name, column in columns},
        }
    if library == "polars" and kind == "DataFrame":
        return {name: value[name] for name in value.columns}
    if library == "torch" and hasattr(value, "detach"):
        return {"": value.detach().cpu().numpy()}
    if isinstance(value, Number) or (library == "numpy" and getattr(value, "shape", 0) == ()):
        return {"": [value]}
    if kind in ("ndarray", "Series") or (library == "pandas" and kind.endswith("Index")):
        return {"": value}
    if isinstance(value, dict):
        lists = all(type(element).__name__ in ("list", "ndarray") for element in value.values())
        if lists and len({len(element) for element in value.values()}) == 1:
            return {str(name): element for name, element in value.items()}
        return _stack_items(list(value.values()), list(value))
    return _stack_items(list(value), None) if kind in ("list", "tuple", "deque") else None


def _extract_index_columns(index: Any) -> dict[str, Any]:
    if index.nlevels == 1 and index.name is None and index.dtype.kind in "iu":
        return {}
    levels = enumerate(index.names)
    return {f"index {name or n}": index.get_level_values(n) for n, name in levels}


def _stack_items(items: list, keys: list | None) -> dict[str, Any] | None:
    """Concatenate `items`, which are numbers, rows, arrays or tables, into columns."""
    index = {} if keys is None else {"index key": keys}
    if all(map(_is_cell, items)):
        return {**index, "": items}
    if all(isinstance(item, dict) and all(map(_is_cell, item.values())) for item in items):
        return {**index, **{str(name): [item.get(name) for item in items] for name in items[0]}}
    if all(isinstance(item, (tuple, list)) and all(map(_is_cell, item)) for item in items):
        mixed = not all(isinstance(cell, Number) for cell in items[0])
        if mixed and len(set(map(len, items))) == 1:
            return {**index, **{str(n): list(cells) for n, cells in enumerate(zip(*items))}}
    numpy = sys.modules.get("numpy")
    if numpy and keys is None and not any(map(is_pandas, items)):
        with suppress(ValueError, TypeError):
            return {"": numpy.array(items, dtype=float)}
    tables = [_extract_columns(item) or {} for item in items]
    if not all(tables) or len({len(table) for table in tables}) > 1:
        return None
    stacked: dict[str, list] = {name: [] for name in (*index, *tables[0])}
    for position, table in enumerate(tables):
        for name, cells in zip(tables[0], table.values()):
            stacked[name].extend(cells)
        if keys is not None:
            stacked["index key"].extend([keys[position]] * len(cells))
    return stacked


def _is_cell(value: Any) -> bool:
    plain = value is None or isinstance(value, (Number, str, date))
    return plain or type(value).__name__ in ("Period", "datetime64", "bool_", "bool")


def _serialize_column(cells: Any, include_text: bool) -> Any:
    kind = str(getattr(cells, "dtype", ""))
    if kind.startswith("period"):
        cells = getattr(cells, "dt", cells).start_time
    numpy = sys.modules.get("numpy")
    zoned = getattr(getattr(cells, "dtype", None), "time_zone", None)
    if numpy and not zoned and not re.match("object|str|categ", kind, re.I) and kind:
        values = cells if get_library_name(cells) == "numpy" else cells.to_numpy()
        if values.dtype.kind in "iufbM":
            return values.dtype.str, values.shape, values.tobytes()
    first = next((cell for cell in cells if cell is not None and str(cell) != "nan"), None)
    if not include_text and isinstance(first, str) and not _DATE.match(first):
        if not (numpy and is_pandas(cells)):
            return None
        codes, labels = cells.factorize()
        numbers = numpy.array(
            [zlib.crc32(str(element).encode()) % 2**24 for element in labels], float
        )
        return _serialize_column(numbers[codes], include_text)
    plain = [_serialize_cell(cell) for cell in cells]
    if all(cell is None or isinstance(cell, float) for cell in plain):
        return _pack_numbers([float("nan") if cell is None else cell for cell in plain])
    return [None if cell is None else str(cell) for cell in plain]


def _serialize_cell(cell: Any) -> float | str | None:
    kind = type(cell).__name__
    if cell is None or kind in ("NAType", "NaTType"):
        return None
    if isinstance(cell, Number) or (kind in ("ndarray", "bool_", "bool") and cell.size == 1):
        number = float(cell.item() if kind == "ndarray" else cell)
        return number if number == number else None
    if kind == "datetime64":
        return str(cell.astype("M8[s]"))
    return str(cell.start_time if kind == "Period" else cell)


def _pack_numbers(numbers: Any) -> tuple[str, tuple[int], bytes]:
    return "=f8", (len(numbers),), array("d", numbers).tobytes()


class _NumberCollector(pickle.Pickler):
    """Pickling reaches all that an object holds, also the trees inside a compiled model."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.numbers = array("d")

    def persistent_id(self, value: Any) -> str | None:
        if len(self.numbers) > _MAX_NUMBERS:
            raise OverflowError
        is_array = type(value).__name__ == "ndarray"
        if isinstance(value, PurePath) or (isinstance(value, str) and _ABSOLUTE_PATH.match(value)):
            return ""  # each run has its own directory
        if isinstance(value, (int, float)):
            self.numbers.append(value)
        elif is_array and value.dtype.kind in "iufb":
            self.numbers.frombytes(value.ravel()[:_MAX_NUMBERS].astype(float).tobytes())
        elif is_array and value.dtype.names:
            for name in value.dtype.names:
                self.persistent_id(value[name])
        elif isinstance(value, (str, bytes, bytearray)):
            content = value.encode(errors="replace") if isinstance(value, str) else value
            self.numbers.append(zlib.crc32(content) % 2**24)
        elif not isinstance(value, _CODE_TYPES):
            return None
        return ""
