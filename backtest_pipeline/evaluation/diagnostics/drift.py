"""Measure the drift between a fold's training features and its forecast features."""

from typing import Any

import numpy as np
import pandas as pd

SIGNIFICANCE_LEVEL = 0.05
MIN_ORIGINS = 19  # with fewer, no rank-based p-value can reach SIGNIFICANCE_LEVEL
BIN_COUNT = 64
SAMPLE_COUNT = 8
MAX_POINTS = 120


def diagnose_fold(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, Any]:
    """Return each feature's drift and a PCA projection. The caller sets `importance`."""
    diagnostics: dict[str, Any] = {
        "drift": {},
        "consistency": None,
        "pca": None,
        "importance": None,
    }
    if train.empty or test.empty:
        return diagnostics
    combined = np.column_stack(
        [_encode_as_numbers(train[name], test[name]) for name in train.columns]
    )
    train_values, test_values = combined[: len(train)], combined[len(train) :]
    origins = train.index.get_level_values("origin") if "origin" in train.index.names else None
    distances, p_values = _compute_ks_tests(train_values, test_values, origins)
    diagnostics["drift"] = {
        str(name): {"ks": round(float(distance), 3), "p": None if np.isnan(p) else float(p)}
        for name, distance, p in zip(train.columns, distances, p_values.round(4), strict=True)
    }
    if not np.isnan(p_values).any():
        diagnostics["consistency"] = float(np.mean(p_values > SIGNIFICANCE_LEVEL))
    diagnostics["pca"] = _compute_pca_projection(train_values, test_values)
    return diagnostics


def _encode_as_numbers(train: pd.Series, test: pd.Series) -> np.ndarray:
    """Concatenate both columns as floats. Categories are coded by descending training frequency."""
    if pd.api.types.is_numeric_dtype(train) and pd.api.types.is_numeric_dtype(test):
        return np.concatenate([part.to_numpy(float, na_value=np.nan) for part in (train, test)])
    codes, levels = pd.factorize(np.concatenate([train.to_numpy(object), test.to_numpy(object)]))
    counts = np.bincount(codes[: len(train)] + 1, minlength=len(levels) + 1)[1:]
    return np.append(np.argsort(np.argsort(-counts, kind="stable")), np.nan)[codes]


def _compute_ks_tests(
    train_values: np.ndarray, test_values: np.ndarray, origins: pd.Index | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's KS distance, and its p-value under the hypothesis of no drift."""
    bins = [
        _assign_bins(train_values[:, column], test_values[:, column])
        for column in range(train_values.shape[1])
    ]
    train_values, test_values = (np.column_stack(part) for part in zip(*bins, strict=True))
    overall_counts = _count_cumulative(train_values, np.zeros(len(train_values), int))
    distances = _compute_ks_distance(
        _count_cumulative(test_values, np.zeros(len(test_values), int)), overall_counts
    )[0]
    effective_size = len(train_values) * len(test_values) / (len(train_values) + len(test_values))
    asymptotic_p_values = np.minimum(2 * np.exp(-2 * effective_size * distances**2), 1)
    if origins is None:
        return distances, asymptotic_p_values
    origin_codes, levels = pd.factorize(origins)
    if len(levels) < MIN_ORIGINS:
        return distances, np.full(len(distances), np.nan)
    # Rows of one origin are correlated, so every origin differs from the rest. Test whether this
    # one differs more than the training origins do, at the same sample size.
    origin_counts = _count_cumulative(train_values, origin_codes)
    origin_distances = _compute_ks_distance(origin_counts, overall_counts - origin_counts)
    sample_size = min(len(test_values), len(train_values) // len(levels))
    random = np.random.default_rng(0)
    sampled_rows = np.concatenate(
        [random.choice(len(test_values), sample_size, replace=False) for _ in range(SAMPLE_COUNT)]
    )
    test_distances = _compute_ks_distance(
        _count_cumulative(
            test_values[sampled_rows], np.repeat(np.arange(SAMPLE_COUNT), sample_size)
        ),
        overall_counts,
    ).mean(axis=0)
    rank_p_values = (1 + (origin_distances >= test_distances - 1e-9).sum(axis=0)) / (
        1 + len(levels)
    )
    return distances, np.maximum(asymptotic_p_values, rank_p_values)


def _assign_bins(
    train_values: np.ndarray, test_values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's training-quantile bin. Underflow, overflow and NaN have separate bins."""
    finite_values = (
        np.sort(train_values[np.isfinite(train_values)])
        if np.isfinite(train_values).any()
        else np.zeros(1)
    )
    inner_edges = finite_values[np.linspace(0, len(finite_values) - 1, BIN_COUNT - 3).astype(int)]
    edges = np.concatenate([[np.nextafter(finite_values[0], -np.inf)], inner_edges, [np.inf]])
    return edges.searchsorted(train_values), edges.searchsorted(test_values)


def _count_cumulative(bins: np.ndarray, sample_codes: np.ndarray) -> np.ndarray:
    """Return cumulative counts, indexed by sample, feature and bin."""
    shape = (sample_codes.max() + 1, bins.shape[1], BIN_COUNT)
    cells = (sample_codes[:, None] * shape[1] + np.arange(shape[1])) * BIN_COUNT + bins
    return np.bincount(cells.ravel(), minlength=np.prod(shape)).reshape(shape).cumsum(axis=2)


def _compute_ks_distance(left_counts: np.ndarray, right_counts: np.ndarray) -> np.ndarray:
    return np.abs(left_counts / left_counts[..., -1:] - right_counts / right_counts[..., -1:]).max(
        axis=2
    )


def _compute_pca_projection(
    train_values: np.ndarray, test_values: np.ndarray
) -> dict[str, Any] | None:
    """Project samples of both arrays on the first two principal components of `train_values`."""
    masked = np.ma.masked_invalid(train_values)
    mean, std = masked.mean(axis=0).filled(0), masked.std(axis=0).filled(0)
    has_variance = std > 1e-12 * np.abs(mean)
    if has_variance.sum() < 2:
        return None
    train_values, test_values = (
        np.nan_to_num((part - mean)[:, has_variance] / std[has_variance], posinf=0, neginf=0)
        for part in (train_values, test_values)
    )
    variances, axes = np.linalg.eigh(train_values.T @ train_values)

    def project_sample(part: np.ndarray) -> list[list[float]]:
        rows = np.random.default_rng(0).permutation(len(part))[:MAX_POINTS]
        return (part[rows] @ axes[:, [-1, -2]]).T.round(2).tolist()

    explained = (variances[[-1, -2]] / variances.sum()).round(3).tolist()
    return {
        "train": project_sample(train_values),
        "test": project_sample(test_values),
        "explained": explained,
    }
