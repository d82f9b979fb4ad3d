"""The covariates of a `nixtla_layout` function, as known at the origin."""

import numpy as np
import pandas as pd

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.errors import suggest_closest
from backtest_pipeline.features.availability_schema import AvailabilityRecord
from backtest_pipeline.features.construction import select_feature_columns
from backtest_pipeline.models.fold import Fold


def select_covariates(fold: Fold, requested: tuple[str, ...] | bool | None) -> list[str]:
    """Return the "source.column" names that `covariates=requested` stands for at this origin."""
    snapshot, study, rows = fold.snapshot, fold.study, fold.rows
    if requested is True:
        candidates = {
            name: snapshot.get_values(name, rows.series, rows.periods)[0]
            for name in select_feature_columns(snapshot, Features(all_columns=True))
            if snapshot.batch.is_dated(name)
        }
        return [n for n, v in candidates.items() if v.dtype != object and not pd.isna(v).all()]
    valid = [f"{s}.{column}" for s in study.sources for column in snapshot.list_value_columns(s)]
    valid.remove(study.target)
    for name in requested or ():
        if name not in valid:
            hint = suggest_closest(name, valid) or f" The study has {', '.join(valid) or 'none'}."
            raise ValueError(f'covariates names "{name}", which is not a covariate.{hint}')
    return list(requested or ())


def read_covariates(
    fold: Fold, names: list[str], series: np.ndarray, periods: np.ndarray
) -> tuple[pd.DataFrame, list[AvailabilityRecord]]:
    """Return a column for each of `names`, and their records for the availability schema.

    The rows must be sorted by series and period. Nixtla's libraries reject missing values, so each
    series is forward-filled and then back-filled.
    """
    columns, availability = {}, []
    for name in names:
        values, known_at = fold.snapshot.get_values(name, series, periods)
        columns[name] = pd.Categorical(values) if values.dtype == object else values
        source = name.partition(".")[0]
        availability.append(
            AvailabilityRecord(name, source, int(known_at.max()), to_tick(fold.origin))
        )
    table = pd.DataFrame(columns, pd.RangeIndex(len(series)))
    return table.groupby(series).ffill().groupby(series).bfill() if names else table, availability
