"""Batched inputs of a pretrained model: the latest labels and the covariates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.calendar import count_holidays
from backtest_pipeline.models.fold import Fold

# Counts series and their covariates. Chronos-2 learns across a batch; its authors advise 100.
_BATCH_SIZE = 100


@dataclass(frozen=True, eq=False)
class Batch:
    """Arrays of shape (series, period), with NaN or "" for unknown values."""

    labels: np.ndarray
    covariates: dict[str, np.ndarray]  # over the labels' periods, and `steps` more
    steps: int  # from the last label to the last horizon
    availability: tuple[AvailabilityRecord, ...]


@dataclass(frozen=True, eq=False)
class Contexts:
    fold: Fold
    length: int
    columns: Sequence[str]
    holidays: str | None

    def split_series(self) -> list[np.ndarray]:
        """Return the series indices of each batch."""
        series, rows_per_series = self.fold.series, 1 + len(self.columns) + bool(self.holidays)
        return np.array_split(
            series, min(ceil(len(series) * rows_per_series / _BATCH_SIZE), len(series))
        )

    @cached_property
    def _last_period(self) -> int:
        """The latest period before the due rows in which any series has a label."""
        labels, before = self.fold.snapshot.labels, int(self.fold.rows.periods.min()) - 1
        positions = labels.find_at_or_before(self.fold.series, before)
        return int(labels.get_periods(positions).max()) if (positions >= 0).any() else before

    def build_batch(self, series: np.ndarray) -> Batch:
        snapshot, labels, last = self.fold.snapshot, self.fold.snapshot.labels, self._last_period
        positions = labels.present_series.searchsorted(series)
        first = min(
            max(last - self.length + 1, int(labels.earliest_periods[positions].min())), last
        )
        periods = np.arange(first, self.fold.rows.periods.max() + 1)
        cells, shape = (
            (series.repeat(len(periods)), np.tile(periods, len(series))),
            (len(series), -1),
        )
        context = labels.get_cells(labels.find_positions(*cells))[0].reshape(shape)[
            :, : last - first + 1
        ]
        # A series with no label in these periods continues from its latest label.
        blank = np.isnan(context).all(axis=1)
        context[blank, -1] = labels.get_cells(
            labels.find_positions(series, labels.latest_periods[positions])
        )[0][blank]
        covariates, availability = {}, []
        for reference in self.columns:
            values, known_at = snapshot.get_values(reference, *cells)
            if values.dtype == object:
                values = np.where(pd.isna(values), "", values).astype(str)
            covariates[reference], source = values.reshape(shape), reference.partition(".")[0]
            availability.append(
                AvailabilityRecord(reference, source, int(known_at.max()), to_tick(snapshot.origin))
            )
        if self.holidays:
            days = count_holidays(snapshot.grid, periods, self.holidays).astype(float)
            covariates["holidays"] = np.tile(days, (len(series), 1))
        varying = {name: table for name, table in covariates.items() if _is_time_varying(table)}
        return Batch(context, varying, int(periods[-1]) - last, tuple(availability))


def _is_time_varying(table: np.ndarray) -> bool:
    """Return whether any row of `table` varies. The network's row scaling erases constants."""
    if table.dtype.kind == "U":
        return bool((table != table[:, :1]).any())
    return bool((np.fmax.reduce(table, axis=1) > np.fmin.reduce(table, axis=1)).any())
