"""Error by horizon, over time, and by training and test period."""

import pandas as pd

from backtest_pipeline.formatting import format_metric_label, format_timestamp
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.blocks import Block, Chart, Section
from backtest_pipeline.reporting.report_data import ReportData

MAX_CELLS = 60
HEAT_COLOUR_SCALE = [[0, "#fdf3e1"], [0.5, "#eda55d"], [1, "#8f2d1f"]]
_PERIOD_NOTE = "Each training run is scored only on the periods that it forecast."
_HORIZON_NOTE = "A red row is a bad training run, or a hard time. A red column is a hard horizon."


def build_horizon_section(report: ReportData) -> Section | None:
    if not report.models or len(report.get_metrics_by("horizon")) < 2:
        return None
    table = report.get_metrics_by("horizon")
    return Section(
        "Horizon",
        [
            Chart(
                heading,
                charts.build_line_traces(table[metric], report.colours),
                {
                    "xaxis": charts.build_horizon_axis(len(table)),
                    "yaxis": charts.build_metric_axis(metric),
                },
                note,
                half=True,
            )
            for metric, heading, note in (
                (report.metric, "Error by horizon", "Lower is better."),
                (report.bias_metric, "Bias by horizon", "Above zero, forecasts are too high."),
            )
        ],
    )


def build_over_time_section(report: ReportData) -> Section | None:
    if not report.models or len(report.get_metrics_by("origin")) < 2:
        return None
    return Section("Over time", [_build_origin_chart(report)])


def _build_origin_chart(report: ReportData) -> Chart:
    metric, focus = report.metric, report.focus_model
    within = "series" if len(report.get_metrics_by("series")) > 1 else "horizon"
    detail_table = report.scored.compute_table(["origin", within], {"model": focus}, [metric])
    low, high = (detail_table.groupby("origin")[metric].quantile(q) for q in (0.25, 0.75))
    name = f"{focus}, middle half of {'series' if within == 'series' else 'horizons'}"
    traces = [charts.build_band_trace(name, low, high, report.colours[focus])]
    traces += charts.build_line_traces(report.get_metrics_by("origin")[metric], report.colours)
    layout = {
        "xaxis": charts.build_titled_axis("Origin"),
        "yaxis": charts.build_metric_axis(metric),
    }
    note = "Each point is the error of all the forecasts that were made at that origin."
    return Chart("Error at each origin", traces, layout, note)


def build_heat_map_section(report: ReportData) -> Section | None:
    if not report.models or len(report.get_metrics_by("origin")) < 2:
        return None
    frame, folds = report.scored.frame, report.result.folds
    folds = folds[folds["model"] == report.focus_model].set_index("origin")
    is_fitted = folds["trained_to"].notna().all()
    # Origins that share one fit share one row.
    ends = folds["trained_to"] if is_fitted else folds.index.to_series()
    training = _bin_labels(frame["origin"].map(ends).rename("training"))
    axes = {
        "test period": (
            frame["event_time"],
            charts.build_titled_axis("Test period", type="date"),
            _PERIOD_NOTE,
        ),
        "horizon": (
            frame["horizon"],
            charts.build_horizon_axis(report.study.horizon),
            _HORIZON_NOTE,
        ),
    }
    blocks: list[Block] = []
    for name, (labels, xaxis, note) in axes.items():
        by = [training, _bin_labels(labels.rename("test"))]
        table = report.scored.compute_table(by, {"model": report.focus_model}, [report.metric])
        cells = table.pivot(index="training", columns="test", values=report.metric)
        yaxis = (
            charts.build_titled_axis("Trained up to" if is_fitted else "Origin")
            | charts.CATEGORY_AXIS
        )
        blocks.append(
            Chart(
                f"{format_metric_label(report.metric)} of {report.focus_model}, by {name}",
                [_build_heat_map_trace(cells, report.metric)],
                {
                    "xaxis": xaxis,
                    "yaxis": yaxis | {"nticks": 10},
                    "hovermode": "closest",
                    "showlegend": False,
                },
                note,
                half=True,
                height=420,
            )
        )
    return Section("Heat maps", blocks)


def _bin_labels(labels: pd.Series) -> pd.Series:
    """Reduce `labels` to at most MAX_CELLS bins of adjacent labels, each named by its first."""
    codes, levels = pd.factorize(labels, sort=True)
    step = -(-len(levels) // MAX_CELLS)
    return pd.Series(pd.Categorical.from_codes(codes // step, levels[::step]), name=labels.name)


def _build_heat_map_trace(cells: pd.DataFrame, metric: str) -> dict[str, object]:
    axis_formats = charts.build_metric_axis(metric)
    # Cap the scale, so that one outlier does not compress the other colours.
    lowest, highest = charts.to_json_values(cells.stack().quantile([0, 0.98]))
    return {
        "type": "heatmap",
        "x": charts.to_json_values(cells.columns),
        "y": [format_timestamp(time) for time in cells.index],
        "z": [charts.to_json_values(row) for row in cells.to_numpy()],
        "zmin": lowest,
        "zmax": highest,
        "colorscale": HEAT_COLOUR_SCALE,
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "tickformat": axis_formats.get("tickformat"),
        },
        "hoverongaps": False,
        "hovertemplate": "%{y}, %{x}: %{z}<extra></extra>",
        "zhoverformat": axis_formats["hoverformat"],
    }
