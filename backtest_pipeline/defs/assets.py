"""raw/<source> -> features -> forecasts -> scores -> report, for one study.

The data itself travels through the study's store and not through an IO manager. Each asset reuses
what is unchanged there and redoes the rest, so an asset that is materialized alone is still right.
"""

from collections.abc import Iterator
from typing import Any

import dagster as dg
import pandas as pd

from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.defs import checks, metadata
from backtest_pipeline.defs.live_assets import build_live_assets
from backtest_pipeline.defs.partitions import get_origins_by_key, register_partitions
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.checks import (
    build_forecast_checks,
    build_known_before_origin_check,
)
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.monitoring.data_checks import check_freshness, check_revisions

Context = dg.AssetExecutionContext


def build_assets(study_context: StudyContext) -> list[dg.AssetsDefinition]:
    source_assets = [
        _build_source_asset(study_context, name) for name in study_context.study.sources
    ]
    source_keys = [asset.key for asset in source_assets]

    @study_context.define_partitioned_asset(
        "features", source_keys, ["known_before_origin", "fresh"]
    )
    def features(context: Context) -> Iterator[Any]:
        """Each origin's feature rows, from what was known before it."""
        run = study_context.get_run(context)
        reports = run.backtest.build_feature_reports(
            _select_planned_origins(study_context, context)
        )
        yield _build_output(
            context, {format_origin_key(report.origin): report.statistics for report in reports}
        )
        # Check freshness inside a locked holdout too, since the serving model publishes there.
        fresh = check_freshness(run.source_loader, _get_partition_origins(study_context, context))
        yield from checks.iter_check_results(
            context, [*map(build_known_before_origin_check, reports), *fresh]
        )

    audits = checks.AUDIT_CHECKS if study_context.audit else ()

    @study_context.define_partitioned_asset(
        "forecasts", [features.key, *source_keys], [*audits, "complete"]
    )
    def forecasts(context: Context) -> Iterator[Any]:
        """Every model's forecast and intervals, with the audit's verdict."""
        origin_forecasts = study_context.get_run(context).compute_forecasts(
            _select_planned_origins(study_context, context)
        )
        yield _build_output(
            context,
            {
                format_origin_key(forecasts_at_origin.origin): metadata.build_forecast_metadata(
                    forecasts_at_origin
                )
                for forecasts_at_origin in origin_forecasts
            },
        )
        yield from checks.iter_check_results(
            context,
            [
                check
                for forecasts_at_origin in origin_forecasts
                for check in build_forecast_checks(forecasts_at_origin)
            ],
        )

    is_live = study_context.study.origins.is_live
    score_checks = ["not_too_good", "within_backtest_range"] if is_live else ["not_too_good"]

    @study_context.define_partitioned_asset("scores", [forecasts.key, *source_keys], score_checks)
    def scores(context: Context) -> Iterator[Any]:
        """Each forecast beside what happened. A model that leaks gets no scores."""
        run, origins = (
            study_context.get_run(context),
            _select_planned_origins(study_context, context),
        )
        # Score every origin of a live study once: monitoring needs them all, and each result adds a
        # ledger entry.
        result = (
            run.compute_scores(run.backtest.plan.origins if is_live else origins)
            if origins
            else None
        )
        all_metadata = metadata.build_score_metadata(result) if result else {}
        by_key = {key: all_metadata[key] for key in map(format_origin_key, origins)}
        if result and len(origins) > 1:
            by_key[format_origin_key(origins[-1])] |= metadata.build_chart_metadata(result)
        yield _build_output(context, by_key)
        monitoring_checks = (
            run.monitoring.to_checks(_get_partition_origins(study_context, context)[-1])
            if is_live
            else []
        )
        run.live_checks += monitoring_checks
        score_results = [*(result.checks if result else []), *monitoring_checks]
        yield from checks.iter_check_results(context, score_results, run.backtest.plan.skipped)

    @study_context.define_asset(["report"], deps=[scores.key])
    def report(context: Context) -> Iterator[Any]:
        """forecasts.parquet, summary.json and report.html."""
        run = study_context.get_run(context)
        result = run.build_report()
        if study_context.study.origins.last:  # new data may have moved the origins
            register_partitions(context.instance, run.study, study_context.partitions)
        yield dg.Output(None, metadata=metadata.build_report_metadata(run, result))

    return [
        *source_assets,
        features,
        forecasts,
        scores,
        report,
        *(build_live_assets(study_context) if is_live else []),
    ]


def _build_source_asset(study_context: StudyContext, name: str) -> dg.AssetsDefinition:
    has_stated_availability = (
        study_context.study.origins.is_live
        and study_context.study.sources[name].assumption is not None
    )

    @study_context.define_asset(
        ["raw", name],
        check_names=["schema", "not_revised"] if has_stated_availability else ["schema"],
    )
    def raw(context: Context) -> Iterator[Any]:
        """Every version of the source's rows, as loaded."""
        source_loader = study_context.get_run(context).source_loader
        # Loading validates the schema, and raises if the source fails it.
        try:
            source_loader.read_source(name)
        except InputError as error:
            finding = {"finding": checks.to_text_metadata(str(error))}
            yield dg.AssetCheckResult(check_name="schema", passed=False, metadata=finding)
            raise
        yield dg.Output(
            None, metadata=metadata.build_source_metadata(*source_loader.record_source(name))
        )
        yield from checks.iter_check_results(
            context, [CheckResult("schema", True), check_revisions(source_loader, name)]
        )

    return raw


def _get_partition_origins(study_context: StudyContext, context: Context) -> list[pd.Timestamp]:
    if study_context.study.origins.last:  # Skip partitions that are no longer among the last N.
        by_key = get_origins_by_key(study_context.get_run(context).backtest.study)
        return [by_key[key] for key in context.partition_keys if key in by_key]
    by_key = get_origins_by_key(study_context.study)
    if unknown := [key for key in context.partition_keys if key not in by_key]:
        raise InputError(f"{unknown[0]} is not one of the study's origins, or has not come yet.")
    return [by_key[key] for key in context.partition_keys]


def _select_planned_origins(study_context: StudyContext, context: Context) -> list[pd.Timestamp]:
    """Return the run's origins that the plan does not skip. Add metadata to the others."""
    plan, origins = (
        study_context.get_run(context).backtest.plan,
        _get_partition_origins(study_context, context),
    )
    for origin in plan.skipped.keys() & origins:
        context.add_asset_metadata(
            {"skipped": plan.skipped[origin]}, partition_key=format_origin_key(origin)
        )
    return [origin for origin in origins if origin not in plan.skipped]


def _build_output(context: Context, by_key: dict[str, Any]) -> dg.Output:
    for key, partition_metadata in by_key.items():
        context.add_asset_metadata(partition_metadata, partition_key=key)
    return dg.Output(None)
