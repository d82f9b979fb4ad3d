"""Encode row labels as integer codes, and select the rows that every model can be scored on."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from backtest_pipeline.ingest.table.factorization import factorize_integers, find_distinct


def select_scorable_rows(
    frame: pd.DataFrame, keys: list[str], weighted: bool
) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return the rows to score, and the number of unscored rows per model, by reason."""
    labels = (encode_labels(frame[key]) for key in keys)
    row_codes = combine_codes((codes, len(levels)) for codes, levels in labels)
    has_actual = np.isfinite(frame["actual"].to_numpy(dtype=float))
    provisional = frame["provisional"].to_numpy(dtype=bool) & has_actual
    has_final_actual = has_actual & ~provisional
    usable = has_final_actual & np.isfinite(frame["forecast"].to_numpy(dtype=float))
    model_count = len(find_distinct(frame["model"].array.codes[usable]))
    matched = (np.bincount(row_codes, usable) == max(1, model_count))[row_codes]
    scored = usable & matched
    reasons = {
        "no_actual": ~has_actual,
        "provisional": provisional,
        "unmatched": has_final_actual & ~matched,
    }
    if weighted and "weight" in frame:
        reasons["no_weight"] = scored & frame["weight"].isna().to_numpy()
        scored = scored & ~reasons["no_weight"]
    counts = {
        reason: int(np.count_nonzero(np.bincount(row_codes[rows])))
        for reason, rows in reasons.items()
    }
    return (frame if scored.all() else frame[scored]).reset_index(drop=True), counts


def encode_labels(labels: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return an integer code for each of `labels`, and the distinct labels in order."""
    if isinstance(labels.dtype, pd.CategoricalDtype) and not labels.hasnans:
        return labels.array.codes, labels.array.categories
    if labels.dtype == np.int64:
        codes, levels = factorize_integers(labels.to_numpy(), sort=True)
        return codes, pd.Index(levels)
    if isinstance(labels.array, pd.arrays.DatetimeArray) and not labels.hasnans:
        codes, ticks = factorize_integers(labels.array.asi8, sort=True)
        return codes, pd.DatetimeIndex(ticks, dtype=labels.dtype)
    return pd.factorize(labels, sort=True, use_na_sentinel=False)


def combine_codes(encoded_columns: Iterable[tuple[np.ndarray, int]]) -> np.ndarray:
    """Return a dense, ordered code for each combination that occurs among (codes, count) pairs."""
    (first, size), *others = encoded_columns
    combined = first.astype(np.int64)
    for codes, count in others:
        if size * count > len(combined):
            combined, size = _compact_codes(combined, size)
        combined *= count
        combined += codes
        size *= count
    return _compact_codes(combined, size)[0]


def _compact_codes(codes: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """Return the dense ranks of `codes`, which are below `size`, and the distinct count."""
    if size > 4 * len(codes):
        ranks, distinct = pd.factorize(codes, sort=True)
        return ranks, len(distinct)
    occurs = np.zeros(size, dtype=bool)
    occurs[codes] = True
    return (codes if occurs.all() else (np.cumsum(occurs) - 1)[codes]), int(occurs.sum())
