"""The cold-start section: series with little or no history, against the naive baselines."""

import numpy as np
import pandas as pd

from backtest_pipeline.evaluation.slicing.scored_rows import ScoredRows
from backtest_pipeline.formatting import format_count, format_metric_label, format_metric_value
from backtest_pipeline.models.peers import ATTRIBUTES, NEW, NO_HISTORY, count_short_history_periods
from backtest_pipeline.reporting.blocks import Block, Section, TableBlock, Text
from backtest_pipeline.reporting.report_data import ReportData

_MIN_RELIABLE_SERIES = 5  # with fewer, one outlier determines the result


def build_cold_start_section(report: ReportData) -> Section | None:
    if not (table := build_cold_start_table(report)).rows:
        return None
    blocks: list[Block] = [*map(Text, summarize_cold_start(report)), table]
    return Section("Cold start", blocks)


def summarize_cold_start(report: ReportData) -> list[str]:
    """Return for each case whether attributes help, and the error that missing history adds."""
    metric, sentences = report.metric, []
    for case, (series, scores) in _score_cases(report).items():
        history = report.study.frequency * count_short_history_periods(report.study)
        openings = {NO_HISTORY: "With no history", NEW: "For the series that are really new"}
        opening = openings.get(case, f"With {history} of history")
        errors = scores[metric].dropna()
        if ATTRIBUTES not in errors or len(errors) < 2:
            sentences.append(f"{opening}, there are no actuals to judge by yet.")
            continue
        best_baseline = errors.drop(ATTRIBUTES).idxmin()
        attributes_error, baseline_error = (
            format_metric_value(metric, errors[model]) for model in (ATTRIBUTES, best_baseline)
        )
        verdict = (
            "are the best guide" if errors[ATTRIBUTES] < errors[best_baseline] else "do not help"
        )
        sentences.append(
            f"{opening}, a series' attributes {verdict}: forecasts from them are off by "
            f"{attributes_error}, against {baseline_error} for the best simple rule, "
            f"{best_baseline}."
        )
        if len(series) < _MIN_RELIABLE_SERIES:
            sentences[-1] += f" This rests on only {format_count(len(series), 'series')}."
        if case == NO_HISTORY:
            sentences[-1] += _describe_full_history_error(report, series)
    return sentences


def _describe_full_history_error(report: ReportData, series: list[str]) -> str:
    if not report.models or report.study.weight:  # Cold-start errors are unweighted.
        return ""
    where, metric = {"model": report.focus_model, "series": series}, report.metric
    return "".join(
        f" With their whole history, {report.focus_model} is off by "
        f"{format_metric_value(metric, error)}."
        for error in report.scored.compute_table(where=where, metrics=[metric])[metric]
    )


def build_cold_start_table(report: ReportData) -> TableBlock:
    metrics = _list_metrics(report)
    rows = [
        [
            case,
            model,
            *(format_metric_value(m, model_scores[m]) for m in metrics),
            f"{len(series):,}",
            f"{model_scores['rows']:,.0f}",
        ]
        for case, (series, scores) in _score_cases(report).items()
        for model, model_scores in scores.iterrows()
    ]
    note = (
        "To try out a new series, some existing ones were forecast as if they had no history, or a "
        f"short one. {ATTRIBUTES} forecasts from what describes a series, such as its size. The "
        "simple rules repeat the last season: of its region's other series, of all others, or of "
        "its own short history."
    )
    headers = ["Case", "Model", *map(format_metric_label, metrics), "Series", "Forecasts"]
    return TableBlock("", headers, rows, note, words=(0, 1))


def _list_metrics(report: ReportData) -> list[str]:
    return list(dict.fromkeys([report.metric, "mae", report.bias_metric]))


def _score_cases(report: ReportData) -> dict[str, tuple[list[str], pd.DataFrame]]:
    """Return each case's series, and its scores by model."""
    if (forecasts := report.result.cold_start) is None:
        return {}
    study, cases = report.study.model_copy(update={"quantiles": (), "weight": None}), {}
    for case, part in forecasts.groupby("case", sort=False):
        scores = ScoredRows(part.assign(scale=np.nan), study).compute_table(
            metrics=_list_metrics(report)
        )
        scores = scores.set_index("model").reindex(part["model"].unique()).fillna({"rows": 0})
        cases[case] = part["series"].unique().tolist(), scores
    return cases
