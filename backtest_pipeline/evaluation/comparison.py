"""Significance tests between models. The sample unit is the origin, whose rows are correlated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.evaluation.slicing.scored_rows import ScoredRows
from backtest_pipeline.metrics import compute_row_terms

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 1000
MIN_DEGREES_OF_FREEDOM = 2
# With fewer degrees of freedom, one outlying origin determines the interval. In simulations with a
# baseline outlier at one origin in seven, coverage was 12% to 80% below this value, and 89% to 94%
# from it on.
MIN_INTERVAL_DEGREES_OF_FREEDOM = 4
# Up to this many candidates count as independent, which avoids a slow import.
_MAX_ASSUMED_INDEPENDENT = 2


@dataclass(frozen=True)
class Skill:
    """Skill of a model against a reference model.

    `p_value` is None with too few origins. The interval (`low`, `high`) needs still more.
    """

    skill: float | None  # 1 - loss / reference loss; None if the reference loss is zero
    low: float | None
    high: float | None
    p_value: float | None
    significant: bool  # after the correction for multiple comparisons
    win_rate: float  # the share of origins with a lower loss
    series_win_rate: float
    origins: int
    origins_needed: int
    at_worst_origin: float | None  # the lowest skill at any origin
    at_best_origin: float | None


@dataclass(frozen=True)
class PriorTrials:
    """Candidates that earlier runs scored on these origins and that are not in this run."""

    count: int = 0
    losses: Sequence[Sequence[float]] = ()  # by origin, for the candidates scored on the same rows


def compute_skill(metric: str, loss_ratio: Any) -> Any:
    """Return the relative improvement in `metric`, given the ratio of two models' total losses."""
    return 1 - (np.sqrt(loss_ratio) if metric == "rmse" else loss_ratio)


def compare_with_reference(
    scored: ScoredRows, reference: str, prior_trials: PriorTrials | None = None
) -> dict[str, Skill]:
    """Return the `Skill` of every other model against `reference`; empty if that has no scores."""
    candidates = [model for model in scored.models if model != reference]
    if reference not in scored.models or not candidates:
        return {}
    by_origin, by_series = sum_losses(scored, "origin"), sum_losses(scored, "series")
    metric, max_overlap, reference_loss = (
        scored.study.ranking_metric,
        compute_max_overlap(scored),
        by_origin[reference],
    )
    prior_trials = prior_trials or PriorTrials()
    differences = (
        np.column_stack([by_origin[candidates], *prior_trials.losses])
        - reference_loss.to_numpy()[:, None]
    )
    p_values = [
        compute_diebold_mariano_p_value(column, max_overlap)
        for column in differences.T[: len(candidates)]
    ]
    significance_flags = flag_significant(
        p_values, differences, len(candidates) + prior_trials.count
    )
    skills = {}
    for model, p_value, significant in zip(candidates, p_values, significance_flags, strict=True):
        loss = by_origin[model]
        bounds = compute_skill_interval(loss.to_numpy(), reference_loss.to_numpy(), max_overlap)
        low, high = (
            (float(compute_skill(metric, 1 - bound)) for bound in bounds)
            if bounds
            else (None, None)
        )
        origin_skills = compute_skill(metric, (loss / reference_loss)[reference_loss > 0])
        skills[model] = Skill(
            skill=float(compute_skill(metric, loss.sum() / reference_loss.sum()))
            if reference_loss.any()
            else None,
            low=low,
            high=high,
            p_value=p_value,
            significant=significant,
            win_rate=float(np.mean(loss < reference_loss)),
            series_win_rate=float(np.mean(by_series[model] < by_series[reference])),
            origins=len(loss),
            origins_needed=compute_min_origins(max_overlap),
            at_worst_origin=float(origin_skills.min()) if len(origin_skills) else None,
            at_best_origin=float(origin_skills.max()) if len(origin_skills) else None,
        )
    return skills


def flag_significant(
    p_values: Sequence[float | None], differences: np.ndarray, trial_count: int
) -> list[bool]:
    """Return whether each p-value is significant after correcting for `trial_count` candidates.

    `differences` has a column for each candidate whose losses are available. The threshold lies
    between that of one test and the Bonferroni threshold, so it is estimated only if a p-value lies
    between the two.
    """
    threshold = SIGNIFICANCE_LEVEL / trial_count
    if trial_count > _MAX_ASSUMED_INDEPENDENT and any(
        p is not None and threshold <= p < SIGNIFICANCE_LEVEL for p in p_values
    ):
        threshold = SIGNIFICANCE_LEVEL / (
            _estimate_effective_trial_count(differences) * trial_count / differences.shape[1]
        )
    return [p is not None and bool(p < threshold) for p in p_values]


def _estimate_effective_trial_count(differences: np.ndarray) -> float:
    """Return the equivalent number of independent candidates, from 1 to the column count."""
    varying = differences[:, np.ptp(differences, axis=0) > 0]  # a constant column has no variance
    if varying.shape[1] < 2:
        return 1
    # With few origins, independent candidates correlate by chance. Shuffling measures how much.
    shuffled = np.random.default_rng(0).permuted(varying, axis=0)
    observed, if_independent = (
        np.log(SIGNIFICANCE_LEVEL / _compute_min_p_value_quantile(sample))
        for sample in (varying, shuffled)
    )
    exponent = np.clip(observed / if_independent, 0, 1) if if_independent > 0 else 1
    return float(varying.shape[1] ** exponent)


