"""The error of each level, and the stock that a lead time needs."""

import pandas as pd

from backtest_pipeline.config.levels import SERIES
from backtest_pipeline.evaluation.safety_stock import KEYS
from backtest_pipeline.evaluation.slicing.levels import list_sum_slice_values
from backtest_pipeline.formatting import (
    format_count,
    format_list,
    format_metric_name,
    format_metric_value,
    format_number,
    format_percent,
)
from backtest_pipeline.metrics import divide_or_nan
from backtest_pipeline.models.intervals.conformal import format_quantile_column
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.blocks import Block, Chart, Section, TableBlock, Text
from backtest_pipeline.reporting.report_data import ReportData

_RECONCILIATION_DESCRIPTIONS = {
    "bottom_up": "The forecast of a total is the sum of its series' forecasts.",
    "mint": "Every level is forecast, and all are then adjusted so that they add up (MinT).",
}


def build_totals_section(report: ReportData) -> Section | None:
    if not (table := build_levels_table(report)).rows:
        return None
    study, blocks = report.study, list[Block]()
    sentences = [_RECONCILIATION_DESCRIPTIONS[study.reconcile]]
    if study.quantiles:
        sentences.append("A total's interval comes from its own past errors.")
    if report.safety_stock.empty:
        sentences.append(
            "For safety stock, state `sum_over` and a quantile over 0.5, such as 0.95."
        )
    blocks += [Text(" ".join(sentences)), table]
    if study.levels:
        blocks.append(_build_level_chart(report))
    return Section("Totals", blocks)


def build_levels_table(report: ReportData) -> TableBlock:
    if not (sums := report.scored.totals) or not report.models:
        return TableBlock("", [], [])
    values, rows = report.levels.set_index(["level", "periods", "model"]), []
    columns = [(model, report.metric) for model in report.compared_models]
    focus_metrics = ["relative_bias", "rmsse"]
    if report.nominal_coverage:
        focus_metrics.append("coverage")
    columns += [(report.focus_model, metric) for metric in focus_metrics]
    for level in list_sum_slice_values(report.study)["level"]:
        for periods in (1, *report.study.sum_over):
            row_count = values["rows"].get((level, periods, report.focus_model), 0)
            cells = [
                format_metric_value(m, values[m].get((level, periods, model)))
                for model, m in columns
            ]
            rows.append([level, str(report.study.frequency * periods), f"{row_count:,}", *cells])
    headers = [f"Error of {model}" for model in report.compared_models]
    note = (
        f"{format_list(list(map(format_metric_name, focus_metrics)))} are those of "
        f"{report.focus_model}."
    )
    note += " An RMSSE under 1 is less error than the series' usual change from period to period."
    if overall := report.result.compute_mean_level_rmsse(report.levels):
        rmsse_text = format_list(
            [f"{format_number(overall.get(model))} for {model}" for model in report.compared_models]
        )
        qualifier = "weighted " if report.study.weight else ""
        note += f" The mean {qualifier}RMSSE of the levels is {rmsse_text}."
    if unscored := sums.unscored["no_actual"]:
        note += f" Not scored, as a part has no actual: {format_count(unscored, 'total')}."
        if 2 * unscored > len(sums.frame) / len(report.models):
            note += " If a series without a row sold nothing, say so with `absent`."
    return TableBlock(
        "",
        ["Level", "Summed over", "Forecasts", *headers, *map(format_metric_name, focus_metrics)],
        rows,
        note,
        (0, 1),
    )


def _build_level_chart(report: ReportData) -> Chart:
    table = report.levels[report.levels["periods"] == 1]
    traces = [
        charts.build_bar_trace(
            model, table[table["model"] == model].set_index("level")[report.metric], colour
        )
        for model, colour in report.colours.items()
    ]
    layout = {"xaxis": charts.build_metric_axis(report.metric), "yaxis": charts.CATEGORY_AXIS}
    height = 120 + (10 + 14 * len(traces)) * table["level"].nunique()
    return Chart("Error of one period, by level", traces, layout, height=height)


def build_safety_stock_section(report: ReportData) -> Section | None:
    if not (table := build_safety_stock_table(report)).rows:
        return None
    blocks: list[Block] = [Text(line) for line in summarize_safety_stock(report)]
    blocks += [
        _build_service_level_chart(report, periods) for periods in report.study.sum_over[-4:]
    ]
    return Section("Safety stock", [*blocks, table])


