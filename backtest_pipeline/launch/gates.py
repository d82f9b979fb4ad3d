"""Gates: the limits that a model must meet, applied to a result."""

import math
from functools import partial

import numpy as np
import pandas as pd

from backtest_pipeline.config.launch import Gate
from backtest_pipeline.config.levels import SERIES
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.evaluation.slicing.levels import (
    SUM_SLICES,
    find_sum_slice_error,
    list_sum_slice_values,
)
from backtest_pipeline.evaluation.slicing.scored_rows import BOOLEAN_SLICES, SLICES, ScoredRows
from backtest_pipeline.launch.approval import GateResult
from backtest_pipeline.launch.ledger import to_finite_or_none
from backtest_pipeline.metrics import RATIOS, SIGNED, divide_or_nan

_SERIES_SLICES = ("series", "group")


def get_gates(study: Study) -> tuple[Gate, ...]:
    """Return the study's gates, by default one: beat the baseline on the ranking metric."""
    return study.gates or (Gate(metric=study.ranking_metric, relative=True, below=1),)


def format_gate_rule(gate: Gate) -> str:
    """Return text such as "mae at most 105% of the baseline's for each series"."""
    limits = {"at least": gate.at_least, "at most": gate.at_most, "below": gate.below}
    limit_texts = [
        f"{operator} {100 * limit:,.10g}%" if _is_ratio_gate(gate) else f"{operator} {limit:,.10g}"
        for operator, limit in limits.items()
        if limit is not None
    ]
    parts = [gate.metric, " and ".join(limit_texts)]
    if gate.relative:
        parts.append("of the baseline's")
    if gate.each:
        parts.append(f"for each {gate.each}")
    slices = [f"{name} is {' or '.join(values)}" for name, values in gate.where.items()]
    if slices:
        parts.append(f"where {' and '.join(slices)}")
    return " ".join(parts)


def _is_ratio_gate(gate: Gate) -> bool:
    return gate.relative or gate.metric in RATIOS


def validate_gate_slices(study: Study) -> None:
    """Raise `InputError` if a gate names an invalid slice.

    Runs before any fit, so it cannot check a source's column, which needs the rows.
    """
    slices = [name for name in SLICES if name != "model"]
    for index, gate in enumerate(study.gates):
        location = study.format_config_location("gates", index, "metric")
        for name in filter(None, [*gate.where, gate.each]):
            if name not in slices and "." not in name:
                hint = suggest_closest(name, slices) or f" The choices are {', '.join(slices)}."
                raise InputError(f'{location}: there is no slice "{name}".{hint}')
            if name in BOOLEAN_SLICES and {v.lower() for v in gate.where.get(name, ())} - {
                "true",
                "false",
            }:
                raise InputError(f"{location}: `{name}` is true or false.")
        if message := find_sum_slice_error(study, [gate.each] if gate.each else [], gate.where):
            raise InputError(f"{location}: {message}")
        for name in (name for name in SUM_SLICES if len(gate.where.get(name, ())) > 1):
            if name != gate.each:
                raise InputError(
                    f"{location}: a gate takes one `{name}`, or several with `each: {name}`."
                )


def _is_level_gate(gate: Gate) -> bool:
    """Return whether the gate's `series` name sums, in which case no series can be held back."""
    return gate.each == "level" or gate.where.get("level", (SERIES,)) != (SERIES,)


def get_gate_series(study: Study, gate: Gate) -> set[str] | None:
    """Return the series that `gate` is restricted to, or None if it is unrestricted."""
    if _is_level_gate(gate):
        return None
    series_sets = [set(gate.where["series"])] if "series" in gate.where else []
    if "group" in gate.where:
        series_sets.append(
            {series for group in gate.where["group"] for series in study.groups[group]}
        )
    return set.intersection(*series_sets) if series_sets else None


