"""Rebuild a stored forecast from its stored snapshots.

The models come from the study file and never from the store, which could otherwise name any code.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import format_origin, format_origin_key
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.source_storage import open_source_table
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.launch.stored_results import read_forecasts, read_totals
from backtest_pipeline.models.cold_start import COLD_START
from backtest_pipeline.models.editions import format_upgrade_notice
from backtest_pipeline.models.registry import LAST_RESORT
from backtest_pipeline.serving.candidate_forecast import (
    build_candidates,
    build_cold_start_candidate,
    compute_issued_totals,
)
from backtest_pipeline.serving.issued import IssueStore
from backtest_pipeline.serving.provenance import Provenance, get_results_provenance_path
from backtest_pipeline.serving.served_forecast import build_forecast_rows, build_total_rows
from backtest_pipeline.storage.store import Store, make_damaged_file_error, read_json

_KEYS = ["model", "series", "event_time"]
_RELATIVE_TOLERANCE = 1e-9  # Floating-point sums depend on the thread count.

_Rebuilt = tuple[list[pd.DataFrame], list[pd.DataFrame]]  # rows, and totals


@dataclass(frozen=True, eq=False)
class ReplayResult:
    file: Path  # the stored forecast
    row_count: int
    differences: pd.DataFrame  # model, series, event_time, column, stored, rebuilt
    changes: list[str]  # provenance changes since the forecast was made
    upgrade: str | None  # upgrade notice for the models that differ


def replay_forecast(study: Study, output_directory: Path, origin: pd.Timestamp) -> ReplayResult:
    """Rebuild and compare the forecast issued at `origin`, or the backtest's if none was issued."""
    if not (output_directory / "store").exists():
        raise InputError(
            f"{output_directory} holds no results. Run `backtest run` first, with the same --out."
        )
    store, key = Store(output_directory), format_origin_key(origin)
    issued = IssueStore(store)
    if was_issued := key in issued.list_keys():
        totals = issued.read_totals(key)
        file, stored, provenance_json = (
            issued.get_public_path(key),
            issued.read_rows(key),
            issued.read_issue(key).provenance,
        )
    else:
        with store.acquire_lock("results"):
            file, stored = (
                output_directory / "forecasts.parquet",
                _read_backtest_rows(study, output_directory, origin),
            )
            totals = read_totals(output_directory)
            if not (
                provenance_json := read_json(get_results_provenance_path(store), ignore_damage=True)
            ):
                raise make_damaged_file_error(
                    get_results_provenance_path(store), "Run `backtest run` again."
                )
    provenance = Provenance.model_validate(provenance_json)
    tables = _open_snapshots(study, store, provenance, allow_missing=was_issued)
    rebuild = _rebuild_issue if was_issued else _rebuild_backtest
    rows, rebuilt_totals = rebuild(study, tables, stored, origin, totals is not None)
    differing_values, row_count = _compare_values(stored, rows), len(stored)
    if totals is not None:
        totals = _qualify_total_names(totals[totals["origin"] == origin])
        differing_values = pd.concat(
            [
                differing_values,
                _compare_values(totals, list(map(_qualify_total_names, rebuilt_totals))),
            ],
            ignore_index=True,
        )
        row_count += len(totals)
    differing_models = [name for name in study.models if name in set(differing_values["model"])]
    upgrade = format_upgrade_notice(provenance.edition, study, *differing_models)
    return ReplayResult(file, row_count, differing_values, provenance.list_changes(study), upgrade)


def restore_stored_origins(study: Study, output_directory: Path) -> Study:
    """Return `study` with `origins: {last: N}` fixed to the date range of the stored results."""
    if not (study.origins.last and (output_directory / "store").exists()):
        return study
    first, last = read_forecasts(output_directory, study)[0]["origin"].agg(["min", "max"])
    return study.model_copy(update={"origins": study.origins.with_range(first, last)})


def find_differences(
    study: Study,
    tables: Mapping[str, SourceTable],
    issued: pd.DataFrame,
    origin: pd.Timestamp,
    **backtest_options: Any,
) -> pd.DataFrame:
    """Return each value of `issued` that differs when it is rebuilt from `tables` at `origin`."""
    return _compare_values(
        issued, _rebuild_issue(study, tables, issued, origin, False, **backtest_options)[0]
    )


