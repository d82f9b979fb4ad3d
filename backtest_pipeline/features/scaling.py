"""Row-wise scaling that makes series of any size comparable, using data known at each origin."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Transform = Literal["auto", "scale", "none"]


@dataclass(frozen=True, eq=False)
class Scale:
    """Transforms a value to its distance from `level`.

    Under "auto" that distance is a log ratio for values well above `unit`, and a plain difference
    near zero, so zeros and negative values need no special case.
    """

    transform: Transform
    level: np.ndarray
    unit: np.ndarray  # zero for a series that has only ever been zero
    size: np.ndarray
    log_level: np.ndarray  # `compute_soft_log(level, unit)`

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.level, self.unit, self.size, self.log_level

    def __getitem__(self, index: np.ndarray | slice) -> Scale:
        return Scale(self.transform, *(array[index] for array in self.arrays))

    def compute_slope(self, values: np.ndarray) -> np.ndarray:
        """Return the derivative of `invert_transform` at the unscaled `values`, under "auto"."""
        return np.hypot(values, self.unit)

    def apply_transform(self, values: np.ndarray) -> np.ndarray:
        """Return `values` scaled, or NaN where the series' size is zero."""
        if self.transform == "none":
            return values
        if self.transform == "scale":
            return (values - self.level) / _mask_nonpositive(self.size)
        return compute_soft_log(values, self.unit) - self.log_level

    def invert_transform(self, scaled: np.ndarray) -> np.ndarray:
        if self.transform == "none":
            return scaled
        if self.transform == "scale":
            return self.level + scaled * self.size
        return np.where(self.unit > 0, self.unit * np.sinh(self.log_level + scaled), self.level)


def compute_log_unit(
    size: np.ndarray, nonpositive_share: np.ndarray | float, negative_share: np.ndarray | float = 0
) -> np.ndarray:
    """Return the magnitude below which `compute_soft_log` is linear.

    It grows with the shares of values that are <= 0 and < 0, since such a series does not vary in
    proportion to its level.
    """
    return size * (0.2 + 10 * nonpositive_share + np.minimum(300 * negative_share, 3))


def compute_log_ratio(values: np.ndarray, base: np.ndarray, unit: np.ndarray) -> np.ndarray:
    return compute_soft_log(values, unit) - compute_soft_log(base, unit)


def invert_log_ratio(ratio: np.ndarray, base: np.ndarray, unit: np.ndarray) -> np.ndarray:
    return unit * np.sinh(compute_soft_log(base, unit) + ratio)


def compute_soft_log(values: np.ndarray, unit: np.ndarray) -> np.ndarray:
    return np.arcsinh(values / _mask_nonpositive(unit))


def _mask_nonpositive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, np.nan)
