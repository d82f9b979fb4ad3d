"""Probe all sources at once, work around crashes, and find the sources that leak."""

from dataclasses import dataclass, replace
from typing import Any

from backtest_pipeline.auditing.experiment import Experiment, ProbePlan
from backtest_pipeline.auditing.isolation.isolated_call import CallResult
from backtest_pipeline.auditing.probes.definitions import Probe

Relaxation = tuple[str, str]  # a source, and one of `_RELAXATIONS`
# The ways to weaken a source's probe after a crash, the mildest first.
_RELAXATIONS = ("in_range", "new_keys", "new_versions", "everything")


@dataclass(frozen=True)
class ProbeRun:
    plan: ProbePlan
    outcome: CallResult


def probe_future(experiment: Experiment) -> tuple[list[ProbeRun], dict[str, str]]:
    """Return the probe runs that completed, and the error for each source that none could reach."""
    plans = {kind: _build_plan(experiment, kind) for kind in ("delete", "high", "blank", "low")}
    plans = {kind: plan for kind, plan in plans.items() if plan}
    # `low` runs last: if both `high` and `blank` crash, it starts relaxed.
    first_kinds = [kind for kind in plans if kind != "low"]
    first_outcomes = dict(
        zip(first_kinds, experiment.run([plans[kind] for kind in first_kinds]), strict=True)
    )
    probe_runs, error = [], ""
    relaxations_by_kind: dict[str, list[Relaxation]] = {"high": []}
    for kind, plan in plans.items():
        known_relaxations = [] if kind == "delete" else relaxations_by_kind["high"]
        if kind == "low" and "blank" in relaxations_by_kind:
            plan = _relax_plan(plan, [c for c in known_relaxations if c[1] != "everything"])
        outcome = first_outcomes[kind] if kind in first_outcomes else experiment.run([plan])[0]
        probe_run: ProbeRun | None = ProbeRun(plan, outcome)
        if outcome.error:
            error = outcome.error
            probe_run, relaxations_by_kind[kind] = _retry_with_relaxations(
                experiment, plan, error, known_relaxations
            )
        if probe_run:
            probe_runs.append(probe_run)
    reached = {name for probe_run in probe_runs for name in probe_run.plan}
    return probe_runs, {
        name: error for plan in plans.values() for name in plan if name not in reached
    }


def find_leaking_sources(
    experiment: Experiment, changed_runs: list[ProbeRun]
) -> dict[str, ProbeRun]:
    """Return a run showing the leak for each leaking source, preferably one that changes values."""
    runs_by_source: dict[str, ProbeRun] = {}
    for probe_run in sorted(
        changed_runs, key=lambda probe_run: next(iter(probe_run.plan.values())).kind == "delete"
    ):
        remaining_plan = {
            name: probe for name, probe in probe_run.plan.items() if name not in runs_by_source
        }
        while joint_run := _run_if_effective(experiment, remaining_plan, probe_run):
            single_plans = ({name: probe} for name, probe in remaining_plan.items())
            single_run = next(
                filter(
                    None,
                    (
                        _run_if_effective(experiment, single_plan, joint_run)
                        for single_plan in single_plans
                    ),
                ),
                None,
            )
            minimal_run = single_run or _find_minimal_plan(experiment, joint_run)
            runs_by_source |= dict.fromkeys(minimal_run.plan, minimal_run)
            remaining_plan = {
                name: probe for name, probe in remaining_plan.items() if name not in runs_by_source
            }
    return runs_by_source


def _run_if_effective(
    experiment: Experiment, plan: ProbePlan, completed_run: ProbeRun
) -> ProbeRun | None:
    """Return the run of `plan` if it changes the output. Reuse `completed_run` if it matches."""
    if not plan:
        return None
    probe_run = (
        completed_run if plan == completed_run.plan else ProbeRun(plan, experiment.run([plan])[0])
    )
    return probe_run if experiment.find_changes(probe_run.outcome) else None


def _find_minimal_plan(experiment: Experiment, probe_run: ProbeRun) -> ProbeRun:
    """Return a run with a minimal subset of the sources that change the output only together."""
    for name in list(probe_run.plan):
        smaller_plan = {other: probe for other, probe in probe_run.plan.items() if other != name}
        if len(smaller_plan) > 1:
            probe_run = _run_if_effective(experiment, smaller_plan, probe_run) or probe_run
    return probe_run


def _build_plan(experiment: Experiment, kind: str) -> ProbePlan:
    probe = Probe(kind)
    return {
        name: probe
        for name, source in experiment.sources.items()
        if source.select_rows(probe)[1].any()
    }


def _relax_plan(plan: ProbePlan, relaxations: list[Relaxation]) -> ProbePlan:
    relaxed_plan = dict(plan)
    for name, field_name in relaxations:
        if field_name == "everything":
            relaxed_plan.pop(name, None)
        elif name in relaxed_plan:
            changes: dict[str, Any] = {field_name: field_name == "in_range"}
            relaxed_plan[name] = replace(relaxed_plan[name], **changes)
    return relaxed_plan


def _retry_with_relaxations(
    experiment: Experiment, plan: ProbePlan, error: str, known_relaxations: list[Relaxation]
) -> tuple[ProbeRun | None, list[Relaxation]]:
    """Relax `plan` minimally, so that one source's validation cannot hide another's leak."""
    tried: list[ProbePlan] = [plan]

    def try_relaxations(relaxations: list[Relaxation]) -> ProbeRun | None:
        relaxed_plan = {
            name: probe
            for name, probe in _relax_plan(plan, relaxations).items()
            if experiment.sources[name].select_rows(probe)[1].any()
        }
        if not relaxed_plan or relaxed_plan in tried:
            return None
        tried.append(relaxed_plan)
        (outcome,) = experiment.run([relaxed_plan])
        return None if outcome.error else ProbeRun(relaxed_plan, outcome)

    if probe_run := try_relaxations(known_relaxations):
        return probe_run, known_relaxations
    suspects = sorted(plan, key=lambda name: not _is_named_in_error(experiment, name, error))
    is_deletion = plan[suspects[0]].kind == "delete"
    sequence = [
        (name, field_name) for field_name in _RELAXATIONS[3 * is_deletion : 3] for name in suspects
    ]
    steps = [sequence[: count + 1] for count in range(len(sequence))]
    steps += [[*sequence, (name, "everything")] for name in suspects]
    steps += [[*sequence, *((o, "everything") for o in suspects if o != name)] for name in suspects]
    for applied in steps:
        if probe_run := try_relaxations(applied):
            if len(applied) > 1 and (stronger_run := try_relaxations(applied[-1:])):
                return stronger_run, applied[-1:]
            for candidate in applied[:-1]:
                remaining = [relaxation for relaxation in applied if relaxation != candidate]
                if stronger_run := try_relaxations(remaining):
                    probe_run, applied = stronger_run, remaining
            return probe_run, applied
    return None, []


def _is_named_in_error(experiment: Experiment, name: str, error: str) -> bool:
    return any(str(word) in error for word in (name, *experiment.sources[name].columns))
