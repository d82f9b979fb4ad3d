"""One sortable integer for each (series, period) pair."""

import numpy as np

SERIES_STRIDE = 1 << 42  # more periods than any series can have


def encode_record_keys(series: np.ndarray, periods: np.ndarray | int) -> np.ndarray:
    """Return one integer per (series, period) pair, with the same sort order as the pairs."""
    return series * SERIES_STRIDE + periods
