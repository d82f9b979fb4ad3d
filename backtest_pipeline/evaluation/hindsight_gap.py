"""Compare point-in-time scores with the scores on final data."""

import pandas as pd

from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.evaluation.slicing.scored_rows import ROW_KEYS, compute_metrics


def compute_hindsight_gap(result: Result, metric: str) -> pd.DataFrame:
    """Return `metric` with and without hindsight, on identical rows.

    The columns are model, hindsight (a source or "all"), rows, honest (point-in-time) and claimed
    (on final data).
    """
    records = []
    if result.hindsight is not None:
        point_in_time_rows = result.select_scored_rows().frame
        for (model, source), hindsight_rows in result.hindsight.groupby(
            ["model", "hindsight"], sort=False
        ):
            paired_rows = point_in_time_rows[point_in_time_rows["model"] == model].merge(
                hindsight_rows[[*ROW_KEYS, "forecast", "fallback"]],
                on=ROW_KEYS,
                suffixes=("", "_claimed"),
            )
            variants = [
                paired_rows.assign(model="honest"),
                paired_rows.assign(
                    model="claimed",
                    forecast=paired_rows["forecast_claimed"],
                    fallback=paired_rows["fallback_claimed"],
                ),
            ]
            table = compute_metrics(pd.concat(variants), result.study, metrics=[metric]).set_index(
                "model"
            )
            if len(table) == 2:
                records.append(
                    [model, source, table["rows"].min(), *table[metric][["honest", "claimed"]]]
                )
    return pd.DataFrame(records, columns=["model", "hindsight", "rows", "honest", "claimed"])
