"""A fast path for parsing the timestamps of a long event log, where few cells repeat."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.dates import DateOrder
from backtest_pipeline.ingest.parsing.times import ParsedTimes, read_times
from backtest_pipeline.ingest.readers.table import Column, Table

_DAY_AND_CLOCK = r"([\d./-]{6,10}|\d\d?-[A-Za-z]{3}-\d+)([T ])\d\d?:\d\d.*"


def read_event_times(
    table: Table, names: Sequence[str], zone: str = "UTC", order: DateOrder | None = None
) -> dict[str, ParsedTimes]:
    """Like `read_times`, which is the fallback for other formats and reports invalid cells."""
    with suppress(InputError):
        split = {name: _parse_date_and_time_separately(table, name, zone, order) for name in names}
        parsed = {name: times for name, times in split.items() if times}
        return parsed | read_times(
            table, [name for name in names if name not in parsed], zone, order
        )
    return read_times(table, names, zone, order)


def _parse_date_and_time_separately(
    table: Table, name: str, zone: str, order: DateOrder | None
) -> ParsedTimes | None:
    """Return the times in column `name`, or None if its format is unsupported.

    Dates and times of day each have few distinct values, so they are parsed separately.
    """
    cells = table.cells[name]
    match = cells.dtype == "str" and re.fullmatch(_DAY_AND_CLOCK, str(cells.iloc[0]))
    if not match or cells.hasnans:
        return None
    text = pa.table({name: cells})[name]
    halves: tuple[list[pa.Array], list[pa.Array]] = [], []
    for start in range(0, len(text), 2**20):
        parts = pc.split_pattern(text[start : start + 2**20], match[2], max_splits=1)
        if pc.min(pc.list_value_length(parts)).as_py() < 2:
            return None
        for n, half in enumerate(halves):
            half += pc.dictionary_encode(pc.list_element(parts, n)).chunks
    days, clocks = (pa.chunked_array(half).to_pandas().array for half in halves)

    def parse_distinct(distinct: pd.Index) -> ParsedTimes:
        return read_times(Table(distinct.to_frame(name=name), ""), [name], zone, order)[name]

    day = parse_distinct(days.categories)
    reference_day = day.wall.max()
    clock = parse_distinct(f"{reference_day.astype('M8[D]')} " + clocks.categories)
    if day.has_time.any() or clock.has_ranges or not clock.has_time.all():
        return None
    day_codes, clock_codes = day.column.codes[days.codes], clock.column.codes[clocks.codes]
    wall = day.wall[day_codes]
    wall += (clock.wall - reference_day)[clock_codes]
    column = Column(table, name, np.arange(len(cells), dtype=np.int32), pd.Index(cells))
    attributes = (
        array[clock_codes]
        for array in (clock.offset, clock.has_time, clock.hour_24, clock.has_dst_flag)
    )
    offset, has_time, hour_24, has_dst_flag = attributes
    return ParsedTimes(column, wall, offset, has_time, hour_24, has_dst_flag)
