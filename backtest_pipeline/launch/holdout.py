"""Preconditions of a holdout evaluation. All are checked before any score is shown."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.levels import SERIES
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.horizon import compute_horizon_end
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.actuals import Actuals
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.holdout_mask import get_mask_start
from backtest_pipeline.launch.approval import Decision, find_holdout_evaluation, get_holdout_record
from backtest_pipeline.launch.gates import get_gate_series
from backtest_pipeline.launch.holdout_fingerprints import compute_holdout_fingerprints
from backtest_pipeline.launch.sibling_ledgers import iter_runs_on_same_data
from backtest_pipeline.models.hierarchy.structure import Hierarchy
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.runtime.dependencies import find_changed_inputs

HOLDOUT_UNUSED_MESSAGE = "The holdout is still unused."


def load_stored_decision(study: Study, model: str) -> Decision | None:
    """Return the holdout's decision on `model`, or None if the holdout is unused.

    Raise `InputError` if the pipeline differs from the one that was evaluated.
    """
    _validate_candidate(study, model)
    if (evaluation := find_holdout_evaluation(study)) is None:
        return None
    fingerprints = compute_holdout_fingerprints(study, model)
    changed = [
        part for part, recorded in evaluation.frozen.items() if fingerprints.get(part) != recorded
    ]
    if changed := changed or find_changed_inputs(evaluation.decision.inputs, study.directory):
        raise InputError(
            f"{study.format_config_location('holdout')}: this holdout has been used to test "
            f'"{evaluation.decision.model}" as it was then, and can test nothing else '
            f"(changed: {', '.join(changed)}). {_format_later_period_hint(evaluation.until)}"
        )
    return evaluation.decision


def _validate_candidate(study: Study, model: str) -> None:
    if study.holdout is None:
        raise InputError(
            f"{study.format_config_location()}: the study has no holdout. Add `holdout: {{from: "
            "DATE}`, with a period that no run has scored."
        )
    if model not in study.models:
        grid_candidates = [name for name in study.models if name.startswith(f"{model}:")]
        hint = (
            f" Name one of its grid's candidates, such as {grid_candidates[0]}."
            if grid_candidates
            else ""
        )
        hint = hint or suggest_closest(model, study.models)
        raise InputError(
            f'{study.format_config_location("models")}: there is no model "{model}".{hint}'
        )
    if model == study.baseline_model:
        raise InputError(f'"{model}" is the baseline. Name the model that should replace it.')


def list_holdout_origins(study: Study, now: pd.Timestamp) -> list[pd.Timestamp]:
    assert study.holdout
    start, end = study.holdout.get_start(study.timezone), study.holdout.get_end(study.timezone)
    # Include future origins, unless a live study leaves the holdout's end open.
    last = end or (now if study.origins.is_live else pd.Timestamp("2200-01-01", tz="UTC"))
    origins = [
        origin for origin in study.origins.list_until(last, study.timezone) if origin >= start
    ]
    if not origins:
        raise InputError(
            f"{study.format_config_location('holdout')}: no origin falls in the holdout yet."
        )
    return origins


def compute_scored_end(archive: Archive, origins: list[pd.Timestamp]) -> pd.Timestamp:
    """Return the end of the last period that `origins` forecast."""
    study, grid = archive.study, archive.grid
    return grid.get_start(compute_horizon_end(study, grid, origins[-1]))


def validate_holdout_unseen(study: Study, archive: Archive, origins: list[pd.Timestamp]) -> None:
    """Raise `InputError` if an earlier run or holdout scored a candidate on this period.

    Scores of the baseline alone are allowed, since no model was selected on them.
    """
    start, end = get_mask_start(study, archive.grid), compute_scored_end(archive, origins)
    baseline = build_identity(study, study.baseline_model)
    runs = [
        (ledger, run)
        for ledger, run in iter_runs_on_same_data(study, archive)
        if run.scored and run.list_candidates(baseline)
    ]
    overlapping_runs = [(ledger, run) for ledger, run in runs if run.has_scored_between(start, end)]
    evaluations = [event.spent for event in get_holdout_record(study).read() if event.spent]
    ends = [run.scored[1] for _, run in runs if run.scored] + [
        evaluation.until for evaluation in evaluations
    ]
    if any(
        pd.Timestamp(evaluation.start) < end and pd.Timestamp(evaluation.until) > start
        for evaluation in evaluations
    ):
        cause = "it overlaps a holdout that has been used"
    elif overlapping_runs:
        ledger, run = overlapping_runs[0]
        cause = f"the ledger {ledger} shows it as already scored, by run {run.id} on {run.at[:10]}"
    else:
        return
    raise InputError(
        f"{study.format_config_location('holdout')}: this period is no fair test: {cause}. "
        f"{_format_later_period_hint(max(ends, key=pd.Timestamp))}"
    )


def validate_actuals_final(
    study: Study, archive: Archive, origins: list[pd.Timestamp], now: pd.Timestamp
) -> None:
    """Raise `InputError` if any of `origins` has actuals that are provisional or still due."""
    actuals = Actuals(archive, now)

    def is_pending(origin: pd.Timestamp) -> bool:
        if origin > now:
            return True
        rows = Rows.from_snapshot(archive.get_snapshot(origin))
        return bool(np.any(actuals.is_provisional(rows) | actuals.is_pending(rows)))

    if first_pending := next(filter(is_pending, origins), None):
        earlier = origins[: origins.index(first_pending)]
        hint = f", or end it with `to: {earlier[-1].date()}`" if earlier else ""
        raise InputError(
            f"{study.format_config_location('holdout')}: actuals are provisional or still due from "
            f"the origin {format_origin(first_pending)} on. {HOLDOUT_UNUSED_MESSAGE} Wait for "
            f"them{hint}."
        )


def validate_gate_series(study: Study, archive: Archive) -> None:
    """Raise `InputError` if a gate names an unknown series.

    A misspelt name would fail its gate, and let the intended series into the canary.
    """
    for index, gate in enumerate(study.gates):
        groups = study.groups.values() if gate.each == "group" else ()
        gate_series = get_gate_series(study, gate) or {
            series for group in groups for series in group
        }
        for series in sorted(gate_series - set(archive.series)):
            raise InputError(
                f"{study.format_config_location('gates', index, 'metric')}: this gate covers "
                f'"{series}", but there is no such '
                f"series.{suggest_closest(series, archive.series)} {HOLDOUT_UNUSED_MESSAGE}"
            )


def validate_gate_sums(study: Study, archive: Archive, origin: pd.Timestamp) -> None:
    """Raise `InputError` if a gate names an unknown sum, which would fail and waste the holdout."""
    for index, gate in enumerate(study.gates):
        if set(gate.where.get("level", ())) - {SERIES} and "series" in gate.where:
            snapshot = archive.get_snapshot(origin)
            hierarchy = Hierarchy.from_snapshot(snapshot, snapshot.labels.present_series)
            valid_names = [*hierarchy.names[np.isin(hierarchy.levels, gate.where["level"])]]
            if SERIES in gate.where["level"]:
                valid_names += list(hierarchy.series)
            for name in sorted(set(gate.where["series"]) - set(valid_names)):
                raise InputError(
                    f"{study.format_config_location('gates', index, 'metric')}: this gate covers "
                    f'"{name}", but its level has no such sum.{suggest_closest(name, valid_names)} '
                    f"{HOLDOUT_UNUSED_MESSAGE}"
                )


def _format_later_period_hint(seen_until: str) -> str:
    day = pd.Timestamp(seen_until).tz_localize(None).ceil("D").date()
    return f"A later period is needed: a holdout from {day} or after."
