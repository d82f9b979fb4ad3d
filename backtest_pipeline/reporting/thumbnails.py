"""The key charts as small SVG images in Markdown, for the assets' pages in Dagster."""

import re
from base64 import b64encode
from html import escape

import numpy as np
import pandas as pd

from backtest_pipeline import formatting
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.metrics import RATIOS
from backtest_pipeline.reporting.report_data import ReportData

WIDTH, HEIGHT = 640, 260
LEFT, RIGHT, TOP, BOTTOM = 64, 490, 16, 228
MAX_POINTS = 200
MAX_NAME_LENGTH = 18


def render_key_charts(result: Result) -> dict[str, str]:
    """Return Markdown images by title, or an empty dict if nothing is scored."""
    report = ReportData(result)
    if not report.models:
        return {}
    charts = [(report.metric, "horizon"), (report.metric, "origin")]
    if report.nominal_coverage:
        charts.append(("coverage", "horizon"))
    images = {}
    for metric, by in charts:
        name = f"{formatting.format_metric_name(metric)} by {by}"
        image = b64encode(
            _render_line_chart(report.get_metrics_by(by)[metric], metric, report.colours).encode()
        ).decode()
        images[name] = f"![{name}](data:image/svg+xml;base64,{image})"
    return images


def _render_line_chart(table: pd.DataFrame, metric: str, colours: dict[str, str]) -> str:
    """Return an SVG with a line for each model in `colours`, from its column of `table`."""
    end_labels = [
        formatting.format_timestamp(x) if isinstance(x, pd.Timestamp) else x
        for x in table.index[[0, -1]]
    ]
    table = table[list(colours)].groupby(np.arange(len(table)) * MAX_POINTS // len(table)).mean()
    y_max = 1 if metric == "coverage" else _round_up(table.fillna(0).max().max() or 1)
    xs = np.linspace(LEFT + 8, RIGHT - 8, len(table))
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="white"/>']
    for share in np.linspace(0, 1, 5):
        y = BOTTOM - share * (BOTTOM - TOP)
        tick = (
            formatting.format_percent(share * y_max)
            if metric in RATIOS
            else formatting.format_number(share * y_max)
        )
        parts += [
            f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#e6e9ed"/>',
            _render_label(LEFT - 6, y + 4, tick, "end"),
        ]
    parts.append(_render_label(LEFT, BOTTOM + 20, end_labels[0]))
    if len(table) > 1:
        parts.append(_render_label(RIGHT, BOTTOM + 20, end_labels[1], "end"))
    for index, (model, colour) in enumerate(colours.items()):
        ys = BOTTOM - table[model].to_numpy() / y_max * (BOTTOM - TOP)
        points = [f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True) if np.isfinite(y)]
        # Repeat the first point, so that the round caps draw a single point too.
        parts.append(
            f'<polyline points="{" ".join(points[:1] + points)}" fill="none" stroke="{colour}" '
            f'stroke-width="{2 if len(points) > 1 else 8}" stroke-linecap="round"/>'
        )
        name = model if len(model) <= MAX_NAME_LENGTH else model[: MAX_NAME_LENGTH - 1] + "…"
        parts.append(_render_label(RIGHT + 14, TOP + 12 + 20 * index, name, colour=colour))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'font-family="sans-serif" font-size="12">{"".join(parts)}</svg>'
    )


def _round_up(y_max: float) -> float:
    """Round `y_max` up so that its quarters are round numbers too."""
    unit = 10 ** np.floor(np.log10(y_max / 4))
    return float(4 * unit * np.ceil(y_max / 4 / unit))


def _render_label(
    x: float, y: float, text: object, anchor: str = "start", colour: str = "#566070"
) -> str:
    printable = escape(re.sub(r"[\0-\x1f]", " ", str(text)))
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{printable}</text>'
