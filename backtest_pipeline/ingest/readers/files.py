"""Read a file into a table of cells."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from compression import zstd
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.ingest.readers.delimited import read_delimited
from backtest_pipeline.ingest.readers.file_discovery import (
    get_file_format,
    is_hidden,
    is_parquet,
    select_table_files,
)
from backtest_pipeline.ingest.readers.table import Layout, Table, validate_row_count
from backtest_pipeline.ingest.readers.workbook import read_workbook

MAX_BYTES = 2 * 2**30  # of one text file or workbook, unpacked

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(file: Path, layout: Layout | None = None, location: str | None = None) -> Table:
    """Return the cells of `file`. `location` names it in messages, and may hold key=value
    partitions.
    """
    layout, location = layout or Layout(), location or file.name
    try:
        table = _read_by_format(file, layout, location)
    except InputError, MemoryError:
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(
            f"{location} cannot be read ({describe_error(error)}). Check the file, "
            "or export it again."
        ) from None
    partitions = (part.partition("=") for part in Path(location).parts[:-1])
    keys = {
        key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in partitions
        if equals and key not in table.cells
    }
    return replace(table, cells=table.cells.assign(**keys))


def _read_by_format(file: Path, layout: Layout, location: str) -> Table:
    if not file.stat().st_size:
        raise InputError(f"{location} is empty. Export it again.")
    if is_parquet(file):
        return _read_parquet(file, location, layout)
    data = _read_decompressed(file, location)
    if data.getvalue().startswith(_WORKBOOK_SIGNATURES):
        return read_workbook(data.getvalue(), location, layout)
    if get_file_format(file) in {
        ".json",
        ".jsonl",
        ".xml",
        ".html",
        ".pkl",
        ".feather",
        ".arrow",
        ".tar",
    }:
        raise InputError(f"{location} is not CSV, Excel or Parquet. Save it as one of those.")
    return read_delimited(data, location, layout)


def _open_single_zip_member(file: Path) -> Any:
    archive = zipfile.ZipFile(file)
    members = [Path(name) for name in archive.namelist()]
    tables = select_table_files([m for m in members if not any(map(is_hidden, m.parts))])
    if len(tables) != 1:
        raise InputError(f"{file.name} holds {len(tables)} tables. Unpack it, and name the files.")
    return archive.open(tables[0].as_posix())


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _open_single_zip_member,
}


def _read_decompressed(file: Path, location: str) -> io.BytesIO:
    decompress, data = _DECOMPRESSORS.get(file.suffix.lower()), io.BytesIO()
    size = file.stat().st_size
    with decompress(file) if decompress else file.open("rb") as stream:
        while size <= MAX_BYTES and (block := stream.read(2**24)):
            data.write(block)
            size = max(size, data.tell())
    if size > MAX_BYTES:
        raise InputError(
            f"{location} is past the limit of {MAX_BYTES / 2**30:g} GiB. Save it as Parquet."
        )
    return data


def _read_parquet(file: Path, location: str, layout: Layout) -> Table:
    metadata = pq.read_metadata(file)
    validate_row_count(metadata.num_rows, location)
    fields = metadata.schema.to_arrow_schema()
    text = [field.name for field in fields if field.type in (pa.string(), pa.large_string())]
    # In nanoseconds, an INT96 timestamp in the year 9999 would wrap around into the past.
    options = {"read_dictionary": text, "coerce_int96_timestamp_unit": "us"}
    arrow = pq.ParquetFile(file, metadata=metadata, **options).read()
    # Without `types_mapper`, pandas converts each date to a Python object.
    frame = arrow.to_pandas(
        types_mapper=lambda arrow_type: (
            pd.ArrowDtype(arrow_type) if pa.types.is_date(arrow_type) else None
        ),
        split_blocks=True,
        self_destruct=True,
    )
    del arrow
    # Spark and Hive write INT96 in UTC without a zone. Arrow stores the original type in metadata.
    if not layout.timezone and b"ARROW:schema" not in (metadata.metadata or {}):
        for column in metadata.schema:
            if column.physical_type == "INT96" and column.path in frame:
                frame[column.path] = frame[column.path].dt.tz_localize("UTC")
    return convert_frame_to_table(frame, location)


def convert_frame_to_table(frame: pd.DataFrame, location: str) -> Table:
    """Return the cells of `frame`, with named index levels as columns. `frame` is not modified."""
    validate_row_count(len(frame), location)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    cells = frame.reset_index(levels) if levels else frame
    cells = cells.set_axis([str(name) for name in cells.columns], axis=1)
    for index, dtype in enumerate(cells.dtypes):
        if dtype.kind == "u" and dtype.itemsize == 8:
            cells.isetitem(index, _convert_uint64(cells.iloc[:, index]))
    return Table(cells.set_axis(pd.RangeIndex(1, len(cells) + 1)), location, typed=True)


def _convert_uint64(column: pd.Series) -> pd.Series:
    """Return `column` as int64 or, if a value overflows that, as text, like a long ID in a CSV."""
    if column.to_numpy("uint64", na_value=0).max(initial=0) >= 2**63:
        return column.astype("uint64[pyarrow]").astype(pd.ArrowDtype(pa.string())).astype("str")
    return column.astype("Int64" if column.hasnans else "int64")
