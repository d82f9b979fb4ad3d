"""The report's summary answer on where the best model has high error."""

import pandas as pd

from backtest_pipeline.formatting import format_list, format_metric_value, format_percent
from backtest_pipeline.reporting.blocks import Answer, Tone
from backtest_pipeline.reporting.report_data import ReportData

MIN_ROWS = 10  # smaller slices are not reported
MIN_SAVING = 0.02  # as a share of the total error
# Relative to the overall error. Without it, a large slice would qualify by size alone.
MIN_ERROR_RATIO = 1.2
MAX_SLICES = 3
COVERAGE_TOLERANCE = 0.05
NOTABLE_BIAS, DOMINANT_BIAS = 0.3, 0.6  # as shares of MAE


def build_weakness_answer(report: ReportData) -> Answer:
    question = "Where does it fail?"
    if not report.models:
        return Answer(question, "There are no scores to look into.", [])
    model, slice_metrics = report.focus_model, _collect_slice_metrics(report)
    weak_slices, faults = (
        _describe_weak_slices(report, slice_metrics),
        _describe_bias(report)
        + _describe_reference_advantage(report, slice_metrics)
        + _describe_miscoverage(report),
    )
    tone: Tone = "caution" if faults else "plain"
    if weak_slices and not _is_biased(report, DOMINANT_BIAS):
        headline = f"{model} is weakest on {next(iter(weak_slices))}."
    else:
        headline = faults.pop(0) if faults else f"{model} has no weak spot that stands out."
    return Answer(
        question, headline, [*weak_slices.values(), *faults, *_describe_weak_series(report)], tone
    )


def _collect_slice_metrics(report: ReportData) -> pd.DataFrame:
    """Return the metrics of each slice, series and origin with at least `MIN_ROWS` rows."""
    tables_by_kind = {
        "series": report.get_metrics_by("series").rename(index='the series "{}"'.format),
        "origin": report.get_metrics_by("origin").rename(
            index=lambda o: f"the forecasts made on {report.format_origin(o)}"
        ),
    }
    covariates = report.scored.covariate_names
    names = [(k, f"forecasts where {n}" if k in covariates else n) for k, n in report.slices.index]
    slices = report.slices.set_axis(pd.MultiIndex.from_tuples(names, names=["kind", "slice"]))
    table = pd.concat([pd.concat(tables_by_kind), slices])
    return table[table["rows"][report.focus_model] >= MIN_ROWS]


def _select_largest_per_kind(savings: pd.Series) -> pd.Series:
    """Keep the largest saving of each kind: slices such as adjacent horizons are redundant."""
    ranked = savings[savings >= MIN_SAVING].sort_values(ascending=False, kind="stable")
    return ranked[~ranked.index.get_level_values(0).duplicated()].head(MAX_SLICES)


def _describe_weak_slices(report: ReportData, slice_metrics: pd.DataFrame) -> dict[str, str]:
    metric, overall = report.metric, report.get_metric(report.focus_model, report.metric)
    errors, sentences = slice_metrics[metric][report.focus_model], dict[str, str]()
    savings = report.compute_savings(slice_metrics)[~(errors <= MIN_ERROR_RATIO * overall)]
    for (kind, name), saving in _select_largest_per_kind(savings).items():
        error, share = errors[kind, name], format_percent(saving, digits=0)
        error_phrase = (
            f"it is off by {format_metric_value(metric, error)}"
            if pd.notna(error)
            else "every actual is 0"
        )
        sentences[name] = (
            f"On {name} {error_phrase}. That gap is worth {share}."
            if sentences
            else f"On {name} {error_phrase}, against {format_metric_value(metric, overall)} "
            f"overall. Closing that gap would save {share} of all its error."
        )
    return sentences


def _describe_reference_advantage(report: ReportData, slice_metrics: pd.DataFrame) -> list[str]:
    if report.reference_model is None:
        return []
    savings = _select_largest_per_kind(_compute_reference_savings(report, slice_metrics))
    return [
        f"{report.reference_model} does better on {name}. That is worth "
        f"{format_percent(saving, digits=0)} of the {_get_savings_noun(report)}."
        for (_, name), saving in savings.head(1).items()
    ]


def _compute_reference_savings(report: ReportData, slice_metrics: pd.DataFrame) -> pd.Series:
    loss, focus_model = "cost" if report.ranking_metric == "cost" else "mae", report.focus_model
    excess = (
        slice_metrics[loss][focus_model] - slice_metrics[loss][report.reference_model]
    ) * slice_metrics["rows"][focus_model]
    return excess / (report.get_metric(focus_model, loss) * report.get_metric(focus_model, "rows"))


def _get_savings_noun(report: ReportData) -> str:
    return "cost" if report.ranking_metric == "cost" else "error"


def _describe_miscoverage(report: ReportData) -> list[str]:
    if report.nominal_coverage is None:
        return []
    coverage = report.get_metric(report.focus_model, "coverage")
    if not abs(coverage - report.nominal_coverage) > COVERAGE_TOLERANCE:
        return []
    fault = "narrow" if coverage < report.nominal_coverage else "wide"
    if fault == "wide" and _compute_strict_coverage(report) <= report.nominal_coverage:
        return []
    return [
        f"The interval of {report.focus_model} is too {fault}: it holds {format_percent(coverage)} "
        f"of the actuals, and should hold {format_percent(report.nominal_coverage, digits=0)}."
    ]


def _compute_strict_coverage(report: ReportData) -> float:
    """Return coverage excluding actuals on a bound, which any narrower interval would miss."""
    errors = report.scored.errors[report.scored.select_rows({"model": report.focus_model})]
    inside = (errors.lower < errors.actual) & (errors.actual < errors.upper)
    return float(inside[pd.notna(errors.upper - errors.lower)].mean())


def _describe_bias(report: ReportData) -> list[str]:
    if not _is_biased(report, NOTABLE_BIAS):
        return []
    bias = report.get_metric(report.focus_model, report.bias_metric)
    magnitude, direction = (
        format_metric_value(report.metric, abs(bias)),
        "high" if bias > 0 else "low",
    )
    return [f"{report.focus_model} forecasts {magnitude} too {direction} overall."]


def _is_biased(report: ReportData, share: float) -> bool:
    return abs(report.get_metric(report.focus_model, "bias")) > share * report.get_metric(
        report.focus_model, "mae"
    )


def _describe_weak_series(report: ReportData) -> list[str]:
    sentences, table = [], report.get_metrics_by("series")
    if report.reference_model and len(table) > 1:
        savings = _compute_reference_savings(report, table).sort_values(ascending=False)
        savings = savings[savings > 0]
        if len(savings) > 1 and savings.sum() >= MIN_SAVING:
            names = format_list([f'"{name}"' for name in savings.index[:2]])
            sentences.append(
                f"{report.reference_model} does better in {len(savings):,} of {len(table):,} "
                f"series, above all {names}. That is worth "
                f"{format_percent(savings.sum(), digits=0)} of the {_get_savings_noun(report)}."
            )
    for run in report.bias_runs[report.bias_runs["beyond_chance"]].head(1).itertuples():
        sentences.append(
            f'Forecasts for "{run.series}" were too {"high" if run.bias > 0 else "low"} at '
            f"{run.origins} origins in a row."
        )
    return sentences
