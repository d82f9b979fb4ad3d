"""Traces and axes for plotly.js, as plain dicts: plotly's own objects take seconds to validate."""

from html import escape
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline import formatting
from backtest_pipeline.metrics import RATIOS

TEXT_COLOUR = "#1c2430"  # the page replaces this with its theme's text colour
MAX_MARKERS = 40


def escape_label(name: object) -> str:
    """Escape `name`, since plotly.js interprets a subset of HTML in names and labels."""
    return escape(str(name), quote=False)


def to_json_values(data: Any) -> list[Any]:
    """Return `data` for JSON: wall-clock times, escaped text, and None for missing values."""
    index = pd.Index(data)
    if isinstance(index, pd.DatetimeIndex):
        timestamps = np.datetime_as_string(index.tz_localize(None).to_numpy(), unit="m")
        return np.where(index.isna(), np.array(None), timestamps).tolist()
    if not pd.api.types.is_numeric_dtype(index):
        return [escape_label(name) for name in index]
    return [float(f"{x:.7g}") if np.isfinite(x) else None for x in index.to_numpy(dtype=float)]


def build_metric_axis(metric: str, **overrides: Any) -> dict[str, Any]:
    is_ratio = metric in RATIOS
    number_formats = (
        {"tickformat": ".1~%", "hoverformat": ".1%"} if is_ratio else {"hoverformat": ",.4~r"}
    )
    return (
        {
            "title": {"text": escape_label(formatting.format_metric_label(metric))},
            "rangemode": "tozero",
        }
        | number_formats
        | overrides
    )


def build_titled_axis(text: str, **overrides: Any) -> dict[str, Any]:
    return {"title": {"text": text}} | overrides


def build_horizon_axis(horizon_count: int) -> dict[str, Any]:
    return build_titled_axis(
        "Horizon (periods ahead)", zeroline=False, dtick=1 if horizon_count <= 15 else None
    )


def build_line_trace(name: str, points: pd.Series, colour: str, **overrides: Any) -> dict[str, Any]:
    return {
        "name": escape_label(name),
        "x": to_json_values(points.index),
        "y": to_json_values(points),
        "mode": "lines+markers" if len(points) <= MAX_MARKERS else "lines",
        "line": {"color": colour, "width": 2},
        "marker": {"size": 5},
    } | overrides


def build_line_traces(table: pd.DataFrame, colours: dict[str, str]) -> list[dict[str, Any]]:
    """Return a trace for each model in `colours`, from its column of `table`."""
    return [build_line_trace(model, table[model], colour) for model, colour in colours.items()]


def build_band_trace(name: str, low: pd.Series, high: pd.Series, colour: str) -> dict[str, Any]:
    is_defined = low.notna() & high.notna()
    outline = build_line_trace(
        name, pd.concat([low[is_defined], high[is_defined][::-1]]), colour, hoverinfo="skip"
    )
    return outline | {
        "mode": "lines",
        "line": {"width": 0},
        "fill": "toself",
        "fillcolor": f"{colour}38",
    }


def build_bar_trace(name: str, lengths: pd.Series, colour: str) -> dict[str, Any]:
    """Return horizontal bars, to be drawn against `CATEGORY_AXIS`."""
    return {
        "type": "bar",
        "orientation": "h",
        "name": escape_label(name),
        "x": to_json_values(lengths),
        "y": to_json_values(lengths.index.astype(str)),
        "marker": {"color": colour},
    }


CATEGORY_AXIS = {"type": "category", "autorange": "reversed", "showgrid": False}


def build_reference_line(y: float) -> dict[str, Any]:
    """Return a dashed horizontal line at `y`, for a layout's `shapes`."""
    style = {"color": TEXT_COLOUR, "width": 1, "dash": "dash"}
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": style}
