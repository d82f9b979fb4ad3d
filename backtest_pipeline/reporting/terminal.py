"""Print a result, or a table of metrics, in the terminal."""

import json
import re
import sys
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from backtest_pipeline import formatting
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.launch.approval import Decision
from backtest_pipeline.reporting import blocks
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.sections import launch, release
from backtest_pipeline.reporting.sections.cold_start import (
    build_cold_start_table,
    summarize_cold_start,
)
from backtest_pipeline.reporting.sections.ensembles import build_weights_table
from backtest_pipeline.reporting.sections.models import build_hindsight_table, build_models_table
from backtest_pipeline.reporting.sections.run_details import describe_partial_scores
from backtest_pipeline.reporting.sections.totals import build_levels_table, summarize_safety_stock
from backtest_pipeline.reporting.text import answers
from backtest_pipeline.reporting.text.findings import FailureGroup
from backtest_pipeline.reporting.text.launch_status import (
    get_decision_status,
    get_report_launch_status,
)

FORMATS = ("table", "csv", "json")
MAX_FAILURES = 10
_STYLES = {"good": "bold green", "caution": "bold yellow", "bad": "bold red", "plain": "bold"}


def print_result(result: Result, console: Console) -> None:
    report = ReportData(result)

    def print_line(line: str = "", style: str = "") -> None:
        console.print(_to_safe_text(line, style), soft_wrap=True)

    def print_failures(label: str, failures: list[FailureGroup], style: str) -> None:
        for failure in failures[:MAX_FAILURES]:
            print_line(f"\n{label} {failure.heading}", style)
            print_line("\n".join(f"  {line}" for line in failure.message.splitlines()))
        if len(failures) > MAX_FAILURES:
            print_line(f"... and {len(failures) - MAX_FAILURES:,} more, which the report lists.")

    trust = answers.build_trust_answer(report)
    origins = formatting.format_count(result.folds["origin"].nunique(), "origin")
    print_line(f"{result.study.name}, {origins}. Verdict: {result.verdict}", _STYLES[trust.tone])
    print_line(f"{trust.question} {trust.headline}")
    print_failures(
        "Problem:", [failure for failure in report.findings if not failure.warning], "red"
    )
    print_line()
    _print_full_width(_to_rich_table(build_models_table(report)), console)
    winner = answers.build_winner_answer(report)
    print_line(f"\nBest model: {winner.headline}", _STYLES[winner.tone])
    for line in winner.details:
        print_line(f"  {line}")
    _print_block(release_block := release.build_release_table(report), console, release.HEADING)
    if release_block.rows:
        print_line(release_block.note)
    _print_block(build_weights_table(report), console)
    _print_block(build_hindsight_table(report), console, "Hindsight")
    _print_block(levels := build_levels_table(report), console, "Totals")
    if levels.rows:
        print_line(levels.note)
    if stock_lines := summarize_safety_stock(report):
        print_line("\nSafety stock", "bold")
        print_line("\n".join(f"  {line}" for line in stock_lines))
    _print_block(build_cold_start_table(report), console, "Cold start")
    for line in summarize_cold_start(report):
        print_line(line)
    _print_block(launch.build_gates_table(report), console, launch.GATES_HEADING)
    if status := get_report_launch_status(report):
        print_line(
            f"\n{status.answer.question} {status.answer.headline}", _STYLES[status.answer.tone]
        )
        print_line("\n".join(f"  {line}" for line in status.answer.details))
    print_failures("Problem:", report.failures, "red")
    for line in describe_partial_scores(report)[:MAX_FAILURES]:
        print_line(line)
    print_failures(
        "Warning:", [failure for failure in report.findings if failure.warning], "yellow"
    )
    if caveats := answers.list_caveats(report):
        print_line("\n" + "\n".join(caveats))


def print_decision(study: Study, decision: Decision, console: Console) -> None:
    status = get_decision_status(study, decision)
    lines = list(status.answer.details)
    if decision.decision == "canary" and not status.inactive_reason:
        lines += [f"Stay on the baseline: {formatting.format_list(decision.held_back, 10)}."]
        lines += [f"May switch: {formatting.format_list(decision.canary_series, 10)}."]
    label = (
        f"{decision.decision}, no longer in force" if status.inactive_reason else decision.decision
    )
    console.print(
        _to_safe_text(f"Decision: {label}. {status.answer.headline}", "bold"), soft_wrap=True
    )
    console.print(_to_safe_text("\n".join(f"  {line}" for line in lines)), soft_wrap=True)
    for table in launch.build_decision_tables(decision):
        _print_block(table, console, table.title)


def _print_block(block: blocks.TableBlock, console: Console, heading: str = "") -> None:
    if block.rows:
        console.print(_to_safe_text(f"\n{heading}".rstrip("\n"), "bold"))
        _print_full_width(_to_rich_table(block), console)


def _to_rich_table(block: blocks.TableBlock) -> Table:
    table = _create_table(block.headers, {block.headers[index] for index in block.words})
    for index, row in enumerate(block.rows):
        table.add_row(
            *map(_to_safe_text, row), style="red" if block.tones.get(index) == "bad" else ""
        )
    return table


def print_table(frame: pd.DataFrame, format: str = "table", console: Console | None = None) -> None:
    """Print `frame`. Ratios are percentages in a table, and fractions in CSV and JSON."""
    if format not in FORMATS:
        raise InputError(f'there is no format "{format}". The choices are {", ".join(FORMATS)}.')
    if format == "table":
        left_aligned = set(frame.select_dtypes(exclude="number").columns)
        table = _create_table(list(frame.columns), left_aligned)
        for row in frame.itertuples(index=False):
            table.add_row(
                *(
                    _to_safe_text(_format_cell(*cell))
                    for cell in zip(frame.columns, row, strict=True)
                )
            )
        _print_full_width(table, console or Console())
        return
    file = console.file if console else sys.stdout
    frame = frame.replace([float("inf"), float("-inf")], float("nan"))
    serializable = (
        frame.astype(object).map(_to_serializable).astype(object).where(frame.notna(), None)
    )
    if format == "json":
        print(json.dumps(serializable.to_dict("records"), indent=2, ensure_ascii=False), file=file)
    else:
        cells = serializable.map(formatting.escape_formula).rename(
            columns=formatting.escape_formula
        )
        cells.to_csv(file, index=False, lineterminator="\n")


def _format_cell(column: str, value: Any) -> str:
    if isinstance(value, pd.Timestamp):
        return formatting.format_timestamp(value)
    return formatting.format_metric_value(column, value) if isinstance(value, float) else str(value)


def _to_serializable(value: Any) -> Any:
    return value.isoformat() if isinstance(value, pd.Timestamp) else value


def _create_table(headers: list[str], left_aligned: set[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(
            _to_safe_text(header), justify="left" if header in left_aligned else "right"
        )
    return table


def _print_full_width(table: Table, console: Console) -> None:
    """Print `table` at its natural width, since a narrow terminal would truncate digits."""
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False)


def _to_safe_text(text: str, style: str = "") -> Text:
    """Return `text` without markup, and with terminal control characters escaped."""
    return Text(re.sub(r"[\0-\t\v-\x1f\x7f-\x9f]", lambda c: repr(c[0])[1:-1], text), style)
