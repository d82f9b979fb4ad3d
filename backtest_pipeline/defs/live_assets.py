"""The assets `issued` and `monitoring`, which only a live study has."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from backtest_pipeline.defs import checks, metadata
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.serving.issued import IssueStore
from backtest_pipeline.serving.publishing import ISSUE_CHECKS
from backtest_pipeline.storage.store import compute_fingerprint, read_json, write_json


def build_live_assets(study_context: StudyContext) -> list[dg.AssetsDefinition]:
    # `issued` runs first and reads the sources itself, so that no other step's failure blocks it.
    priority_tags = {"dagster/priority": "1"}

    @study_context.define_asset(
        ["issued"], ISSUE_CHECKS, op_tags=priority_tags, output_required=False
    )
    def issued(context: dg.AssetExecutionContext) -> Iterator[Any]:
        """What is published: the approved model's forecast if it passes, or the baseline's."""
        run = study_context.get_run(context)
        assert run.store
        try:
            new_issues, issue_results = run.issue_forecasts(), run.get_issue_checks()
        except InputError as error:
            if run.study.target_source not in run.source_loader.read_errors:
                raise
            # The source's own asset fails the run.
            not_issued = CheckResult(
                "as_decided", False, f"Nothing was issued by this run. {error}"
            )
            yield from checks.iter_check_results(context, [not_issued])
            return
        run.live_checks += issue_results
        yield dg.Output(
            None, metadata=metadata.build_issue_metadata(IssueStore(run.store), new_issues)
        )
        yield from checks.iter_check_results(context, issue_results)

    @study_context.define_asset(
        ["monitoring"], deps=[issued.key, study_context.build_asset_key("scores")]
    )
    def monitoring(context: dg.AssetExecutionContext) -> Iterator[Any]:
        """The issued forecasts on settled actuals, beside the backtest's range."""
        yield from _iter_changed_scores(study_context, context)
        yield dg.Output(
            None,
            metadata=metadata.build_monitoring_metadata(study_context.get_run(context).monitoring),
        )

    return [issued, monitoring]


def _iter_changed_scores(
    study_context: StudyContext, context: dg.AssetExecutionContext
) -> Iterator[dg.AssetObservation]:
    """Yield the new scores of earlier origins whose actuals have arrived or been revised."""
    run = study_context.get_run(context)
    assert run.store
    file = run.store.root / "scores_shown.json"
    by_key = metadata.build_score_metadata(run.compute_scores(run.backtest.plan.origins))
    previous_fingerprints = read_json(file, ignore_damage=True) or {}
    fingerprints = {key: compute_fingerprint(scores) for key, scores in by_key.items()}
    for key, scores in by_key.items():
        if previous_fingerprints.get(key, fingerprints[key]) != fingerprints[key]:
            yield dg.AssetObservation(
                study_context.build_asset_key("scores"), partition=key, metadata=scores
            )
    write_json(file, fingerprints)
