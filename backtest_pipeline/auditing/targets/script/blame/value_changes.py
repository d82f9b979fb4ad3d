"""Compare each variable's values between recorded runs, statement by statement."""

import pickle
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.comparison import find_changed_numbers
from backtest_pipeline.auditing.targets.script.forecasts.origins import ForecastDates
from backtest_pipeline.auditing.targets.script.forecasts.outputs import to_array
from backtest_pipeline.auditing.targets.script.locations import Site

# A shorter array may match the length of a dated table by chance.
_MIN_ROWS_TO_INFER_DATES = 8


@dataclass(frozen=True)
class MovedColumn:
    """`rows` moved when all later periods changed, and `rows_by_first` when only the first did."""

    rows: np.ndarray
    rows_by_first: np.ndarray
    times: np.ndarray | None
    pairs: np.ndarray  # a hash of each moved cell's old and new value, which a copy keeps
    reshaped: bool = False


@dataclass(frozen=True)
class MovedVariable:
    kind: str  # table, number or object
    width: int
    columns: dict[str, MovedColumn]  # those that moved

    def count_moved_rows(self, by_first: bool = False) -> int:
        rows = [
            column.rows_by_first if by_first else column.rows for column in self.columns.values()
        ]
        return int(np.any(rows, axis=0).sum()) if len({*map(len, rows)}) == 1 else 0


@dataclass(frozen=True)
class ExecutedStatement:
    site: Site
    text: str
    role: str
    began: int  # the number of the first statement that ran inside it, or its own
    inputs: list[str]
    reads: list[str]
    writes: list[str]
    variables: dict[str, MovedVariable] = field(default_factory=dict)


def hash_value_pairs(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Pack each pair of values into a uint64, as float32 so that a downcast does not change it."""
    with np.errstate(all="ignore"):
        old, new = (values.astype(np.float32).view(np.uint32) for values in (before, after))
    return old.astype(np.uint64) << np.uint64(32) | new


class RecordedRuns:
    """Three runs: unperturbed, with all periods from `cut` perturbed, and with the first."""

    def __init__(self, records: list[dict], dates: ForecastDates, cut: np.datetime64) -> None:
        self._events = [record["events"] for record in records]
        self._arrays = {key: value for record in records for key, value in record["arrays"].items()}
        self._dates, self._cut = dates, cut
        self._times_by_length = {len(dates.data_times): dates.data_times}
        if dates.date_source:
            self._times_by_length[len(dates.times)] = dates.times
        self._get_cached_times = cache(self._parse_times)

    def compare_statements(self) -> list[ExecutedStatement]:
        reference_events, *probed = self._events
        values_by_iteration = [
            {(e["site"], e["turn"]): e["values"] for e in events} for events in probed
        ]
        executed = []
        for event in reference_events:
            later, first = (
                values.get((event["site"], event["turn"]), {}) for values in values_by_iteration
            )
            variables = {
                name: self._compare_variable(value, later.get(name, value), first.get(name, value))
                for name, value in event["values"].items()
            }
            fields = {name: event[name] for name in event.keys() - {"values", "turn"}}
            executed.append(ExecutedStatement(**fields, variables=variables))
        return executed

    def _load_array(self, digest: bytes) -> np.ndarray:
        return to_array(pickle.loads(self._arrays[digest]))

    def _parse_times(self, name: str, digest: bytes) -> np.ndarray | None:
        array = self._load_array(digest)
        date_columns = (
            self._dates.find_date_columns(pd.DataFrame({name: array})) if array.ndim == 1 else {}
        )
        return date_columns[name].get_times(self._dates.utc) if date_columns else None

    def _find_row_times(self, value: dict[str, Any]) -> np.ndarray | None:
        candidates = (self._get_cached_times(*column) for column in value["columns"].items())
        return max(
            (t for t in candidates if t is not None), key=lambda t: len(pd.unique(t)), default=None
        )

    def _compare_variable(self, reference: dict, later: dict, first: dict) -> MovedVariable:
        is_table = reference["kind"] == "table"
        row_times = [
            self._find_row_times(value) if is_table else None for value in (reference, later, first)
        ]
        if row_times[0] is not None and len(row_times[0]) >= _MIN_ROWS_TO_INFER_DATES:
            self._times_by_length[len(row_times[0])] = row_times[0]
        columns = {}
        for name, digest in reference["columns"].items():
            digests = [value["columns"].get(name, digest) for value in (later, first)]
            if (
                digests[0] == digest
                or (before := self._load_array(digest)).dtype.kind not in "iufb"
            ):
                continue
            rows, pairs, reshaped = self._compare_arrays(
                before, self._load_array(digests[0]), row_times[0], row_times[1]
            )
            if rows.any() or reshaped:
                by_first = self._compare_arrays(
                    before, self._load_array(digests[1]), row_times[0], row_times[2]
                )[0]
                inherited = self._times_by_length.get(len(before)) if is_table else None
                times = (
                    inherited
                    if row_times[0] is None or len(row_times[0]) != len(before)
                    else row_times[0]
                )
                columns[name] = MovedColumn(rows, by_first, times, pairs, reshaped)
        width = len(reference["columns"])
        if width == 1 and columns:
            width = int(np.prod(self._load_array(*reference["columns"].values()).shape[1:]))
        return MovedVariable(reference["kind"], width, columns)

    def _compare_arrays(
        self,
        before: np.ndarray,
        after: np.ndarray,
        before_times: np.ndarray | None,
        after_times: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the changed-row mask, the value pairs, and whether the known row count changed."""
        rows, old, new = np.zeros(len(before), bool), np.arange(len(before)), np.arange(len(after))
        reshaped = False
        if after.dtype.kind not in "iufb" or before.shape[1:] != after.shape[1:]:
            return ~rows, np.empty(0, np.uint64), True
        if (
            before_times is not None
            and after_times is not None
            and len(before_times) == len(before)
            and not np.array_equal(before_times, after_times)
        ):
            reshaped = (before_times < self._cut).sum() != (after_times < self._cut).sum()
            indexer = _build_row_keys(after, after_times).get_indexer(
                _build_row_keys(before, before_times)
            )
            old, new = old[indexer >= 0], indexer[indexer >= 0]
        elif len(before) != len(after):
            return ~rows, np.empty(0, np.uint64), True
        before, after = before[old], after[new]
        cells = find_changed_numbers(before, after)
        rows[old] = cells.any(axis=tuple(range(1, cells.ndim)))
        return rows, hash_value_pairs(before[cells], after[cells]), reshaped


def _build_row_keys(values: np.ndarray, times: np.ndarray) -> pd.MultiIndex:
    """Return keys that align reordered rows: the date, and the value's rank within that date."""
    first = pd.Series(values.reshape(len(values), -1)[:, 0].astype(float)).fillna(np.inf)
    return pd.MultiIndex.from_arrays([times, first.groupby(times).rank(method="first")])
