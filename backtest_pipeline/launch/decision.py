"""Derive the decision (launch, canary or keep_baseline) from the gate results."""

from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.evaluation.comparison import compute_skill, sum_losses
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.launch.approval import Decision, Gain, GateResult, Outcome
from backtest_pipeline.launch.gates import apply_gates, normalize_by_baseline
from backtest_pipeline.launch.ledger import compute_overall_scores, to_finite_or_none
from backtest_pipeline.models.editions import get_edition
from backtest_pipeline.models.identity import build_identity


def make_decision(result: Result, model: str) -> Decision:
    study, scored = result.study, result.select_scored_rows()
    baseline, metric = study.baseline_model, study.ranking_metric
    gates = apply_gates(result, scored)[model]
    held_back = sorted({series for gate in gates for series in gate.held_back or ()})
    gain, canary_gain, canary_series = Gain(), Gain(), []
    if {model, baseline} <= set(scored.models):
        by_series = sum_losses(scored, "series")
        model_losses, baseline_losses = by_series[model], by_series[baseline]
        canary_series = [series for series in by_series.index if series not in held_back]
        gain = _compute_gain(metric, model_losses, baseline_losses)
        canary_gain = _compute_gain(
            metric,
            model_losses.where(model_losses.index.isin(canary_series), baseline_losses),
            baseline_losses,
        )
    outcome, reason = _choose_outcome(gates, gain, canary_gain)
    is_canary = outcome == "canary"
    return Decision(
        decision=outcome,
        model=model,
        canary_series=canary_series if is_canary else [],
        digest=build_identity(study, model).digest,
        inputs=result.inputs.get(model, {}),
        baseline=baseline,
        reason=reason,
        gates=gates,
        verdict=result.verdicts[model],
        metric=metric,
        gain=gain,
        canary_gain=canary_gain if is_canary else None,
        held_back=held_back if is_canary else [],
        scores=compute_overall_scores(scored),
        assumptions=result.assumptions,
        origins=[origin.isoformat() for origin in result.folds["origin"].unique()],
        every=study.origins.every,
        edition=get_edition(),
    )


def serialize_decision(decision: Decision | None) -> dict[str, Any]:
    """Return the content of decision.json. Without a `decision`, it is keep_baseline."""
    if decision:
        return decision.model_dump(mode="json")
    reason = "No decision is in force."
    return {"decision": "keep_baseline", "reason": reason, "gates": [], "canary_series": []}


def _choose_outcome(gates: list[GateResult], gain: Gain, canary_gain: Gain) -> tuple[Outcome, str]:
    failed = [gate for gate in gates if not gate.passed]
    if not failed:
        return "launch", "It passes every gate."
    if model_wide_failures := [gate for gate in failed if gate.held_back is None]:
        detail = f" ({model_wide_failures[0].reason})" if model_wide_failures[0].reason else ""
        return "keep_baseline", f'It fails the gate "{model_wide_failures[0].name}"{detail}.'
    series_failure = f'some series fail the gate "{failed[0].name}"'
    if (gain.by_volume or 0) <= 0:
        return "keep_baseline", f"It does not beat the baseline overall, and {series_failure}."
    if (canary_gain.by_volume or 0) <= 0:
        return (
            "keep_baseline",
            f"It beats the baseline overall, but {series_failure}, and the rest gain nothing.",
        )
    return "canary", f"It beats the baseline overall, but {series_failure}."


def _compute_gain(metric: str, model_losses: pd.Series, baseline_losses: pd.Series) -> Gain:
    loss_ratios = normalize_by_baseline(
        pd.DataFrame({"own": model_losses, "base": baseline_losses}), "base"
    )["own"].to_numpy()
    # A series with zero baseline loss has an infinite ratio, which would dominate the mean.
    series_skills = compute_skill(metric, loss_ratios[np.isfinite(loss_ratios)])
    return Gain(
        by_volume=to_finite_or_none(
            compute_skill(metric, model_losses.sum() / baseline_losses.sum())
        )
        if baseline_losses.any()
        else None,
        equal_weight=to_finite_or_none(series_skills.mean()) if len(series_skills) else None,
    )
