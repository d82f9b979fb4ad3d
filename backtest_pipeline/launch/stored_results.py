"""Read the last run's results, without exposing a locked holdout."""

from pathlib import Path

import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.launch.approval import (
    get_locked_holdout_start,
)
from backtest_pipeline.storage.store import (
    Store,
    make_damaged_file_error,
    read_json,
    read_parquet,
)

_RERUN_HINT = "Run `backtest run` again."


def read_forecasts(output_directory: Path, study: Study) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the last run's forecasts and covariates, unless they may expose a locked holdout."""
    summary, forecasts = output_directory / "summary.json", output_directory / "forecasts.parquet"
    if not (summary.exists() or forecasts.exists()):
        raise InputError(
            f"{output_directory} holds no results. Run `backtest run` first, with the same --out."
        )
    store, start, recorded_start = (
        Store(output_directory),
        get_locked_holdout_start(study),
        _read_recorded_holdout_start(summary),
    )
    if start and not (recorded_start and recorded_start <= start):
        raise InputError(
            f"{output_directory} holds results from before this holdout was set, which may show "
            "its actuals. " + _RERUN_HINT
        )
    covariates = store.root / "covariates.parquet"
    return read_parquet(forecasts, _RERUN_HINT), read_parquet(covariates, _RERUN_HINT)


def read_totals(output_directory: Path) -> pd.DataFrame | None:
    """Return the last run's totals, or None. Call `read_forecasts` first: it checks the holdout."""
    file = output_directory / "totals.parquet"
    return read_parquet(file, _RERUN_HINT) if file.exists() else None


def read_best_model(output_directory: Path, study: Study) -> str:
    """Return the best model of the last run, or the study's only model."""
    if len(study.models) == 1:
        return study.baseline_model
    hint = "Run `backtest run` first, with the same --out, or name one with --model."
    if not (output_directory / "summary.json").is_file():
        raise InputError(f"{output_directory} holds no results that tell the best model. {hint}")
    if not isinstance(
        summary := read_json(output_directory / "summary.json", hint=_RERUN_HINT), dict
    ):
        raise make_damaged_file_error(output_directory / "summary.json", _RERUN_HINT)
    if (best := summary.get("best_model")) not in study.models:
        cause = f'the study no longer has "{best}"' if best else "no model could be ranked"
        raise InputError(f"{output_directory} tells no best model: {cause}. {hint}")
    return str(best)


def _read_recorded_holdout_start(summary: Path) -> pd.Timestamp | None:
    try:
        start = read_json(summary, ignore_damage=True).get("locked_from")
        return pd.Timestamp(start).tz_convert("UTC") if start else None
    except AttributeError, TypeError, ValueError:
        raise make_damaged_file_error(summary, _RERUN_HINT) from None
