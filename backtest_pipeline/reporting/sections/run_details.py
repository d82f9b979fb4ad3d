"""How the backtest ran: its folds, its checks, and what failed."""

from collections import Counter, defaultdict
from typing import Any

import pandas as pd

from backtest_pipeline.formatting import format_count, format_metric_value, format_timestamp
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.blocks import (
    Block,
    Chart,
    Message,
    Section,
    TableBlock,
    Text,
    Tone,
)
from backtest_pipeline.reporting.report_data import COLOURS, GREY, ReportData
from backtest_pipeline.reporting.text.findings import CHECK_DESCRIPTIONS, FailureGroup

MAX_FOLDS = 60
MAX_MESSAGES = 100


def build_timeline_section(report: ReportData) -> Section | None:
    folds = report.result.folds
    if folds.empty:
        return None
    fitted = folds["model"][folds["train_start"].notna()].unique().tolist()
    preferred = [report.focus_model] if report.models else []
    model = next(
        iter([m for m in preferred if m in fitted] + fitted + preferred), folds["model"].iloc[0]
    )
    model_folds = folds[folds["model"] == model].sort_values("origin")
    step = -(-len(model_folds) // MAX_FOLDS)
    plotted_folds = model_folds.assign(number=range(1, len(model_folds) + 1)).iloc[::step]
    failed = plotted_folds["status"] != "ok"
    width = max(3, min(14, 190 // len(plotted_folds)))
    traces = [
        _build_window_trace("training", plotted_folds, "train", GREY, width),
        _build_window_trace("test", plotted_folds[~failed], "test", COLOURS[0], width),
        _build_window_trace("failed", plotted_folds[failed], "test", "#d9534a", width),
        {
            "name": "origin",
            "x": charts.to_json_values(plotted_folds["origin"]),
            "y": plotted_folds["number"].tolist(),
            "mode": "markers",
            "marker": {"symbol": "line-ns-open", "color": charts.TEXT_COLOUR, "size": width + 2},
        },
    ]
    yaxis = charts.build_titled_axis(
        "Origin number", autorange="reversed", showgrid=False, zeroline=False
    )
    layout = {
        "xaxis": {"type": "date", "showgrid": True},
        "yaxis": yaxis | {"dtick": 1 if len(model_folds) < 10 else None},
        "hovermode": "closest",
    }
    note = f"One origin in {step} is drawn." if step > 1 else ""
    height = min(420, 140 + 20 * len(plotted_folds))
    blocks: list[Block] = [
        Chart(
            f"What {model} learned from, and what it forecast", traces, layout, note, height=height
        )
    ]
    return Section("Training and test periods", blocks + _build_skipped_blocks(report))


def _build_window_trace(
    name: str, folds: pd.DataFrame, part: str, colour: str, width: int
) -> dict[str, Any]:
    folds = folds[folds[f"{part}_start"].notna()]
    starts, ends = (charts.to_json_values(folds[f"{part}_{end}"]) for end in ("start", "end"))
    return {
        "name": name,
        "x": [x for span in zip(starts, ends, strict=True) for x in (*span, None)],
        "y": [y for number in folds["number"].tolist() for y in (number, number, None)],
        "text": [f"{rows:,.0f} rows" for rows in folds[f"{part}_rows"] for _ in range(3)],
        # Markers, so that a window of one period shows.
        "mode": "lines+markers",
        "line": {"color": colour, "width": width},
        "marker": {"symbol": "line-ns-open", "size": width / 1.4},
    }


def _build_skipped_blocks(report: ReportData) -> list[Block]:
    origins = defaultdict(list)
    for origin, reason in report.result.skipped.items():
        origins[reason].append(origin)
    rows = [
        [
            skip_reason,
            f"{len(skipped_origins):,}",
            format_timestamp(min(skipped_origins)),
            format_timestamp(max(skipped_origins)),
        ]
        for skip_reason, skipped_origins in origins.items()
    ]
    headers = ["Reason", "Origins", "From", "To"]
    return [TableBlock("Skipped origins", headers, rows[:MAX_MESSAGES])] if rows else []


def build_problems_section(report: ReportData) -> Section | None:
    blocks = _build_message_blocks(
        [finding for finding in report.findings if not finding.warning] + report.failures, "bad"
    )
    if report.scored.failed:
        blocks.append(Text(" ".join(describe_partial_scores(report))))
    return Section("Problems", blocks) if blocks else None


def describe_partial_scores(report: ReportData) -> list[str]:
    """Compare each failed model with the best model, on the origins where it succeeded."""
    sentences, metric = [], report.metric
    for model in report.scored.failed[:MAX_MESSAGES]:
        errors = report.get_metrics_by("origin")["mae"][model]
        sentence = f"{model} has no overall score, and cannot win."
        if successful_origins := list(errors.index[errors.notna()]):
            table = report.scored.compute_table(
                where={"origin": successful_origins}, metrics=[metric]
            )
            scores = table.set_index("model")[metric]
            sentence += (
                f" At the {format_count(len(successful_origins), 'origin')} where it worked, it "
                f"was off by {format_metric_value(metric, scores[model])}"
            )
            sentence += "".join(
                f", and {m} by {format_metric_value(metric, scores[m])}" for m in report.models[:1]
            )
            sentence += "."
        sentences.append(sentence)
    return sentences


def build_warnings_section(report: ReportData) -> Section | None:
    findings = [finding for finding in report.findings if finding.warning]
    return Section("Warnings", _build_message_blocks(findings, "caution")) if findings else None


def _build_message_blocks(findings: list[FailureGroup], tone: Tone) -> list[Block]:
    blocks: list[Block] = [
        Message(finding.heading, finding.message, tone) for finding in findings[:MAX_MESSAGES]
    ]
    omitted_count = len(findings[MAX_MESSAGES:])
    if omitted_count:
        blocks.append(Text(f"And {omitted_count:,} more."))
    return blocks


def build_audit_section(report: ReportData) -> Section:
    result, blocks = report.result, list[Block]()
    outcomes = Counter((check.name, check.passed) for check in result.checks)
    rows = [
        [
            name,
            CHECK_DESCRIPTIONS.get(name, [""])[0],
            f"{outcomes[name, True]:,}",
            f"{outcomes[name, False]:,}",
        ]
        for name in dict.fromkeys(check.name for check in result.checks)
    ]
    if rows:
        blocks.append(
            TableBlock("", ["Check", "What it shows", "Passed", "Failed"], rows, words=(0, 1))
        )
    verdicts = [[model, verdict] for model, verdict in result.verdicts.items()]
    blocks.append(TableBlock("", ["Model", "Verdict"], verdicts, words=(0, 1)))
    sources = [
        [
            name,
            f"assumed: {source.declared_availability}"
            if source.declared_availability
            else "recorded on each row",
        ]
        for name, source in report.study.sources.items()
    ]
    note = "The audit holds the models to these times. It cannot tell whether they are true."
    blocks.append(TableBlock("", ["Source", "When it is known"], sources, note, words=(0, 1)))
    return Section("Audit", blocks)
