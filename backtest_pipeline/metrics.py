"""The metrics. Each but `p90` and `rmsse` is a ratio of two sums over rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.runtime.chunks import iter_chunks
from backtest_pipeline.runtime.workers.resources import map_in_threads

POINT_METRICS = (
    "mae",
    "rmse",
    "bias",
    "relative_bias",
    "wape",
    "mape",
    "smape",
    "mase",
    "rmsse",
    "p90",
    "cost",
)
INTERVAL_METRICS = ("coverage", "width", "interval_score")
RATIOS = ("relative_bias", "wape", "mape", "smape", "coverage")
SIGNED = ("bias", "relative_bias")

_VOLUME_NORMALIZED_METRICS = ("wape", "relative_bias")
# With `weight`, these are weighted means, since the weight would cancel in each row's ratio.
_UNITLESS_METRICS = ("mape", "smape", "mase")


@dataclass(frozen=True)
class Errors:
    """Row-aligned forecasts and actuals."""

    actual: np.ndarray
    forecast: np.ndarray
    scale: np.ndarray
    quantiles: dict[float, np.ndarray]
    under: float = 1
    over: float = 1
    weight: np.ndarray | None = None  # value per unit
    # For RMSSE:
    squared_scale: np.ndarray | None = None
    paths: np.ndarray | None = None  # 0-based index of each (model, series, origin)
    share: np.ndarray | None = None  # weight of the row's path

    def __getitem__(self, rows: np.ndarray | slice) -> Errors:
        field_values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays: dict[str, Any] = {
            k: v[rows] for k, v in field_values.items() if isinstance(v, np.ndarray)
        }
        return replace(self, quantiles={q: v[rows] for q, v in self.quantiles.items()}, **arrays)

    @cached_property
    def signed(self) -> np.ndarray:
        return self.forecast - self.actual

    @cached_property
    def absolute(self) -> np.ndarray:
        return abs(self.forecast - self.actual)  # in place, unlike `np.abs`

    @cached_property
    def volume(self) -> np.ndarray:
        return np.abs(self.actual)

    @property
    def lower(self) -> np.ndarray:
        return self.quantiles[min(self.quantiles)]

    @property
    def upper(self) -> np.ndarray:
        return self.quantiles[max(self.quantiles)]


def list_metric_names(quantile_count: int) -> tuple[str, ...]:
    """Return the metrics that are defined for forecasts with `quantile_count` quantiles."""
    pinball = ("pinball",) if quantile_count else ()
    return POINT_METRICS + pinball + (INTERVAL_METRICS if quantile_count > 1 else ())


def compute_metric(name: str, errors: Errors, slices: np.ndarray) -> np.ndarray:
    """Return metric `name` for each slice. `slices` holds each row's slice index, dense from 0."""
    return compute_metric_arrays([name], errors, slices)[name]


def compute_metric_arrays(
    names: Sequence[str], errors: Errors, slices: np.ndarray
) -> dict[str, np.ndarray]:
    """Like `compute_metric` for each of `names`. The ratios of sums share one pass over the
    rows.
    """
    special_metrics = {"p90": _compute_p90, "rmsse": _compute_rmsse}
    ratio_names = [name for name in names if name not in special_metrics]
    special_names = [name for name in names if name in special_metrics]
    jobs: list[Callable] = [
        partial(_compute_ratio_metrics, ratio_names),
        *(special_metrics[name] for name in special_names),
    ]
    ratios, *special_values = map_in_threads(lambda job: job(errors, slices), jobs)
    return dict(zip([*ratio_names, *special_names], [*ratios, *special_values], strict=True))


def _compute_ratio_metrics(
    names: list[str], errors: Errors, slices: np.ndarray
) -> list[np.ndarray]:
    def build_columns(chunk: Errors) -> list[np.ndarray]:
        return [column for name in names for column in _compute_terms_and_weights(name, chunk)]

    sums = _sum_in_chunks(build_columns, errors, slices)
    means = zip(names, divide_or_nan(sums[::2], sums[1::2]), strict=True)
    return [np.sqrt(mean) if name == "rmse" else mean for name, mean in means]


def _compute_terms_and_weights(name: str, errors: Errors) -> list[np.ndarray]:
    values = compute_row_terms(name, errors)
    weights = errors.volume if name in _VOLUME_NORMALIZED_METRICS else ~np.isnan(values)
    if errors.weight is not None and name in _VOLUME_NORMALIZED_METRICS + _UNITLESS_METRICS:
        weights = weights * errors.weight
    return [values, weights]


def _compute_p90(errors: Errors, slices: np.ndarray) -> np.ndarray:
    """Return each slice's 90th percentile error. pandas' grouped quantile copies the rows
    repeatedly.
    """
    values, counts = compute_row_terms("p90", errors), np.bincount(slices)
    valid_counts = counts - np.bincount(slices[np.isnan(values)], minlength=len(counts))
    values, edges = values[np.argsort(slices, kind="stable")], np.append(0, np.cumsum(counts))
    for start, end in pairwise(edges.tolist()):
        values[start:end].sort()  # with NaN last
    rank = 0.9 * (valid_counts - 1).clip(min=0)
    low, high = (
        values[edges[:-1] + round_rank(rank).astype(int)] for round_rank in (np.floor, np.ceil)
    )
    return low + (high - low) * (rank % 1)