def summarize_safety_stock(report: ReportData) -> list[str]:
    """Describe the series' safety stock for the longest lead time and the highest service level."""
    values = _select_series_stock(report)
    if values.empty:
        return []
    periods, level = values["periods"].max(), values["service_level"].max()
    chosen = values[(values["periods"] == periods) & (values["service_level"] == level)]
    chosen = chosen.set_index("model")
    phrases = [
        f"{model} needs {format_percent(chosen.at[model, 'safety_share'])} over its forecast, "
        f"which was enough {format_percent(chosen.at[model, 'served'])} of the time"
        for model in report.compared_models
    ]
    return [
        f"For a series' stock to last {report.study.frequency * periods}, {100 * level:g}% of the "
        f"time: {'; '.join(phrases)}.",
        "Setting a buffer for each period alone would take "
        f"{format_percent(_compute_per_period_buffer_share(report, periods, level))} over the "
        f"forecast of {report.focus_model}.",
    ]


def _compute_per_period_buffer_share(report: ReportData, periods: int, level: float) -> float:
    """Return the safety stock as a share of the forecast, if each period had a separate buffer."""
    rows = report.scored.frame
    rows = rows[(rows["model"] == report.focus_model) & (rows["horizon"] <= periods)]
    unit_value = rows["weight"] if report.study.weight else 1
    stock, forecast = (
        (rows[name] * unit_value).sum() for name in (format_quantile_column(level), "forecast")
    )
    return float(divide_or_nan(stock - forecast, forecast))


def build_safety_stock_table(report: ReportData) -> TableBlock:
    """Return safety stock by level. Series come first, since stock is held per series."""
    values, rows = report.safety_stock.set_index(KEYS), []
    cases = values.index.droplevel("model").unique()
    focus, *reference_models = report.compared_models if len(cases) else [""]
    for level, periods, service in sorted(cases, key=lambda case: case[0] != SERIES):
        focus_row, *reference_rows = (
            values.loc[level, periods, service, m] for m in (focus, *reference_models)
        )
        shares = [*focus_row[["safety_share", "served", "fill_rate"]]]
        shares += [row[name] for row in reference_rows for name in ("safety_share", "served")]
        case = [level, str(report.study.frequency * periods), f"{100 * service:g}%"]
        rows.append([*case, format_number(focus_row["safety_stock"]), *map(format_percent, shares)])
    headers = ["Level", "Lead time", "Service level", "Safety stock", "Over the forecast"]
    headers += ["Was enough", "Fill rate"]
    headers += [
        f"{model} {suffix}" for model in reference_models for suffix in ("needs", "had enough")
    ]
    unit = f"the unit of {report.study.weight}" if report.study.weight else "units"
    note = (
        f"Safety stock is what to hold on top of the forecast, on average and in {unit}. The "
        "service level is how often that should last through the lead time, and beside it is how "
        "often it was enough. The fill rate is the share of the demand that was met."
    )
    return TableBlock(
        " beside ".join([focus, *reference_models]), headers, rows, note, words=(0, 1)
    )


def _select_series_stock(report: ReportData) -> pd.DataFrame:
    return report.safety_stock[report.safety_stock["level"] == SERIES]


def _build_service_level_chart(report: ReportData, periods: int) -> Chart:
    values = _select_series_stock(report)
    values = values[values["periods"] == periods]
    traces = [
        charts.build_line_trace(
            model,
            values[values["model"] == model].set_index("served")["safety_share"],
            colour,
            marker={"size": 8},
        )
        for model, colour in report.colours.items()
    ]
    share_axis = charts.build_metric_axis("coverage")
    layout = {
        "xaxis": share_axis
        | charts.build_titled_axis("How often the stock was enough", rangemode="normal"),
        "yaxis": share_axis | charts.build_titled_axis("Safety stock over the forecast"),
        "hovermode": "closest",
    }
    note = "A point for each service level. Lower and further right is better."
    lead_time = report.study.frequency * periods
    return Chart(f"Each series, over {lead_time}", traces, layout, note, half=True)
