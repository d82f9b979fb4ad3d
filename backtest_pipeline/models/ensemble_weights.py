"""An ensemble's weights, from its members' earlier forecasts and the actuals known at an origin."""

from collections.abc import Sequence

import numpy as np

from backtest_pipeline.metrics import divide_or_nan
from backtest_pipeline.models.base import PastForecasts, Upstream
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.past_losses import PastLosses

# Strength of the penalty towards equal weights, relative to the log loss per earlier origin.
_REGULARIZATION = 2.0
_MAX_ROWS = 20_000
_MIN_QUANTILE_SHARE = 0.5  # share of rows with all members' quantiles needed to use pinball loss


def compute_weighted_mean(members: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of `members` along axis 0, ignoring non-finite values."""
    is_finite = np.isfinite(members)
    # The epsilon lets a zero-weight member serve where it is the only one with a value.
    weights = is_finite * (weights + 1e-12).reshape(-1, *[1] * (members.ndim - 1))
    return divide_or_nan(
        (np.where(is_finite, members, 0) * weights).sum(axis=0), weights.sum(axis=0)
    )


def fit_ensemble_weights(fold: Fold, upstream: Upstream, names: Sequence[str]) -> np.ndarray:
    """Return the weights of members `names` that minimise the combination's past loss.

    Members with complementary errors therefore both get weight. The weights are shrunk towards
    equal ones, so only a clear gain moves them far.
    """
    from scipy.optimize import minimize

    equal_weights = np.full(len(names), 1 / len(names))
    records = [upstream.get_past_forecasts(name, fold) for name in names]
    row_indices, origin_count = _select_common_rows(records, fold)
    if not origin_count:
        return equal_weights
    levels, record = fold.study.quantiles, records[0][row_indices]
    table = np.array(
        [
            [
                member_record.forecast[row_indices],
                *(upstream.get_past_quantile(name, fold, q)[row_indices] for q in levels),
            ]
            for name, member_record in zip(names, records, strict=True)
        ]
    )
    has_quantiles = np.isfinite(table).all(axis=(0, 1))
    if levels and has_quantiles.mean() >= _MIN_QUANTILE_SHARE:
        table, losses = (
            table[..., has_quantiles],
            PastLosses(fold, record[has_quantiles], "pinball"),
        )
    else:
        table, losses, levels = table[:, :1], PastLosses(fold, record), ()

    def compute_loss(weights: np.ndarray) -> float:
        forecast, *quantiles = np.einsum("m,mlr->lr", weights, table)
        return float(
            np.nansum(
                losses.compute_row_losses(forecast, dict(zip(levels, quantiles, strict=True)))
            )
        )

    if not (equal_weight_loss := compute_loss(equal_weights)) > 0:
        return equal_weights

    def compute_objective(weights: np.ndarray) -> float:
        penalty = _REGULARIZATION / origin_count * np.sum((weights - equal_weights) ** 2)
        return float(np.log(compute_loss(weights) / equal_weight_loss + 1e-6) + penalty)

    solution = minimize(
        compute_objective,
        equal_weights,
        method="SLSQP",
        bounds=[(0, 1)] * len(names),
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
    ).x.clip(0, 1)
    solution = min(
        [equal_weights, solution / solution.sum(), *np.eye(len(names))], key=compute_objective
    )
    return np.asarray(solution)


def _select_common_rows(records: list[PastForecasts], fold: Fold) -> tuple[np.ndarray, float]:
    """Return rows with a known actual that all members forecast, and the effective origin count.

    An origin counts by the fraction of its horizons that have actuals.
    """
    rows, labels, origin = records[0].rows, fold.snapshot.labels, records[0].origin
    is_usable = labels.find_positions(rows.series, rows.periods) >= 0
    is_usable &= np.logical_and.reduce([np.isfinite(record.forecast) for record in records])
    row_indices = np.flatnonzero(is_usable)
    steps = np.unique(
        origin[row_indices] * rows.horizons.max(initial=0) + rows.horizons[row_indices]
    )
    if len(row_indices) > _MAX_ROWS:
        row_indices = np.sort(
            np.random.default_rng(0).choice(row_indices, _MAX_ROWS, replace=False)
        )
    return row_indices, len(steps) / fold.study.horizon
