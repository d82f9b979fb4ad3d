"""Build the arguments of the user's functions, and align their output with the due rows."""

import re
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd

from backtest_pipeline.config.code.importing import resolve_reference
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.ingest.table.record_keys import encode_record_keys
from backtest_pipeline.runtime.portable.function import convert_to_pandas


def build_arguments(snapshot: Snapshot, rows: Rows) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    return snapshot.to_frames(), rows.to_user_frame(snapshot)


def hash_arguments(snapshot: Snapshot, rows: Rows) -> dict[str, int]:
    """Return a checksum of the values, row order and dtypes of each argument frame."""
    frames, due_rows = build_arguments(snapshot, rows)
    return {
        name: crc32(
            pd.util.hash_pandas_object(frame).to_numpy().tobytes(),
            crc32(str(frame.dtypes).encode()),
        )
        for name, frame in [
            *((f"the rows of {n}", f) for n, f in frames.items()),
            ("due rows", due_rows),
        ]
    }


def record_feature_function(snapshot: Snapshot, rows: Rows, _: str) -> dict[str, np.ndarray]:
    """Replace the user's function with features that change whenever its arguments do."""
    digests = hash_arguments(snapshot, rows)
    return {name: np.full(len(rows), digest / 2**32) for name, digest in digests.items()}


def extract_forecasts(
    output: Any, snapshot: Snapshot, rows: Rows
) -> tuple[np.ndarray, dict[float, np.ndarray]]:
    """Return the forecast and any quantiles for `rows`, with NaN where `output` has none."""
    if not isinstance(output, pd.DataFrame) or "forecast" not in output:
        raise ValueError(
            f"it must return a frame with {', '.join(_get_key_columns(snapshot))} and forecast."
        )
    due_rows = _align_output(output, snapshot, rows)

    def read_floats(column: str) -> np.ndarray:
        return due_rows[column].to_numpy(dtype=float, na_value=np.nan)

    quantile_columns = [name for name in due_rows if re.fullmatch(r"q0\.0*[1-9]\d*", str(name))]
    return read_floats("forecast"), {
        float(name[1:]): read_floats(name) for name in quantile_columns
    }


def call_feature_function(snapshot: Snapshot, rows: Rows, reference: str) -> dict[str, np.ndarray]:
    frames, due_rows = build_arguments(snapshot, rows)
    output = convert_to_pandas(
        resolve_reference(snapshot.study, reference)(frames, snapshot.origin, due_rows)
    )
    if not isinstance(output, pd.DataFrame):
        raise ValueError(
            f"{reference} must return a frame: `rows`, with a column for each feature."
        )
    output = _align_output(output, snapshot, rows).drop(
        columns=[*_get_key_columns(snapshot), "horizon"], errors="ignore"
    )
    return {
        str(name): column.to_numpy(dtype=float, na_value=np.nan)
        if column.dtype.kind in "biuf"
        else column.to_numpy(dtype=object, na_value=None)
        for name, column in output.infer_objects().items()
    }


def _get_key_columns(snapshot: Snapshot) -> list[str]:
    return snapshot.study.sources[snapshot.study.target_source].keys


def _align_output(output: pd.DataFrame, snapshot: Snapshot, rows: Rows) -> pd.DataFrame:
    """Return `output` in the order of `rows`, dropping rows that are not due."""
    grid = snapshot.grid
    *series_columns, time = _get_key_columns(snapshot)
    if indexed := [
        key for key in _get_key_columns(snapshot) if key in output.index.names and key not in output
    ]:
        output = output.reset_index(indexed)
    if missing := [column for column in _get_key_columns(snapshot) if column not in output]:
        raise ValueError(f"the frame that it returned has no column {', '.join(missing)}.")
    series = np.zeros(len(output), dtype=np.int64)
    if series_columns:
        names = output[series_columns[0]].astype(str)
        for column in series_columns[1:]:
            names = names + "/" + output[column].astype(str)
        series = snapshot.series.get_indexer(names)
    dates = _parse_output_dates(output[time], series, snapshot)
    periods = grid.to_periods(dates)
    valid_positions = np.flatnonzero((series >= 0) & (grid.to_dates(periods) == dates))
    position = pd.Index(encode_record_keys(rows.series, rows.periods)).get_indexer(
        encode_record_keys(series, periods)[valid_positions]
    )
    due_rows = output.iloc[valid_positions[position >= 0]].set_axis(position[position >= 0])
    if not due_rows.index.is_unique:
        repeated = due_rows.loc[due_rows.index.duplicated(), _get_key_columns(snapshot)].iloc[0]
        raise ValueError(f"it returned more than one row for {', '.join(map(str, repeated))}.")
    return due_rows.reindex(range(len(rows)))


def _parse_output_dates(
    column: pd.Series, series: np.ndarray, snapshot: Snapshot
) -> pd.DatetimeIndex:
    """Return the time `column` of a function's output in the grid's date representation."""
    grid = snapshot.grid
    dates = pd.DatetimeIndex(pd.to_datetime(column)).as_unit("us")
    if not grid.is_sub_daily:
        return dates if dates.tz is None else dates.tz_convert(grid.zone).tz_localize(None)
    if dates.tz is not None:
        return dates
    # Row order disambiguates a duplicate naive time in the repeated hour of a DST transition.
    is_first_occurrence = ~pd.DataFrame({"series": series, "date": dates}).duplicated().to_numpy()
    return dates.tz_localize(grid.zone, ambiguous=is_first_occurrence, nonexistent="NaT")
