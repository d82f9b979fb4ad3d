"""Rerun the models on final data, which is what backtests without versions report."""

from dataclasses import replace

import pandas as pd

from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.evaluation.scoring import compute_result
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.availability import add_known_ahead_versions
from backtest_pipeline.ingest.table.source_table import ALWAYS, AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.table.versions import END_OF_TIME

_KEYS = ["model", "origin", "series", "event_time", "horizon"]


def run_hindsight_backtests(backtest: Backtest, result: Result) -> pd.DataFrame:
    """Return `result`'s rows, forecast with final data for each source in turn and then for all.

    They stay in a separate frame and never reach the store's forecasts, so no ranking, gate or
    published forecast can read them.
    """
    overrides = {"quantiles": (), "keep": False, "sum_over": ()}
    overrides |= {"levels": ()} if backtest.study.reconcile == "bottom_up" else {}
    study = backtest.study.model_copy(update=overrides)
    versioned_sources = [
        name for name, source in study.sources.items() if source.available != "always"
    ]
    variants = {name: [name] for name in versioned_sources if len(versioned_sources) > 1} | {
        "all": versioned_sources
    }
    origins = list(result.folds["origin"].unique())
    columns = [c for c in result.forecasts if c not in ("forecast", "fallback") and c[0] != "q"]

    def forecast_variant(variant: str) -> pd.DataFrame:
        tables = backtest.archive.tables | {
            name: _build_final_table(backtest.archive, name) for name in variants[variant]
        }
        final_backtest = Backtest(
            study, tables, audit=False, executor=backtest.executor, now=backtest.now
        )
        forecasts = compute_result(final_backtest, origins).forecasts
        rows = result.forecasts[columns].merge(
            forecasts[[*_KEYS, "forecast", "fallback"]], on=_KEYS
        )
        return rows.assign(hindsight=variant)

    return pd.concat(
        backtest.executor.track_progress(
            "Hindsight", map(forecast_variant, variants), len(variants)
        ),
        ignore_index=True,
    )


def _build_final_table(archive: Archive, name: str) -> SourceTable:
    """Return each record's last version, available at period end (target) or always (others)."""
    versions = archive.versions[name]
    rows = versions.find_known_rows(END_OF_TIME)
    available_at = ALWAYS
    if name == archive.study.target_source and versions.grid:
        ends = versions.grid.get_starts(versions.periods[rows] + 1).tz_convert("UTC")
        available_at = (ends - pd.Timedelta(microseconds=1)).as_unit("us")
    frame = versions.frame.take(rows).reset_index(drop=True).assign(**{AVAILABLE_AT: available_at})
    if name == archive.study.target_source:
        frame = add_known_ahead_versions(frame, versions.source, versions.grid)
    return replace(archive.tables[name], frame=frame)
