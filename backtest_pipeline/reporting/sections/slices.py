"""The slices and the series on which the focus model has the highest error."""

from dataclasses import replace

import pandas as pd

from backtest_pipeline.evaluation.diagnostics.weaknesses import MAX_COVARIATES
from backtest_pipeline.formatting import MISSING, format_metric_value, format_percent, get_loss_noun
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.blocks import Block, Chart, Section, TableBlock
from backtest_pipeline.reporting.report_data import ReportData

MAX_WORST_SERIES = 10
MAX_SLICES = 10
MIN_RUN_LENGTH = 3
MIN_SAVING = 0.005  # as a share of the total error
_MIN_DISPLAYED_SHARE = 0.0005


def build_weak_slices_section(report: ReportData) -> Section | None:
    if not report.models or report.slices.empty:
        return None
    table = report.slices.droplevel("kind")
    savings = report.compute_savings(table)
    table = table.loc[savings[savings >= MIN_SAVING].nlargest(MAX_SLICES).index]
    if table.empty:
        return None
    overall = report.overall.assign(slice="everything").pivot(index="slice", columns="model")
    plotted = pd.concat([overall[report.metric], table[report.metric]])
    chart = Chart(
        "",
        [
            charts.build_bar_trace(model, plotted[model], report.colours[model])
            for model in report.compared_models
        ],
        {
            "xaxis": charts.build_metric_axis(report.metric),
            "yaxis": charts.CATEGORY_AXIS,
            "hovermode": "y unified",
        },
        height=70 + 28 * len(plotted),
    )
    return Section("Weak spots", [chart, _build_slices_table(report, table)])


def build_all_slices_section(report: ReportData) -> Section | None:
    if not report.models or report.slices.empty:
        return None
    return Section("All slices", [_build_slices_table(report, report.slices.droplevel("kind"))])


def _build_slices_table(report: ReportData, table: pd.DataFrame) -> TableBlock:
    notes = {
        "Could save": (
            f"is the share of all its error that {report.focus_model} would be rid of, if it did "
            "as well there as it does overall."
        ),
        "Peaks": "are each series' top tenth of actuals. They are picked after the fact, so any "
        "model looks low on them.",
        "Low-volume series": "are the smallest quarter.",
    }
    note = " ".join(
        f"{term} {meaning}"
        for term, meaning in notes.items()
        if term == "Could save" or term.lower() in table.index
    )
    if table.index.str.contains(" is (?:low|high)$").any():
        note += " Low and high mean the lowest and the highest 5% of values."
    if len(report.scored.covariate_names) > MAX_COVARIATES:
        note += f" Only the first {MAX_COVARIATES} inputs are shown; `backtest metrics` takes any."
    savings = [
        format_percent(share) if share >= _MIN_DISPLAYED_SHARE else MISSING
        for share in report.compute_savings(table)
    ]
    return _build_comparison_table(report, "", "Where", table, {"Could save": savings}, note)


def build_worst_series_section(report: ReportData) -> Section | None:
    if not report.models:
        return None
    blocks: list[Block] = []
    table = report.get_metrics_by("series")
    for heading, names in _select_worst_series(report).items():
        shares = report.compute_error_shares(table.loc[names])
        note = "A name opens the series' chart."
        if len(names) < len(table) and shares.notna().all():
            total_share = format_percent(shares.sum())
            note = (
                f"These {MAX_WORST_SERIES} of {len(table):,} series hold {total_share} of the "
                f"error. {note}"
            )
        extra_columns = {"Share of the error": list(map(format_percent, shares))}
        block = _build_comparison_table(
            report, heading, "Series", table.loc[names], extra_columns, note
        )
        blocks.append(replace(block, of_series=True))
    blocks += _build_bias_run_tables(report)
    return Section("Worst series", blocks) if blocks else None


def list_linked_series(report: ReportData) -> list[str]:
    """Return the series that the section links to, each of which the picker must include."""
    if not report.models:
        return []
    names = [name for names in _select_worst_series(report).values() for name in names]
    return list(dict.fromkeys([*names, *_select_longest_runs(report)["series"]]))


def _select_worst_series(report: ReportData) -> dict[str, pd.Index]:
    table = report.get_metrics_by("series")
    if len(table) < 2:
        return {}
    largest_error_series = (
        (table["mae"] * table["rows"])[report.focus_model].nlargest(MAX_WORST_SERIES).index
    )
    series_by_heading = {"Where most of the error is": largest_error_series}
    if len(table) > MAX_WORST_SERIES:
        series_by_heading["Furthest off for their size"] = (
            table[report.metric][report.focus_model].nlargest(MAX_WORST_SERIES).index
        )
    return series_by_heading


def _build_comparison_table(
    report: ReportData,
    heading: str,
    label: str,
    table: pd.DataFrame,
    extra_columns: dict[str, list[str]],
    note: str,
) -> TableBlock:
    """Compare the focus and reference models on each row of a `ReportData.get_metrics_by` table."""
    metric, focus = report.metric, report.focus_model
    columns = {label: table.index.astype(str), **extra_columns}
    for model in report.compared_models:
        columns[f"Error of {model}"] = [
            format_metric_value(metric, x) for x in table[metric][model]
        ]
    if report.reference_model:
        gain = (
            1
            - table[report.ranking_metric][focus]
            / table[report.ranking_metric][report.reference_model]
        )
        is_error_metric = report.ranking_metric in ("mae", metric)
        columns[
            "Gain" if is_error_metric else f"Gain in {get_loss_noun(report.ranking_metric)}"
        ] = [format_percent(x, "+") for x in gain]
    columns["Bias"] = [
        format_metric_value(report.bias_metric, x) for x in table[report.bias_metric][focus]
    ]
    if report.nominal_coverage:
        columns["Coverage"] = table["coverage"][focus].map(format_percent)
    columns["Forecasts"] = table["rows"][focus].map("{:,.0f}".format)
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    note_prefix = f"Columns that name no model are of {focus}. " if report.reference_model else ""
    return TableBlock(heading, list(columns), rows, note_prefix + note)


def _select_longest_runs(report: ReportData) -> pd.DataFrame:
    runs = report.bias_runs
    return runs[runs["beyond_chance"] & (runs["origins"] >= MIN_RUN_LENGTH)].head(
        MAX_WORST_SERIES // 2
    )


def _build_bias_run_tables(report: ReportData) -> list[TableBlock]:
    rows = [
        [
            str(run.series),
            "too high" if run.bias > 0 else "too low",
            format_metric_value(report.bias_metric, getattr(run, report.bias_metric)),
            str(run.origins),
            report.format_origin(run.first),
            report.format_origin(run.last),
        ]
        for run in _select_longest_runs(report).itertuples()
    ]
    headers = ["Series", "Forecasts", "Bias", "Origins in a row", "From", "To"]
    heading = f"Where {report.focus_model} kept missing in one direction"
    note = "Each of these runs is longer than chance explains."
    return [TableBlock(heading, headers, rows, note, (0, 1), of_series=True)] if rows else []
