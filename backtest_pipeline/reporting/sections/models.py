"""The models' metrics, their tests against the baseline, and their scores with hindsight."""

from backtest_pipeline.evaluation.comparison import Skill
from backtest_pipeline.evaluation.result import count_undefined_terms
from backtest_pipeline.formatting import (
    MISSING,
    format_count,
    format_list,
    format_metric_label,
    format_metric_name,
    format_metric_value,
    format_percent,
    get_loss_noun,
)
from backtest_pipeline.metrics import POINT_METRICS
from backtest_pipeline.reporting.blocks import Block, Section, TableBlock, Text, Tone
from backtest_pipeline.reporting.report_data import ReportData


def build_models_section(report: ReportData) -> Section | None:
    return (
        Section("Models", [build_models_table(report, with_mase=False)]) if report.models else None
    )


def build_models_table(report: ReportData, with_mase: bool = True) -> TableBlock:
    """Return the main metrics of every model, best first."""
    metrics = ["wape", "mae", report.bias_metric]
    if with_mase:
        metrics.append("mase")
    if report.ranking_metric not in metrics:
        metrics.append(report.ranking_metric)
    if report.nominal_coverage:
        metrics.append("coverage")
    metrics += list(report.study.metrics)
    metric_values, rows, tones = report.overall.set_index("model"), [], dict[int, Tone]()
    for index, model in enumerate(dict.fromkeys([*report.models, *report.result.verdicts])):
        skill_result = report.skills.get(model)
        cells = [
            format_metric_value(metric, metric_values[metric].get(model)) for metric in metrics
        ]
        remark = ", ".join(
            filter(
                None,
                [
                    _classify_skill(skill_result) if skill_result else "",
                    report.describe_status(model),
                ],
            )
        )
        rows.append(
            [model, *cells, format_percent(skill_result.skill, "+") if skill_result else "", remark]
        )
        if model in report.ineligible_models:
            tones[index] = "bad"
    note = "Error is all misses added up, as a share of the actual volume. MAE is the average miss."
    note += " A bias above zero means forecasts that are too high."
    if nominal := report.nominal_coverage:
        note += (
            f" Coverage is the share of actuals within the interval, and should be {nominal:.0%}."
        )
    note += (
        f" Gain is the share of the baseline's {get_loss_noun(report.ranking_metric)} that a model "
        "removes."
    )
    if report.models:
        note += (
            " Every model is scored on the same "
            f"{format_count(metric_values['rows'].max(), 'forecast')}."
        )
    headers = ["Model", *map(format_metric_label, metrics), "Gain", ""]
    return TableBlock("", headers, rows, note, (0, len(headers) - 1), tones)


def build_statistics_section(report: ReportData) -> Section | None:
    if not report.models:
        return None
    blocks: list[Block] = [_build_point_metrics_table(report)]
    if report.skills:
        blocks.append(_build_skill_table(report))
    return Section("All metrics and tests", [*blocks, _build_distribution_table(report)])


def _build_point_metrics_table(report: ReportData) -> TableBlock:
    metrics = list(dict.fromkeys(["wape", *POINT_METRICS, *report.study.metrics]))
    if report.study.cost.under == report.study.cost.over == 1:
        metrics.remove("cost")  # it equals MAE
    metric_values = report.overall.set_index("model")
    rows = [
        [model, *(format_metric_value(m, metric_values.at[model, m]) for m in metrics)]
        for model in report.models
    ]
    note = "Bias is forecast minus actual. Nine forecasts in ten miss by no more than P90."
    undefined_counts = count_undefined_terms(report.scored)[report.focus_model]
    if parts := [
        f"{format_count(n, 'forecast')} of {format_metric_name(m)}"
        for m, n in undefined_counts.items()
        if n and m in metrics
    ]:
        note += f" Left out, as they would divide by zero: {format_list(parts)}."
    return TableBlock("", ["Model", *map(format_metric_name, metrics)], rows, note)


def _build_skill_table(report: ReportData) -> TableBlock:
    rows = [
        [
            model,
            format_percent(skill_result.skill, "+"),
            MISSING
            if skill_result.low is None
            else f"{format_percent(skill_result.low)} to {format_percent(skill_result.high)}",
            f"{format_percent(skill_result.at_worst_origin)} to "
            f"{format_percent(skill_result.at_best_origin)}",
            format_percent(skill_result.win_rate, digits=0),
            format_percent(skill_result.series_win_rate, digits=0),
            MISSING
            if skill_result.p_value is None
            else f"{skill_result.p_value:.3f}".replace("0.000", "< 0.001"),
            _classify_skill(skill_result),
        ]
        for model in report.models
        if (skill_result := report.skills.get(model))
    ]
    headers = ["Model", "Gain", "95% interval", "Range over origins", "Origins won", "Series won"]
    note = (
        "p is from a Diebold-Mariano test over origins. The interval holds each gain that the same "
        "test would not reject. There is none with too few origins, or where a few of them hold "
        "most of the error."
    )
    if (trial_count := report.comparison.trial_count) > 1:
        note += f" Only the last column allows for the {trial_count:,} models tried on this period."
    heading = f"Against the baseline, {report.baseline}"
    return TableBlock(heading, [*headers, "p", ""], rows, note, words=(0, 7))


def _classify_skill(skill_result: Skill) -> str:
    if skill_result.p_value is None:
        return "too few origins"
    if not skill_result.significant:
        return "could be chance"
    return "clearly better" if (skill_result.skill or 0) > 0 else "clearly worse"


def _build_distribution_table(report: ReportData) -> TableBlock:
    metric = report.metric
    series, origins = (
        report.get_metrics_by("series")[metric],
        report.get_metrics_by("origin")[metric],
    )
    rows = []
    for model in report.models:
        quartiles = origins[model].quantile([0, 0.25, 0.5, 0.75, 1])
        metric_values = [report.get_metric(model, metric), series[model].mean(), *quartiles]
        rows.append([model, *(format_metric_value(metric, value) for value in metric_values)])
    headers = ["Model", "By volume", "Equal weight", "Best origin", "Lower quartile", "Median"]
    return TableBlock(
        f"{format_metric_name(metric)} over series and over origins",
        [*headers, "Upper quartile", "Worst origin"],
        rows,
        "By volume, large series count for more. Equal weight is the mean of the series' figures.",
    )


def build_hindsight_section(report: ReportData) -> Section | None:
    table = build_hindsight_table(report)
    explanation = Text(
        "Most backtests read today's data, with late reports and corrections that nobody had at "
        "the time. This is the error that such a backtest would have claimed. It is no score."
    )
    return Section("Hindsight", [explanation, table]) if table.rows else None


def build_hindsight_table(report: ReportData) -> TableBlock:
    metric = report.metric
    rows = [
        [
            gap.model,
            "every source" if gap.hindsight == "all" else gap.hindsight,
            format_metric_value(metric, gap.honest),
            format_metric_value(metric, gap.claimed),
            format_percent(gap.claimed / gap.honest - 1 if gap.honest else None, "+"),
        ]
        for model in report.models
        for gap in report.hindsight[report.hindsight["model"] == model].itertuples()
        if gap.hindsight == "all" or gap.claimed != gap.honest
    ]
    headers = ["Model", "With final data for", "Real error", "Claimed with hindsight"]
    note = "A source is listed only where its final data changes a model's error."
    return TableBlock("", [*headers, "Difference"], rows, note, words=(0, 1))
