"""Stationarity of the target, drift of the features, and their importance."""

from typing import Any

import pandas as pd

from backtest_pipeline.evaluation.diagnostics.drift import MIN_ORIGINS, SIGNIFICANCE_LEVEL
from backtest_pipeline.formatting import format_count, format_list, format_p_value, format_timestamp
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.blocks import Block, Chart, Section, TableBlock, Text
from backtest_pipeline.reporting.report_data import COLOURS, GREY, ReportData

MAX_FEATURES = 12
FoldDiagnostics = dict[str, Any]


def build_diagnostics_section(report: ReportData) -> Section | None:
    diagnostics = report.result.diagnostics
    if not diagnostics:
        return None
    zone = report.study.timezone
    blocks = (
        _build_stationarity_blocks(diagnostics["stationarity"], zone)
        if diagnostics["stationarity"]
        else []
    )
    diagnosed = {fold["model"] for fold in diagnostics["folds"] if fold["drift"]}
    order = [report.focus_model, *report.models] if report.models else []
    if model := next((model for model in order if model in diagnosed), None):
        folds = {
            pd.Timestamp(fold["origin"]).tz_convert(zone): fold
            for fold in diagnostics["folds"]
            if fold["model"] == model and fold["drift"]
        }
        folds = dict(sorted(folds.items()))
        blocks += _build_consistency_blocks(model, folds) + _build_projection_blocks(folds)
        blocks += _build_importance_blocks(model, folds) + _build_drift_blocks(folds)
    return Section("Diagnostics", blocks) if blocks else None


def _build_stationarity_blocks(stationarity: dict[str, Any], zone: str) -> list[Block]:
    sentences = []
    if total := stationarity["total"]:
        interpretation = (
            "returns to its level"
            if total["p"] < SIGNIFICANCE_LEVEL
            else "may not return to its level"
        )
        sentences.append(
            f"After a shock, the total of all series {interpretation} (ADF test, "
            f"{format_p_value(total['p'])})."
        )
    if len(tests := stationarity["series"].values()) > 1:
        stationary_count = sum(test["p"] < SIGNIFICANCE_LEVEL for test in tests)
        sentences.append(
            f"Of {len(tests)} series tested alone, {stationary_count} return to theirs (are "
            "stationary)."
        )
    blocks: list[Block] = [Text(" ".join(sentences))] if sentences else []
    rolling = stationarity["rolling"]
    if rolling["mean"]:
        times = pd.to_datetime(rolling["event_time"], utc=True).tz_convert(zone)
        mean, spread = (pd.Series(rolling[name], times) for name in ("mean", "spread"))
        traces = [
            charts.build_band_trace(
                "± one standard deviation", mean - spread, mean + spread, COLOURS[0]
            )
        ]
        traces.append(charts.build_line_trace("mean", mean, COLOURS[0]))
        heading = f"Level and spread of the total, over {format_count(rolling['window'], 'period')}"
        blocks.append(Chart(heading, traces, {"yaxis": {"hoverformat": ",.4~r"}}, height=280))
    return blocks


def _build_consistency_blocks(
    model: str, folds: dict[pd.Timestamp, FoldDiagnostics]
) -> list[Block]:
    scores = pd.Series({origin: fold["consistency"] for origin, fold in folds.items()}, dtype=float)
    if scores.isna().all():
        return [Text(f"Drift is not tested: that takes {MIN_ORIGINS} origins to learn from.")]
    yaxis = charts.build_metric_axis("coverage", range=[0, 1.05]) | charts.build_titled_axis(
        "Features without drift"
    )
    note = (
        "A feature is one of the model's inputs. It drifts when its values are more unusual than "
        "at 95% of the origins that the model learned from."
    )
    layout = {"xaxis": charts.build_titled_axis("Origin"), "yaxis": yaxis, "showlegend": False}
    traces = [charts.build_line_trace("consistency", scores, COLOURS[0])]
    return [
        Chart(
            f"Do the features of {model} look as they did in training?",
            traces,
            layout,
            note,
            half=True,
        )
    ]


def _build_projection_blocks(folds: dict[pd.Timestamp, FoldDiagnostics]) -> list[Block]:
    origin, latest_fold = next(reversed(folds.items()))
    if not (pca := latest_fold["pca"]):
        return []
    traces = [
        {
            "name": name,
            "x": pca[part][0],
            "y": pca[part][1],
            "mode": "markers",
            "marker": {"color": colour, "size": 6, "opacity": 0.7},
        }
        for part, name, colour in (("train", "training", GREY), ("test", "forecast", COLOURS[0]))
    ]
    x_title, y_title = (f"Component {n} ({x:.0%})" for n, x in enumerate(pca["explained"], 1))
    layout = {
        "xaxis": charts.build_titled_axis(x_title),
        "yaxis": charts.build_titled_axis(y_title),
        "hovermode": False,
    }
    note = "Principal components. A forecast far from every training point is extrapolated."
    return [Chart(f"Feature rows at {format_timestamp(origin)}", traces, layout, note, half=True)]


def _build_importance_blocks(model: str, folds: dict[pd.Timestamp, FoldDiagnostics]) -> list[Block]:
    measured = {origin: fold["importance"] for origin, fold in folds.items() if fold["importance"]}
    if not measured:
        return []
    importances = pd.DataFrame(measured).fillna(0).mean(axis=1).nlargest(MAX_FEATURES)
    xaxis = charts.build_metric_axis("wape") | charts.build_titled_axis("Extra error when shuffled")
    layout = {"xaxis": xaxis, "yaxis": charts.CATEGORY_AXIS, "showlegend": False, "hovermode": "y"}
    note = (
        "On the forecast rows of "
        f"{format_list([format_timestamp(origin) for origin in measured])}. A feature that is the "
        "same on all rows of an origin cannot show here. Below zero, the feature misled."
    )
    traces = [charts.build_bar_trace(model, importances, COLOURS[0])]
    return [Chart(f"What {model} leans on", traces, layout, note, True, 90 + 26 * len(importances))]


def _build_drift_blocks(folds: dict[pd.Timestamp, FoldDiagnostics]) -> list[Block]:
    tests = pd.DataFrame(
        {
            "feature": name,
            "ks": test["ks"],
            "drifted": test["p"] is not None and test["p"] <= SIGNIFICANCE_LEVEL,
        }
        for fold in folds.values()
        for name, test in fold["drift"].items()
    )
    features = tests.groupby("feature").agg(drifted=("drifted", "sum"), ks=("ks", "median"))
    drifting = features[features["drifted"] > SIGNIFICANCE_LEVEL * len(folds)].nlargest(
        MAX_FEATURES // 2, ["drifted", "ks"]
    )
    rows = [
        [name, f"{drift_count} of {len(folds)}", f"{ks:.2f}"]
        for name, drift_count, ks in drifting.itertuples()
    ]
    headers = ["Feature", "Origins with drift", "Median KS distance"]
    note = "Chance alone flags up to one origin in twenty, so rarer drift is not listed."
    return [TableBlock("Features that drift most often", headers, rows, note)] if rows else []