def _sum_in_chunks(
    build_columns: Callable[[Errors], list[np.ndarray]], errors: Errors, slices: np.ndarray
) -> np.ndarray:
    """Like `sum_by_slice`, but calls `build_columns` on one chunk of rows at a time."""
    sums = np.zeros((len(build_columns(errors[:0])), slices.max(initial=-1) + 1))
    for rows in iter_chunks(len(slices)) if len(sums) else ():
        first = slices[rows].min()
        chunk_sums = sum_by_slice(slices[rows] - first, *build_columns(errors[rows]))
        sums[:, first : first + len(chunk_sums[0])] += chunk_sums
    return sums


def sum_by_slice(slices: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    """Return each column's sum in each slice, ignoring NaN."""
    filled = [
        np.where(is_missing, 0, c) if (is_missing := np.isnan(c)).any() else c for c in columns
    ]
    changes = slices[1:] != slices[:-1]
    if 4 * np.count_nonzero(changes) + 1 < len(slices):
        # Models and origins form long runs of rows, which `reduceat` sums ten times faster.
        starts = np.append(0, np.flatnonzero(changes) + 1)
        slices, filled = slices[starts], [np.add.reduceat(c, starts, dtype=float) for c in filled]
    return [np.bincount(slices, column) for column in filled]


def compute_row_terms(name: str, errors: Errors) -> np.ndarray:
    """Return each row's contribution to metric `name`, or NaN where the row is excluded."""
    values = _TERMS[name](errors)
    if errors.weight is None or name in ("coverage", "rmsse"):
        return values
    return values * errors.weight ** (2 if name == "rmse" else 1)


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, or NaN where `denominator` is zero."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def _compute_scaled_squares(errors: Errors) -> np.ndarray:
    return (
        errors.signed * np.nan
        if errors.squared_scale is None
        else divide_or_nan(errors.signed**2, errors.squared_scale)
    )


def _get_paths(errors: Errors) -> np.ndarray:
    return np.zeros(len(errors.actual), int) if errors.paths is None else errors.paths


def _compute_path_rmsse(
    errors: Errors, paths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each path's RMSSE, its share, and its number of valid rows."""

    def build_columns(chunk: Errors) -> list[np.ndarray]:
        is_valid = ~np.isnan(squares := _compute_scaled_squares(chunk))
        return [squares, is_valid, is_valid if chunk.share is None else is_valid * chunk.share]

    total, count, share = _sum_in_chunks(build_columns, errors, paths)
    return np.sqrt(divide_or_nan(total, count)), divide_or_nan(share, count), count


def _compute_rmsse_terms(errors: Errors) -> np.ndarray:
    """Return each path's RMSSE times its share, divided evenly among its rows."""
    roots, shares, count = _compute_path_rmsse(errors, _get_paths(errors))
    return divide_or_nan(roots * shares, count)[_get_paths(errors)] * ~np.isnan(
        _compute_scaled_squares(errors)
    )


def _compute_rmsse(errors: Errors, slices: np.ndarray) -> np.ndarray:
    """Return each slice's RMSSE. A slice may contain only part of a path, such as one horizon."""
    paths, count = _get_paths(errors), slices.max() + 1
    starts = np.flatnonzero(
        np.append(True, (paths[1:] != paths[:-1]) | (slices[1:] != slices[:-1]))
    )
    run_parts, parts = pd.factorize(paths[starts] * count + slices[starts])
    roots, shares, _ = _compute_path_rmsse(
        errors, run_parts.repeat(np.diff(starts, append=len(paths)))
    )
    return divide_or_nan(*sum_by_slice(parts % count, roots * shares, shares))


def _compute_asymmetric_loss(signed: np.ndarray, under: float, over: float) -> np.ndarray:
    return np.maximum(over * signed, -under * signed)


def _compute_pinball_loss(errors: Errors) -> np.ndarray:
    losses = [
        _compute_asymmetric_loss(q - errors.actual, level, 1 - level)
        for level, q in errors.quantiles.items()
    ]
    return np.mean(losses, axis=0)


def _compute_interval_distance(errors: Errors) -> np.ndarray:
    """Return the distance from the actual to the interval, which is 0 inside it."""
    return np.maximum(np.maximum(errors.lower - errors.actual, errors.actual - errors.upper), 0)


def _compute_interval_score(errors: Errors) -> np.ndarray:
    # Each tail has its own level, so an off-centre interval is scored properly too.
    below = np.maximum(errors.lower - errors.actual, 0) / min(errors.quantiles)
    above = np.maximum(errors.actual - errors.upper, 0) / (1 - max(errors.quantiles))
    return errors.upper - errors.lower + below + above


_TERMS: dict[str, Callable[[Errors], np.ndarray]] = {
    "mae": lambda errors: errors.absolute,
    "rmse": lambda errors: errors.signed**2,
    "bias": lambda errors: errors.signed,
    "relative_bias": lambda errors: errors.signed,
    "wape": lambda errors: errors.absolute,
    "mape": lambda errors: divide_or_nan(errors.absolute, errors.volume),
    "smape": lambda errors: divide_or_nan(
        2 * errors.absolute, errors.volume + np.abs(errors.forecast)
    ),
    "mase": lambda errors: divide_or_nan(errors.absolute, errors.scale),
    "rmsse": _compute_rmsse_terms,
    "p90": lambda errors: errors.absolute,
    "cost": lambda errors: _compute_asymmetric_loss(errors.signed, errors.under, errors.over),
    "pinball": _compute_pinball_loss,
    "coverage": lambda errors: 1 - np.sign(_compute_interval_distance(errors)),
    "width": lambda errors: errors.upper - errors.lower,
    "interval_score": _compute_interval_score,
}