def _rebuild_issue(
    study: Study,
    tables: Mapping[str, SourceTable],
    issued: pd.DataFrame,
    origin: pd.Timestamp,
    with_totals: bool,
    **backtest_options: Any,
) -> _Rebuilt:
    """Return the rebuilt rows and totals of `issued`. Totals use the mix of models that served."""
    model_names, backtest_options = (
        set(issued["model"].unique()),
        backtest_options | {"audit": False},
    )
    served = {
        name: build_candidates(study, tables, name, [origin], **backtest_options)[0]
        for name in (*study.models, LAST_RESORT)
        if name in model_names
    }
    parts = [candidate.rows for candidate in served.values()]
    if COLD_START in model_names:
        with suppress(InputError):  # then those rows differ
            cold_start_rows = build_cold_start_candidate(study, tables, origin, **backtest_options)
            parts += [] if cold_start_rows is None else [cold_start_rows]
    if not (with_totals and served):
        return parts, []
    rows = issued[["model", "series"]].drop_duplicates().merge(pd.concat(parts))
    totals = compute_issued_totals(study, tables, origin, rows, served)
    return parts, [] if totals is None else [totals]


def _rebuild_backtest(
    study: Study,
    tables: Mapping[str, SourceTable],
    stored: pd.DataFrame,
    origin: pd.Timestamp,
    with_totals: bool,
) -> _Rebuilt:
    model_names = {study.baseline_model, *stored["model"].unique()}
    models = [name for name in study.models if name in model_names]
    backtest = Backtest(study.remove_holdout(), tables, models, audit=False, now=origin)
    if origin not in backtest.plan.origins:
        return [], []
    (forecasts,), fold = backtest.generate_forecasts([origin]), backtest.folds.get_fold(origin)
    sums = {name: forecast.totals for name, forecast in forecasts.models.items() if with_totals}
    return (
        [build_forecast_rows(backtest, forecasts, name) for name in forecasts.models],
        [build_total_rows(fold, totals, name) for name, totals in sums.items() if totals],
    )


def _qualify_total_names(totals: pd.DataFrame) -> pd.DataFrame:
    """Return `totals` with a unique `series` per sum, such as "shops.region=North, over 14"."""
    suffix = (", over " + totals["periods"].astype(str)).where(totals["periods"] > 1, "")
    return totals.assign(series=totals["level"] + "=" + totals["series"] + suffix)


def _compare_values(stored: pd.DataFrame, parts: list[pd.DataFrame]) -> pd.DataFrame:
    rebuilt = pd.concat(parts or [stored[_KEYS].iloc[:0]])
    columns = ["forecast", *stored.filter(regex=r"^q\d")]
    stored_values = stored.set_index(_KEYS)[columns]
    rebuilt_values = (
        rebuilt.set_index(_KEYS).reindex(index=stored_values.index, columns=columns).astype(float)
    )
    is_close = np.isclose(
        rebuilt_values, stored_values, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True
    )
    pairs = pd.DataFrame({"stored": stored_values.stack(), "rebuilt": rebuilt_values.stack()})[
        ~is_close.ravel()
    ]
    return pairs.rename_axis([*_KEYS, "column"]).reset_index()


def _read_backtest_rows(study: Study, output_directory: Path, origin: pd.Timestamp) -> pd.DataFrame:
    forecasts, _ = read_forecasts(output_directory, study)
    if (rows := forecasts[forecasts["origin"] == origin]).empty:
        origins = forecasts["origin"].drop_duplicates()
        nearest = origins.iloc[np.argsort(abs(origins - origin).to_numpy())[:1]]
        hint = "".join(
            f" The nearest origin is {format_origin(candidate)}." for candidate in nearest
        )
        raise InputError(
            f"{output_directory} holds no forecast from {format_origin(origin)}.{hint}"
        )
    return rows


def _open_snapshots(
    study: Study, store: Store, provenance: Provenance, allow_missing: bool
) -> Mapping[str, SourceTable]:
    """Return the source tables recorded in `provenance`.

    `allow_missing` skips unrecorded covariate sources, since a forecast can be issued without them.
    """
    names = [
        name
        for name in study.sources
        if name in provenance.snapshots or name == study.target_source or not allow_missing
    ]
    for name in names:
        if (
            name not in provenance.snapshots
            or provenance.keys.get(name) != study.sources[name].keys
        ):
            raise InputError(
                f"{study.format_config_location('sources', name)}: the forecast was made without "
                f'source "{name}", or with other `series` or `time` columns. Replay it with the '
                "study file as it was then."
            )
    return {name: open_source_table(store, provenance.snapshots[name]) for name in names}
