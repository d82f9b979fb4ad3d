"""Compare a forecaster's outputs from two runs, and score an output against actuals."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError

# As a share of an entry's largest value, by the size of its floats in bytes.
_ROUND_OFF = {2: 1e-2, 4: 1e-5}
_DOUBLE_ROUND_OFF = 1e-10


@dataclass(frozen=True)
class Change:
    """How one entry of an output, an array or a frame's column, differs between two runs."""

    entry: str
    moved: int
    total: int
    largest: float = np.inf  # absolute difference; infinite for a non-numeric change
    reshaped: bool = False


def compare_outputs(before: Any, after: Any, entry: str = "") -> Iterator[Change]:
    """Yield the entries that differ by more than row order, an unnamed index and round-off."""
    if before is after:
        return
    before, after = _normalize_output(before), _normalize_output(after)
    if type(before) is not type(after):
        yield Change(entry, 1, 1, reshaped=True)
    elif isinstance(before, dict):
        for name in before | after:
            child_entry = f"{entry}.{name}" if entry else str(name)
            if name in before and name in after:
                yield from compare_outputs(before[name], after[name], child_entry)
            else:
                yield Change(child_entry, 1, 1, reshaped=True)
    elif isinstance(before, pd.DataFrame):
        yield from _compare_frames(before, after, entry)
    else:
        yield from _compare_arrays(before, after, entry)


def compute_mean_absolute_error(output: Any, actuals: Any) -> float | None:
    """Return None if no forecast has an actual. Frames are joined on their common label columns."""
    forecast, actual = _normalize_output(output), _normalize_output(actuals)
    if isinstance(forecast, pd.DataFrame) and isinstance(actual, pd.DataFrame):
        actual_column = _select_value_column(actual, "actual")
        labels = [
            name
            for name in _list_label_columns(forecast)
            if name in actual and name != actual_column
        ]
        if labels:
            forecast_column = _select_value_column(forecast.drop(columns=labels), "forecast")
            labelled = forecast[labels].assign(forecast=forecast[forecast_column])
            forecast = actual = labelled.merge(
                actual[labels].assign(actual=actual[actual_column]), on=labels
            )
    forecast_values, actual_values = (
        _extract_numbers(forecast, "forecast"),
        _extract_numbers(actual, "actual"),
    )
    if forecast_values.shape != actual_values.shape:
        return None
    errors = np.abs(forecast_values - actual_values)
    errors = errors[np.isfinite(errors)]
    return float(errors.mean()) if len(errors) else None


def _select_value_column(frame: pd.DataFrame, default_name: str) -> str:
    numeric = frame.select_dtypes("number").columns
    if default_name in frame:
        return default_name
    if numeric.empty:
        raise InputError(
            f'Cannot score the leak: name the column that holds the values "{default_name}".'
        )
    return numeric[-1]


def _extract_numbers(table: Any, default_name: str) -> np.ndarray:
    if isinstance(table, dict):
        table = table.get(default_name, [])
    if isinstance(table, pd.DataFrame):
        table = table[_select_value_column(table, default_name)]
    return np.asarray(table, dtype=float).ravel()


def _normalize_output(output: Any) -> dict | pd.DataFrame | np.ndarray:
    if isinstance(output, pd.Series):
        output = output.to_frame("forecast")
    if isinstance(output, pd.DataFrame):
        has_default_index = output.index.name is None and output.index.dtype.kind in "iu"
        frame = output.reset_index(drop=has_default_index, allow_duplicates=True).infer_objects()
        names = pd.Series([str(name) for name in frame.columns], dtype=object)
        repeat = names.groupby(names).cumcount()
        return frame.set_axis(names.where(repeat == 0, names + "." + repeat.astype(str)), axis=1)
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, list | tuple) and not all(map(np.isscalar, output)):
        if all(isinstance(row, Mapping) and all(map(_is_cell, row.values())) for row in output):
            return _normalize_output(pd.DataFrame(output))
        return dict(enumerate(output))
    if is_dataclass(output) or _has_identity_equality(output):
        return dict(vars(output))
    return np.atleast_1d(sorted(output, key=str) if isinstance(output, set) else output)


def _is_cell(value: Any) -> bool:
    return pd.api.types.is_scalar(value)


def _has_identity_equality(output: Any) -> bool:
    return type(output).__eq__ is object.__eq__ and hasattr(output, "__dict__")


def _list_label_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns that identify a row. Integer columns go last, as they may be forecasts."""
    labels = [name for name in frame if frame[name].dtype.kind != "f"]
    return sorted(labels, key=lambda name: frame[name].dtype.kind in "iub")


def _compare_frames(before: pd.DataFrame, after: pd.DataFrame, entry: str) -> Iterator[Change]:
    if len(before) != len(after):
        yield Change(entry, abs(len(before) - len(after)), len(before), reshaped=True)
    elif not before.equals(after):
        labels = _list_label_columns(before)
        if labels and before.shape[1] > 1 and set(before) == set(after):
            order = [*labels, *before.columns.difference(labels)]
            before, after = (
                frame.sort_values(order, key=_to_sort_key) for frame in (before, after)
            )
        yield from compare_outputs(_to_arrays(before), _to_arrays(after), entry)


def _to_sort_key(column: pd.Series) -> pd.Series:
    return column if column.dtype.kind in "iufbmM" else column.astype(object).map(str)


def _to_arrays(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    return {name: column.to_numpy() for name, column in frame.items()}


def _compare_arrays(before: np.ndarray, after: np.ndarray, entry: str) -> Iterator[Change]:
    if before.shape != after.shape:
        yield Change(entry, abs(len(before) - len(after)) or len(after), len(before), reshaped=True)
        return
    if {before.dtype.kind, after.dtype.kind} <= set("iufb"):
        distance = _compute_distances(before, after)
    else:
        missing = pd.isna(before), pd.isna(after)
        differs = missing[0] != missing[1]
        present = ~(missing[0] | missing[1])
        differs[present] = before[present] != after[present]
        distance = np.full(differs.sum(), np.inf)
    if len(distance):
        yield Change(entry, len(distance), before.size, float(distance.max()))


def find_changed_numbers(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return a mask of the numbers that differ by more than round-off."""
    differs = (before != after) & ((before == before) | (after == after))
    if before.dtype.kind == "f" and differs.any():
        old = before[differs].astype(float)
        scale = np.abs(old).max(where=np.isfinite(old), initial=0)
        round_off = scale * _ROUND_OFF.get(before.itemsize, _DOUBLE_ROUND_OFF)
        differs[differs] = ~(np.abs(old - after[differs].astype(float)) <= round_off)
    return differs


def _compute_distances(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the absolute difference of each number that changed."""
    moved = find_changed_numbers(before, after)
    distance = np.abs(before[moved].astype(float) - after[moved].astype(float))
    distance[np.isnan(distance)] = np.inf
    return distance
