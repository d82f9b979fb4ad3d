"""Synthetic rows that could have been published at or after the origin, in the source's order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.probes.frames import (
    compute_sort_order,
    extend_periods,
    is_sorted,
    take_rows,
    to_column_time_zone,
    to_ordinals,
    with_columns,
)
from backtest_pipeline.auditing.probes.perturbation import NEW_LABEL
from backtest_pipeline.auditing.probes.source_structure import SourceStructure
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT

ROW_KINDS = ("at_origin", "later_versions", "future_periods", "new_series")


@dataclass(frozen=True)
class _SyntheticRows:
    """Copies of the rows `template`, to be inserted before the rows `before`."""

    template: np.ndarray
    before: np.ndarray
    priority: np.ndarray | int  # from 0 to 4, among those that go in front of one row
    available_at: np.ndarray
    period: np.ndarray | None = None
    new_series: bool = False


@dataclass(frozen=True)
class ExtendedRows:
    """A source's rows with any synthetic ones, whose values are not yet perturbed."""

    frame: pd.DataFrame
    future: np.ndarray
    synthetic_rows: np.ndarray  # positions

    @cached_property
    def future_rows(self) -> np.ndarray:
        return np.flatnonzero(self.future)


class Timeline:
    """One source around one origin: its records, their versions, and which of them are known."""

    def __init__(self, structure: SourceStructure, origin: pd.Timestamp) -> None:
        self.structure, self.frame, self.origin = structure, structure.frame, origin
        available_at = self.frame[AVAILABLE_AT]
        unit_nanoseconds = pd.Timedelta(1, available_at.dt.unit).as_unit("ns").value
        self.cutoff = -(
            -to_column_time_zone(available_at, origin).as_unit("ns").value // unit_nanoseconds
        )
        self.day = pd.Timedelta(days=1).as_unit("ns").value // unit_nanoseconds
        self.available_at = to_ordinals(available_at)
        self.future = self.available_at >= self.cutoff

    def classify_rows(self, layout: ExtendedRows) -> np.ndarray:
        """Return each row's index in `ROW_KINDS`, or -1 for a known row."""
        frame, known = layout.frame, pd.Series(~layout.future)

        def has_known(names: list[str]) -> np.ndarray:
            groups = [to_ordinals(frame[name]) for name in names] or [np.zeros(len(frame))]
            return known.groupby(groups).transform("any").to_numpy()

        at_origin = to_ordinals(frame[AVAILABLE_AT]) == self.cutoff
        keys, series = self.structure.keys, self.structure.series_keys
        cases = [~layout.future, at_origin, has_known(keys), has_known(series)]
        return np.select(cases, [-1, 0, 1, 2], 3)

    def list_periods(self, rows: np.ndarray) -> np.ndarray:
        """Return the sorted, distinct periods of the source's `rows`, as ordinals."""
        return np.unique(self._get_time_ordinals(self.frame)[rows])

    def find_latest_known_rows(self, frame: pd.DataFrame, period_count: int) -> np.ndarray:
        """Return the positions in `frame` of the known rows in the last `period_count` periods."""
        latest_periods = self.list_periods(~self.future)[-period_count:]
        known = to_ordinals(frame[AVAILABLE_AT]) < self.cutoff
        return np.flatnonzero(known & np.isin(self._get_time_ordinals(frame), latest_periods))

    def _get_time_ordinals(self, frame: pd.DataFrame) -> np.ndarray:
        return to_ordinals(frame[self.structure.time or AVAILABLE_AT])

    def delay_origin_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` with the rows published exactly at the origin delayed by one day."""
        delay = pd.to_timedelta(
            (to_ordinals(frame[AVAILABLE_AT]) == self.cutoff).astype(int), unit="D"
        )
        columns = {
            name: (frame[name] + delay.to_numpy()).astype(frame[name].dtype).array
            for name in (AVAILABLE_AT, *self.structure.availability_aliases)
        }
        return with_columns(frame, columns)

    def add_synthetic_rows(self, *, versions: bool, periods: bool, series: bool) -> ExtendedRows:
        """Add a version of every record at the origin, the absent periods, and a new series."""
        builders = [
            (versions, self._build_versions),
            (periods, self._build_periods),
            (series, self._build_new_series),
        ]
        parts = [
            part
            for is_enabled, build in builders
            if is_enabled and len(self.frame) and (part := build(versions))
        ]
        if not parts:
            return ExtendedRows(self.frame, self.future, np.empty(0, int))
        before = np.concatenate([part.before for part in parts])
        sort_keys = np.concatenate([5 * part.before + part.priority for part in parts])
        rank = np.argsort(sort_keys, kind="stable")
        positions = np.empty_like(before)
        positions[rank] = before[rank] + np.arange(len(before))
        is_real = np.ones(len(self.frame) + len(positions), bool)
        is_real[positions] = False
        rows = np.empty(len(is_real), np.intp)
        rows[is_real] = np.arange(len(self.frame))
        rows[positions] = np.concatenate([part.template for part in parts])
        frame = self._assign_keys(take_rows(self.frame, rows), parts, positions)
        layout = ExtendedRows(frame, to_ordinals(frame[AVAILABLE_AT]) >= self.cutoff, positions)
        sorted_by = self.structure.sorted_by
        if not self.structure.is_in_key_order and not is_sorted(frame, sorted_by):
            order = compute_sort_order(frame, sorted_by)
            synthetic_rows = np.flatnonzero(~is_real[order])
            return ExtendedRows(take_rows(frame, order), layout.future[order], synthetic_rows)
        return layout

    def _assign_keys(
        self, frame: pd.DataFrame, parts: list[_SyntheticRows], positions: np.ndarray
    ) -> pd.DataFrame:
        """Set the availability times and keys of the synthetic rows. Modifies `frame` in place."""
        structure = self.structure
        old = frame[AVAILABLE_AT].array[positions] if structure.availability_aliases else None
        to_ordinals(frame[AVAILABLE_AT])[positions] = np.concatenate(
            [part.available_at for part in parts]
        )
        for name in structure.availability_aliases:
            shift = self._compute_alias_shift(
                old, frame[AVAILABLE_AT].array[positions], frame[name]
            )
            frame[name].array[positions] += shift.ceil(frame[name].dt.unit).as_unit(
                frame[name].dt.unit
            )
        ends = np.cumsum([len(part.before) for part in parts])
        for part, part_positions in zip(parts, np.split(positions, ends[:-1]), strict=True):
            if part.period is not None:
                to_ordinals(frame[structure.time])[part_positions] = part.period
            if part.new_series:
                labels = frame[structure.series_keys[0]].array
                if isinstance(labels, pd.Categorical):
                    labels = pd.Categorical.from_codes(
                        labels.codes.copy(), dtype=structure.dtype_with_new_label, validate=False
                    )
                labels[part_positions] = structure.new_label
                frame = with_columns(frame, {structure.series_keys[0]: labels})
        return frame

    def _compute_alias_shift(self, old: Any, new: Any, alias: pd.Series) -> Any:
        """Return how far `alias` moves with `available_at`: never less, whichever zone it uses."""
        if old.tz is None or alias.dt.tz is not None:
            return new - old
        old_wall, new_wall = (t.tz_convert(self.origin.tz).tz_localize(None) for t in (old, new))
        return pd.array(np.maximum((new - old).to_numpy(), (new_wall - old_wall).to_numpy()))

    @cached_property
    def _templates(self) -> tuple[np.ndarray, np.ndarray]:
        """By record: its latest known row, or else its first; and whether one is at the origin."""
        order, edges, _ = self.structure.records
        starts, future = edges[:-1], self.future[order]
        first_future = edges[1:] - np.add.reduceat(future.view(np.uint8), starts, dtype=np.int32)
        at_origin = (
            self.available_at[order].take(np.minimum(first_future, edges[1:] - 1)) == self.cutoff
        )
        latest_known = np.maximum(first_future - 1, starts)
        return latest_known if isinstance(order, slice) else order[latest_known], at_origin

    def _build_versions(self, _has_new_versions: bool) -> _SyntheticRows | None:
        rows, at_origin = self._templates
        rows = rows[~at_origin]
        known = ~self.future[rows]
        return _SyntheticRows(
            rows, rows + known, np.where(known, 1, 3), np.full(len(rows), self.cutoff)
        )

    def _build_periods(self, _has_new_versions: bool) -> _SyntheticRows | None:
        structure = self.structure
        if structure.time is None:
            return None
        grid = extend_periods(
            structure.periods, to_column_time_zone(self.frame[structure.time], self.origin)
        )
        if grid is None:
            return None
        rows, (_, edges, is_last_of_series) = self._templates[0], structure.records
        records, series, count = (
            structure.record_keys,
            structure.record_keys.real,
            is_last_of_series.sum(),
        )
        series_index, period = np.repeat(np.arange(count), len(grid)), np.tile(grid, count)
        requested_keys = series_index + 1j * period
        after = np.searchsorted(records, requested_keys)
        absent = records[np.minimum(after, len(rows) - 1)] != requested_keys
        series_index, period, after = series_index[absent], period[absent], after[absent]
        template = rows[np.where(series[after - 1] == series_index, after - 1, after).clip(0)]
        available_at = self.cutoff + self.day * (np.arange(len(period)) % 2)
        return _SyntheticRows(template, edges[after], 2, available_at, period)

    def _build_new_series(self, has_new_versions: bool) -> _SyntheticRows | None:
        """Copy the first series; only its future rows if availability follows from the keys."""
        if (label := self.structure.new_label) is None:
            return None
        rows = self._templates[0][: self.structure.records.is_last_of_series.argmax() + 1]
        rows = rows if has_new_versions else rows[self.future[rows]]
        if not len(rows):
            return None
        before, priority = (0, 0) if label == NEW_LABEL else (len(self.frame), 4)
        available_at = np.maximum(self.available_at[rows], self.cutoff)
        if has_new_versions and available_at[-1] < (much_later := self.cutoff + 400 * self.day):
            rows, available_at = np.append(rows, rows[-1]), np.append(available_at, much_later)
        return _SyntheticRows(
            rows, np.full(len(rows), before), priority, available_at, new_series=True
        )
