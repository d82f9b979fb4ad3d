"""Static series attributes as known at an origin, including series that have no labels yet."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.history.snapshot import Snapshot


def select_attributes(snapshot: Snapshot) -> list[str]:
    """Return the "source.column" attributes that cold start uses. Raise `InputError` for unknown
    ones.
    """
    study, cold_start = snapshot.study, snapshot.study.cold_start
    assert cold_start
    available = [
        f"{name}.{column}"
        for name, source in study.sources.items()
        if snapshot.get_source_grid(name) is None and source.series_columns
        for column in snapshot.list_value_columns(name)
    ]
    if not available:
        raise InputError(
            f"{study.format_config_location('cold_start')}: "
            "cold start needs a source of attributes, with `series` "
            "and no `time`, such as {path: cities.csv, series: city, available: always}."
        )
    selected = [*(cold_start.attributes or available), *filter(None, [cold_start.region])]
    for name in sorted(set(selected) - set(available)):
        hint = suggest_closest(name, available) or f" The choices are {', '.join(available)}."
        raise InputError(
            f'{study.format_config_location("cold_start")}: "{name}" is not an attribute.{hint}'
        )
    return list(dict.fromkeys(selected))


def build_attribute_table(snapshot: Snapshot, extra_columns: Sequence[str] = ()) -> pd.DataFrame:
    """Return one row per series with a known label or known attributes, indexed by series name.

    `extra_columns` are additional attributes, or series columns of the target.
    """
    study, labels = snapshot.study, snapshot.labels
    names = list(dict.fromkeys([*select_attributes(snapshot), *extra_columns]))
    target_keys = study.sources[study.target_source].series_columns
    keys, tables = [snapshot.get_series_keys(labels.present_series).astype(str)], []
    references = [name.partition(".") for name in names if name not in target_keys]
    for source in dict.fromkeys(source for source, _, _ in references):
        table = snapshot.get_attributes(source, [c for name, _, c in references if name == source])
        source_keys = study.sources[source].series_columns
        join_keys = source_keys if set(source_keys) <= set(target_keys) else target_keys
        table = table.rename(columns=dict(zip(source_keys, join_keys, strict=True)))
        keys += [table[target_keys]] if len(join_keys) == len(target_keys) else []
        tables.append((table, join_keys))
    merged = pd.concat(keys).drop_duplicates()
    for table, join_keys in tables:
        merged = merged.merge(table, on=join_keys, how="left")
    index = np.array(["/".join(row) for row in merged[target_keys].to_numpy()], dtype=object)
    return merged[names].set_axis(index).sort_index()
