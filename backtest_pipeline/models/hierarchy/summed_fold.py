"""A fold whose series are the sums, so that any model can forecast them.

It is built from one snapshot, so it contains no later data. Its sources are treated as bulk-loaded
just before the origin.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.metrics import divide_or_nan
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.hierarchy.history import aggregate_history, iter_cell_batches
from backtest_pipeline.models.hierarchy.structure import Hierarchy

# Events are summed already, and zeros filled.
_NO_PREPROCESSING: dict[str, object] = {"rows": None, "absent": {}}


def build_summed_fold(
    fold: Fold, hierarchy: Hierarchy, series: np.ndarray, columns: Mapping[str, list[str]]
) -> Fold | None:
    """Return the fold of sums, or None if no sum has a known value.

    `columns` lists the columns to include, by source. Every series column holds the sum's label.
    Numbers are averaged over the sum's series, and text is retained where all of them agree.
    """
    snapshot, study = fold.snapshot, fold.study
    periods = np.arange(snapshot.labels.earliest_periods.min(), fold.rows.periods.max() + 1)
    target = aggregate_history(
        snapshot, hierarchy, series, np.arange(periods[0], max(periods[-1], snapshot.period) + 1)
    )
    if np.isnan(target).all():
        return None
    periods = periods[0] + np.arange(target.shape[1])
    source_tables = {}
    for name, source_columns in columns.items():
        source_periods = periods if snapshot.get_source_grid(name) else periods[-1:]
        tables = {study.target_column: target} if name == study.target_source else {}
        for column in (column for column in source_columns if column not in tables):
            tables[column] = _aggregate_column(
                snapshot, f"{name}.{column}", hierarchy, series, source_periods
            )
        source_tables[name] = _build_source_table(
            snapshot, name, hierarchy.labels, source_periods, tables
        )
    archive = Archive(_build_sums_study(study, list(source_tables)), source_tables)
    return Fold(
        archive.get_snapshot(fold.origin),
        FeatureCache(),
        fold.max_training_origins,
        fold.share_of_series,
    )


def _build_sums_study(study: Study, sources: list[str]) -> Study:
    summed_sources = {
        name: study.sources[name].model_copy(update=_NO_PREPROCESSING) for name in sources
    }
    return study.model_copy(update={"sources": summed_sources, "exclude": {}, "zero_when": {}})


def _aggregate_column(
    snapshot: Snapshot,
    reference: str,
    hierarchy: Hierarchy,
    series: np.ndarray,
    periods: np.ndarray,
) -> np.ndarray:
    """Return a (sum, period) array. It has one row if the source is shared by all series."""
    if not snapshot.study.sources[reference.partition(".")[0]].series_columns:
        return snapshot.get_values(reference, np.full(len(periods), series[0]), periods)[0][None]

    def compute_group_means(values: np.ndarray) -> np.ndarray:
        table = values.reshape(len(series), -1)
        return divide_or_nan(
            hierarchy.matrix @ np.nan_to_num(table), hierarchy.matrix @ ~np.isnan(table)
        )

    tables = []
    for cell_series, cell_periods in iter_cell_batches(series, periods):
        values, _ = snapshot.get_values(reference, cell_series, cell_periods)
        if values.dtype != object:
            tables.append(compute_group_means(values))
            continue
        codes, texts = pd.factorize(values)
        numbers = np.where(codes < 0, np.nan, codes)
        mean_code = compute_group_means(numbers)
        agreed = np.where(
            compute_group_means(numbers**2) - mean_code**2 < 1e-6, mean_code.round(), -1
        ).astype(int)
        tables.append(np.append(texts, np.array([None]))[agreed])
    return np.hstack(tables)


def _build_source_table(
    snapshot: Snapshot,
    name: str,
    labels: pd.Index,
    periods: np.ndarray,
    tables: dict[str, np.ndarray],
) -> SourceTable:
    source = snapshot.study.sources[name]
    order = labels.argsort() if source.series_columns else np.arange(1)
    row_labels = pd.Categorical.from_codes(
        np.arange(len(order)).repeat(len(periods)), labels[order].astype(str)
    )
    frame = pd.DataFrame(dict.fromkeys(source.series_columns, row_labels), range(len(row_labels)))
    if source.time:
        frame[source.time] = snapshot.grid.to_dates(np.tile(periods, len(order)))
    frame[AVAILABLE_AT] = (
        (snapshot.origin - pd.Timedelta(microseconds=1)).tz_convert("UTC").as_unit("us")
    )
    for column, table in tables.items():
        frame[column] = pd.Series(
            table[order].ravel(), dtype="str" if table.dtype == object else float
        )
    frame = frame.dropna(subset=list(tables), how="all").reset_index(drop=True)
    for column in source.series_columns:
        frame[column] = frame[column].cat.remove_unused_categories()
    return SourceTable(
        frame, snapshot.grid if source.time else None, snapshot.get_naive_columns(name)
    )
