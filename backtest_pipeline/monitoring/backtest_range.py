"""Compare the accuracy of issued forecasts with its range in the backtest."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from backtest_pipeline.metrics import Errors, compute_metric, compute_row_terms, divide_or_nan

ALL_HORIZONS = "all"
MIN_ORIGINS = 5
CONSECUTIVE_ORIGINS = 3

_MAX_BANDS = 7
_MIN_SCORED_SHARE = 0.8
# Bands use a smaller tail probability, since there are many comparisons. With 0.025, four years of
# the Auckland counts and the rides example give three false alarms, and with 0.005 none.
_TAIL_PROBABILITY, _BAND_TAIL_PROBABILITY = 0.025, 0.005
_OUTLIER_DEVIATIONS = 5  # median absolute deviations
_SEVERE_ERROR_FACTOR = 3  # times the backtest's typical error; one such origin raises the alarm

# For each measure: the sides that are checked, and the minimum difference from the backtest's mean.
_MEASURES = {
    "error": ("high", np.log(1.2)),
    "bias": ("low high", 0.02),
    "coverage": ("low", 0.15),
    "error against the baseline": ("high", np.log(1.2)),
    "baseline's error": ("high", np.log(1.2)),
    "baseline's bias": ("low high", 0.02),
}
_RATIO_MEASURES = [name for name in _MEASURES if "error" in name]  # compared on a log scale
_ALARM_MEASURES = list(_MEASURES)[:4]  # the others only diagnose the cause


def compute_measures(rows: pd.DataFrame, horizon: int) -> pd.DataFrame:
    """Return the measures by origin and horizon band, where most rows have a final actual.

    `rows` has origin, horizon, forecast, baseline, actual and any quantiles.
    """
    width = -(-horizon // _MAX_BANDS)
    band_start = (rows["horizon"] - 1) // width * width + 1
    band = band_start.astype(str)
    if width > 1:
        band += "-" + (band_start + width - 1).clip(upper=horizon).astype(str)
    bands = [pd.Series(ALL_HORIZONS, rows.index)]
    if horizon > 1:
        bands.append(band)
    return pd.concat(_compute_band_measures(rows, grouping.rename("horizon")) for grouping in bands)


def _compute_band_measures(rows: pd.DataFrame, band: pd.Series) -> pd.DataFrame:
    groups = rows["actual"].astype(float).abs().groupby([rows["origin"], band])
    slices, scored, volume = groups.ngroup().to_numpy(), groups.count(), groups.sum()
    model, baseline = _build_errors(rows, "forecast"), _build_errors(rows, "baseline")
    error, bias = _compute_error_and_bias(model, slices, volume.to_numpy())
    baseline_error, baseline_bias = _compute_error_and_bias(baseline, slices, volume.to_numpy())
    coverage = compute_metric("coverage", model, slices) if model.quantiles else np.nan
    columns = (
        error,
        bias,
        coverage,
        divide_or_nan(error, baseline_error),
        baseline_error,
        baseline_bias,
    )
    table = pd.DataFrame(dict(zip(_MEASURES, columns, strict=True)), scored.index)
    has_enough_actuals = (scored >= _MIN_SCORED_SHARE * groups.size()) & (volume > 0)
    return table.assign(rows=scored.astype(float))[has_enough_actuals]


def _build_errors(rows: pd.DataFrame, column: str) -> Errors:
    bounds, ends = rows.filter(regex=r"^q\d").dropna(axis=1, how="all"), {}
    if bounds.shape[1] > 1:
        # Coverage needs only the bounds, not their levels. A row with no interval is not covered.
        ends = {0.0: bounds.min(axis=1).fillna(np.inf), 1.0: bounds.max(axis=1).fillna(-np.inf)}
    actual, forecast = (rows[name].to_numpy(dtype=float) for name in ("actual", column))
    quantiles = {level: end.to_numpy(dtype=float) for level, end in ends.items()}
    return Errors(actual, forecast, np.ones(len(rows)), quantiles)


def _compute_error_and_bias(
    errors: Errors, slices: np.ndarray, volume: np.ndarray
) -> list[np.ndarray]:
    """Return WAPE, and the bias as a share of the same `volume`. NaN where nothing was forecast."""
    by_slice = (
        pd.Series(compute_row_terms(name, errors)).groupby(slices) for name in ("wape", "bias")
    )
    return [divide_or_nan(grouped.sum(min_count=1).to_numpy(), volume) for grouped in by_slice]


def compare_with_backtest(
    live: pd.DataFrame, backtest: pd.DataFrame, nominal_coverage: float
) -> pd.DataFrame:
    """Return a row per live origin, band and measure, with the backtest's range for one origin.

    `nominal_coverage` is the share of actuals that the intervals should cover.
    """
    table = _to_long_format(live[list(_MEASURES)]).rename("value").reset_index()
    table = table.merge(
        _compute_limits(backtest).reset_index(), how="left", on=["horizon", "measure"]
    )
    # Intervals that were too wide in the backtest may narrow, and small samples vary by chance.
    row_counts = (
        live["rows"].reindex(pd.MultiIndex.from_frame(table[["origin", "horizon"]])).to_numpy()
    )
    tolerance = np.maximum(
        2 * np.sqrt(nominal_coverage * (1 - nominal_coverage) / row_counts),
        _MEASURES["coverage"][1],
    )
    floor = np.minimum(table["low"], nominal_coverage - tolerance)
    table["low"] = table["low"].mask(table["measure"] == "coverage", floor)
    return table.assign(beyond=(table["value"] > table["high"]) | (table["value"] < table["low"]))


def _to_long_format(wide: pd.DataFrame) -> pd.Series:
    return wide.rename_axis(columns="measure").stack().dropna()


def _compute_limits(backtest: pd.DataFrame) -> pd.DataFrame:
    logs = {name: np.log(backtest[name].clip(1e-6)) for name in _RATIO_MEASURES}
    past, groups = _to_long_format(backtest[list(_MEASURES)].assign(**logs)), ["horizon", "measure"]
    # Winsorize, so that one outlier in the backtest cannot make the range uselessly wide.
    median = past.groupby(groups).transform("median")
    deviation = (past - median).abs().groupby(groups).transform("median")
    max_deviation = np.maximum(
        _OUTLIER_DEVIATIONS * deviation, 2 * _get_min_differences(past.index)
    )
    ranges = (
        past.clip(median - max_deviation, median + max_deviation)
        .groupby(groups)
        .agg(["mean", "std", "count"])
    )
    ranges = ranges[ranges["count"] >= MIN_ORIGINS]
    tails = np.where(
        ranges.index.get_level_values("horizon") == ALL_HORIZONS,
        _TAIL_PROBABILITY,
        _BAND_TAIL_PROBABILITY,
    )
    margin = compute_prediction_margin(ranges["std"], ranges["count"], tails)
    margin = np.maximum(margin, _get_min_differences(ranges.index))
    limits, names = (
        pd.DataFrame({"usual": ranges["mean"]}),
        ranges.index.get_level_values("measure"),
    )
    for side, sign in (("low", -1), ("high", 1)):
        is_checked = np.array([side in _MEASURES[name][0] for name in names], dtype=bool)
        limits[side] = (ranges["mean"] + sign * margin).where(is_checked)
    limits[names.isin(_RATIO_MEASURES)] = np.exp(limits[names.isin(_RATIO_MEASURES)])
    return limits


def _get_min_differences(index: pd.Index) -> np.ndarray:
    return np.array([_MEASURES[name][1] for name in index.get_level_values("measure")])


def compute_prediction_margin(
    standard_deviation: pd.Series, count: pd.Series, tail: float | np.ndarray
) -> pd.Series:
    """Return the distance above the mean that a new value exceeds with probability `tail`."""
    return stdtrit(count - 1, 1 - tail) * standard_deviation * np.sqrt(1 + 1 / count)


def select_alarms(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table` where a measure stays out of range, or the latest error is severe.

    A single outlier, such as a holiday week, occurs every year and raises no alarm.
    """
    checked = table[table["measure"].isin(_ALARM_MEASURES)].sort_values("origin", kind="stable")
    latest = checked.groupby(["horizon", "measure"]).tail(CONSECUTIVE_ORIGINS)
    is_persistent = (
        latest.groupby(["horizon", "measure"])["beyond"].transform("sum") == CONSECUTIVE_ORIGINS
    )
    is_overall = (latest["horizon"] == ALL_HORIZONS) & (latest["measure"] == "error")
    is_last = is_overall & (latest["origin"] == latest["origin"][is_overall].max())
    is_severe = is_last & (
        latest["value"] > np.maximum(_SEVERE_ERROR_FACTOR * latest["usual"], 2 * latest["high"])
    )
    return latest[is_persistent | is_severe]


def describe_alarms(alarms: pd.DataFrame) -> list[str]:
    """Return a line per measure in `alarms`, preferring the band of all horizons."""
    lines = []
    for name, rows in alarms.groupby("measure", sort=False):
        bands = list(rows["horizon"].unique())
        band = ALL_HORIZONS if ALL_HORIZONS in bands else bands[0]
        last = rows[rows["horizon"] == band].iloc[-1]
        limit = last["high"] if last["value"] > last["high"] else last["low"]
        band_label = "over all horizons" if band == ALL_HORIZONS else f"at horizon {band}"
        lines.append(
            f"The {name} {band_label} is {last['value']:.1%}. In the backtest it was usually "
            f"{last['usual']:.1%}, and seldom beyond {limit:.1%}."
        )
    return lines
