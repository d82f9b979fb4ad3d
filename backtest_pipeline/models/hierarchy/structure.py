"""The series in each sum, by their attributes as known at an origin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from backtest_pipeline.config.levels import SERIES, TOTAL, format_level_name
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.attributes import build_attribute_table
from backtest_pipeline.history.snapshot import Snapshot

if TYPE_CHECKING:
    from scipy.sparse import csr_array

UNKNOWN = "(unknown)"  # replaces a missing attribute, so that every level sums to the total


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """A set of series, and the study's sums of them.

    Its *rows* are those of totals.parquet: for each sum, every horizon and then each `sum_over`
    window; then each series' `sum_over` windows.
    """

    series: pd.Index  # by name
    levels: np.ndarray  # of each sum
    names: np.ndarray  # of each sum
    matrix: csr_array  # a row for each sum, with a 1 for each of its series
    horizon: int
    sum_over: tuple[int, ...]

    @classmethod
    def from_snapshot(
        cls, snapshot: Snapshot, series: np.ndarray, new_series: Sequence[str] = ()
    ) -> Hierarchy:
        """Build for the indices `series`, followed by `new_series`, which have attributes but no
        labels.
        """
        from scipy.sparse import csr_array

        study, members = snapshot.study, snapshot.series[series].append(pd.Index(new_series))
        table = _read_level_attributes(snapshot, series, new_series)
        levels, names, sums = list[str](), list[str](), [np.arange(0)]
        for level in study.levels:
            group_index, group_names = _group_series(study, [table[name] for name in level])
            sums.append(group_index + len(names))
            levels += [format_level_name(level)] * len(group_names)
            names += group_names
        cells = np.concatenate(sums), np.tile(np.arange(len(members)), len(study.levels))
        matrix = csr_array((np.ones(len(cells[0])), cells), shape=(len(names), len(members)))
        return cls(
            members,
            np.array(levels, object),
            np.array(names, object),
            matrix,
            study.horizon,
            study.sum_over,
        )

    @property
    def labels(self) -> pd.Index:
        """Each sum's name qualified by its level, such as shops.region=North."""
        return pd.Index(self.levels + "=" + self.names, dtype=object)

    def aggregate_values(self, values: np.ndarray) -> np.ndarray:
        """Return each row's sum of the (series, horizon) `values`, or NaN if any term is NaN."""
        values = values.reshape(len(self.series), self.horizon).astype(float, copy=False)
        with_windows = np.column_stack(
            [values, *(values[:, :n].sum(axis=1) for n in self.sum_over)]
        )
        return np.append(self.matrix @ with_windows, with_windows[:, self.horizon :])

    def expand_to_rows(self, sum_values: np.ndarray, series_values: np.ndarray) -> np.ndarray:
        """Return, for each row, the value of its sum or series."""
        windows = len(self.sum_over)
        return np.append(sum_values.repeat(self.horizon + windows), series_values.repeat(windows))

    def build_row_keys(self) -> dict[str, np.ndarray]:
        """Return each row's level, series, first horizon and number of periods."""

        def tile_values(horizon_values: np.ndarray, window_values: np.ndarray) -> np.ndarray:
            sum_values = np.tile(np.append(horizon_values, window_values), len(self.names))
            return np.append(sum_values, np.tile(window_values, len(self.series)))

        horizons, windows = np.arange(1, self.horizon + 1), np.array(self.sum_over, int)
        return {
            "level": self.expand_to_rows(self.levels, np.full(len(self.series), SERIES, object)),
            "series": self.expand_to_rows(self.names, self.series.to_numpy(object)),
            "horizon": tile_values(horizons, np.ones_like(windows)),
            "periods": tile_values(np.ones_like(horizons), windows),
        }

    def iter_row_groups(self) -> Iterator[np.ndarray]:
        """Yield the row indices of each level and window length, as a (sum, horizon) array."""
        windows, width = len(self.sum_over), self.horizon + len(self.sum_over)
        sum_rows = np.arange(len(self.names) * width).reshape(len(self.names), width)
        series_rows = sum_rows.size + np.arange(len(self.series) * windows).reshape(
            len(self.series), windows
        )
        for level in dict.fromkeys(self.levels):
            rows = sum_rows[self.levels == level]
            yield rows[:, : self.horizon]
            yield from (rows[:, [self.horizon + n]] for n in range(windows))
        yield from (series_rows[:, [n]] for n in range(windows))


def _read_level_attributes(
    snapshot: Snapshot, series: np.ndarray, new_series: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return a column per attribute in the study's levels. A dated one gives its latest value."""
    study, keys = snapshot.study, snapshot.get_series_keys(series)
    static_attributes = [
        a for a in study.level_attributes if snapshot.get_source_grid(a.partition(".")[0]) is None
    ]
    new_attributes = pd.DataFrame()
    if len(new_series):
        new_attributes = build_attribute_table(snapshot, [*keys.columns, *static_attributes]).loc[
            list(new_series)
        ]
    table = {}
    for name in dict.fromkeys(name for level in study.levels for name in level):
        column = study.resolve_series_column(name) or name
        if name == TOTAL:
            table[name] = np.full(len(series) + len(new_series), TOTAL, object)
            continue
        if column in keys:
            values = keys[column].to_numpy()
        else:
            values, _ = snapshot.get_latest_values(
                name, series, np.full(len(series), snapshot.period)
            )
        table[name] = np.append(
            _to_strings(values),
            _to_strings(new_attributes.get(column, pd.Series([None] * len(new_series)))),
        )
    return table


def _to_strings(values: np.ndarray | pd.Series) -> np.ndarray:
    codes, distinct = pd.factorize(values)
    texts = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in distinct]
    return np.array([*texts, UNKNOWN], object)[codes]


def _group_series(study: Study, columns: list[np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """Return each series' sum index within one level, and the sums' names."""
    codes = np.column_stack([pd.factorize(column, sort=True)[0] for column in columns])
    _, first_rows, group_index = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    distinct = zip(*(column[first_rows] for column in columns), strict=True)
    names = pd.Index(list(map("/".join, distinct)), dtype=object)
    if not names.is_unique:
        duplicate = names[names.duplicated()][0]
        raise InputError(
            f"{study.format_config_location('levels')}: two sums would both be called "
            f'"{duplicate}", as their attributes are joined with "/". Rename one.'
        )
    return group_index.ravel(), names.tolist()
