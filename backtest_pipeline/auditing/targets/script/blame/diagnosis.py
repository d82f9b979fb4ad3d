"""Attribute a script's leak to columns and lines, and build findings with advice."""

from dataclasses import replace

import numpy as np

from backtest_pipeline.auditing.diagnosis import describe_changes, summarize_changes
from backtest_pipeline.auditing.targets.script.blame.faulty_line import find_faulty_line
from backtest_pipeline.auditing.targets.script.blame.leak_kinds import LeakKind
from backtest_pipeline.auditing.targets.script.blame.trials import FaultLocator
from backtest_pipeline.auditing.targets.script.data.dates import format_time
from backtest_pipeline.auditing.targets.script.data.probes import DataProbe
from backtest_pipeline.auditing.targets.script.forecasts.comparison import ProbeEffect, ReferenceRun
from backtest_pipeline.auditing.targets.script.result import ScriptFinding

_MIN_HISTORY_SHARE = 0.1  # as a share of the periods
_MAX_GROUPS = 12  # of columns; each costs a run
_SAME_PERIOD_KINDS = (LeakKind.SAME_PERIOD, LeakKind.PICKED, LeakKind.PREDICTED)
_HORIZON_DEPENDENT_KINDS = (
    LeakKind.LAGGED,
    LeakKind.WINDOW,
    LeakKind.PICKED,
    LeakKind.PREDICTED,
    None,
)


def diagnose_script(
    reference: ReferenceRun, moved: list[tuple[DataProbe, ProbeEffect]], is_rolling: bool
) -> list[ScriptFinding]:
    """Return a finding per faulty line. `moved` holds the probes that changed a forecast."""
    probe, effect = min(moved, key=lambda pair: min(pair[1].times, default=pair[0].cut))
    columns = _find_leaking_columns(reference, probe)
    probe = replace(probe, columns=frozenset(columns))
    files, names = (list(dict.fromkeys(values)) for values in zip(*columns, strict=True))
    # The magnitude is meaningless, since the probe's values are extreme.
    changes = [replace(change, largest=np.inf) for change in effect.changes]
    evidence = (
        f"Changing {', '.join(names[:8])} in {', '.join(files)} from {format_time(probe.cut)} on "
        f"{describe_changes(changes)}."
    )
    finding = ScriptFinding(
        "leak",
        files[0],
        format_time(probe.cut),
        evidence,
        "",
        tuple(names),
        **summarize_changes(changes),
    )
    locator, time_columns = (
        FaultLocator(reference, probe),
        {file.time for file in reference.runner.files},
    )
    lines = [find_faulty_line(fault, locator, time_columns) for fault in locator.faults]
    alternatives = _suggest_other_schedules(
        reference, effect, lines[0].leak_kind if lines else None, is_rolling
    )
    if not lines:
        return [replace(finding, advice="\n".join(["No one line could be blamed.", *alternatives]))]
    first, *others = (
        replace(finding, evidence=line.cause, place=line.location, statement=line.text)
        for line in lines
    )
    hint = lines[0].leak_kind.advice
    if lines[0].leak_kind in _SAME_PERIOD_KINDS and len(_list_measures(reference)) > 1:
        hint += f" If it is known ahead, as a plan is, pass --known {names[0]}."
    advice = "\n".join([hint, *alternatives])
    first = replace(first, evidence=f"{first.evidence}\n{evidence}", advice=advice)
    return [first, *others]  # only the first has the changes and the advice


def _list_measures(reference: ReferenceRun) -> list[tuple[str, str]]:
    return [(file.name, name) for file in reference.runner.files for name in file.measures]


def _find_leaking_columns(reference: ReferenceRun, probe: DataProbe) -> list[tuple[str, str]]:
    columns = _list_measures(reference)
    size = -(-len(columns) // _MAX_GROUPS)
    groups = [columns[start : start + size] for start in range(0, len(columns), size)]
    if len(groups) == 1:
        return columns
    runs = reference.runner.run([replace(probe, columns=frozenset(group)) for group in groups])
    moving = [reference.is_moved(reference.measure_effect(run, probe.cut)) for run in runs]
    leaking_columns = [
        c for group, moves in zip(groups, moving, strict=True) if moves for c in group
    ]
    return leaking_columns or columns  # the groups may leak only in combination


def _suggest_other_schedules(
    reference: ReferenceRun, effect: ProbeEffect, leak_kind: LeakKind | None, is_rolling: bool
) -> list[str]:
    """Return hints on the `--origin` or `--rolling` under which the backtest would be valid."""
    dates = reference.dates
    periods = np.unique(dates.times[dates.is_forecast])
    if not is_rolling and (dates.periods < periods[0]).mean() < _MIN_HISTORY_SHARE:
        return ["The output covers the history too. If those rows are no forecasts, give --origin."]
    valid_step_count = int((periods < effect.times.min()).sum()) if len(effect.times) else 0
    if is_rolling or not valid_step_count or leak_kind not in _HORIZON_DEPENDENT_KINDS:
        return []
    steps, option = (
        ("one step", "")
        if valid_step_count == 1
        else (f"{valid_step_count} steps", f" {valid_step_count}")
    )
    return [
        f"The backtest is valid {steps} ahead only: that far, the forecasts held. "
        f"If that is what it is meant to score, pass --rolling{option}."
    ]
