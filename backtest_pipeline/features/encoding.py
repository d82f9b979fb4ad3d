"""Encode feature columns as an estimator's input matrix, fitted on a fold's training rows."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

_MAX_CATEGORIES = 200
_TAIL_ROWS = 20  # rows outside the typical range, on each side
_MAX_TAIL_SHARE = 0.05  # upper bound on their share of all rows
_OUTLIER_MARGIN = 1.5  # in widths of the typical range
_MIN_PRESENT_VALUES = 6
_RANGE_SAMPLE_ROWS = 4000

Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Encoder:
    """Encodes with NumPy, since scikit-learn's transformers would take longer than a linear fit.

    With `handles_missing`, as for trees, numbers are unchanged and categories are integer codes.
    Otherwise numbers are standardized and mean-imputed, and categories are one-hot encoded. A
    category absent from the training rows is a missing value.

    A value outside its column's `bounds` is replaced by the median, since there is too little
    training data there. Examples are a level shift, or a series a hundredth the size of the others.
    """

    handles_missing: bool
    numbers: dict[str, tuple[float, float]]  # mean and standard deviation
    categories: dict[str, pd.Index]
    bounds: dict[str, np.ndarray]  # lower bound, median and upper bound

    @classmethod
    def fit(
        cls,
        columns: Columns,
        categorical: set[str],
        handles_missing: bool,
        bounded: Container[str] = (),
    ) -> Encoder:
        numbers, categories, bounds = {}, {}, {}
        for name, values in columns.items():
            if values.dtype == object or (name in categorical and not handles_missing):
                if len(categories_seen := _select_categories(values)):
                    categories[name] = categories_seen
                continue
            present = values[~np.isnan(values)] if np.isnan(values.sum()) else values
            if not len(present):
                continue
            if name in bounded:
                bounds[name] = estimate_inlier_range(present)
            # Drop constant columns: scaling would amplify their round-off error.
            if (
                present[0] != present[-1]
                or np.ptp(present)
                or (handles_missing and present is not values)
            ):
                numbers[name] = (0.0, 1.0) if handles_missing else _compute_mean_and_std(present)
        return cls(handles_missing, numbers, categories, bounds)

    @property
    def names(self) -> list[str]:
        if self.handles_missing:
            return [*self.numbers, *self.categories]
        return [
            *self.numbers,
            *(
                f"{n}={c}"
                for n, categories_seen in self.categories.items()
                for c in categories_seen
            ),
        ]

    def is_within_bounds(self, columns: Columns, row_count: int) -> np.ndarray:
        is_outlier = np.zeros(row_count, bool)
        for name, (low, _, high) in self.bounds.items():
            is_outlier |= (columns[name] < low) | (columns[name] > high)
        return ~is_outlier

    def encode_training_rows(self, columns: Columns, row_count: int) -> np.ndarray:
        """Encode a subset of the training rows. Nearly empty columns become 0, since trees fail on
        them.
        """
        matrix = self.encode_rows(columns, row_count)
        if self.handles_missing:
            # Early stopping may hold out a tenth of the rows, including the few present values.
            matrix[:, row_count - np.isnan(matrix).sum(0) < min(row_count, _MIN_PRESENT_VALUES)] = 0
        return matrix

    def encode_rows(self, columns: Columns, row_count: int) -> np.ndarray:
        if not self.names:
            return np.zeros((row_count, 1))  # The estimator then learns a constant.
        matrix = np.empty((row_count, len(self.names)), order="F")
        missing_column = np.full(row_count, np.nan)
        for column_index, (name, (mean, std)) in enumerate(self.numbers.items()):
            column = matrix[:, column_index]
            values = columns.get(name, missing_column)
            if name in self.bounds:
                low, median, high = self.bounds[name]
                if (is_outlier := (values < low) | (values > high)).any():
                    values = np.where(is_outlier, median, values)
            np.subtract(values, mean, out=column, casting="unsafe")
            if not self.handles_missing:
                column *= 1 / std
                column[np.isnan(column)] = 0
        column_index = len(self.numbers)
        for name, categories_seen in self.categories.items():
            codes, known = columns.get(name, missing_column), categories_seen.to_numpy()
            if categories_seen.dtype == object:
                codes, known = categories_seen.get_indexer(codes), np.arange(len(categories_seen))
            if self.handles_missing:
                matrix[:, column_index] = np.where(codes < 0, np.nan, codes)
            else:
                matrix[:, column_index : column_index + len(categories_seen)] = (
                    codes == known[:, None]
                ).T
            column_index += 1 if self.handles_missing else len(categories_seen)
        return matrix


def estimate_inlier_range(values: np.ndarray) -> np.ndarray:
    """Return the lower outlier bound, the median and the upper outlier bound of `values`."""
    step = 1 + len(values) // _RANGE_SAMPLE_ROWS | 1
    sample = np.sort(values[::step])
    tail_count = int(min(_TAIL_ROWS / step, _MAX_TAIL_SHARE * len(sample)))
    low, median, high = sample[[tail_count, len(sample) // 2, -1 - tail_count]]
    margin = _OUTLIER_MARGIN * (high - low) or np.inf
    return np.array([low - margin, median, high + margin])


def _compute_mean_and_std(values: np.ndarray) -> tuple[float, float]:
    centred = values - (mean := values.mean())
    return mean, np.sqrt(centred @ centred / len(values))


def _select_categories(values: np.ndarray) -> pd.Index:
    """Return up to `_MAX_CATEGORIES` most frequent values, in an order independent of row order."""
    categories_seen = pd.Index(pd.unique(values), dtype=values.dtype).dropna()
    categories_seen = categories_seen[
        np.argsort(
            categories_seen.astype(str) if categories_seen.dtype == object else categories_seen
        )
    ]
    if len(categories_seen) <= _MAX_CATEGORIES:
        return categories_seen
    counts = np.bincount(categories_seen.get_indexer(values) + 1)[1:]
    return categories_seen[np.sort(np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES])]
