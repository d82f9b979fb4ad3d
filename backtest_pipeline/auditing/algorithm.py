"""Test whether a forecast depends on data that was not known at its origin."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from backtest_pipeline.auditing.comparison import compute_mean_absolute_error
from backtest_pipeline.auditing.diagnosis import describe_changes, diagnose_leak, summarize_changes
from backtest_pipeline.auditing.experiment import Experiment, ForecasterError
from backtest_pipeline.auditing.findings import (
    PASS_AS_SOURCE_ADVICE,
    UNMOVED_EVIDENCE,
    AuditResult,
    Finding,
    find_bypass,
)
from backtest_pipeline.auditing.isolation.access_log import FileAccessPolicy
from backtest_pipeline.auditing.isolation.captured_tables import with_perturbed_captured_tables
from backtest_pipeline.auditing.isolation.isolated_call import ForecastFunction
from backtest_pipeline.auditing.isolation.polars_threads import select_polars_safe_start_method
from backtest_pipeline.auditing.noise import SEED_ADVICE
from backtest_pipeline.auditing.probe_search import ProbeRun, find_leaking_sources, probe_future
from backtest_pipeline.auditing.probes.definitions import (
    Probe,
    ProbedSource,
    build_source_structure,
)
from backtest_pipeline.auditing.unseen_reads import add_unseen_reads
from backtest_pipeline.errors import InputError, suggest_closest

__all__ = ["AuditResult", "ForecasterError", "audit"]

DEFAULT_TIMEOUT = 1800.0


def audit(
    forecaster: ForecastFunction,
    sources: Mapping[str, pd.DataFrame],
    origin: pd.Timestamp | str,
    keys: Mapping[str, Sequence[str]] | None = None,
    *,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    isolate: bool = True,
    unrevised: Collection[str] = (),
    controls: Collection[str] | None = None,
    actuals: Any = None,
    allow_files: Iterable[str | Path] = (),
) -> AuditResult:
    """Change what was not known at the origin, rerun `forecaster(sources, origin)` and compare.

    Args:
        sources: frames with every version of every row, and an `available_at` column.
        keys: per source, the columns that identify a record. Guessed where not given.
        timeout: seconds that one isolated call may take.
        isolate: call in a fresh process and watch its files. Turn it off only for a forecaster
            that keeps no state and does not modify its input.
        unrevised: sources whose `available_at` follows from the keys, so a record has one version.
        controls: the sources that get a positive control; all by default.
        actuals: the observed values, shaped like the output, to measure a leak's effect.
        allow_files: files and directories that the forecaster may read, such as a fixed calendar.
    """
    origin, keys = parse_origin(origin), keys or {}
    _validate_source_names(sources, keys=keys, unrevised=unrevised, controls=controls or ())
    structures = {
        name: build_source_structure(name, frame, _to_list(keys.get(name)), origin)
        for name, frame in sources.items()
    }
    probed = {
        name: ProbedSource(name, structure, origin, unrevised=name in unrevised, seed=seed)
        for name, structure in structures.items()
    }
    policy = FileAccessPolicy(
        allowed_paths=tuple(map(Path, allow_files)), sources=tuple(structures.values())
    )
    with select_polars_safe_start_method(forecaster) if isolate else nullcontext():
        experiment = Experiment(forecaster, probed, origin, timeout, isolate, policy)
        return run_audit(experiment, controls, actuals)


def run_audit(
    experiment: Experiment, controls: Collection[str] | None, actuals: Any
) -> AuditResult:
    """Run the probes and the positive controls of `experiment`, and return the findings."""
    sources = experiment.sources
    probe_runs, unreached = probe_future(experiment)
    findings = _find_leaks(experiment, probe_runs, actuals)
    findings += _find_nondeterminism(experiment, probe_runs, has_leaks=bool(findings))
    controlled = [name for name in sources if controls is None or name in controls]
    used = _run_positive_controls(
        experiment, controlled, had_crashes=experiment.runs > 1 + len(probe_runs)
    )
    if experiment.isolate and not any(finding.verdict == "leak" for finding in findings):
        findings += _find_captured_data(experiment)
    access_log = experiment.access_log
    if access_log.unwatched and not (findings or access_log.data_files):
        access_log = add_unseen_reads(experiment)
    findings += find_bypass(access_log, experiment.origin_label)
    findings += [_make_crash_finding(experiment, name, error) for name, error in unreached.items()]
    if not used and not findings:
        findings.append(_make_unmoved_finding(experiment))
    unused = set(sources) - set(used) - {finding.source for finding in findings}
    return AuditResult(
        findings,
        experiment.runs,
        sorted(used),
        sorted(unused),
        experiment.output,
        access_log,
        bool(experiment.captured_tables),
        sorted(access_log.unwatched),
    )


def _find_leaks(experiment: Experiment, probe_runs: list[ProbeRun], actuals: Any) -> list[Finding]:
    changed_runs = [
        probe_run for probe_run in probe_runs if experiment.find_changes(probe_run.outcome)
    ]
    if not any(experiment.is_change_reproducible(probe_run.plan) for probe_run in changed_runs):
        return []
    runs_by_source = find_leaking_sources(experiment, changed_runs)
    findings = [
        diagnose_leak(experiment, name, runs_by_source[name]) for name in sorted(runs_by_source)
    ]
    if actuals is None:
        return findings
    (leak_free,) = experiment.run([dict.fromkeys(runs_by_source, Probe("delete"))])
    errors = {
        "error_with_leak": compute_mean_absolute_error(experiment.output, actuals),
        "error_without_leak": None
        if leak_free.error
        else compute_mean_absolute_error(leak_free.output, actuals),
    }
    return [replace(finding, **errors) for finding in findings]  # type: ignore[arg-type]


def _find_nondeterminism(
    experiment: Experiment, probe_runs: list[ProbeRun], has_leaks: bool
) -> list[Finding]:
    """A probe that leaves the output unchanged already shows that the forecaster is repeatable."""
    outcomes = [probe_run.outcome for probe_run in probe_runs] or experiment.run([{}])
    differing = [outcome for outcome in outcomes if experiment.has_different_output(outcome)]
    if not differing or (has_leaks and not experiment.noise):
        return []
    changes = experiment.noise or experiment.find_changes(differing[0])
    return [
        Finding(
            "nondeterministic",
            None,
            experiment.origin_label,
            f"Running it again on the same input {describe_changes(changes)}.",
            SEED_ADVICE,
            **summarize_changes(changes),
        )
    ]


def _run_positive_controls(
    experiment: Experiment, names: list[str], had_crashes: bool
) -> list[str]:
    """Return the sources among `names` whose known values change the output."""

    def select_used(sources: list[str], kind: str) -> list[str]:
        outcomes = experiment.run([{name: Probe(kind)} for name in sources])
        return [
            name
            for name, outcome in zip(sources, outcomes, strict=True)
            if (
                _is_any_column_used(experiment, name)
                if outcome.error and kind == "mirrored"
                else experiment.has_responded(outcome)
            )
        ]

    used: list[str] = []
    remaining = names
    # To offset the runs spent on crashes, the sources that are probably unused share one run.
    if had_crashes and len(names) > 2:
        used, remaining = select_used(names[:1], "mirrored"), names[1:]
        (shared,) = experiment.run([dict.fromkeys(remaining, Probe("mirrored"))])
        remaining = remaining if shared.error or experiment.has_responded(shared) else []
    used += select_used(remaining, "mirrored")
    # A forecaster may respond only to extreme values, or only count rows.
    return used or select_used(names, "raised") or select_used(names, "thinned")


def _is_any_column_used(experiment: Experiment, name: str) -> bool:
    """Perturb one column at a time, for a forecaster whose validation rejects the full control."""
    probes = (Probe("mirrored", columns=(column,)) for column in experiment.sources[name].columns)
    return any(experiment.has_responded(experiment.run([{name: probe}])[0]) for probe in probes)


def _find_captured_data(experiment: Experiment) -> list[Finding]:
    if not (names := experiment.captured_tables):
        return []
    perturbed_forecaster = with_perturbed_captured_tables(
        experiment.forecaster, list(experiment.sources.values())
    )
    changes = experiment.find_changes(experiment.run([{}], perturbed_forecaster)[0])
    if not changes or not experiment.is_change_reproducible({}, perturbed_forecaster):
        return []
    evidence = (
        f"It holds data that was loaded before the call ({', '.join(names)}). "
        f"Changing the future rows of that data {describe_changes(changes)}."
    )
    return [
        Finding(
            "bypass",
            None,
            experiment.origin_label,
            evidence,
            PASS_AS_SOURCE_ADVICE,
            **summarize_changes(changes),
        )
    ]


def _make_crash_finding(experiment: Experiment, name: str, error: str) -> Finding:
    evidence = f"Under every change to this source's future rows, the forecaster {error}."
    advice = "Cut the source at the origin before anything else reads it."
    return Finding("inconclusive", name, experiment.origin_label, evidence, advice)


def _make_unmoved_finding(experiment: Experiment) -> Finding:
    advice = "Check that it reads the sources that it is given, and that they have known rows."
    return Finding("inconclusive", None, experiment.origin_label, UNMOVED_EVIDENCE, advice)


def parse_origin(origin: pd.Timestamp | str) -> pd.Timestamp:
    parsed = pd.to_datetime(origin, errors="coerce")
    if not isinstance(parsed, pd.Timestamp):
        raise InputError(f'The origin "{origin}" is not a time. Write it as "2026-03-02 06:00".')
    return parsed


def _to_list(columns: Sequence[str] | None) -> list[str] | None:
    return None if columns is None else [columns] if isinstance(columns, str) else list(columns)


def _validate_source_names(sources: Mapping[str, pd.DataFrame], **arguments: Iterable[str]) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise InputError('Pass the sources as a dict of frames: {"trips": frame}.')
    for argument, names in arguments.items():
        for name in names:
            if name not in sources:
                raise InputError(
                    f'`{argument}` names "{name}", which is not among the sources '
                    f"({', '.join(sources)}).{suggest_closest(name, sources)}"
                )