def apply_gates(result: Result, scored: ScoredRows | None = None) -> dict[str, list[GateResult]]:
    """Return the result of each gate for each model except the baseline."""
    study, scored = result.study, scored or result.select_scored_rows()
    models = [name for name in result.verdicts if name != study.baseline_model]
    disqualifications = {name: _describe_disqualification(result, name) for name in result.verdicts}
    gate_results: dict[str, list[GateResult]] = {name: [] for name in models}
    for gate in get_gates(study) if models else ():
        metric_values = _compute_gate_values(scored, gate)
        for name in models:
            outcome = _evaluate_gate(study, gate, metric_values.get(name))
            if reason := disqualifications[name] or (
                disqualifications[study.baseline_model] if gate.relative else ""
            ):
                update = {"passed": False, "reason": reason, "held_back": None}
                outcome = outcome.model_copy(update=update)
            gate_results[name].append(outcome)
    return gate_results


def _describe_disqualification(result: Result, model: str) -> str:
    """Return the reason that `model` fails every gate, or "" if there is none."""
    if (verdict := result.verdicts[model]) == "unaudited":
        return "the leak audit was off"
    if verdict != "clean":
        return f"{model} did not pass the leak audit ({verdict})"
    failed = result.folds["status"][result.folds["model"] == model] != "ok"
    return f"{model} failed at {failed.sum():,} of {len(failed):,} origins" if failed.any() else ""


def _compute_gate_values(scored: ScoredRows, gate: Gate) -> pd.DataFrame:
    """Return the gate's metric, with a column for each model and a row for each slice."""
    table = scored.compute_table(gate.each or "model", gate.where, [gate.metric])
    table["slice"] = table[gate.each].astype(str) if gate.each else ""
    metric_values = table.pivot(index="slice", columns="model", values=gate.metric).astype(float)
    if not gate.relative:
        return metric_values
    if scored.study.baseline_model not in metric_values:
        return pd.DataFrame()
    return normalize_by_baseline(
        metric_values.abs() if gate.metric in SIGNED else metric_values, scored.study.baseline_model
    )


def normalize_by_baseline(metric_values: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Divide each column by the `baseline` column. 0 / 0 is 1, and any other x / 0 is infinite."""
    baseline_values = metric_values[[baseline]].to_numpy()
    zero_division_values = np.where(metric_values == 0, 1, metric_values * math.inf)
    return pd.DataFrame(
        np.where(
            baseline_values == 0,
            zero_division_values,
            divide_or_nan(metric_values.to_numpy(), baseline_values),
        ),
        metric_values.index,
        metric_values.columns,
    )


def _evaluate_gate(study: Study, gate: Gate, values: pd.Series | None) -> GateResult:
    rule, gate_series = format_gate_rule(gate), get_gate_series(study, gate)
    make_result = partial(GateResult, name=gate.name or rule, rule=rule, share=_is_ratio_gate(gate))
    if values is None or values.empty:
        return make_result(value=None, passed=False, reason="nothing was scored there")
    if gate.each == "series" and gate_series:
        values = values.reindex(sorted(gate_series))
    elif gate.each == "group":
        values = values.reindex(list(gate.where.get("group", study.groups)))
    elif gate.each in SUM_SLICES:  # an unscored level must fail
        values = values.reindex(
            list(gate.where.get(gate.each, list_sum_slice_values(study)[gate.each]))
        )
    upper_limit = min(
        (limit for limit in (gate.at_most, gate.below) if limit is not None), default=math.inf
    )
    lower_limit = -math.inf if gate.at_least is None else gate.at_least
    is_within_limits = values.between(lower_limit, upper_limit) & (values != gate.below)
    # NaN fails and counts as the worst value. Otherwise the worst has the smallest margin.
    worst = np.fmin(upper_limit - values, values - lower_limit).fillna(-math.inf).idxmin()
    outcome = make_result(
        value=to_finite_or_none(values[worst]), passed=bool(is_within_limits.all())
    )
    if outcome.passed:
        return outcome
    failing = list(values.index[~is_within_limits])
    if gate.each:
        outcome.reason = f"fails for {len(failing):,} of {len(values):,}, most of all for {worst}"
    if np.isnan(values[worst]):
        outcome.reason = f"no figure{f' for {worst}' if gate.each else ''}"
    if gate.each == "group":
        failing = [series for group in failing for series in study.groups[group]]
    if (gate.each in _SERIES_SLICES or gate_series) and not _is_level_gate(gate):
        outcome.held_back = sorted(
            set(failing if gate.each in _SERIES_SLICES else gate_series or ())
        )
    return outcome
