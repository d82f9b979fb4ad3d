"""The weights that each ensemble gave its members."""

from backtest_pipeline.formatting import format_percent
from backtest_pipeline.reporting.blocks import Section, TableBlock
from backtest_pipeline.reporting.report_data import ReportData


def build_weights_table(report: ReportData) -> TableBlock:
    rows, weights = [], report.result.weights
    if weights is not None:
        summary = weights.groupby(["model", "member"], sort=False)["weight"].agg(
            ["last", "min", "max"]
        )
        rows = [
            [*names, *(format_percent(w, digits=0) for w in member_weights)]
            for names, *member_weights in summary.itertuples()
        ]
    headers = ["Ensemble", "Member", "At the last origin", "Lowest", "Highest"]
    note = "How much each member counts in the blend. Learned weights follow its earlier errors."
    return TableBlock("", headers, rows, note, words=(0, 1))


def build_ensembles_section(report: ReportData) -> Section | None:
    table = build_weights_table(report)
    return Section("Ensemble weights", [table]) if table.rows else None