def _compute_min_p_value_quantile(differences: np.ndarray) -> float:
    """Return the 5% quantile of the smallest p-value among these candidates, under the null.

    Uses White's reality check, on standardized differences so that one high-variance candidate
    cannot mask the rest. It supplies only the correlation between candidates. Each p-value already
    accounts for few and overlapping origins, which a bootstrap does not.
    """
    from arch.bootstrap import RealityCheck
    from scipy.special import ndtr

    origin_count = len(differences)
    scaled = differences / differences.std(axis=0) * np.sqrt(origin_count)
    two_sided = np.hstack([scaled, -scaled])
    # Studentized, as arch 9 has it by default, the critical value would be a t and not a z.
    check = RealityCheck(
        np.zeros(origin_count),
        two_sided,
        block_size=1,
        reps=RESAMPLE_COUNT,
        studentize=False,
        seed=0,
    )
    check.compute()
    return float(2 * ndtr(-check.critical_values(SIGNIFICANCE_LEVEL)["upper"]))


def find_tied_with_best(scored: ScoredRows, ranking: Sequence[str]) -> list[str]:
    """Return the candidates in `ranking` that the first does not beat significantly.

    A winner must beat every candidate, so no correction for multiple comparisons is needed.
    """
    by_origin, max_overlap = sum_losses(scored, "origin"), compute_max_overlap(scored)

    def is_beaten(candidate: str) -> bool:
        p_value = compute_diebold_mariano_p_value(
            (by_origin[ranking[0]] - by_origin[candidate]).to_numpy(), max_overlap
        )
        return p_value is not None and p_value < SIGNIFICANCE_LEVEL

    return [m for m in ranking[1:] if m != scored.study.baseline_model and not is_beaten(m)]


def compute_max_overlap(scored: ScoredRows) -> int:
    """Return the maximum number of origins that forecast the same period."""
    spans = scored.spans
    overlap_ends = spans["first"].sort_values().searchsorted(spans["last"], side="right")
    return int(np.max(overlap_ends - np.arange(len(spans)), initial=1))


def compute_diebold_mariano_p_value(differences: np.ndarray, overlap: int = 1) -> float | None:
    """Return the two-sided p-value for a mean loss difference of zero.

    The variance is estimated from the lowest-frequency cosine components of `differences`, which
    makes the statistic Student's t. The standard sum of autocovariances rejects far too often with
    few origins.
    """
    degrees_of_freedom = _compute_degrees_of_freedom(len(differences), overlap)
    if degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        return None
    from scipy.special import stdtr

    standard_error = np.linalg.norm(_compute_cosine_components(differences, degrees_of_freedom))
    if standard_error == 0:
        return 0.0 if differences.any() else 1.0
    return float(2 * stdtr(degrees_of_freedom, -abs(differences.sum()) / standard_error))


def compute_skill_interval(
    loss: np.ndarray, reference_loss: np.ndarray, overlap: int = 1
) -> tuple[float, float] | None:
    """Return a 95% confidence interval for the skill, or None if these origins cannot give one.

    It contains each skill that the Diebold-Mariano test would not reject (Fieller's method), so it
    excludes zero exactly when p is under 0.05.
    """
    degrees_of_freedom = _compute_degrees_of_freedom(len(loss), overlap)
    if degrees_of_freedom < MIN_INTERVAL_DEGREES_OF_FREEDOM:
        return None
    from scipy.special import stdtrit

    # Solve (sum(loss) - r sum(reference))² <= t² |components of (loss - r reference)|² for r.
    paired_losses = np.column_stack([loss, reference_loss])
    sums, components = (
        paired_losses.sum(axis=0),
        stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2)
        * _compute_cosine_components(paired_losses, degrees_of_freedom),
    )
    (constant, linear), (_, square) = np.outer(sums, sums) - components.T @ components
    if square <= 0:  # A few origins dominate the reference loss, so no ratio is rejected.
        return None
    ratio_bounds = (
        linear + np.array([1, -1]) * np.sqrt(max(linear**2 - square * constant, 0))
    ) / square
    # The skill is a weighted mean of the per-origin skills, so clip the bounds to their range.
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = 1 - np.clip(
            ratio_bounds, np.nanmin(loss / reference_loss), np.nanmax(loss / reference_loss)
        )
    is_consistent = (low <= 0 <= high) == (ratio_bounds[1] <= 1 <= ratio_bounds[0])
    return (float(low), float(high)) if is_consistent else None


def _compute_cosine_components(values: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` lowest-frequency cosine components of `values`.

    They are scaled so that their squares sum to the variance of the sum of `values`.
    """
    positions = (np.arange(len(values)) + 0.5) / len(values)
    return (
        np.sqrt(2 / count) * np.cos(np.pi * np.outer(np.arange(1, count + 1), positions)) @ values
    )


def compute_min_origins(overlap: int) -> int:
    """Return the number of origins that a p-value needs at this `overlap`."""
    return MIN_DEGREES_OF_FREEDOM * 3 * (overlap + 1) // 2


def _compute_degrees_of_freedom(origin_count: int, overlap: int) -> int:
    # overlap + 1: adjacent origins that share no period still share late labels.
    return min(2 * origin_count // (3 * (overlap + 1)), int(2 / 3 * origin_count ** (2 / 3)))


def sum_losses(scored: ScoredRows, by: str) -> pd.DataFrame:
    """Return the total loss (squared error for RMSE) per label of `by`, a column per model."""
    return scored.sum_by(compute_row_terms(scored.study.ranking_metric, scored.errors), by)
