"""Build the published rows of a forecast, and their totals."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.backtest import Backtest, OriginForecasts
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.totals import build_sum_keys
from backtest_pipeline.features.attributes import build_attribute_table
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.models.base import PastForecasts
from backtest_pipeline.models.cold_start import COLD_START
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.hierarchy.sums import Totals, compute_totals
from backtest_pipeline.models.peers import ATTRIBUTES, MIN_PEERS, NEW
from backtest_pipeline.verdicts import PASSING

_VALUE_COLUMN_PATTERN = r"^(forecast|q\d.*)$"


def build_forecast_rows(backtest: Backtest, forecasts: OriginForecasts, name: str) -> pd.DataFrame:
    """Return the forecast of model `name` at one origin, in the published format."""
    rows, archive = forecasts.context.rows, backtest.archive
    keys = {
        "model": name,
        "origin": forecasts.origin.as_unit("us"),
        "series": pd.array(archive.series, dtype="str").take(rows.series),
        "event_time": archive.grid.to_event_times(rows.periods),
        "horizon": rows.horizons,
    }
    return pd.DataFrame(keys | forecasts.models[name].columns)


def build_cold_start_rows(backtest: Backtest, origin: pd.Timestamp) -> pd.DataFrame | None:
    """Return the published rows of series that have attributes and no label yet, or None.

    Cold start runs in a separate backtest, so that its failure does not block the other series.
    Raises `InputError` if it fails.
    """
    study, fold = backtest.study, backtest.folds.get_fold(origin)
    if not study.cold_start or len(
        build_attribute_table(fold.snapshot)
    ) * fold.study.horizon == len(fold.rows):
        return None
    cold_start_backtest = Backtest(
        study,
        backtest.archive.tables,
        [],
        [COLD_START],
        audit=backtest.audit,
        cache=backtest.cache,
        executor=backtest.executor,
        now=backtest.now,
    )
    prediction = cold_start_backtest.predictions.get_upstream(
        [(COLD_START, origin)]
    ).get_prediction(COLD_START, fold)
    if prediction.other_rows is None:
        raise InputError(f"Cold start failed at {format_origin(origin)}: {prediction.error}")
    if (verdict := cold_start_backtest.verdicts[COLD_START].name) not in PASSING:
        raise InputError(f"The audit's verdict on cold start is {verdict}.")
    rows = prediction.other_rows.query(f"case == '{NEW}' and model == '{ATTRIBUTES}'")
    if rows.empty:
        raise InputError(f"Cold start needs {MIN_PEERS} series that still report.")
    keys = {
        "model": COLD_START,
        "origin": origin.as_unit("us"),
        "series": pd.array(rows["series"], dtype="str"),
        "event_time": backtest.archive.grid.to_event_times(rows["period"].to_numpy()),
        "horizon": rows["horizon"].to_numpy(),
    }
    value_columns = rows.filter(regex=_VALUE_COLUMN_PATTERN).items()
    return pd.DataFrame(keys | {name: values.to_numpy() for name, values in value_columns})


def compute_backtest_totals(
    backtest: Backtest, forecasts: OriginForecasts, rows: pd.DataFrame
) -> pd.DataFrame | None:
    """Return the totals of `rows` from `backtest`, or None if the study has none."""
    if not backtest.study.has_totals:
        return None
    return sum_served_rows(
        backtest.folds.get_fold(forecasts.origin),
        rows,
        partial(_get_past_forecasts, backtest, forecasts),
    )


def sum_served_rows(
    fold: Fold, rows: pd.DataFrame, get_past_forecasts: Callable[[str], PastForecasts]
) -> pd.DataFrame:
    """Return the totals of exactly `rows`, whichever models produced them.

    Intervals come from the past errors of the same mix of models, given by `get_past_forecasts`.
    """
    is_new = (rows["model"] == COLD_START).to_numpy()
    existing_rows, cold_start_rows = rows[~is_new], rows[is_new]
    first_rows = existing_rows[existing_rows["horizon"] == 1]
    series, models = (
        fold.snapshot.series.get_indexer(first_rows["series"]),
        first_rows["model"].to_numpy(),
    )
    past = _combine_past_forecasts(
        [(get_past_forecasts(model), series[models == model]) for model in pd.unique(models)]
    )
    columns = {
        name: existing_rows[name].to_numpy()
        for name in existing_rows.filter(regex=_VALUE_COLUMN_PATTERN)
    }
    totals = compute_totals(fold, series, columns, past, cold_start_rows)
    serving = pd.concat([existing_rows, cold_start_rows])["model"].to_numpy()
    return build_total_rows(fold, totals, _label_total_models(totals, serving))


def build_total_rows(fold: Fold, totals: Totals, model: str | np.ndarray) -> pd.DataFrame:
    keys = build_sum_keys(fold.study, fold.snapshot.grid, fold.origin, totals.hierarchy)
    return pd.DataFrame({"model": model} | keys | totals.columns).astype({"model": "str"})


def _get_past_forecasts(backtest: Backtest, forecasts: OriginForecasts, name: str) -> PastForecasts:
    """Return the past forecasts of model `name`, or the baseline's if it forecast no row."""
    failed = forecasts.models[name].prediction.is_blank
    return backtest.get_past_forecasts(
        backtest.study.baseline_model if failed else name, forecasts.origin
    )


def _combine_past_forecasts(records: list[tuple[PastForecasts, np.ndarray]]) -> PastForecasts:
    """Return the selected series of each model's past forecasts, sorted by origin."""
    selections = [(past, np.isin(past.rows.series, series)) for past, series in records]
    origin = np.concatenate([past.origin[mask] for past, mask in selections])
    order = np.argsort(origin, kind="stable")
    return PastForecasts(
        Rows.from_parts([past.rows[mask] for past, mask in selections])[order],
        np.concatenate([past.forecast[mask] for past, mask in selections])[order],
        origin[order],
    )


def _label_total_models(totals: Totals, serving: np.ndarray) -> np.ndarray:
    """Return the models that contribute to each total, such as "boosted + naive"."""
    names = sorted(set(serving))
    model_bitmasks = sum(
        (totals.hierarchy.aggregate_values(serving == model) > 0) << bit
        for bit, model in enumerate(names)
    )
    labels = [
        " + ".join(model for bit, model in enumerate(names) if bitmask >> bit & 1)
        for bitmask in range(1 << len(names))
    ]
    return np.array(labels, object)[model_bitmasks]
