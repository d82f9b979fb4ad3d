"""Find a model's high-error slices and its runs of one-sided bias."""

import numpy as np
import pandas as pd

from backtest_pipeline.evaluation.comparison import SIGNIFICANCE_LEVEL, compute_max_overlap
from backtest_pipeline.evaluation.slicing.scored_rows import ScoredRows

MAX_COVARIATES = 20
MAX_LEVELS = 12
# With more horizons, each holds too little of the error, so they are grouped into bands.
MAX_HORIZONS = 14
HORIZON_BAND_COUNT = 7
_SECONDS_PER_DAY = 86_400
_FLAG_LABELS = {
    "peak": "peaks",
    "holiday": "holidays",
    "low_volume": "low-volume series",
    "new_series": "new series",
}


def compute_named_slices(scored: ScoredRows, metrics: list[str]) -> pd.DataFrame:
    """Return `metrics` by model and `slice`: flags, groups, covariates, weekdays and horizons.

    Slices of one `kind` are disjoint, except for groups.
    """
    tables = [
        scored.compute_table("model", {flag: True}, metrics).assign(slice=name, kind=flag)
        for flag, name in _FLAG_LABELS.items()
    ]
    if scored.study.groups:
        table = scored.compute_table("group", metrics=metrics)
        tables.append(table.assign(slice="the group " + table["group"], kind="group"))
    for column in scored.covariate_names[:MAX_COVARIATES]:
        table = scored.compute_table(column, metrics=metrics)
        rows = table.groupby(column, sort=False)["rows"].sum()
        if len(rows) > 1:
            levels = rows.drop("usual", errors="ignore").nlargest(MAX_LEVELS).index
            table = table[table[column].isin(levels)]
            names = f"{column} is " + table[column].astype(str)
            tables.append(table.assign(slice=names, kind=column))
    tables += _compute_weekday_and_horizon_slices(scored, metrics)
    return pd.concat(tables, ignore_index=True)[["slice", "kind", "model", "rows", *metrics]]


def _compute_weekday_and_horizon_slices(
    scored: ScoredRows, metrics: list[str]
) -> list[pd.DataFrame]:
    horizons, tables = scored.frame["horizon"], []
    max_horizon = int(horizons.max())
    if scored.study.frequency.seconds <= _SECONDS_PER_DAY:
        days = scored.compute_table("weekday", metrics=metrics)
        days = days.assign(slice=days["weekday"].astype(str) + "s", kind="weekday")
        if max_horizon <= 7:
            pairs = scored.compute_table(["weekday", "horizon"], {"model": scored.models[0]}, [])
            if len(pairs) > 1 and pairs["weekday"].is_unique and pairs["horizon"].is_unique:
                # Weekday and horizon map one to one, so they are confounded.
                weekday_horizons = days["weekday"].map(pairs.set_index("weekday")["horizon"])
                return [
                    days.assign(
                        slice=days["slice"] + " (horizon " + weekday_horizons.astype(str) + ")"
                    )
                ]
        if days["weekday"].nunique() > 1:
            tables.append(days)
    width = 1 if max_horizon <= MAX_HORIZONS else -(-max_horizon // HORIZON_BAND_COUNT)
    table = scored.compute_table(
        [((horizons - 1) // width * width + 1).rename("first")], metrics=metrics
    )
    spans = [(first, min(first + width - 1, max_horizon)) for first in table["first"]]
    names = [f"horizons {a} to {b}" if a < b else f"horizon {a}" for a, b in spans]
    if len(set(names)) > 1:
        tables.append(table.assign(slice=names, kind="horizon"))
    return tables


def find_bias_runs(scored: ScoredRows, model: str) -> pd.DataFrame:
    """Return each series' longest run of origins with errors of one sign, longest first.

    Columns: series, origins, first, last, bias, relative_bias, and `beyond_chance`, which allows
    for the number of series searched and for overlapping horizons.
    """
    table = scored.compute_table(["series", "origin"], {"model": model}, ["bias", "relative_bias"])
    table["excess"] = table["bias"] * table["rows"]
    table["volume"] = table["excess"] / table["relative_bias"]
    sign = np.sign(table["bias"])
    run = ((sign != sign.shift()) | (table["series"] != table["series"].shift())).cumsum()
    runs = (
        table[sign != 0]
        .groupby(run)
        .agg(
            series=("series", "first"),
            origins=("bias", "size"),
            first=("origin", "first"),
            last=("origin", "last"),
            bias=("bias", "mean"),
            excess=("excess", "sum"),
            volume=("volume", "sum"),
        )
    )
    runs["relative_bias"] = runs.pop("excess") / runs.pop("volume")
    longest = runs.sort_values(["origins", "bias"], key=abs, ascending=False)
    longest = longest.drop_duplicates("series").reset_index(drop=True)
    # n fair coin tosses hold fewer than n / 2^k runs of k or more, on average.
    max_overlap = compute_max_overlap(scored)
    expected = len(table) / max_overlap * 0.5 ** (longest["origins"] / max_overlap)
    return longest.assign(beyond_chance=expected < SIGNIFICANCE_LEVEL)
