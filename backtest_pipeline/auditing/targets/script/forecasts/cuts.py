"""Select the origins of a rolling backtest to probe within the run limit."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.targets.script.data.files import DataFile, DatedTable

# With less history than this share of the periods, a model may have no training data.
_MIN_HISTORY_SHARE = 0.05


def select_cuts(origins: np.ndarray, files: Sequence[DataFile], utc: bool) -> list[np.datetime64]:
    """Return a sample of the `origins` that have later rows, likeliest to expose a leak first."""
    tables = [table for file in files for table in file.tables if table.measures]
    periods = np.unique(np.concatenate([table.times.get_times(utc) for table in tables]))
    origins = np.unique(origins[origins <= periods[-1]])
    late_enough = origins[origins > periods[int(_MIN_HISTORY_SHARE * len(periods))]]
    origins = late_enough if len(late_enough) else origins
    if not len(origins):
        return []
    # A backward fill or an interpolation leaks only into a gap, so from the row just after it.
    gaps = [ends for table in tables for ends in _find_gap_ends(table, utc)]
    # A month's figure that is dated on its first day shows only from there.
    gaps += [
        table_periods
        for table in tables
        if 2 * len(table_periods := np.unique(table.times.get_times(utc))) < len(periods)
    ]
    exact = [matches[0] for ends in gaps if len(matches := np.intersect1d(ends, origins))]
    spread = [origins[int(share * (len(origins) - 1))] for share in (0.5, 1, 0.25, 0.75)]
    return list(dict.fromkeys([origins[0], *exact[:3], *spread]))


def _find_gap_ends(table: DatedTable, utc: bool) -> list[np.ndarray]:
    """Return the periods that end a gap, by kind of gap: empty cells, missing rows, then zeros."""
    values = pd.DataFrame({name: table.numbers[name] for name in table.measures})
    times = table.times.get_times(utc)
    periods, rows = np.unique(times, return_counts=True)
    missing_masks = [values[name].isna() for name in values]
    missing_masks += [mask for name in values if (mask := values[name] <= 0).mean() < 0.1]
    counts = [mask.groupby(times).sum().to_numpy() for mask in missing_masks]
    steps = np.diff(periods) / np.timedelta64(1, "s")
    median_step = np.median(steps) if len(steps) else 0
    ends = [periods[1:][np.diff(count) < 0] for count in counts]
    skipped = [periods[1:][steps > 1.5 * median_step], periods[1:][np.diff(rows) > 0]]
    return [*ends[: len(values.columns)], *skipped, *ends[len(values.columns) :]]
