"""Detect means and similar statistics computed over a whole source, future rows included."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.probes.definitions import ProbedSource

_STATISTICS = ["mean", "std", "var", "sum"]
_TYPED_DIGITS = 8  # A literal may have this many digits, and match a statistic by chance.
_ROUND_OFF = 1e-11


def is_computed(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the `numbers` that have more digits than a person would type."""
    with np.errstate(all="ignore"):
        digits = numbers / 10 ** (np.floor(np.log10(abs(numbers))) + 1 - _TYPED_DIGITS)
        return abs(digits - digits.round()) > 1e-4


def compute_future_summaries(source: ProbedSource) -> np.ndarray:
    """Return sorted statistics (overall, by series and by calendar) that depend on future rows."""
    frame, known = source.frame, ~source.timeline.future
    values = frame[source.columns].select_dtypes("number").astype(float)
    summaries = [np.empty(0)]
    for keys in _iter_groupings(source) if len(values.columns) else ():
        all_statistics, known_statistics = (
            part.groupby(keys, observed=True).agg(_STATISTICS).to_numpy().ravel()
            for part in (values, values[known])
        )
        summaries.append(
            all_statistics[
                is_computed(all_statistics) & ~is_among(all_statistics, np.sort(known_statistics))
            ]
        )
    return np.sort(np.concatenate(summaries))


def is_among(numbers: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    margin = _ROUND_OFF * abs(numbers)
    with np.errstate(invalid="ignore"):
        return sorted_values.searchsorted(numbers - margin) < sorted_values.searchsorted(
            numbers + margin
        )


def _iter_groupings(source: ProbedSource) -> Iterator[list[pd.Series]]:
    frame, structure = source.frame, source.timeline.structure
    names = dict.fromkeys([(), *((key,) for key in structure.series), tuple(structure.series)])
    calendar = [pd.Series(0, frame.index)]
    if structure.time:
        times = frame[structure.time].dt
        calendar += [times.day_of_week, times.month]
    yield from ([*(frame[key] for key in keys), part] for keys in names for part in calendar)
