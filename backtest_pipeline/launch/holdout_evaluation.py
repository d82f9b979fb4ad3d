"""Evaluate the holdout: fingerprint, run with the audit on, and record before showing scores."""

from collections.abc import Mapping
from dataclasses import replace

from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.evaluation.scoring import compute_result
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.launch import holdout
from backtest_pipeline.launch.approval import HoldoutEvaluation, HoldoutEvent, get_holdout_record
from backtest_pipeline.launch.decision import make_decision
from backtest_pipeline.launch.holdout_fingerprints import compute_holdout_fingerprints
from backtest_pipeline.launch.ledger import build_ledger_entry, get_ledger
from backtest_pipeline.runtime.dependencies import find_changed_inputs


def evaluate_holdout(
    study: Study, model: str, tables: Mapping[str, SourceTable], cache: Cache, executor: Executor
) -> Result | None:
    """Return the holdout's result and decision, or None if a concurrent request evaluated it."""
    assert study.holdout
    record, fingerprints = get_holdout_record(study), compute_holdout_fingerprints(study, model)
    # Saved folds contain labels, which a crash would leave exposed.
    unlocked_study = study.remove_holdout().model_copy(update={"keep": False})
    models = [name for name in study.models if name in (model, study.baseline_model)]
    backtest = Backtest(unlocked_study, tables, models, cache=cache, executor=executor)
    archive, origins = backtest.archive, holdout.list_holdout_origins(study, backtest.now)
    holdout.validate_holdout_unseen(study, archive, origins)
    holdout.validate_actuals_final(study, archive, origins, backtest.now)
    holdout.validate_gate_series(study, archive)
    holdout.validate_gate_sums(study, archive, origins[-1])
    with record.lock():  # Held throughout, so that a second request waits and sees no score.
        if holdout.load_stored_decision(study, model):
            return None
        holdout.validate_holdout_unseen(study, archive, origins)
        scored_origins = [origin for origin in origins if origin in backtest.plan.origins]
        result = replace(compute_result(backtest, scored_origins), skipped={})
        decision = make_decision(result, model)
        if compute_holdout_fingerprints(study, model) != fingerprints or find_changed_inputs(
            decision.inputs, study.directory
        ):
            raise InputError(f"the model changed during the run. {holdout.HOLDOUT_UNUSED_MESSAGE}")
        evaluation = HoldoutEvaluation(
            start=study.holdout.get_start(study.timezone).isoformat(),
            until=holdout.compute_scored_end(archive, origins).isoformat(),
            frozen=fingerprints,
            data=archive.digest,
            decision=decision,
        )
        record.append(HoldoutEvent(spent=evaluation), indent=2)
    get_ledger(study).append(build_ledger_entry(result, archive, holdout=True))
    return replace(result, decision=decision)
