"""Messages between interpreters whose versions of Python and pandas differ.

A message is a pickle of built-in values and this package's portable classes. Frames and timestamps
inside it are Arrow IPC streams, since pandas' own pickles do not load in an earlier release.
"""

import io
import pickle
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

_PICKLE_PROTOCOL = 5


class _MessagePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            return _decode_frame, _encode_frame(value)
        if isinstance(value, pd.Timestamp):
            return _get_first_cell, (pd.DataFrame([value]),)
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


def serialize_message(message: Any) -> bytes:
    """Return bytes for `pickle.loads`."""
    stream = io.BytesIO()
    _MessagePickler(stream, _PICKLE_PROTOCOL).dump(message)
    return stream.getvalue()


def _get_first_cell(frame: pd.DataFrame) -> Any:
    return frame.iloc[0, 0]


def _encode_frame(frame: pd.DataFrame) -> tuple[bytes, list[Any], list[Any], list[int]]:
    """Columns and index levels are stored by position: Arrow needs unique names that are text."""
    index = frame.index
    is_default = index.name is None and index.equals(pd.RangeIndex(len(index)))
    levels = [] if is_default else [index.get_level_values(n) for n in range(index.nlevels)]
    columns = [*(column for _, column in frame.items()), *levels]
    arrays = {str(position): _make_encodable(column) for position, column in enumerate(columns)}
    table = pa.Table.from_pandas(pd.DataFrame(arrays), preserve_index=False, nthreads=1)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        # An empty table has no batch, and would lose its categories.
        writer.write(table if len(table) else _create_empty_batch(table))
    return (
        sink.getvalue().to_pybytes(),
        [_encode_label(label) for label in frame.columns],
        [_encode_label(level.name) for level in levels],
        [n for n, column in enumerate(columns) if column.dtype == object],
    )


def _create_empty_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)


def _make_encodable(column: pd.Series | pd.Index) -> pd.Series:
    """Values that have no Arrow type, such as fitted models or mixed types, become text."""
    values = pd.Series(column, dtype=column.dtype).reset_index(drop=True)
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        pa.array(values, from_pandas=True)
        return values
    if isinstance(values.dtype, pd.SparseDtype):
        return values.sparse.to_dense()
    return values.astype(object).map(str, na_action="ignore")


def _encode_label(label: Any) -> Any:
    return label if label is None or type(label) in (int, float) else str(label)


def _decode_frame(
    stream: bytes, labels: list[Any], index_names: list[Any], object_positions: list[int]
) -> pd.DataFrame:
    # The copy is writable, which a view of Arrow's memory is not.
    frame = pa.ipc.open_stream(stream).read_all().to_pandas(use_threads=False).copy()
    frame = frame.astype({str(position): object for position in object_positions})
    if index_names:
        frame = frame.set_index(list(frame.columns[len(labels) :])).rename_axis(index_names)
    return frame.set_axis(labels, axis=1)
