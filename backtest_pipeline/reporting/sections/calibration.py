"""The calibration section: nominal against observed coverage of the quantiles."""

import pandas as pd

from backtest_pipeline.formatting import format_metric_name, format_metric_value, format_percent
from backtest_pipeline.metrics import POINT_METRICS, list_metric_names
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.blocks import Block, Chart, Section, TableBlock
from backtest_pipeline.reporting.report_data import ReportData


def build_calibration_section(report: ReportData) -> Section | None:
    if not report.models or not report.study.quantiles:
        return None
    names = list_metric_names(len(report.study.quantiles))
    metrics = [name for name in names if name not in POINT_METRICS]
    rows = [
        [m, *(format_metric_value(name, report.get_metric(m, name)) for name in metrics)]
        for m in report.models
    ]
    blocks: list[Block] = [_build_reliability_chart(report)]
    note = "Pinball is the mean loss over the quantiles; lower is better."
    if nominal := report.nominal_coverage:
        table = report.get_metrics_by("horizon")["coverage"]
        layout = {
            "xaxis": charts.build_horizon_axis(len(table)),
            "yaxis": charts.build_metric_axis("coverage", range=[0, 1.02]),
            "shapes": [charts.build_reference_line(nominal)],
        }
        chart_note = f"The dashed line is the promised {format_percent(nominal, digits=0)}."
        traces = charts.build_line_traces(table, report.colours)
        blocks.append(Chart("Coverage by horizon", traces, layout, chart_note, half=True))
        note += " The interval score is the width plus a penalty for each miss; lower is better."
    return Section(
        "Calibration of intervals",
        [*blocks, TableBlock("", ["Model", *map(format_metric_name, metrics)], rows, note)],
    )


def _build_reliability_chart(report: ReportData) -> Chart:
    errors = report.scored.errors
    forecast = pd.DataFrame(errors.quantiles)
    # A tie counts half, or a series of zeros would put every actual under every quantile.
    below = forecast.gt(errors.actual, axis=0) * 0.5 + forecast.ge(errors.actual, axis=0) * 0.5
    shares = below.where(forecast.notna()).groupby(report.scored.frame["model"]).mean().T
    diagonal = charts.build_reference_line(0) | {"xref": "x", "y1": 1}
    share_axis = charts.build_metric_axis("coverage", range=[0, 1.02])
    layout = {
        "xaxis": share_axis | charts.build_titled_axis("Quantile"),
        "yaxis": share_axis | charts.build_titled_axis("Actuals below it"),
        "shapes": [diagonal],
    }
    note = "A 90% quantile should have 90% of the actuals below it, as on the dashed line."
    traces = charts.build_line_traces(shares, report.colours)
    return Chart("Promised against observed", traces, layout, note, half=True)
