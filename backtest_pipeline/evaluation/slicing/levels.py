"""The slices `level` and `periods`, which select among the series and their sums."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import pandas as pd

from backtest_pipeline.config.levels import SERIES, format_level_name
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, suggest_closest

SUM_SLICES = ("level", "periods")
_SERIES_LABELS = {"level": SERIES, "periods": 1}  # the defaults, which select single series
_SERIES_ONLY_SLICES = ("peak", "low_volume", "new_series")

Slices = dict[Any, Any]
Tabulate = Callable[[list[Any], dict[str, list[Any]]], pd.DataFrame]  # by, and where


def list_sum_slice_values(study: Study) -> dict[str, list[str]]:
    """Return the valid values of the slices `level` and `periods`."""
    return {
        "level": [*map(format_level_name, study.levels), SERIES],
        "periods": [str(count) for count in (1, *study.sum_over)],
    }


def find_sum_slice_error(
    study: Study, by: Collection[str], where: Mapping[str, Collection[Any]]
) -> str | None:
    """Return an error message if `by` and `where` are invalid for the study's sums, else None."""
    if not (sum_slices := [name for name in SUM_SLICES if name in by or name in where]):
        return None
    if not study.has_totals:
        return f"`{sum_slices[0]}` slices sums, and the study has none. Add `levels` or `sum_over`."
    for name, valid_values in list_sum_slice_values(study).items():
        for value in (value for value in where.get(name, ()) if str(value) not in valid_values):
            return (
                f'there is no {name} "{value}".{suggest_closest(value, valid_values)} '
                f"The choices are {', '.join(valid_values)}."
            )
    for name in (name for name in (*by, *where) if name in _SERIES_ONLY_SLICES or "." in name):
        return f"`{name}` is a slice of the series, and cannot join `{sum_slices[0]}`."
    return None


def compute_metrics_by_level(
    study: Study,
    slices: Slices,
    where: dict[str, list[Any]],
    tabulate_series: Tabulate,
    tabulate_sums: Tabulate,
) -> pd.DataFrame:
    """Return the metrics of sums and series in one table.

    Different levels or periods are never pooled, so a `where` with several values also acts as a
    slice. Raise `InputError` for invalid slices.
    """
    if message := find_sum_slice_error(study, slices, where):
        raise InputError(message)
    slices = slices | {name: name for name in SUM_SLICES if len(where.get(name, ())) > 1}
    where = {name: [label] for name, label in _SERIES_LABELS.items() if name not in slices} | where
    tables = [tabulate_sums(list(slices.values()), where)]
    if all(
        str(label) in map(str, where.get(name, [label])) for name, label in _SERIES_LABELS.items()
    ):
        by = [labels for name, labels in slices.items() if name not in SUM_SLICES]
        series_table = tabulate_series(
            by, {name: where[name] for name in where if name not in SUM_SLICES}
        )
        tables.append(series_table.assign(**_SERIES_LABELS)[tables[0].columns])
    table = pd.concat([part for part in tables if len(part)] or tables[:1], ignore_index=True)
    order = {"model": list(study.models), "level": list_sum_slice_values(study)["level"]}
    return table.sort_values(
        [name for name in ("model", *SUM_SLICES) if name in slices],
        key=lambda column: (
            column.astype(object).map(order[column.name].index) if column.name in order else column
        ),
        kind="stable",
        ignore_index=True,
    )
