"""The holdout record: the decisions that were made, and the active one."""

import math
from collections.abc import Iterator
from typing import Literal

import pandas as pd
from pydantic import BaseModel

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.launch.journal import Journal, JournalEntry
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.storage.store import compute_fingerprint

Outcome = Literal["launch", "canary", "keep_baseline"]


class GateResult(BaseModel):
    name: str
    value: float | None  # with `each`, the worst; None if there is no finite value
    passed: bool
    rule: str = ""  # the metric, its limits and its slice, also where the study names the gate
    share: bool = False  # the value is a fraction, and is shown as a percentage
    reason: str = ""  # why it failed, where the value does not show it
    held_back: list[str] | None = None  # the series that it fails for; None if for the whole model


class Gain(BaseModel):
    """The share of the baseline's loss that is removed. A negative gain is a loss."""

    by_volume: float | None = None
    equal_weight: float | None = None


class Decision(BaseModel):
    """The outcome of a holdout evaluation of `model`, with its evidence."""

    decision: Outcome
    model: str
    canary_series: list[str] = []
    digest: str = ""  # of the evaluated pipeline
    inputs: dict[str, str] = {}  # the files and variables that it read
    baseline: str = ""
    reason: str = ""
    gates: list[GateResult] = []
    verdict: str = "clean"
    metric: str = "mae"
    gain: Gain = Gain()
    canary_gain: Gain | None = None  # with the other series on the baseline
    held_back: list[str] = []
    scores: dict[str, dict[str, float | None]] = {}
    assumptions: dict[str, str] = {}
    origins: list[str] = []
    every: str | None = None  # the origins' cadence
    edition: int = 0  # see `models.editions`


class HoldoutEvaluation(BaseModel):
    """One use of a holdout: its period, the fingerprints at that time, and the decision."""

    start: str  # the holdout's `from`
    until: str  # when the last period that it scored ends
    frozen: dict[str, str]
    data: str
    decision: Decision


class HoldoutEvent(JournalEntry):
    """A holdout evaluation (`spent`), or the rollback of the event with the id `undoes`."""

    spent: HoldoutEvaluation | None = None
    undoes: str | None = None


def get_holdout_record(study: Study) -> Journal[HoldoutEvent]:
    return Journal.from_study(study, "holdout", HoldoutEvent)


def get_active_decision(study: Study) -> Decision | None:
    """Return the latest decision that is not rolled back, or None."""
    active = _list_active_evaluations(get_holdout_record(study).read())
    return active[-1][1].decision if active else None


def is_still_approved(study: Study, decision: Decision) -> bool:
    """Return whether the model is unchanged since `decision`. Its origins may have shifted."""
    name = decision.model
    return name in study.models and any(
        build_identity(variant, name).is_unchanged(decision.digest, decision.inputs)
        for variant in (study, *_iter_prior_cadence_variants(study, decision))
    )


def _iter_prior_cadence_variants(study: Study, decision: Decision) -> Iterator[Study]:
    """Yield `study` with the holdout's origin cadence, if the spacing is about the same.

    Release 0.1.0 did not record the cadence, so it is then inferred from the first origin.
    """
    first_origins = map(pd.Timestamp, decision.origins[:1])
    inferred_cadences = [f"{first:{day} %H:%M}" for first in first_origins for day in ("%A", "day")]
    for every in [decision.every] if decision.every else inferred_cadences:
        prior_origins = study.origins.model_copy(update={"every": every})
        if study.origins.every and math.isclose(
            prior_origins.mean_interval_seconds, study.origins.mean_interval_seconds, rel_tol=0.1
        ):
            yield study.model_copy(update={"origins": prior_origins})


def compute_decision_id(decision: Decision) -> str:
    return compute_fingerprint(decision.decision, decision.digest, decision.origins)


def rollback_decision(study: Study) -> Decision | None:
    """Restore the decision before the current one, and return it. The holdout stays spent."""
    record = get_holdout_record(study)
    if not _list_active_evaluations(record.read()):
        raise InputError(
            f"{study.format_config_location()}: no decision is in force, so none can be rolled "
            "back."
        )
    with record.lock():
        for event_id, _ in _list_active_evaluations(record.read())[-1:]:
            record.append(HoldoutEvent(undoes=event_id), indent=2)
    return get_active_decision(study)


def find_holdout_evaluation(study: Study) -> HoldoutEvaluation | None:
    """Return the evaluation of the study's current holdout, or None if it is unused."""
    if study.holdout is None:
        return None
    entry = _index_first_evaluations(get_holdout_record(study).read()).get(
        study.holdout.get_start(study.timezone)
    )
    return entry[1] if entry else None


def get_locked_holdout_start(study: Study) -> pd.Timestamp | None:
    """Return the start of the study's holdout if it is unused, else None."""
    if study.holdout is None or find_holdout_evaluation(study):
        return None
    return study.holdout.get_start(study.timezone)


def _index_first_evaluations(
    events: list[HoldoutEvent],
) -> dict[pd.Timestamp, tuple[str, HoldoutEvaluation]]:
    """Return (event id, evaluation) by holdout start.

    If two merged branches both used one holdout, only the first evaluation counts.
    """
    evaluations: dict[pd.Timestamp, tuple[str, HoldoutEvaluation]] = {}
    for event in events:
        if event.spent:
            evaluations.setdefault(pd.Timestamp(event.spent.start), (event.id, event.spent))
    return evaluations


def _list_active_evaluations(events: list[HoldoutEvent]) -> list[tuple[str, HoldoutEvaluation]]:
    rolled_back_ids = {event.undoes for event in events}
    return [
        entry
        for entry in _index_first_evaluations(events).values()
        if entry[0] not in rolled_back_ids
    ]
