"""Count duplicate rows, to infer the keys of a long table."""

import numpy as np
import pandas as pd


def count_distinct_rows(codes: pd.DataFrame) -> np.ndarray:
    """Return the frequency of each distinct row of `codes`, which holds small integers."""
    keys, key_range = np.zeros(len(codes), np.int64), 1
    for _, column in codes.items() if len(codes) else ():
        low, high = int(column.min()), int(column.max())
        keys *= high - low + 1
        keys += column.to_numpy()
        keys -= low
        # `bincount` is ten times as fast as hashing, while the key range is small enough.
        if (key_range := key_range * (high - low + 1)) > 4 * len(keys):
            keys, unique_keys = pd.factorize(keys)
            key_range = len(unique_keys)
    counts = np.bincount(keys)
    return counts[counts > 0]
