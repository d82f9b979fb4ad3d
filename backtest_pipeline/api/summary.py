"""A result in a few lines, as text and as HTML."""

from dataclasses import dataclass
from html import escape

from backtest_pipeline import formatting
from backtest_pipeline.errors import escape_control_characters
from backtest_pipeline.reporting.blocks import TableBlock
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.sections.models import build_models_table
from backtest_pipeline.reporting.text import answers

_MAX_MODELS = 20
_MAX_FINDINGS = 5


@dataclass(frozen=True)
class ResultSummary:
    heading: str
    table: TableBlock
    conclusions: list[str]
    findings: list[str]  # of several lines each
    notes: list[str]

    @classmethod
    def from_report(cls, report: ReportData, notes: list[str]) -> ResultSummary:
        result, study = report.result, report.study
        extent = [
            formatting.format_count(result.forecasts["series"].nunique(), "series"),
            formatting.format_count(result.folds["origin"].nunique(), "origin"),
            f"horizon {study.model_dump(include={'horizon'})['horizon']}",
        ]
        origin_range = dict.fromkeys(
            map(formatting.format_timestamp, result.folds["origin"].agg(["min", "max"]))
        )
        table, trust = build_models_table(report), answers.build_trust_answer(report)
        findings = [
            f"{finding.heading}\n{finding.message}"
            for finding in (*report.failures, *report.findings)
        ]
        if omitted := findings[_MAX_FINDINGS:]:
            findings[_MAX_FINDINGS:] = [f"... and {len(omitted):,} more, in `checks`."]
        if omitted_rows := table.rows[_MAX_MODELS:]:
            notes = [
                f"`metrics()` has {formatting.format_count(len(omitted_rows), 'more model')}.",
                *notes,
            ]
            del table.rows[_MAX_MODELS:]
        return cls(
            f"{study.target_column}: {', '.join(extent)}. Verdict: {result.verdict}",
            table,
            [
                f"Best model: {answers.build_winner_answer(report).headline}",
                f"{trust.question} {trust.headline}",
                *filter(None, [result.since_last_run]),
            ],
            findings,
            [
                f"Origins: {' to '.join(origin_range)}, {study.timezone}.",
                *notes,
                *answers.list_caveats(report),
            ],
        )

    def to_text(self) -> str:
        findings = ([finding] for finding in self.findings)
        parts = [[self.heading], self.table.format_lines(), self.conclusions, *findings, self.notes]
        return escape_control_characters("\n\n".join("\n".join(part) for part in parts))

    def to_html(self) -> str:
        def render_row(tag: str, cells: list[str]) -> str:
            alignments = (
                "left" if index in self.table.words else "right" for index in range(len(cells))
            )
            rendered_cells = (
                f'<{tag} style="text-align:{alignment}">{escape(cell)}</{tag}>'
                for alignment, cell in zip(alignments, cells, strict=True)
            )
            return f"<tr>{''.join(rendered_cells)}</tr>"

        def render_paragraph(texts: list[str], style: str = "") -> str:
            return f'<p style="margin:.5em 0;{style}">{"<br>".join(map(escape, texts))}</p>'

        body = "".join(render_row("td", cells) for cells in self.table.rows)
        finding_style = "white-space:pre-wrap;border-left:3px solid #c9527a;padding-left:.6em"
        parts = [
            render_paragraph([self.heading], "font-weight:bold"),
            f'<table style="margin-left:0"><thead>{render_row("th", self.table.headers)}</thead>'
            f"<tbody>{body}</tbody></table>",
            render_paragraph(self.conclusions),
            *(render_paragraph([finding], finding_style) for finding in self.findings),
            render_paragraph(self.notes, "font-size:90%;opacity:.7"),
        ]
        # These classes stop Jupyter from typesetting text between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
