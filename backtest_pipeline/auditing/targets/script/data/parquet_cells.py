"""Change some cells of a Parquet file, and keep the types and all else."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from backtest_pipeline.ingest.readers.table import Table


class ParquetCells:
    def __init__(self, file: Path, name: str) -> None:
        self._arrow = pq.ParquetFile(file).read()
        frame = self._arrow.to_pandas(ignore_metadata=True, date_as_object=False)
        frame.index += 1
        stored = (self._arrow.schema.pandas_metadata or {}).get("index_columns", [])
        if "__index_level_0__" in stored:  # an index without a name
            numbered = frame["__index_level_0__"].dtype.kind in "iu"
            level = frame.pop("__index_level_0__")
            frame = frame if numbered else frame.assign(index=level)
        self.tables = [Table(frame, name, typed=True)]

    def parse_numbers(self, table: Table, column: str) -> np.ndarray:
        data_type = (
            self._arrow.schema.field(column).type if column in self._arrow.schema.names else None
        )
        tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        if data_type is None or not any(test(data_type) for test in tests):
            return np.full(len(table), np.nan)
        return table.cells[column].astype(float).to_numpy()

    def write(self, changes: Sequence[Mapping[str, pd.Series]], destination: Path) -> None:
        arrow = self._arrow
        for name, values in changes[0].items():
            index = arrow.schema.get_field_index(name)
            field, changed = arrow.field(index), np.zeros(len(arrow), bool)
            changed[values.index - 1] = True
            new = pa.array(_clip_to_type(values.sort_index(), field.type)).cast(
                field.type, safe=False
            )
            column = pc.replace_with_mask(arrow[index].combine_chunks(), changed, new)
            arrow = arrow.set_column(index, field, column)
        pq.write_table(arrow, destination)


def _clip_to_type(values: pd.Series, data_type: pa.DataType) -> pd.Series:
    if pa.types.is_integer(data_type):
        limits = np.iinfo(data_type.to_pandas_dtype())
        return values.clip(limits.min, min(limits.max, 2**53))
    if pa.types.is_decimal(data_type):
        max_value = 10.0 ** (data_type.precision - data_type.scale) - 1
        return values.clip(-max_value, max_value)
    return values
