"""Memory-efficient factorization of long columns."""

import numpy as np
import pandas as pd
import pyarrow as pa

_MIN_MEAN_RUN_LENGTH = 4  # above this, only the first value of each run is looked up


def factorize_integers(values: np.ndarray, sort: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Like `pd.factorize` for integers, but with codes of the smallest sufficient dtype.

    Index with the codes, as in `distinct[codes]`, since `take` first copies them to int64.
    """
    is_run_start = np.append(True, values[1:] != values[:-1])
    if _MIN_MEAN_RUN_LENGTH * np.count_nonzero(is_run_start) < len(values):
        codes, distinct = factorize_integers(values[is_run_start], sort)
        return codes.repeat(np.diff(np.flatnonzero(is_run_start), append=len(values))), distinct
    encoded = pa.array(values).dictionary_encode()
    codes, distinct = encoded.indices.to_numpy(), encoded.dictionary.to_numpy()
    dtype = get_code_dtype(len(distinct))
    if not sort or (distinct[1:] > distinct[:-1]).all():
        return codes.astype(dtype), distinct.copy()
    distinct, ranks = np.unique(distinct, return_inverse=True)
    return ranks.astype(dtype)[codes], distinct


def to_categorical(column: pd.Series) -> pd.Categorical:
    """Return `column` as a categorical, looking up only the first value of each run."""
    is_run_start = column.ne(column.shift()).to_numpy(dtype=bool, na_value=True)
    lengths = np.diff(np.flatnonzero(is_run_start), append=len(column))
    return pd.Categorical(column.array[is_run_start]).repeat(lengths)


def get_code_dtype(count: int) -> np.dtype:
    """Return the smallest integer dtype that holds -1 to `count`."""
    return np.min_scalar_type(-count - 1)


def take_times(times: pd.DatetimeIndex, codes: np.ndarray) -> pd.DatetimeIndex:
    """Return `times[codes]` without the intermediate copies that pandas makes."""
    return pd.DatetimeIndex(times.asi8[codes], dtype=times.dtype, copy=False)


def find_distinct(values: np.ndarray) -> np.ndarray:
    """Return the sorted distinct integers in `values`."""
    return np.sort(pa.array(values).unique().to_numpy())
