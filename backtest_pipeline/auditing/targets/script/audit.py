"""Test whether a script's forecasts depend on rows that were unavailable at their origin."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.algorithm import DEFAULT_TIMEOUT, parse_origin
from backtest_pipeline.auditing.diagnosis import describe_changes, summarize_changes
from backtest_pipeline.auditing.findings import Finding
from backtest_pipeline.auditing.noise import SEED_ADVICE
from backtest_pipeline.auditing.targets.script import limitations
from backtest_pipeline.auditing.targets.script.blame.diagnosis import diagnose_script
from backtest_pipeline.auditing.targets.script.data.dates import (
    format_time,
    has_numbered_periods,
    to_period_time,
)
from backtest_pipeline.auditing.targets.script.data.files import DataFile
from backtest_pipeline.auditing.targets.script.data.probes import (
    IN_RANGE,
    KEEP_ZEROS,
    OUT_OF_RANGE,
    TYPICAL,
    DataProbe,
)
from backtest_pipeline.auditing.targets.script.forecasts.comparison import (
    ProbeEffect,
    ReferenceRun,
    find_moved_cells,
)
from backtest_pipeline.auditing.targets.script.forecasts.cuts import select_cuts
from backtest_pipeline.auditing.targets.script.forecasts.origins import ForecastDates, Schedule
from backtest_pipeline.auditing.targets.script.forecasts.outputs import (
    ScriptRun,
    exclude_error_columns,
    infer_forecast_columns,
    list_numeric_columns,
    resolve_output_columns,
)
from backtest_pipeline.auditing.targets.script.result import ScriptAudit, ScriptFinding
from backtest_pipeline.auditing.targets.script.running.interpreter import Interpreter
from backtest_pipeline.auditing.targets.script.running.runner import Runner
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.ingest.readers.table import normalize_column_name

_MAX_RUNS = 8  # of a clean script: further origins are probed only within this number


def audit_script(
    scripts: Sequence[str],
    data: Sequence[str],
    output: str,
    *,
    rolling: int | None = None,
    known: Collection[str] = (),
    origin: str | None = None,
    python: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[int], None] = lambda runs: None,
) -> ScriptAudit:
    """Run `scripts` on perturbed copies of `data`. The arguments are those of `backtest audit`."""
    with ExitStack() as stack:
        directory = tempfile.TemporaryDirectory(
            prefix="backtest-audit-", ignore_cleanup_errors=True
        )
        scratch_directory = Path(stack.enter_context(directory)).resolve()
        interpreter = stack.enter_context(closing(Interpreter(python, scratch_directory)))
        # The interpreter imports the script's libraries while the data is read.
        runner = Runner(scripts, output, scratch_directory, interpreter, timeout, progress)
        stack.callback(runner.close)
        files = _open_data_files(data, known)
        first_origin = None if origin is None else _parse_origin(origin, files[0])
        run = runner.run_reference(files)
        text, name = runner.analysis, runner.output
        hints = text.find_shifted_label(), text.find_scoring_variables(name), text.is_tested(name)
        return _Audit(runner, run, Schedule(rolling, first_origin, *hints)).build_result()


def _open_data_files(data: Sequence[str], known: Collection[str]) -> list[DataFile]:
    files = list({(f := DataFile(argument, known)).path: f for argument in data}.values())
    columns = [name for file in files for name in file.columns]
    for name in known:
        if normalize_column_name(name) not in map(normalize_column_name, columns):
            raise InputError(
                f"--known {name}: the data has no such column.{suggest_closest(name, columns)}"
            )
    if not any(file.measures for file in files):
        reasons = [
            f"{n} {reason}" for f in files for t in f.tables for n, reason in t.unchanged.items()
        ]
        raise InputError(f"The data has no column of numbers to change: {'; '.join(reasons[:12])}.")
    return files


def _parse_origin(argument: str, file: DataFile) -> pd.Timestamp:
    is_number = argument.isdigit() and has_numbered_periods(file.tables[0].times.wall)
    return pd.Timestamp(to_period_time(int(argument))) if is_number else parse_origin(argument)


class _Audit:
    def __init__(self, runner: Runner, run: ScriptRun, schedule: Schedule) -> None:
        self._runner, self._run, self._schedule = runner, run, schedule
        names = [name for file in runner.files for name in file.columns]
        if runner.column:
            self._set_forecast_columns(
                resolve_output_columns(run.output, runner.output, runner.column)
            )
        elif columns := infer_forecast_columns(run.output, names):
            self._set_forecast_columns(columns)
        else:
            raise InputError(
                f"{runner.output} holds no numbers. Name its forecasts as NAME:COLUMN."
            )
        self._probe_effects: list[tuple[DataProbe, ProbeEffect]] = []
        self._unused_files: list[str] = []

    def _set_forecast_columns(self, columns: list[str]) -> None:
        dates = ForecastDates(self._run, columns, self._runner.files, self._schedule)
        self._reference = ReferenceRun(self._runner, self._run, columns, dates)
        self._cuts = select_cuts(dates.origins[dates.is_forecast], self._runner.files, dates.utc)

    def build_result(self) -> ScriptAudit:
        findings, assumed = (
            self._collect_findings(),
            limitations.describe_assumptions(self._reference, self._schedule),
        )
        unwatched = limitations.describe_unwatched(self._runner)
        if findings:
            return ScriptAudit(
                findings, self._runner.run_count, assumed=assumed, unwatched=unwatched
            )
        passed = [probe for probe, effect in self._probe_effects if not effect.invalid_reason]
        cuts = ", ".join(map(format_time, sorted({probe.cut for probe in passed})))
        return ScriptAudit(
            runs=self._runner.run_count,
            tried="No forecast moved when the data was changed from its origin on.\n"
            f"  Origins: {cuts}.\n  Changing the rows before the origin did move the forecasts.",
            assumed=assumed,
            not_tried=limitations.describe_limitations(
                self._reference, self._probe_effects, self._unused_files
            ),
            unwatched=unwatched,
        )

    def _collect_findings(self) -> list[Finding]:
        if not self._cuts:
            evidence = "The forecasts lie after the end of the data, so there is nothing to change."
            return [
                _build_inconclusive_finding(
                    None, evidence, "Audit a run that holds the last periods back."
                )
            ]
        controls = self._run_controls()
        self._probe_origins()
        reference = self._reference
        if differing := [
            (probe, effect) for probe, effect in self._probe_effects if effect.changes
        ]:
            moved = [(probe, effect) for probe, effect in differing if reference.is_moved(effect)]
            if moved and self._is_reproducible(moved[0][0]):
                if reference.dates.may_be_beyond:
                    return [_build_undated_output_finding(format_time(self._cuts[0]))]
                return [*diagnose_script(reference, moved, self._schedule.rolling is not None)]
            changes = reference.noise or differing[0][1].changes
            evidence = f"Running it again on the same data {describe_changes(changes)}."
            return [
                ScriptFinding(
                    "nondeterministic",
                    None,
                    "",
                    evidence,
                    SEED_ADVICE,
                    **summarize_changes(changes),
                )
            ]
        if bypassed_files := self._runner.find_bypassed_files():
            return [_build_bypass_finding(file) for file in bypassed_files]
        first_cut_effects = [
            effect for probe, effect in self._probe_effects if probe.cut == self._cuts[0]
        ]
        if all(effect.invalid_reason for effect in first_cut_effects):
            cause = (
                first_cut_effects[-1].invalid_reason
                if first_cut_effects
                else "there was no number to change"
            )
            evidence = (
                f"No run with other values from {format_time(self._cuts[0])} on ended well: {cause}"
            )
            advice = "Cut the data at the origin before anything else uses it."
            return [_build_inconclusive_finding(None, f"{evidence}.", advice)]
        return self._report_failed_controls(controls)

    def _run_controls(self) -> dict[DataFile, ProbeEffect]:
        """Return the effect of perturbing each file before the origin, as a positive control."""
        files = [file for file in self._runner.files if file.measures]
        probes = [
            replace(
                self._build_probe("mirrored", self._cuts[0]),
                rows="earlier",
                columns=frozenset((file.name, name) for name in file.measures),
            )
            for file in files
        ]
        runs = self._runner.run(probes)
        for index, probe in enumerate(probes):
            if self._reference.measure_effect(runs[index], None).failed:
                (runs[index],) = self._runner.run([replace(probe, restriction=TYPICAL)])
        if not self._runner.column and len(self._reference.columns) > 1:
            self._exclude_actual_columns(runs)
        return {
            f: self._reference.measure_effect(run, None) for f, run in zip(files, runs, strict=True)
        }

    def _exclude_actual_columns(self, controls: list[ScriptRun]) -> None:
        """Keep the forecast columns that changed in `controls`, excluding error columns."""
        output, rows = self._run.output, self._reference.dates.times >= self._cuts[0]
        same_shape_outputs = [run.output for run in controls if run.output.shape == output.shape]
        changed_columns = {
            name
            for other in same_shape_outputs
            for name in list_numeric_columns(output.filter(other.columns))
            if find_moved_cells(output[name].to_numpy(), other[name].to_numpy())[rows].any()
        }
        actuals = [name for name in list_numeric_columns(output) if name not in changed_columns]
        columns = [name for name in self._reference.columns if name in changed_columns]
        if columns and not columns[0].endswith("]"):  # an array's columns are all of one kind
            self._set_forecast_columns(exclude_error_columns(output, columns, actuals) or columns)

    def _build_probe(
        self, direction: str, cut: np.datetime64, restriction: int = OUT_OF_RANGE
    ) -> DataProbe:
        return DataProbe(direction, cut, restriction, utc=self._reference.dates.utc)

    def _probe_origins(self) -> None:
        first_cut, *remaining_cuts = self._cuts
        high_restriction = self._probe_with_retries(self._build_probe("high", first_cut))
        self._probe_with_retries(
            self._build_probe(
                "low", first_cut, OUT_OF_RANGE if high_restriction == IN_RANGE else high_restriction
            )
        )
        while remaining_cuts and not any(effect.changes for _, effect in self._probe_effects):
            count = min(self._runner.concurrency, _MAX_RUNS - self._runner.run_count)
            if count <= 0:
                break
            probes = [
                self._build_probe("high", cut, high_restriction) for cut in remaining_cuts[:count]
            ]
            for probe, effect in self._run_probes(probes):
                if effect.invalid_reason and self._runner.run_count < _MAX_RUNS:
                    self._run_probes([replace(probe, restriction=TYPICAL)])
            remaining_cuts = remaining_cuts[count:]

    def _probe_with_retries(self, probe: DataProbe) -> int:
        """Restrict `probe` until a run is comparable, and return the final restriction level."""
        effects = [effect for _, effect in self._run_probes([probe])]
        if not effects or not effects[0].invalid_reason or probe.restriction == TYPICAL:
            return probe.restriction
        tables = [table for file in self._runner.files for table in file.tables]
        has_zeros = any(
            (t.numbers[name][t.select_rows(probe)] == 0).any()
            for t in tables
            for name in t.measures
        )
        should_keep_zeros = (
            probe.restriction == OUT_OF_RANGE and has_zeros and not effects[0].failed
        )
        next_restriction = KEEP_ZEROS if should_keep_zeros else max(IN_RANGE, probe.restriction + 1)
        return self._probe_with_retries(replace(probe, restriction=next_restriction))

    def _run_probes(self, probes: list[DataProbe]) -> list[tuple[DataProbe, ProbeEffect]]:
        tables = [(file, table) for file in self._runner.files for table in file.tables]
        probes = [
            p for p in probes if any(file.compute_changes(table, p) for file, table in tables)
        ]
        runs = self._runner.run(probes)
        probe_effects = [
            (p, self._reference.measure_effect(r, p.cut)) for p, r in zip(probes, runs, strict=True)
        ]
        self._probe_effects += probe_effects
        return probe_effects

    def _is_reproducible(self, probe: DataProbe) -> bool:
        """Return whether `probe` changes the forecasts in two reruns, which excludes rare noise."""
        return all(self._reference.is_moved(effect) for _, effect in self._run_probes([probe] * 2))

    def _report_failed_controls(self, controls: dict[DataFile, ProbeEffect]) -> list[Finding]:
        """Return an inconclusive finding for each file whose positive control had no effect."""
        findings: list[Finding] = []
        unprobed_files = limitations.list_unprobed_files(self._reference)
        # A changed split also shows that the perturbed copy was read and used.
        effective_files = [
            f for f, e in controls.items() if e.changes or (e.invalid_reason and not e.failed)
        ]
        for file, effect in controls.items():
            is_read = str(file.path) in self._run.read - self._run.written
            if file in effective_files:
                continue
            if is_read and effective_files and not (unprobed_files or effect.invalid_reason):
                self._unused_files.append(file.name)
                continue
            result = effect.invalid_reason or "no forecast moved"
            evidence = (
                f"With other values before the origin, {result}. So the audit proves nothing."
            )
            advice = "Check that it reads this very file, and not a copy, a cache or a download."
            if unprobed_files:
                advice += f" It read {', '.join(unprobed_files[:5])}."
            findings.append(_build_inconclusive_finding(file.name, evidence, advice))
        return findings


def _build_undated_output_finding(first_cut: str) -> Finding:
    evidence = (
        f"The forecasts depend on the rows from {first_cut} on. But they have no dates, and "
        "nothing shows that those rows were held back."
    )
    advice = (
        "If it forecasts those rows, it leaks: give that date as --origin to find the line.\n"
        "If it forecasts beyond the data, audit a run that holds the last periods back."
    )
    return _build_inconclusive_finding(None, evidence, advice)


def _build_bypass_finding(file: DataFile) -> Finding:
    evidence = (
        f"A native library or another program read {file.name} itself, and not the perturbed "
        "copy, so no probe reached that data."
    )
    advice = "Open it by a relative path, or pass the library a file object from open()."
    return ScriptFinding("bypass", file.name, "", evidence, advice)


def _build_inconclusive_finding(source: str | None, evidence: str, advice: str) -> Finding:
    return ScriptFinding("inconclusive", source, "", evidence, advice)
