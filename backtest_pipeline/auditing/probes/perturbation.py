"""Perturb some rows of a column, keeping its dtype."""

from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.probes.frames import is_time

NEW_LABEL = "!planted"  # sorts before real labels, so it shifts any codes derived from them

# A refitted model undoes a change that is applied to every row alike: a line flips its slope, and a
# tree its splits. So `mirrored` treats some rows differently. Steps of the golden ratio spread
# those evenly, and align with no season or version count.
_OUTLIER_MASK = (0.5 + 0.618034 * np.arange(1009)) % 1 < 0.15

Range = tuple[float, float]


def perturb_column(
    column: pd.Series,
    observed: Range,
    rows: np.ndarray,
    kind: str,
    in_range: bool,
    draws: np.ndarray,
) -> Any:
    """Return the array of `column` with `rows` perturbed: `high`, `low`, `blank` or `mirrored`.

    `in_range` keeps values within `observed`. `draws` holds a number in [0, 1) for each row. Text
    and integers often select the rows whose measurements are read, so `high` leaves text unchanged
    and `low` leaves half of both.
    """
    dtype_kind = column.dtype.kind
    values = column.array.copy()
    if kind == "low" and dtype_kind not in "fb":
        half = draws < max(0.5, draws.min(initial=1) + 1e-6)
        rows, draws = rows[half], draws[half] * 2 % 1
    if kind == "mirrored" and dtype_kind not in "iuf":  # Two labels can only be swapped, or left.
        swapped = ~np.resize(_OUTLIER_MASK, len(rows))
        rows, draws = rows[swapped], draws[swapped]
    if dtype_kind in "iuf":
        values[rows] = _perturb_numbers(column, observed, rows, kind, in_range, draws)
    elif dtype_kind == "b":
        flipped = ~values[rows].to_numpy(dtype=bool, na_value=False)
        values[rows] = {"high": True, "low": False}.get(kind, flipped)
    elif is_time(column) or dtype_kind == "m":
        offset = pd.Timedelta(days=0 if in_range else 400)
        values[rows] = column.min() - offset if kind == "low" else column.max() + offset
    elif kind != "high":
        _replace_labels(values, rows, kind == "blank" and not in_range, draws)
    is_nullable = dtype_kind not in "iub" or not isinstance(column.dtype, np.dtype)
    if kind == "blank" and not in_range and is_nullable:
        values[rows[draws <= max(0.5, draws.min(initial=1))]] = None
    return values


def _perturb_numbers(
    column: pd.Series,
    observed: Range,
    rows: np.ndarray,
    kind: str,
    in_range: bool,
    draws: np.ndarray,
) -> Any:
    dtype = np.dtype(getattr(column.dtype, "numpy_dtype", column.dtype))
    low, high = observed
    span, size = high - low, max(abs(low), abs(high), 1)
    if kind == "mirrored":
        # Another level, spread and order, all within the range, which a validation accepts.
        old = column.array[rows].to_numpy(dtype=float, na_value=np.nan)
        new = old * -0.25
        new += high + low / 4 + (0 if span else size)
        new[np.resize(_OUTLIER_MASK, len(rows))] -= 0.6 * (span or size)
        if dtype.kind != "f" and span:
            new = np.where(np.rint(new) == old, low, new)
    elif in_range:
        shares = {"high": 1 - draws / 8, "low": draws / 8, "blank": draws}
        new = (low + span * shares[kind].astype(float)).clip(low, high)
        if kind == "blank" and low <= 0 <= high:
            new[draws < 0.25] = 0
    elif kind == "blank":
        new = np.zeros(len(rows))
    else:
        # The draws reorder the rows, which a common factor would not.
        new = (draws + np.float64(0.1)) * (100 * size if kind == "high" else -100 * size)
    if dtype.kind == "f":
        return new.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    return (
        np.rint(np.nan_to_num(new))
        .clip(max(limits.min, -(2**62)), min(limits.max, 2**62))
        .astype(dtype)
    )


def get_observed_range(column: pd.Series) -> Range:
    """Return the minimum and maximum of the finite numbers in `column`, or zeros if it has none."""
    numbers = column.to_numpy(dtype=float, na_value=np.nan) if column.dtype.kind in "iuf" else []
    finite = np.extract(np.isfinite(numbers), numbers)
    return (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)


def _replace_labels(values: Any, rows: np.ndarray, add_new_label: bool, draws: np.ndarray) -> None:
    """Give each of `rows` another label of the column; with `add_new_label`, some get a new one."""
    labels = pd.Series(values, copy=False)
    # Lists and dicts in cells cannot be hashed; their text can.
    codes = pd.factorize(labels.map(str, na_action="ignore") if labels.dtype == object else labels)[
        0
    ]
    distinct_codes, examples = np.unique(codes, return_index=True)
    examples = examples[distinct_codes >= 0]
    if len(examples):
        step = 1 + (draws * 7919 % 1 * (len(examples) - 1)).astype(int)
        values[rows] = values[examples[(codes[rows] + step) % len(examples)]]
    if add_new_label and pd.api.types.infer_dtype(labels) == "string":
        values[rows[draws > 0.75]] = NEW_LABEL
