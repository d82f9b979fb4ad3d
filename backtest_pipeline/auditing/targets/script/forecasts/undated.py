"""Infer dates for an output that has none.

If the evidence conflicts, the later dates are used: too early a date would report a false leak.
"""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from backtest_pipeline.auditing.targets.script.data.dates import format_time
from backtest_pipeline.auditing.targets.script.data.files import DataFile
from backtest_pipeline.auditing.targets.script.forecasts.outputs import (
    ScriptRun,
    list_numeric_columns,
)
from backtest_pipeline.errors import InputError

_HOLDOUT_PATTERN = re.compile(r"(?<!la)test|val(?!ue)|hold|future|oos|actual|true", re.I)
_INPUTS = re.compile(r"^x|x$|feat|input|lag", re.I)
_MAX_COLUMNS = 10  # of a variable, that are looked for in the data


def find_same_length_variables(
    run: ScriptRun, scored_with: Collection[str]
) -> dict[str, pd.DataFrame]:
    """Return the variables as long as the output, likely holdout variables first."""
    same_length = {
        name: frame
        for name, frame in run.related_variables.items()
        if len(frame) == len(run.output)
    }
    return dict(
        sorted(same_length.items(), key=lambda pair: not is_holdout_variable(pair[0], scored_with))
    )


def is_holdout_variable(variable: str, scored_with: Collection[str]) -> bool:
    """Return whether `variable` looks like holdout data, not history such as a repeated season."""
    return variable in scored_with or bool(_HOLDOUT_PATTERN.search(variable))


def infer_dates_from_actuals(
    run: ScriptRun, columns: list[str], file: DataFile, scored_with: Collection[str]
) -> tuple[np.ndarray, str] | None:
    """Return row dates and a description of the assumption, or None if no actuals match `file`."""
    table, count = file.tables[0], len(run.output)
    order = np.argsort(table.times.wall, kind="stable")
    times = table.times.wall[order]
    actuals = {"the output": run.output.drop(columns=columns)} | {
        name: frame
        for name, frame in find_same_length_variables(run, scored_with).items()
        if is_holdout_variable(name, scored_with) and not _INPUTS.search(name)
    }
    starts = [
        (start, variable)
        for variable, frame in actuals.items()
        for name in list_numeric_columns(frame)[:_MAX_COLUMNS]
        for measure in table.measures
        for start in _find_unique_start(frame[name].to_numpy(float), table.numbers[measure][order])
    ]
    if not starts:
        return None
    start, variable = max(starts)
    where = f"at which {file.name} has the values of {variable}"
    return times[start : start + count], f"The output has no dates, so it got those {where}."


def infer_dates_from_last_rows(
    count: int, columns: list[str], file: DataFile
) -> tuple[np.ndarray, str]:
    times = np.sort(file.tables[0].times.wall)
    periods = np.unique(times)
    series = round(len(times) / len(periods))
    if series > 1 and count == series and len(columns) > 1:  # a row for each series
        guessed = np.full(count, periods[-len(columns) :][0])
    elif series == len(columns) and count <= len(periods):  # a column for each
        guessed = periods[-count:]
    elif count <= len(times):
        guessed = get_latest_row_times(times[-count:])
    else:
        raise InputError(
            f"The output has no dates, and more rows than {file.name}. "
            "Give the date of its first forecast with --origin."
        )
    return guessed, (
        f"The output has no dates, so it was taken to forecast the last rows of {file.name}, "
        f"from {format_time(guessed.min())}. If it does not, give --origin."
    )


def get_latest_row_times(times: np.ndarray) -> np.ndarray:
    """Return each row's later date under two layouts: by period, as `times` is, and by series."""
    return np.maximum(times, np.resize(np.unique(times), len(times)))


def _find_unique_start(values: np.ndarray, data: np.ndarray) -> list[int]:
    """Return the index of `values` within `data` as a list, empty unless it occurs once."""
    if not 2 < len(values) <= len(data):
        return []
    windows = sliding_window_view(data, len(values))
    starts = np.flatnonzero(np.isclose(windows[:, :3], values[:3], 1e-5).all(axis=1))
    matches = [int(start) for start in starts[:200] if np.allclose(windows[start], values, 1e-5)]
    return matches if len(matches) == 1 else []
