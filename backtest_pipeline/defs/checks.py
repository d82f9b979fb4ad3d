"""Convert the stages' check results to Dagster's, with one result per origin."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import dagster as dg
import pandas as pd
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)

from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.reporting.text.findings import CHECK_DESCRIPTIONS

AUDIT_CHECKS = ("no_leakage", "positive_control")
BLOCKING_CHECKS = {"schema", "known_before_origin"}


def build_check_specs(
    asset: dg.AssetKey, names: Sequence[str], partitions: dg.PartitionsDefinition | None = None
) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            name,
            asset=asset,
            description=CHECK_DESCRIPTIONS[name][0],
            blocking=name in BLOCKING_CHECKS,
            partitions_def=partitions,
        )
        for name in names
    ]


def iter_check_results(
    context: dg.AssetExecutionContext,
    checks: Sequence[CheckResult],
    skipped: Collection[pd.Timestamp] = (),
) -> Iterator[Any]:
    """Yield the Dagster events for `checks`. Call it after yielding the asset's output.

    A check with no origin applies to every origin not in `skipped`. Dagster shows a check without a
    result as skipped, and in a run over a range a plain result leaves every partition skipped. So
    each partition gets its own evaluation, and a final result sets the overall status.
    """
    keys = list(context.partition_keys) if context.assets_def.partitions_def else []
    targets = _fetch_materializations(context, keys) if len(keys) > 1 else {}
    checks, skipped_keys = (
        [*checks, *_build_unaudited_warnings(checks)],
        set(map(format_origin_key, skipped)),
    )
    for output, spec in sorted(context.assets_def.check_specs_by_output_name.items()):
        if spec.key not in context.selected_asset_check_keys:
            continue
        matching = [check for check in checks if check.name == spec.name]
        by_key: dict[str | None, list[CheckResult]] = {}
        for check in matching:
            by_key.setdefault(check.origin and format_origin_key(check.origin), []).append(check)
        for key, target in targets.items():
            if partition_checks := by_key.get(key, []) + (
                [] if key in skipped_keys else by_key.get(None, [])
            ):
                yield dg.AssetCheckEvaluation(
                    spec.asset_key,
                    spec.name,
                    partition=key,
                    blocking=spec.blocking,
                    target_materialization_data=target,
                    **_summarize_checks(partition_checks),
                )
        if matching:
            yield dg.AssetCheckResult(
                asset_key=spec.asset_key, check_name=spec.name, **_summarize_checks(matching)
            )
        else:
            yield dg.Output(None, output)


def _build_unaudited_warnings(checks: Sequence[CheckResult]) -> list[CheckResult]:
    """Return audit warnings for models without a forecast, so the audit does not show as passed."""
    audited = {(check.model, check.origin) for check in checks if check.name in AUDIT_CHECKS}
    message = "Not audited, since it gave no forecast. See the check `complete`."
    return [
        CheckResult(name, False, message, check.origin, check.model, warning=True)
        for check in checks
        if check.name == "complete" and (check.model, check.origin) not in audited
        for name in AUDIT_CHECKS
    ]


def _summarize_checks(checks: Sequence[CheckResult]) -> dict[str, Any]:
    failed = [check for check in checks if not check.passed]
    has_only_warnings = all(check.warning for check in failed or checks)
    # Report each model and source once, at its first origin, since a range repeats failures.
    first_checks = {(check.model, check.source): check for check in reversed(failed or checks)}
    lines = [
        f"{check.model or check.source}: {check.message}"
        if check.model or check.source
        else check.message
        for check in reversed(first_checks.values())
        if check.message
    ]
    metadata = (
        {"finding" if failed else "detail": to_text_metadata("\n\n".join(lines))} if lines else {}
    )
    for key in ("model", "source"):
        if names := sorted({getattr(check, key) for check in failed} - {None}):
            metadata[key] = to_text_metadata(", ".join(names))
    return {
        "passed": not failed,
        "severity": dg.AssetCheckSeverity.WARN
        if has_only_warnings
        else dg.AssetCheckSeverity.ERROR,
        "metadata": metadata,
    }


def to_text_metadata(value: str) -> dg.MetadataValue:
    """Return `value` as plain text, so that user-defined names are never rendered as Markdown."""
    return dg.MetadataValue.text(value)


def _fetch_materializations(
    context: dg.AssetExecutionContext, keys: list[str]
) -> Mapping[str, Any]:
    """Return this run's materialization of each partition in `keys`."""
    materializations: dict[str, Any] = {}
    cursor, has_more = None, True
    while has_more and len(materializations) < len(keys):
        page = context.instance.fetch_materializations(
            context.asset_key, min(len(keys), 1000), cursor
        )
        cursor, has_more = page.cursor, page.has_more
        for record in page.records:
            if record.run_id == context.run.run_id:
                materializations[str(record.partition_key)] = (
                    AssetCheckEvaluationTargetMaterializationData(
                        storage_id=record.storage_id,
                        run_id=record.run_id,
                        timestamp=record.timestamp,
                    )
                )
    return {key: materializations[key] for key in keys}
