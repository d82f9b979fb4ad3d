"""Content-addressed storage of source tables."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from joblib import Parallel, delayed

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.ingest.table.factorization import factorize_integers, get_code_dtype
from backtest_pipeline.ingest.table.ordering import sort_rows
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.runtime.workers.resources import get_core_count
from backtest_pipeline.storage.store import (
    Store,
    compute_fingerprint,
    is_intact,
    make_damaged_file_error,
    read_json,
    read_parquet,
    write_json,
    write_parquet,
)

_RECOVERY_HINT = "Restore it from a backup, or run the study on the data that it held."


def save_source_table(store: Store, source: Source, table: SourceTable) -> str:
    """Store `table` in parts by availability time, and return the snapshot's name.

    Later snapshots share the parts. An existing file is rewritten unless it is known to be intact.
    """
    frame, digest = table.frame, table.digest
    dtypes = {str(name): str(dtype) for name, dtype in frame.dtypes.items()}
    starts = _find_part_starts(digest.available_at)
    sizes, sums = (np.add.reduceat(array, starts) for array in (digest.counts, digest.sums))
    parts = [
        compute_fingerprint(dtypes, int(n), int(total))
        for n, total in zip(sizes, sums, strict=True)
    ]
    paths = {
        n: path
        for n, part in enumerate(parts)
        if not is_intact(path := _get_part_path(store, part))
    }
    if paths:
        part_indices = _assign_parts(
            to_microseconds(frame[AVAILABLE_AT]), digest.available_at[starts]
        )
        Parallel(get_core_count(), backend="threading")(
            delayed(_save_part)(path, source, frame, part_indices == n) for n, path in paths.items()
        )
    grid = table.grid and asdict(table.grid) | {"step": str(table.grid.step)}
    keys = {"series": source.series_columns, "keys": source.keys}
    manifest = {"parts": parts, **keys, "grid": grid, "naive": list(table.naive)}
    name = compute_fingerprint(manifest)
    if _read_manifest(store, name) is None:
        write_json(_get_manifest_path(store, name), manifest)
    return name


def _assign_parts(available_at: np.ndarray, part_start_times: np.ndarray) -> np.ndarray:
    codes, distinct = factorize_integers(available_at)
    parts = part_start_times.searchsorted(distinct, "right") - 1
    return parts.astype(get_code_dtype(len(part_start_times)))[codes]


def _save_part(path: Path, source: Source, frame: pd.DataFrame, is_selected: np.ndarray) -> None:
    rows = frame.take(np.flatnonzero(is_selected))
    names = {column: rows[column].array for column in source.series_columns}
    decoded = {
        column: categorical.categories.take(categorical.codes)
        for column, categorical in names.items()
    }
    write_parquet(path, rows.assign(**decoded), "zstd")


def _find_part_starts(available_at: np.ndarray) -> np.ndarray:
    """Return the start index of each part: one per month, or per day in the current month."""
    days = available_at.view("M8[us]").astype("M8[D]")
    months = days.astype("M8[M]")
    this_month = np.datetime64(pd.Timestamp.now(tz="UTC").date(), "M")
    return np.unique(np.where(months == this_month, days, months), return_index=True)[1]


def open_source_table(store: Store, name: str) -> SourceTable:
    if (manifest := _read_manifest(store, name)) is None:
        raise make_damaged_file_error(_get_manifest_path(store, name), _RECOVERY_HINT)
    frame = sort_rows(_read_parts(store, manifest), [*manifest["keys"], AVAILABLE_AT])
    grid = manifest["grid"]
    grid = grid and PeriodGrid(**grid | {"step": Duration.parse_frequency(grid["step"])})
    return SourceTable(frame, grid, tuple(manifest["naive"]))


def _read_parts(store: Store, manifest: dict[str, Any]) -> pd.DataFrame:
    """Return the concatenated parts. Series columns are categorized per part, to save memory."""
    series_dtypes = dict.fromkeys(manifest["series"], "category")
    parts = [
        read_parquet(_get_part_path(store, part), _RECOVERY_HINT).astype(series_dtypes)
        for part in manifest["parts"]
    ]
    for column in series_dtypes:
        names = [part[column].cat.categories for part in parts]
        shared = names[0].append(names[1:]).unique().sort_values()
        for part in parts:
            part[column] = part[column].cat.set_categories(shared)
    frame = pd.concat(parts, ignore_index=True)
    parts.clear()
    pa.default_memory_pool().release_unused()
    return frame


def _read_manifest(store: Store, name: str) -> dict[str, Any] | None:
    """Return the manifest, or None if it is missing or its fingerprint differs from `name`."""
    manifest = read_json(_get_manifest_path(store, name), ignore_damage=True)
    return manifest if compute_fingerprint(manifest) == name else None


def _get_part_path(store: Store, name: str) -> Path:
    return store.root / "snapshots" / "parts" / f"{name}.parquet"


def _get_manifest_path(store: Store, name: str) -> Path:
    return store.root / "snapshots" / f"{name}.json"
