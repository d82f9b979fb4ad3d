"""A loaded source: every version of every record, typed and sorted."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.ingest.table.digests import DataDigest

AVAILABLE_AT = "available_at"
ALWAYS = pd.Timestamp("1700-01-01", tz="UTC").as_unit("us")


@dataclass(frozen=True, eq=False)
class SourceTable:
    """What a `raw/<source>` asset holds, and what the audit perturbs.

    `frame` has the user's column names, and a plain range index:

    - the series columns, as categoricals with sorted categories (text, or whole numbers where a
      typed file held those);
    - the time column, in microseconds, holding dates as `grid` describes them;
    - `available_at`, in microseconds and UTC, in place of the user's availability column;
    - the values: numbers (float64, or int64 with none missing), text, booleans or datetimes.

    Rows are sorted by the source's keys and then `available_at`, and no two agree on all of those.
    In an event log, a sum holds only the increment at its availability time: see `derived`.
    """

    frame: pd.DataFrame
    grid: PeriodGrid | None = None  # the source's own periods; None without a time column
    naive: tuple[str, ...] = ()  # the time and availability columns given without a time zone

    @cached_property
    def digest(self) -> DataDigest:
        shape: list[object] = [list(self.frame.columns), self.grid, self.naive]
        shape += [self.grid.holidays] if self.grid and self.grid.holidays else []
        return DataDigest(self.frame, to_microseconds(self.frame[AVAILABLE_AT]), shape)
