"""Scores before and after a pretrained model's release."""

from backtest_pipeline.evaluation.releases import RELEASE_PERIODS, get_releases
from backtest_pipeline.formatting import (
    format_count,
    format_date,
    format_list,
    format_metric_label,
    format_metric_value,
    format_percent,
)
from backtest_pipeline.reporting.blocks import Section, TableBlock
from backtest_pipeline.reporting.report_data import ReportData

HEADING = "Before and after release"


def _list_release_periods(report: ReportData) -> list[str]:
    if not get_releases(report.study).keys() & set(report.models):
        return []
    return [
        period for period in RELEASE_PERIODS if period in report.get_metrics_by("release").index
    ]


def build_release_table(report: ReportData) -> TableBlock:
    """Return scores by release period, with no rows unless the origins span a release."""
    metrics = list(dict.fromkeys([report.metric, report.ranking_metric]))
    if report.nominal_coverage:
        metrics.append("coverage")
    headers = ["Origins", "Model", "Forecasts", *map(format_metric_label, metrics), "Gain"]
    if len(periods := _list_release_periods(report)) < 2:
        return TableBlock("", headers, [])
    rows = []
    for period in periods:
        scores = report.get_metrics_by("release").loc[period]
        baseline_loss = scores[report.ranking_metric].get(report.baseline)
        for model in report.models:
            is_comparable = baseline_loss and model != report.baseline
            skill = (
                format_percent(1 - scores[report.ranking_metric][model] / baseline_loss, "+")
                if is_comparable
                else ""
            )
            values = [format_metric_value(metric, scores[metric][model]) for metric in metrics]
            rows.append([period, model, f"{scores['rows'][model]:,.0f}", *values, skill])
    days = [
        f"{name} on {format_date(r.published_at) if r.published_at else 'an unstated day'}"
        for name, r in get_releases(report.study).items()
    ]
    note = (
        f"Released: {format_list(days)}. A pretrained model may have seen the actuals of earlier "
        "origins, so only the later ones are a true test."
    )
    return TableBlock("", headers, rows, note, words=(0, 1))


def describe_release_effect(report: ReportData, model: str) -> list[str]:
    """Return sentences on whether the leading `model` may have been pretrained on the actuals."""
    if not (model_release := get_releases(report.study).get(model)):
        return []
    origins = report.get_metrics_by("origin")
    if not (is_before_release := model_release.is_after(origins.index.to_series())).any():
        return []
    if is_before_release.all():
        return [
            f"{model} may have been trained on these actuals: no scored origin is known to come "
            "after its release."
        ]
    after_release = {"origin": list(origins.index[~is_before_release])}
    losses = report.scored.compute_table(
        where=after_release, metrics=[report.ranking_metric]
    ).set_index("model")[report.ranking_metric]
    values = [
        f"{format_metric_value(report.ranking_metric, losses[name])} for {name}"
        for name in report.compared_models
    ]
    return [
        f"At the {format_count(len(after_release['origin']), 'origin')} after its release, which "
        f"it cannot have been trained on, {format_metric_label(report.ranking_metric)} is "
        f"{format_list(values)}."
    ]


def build_release_section(report: ReportData) -> Section | None:
    table = build_release_table(report)
    return Section(HEADING, [table]) if table.rows else None
