"""Find the statements that may introduce future values into a forecast, and classify them.

Values also change in every statement that is downstream of the faulty one or that only copies the
data. A suspect derives new values from rows after the cut, or assigns them another date.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from backtest_pipeline.auditing.targets.script.blame.leak_kinds import LeakKind
from backtest_pipeline.auditing.targets.script.blame.value_changes import (
    ExecutedStatement,
    MovedColumn,
    MovedVariable,
)

_PREDICT_CALL_PATTERN = re.compile(r"\.(predict\w*|forecast|get_forecast|get_prediction)\(")
_SCORING_PATTERN = re.compile(
    r"error|score|loss|resid|\b(r?mse|mae|[sw]?mape|abs)\(|\*\* ?2|\.mean\(\)", re.I
)
_MAX_GROUPS = 53  # a table of means by week of the year; a longer one is a series over time


@dataclass
class Suspect:
    statement_index: int  # of the statement, in the order in which they ran
    statement: ExecutedStatement
    variable: str
    leak_kind: LeakKind
    columns: dict[str, MovedColumn] = field(default_factory=dict)


def find_dependencies(
    statements: Sequence[ExecutedStatement], names: set[str], end: int
) -> list[int]:
    """Return the ascending indexes of the statements before `end` that `names` may depend on."""
    required_names, indexes, nested_start = set(names), [], end
    for index in reversed(range(end)):
        statement = statements[index]
        if index >= nested_start or required_names.intersection(statement.writes):
            indexes.append(index)
            required_names.update(statement.reads)
            nested_start = min(nested_start, statement.began)
    return indexes[::-1]


class SuspectSearch:
    """Track changed values through a run.

    `last_date` is the date of the last checked forecast. `forecast_dates` has those from `cut` on.
    """

    def __init__(
        self,
        data_pairs: np.ndarray,
        output_pairs: np.ndarray,
        cut: np.datetime64,
        last_date: np.datetime64,
        forecast_dates: np.ndarray,
    ) -> None:
        self._cut, self._last_date, self._forecast_period_count = (
            cut,
            last_date,
            len(np.unique(forecast_dates)),
        )
        self._seen_pairs, self._output = (
            set(data_pairs.tolist()),
            set(output_pairs.tolist()) - set(data_pairs.tolist()),
        )
        self._seen_dated_pairs: set[int] = set()
        self._labels: set[str] = set()
        self._has_data = False  # before the data is read, only timestamps and the like differ
        self._state: dict[str, MovedVariable] = {}

    def find_suspects(
        self, statements: Sequence[ExecutedStatement], indexes: list[int]
    ) -> list[Suspect]:
        suspects: dict[tuple, Suspect] = {}
        for index in indexes:
            statement = statements[index]
            inputs = [self._state[name] for name in statement.inputs if name in self._state]
            changed = {n: v for n, v in statement.variables.items() if n != "return"}
            self._has_data |= any(
                moved_variable.kind == "table" and moved_variable.columns
                for moved_variable in changed.values()
            ) or any(Path(name).is_absolute() for name in statement.reads)
            for name, variable in changed.items() if statement.role != "def" else ():
                for label, column in variable.columns.items():
                    if leak_kind := self._classify_leak(statement, variable, label, inputs):
                        candidate = Suspect(index, statement, name, leak_kind)
                        suspect = suspects.setdefault((statement.site, name, leak_kind), candidate)
                        suspect.columns.setdefault(label, column)
            for column in (c for variable in changed.values() for c in variable.columns.values()):
                self._seen_pairs.update(column.pairs.tolist())
                self._seen_dated_pairs.update(_hash_dated_pairs(column))
            self._labels.update(
                label for moved_variable in changed.values() for label in moved_variable.columns
            )
            self._state |= changed
        return list(suspects.values())

    def _classify_leak(
        self,
        statement: ExecutedStatement,
        variable: MovedVariable,
        label: str,
        inputs: list[MovedVariable],
    ) -> LeakKind | None:
        column = variable.columns[label]
        pairs = column.pairs.tolist()
        is_new = not self._seen_pairs.issuperset(pairs)
        calls_model = _PREDICT_CALL_PATTERN.search(statement.text) and not _SCORING_PATTERN.search(
            statement.text
        )
        predicts = is_new and (calls_model or self._output.intersection(pairs))
        if variable.kind != "table":
            if not (self._has_data and (is_new or column.reshaped)):
                return LeakKind.PICKED if variable.kind == "number" else None
            return (
                LeakKind.PREDICTED if predicts and variable.kind == "number" else LeakKind.STATISTIC
            )
        moved_inputs = [moved_variable for moved_variable in inputs if moved_variable.columns]
        if column.reshaped:
            inherits = any(
                c.reshaped
                for moved_variable in moved_inputs
                for c in moved_variable.columns.values()
            )
            return None if inherits else LeakKind.EARLIER
        if column.times is not None and column.times[column.rows].min() > self._last_date:
            return None  # only rows after the last checked forecast
        if predicts:
            return LeakKind.PREDICTED
        if column.times is not None and (
            is_new or not self._seen_dated_pairs.issuperset(_hash_dated_pairs(column))
        ):
            leak_kind = self._classify_dated_leak(column, column.times)
            if is_new or leak_kind != LeakKind.SAME_PERIOD:
                return leak_kind
        if label not in self._labels and _is_duplicate_column(column, variable):
            return LeakKind.SAME_PERIOD  # a shift by 0, say
        max_input_row_count = max(
            (moved_variable.count_moved_rows(by_first=True) for moved_variable in moved_inputs),
            default=np.inf,
        )
        if column.times is None and is_new:
            counts = [moved_variable.count_moved_rows() for moved_variable in moved_inputs]
            counts += [
                c.rows.sum()
                for moved_variable in moved_inputs
                for c in moved_variable.columns.values()
            ]
            moved, length = column.rows.sum(), len(column.rows)
            is_series = length > _MAX_GROUPS and not column.rows[: length // 2].any()
            if moved > max(counts, default=np.inf):
                return LeakKind.EARLIER
            if moved not in counts and not is_series:
                return LeakKind.STATISTIC
            return (
                LeakKind.WINDOW
                if column.rows_by_first.sum() > max_input_row_count
                else LeakKind.SAME_PERIOD
            )
        if column.times is None and column.rows_by_first.sum() > max_input_row_count:
            return LeakKind.WINDOW
        if self._has_overlap(variable, column, moved_inputs):
            return LeakKind.OVERLAP
        return (
            LeakKind.PICKED
            if any(1 < variable.width < moved_variable.width for moved_variable in moved_inputs)
            else None
        )

    def _classify_dated_leak(self, column: MovedColumn, times: np.ndarray) -> LeakKind:
        start = times[column.rows].min()
        if start < self._cut:
            return LeakKind.EARLIER
        if start > times[times >= self._cut].min():
            return LeakKind.LAGGED
        return (
            LeakKind.MIXED
            if len(np.unique(times[column.rows_by_first])) > 1
            else LeakKind.SAME_PERIOD
        )

    def _has_overlap(
        self, variable: MovedVariable, column: MovedColumn, inputs: list[MovedVariable]
    ) -> bool:
        """Return whether `column` is history that includes only the first few forecast periods."""
        count = variable.count_moved_rows()
        periods = count if column.times is None else len(np.unique(column.times[column.rows]))
        if column.times is not None and column.times.max() > column.times[column.rows].max():
            return False
        if all(
            moved_variable.count_moved_rows() == count and moved_variable.kind == "table"
            for moved_variable in inputs
        ):
            return False  # it is the data as read, or a copy of the same rows
        return 2 * count <= len(column.rows) and periods < 0.9 * self._forecast_period_count


def _is_duplicate_column(column: MovedColumn, variable: MovedVariable) -> bool:
    others = (other for other in variable.columns.values() if other is not column)
    return any(np.array_equal(other.pairs, column.pairs) for other in others)


def _hash_dated_pairs(column: MovedColumn) -> list[int]:
    if column.times is None or len(column.pairs) != column.rows.sum():
        return []
    return (column.pairs ^ column.times[column.rows].astype("M8[s]").view(np.uint64)).tolist()
