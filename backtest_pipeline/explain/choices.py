"""Resolve the series and the origin to explain."""

from typing import Any

import pandas as pd

from backtest_pipeline.config.timing.origin_argument import parse_origin_argument
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.plan import HOLDOUT_LOCKED_REASON
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.formatting import format_list


def resolve_series(series_names: pd.Index, requested: Any) -> str:
    """Return the name of the `requested` series, or raise `InputError` if it is unknown.

    Several series columns are joined by "/", or given as a tuple.
    """
    name = "/".join(map(str, requested if isinstance(requested, tuple) else [requested]))
    if name not in series_names:
        hint = (
            suggest_closest(name, series_names)
            or f" The study has {format_list(list(series_names))}."
        )
        raise InputError(f'there is no series "{name}".{hint}')
    return name


def resolve_origin(folds: Folds, requested: Any) -> pd.Timestamp:
    """Return the `requested` origin, or raise `InputError` if the study has no forecast there."""
    study, plan = folds.study, folds.plan
    origin = parse_origin_argument(study, str(requested), "origin")
    if origin in plan.origins:
        return origin
    is_locked = study.holdout and origin >= study.holdout.get_start(study.timezone)
    if reason := HOLDOUT_LOCKED_REASON if is_locked else plan.skipped.get(origin):
        raise InputError(f"There is no forecast from {format_origin(origin)}: {reason}")
    nearest = min(plan.origins, key=lambda candidate: abs(candidate - origin))
    raise InputError(
        f"{format_origin(origin)} is not one of the study's origins, which run from "
        f"{format_origin(plan.origins[0])} to {format_origin(plan.origins[-1])}. The nearest is "
        f'"{nearest:%Y-%m-%d %H:%M}".'
    )


def select_forecast_rows(
    forecasts: pd.DataFrame, series: str | None, origin: pd.Timestamp | None
) -> tuple[pd.DataFrame, str | None]:
    """Return the rows of one series and origin, and a note on how each None was resolved."""
    rows, selection_notes = forecasts, []
    if series is not None:
        rows = rows[rows["series"] == series]
        if rows.empty or (origin is not None and not (rows["origin"] == origin).any()):
            origin_text = format_origin(origin) if origin is not None else "any origin"
            raise InputError(
                f'No value of "{series}" was known yet at {origin_text}, so it has no forecast '
                "there. Choose a later origin, or another series."
            )
    if origin is None:
        final_actual_shares = (
            (rows["actual"].notna() & ~rows["provisional"]).groupby(rows["origin"]).mean()
        )
        # Tolerate sparse gaps, which would otherwise select a much earlier origin.
        origin = final_actual_shares.index[
            final_actual_shares >= 0.9 * final_actual_shares.max()
        ].max()
        selection_notes += [
            "the newest origin with its actuals"
            if final_actual_shares.max()
            else "the newest origin"
        ]
    rows = rows[rows["origin"] == origin]
    if series is None and rows["series"].nunique() > 1:
        errors = (rows["forecast"] - rows["actual"]).abs().groupby(rows["series"]).sum()
        rows = rows[rows["series"] == errors.idxmax()]
        selection_notes += [
            "the series with the largest error" if errors.max() else "the first series"
        ]
    return rows, f"This is {', and '.join(selection_notes)}." if selection_notes else None
