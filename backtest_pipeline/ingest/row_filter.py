"""Filter a source's rows by its `where` setting."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.ingest.readers.table import Column, Table

_BOOLEANS = {"yes": "true", "no": "false"}


class RowFilter:
    """Filters each table of a source. `filter_only_columns` are used by no other setting."""

    def __init__(self, source: Source, filter_only_columns: list[str]) -> None:
        self._where = source.where
        self._dropped = [c for c in filter_only_columns if source.wide or len(source.where[c]) == 1]
        self._seen: dict[str, list[str]] = {column: [] for column in source.where}
        self._row_count = 0

    def filter_table(self, table: Table) -> Table:
        if not self._where:
            return table
        is_selected = np.ones(len(table), dtype=bool)
        for name, accepted_values in self._where.items():
            column = table.get_column(name)
            self._seen[name] += column.to_text().tolist()
            is_selected &= match_cells(column, accepted_values)
        self._row_count += int(is_selected.sum())
        return replace(table, cells=table.cells.drop(columns=self._dropped)).take(is_selected)

    def reject_unmatched_values(self, location: str) -> None:
        for name, accepted_values in self._where.items():
            seen, values = sorted(set(self._seen[name])), pd.Series(accepted_values)
            for value in values[~normalize_text(values).isin(normalize_text(pd.Series(seen)))]:
                listed = ", ".join(f"{cell:.40}" for cell in seen[:10]) + (
                    ", ..." if len(seen) > 10 else ""
                )
                hint = suggest_closest(value, seen[:1000]) or f" It holds {listed or 'nothing'}."
                raise InputError(f'{location}: no row has "{value}" in "{name}".{hint}')
        if self._where and not self._row_count:
            raise InputError(f"{location}: no row has all of these values. Leave one out.")


def match_cells(column: Column, accepted_values: Sequence[str]) -> np.ndarray:
    return (
        normalize_text(column.to_text())
        .isin(normalize_text(pd.Series(accepted_values)))
        .to_numpy()[column.codes]
    )


def normalize_text(text: pd.Series) -> pd.Series:
    """Return `text` without what differs between YAML and a file: case, ".0" and a midnight
    suffix.
    """
    normalized = text.astype("str").str.strip().str.normalize("NFC").str.lower()
    return normalized.str.replace(r"(\d)([.,]0{1,2}|[t ]00:00:00)$", r"\1", regex=True).replace(
        _BOOLEANS
    )
