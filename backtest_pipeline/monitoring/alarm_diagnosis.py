"""Diagnose why issued forecasts are worse than the backtest."""

import numpy as np
import pandas as pd

from backtest_pipeline.monitoring.backtest_range import MIN_ORIGINS, compute_prediction_margin

CAUSES = {
    "not_reproduced": "The forecast cannot be reproduced.",
    "late_data": "Data was late or missing.",
    "inputs_shifted": "The model's inputs have shifted.",
    "new_regime": "The baseline got worse too, so the series themselves have changed.",
    "model_only": "Only the model got worse.",
}

_TAIL_PROBABILITY = 0.005
_MIN_SHIFT = 0.1  # of a share, or of the spread of single values


def find_shifted_inputs(live: pd.DataFrame, backtest: pd.DataFrame) -> list[str]:
    """Return a message per covariate outside its backtest range at over half of `live` origins."""
    messages = []
    for name in live.columns.intersection(backtest.columns).drop(["origin", "series", "horizon"]):
        backtest_profile, live_profile = (
            _profile_column(rows, name, backtest[name]) for rows in (backtest, live)
        )
        if len(backtest_profile) < MIN_ORIGINS:
            continue
        margin = compute_prediction_margin(
            backtest_profile.std(),
            backtest_profile.count(),
            _TAIL_PROBABILITY / backtest_profile.shape[1],
        )
        is_outlier = (live_profile - backtest_profile.mean()).abs() > np.maximum(margin, _MIN_SHIFT)
        is_outlier &= (live_profile > backtest_profile.max()) | (
            live_profile < backtest_profile.min()
        )
        if aspects := list(is_outlier.columns[is_outlier.mean() > 0.5]):
            messages.append(f"{name} differs from the backtest in its {' and '.join(aspects)}.")
    return messages


def _profile_column(rows: pd.DataFrame, name: str, reference: pd.Series) -> pd.DataFrame:
    """Return statistics of column `name` by origin, standardized by its `reference` values."""
    values = rows[name]
    statistics = {"share of missing values": values.isna()}
    if values.dtype.kind == reference.dtype.kind == "f":
        z_scores = (values - reference.mean()) / (reference.std() or 1)
        statistics |= {"level": z_scores, "spread": z_scores.abs()}
    else:
        statistics["share of new categories"] = values.notna() & ~values.isin(reference.unique())
    return pd.DataFrame(statistics).groupby(rows["origin"]).mean()


def is_baseline_worse(table: pd.DataFrame, alarms: pd.DataFrame) -> bool:
    """Return whether the baseline is also out of range for the majority of `alarms`."""
    alarm_keys = alarms[["origin", "horizon"]].drop_duplicates()
    baseline_rows = table[table["measure"].str.startswith("baseline's")].merge(alarm_keys)
    return bool(baseline_rows.groupby(["origin", "horizon"])["beyond"].any().mean() > 0.5)
