"""The chart of forecasts against actuals, for the total or for one selected series."""

from base64 import b64encode

import numpy as np
import pandas as pd

from backtest_pipeline.evaluation.scores import format_quantile_column
from backtest_pipeline.formatting import format_date_range, format_percent
from backtest_pipeline.metrics import divide_or_nan
from backtest_pipeline.reporting import charts
from backtest_pipeline.reporting.blocks import Picker
from backtest_pipeline.reporting.report_data import COLOURS, ReportData
from backtest_pipeline.reporting.sections.slices import list_linked_series
from backtest_pipeline.verdicts import DISQUALIFYING

MAX_VALUES = 2_200_000  # four characters each, which keeps the page under 15 MB
MAX_SLOTS = 20_000
MAX_MODELS = 3
# Relative to the median reported share. Below it, the total would show a false drop.
MIN_REPORTED_SHARE = 0.8
_SLOT_KEYS = ["origin", "horizon"]


def build_picker(report: ReportData) -> Picker | None:
    colours = _select_model_colours(report)
    if not colours:
        return None
    forecasts, focus = report.result.forecasts, next(iter(colours))
    rows = forecasts[forecasts["model"] == focus]
    all_slots = rows.groupby(_SLOT_KEYS).agg(
        time=("event_time", "first"), provisional=("provisional", "any")
    )
    slots = all_slots.tail(MAX_SLOTS).reset_index()
    levels = report.study.quantiles
    bound_columns = (
        [format_quantile_column(levels[n]) for n in (0, -1)] if report.nominal_coverage else []
    )
    layers = [
        (focus, "actual"),
        *((m, "forecast") for m in colours),
        *((focus, bound_column) for bound_column in bound_columns),
    ]
    all_series, required_series = _sort_series_by_error(report, rows), list_linked_series(report)
    max_series = max(MAX_VALUES // (len(layers) * len(slots)), len(required_series))
    series = all_series[
        all_series.isin(pd.Index(required_series).append(all_series).unique()[:max_series])
    ]
    slot = pd.MultiIndex.from_frame(slots[_SLOT_KEYS]).get_indexer(
        pd.MultiIndex.from_frame(forecasts[_SLOT_KEYS])
    )
    cube, notes = (
        _build_value_cube(forecasts, layers, series, slot),
        [f"{format_date_range(slots['time'].agg(['min', 'max']))}."],
    )
    if has_several_series := len(all_series) > 1:
        cube = np.concatenate([[_compute_total(forecasts, layers, slot)], cube])
        notes.append("Errors partly cancel in the total. Single series are listed worst first.")
    if len(series) < len(all_series) or len(slots) < len(all_slots):
        notes.append(
            f"To stay small, this file holds the {len(series):,} worst of "
            f"{len(all_series):,} series, at the last {slots['origin'].nunique():,} of "
            f"{rows['origin'].nunique():,} origins. forecasts.parquet has them all."
        )
    data = {
        "total": f"Total of all {len(all_series):,} series" if has_several_series else None,
        "series": series.astype(str).tolist(),
        "times": charts.to_json_values(slots["time"]),
        "horizons": slots["horizon"].tolist(),
        "newest": slots.drop_duplicates("time", keep="last").index.tolist(),
        "provisional": slots.index[slots["provisional"]].tolist(),
        "models": [
            {"name": charts.escape_label(m), "colour": colour} for m, colour in colours.items()
        ],
        "interval": f"{format_percent(report.nominal_coverage, digits=0)} interval"
        if bound_columns
        else None,
        "target": charts.escape_label(report.study.target_column),
        "values": _encode_values(cube),
    }
    return Picker(data, " ".join(notes))


def _select_model_colours(report: ReportData) -> dict[str, str]:
    """Return the colours of the models to draw, focus first, even if none is scored yet."""
    if report.models:
        chosen = list(dict.fromkeys([*report.compared_models, *report.colours]))[:MAX_MODELS]
        return {model: report.colours[model] for model in chosen}
    result = report.result
    ineligible = {
        *result.incomplete,
        *(m for m, v in result.verdicts.items() if v in DISQUALIFYING),
    }
    allowed = [model for model in result.forecasts["model"].unique() if model not in ineligible]
    return dict(zip(allowed[::-1][:MAX_MODELS], COLOURS, strict=False))


def _sort_series_by_error(report: ReportData, rows: pd.DataFrame) -> pd.Index:
    series = pd.Index(rows["series"].unique().tolist())
    if not report.models:
        return series
    errors = report.get_metrics_by("series")[report.metric][report.focus_model]
    return errors.reindex(series).sort_values(ascending=False, kind="stable").index


def _build_value_cube(
    forecasts: pd.DataFrame, layers: list[tuple[str, str]], series: pd.Index, slot: np.ndarray
) -> np.ndarray:
    """Return values indexed by series, layer (model, column) and slot (origin, horizon)."""
    codes, names = pd.factorize(forecasts["series"])
    series_index = series.get_indexer(names)[codes]
    cube = np.full((len(series), len(layers), slot.max() + 1), np.nan)
    for layer, (model, column) in enumerate(layers):
        rows = (forecasts["model"] == model).to_numpy() & (slot >= 0) & (series_index >= 0)
        cube[series_index[rows], layer, slot[rows]] = forecasts[column].to_numpy(dtype=float)[rows]
    return cube


def _compute_total(
    forecasts: pd.DataFrame, layers: list[tuple[str, str]], slot: np.ndarray
) -> np.ndarray:
    """Return, by layer and slot, the sum over the series that have an actual.

    Where too few have one, return the forecast of all series and no actual. Interval bounds are
    NaN, since they are not additive.
    """
    actual, forecast = (forecasts[name].to_numpy(dtype=float) for name in ("actual", "forecast"))
    has_actual, total = ~np.isnan(actual), np.full((len(layers), slot.max() + 1), np.nan)

    def sum_by_slot(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.bincount(slot[rows], values[rows], total.shape[1])

    row_masks = {
        model: (forecasts["model"] == model).to_numpy() & (slot >= 0) for model, _ in layers
    }
    focus, size = row_masks[layers[0][0]], np.abs(np.nan_to_num(forecast)) + np.finfo(float).eps
    reported = divide_or_nan(sum_by_slot(size, focus & has_actual), sum_by_slot(size, focus))
    median_reported = np.median(reported[reported > 0]) if (reported > 0).any() else 1
    is_sufficient = reported >= MIN_REPORTED_SHARE * median_reported
    total[0] = np.where(is_sufficient, sum_by_slot(actual, focus & has_actual), np.nan)
    for layer, rows in enumerate(row_masks.values(), 1):
        total[layer] = np.where(
            is_sufficient, sum_by_slot(forecast, rows & has_actual), sum_by_slot(forecast, rows)
        )
    return total


def _encode_values(cube: np.ndarray) -> str:
    """Base64-encode the top three bytes of each rounded float32: nearly five decimal digits."""
    with np.errstate(over="ignore"):
        bits = (cube.astype(np.float32).view(np.uint32) + 0x80).astype(">u4")
    return b64encode(bits.reshape(-1, 1).view(np.uint8)[:, :3].tobytes()).decode()
