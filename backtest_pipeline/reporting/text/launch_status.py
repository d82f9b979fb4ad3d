"""The current launch status. It depends only on the holdout record and the study, not on a run."""

from dataclasses import dataclass

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.formatting import format_count, format_date, format_date_range
from backtest_pipeline.launch.approval import (
    Decision,
    compute_decision_id,
    get_active_decision,
    get_holdout_record,
    get_locked_holdout_start,
    is_still_approved,
)
from backtest_pipeline.reporting.blocks import Answer, Tone
from backtest_pipeline.reporting.report_data import ReportData

QUESTION = "May it launch?"
_TONES: dict[str, Tone] = {"launch": "good", "canary": "caution", "keep_baseline": "bad"}


@dataclass(frozen=True)
class LaunchStatus:
    answer: Answer
    decision: Decision | None = None  # the decision whose metrics to show
    inactive_reason: str = ""  # empty while that decision is active


def get_report_launch_status(report: ReportData) -> LaunchStatus | None:
    """Return the launch status, or None for a study without a decision or gate results."""
    if status := get_study_launch_status(report.study):
        return status
    candidates = [model for model in report.models if model in report.gates]
    if not candidates:
        return None
    gates = report.gates[candidates[0]]
    passed = f"{sum(gate.passed for gate in gates)} of {format_count(len(gates), 'gate')}"
    details = [
        f"So far, {candidates[0]} passes {passed}: the limits that a model must meet to launch.",
        _describe_locked_holdout(report.study)
        or "A decision needs a holdout: a period that is kept unseen for one final test.",
    ]
    return LaunchStatus(Answer(QUESTION, "Not decided yet.", [" ".join(details)]))


def get_study_launch_status(study: Study) -> LaunchStatus | None:
    """Return the launch status, or None if no decision has been made."""
    if decision := get_active_decision(study):
        return get_decision_status(study, decision)
    if not (decisions := _list_decisions(study)):
        return None
    return LaunchStatus(_build_inactive_answer(study, decisions[-1], "was rolled back"))


def get_holdout_launch_status(study: Study, requested_id: str | None) -> LaunchStatus:
    """Return the status of the decision with `requested_id`, or of the latest if that is None."""
    decisions = [
        decision
        for decision in _list_decisions(study)
        if requested_id in (None, compute_decision_id(decision))
    ]
    return (
        get_decision_status(study, decisions[-1])
        if decisions
        else build_missing_decision_status(study)
    )


def build_missing_decision_status(study: Study) -> LaunchStatus:
    headline = "No. The study's record no longer holds this decision."
    return LaunchStatus(Answer(QUESTION, headline, [_describe_active_model(study)], "bad"))


def get_decision_status(study: Study, decision: Decision) -> LaunchStatus:
    if decision != get_active_decision(study):
        events = get_holdout_record(study).read()
        event_ids = {
            event.id for event in events if event.spent and event.spent.decision == decision
        }
        is_rolled_back = any(event.undoes in event_ids for event in events)
        outcome = "was rolled back" if is_rolled_back else "has given way to another"
        return LaunchStatus(
            _build_inactive_answer(study, decision, outcome), decision, f"This decision {outcome}."
        )
    if _has_changed(study, decision):
        change_notice = f"{decision.model} has changed since it was approved."
        hint = (
            f"The baseline, {study.baseline_model}, is used in its place. Undo the change, or test "
            "the new version on a later holdout."
        )
        answer = Answer(QUESTION, f"Not as it stands. {change_notice}", [hint], "bad")
        return LaunchStatus(
            answer, decision, f"{change_notice} These figures are of the old version."
        )
    details = [
        f"{decision.reason} {describe_holdout_test(decision)}",
        *filter(None, [_describe_locked_holdout(study)]),
    ]
    answer = Answer(QUESTION, _format_headline(decision), details, _TONES[decision.decision])
    return LaunchStatus(answer, decision)


def describe_holdout_test(decision: Decision) -> str:
    return (
        f"It was tested once, on a period that no backtest had seen (the holdout): "
        f"{format_count(len(decision.origins), 'origin')}, {format_date_range(decision.origins)}."
    )


def _format_headline(decision: Decision) -> str:
    model, baseline, canary_count = decision.model, decision.baseline, len(decision.canary_series)
    return {
        "launch": f"Launch {model}.",
        "canary": (
            f"In part: use {model} in {format_count(canary_count, 'series')} (a canary), and keep "
            f"{baseline} in the rest."
        ),
        "keep_baseline": f"Keep the baseline, {baseline}. {model} may not launch.",
    }[decision.decision]


def _build_inactive_answer(study: Study, decision: Decision, outcome: str) -> Answer:
    details = [_describe_active_model(study), *filter(None, [_describe_locked_holdout(study)])]
    return Answer(QUESTION, f"The decision on {decision.model} {outcome}.", details, "caution")


def _describe_active_model(study: Study) -> str:
    decision = get_active_decision(study)
    if decision is None or decision.decision == "keep_baseline" or _has_changed(study, decision):
        return f"The baseline, {study.baseline_model}, is in use."
    scope = (
        f" in {format_count(len(decision.canary_series), 'series')}"
        if decision.decision == "canary"
        else ""
    )
    return (
        f"{decision.model} is in use{scope}, as decided on the holdout of "
        f"{format_date_range(decision.origins)}."
    )


def _has_changed(study: Study, decision: Decision) -> bool:
    try:
        return decision.decision != "keep_baseline" and not is_still_approved(study, decision)
    except InputError, OSError:  # Missing model code must not block a rollback.
        return True


def _describe_locked_holdout(study: Study) -> str | None:
    if (start := get_locked_holdout_start(study)) is None:
        return None
    return (
        f"The period from {format_date(start)} on is kept unseen for one final test, which "
        "`backtest holdout` runs."
    )


def _list_decisions(study: Study) -> list[Decision]:
    return [event.spent.decision for event in get_holdout_record(study).read() if event.spent]
