"""Build the metadata that each materialization shows in the UI."""

import math
from collections import Counter
from typing import Any

import dagster as dg
import pandas as pd

from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.engine.backtest import OriginForecasts
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.monitoring.backtest_range import ALL_HORIZONS
from backtest_pipeline.monitoring.monitor import MonitoringResult
from backtest_pipeline.reporting.thumbnails import render_key_charts
from backtest_pipeline.run import Run
from backtest_pipeline.serving.issued import Issue, IssueStore

Metadata = dict[str, Any]

_DISPLAYED_METRICS = ("mae", "wape", "bias", "coverage")


def build_source_metadata(table: SourceTable, snapshot: str) -> Metadata:
    columns = [dg.TableColumn(str(name), str(dtype)) for name, dtype in table.frame.dtypes.items()]
    return {
        "dagster/row_count": len(table.frame),
        "dagster/column_schema": dg.TableSchema(columns),
        "snapshot": snapshot,
        "newest version": str(table.frame[AVAILABLE_AT].max()),
    }


def build_forecast_metadata(forecasts: OriginForecasts) -> Metadata:
    metadata: Metadata = {"rows a model": len(forecasts.context.rows)}
    for name, model in forecasts.models.items():
        audit, trained_on = forecasts.audits[name], model.prediction.trained_on
        metadata[f"{name}: verdict"] = audit.verdict if audit else "unaudited"
        metadata[f"{name}: seconds"] = round(model.prediction.seconds, 3)
        metadata[f"{name}: reused"] = name in forecasts.reused
        if trained_on:
            metadata[f"{name}: training rows"] = trained_on.rows
        if model.error:
            metadata[f"{name}: error"] = model.error
    return metadata


def build_score_metadata(result: Result) -> dict[str, Metadata]:
    """Return the metadata of `result` by partition key."""
    by_key: dict[str, Metadata] = {
        format_origin_key(origin): {"rows scored": 0} for origin in result.folds["origin"]
    }
    failed = {(fold["model"], fold["origin"]): fold["error"] for fold in result.failed_folds}
    for (model, origin), error in failed.items():
        by_key[format_origin_key(origin)] |= _build_unscored_metadata(model, error)
    for row in _compute_displayed_metrics(result, ["model", "origin"]).to_dict("records"):
        if (row["model"], row["origin"]) not in failed:
            metric_metadata = _build_metric_metadata(row["model"], row)
            by_key[format_origin_key(row["origin"])] |= {
                "rows scored": row["rows"]
            } | metric_metadata
    return by_key


def build_report_metadata(run: Run, result: Result) -> Metadata:
    assert run.store
    overall = _compute_displayed_metrics(result, ["model"])
    metadata: Metadata = {"verdict": result.verdict, "origins": result.folds["origin"].nunique()}
    metadata["best model"] = next(iter(result.rank_models(overall)), "none")
    metadata["report"] = dg.MetadataValue.path(run.store.out / "report.html")
    failed = Counter(fold["model"] for fold in result.failed_folds)
    for row in overall.to_dict("records"):
        model = row["model"]
        reason = f"It failed at {failed[model]} of {metadata['origins']} origins."
        metadata |= (
            _build_unscored_metadata(model, reason)
            if model in failed
            else _build_metric_metadata(model, row)
        )
    return metadata | build_chart_metadata(result)


def build_issue_metadata(issued: IssueStore, new_issues: list[Issue]) -> Metadata:
    metadata: Metadata = {
        "issued by this run": ", ".join(issue.key for issue in new_issues) or "nothing"
    }
    for issue in map(issued.read_issue, issued.list_keys()[-1:]):
        metadata |= {
            "file": dg.MetadataValue.path(issued.get_public_path(issue.key)),
            "decision": issue.decision or "none yet",
            "series by model": issue.models,
            "late": issue.late,
            "stale sources": ", ".join(issue.stale) or "none",
            "silent series, left out": ", ".join(issue.left_out) or "none",
        }
    return metadata


def build_monitoring_metadata(monitoring: MonitoringResult) -> Metadata:
    table = monitoring.table
    latest = table[table["horizon"] == ALL_HORIZONS].drop_duplicates("measure", keep="last")
    values = {row["measure"]: float(row["value"]) for row in latest.to_dict("records")}
    return {"finding": monitoring.finding, "origins scored": table["origin"].nunique()} | values


def build_chart_metadata(result: Result) -> Metadata:
    return {title: dg.MetadataValue.md(chart) for title, chart in render_key_charts(result).items()}


def _compute_displayed_metrics(result: Result, by: list[str]) -> pd.DataFrame:
    """Return only the displayed and ranking metrics, since each costs a pass over all rows."""
    scored, requested = (
        result.select_scored_rows(),
        (*_DISPLAYED_METRICS, result.study.ranking_metric),
    )
    return scored.compute_table(
        by, metrics=[name for name in scored.metric_names if name in requested]
    )


def _build_unscored_metadata(model: str, reason: str) -> Metadata:
    """Return `reason` instead of scores: a failed model's rows hold the baseline's forecast."""
    return {f"{model}: not scored": reason}


def _build_metric_metadata(model: str, metrics: dict[str, Any]) -> Metadata:
    displayed = {name: metrics.get(name) for name in _DISPLAYED_METRICS}
    return {
        f"{model}: {metric_name}": float(value)
        for metric_name, value in displayed.items()
        if value is not None and math.isfinite(value)
    }
