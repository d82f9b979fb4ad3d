"""Which rows of the data a run changes, and to which values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.probes.perturbation import get_observed_range, perturb_column

# Restriction levels of a probe. The next is tried if the script fails or keeps other rows.
OUT_OF_RANGE, KEEP_ZEROS, IN_RANGE, TYPICAL = range(4)


@dataclass(frozen=True)
class DataProbe:
    """A perturbation of the rows from `cut` on, or of those before it for a positive control."""

    direction: str  # high, low or mirrored
    cut: np.datetime64
    restriction: int = OUT_OF_RANGE
    rows: str = "later"  # or earlier, or first: only the first period from `cut` on
    columns: frozenset[tuple[str, str]] | None = None  # only these, by file
    utc: bool = False  # whether `cut` is in UTC


def perturb_values(old: np.ndarray, probe: DataProbe, seed: int) -> np.ndarray:
    """Return a perturbed value for every row, so that two probes give a row the same value."""
    column, restriction = pd.Series(old), probe.restriction
    finite = old[np.isfinite(old)]
    step = next((10.0**-n for n in range(7) if np.allclose(finite, finite.round(n), 0, 1e-9)), 0)
    low, high = get_observed_range(column)
    # A single distinct negative value is a sentinel, such as -999.
    is_preserved = (old == 0) | ((old < 0) & (np.unique(finite[finite < 0]).size == 1))
    regular_values = old[np.isfinite(old) & ~is_preserved]
    in_range = restriction >= IN_RANGE
    if restriction == TYPICAL and len(regular_values):
        low, high = np.quantile(regular_values, [0.1, 0.9])
        is_preserved |= (old < low) | (old > high)
    elif in_range and len(regular_values):
        low, high = regular_values.min(), regular_values.max()
    elif probe.direction == "low" and len(regular_values) and regular_values.min() > 0 and high > 1:
        # Below all others, yet above zero: a logarithm, or a filter on it, must keep the row.
        low, high, in_range = (
            max(regular_values.min() / 20, step),
            max(regular_values.min(), step),
            True,
        )
    draws = np.random.default_rng(seed).random(len(old), dtype=np.float32)
    new = np.asarray(
        perturb_column(column, (low, high), np.arange(len(old)), probe.direction, in_range, draws)
    )
    if np.isin(finite, (0, 1)).all():  # a flag, which may choose the rows that are kept
        return old if restriction in (KEEP_ZEROS, TYPICAL) else 1 - old
    new = np.round(new, round(-np.log10(step))) if step else new
    return np.where(is_preserved, old, new) if restriction >= KEEP_ZEROS else new
