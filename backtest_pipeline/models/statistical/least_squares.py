"""Vectorized Levenberg-Marquardt for many small bounded least-squares problems."""

from collections.abc import Callable

import numpy as np

from backtest_pipeline.models.statistical.columns import sum_sequentially

_MAX_ITERATIONS = 20
_DIFFERENCE_STEP = 1e-6
_TOLERANCE = 2e-4  # as a share of the sum of squares

# Takes a (parameter, trial, problem) array and the problem indices. Returns the residuals as a
# (period, trial, problem) array.
Residuals = Callable[[np.ndarray, np.ndarray], np.ndarray]


def minimize_squares(
    residuals: Residuals, starts: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the optimal (parameter, problem) array and sums of squares, from the best of `starts`.

    Equal bounds fix a parameter. A problem stops once its relative change is within `_TOLERANCE`.
    """
    active = np.arange(starts.shape[2])
    start_squares = _sum_squares(residuals(starts, active))
    best = starts[:, start_squares.argmin(0), active]
    free = np.flatnonzero((lower < upper).any(1))
    squares, gradient, curvature = _compute_derivatives(residuals, best, free, active)
    damping = np.full(len(active), 0.01)
    for _ in range(_MAX_ITERATIONS):
        trial, low, high = best[:, active], lower[free][:, active], upper[free][:, active]
        slope = gradient[:, active]
        is_at_bound = ((trial[free] <= low) & (slope >= 0)) | ((trial[free] >= high) & (slope <= 0))
        step = _solve_step(slope, curvature[..., active], is_at_bound, damping[active])
        trial[free] = np.clip(trial[free] + step, low, high)
        new_squares, new_gradient, new_curvature = _compute_derivatives(
            residuals, trial, free, active
        )
        gain = 1 - new_squares / squares[active]
        better, improved = gain > 0, active[gain > 0]
        best[:, improved], squares[improved] = trial[:, better], new_squares[better]
        gradient[:, improved] = new_gradient[:, better]
        curvature[..., improved] = new_curvature[..., better]
        damping[active] *= np.where(better, 0.3, 10)
        active = active[np.abs(gain) > _TOLERANCE]
        if not len(active):
            break
    return best, squares


def _sum_squares(residuals: np.ndarray) -> np.ndarray:
    squares = sum_sequentially(residuals**2)
    return np.where(np.isnan(squares), np.inf, squares)


def _compute_derivatives(
    residuals: Residuals, parameters: np.ndarray, free: np.ndarray, problem_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sum of squares, and half its gradient and Gauss-Newton Hessian numerically."""
    trials = np.repeat(parameters[:, None], 1 + len(free), axis=1)
    trials[free, 1 + np.arange(len(free))] += _DIFFERENCE_STEP
    trial_residuals = residuals(trials, problem_indices)
    base_residuals, jacobian = (
        trial_residuals[:, :1],
        (trial_residuals[:, 1:] - trial_residuals[:, :1]) / _DIFFERENCE_STEP,
    )
    curvature = np.empty((len(free), len(free), len(problem_indices)))
    for n in range(len(free)):
        curvature[n, n:] = curvature[n:, n] = sum_sequentially(
            jacobian[:, n : n + 1] * jacobian[:, n:]
        )
    return _sum_squares(base_residuals)[0], sum_sequentially(jacobian * base_residuals), curvature


def _solve_step(
    gradient: np.ndarray, curvature: np.ndarray, is_at_bound: np.ndarray, damping: np.ndarray
) -> np.ndarray:
    """Solve by Gaussian elimination, so a parameter at a bound leaves the others bitwise equal."""
    count = len(gradient)
    matrix, step = (
        np.where(is_at_bound | is_at_bound[:, None], 0, curvature),
        np.where(is_at_bound, 0, -gradient),
    )
    diagonal = np.arange(count), np.arange(count)
    matrix[diagonal] = matrix[diagonal] * (1 + damping) + 1e-12
    for n in range(count):
        factors = matrix[:, n] / matrix[n, n]
        factors[n] = 0
        matrix -= factors[:, None] * matrix[n]
        step -= factors * step[n]
    return np.nan_to_num(step / matrix[diagonal])
