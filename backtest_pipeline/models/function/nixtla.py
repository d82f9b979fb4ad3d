"""Building the arguments of a `nixtla_layout` function, and reading the frame that it returns."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.durations import BUSINESS_DAY
from backtest_pipeline.features.availability_schema import AvailabilityRecord, select_latest_records
from backtest_pipeline.ingest.table.record_keys import encode_record_keys
from backtest_pipeline.models.base import Prediction
from backtest_pipeline.models.estimator.factory import SEED
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.function.nixtla_covariates import read_covariates, select_covariates
from backtest_pipeline.runtime.portable.nixtla import NixtlaArguments, NixtlaLayout

_KEYS = ["unique_id", "ds"]
_BOUND = re.compile(r".+-(lo|hi)-(\d+(?:\.\d+)?)")
_PERIODS_TO_INFER_FREQUENCY = 30


def predict_with_layout(call_nixtla: Callable, layout: NixtlaLayout, fold: Fold) -> Prediction:
    """`call_nixtla` is that method of a `LoadedFunction`, in this interpreter or another."""
    rows, labels, names = fold.rows, fold.snapshot.labels, fold.snapshot.series
    first = min(labels.earliest_periods.min(), rows.periods.min()) - _PERIODS_TO_INFER_FREQUENCY
    dates = _get_naive_dates(
        fold, np.arange(first, max(rows.periods.max(), labels.latest_periods.max()) + 1)
    )
    calendar, business_days = pd.DataFrame({"ds": dates}), fold.study.frequency == BUSINESS_DAY
    covariates = select_covariates(fold, layout.covariates)
    outputs, availability = [], list[AvailabilityRecord]()
    positions = np.arange(len(labels.present_series))
    for batch in positions[:, None] if layout.per_series else [positions]:
        arguments, batch_availability = _build_arguments(fold, batch, covariates)
        output = call_nixtla(arguments, calendar, business_days, SEED)
        outputs.append(_add_key_columns(output, names[labels.present_series[batch]]))
        availability += batch_availability
    output = pd.concat(outputs)
    series = names.get_indexer(output["unique_id"].astype(str))
    steps = dates.get_indexer(pd.DatetimeIndex(output["ds"]))
    usable = (series >= 0) & (steps >= 0)
    keys = pd.Index(encode_record_keys(series[usable], steps[usable] + first))
    if not keys.is_unique:
        raise ValueError("it returned more than one row for a unique_id and ds.")
    due = output[usable].set_axis(keys).reindex(encode_record_keys(rows.series, rows.periods))
    value_columns = [str(name) for name in due if name not in (*_KEYS, *covariates)]
    point, quantiles = _select_columns(value_columns, layout.level)
    return Prediction(
        rows,
        due[point].to_numpy(float, na_value=np.nan),
        {level: due[name].to_numpy(float, na_value=np.nan) for level, name in quantiles.items()},
        availability=select_latest_records(availability),
    )


def _build_arguments(
    fold: Fold, positions: np.ndarray, covariates: list[str]
) -> tuple[NixtlaArguments, list[AvailabilityRecord]]:
    """Return the arguments for the series at `positions` in `labels.present_series`.

    These libraries count steps, so each series has a row for every period from its first known
    value to `h` periods after its last.
    """
    labels, names = fold.snapshot.labels, fold.snapshot.series
    earliest, latest = labels.earliest_periods[positions], labels.latest_periods[positions]
    due = fold.rows[np.isin(fold.rows.series, labels.present_series[positions])]
    h = max(1, int(due.periods.max() - latest.min()))
    starts = np.minimum(earliest, due.periods.min())
    lengths = latest + h - starts + 1
    series = np.repeat(labels.present_series[positions], lengths)
    periods = np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
    values, availability = read_covariates(fold, covariates, series, periods)
    first = periods.min()
    dates = _get_naive_dates(fold, np.arange(first, periods.max() + 1))
    keys = pd.DataFrame({"unique_id": names[series], "ds": dates[periods - first]})
    table = pd.concat([keys, values], axis=1)
    is_ahead = periods > np.repeat(latest, lengths)
    is_history = ~is_ahead & (periods >= np.repeat(earliest, lengths))
    is_due = (periods >= due.periods.min()) & (periods <= due.periods.max())
    df, future, ahead = (table[k].reset_index(drop=True) for k in (is_history, is_due, is_ahead))
    target = labels.get_cells(labels.find_positions(series[is_history], periods[is_history]))[0]
    df.insert(len(_KEYS), "y", pd.Series(target).interpolate())
    return NixtlaArguments(df, h, future, ahead if covariates else None), availability


def _select_columns(names: list[str], yhat_level: float | None) -> tuple[str, dict[float, str]]:
    """Return the name of the point forecast column, and the quantile columns by level."""
    bounds = {n: (m[1], float(m[2])) for n in names if (m := _BOUND.fullmatch(n))}
    if yhat_level and "yhat_lower" in names:
        bounds |= {"yhat_lower": ("lo", yhat_level), "yhat_upper": ("hi", yhat_level)}
    quantiles = {
        round(0.5 + (level if side == "hi" else -level) / 200, 10): name
        for name, (side, level) in bounds.items()
    }
    quantiles |= {float(n[1:]): n for n in names if re.fullmatch(r"q0\.0*[1-9]\d*", n)}
    others = [name for name in names if name not in quantiles.values()]
    points = [name for name in ("forecast", "yhat") if name in names][:1] or others
    if len(points) != 1:
        raise ValueError(
            f"it must return one model's forecasts, and gave {', '.join(points) or 'none'}. "
            "Make each a model of its own, or call one column `forecast`."
        )
    return points[0], quantiles


def _get_naive_dates(fold: Fold, periods: np.ndarray) -> pd.DatetimeIndex:
    """Return evenly spaced naive dates. Sub-daily periods use the origin's UTC offset."""
    dates = fold.snapshot.grid.to_dates(periods)
    return dates if dates.tz is None else dates.tz_convert(None) + fold.origin.utcoffset()


def _add_key_columns(output: Any, names: pd.Index) -> pd.DataFrame:
    if isinstance(output, pd.DataFrame):
        indexed = [key for key in _KEYS if key in output.index.names and key not in output]
        output = output.reset_index(indexed) if indexed else output
        if "unique_id" not in output and len(names) == 1:
            output = output.assign(unique_id=names[0])
    if not isinstance(output, pd.DataFrame) or not {*_KEYS} <= {*output}:
        raise ValueError("it must return a pandas frame with unique_id, ds and the forecast.")
    return output
