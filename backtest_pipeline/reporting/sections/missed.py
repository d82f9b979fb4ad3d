"""The forecasts that a planner or a vendor did not issue."""

from backtest_pipeline.formatting import format_count, format_list
from backtest_pipeline.reporting.blocks import Section, TableBlock
from backtest_pipeline.reporting.report_data import ReportData

MAX_ROWS = 100


def describe_missed_forecasts(report: ReportData) -> list[str]:
    sentences, origins = [], format_count(report.result.folds["origin"].nunique(), "origin")
    for model, model_rows in report.missed.groupby("model", sort=False):
        fully_missed_origins = [
            report.format_origin(origin) for origin in model_rows["origin"][model_rows["whole"]]
        ]
        sentences.append(
            f"{model} missed {format_count(model_rows['rows'].sum(), 'forecast')}, at "
            f"{len(model_rows):,} of {origins}"
            + (
                f", and made none at all on {format_list(fully_missed_origins, 3)}"
                if fully_missed_origins
                else ""
            )
            + ". "
            + (
                "All models are compared on the rest."
                if model in report.models
                else "It has no scores."
            )
        )
    return sentences


def build_missed_section(report: ReportData) -> Section | None:
    if report.missed.empty:
        return None
    rows = [
        [
            model,
            report.format_origin(origin),
            f"{missed_count:,}",
            "all" if is_fully_missed else "some",
        ]
        for model, origin, missed_count, is_fully_missed in report.missed.head(MAX_ROWS).values
    ]
    note = "Nobody had issued these forecasts in time, so no model is scored on them."
    if len(report.missed) > MAX_ROWS:
        note += f" The first {MAX_ROWS} of {len(report.missed):,}; summary.json has them all."
    headers = ["Model", "Origin", "Forecasts missed", "Of that origin's"]
    return Section("Missed forecasts", [TableBlock("", headers, rows, note, words=(0, 1, 3))])
