"""Plot one series' forecasts against its actuals, as a plotly figure."""

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from backtest_pipeline import formatting
from backtest_pipeline.engine.actuals import Actuals
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.evaluation.scores import format_quantile_column
from backtest_pipeline.explain.choices import resolve_series
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.report_data import COLOURS, GREY, ReportData

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MAX_MODELS = 3
_MIN_HISTORY_PERIODS = 12


def plot_series(
    report: ReportData, archive: Archive, series: Any, models: str | Sequence[str] | None
) -> Figure:
    from plotly.graph_objects import Figure

    forecasts, study = report.result.forecasts, report.study
    if forecasts.empty:
        raise InputError("There is nothing to plot: no model passed the audit.")
    name = _select_series(forecasts, series)
    rows = forecasts[forecasts["series"] == name]
    rows = rows.assign(period=archive.grid.locate_instants(pd.DatetimeIndex(rows["event_time"])))
    quantiles = list(map(format_quantile_column, study.quantiles))
    # Where a model failed, the rows hold the baseline's forecast.
    rows.loc[rows["fallback"], ["forecast", *quantiles]] = np.nan
    colours, traces = _assign_colours(report, models), []
    if report.nominal_coverage and colours:
        model, colour = next(iter(colours.items()))
        label = (
            f"{formatting.format_percent(report.nominal_coverage, digits=0)} interval of {model}"
        )
        traces.append(
            _build_interval_trace(
                label, _split_into_segments(rows, model), quantiles[0], quantiles[-1], colour
            )
        )
    traces.append(
        charts.build_line_trace(
            "Actual", _get_actuals(archive, name, rows["period"]), charts.TEXT_COLOUR
        )
    )
    for model, colour in reversed(colours.items()):
        segments = [segment["forecast"] for segment in _split_into_segments(rows, model)]
        traces.append(charts.build_line_trace(model, _join_with_gaps(segments), colour))
    has_several_series = forecasts["series"].nunique() > 1
    layout = {
        "template": "plotly_white",
        "title": {
            "text": charts.escape_label(name if has_several_series else study.target_column),
            "x": 0.01,
        },
        "height": 400,
        "font": {"size": 12, "color": "#566070"},
        "margin": {"l": 10, "r": 10, "t": 80, "b": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "hovermode": "x unified",
        "xaxis": {"showgrid": False, "ticks": "outside", "automargin": True},
        "yaxis": charts.build_titled_axis(
            charts.escape_label(study.target_column), automargin=True
        ),
    }
    return Figure(traces, layout)


def _get_actuals(archive: Archive, series: str, forecast_periods: pd.Series) -> pd.Series:
    """Return the actuals over `forecast_periods`, and over half as many periods before them."""
    first, last = forecast_periods.agg(["min", "max"])
    periods = np.arange(first - max((last - first) // 2, _MIN_HISTORY_PERIODS), last + 1)
    labels = Actuals(archive, pd.Timestamp.now(tz="UTC")).labels
    series_indices = np.full(len(periods), archive.series.get_loc(series))
    return pd.Series(
        labels.get_cells(labels.find_positions(series_indices, periods))[0],
        archive.grid.to_event_times(periods),
    )


def _select_series(forecasts: pd.DataFrame, series: Any) -> str:
    volumes = forecasts["actual"].abs().groupby(forecasts["series"], observed=True).sum()
    return str(volumes.idxmax()) if series is None else resolve_series(volumes.index, series)


def _assign_colours(report: ReportData, models: str | Sequence[str] | None) -> dict[str, str]:
    available = list(report.result.forecasts["model"].unique())
    if models is None:
        best_first = [*report.compared_models, *report.models] if report.models else available[::-1]
        models = list(dict.fromkeys(best_first))[:_MAX_MODELS]
    models, palette = [models] if isinstance(models, str) else models, cycle(COLOURS)
    for model in (model for model in models if model not in available):
        hint = (
            suggest_closest(model, available) or f" There are {formatting.format_list(available)}."
        )
        raise InputError(f'There are no forecasts of "{model}".{hint}')
    return {model: GREY if model == report.baseline else next(palette) for model in models}


def _split_into_segments(rows: pd.DataFrame, model: str) -> list[pd.DataFrame]:
    """Return the latest forecast of `model` for each period, split at missing periods."""
    model_rows = rows[rows["model"] == model].sort_values(["period", "origin"])
    model_rows = model_rows.drop_duplicates("period", keep="last").set_index("event_time")
    return [
        segment
        for _, segment in model_rows.groupby((model_rows["period"].diff() > 1).cumsum().to_numpy())
    ]


def _join_with_gaps(segments: list[pd.Series]) -> pd.Series:
    """Return `segments` concatenated with NaN between them, which breaks the plotted line."""
    gaps = [pd.Series(np.nan, segment.index[-1:]) for segment in segments]
    return pd.concat([part for pair in zip(segments, gaps, strict=True) for part in pair][:-1])


def _build_interval_trace(
    label: str, segments: list[pd.DataFrame], low: str, high: str, colour: str
) -> dict[str, Any]:
    """Return a trace with one polygon per segment, since plotly fills across gaps between lines."""
    outlines = [pd.concat([segment[low], segment[high][::-1]]).dropna() for segment in segments]
    fill_colour = (
        f"rgba({','.join(str(int(colour[offset : offset + 2], 16)) for offset in (1, 3, 5))},0.15)"
    )
    fill_style = {"mode": "lines", "fill": "toself", "fillcolor": fill_colour, "hoverinfo": "skip"}
    return (
        charts.build_line_trace(label, _join_with_gaps(outlines), colour)
        | fill_style
        | {"line": {"width": 0}}
    )
