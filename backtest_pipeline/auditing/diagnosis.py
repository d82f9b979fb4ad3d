"""Narrow a leak down to rows and columns."""

from dataclasses import replace
from typing import Any

import numpy as np

from backtest_pipeline.auditing.causes import (
    POSITIONAL_SPLIT_ADVICE,
    describe_likely_cause,
    detect_positional_split,
)
from backtest_pipeline.auditing.comparison import Change
from backtest_pipeline.auditing.experiment import Experiment
from backtest_pipeline.auditing.findings import Finding
from backtest_pipeline.auditing.probe_search import ProbeRun
from backtest_pipeline.auditing.probes.synthetic_rows import ROW_KINDS

_MAX_COLUMN_GROUPS = 24  # each costs a run
_ROW_DESCRIPTIONS = {
    "at_origin": "published exactly at the origin",
    "later_versions": "that revise a known value after the origin",
    "future_periods": "first published after the origin",
    "new_series": "of series that appear after the origin",
}


def diagnose_leak(experiment: Experiment, name: str, probe_run: ProbeRun) -> Finding:
    """Return the finding for the source `name`, whose probe in `probe_run` changed the output."""
    positional_split = detect_positional_split(experiment, name, probe_run)
    probe_run = positional_split or probe_run
    source, probe = experiment.sources[name], probe_run.plan[name]
    narrowed = {kind: replace(probe, rows=kind) for kind in ROW_KINDS}
    counts = {kind: int(source.select_rows(narrowed[kind])[1].sum()) for kind in ROW_KINDS}
    present = [kind for kind in ROW_KINDS if counts[kind]]
    outcomes = experiment.run([{**probe_run.plan, name: narrowed[kind]} for kind in present])
    leaking_outcomes = {
        k: o for k, o in zip(present, outcomes, strict=True) if experiment.find_changes(o)
    }
    kinds = list(leaking_outcomes) or present
    reported_outcome = (
        leaking_outcomes[kinds[0]] if len(leaking_outcomes) == 1 else probe_run.outcome
    )
    columns = () if positional_split else _find_leaking_columns(experiment, name, probe_run)
    changes = experiment.find_changes(reported_outcome)

    verb = "Deleting" if probe.kind == "delete" else "Changing" if columns else "Adding"
    rows = _ROW_DESCRIPTIONS[kinds[0]] if len(kinds) == 1 else "not known at the origin"
    count = sum(counts[kind] for kind in kinds)
    evidence = (
        f"{verb} {count:,} row{'' if count == 1 else 's'} {rows} {describe_changes(changes)}."
    )
    if partners := [other for other in probe_run.plan if other != name]:
        evidence += f" It takes the same change to {', '.join(partners)} as well."
    if len(kinds) > 1:
        evidence += f"\nRows: those {'; those '.join(_ROW_DESCRIPTIONS[kind] for kind in kinds)}."
    if columns:
        advice = f"Column{'s' if len(columns) > 1 else ''}: {', '.join(columns)}. "
    else:
        advice = "Their values do not matter, only that they exist." + (
            "\n" if positional_split else " "
        )
    advice += (
        POSITIONAL_SPLIT_ADVICE
        if positional_split
        else describe_likely_cause(experiment, name, probe_run, kinds, present, columns)
    )
    return Finding(
        "leak",
        name,
        experiment.origin_label,
        evidence,
        advice,
        columns,
        tuple(kinds),
        **summarize_changes(changes),
    )


def summarize_changes(changes: list[Change]) -> dict[str, Any]:
    """Return the fields of a `Finding` that quantify `changes`."""
    widest_change = max(changes, key=lambda change: change.moved)
    sizes = [change.largest for change in changes if np.isfinite(change.largest)]
    return {
        "entries": tuple(dict.fromkeys(change.entry for change in changes if change.entry)),
        "moved": widest_change.moved,
        "total": widest_change.total,
        "largest": max(sizes, default=None),
    }


def describe_changes(changes: list[Change]) -> str:
    """Return a predicate, such as "moved 24 of 720 forecasts (largest: 311.4)"."""
    summary = summarize_changes(changes)
    entries = summary["entries"]
    has_names = entries not in ((), ("forecast",))
    noun = f"values in {', '.join(entries[:8])}" if has_names else "forecasts"
    if any(change.reshaped for change in changes):
        return f"changed which {noun} there are"
    largest = "" if summary["largest"] is None else f" (largest: {summary['largest']:,.6g})"
    return f"moved {summary['moved']:,} of {summary['total']:,} {noun}{largest}"


def _find_leaking_columns(
    experiment: Experiment, name: str, probe_run: ProbeRun
) -> tuple[str, ...]:
    """Return the columns whose values affect the output, beyond the presence of their rows."""
    probe, columns = probe_run.plan[name], experiment.sources[name].columns
    if probe.kind == "delete":
        return ()
    size = -(-len(columns) // _MAX_COLUMN_GROUPS) or 1
    groups = [tuple(columns[start : start + size]) for start in range(0, len(columns), size)]
    plans = [{**probe_run.plan, name: replace(probe, columns=group)} for group in [(), *groups]]
    rows_only, *outcomes = experiment.run(plans)
    reference = None if rows_only.error else rows_only
    leaking_groups = [
        g for g, o in zip(groups, outcomes, strict=True) if experiment.find_changes(o, reference)
    ]
    if not leaking_groups and experiment.find_changes(probe_run.outcome, reference):
        leaking_groups = groups  # only together
    return tuple(str(column) for group in leaking_groups for column in group)
