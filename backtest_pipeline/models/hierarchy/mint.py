"""Minimum-trace reconciliation with a shrunk covariance (Wickramasuriya et al., 2019).

The covariance of n forecasts' errors is a diagonal plus a matrix of no higher rank than there are
errors, and the summing matrix is sparse. So no n-by-n matrix is ever built. The result
is that of hierarchicalforecast's `mint_shrink`.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MIN_RELATIVE_VARIANCE = 1e-10  # relative to the median; an error-free forecast is barely adjusted
_MIN_SHRINKAGE = 1e-6


def compute_mint_adjustments(matrix: csr_array, gaps: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the amount to add to each series' forecast at each horizon.

    Args:
        matrix: a row for each sum, with a 1 for each of its series.
        gaps: by sum and horizon, the sum's base forecast minus the sum of its series' forecasts.
        errors: a row for each sum and then each series, with two or more that are not NaN.
    """
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import splu

    diagonal, factor = _estimate_shrunk_covariance(errors)
    count = matrix.shape[0]
    # With C = [I, -matrix] and W the covariance, these are the last rows of -WC'(CWC')⁻¹ gaps.
    sparse = diags_array(diagonal[:count]) + matrix @ diags_array(diagonal[count:]) @ matrix.T
    low_rank = factor[:count] - matrix @ factor[count:]
    solver = splu(
        sparse.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    plain, solved = solver.solve(gaps), solver.solve(low_rank)
    inner = np.eye(low_rank.shape[1]) + low_rank.T @ solved  # Woodbury's identity
    weights = plain - solved @ np.linalg.solve(inner, low_rank.T @ plain)
    return diagonal[count:, None] * (matrix.T @ weights) - factor[count:] @ (low_rank.T @ weights)


def _estimate_shrunk_covariance(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `diagonal` and `factor` of the covariance diag(diagonal) + factor @ factor.T."""
    counts = np.isfinite(errors).sum(axis=1, keepdims=True)
    centred = np.nan_to_num(errors - np.nanmean(errors, axis=1, keepdims=True))
    factor = centred / np.sqrt(counts - 1)
    variance = (factor**2).sum(axis=1)
    varies = variance > 0
    min_variance = _MIN_RELATIVE_VARIANCE * np.median(variance[varies]) if varies.any() else 1
    shrinkage = _estimate_shrinkage(factor[varies] / np.sqrt(variance[varies, None]))
    return shrinkage * np.maximum(variance, min_variance), np.sqrt(1 - shrinkage) * factor


def _estimate_shrinkage(standardized: np.ndarray) -> float:
    """Return Schäfer and Strimmer's intensity: sum(var(r)) / sum(r²) over the correlations r.

    Each row of `standardized` has unit norm. Sums over row pairs are computed from column products.
    """
    count, squares = standardized.shape[1], standardized**2
    correlations = ((standardized.T @ standardized) ** 2).sum() - len(standardized)
    products = (squares.sum(axis=0) ** 2).sum() - (squares**2).sum()
    if correlations <= 0:
        return 1
    variances = (count * products - correlations) / (count - 1)
    return float(np.clip(variances / correlations, _MIN_SHRINKAGE, 1))
