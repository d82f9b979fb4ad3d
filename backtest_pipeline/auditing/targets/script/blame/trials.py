"""Find the faulty statement by injecting a suspect's perturbed values into an unperturbed run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from backtest_pipeline.auditing.targets.script.blame.leak_kinds import LeakKind
from backtest_pipeline.auditing.targets.script.blame.suspects import (
    Suspect,
    SuspectSearch,
    find_dependencies,
)
from backtest_pipeline.auditing.targets.script.blame.value_changes import (
    ExecutedStatement,
    RecordedRuns,
    hash_value_pairs,
)
from backtest_pipeline.auditing.targets.script.data.probes import DataProbe
from backtest_pipeline.auditing.targets.script.forecasts.comparison import ReferenceRun
from backtest_pipeline.auditing.targets.script.forecasts.outputs import ScriptRun

_MAX_TRIALS = 40  # each is a run
_MAX_COLUMNS = 12
# In this order, since a later kind may only propagate the fault of an earlier one.
_CROSS_PERIOD_KINDS = (
    LeakKind.EARLIER,
    LeakKind.STATISTIC,
    LeakKind.OVERLAP,
    LeakKind.MIXED,
    LeakKind.LAGGED,
)
_KINDS_BY_PRIORITY = (
    _CROSS_PERIOD_KINDS,
    (LeakKind.WINDOW,),
    (LeakKind.SAME_PERIOD,),
    (LeakKind.PICKED,),
    (LeakKind.PREDICTED,),
)


class FaultLocator:
    """`statements` is in run order. `faults` holds the confirmed suspects, likeliest first."""

    def __init__(self, reference: ReferenceRun, probe: DataProbe) -> None:
        self._reference, self._runner, self._probe = reference, reference.runner, probe
        self.parse_source = reference.runner.interpreter.parse_source
        self._saved_values: dict[bool, dict] = {}  # by whether the run was probed
        self._trials: dict[tuple, bool] = {}
        self.statements: list[ExecutedStatement] = []
        checked_dates = reference.dates.times[reference.select_checked_rows(probe.cut)]
        self.last_checked_date = max(checked_dates.max(), probe.cut)
        self._suspects = self._record_suspects()
        predictions = [
            candidate for candidate in self._suspects if candidate.leak_kind == LeakKind.PREDICTED
        ]
        self.prediction = next(self._iter_confirmed(predictions), None)
        self.faults = self._find_faults()

    def _record_suspects(self) -> list[Suspect]:
        probe, dates = self._probe, self._reference.dates
        probes = None, probe, replace(probe, rows="first")
        reference_run, later, first = self._runner.run_requests(
            [(p, {"task": "record"}) for p in probes]
        )
        if reference_run.error or later.error:
            return []
        records = [run.notes for run in (reference_run, later, later if first.error else first)]
        self.statements = RecordedRuns(records, dates, probe.cut).compare_statements()
        forecast_dates = dates.times[dates.is_forecast & (dates.times >= probe.cut)]
        search = SuspectSearch(
            self._hash_data_pairs(),
            self._hash_output_pairs(later),
            probe.cut,
            self.last_checked_date,
            forecast_dates,
        )
        roots = {self._runner.output, *self._runner.list_output_files()}
        count = len(self.statements)  # all of them, if no statement was seen to write the output
        return search.find_suspects(
            self.statements, find_dependencies(self.statements, roots, count) or [*range(count)]
        )

    def _hash_data_pairs(self) -> np.ndarray:
        pairs = [
            hash_value_pairs(table.numbers[name][table.rows.get_indexer(new.index)], new.to_numpy())
            for file in self._runner.files
            for table in file.tables
            for name, new in file.compute_changes(table, self._probe).items()
        ]
        return np.concatenate(pairs)

    def _hash_output_pairs(self, probed: ScriptRun) -> np.ndarray:
        reference_output, columns = self._reference.run.output, self._reference.columns
        before, after = (
            output.filter(columns).select_dtypes("number")
            for output in (reference_output, probed.output)
        )
        if before.shape != after.shape:
            return np.empty(0, np.uint64)
        return hash_value_pairs(before.to_numpy(float).ravel(), after.to_numpy(float).ravel())

    def _find_faults(self) -> list[Suspect]:
        suspects = self._suspects
        if self.prediction:  # statements after a changed forecast are only downstream of it
            suspects = [s for s in suspects if s.statement_index <= self.prediction.statement_index]
        for kinds in _KINDS_BY_PRIORITY:
            candidates = [suspect for suspect in suspects if suspect.leak_kind in kinds]
            if kinds == (LeakKind.SAME_PERIOD,):
                candidates = [suspect for suspect in candidates if self._is_derived(suspect)]
            for suspect in self._iter_confirmed(
                candidates[:: -1 if kinds == (LeakKind.PICKED,) else 1]
            ):
                fault = self._narrow_columns(self._skip_target_transforms(suspect, suspects))
                return [fault, *self._find_sibling_faults(fault, candidates)]
        return []

    def _is_derived(self, suspect: Suspect) -> bool:
        """Return whether `suspect` has a column that is not in the data files."""
        data_columns = {name for file in self._runner.files for name in file.columns}
        return any(name and name not in data_columns for name in suspect.columns)

    def _skip_target_transforms(self, suspect: Suspect, suspects: list[Suspect]) -> Suspect:
        """Return the downstream suspect at fault if `suspect` only transforms the target."""
        if suspect.leak_kind not in (LeakKind.MIXED, LeakKind.SAME_PERIOD):
            return suspect
        kinds = (
            (*_CROSS_PERIOD_KINDS, LeakKind.WINDOW)
            if suspect.leak_kind == LeakKind.MIXED
            else (suspect.leak_kind,)
        )
        later = [
            s
            for s in suspects
            if s.statement_index > suspect.statement_index and s.leak_kind in kinds
        ]
        if suspect.leak_kind == LeakKind.SAME_PERIOD:
            # Only a plain copy counts, since any step may be the last.
            later = [s for s in later if _is_copy(s, suspect)]
        elif (affected_period_count := _count_affected_periods(suspect)) > 2:
            # A longer window, whose leak later steps only propagate.
            later = [
                s
                for s in later
                if s.leak_kind != LeakKind.MIXED
                or _count_affected_periods(s) > affected_period_count
            ]
        confirmed = list(self._iter_confirmed(later))
        if confirmed and not self._run_trials([suspect], fixed=confirmed)[0]:
            return self._skip_target_transforms(confirmed[0], suspects)
        return suspect

    def _narrow_columns(self, suspect: Suspect) -> Suspect:
        """Return `suspect` with only the columns that change the forecast."""
        if not 1 < len(suspect.columns) <= _MAX_COLUMNS:
            return suspect
        singles = [replace(suspect, columns={n: c}) for n, c in suspect.columns.items()]
        columns = {
            n: c
            for candidate in self._iter_confirmed(singles)
            for n, c in candidate.columns.items()
        }
        return replace(suspect, columns=columns or suspect.columns)

    def _find_sibling_faults(self, fault: Suspect, suspects: list[Suspect]) -> list[Suspect]:
        """Return the suspects for other columns of `fault.variable` that leak independently."""
        faults = [fault]
        for suspect in suspects:
            is_sibling = (
                suspect.variable == fault.variable
                and suspect.statement_index > fault.statement_index
            )
            names = [name for candidate in faults for name in candidate.columns]
            uses_faulty_column = any(
                re.search(rf"\b{re.escape(n)}\b", suspect.statement.text) for n in names
            )
            is_column = suspect.leak_kind in (
                LeakKind.EARLIER,
                LeakKind.MIXED,
                LeakKind.LAGGED,
            ) and all(names)
            if (
                is_sibling
                and is_column
                and not uses_faulty_column
                and self._run_trials([suspect])[0]
            ):
                faults.append(self._narrow_columns(suspect))
        return faults[1:]

    def _iter_confirmed(self, suspects: Sequence[Suspect]) -> Iterator[Suspect]:
        """Yield the `suspects` that change the forecast, running one batch at a time."""
        for start in range(0, len(suspects), self._runner.concurrency):
            batch = suspects[start : start + self._runner.concurrency]
            yield from (s for s, moves in zip(batch, self._run_trials(batch), strict=True) if moves)

    def _run_trials(self, suspects: Sequence[Suspect], fixed: Sequence[Suspect] = ()) -> list[bool]:
        """Return whether injecting each suspect changes the forecast, with `fixed` unperturbed."""
        keys = [(s.statement.site, s.variable, tuple(s.columns), len(fixed)) for s in suspects]
        untried = {k: s for k, s in zip(keys, suspects, strict=True) if k not in self._trials}
        if len(self._trials) >= _MAX_TRIALS:
            untried = {}
        fixed_swaps = [self._build_swap(candidate, probed=False) for candidate in fixed]
        swaps = {key: self._build_swap(suspect, probed=True) for key, suspect in untried.items()}
        tasks = {
            k: {"task": "take", "take": [s, *fixed_swaps]} for k, s in swaps.items() if s["values"]
        }
        runs = self._runner.run_requests([(None, task) for task in tasks.values()])
        effects = {
            k: self._reference.measure_effect(r, self._probe.cut)
            for k, r in zip(tasks, runs, strict=True)
        }
        for key, suspect in untried.items():
            effect = effects.get(key)
            if effect is None or effect.invalid_reason:  # untestable, so decide by its kind
                self._trials[key] = suspect.leak_kind in (LeakKind.EARLIER, LeakKind.STATISTIC)
            else:
                self._trials[key] = self._reference.is_moved(effect)
        return [self._trials.get(key, False) for key in keys]

    def _build_swap(self, suspect: Suspect, probed: bool) -> dict:
        if probed not in self._saved_values:
            keep: dict = {}
            for candidate in self._suspects:
                keep.setdefault(candidate.statement.site, set()).add(candidate.variable)
            request = self._probe if probed else None, {"task": "keep", "keep": keep}
            self._saved_values[probed] = self._runner.run_requests([request])[0].notes or {}
        site, name = suspect.statement.site, suspect.variable
        values = self._saved_values[probed].get((site, name), {})
        return {"site": site, "name": name, "columns": list(suspect.columns), "values": values}


def _count_affected_periods(suspect: Suspect) -> int:
    """Return how many periods of `suspect` depend on one period of the data: two for a return."""
    dated = [(c.times, c.rows_by_first) for c in suspect.columns.values() if c.times is not None]
    return max((len(np.unique(times[rows])) for times, rows in dated), default=0)


def _is_copy(one: Suspect, other: Suspect) -> bool:
    columns = product(one.columns.values(), other.columns.values())
    return any(np.array_equal(first.pairs, second.pairs) for first, second in columns)
