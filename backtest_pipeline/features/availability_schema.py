"""A second leakage check: a schema that rejects cells and labels not available before their
origin.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd


class AvailabilityRecord(NamedTuple):
    """The cell of a column with the largest `available_at - origin`."""

    description: str
    source: str
    available_at: int
    origin: int  # of the cell's row; for bulk-loaded history, the origin at which it was read

    @classmethod
    def from_cells(
        cls, description: str, source: str, known_at: np.ndarray, origins: np.ndarray
    ) -> AvailabilityRecord:
        """Return the record of a column. `origins` is a scalar, or has one value per cell."""
        if not np.ndim(origins):
            return cls(description, source, int(known_at.max()), int(origins))
        cell = np.argmax(known_at - origins)
        return cls(description, source, int(known_at[cell]), int(origins[cell]))

    def __str__(self) -> str:
        available_at, origin = (
            pd.Timestamp(t, unit="us") for t in (self.available_at, self.origin)
        )
        return (
            f"{self.source}: cells of {self.description} became known as late as {available_at} "
            f"UTC, which is not before their origin, {origin} UTC."
        )


def select_latest_records(records: Iterable[AvailabilityRecord]) -> tuple[AvailabilityRecord, ...]:
    """Return, for each column, the record with the largest `available_at - origin`."""
    sorted_records = sorted(records, key=lambda record: record.available_at - record.origin)
    return tuple({record.description: record for record in sorted_records}.values())


def find_late_records(records: Sequence[AvailabilityRecord]) -> set[AvailabilityRecord]:
    """Return the `records` whose `available_at` is not strictly before their `origin`."""
    import pandera.pandas as pa  # Lazy: spawned workers need only `AvailabilityRecord`.

    # Independent of the archive's comparison, so that a bug there cannot recur here.
    is_known = pa.Check(
        lambda cells: cells["origin"] - cells["available_at"] > 0,
        name="known_before_origin",
        ignore_na=False,
        n_failure_cases=1,
    )
    columns = {"available_at": pa.Column("int64"), "origin": pa.Column("int64")}
    try:
        if records:
            pa.DataFrameSchema(columns, is_known).validate(pd.DataFrame(records), inplace=True)
    except pa.errors.SchemaError as error:
        return {
            record for record, known in zip(records, error.check_output, strict=True) if not known
        }
    return set()
