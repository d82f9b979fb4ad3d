"""The safety stock that each service level needs, and the service that it achieved."""

import numpy as np
import pandas as pd

from backtest_pipeline.evaluation.slicing.scored_rows import ScoredRows
from backtest_pipeline.metrics import divide_or_nan
from backtest_pipeline.models.intervals.conformal import format_quantile_column

KEYS = ["level", "periods", "service_level", "model"]
_VALUE_COLUMNS = ["sums", "safety_stock", "safety_share", "served", "fill_rate"]


def compute_safety_stock(sums: ScoredRows | None) -> pd.DataFrame:
    """Return a row for each level, lead time, quantile over the median, and model.

    The stock is that quantile of the sum over the lead time.

    | Column | Holds |
    |---|---|
    | sums | how many were scored |
    | safety_stock | the mean stock over the forecast |
    | safety_share | the same, as a share of the forecast |
    | served | the share of sums that the stock covered in full |
    | fill_rate | the share of the demand that it covered |
    """
    service_levels = [level for level in sums.study.quantiles if level > 0.5] if sums else []
    if not (sums and service_levels):
        return pd.DataFrame(columns=[*KEYS, *_VALUE_COLUMNS])
    rows, tables = sums.frame, []
    rows = rows[(rows["periods"] > 1) & rows["model"].isin(sums.models)]
    unit_value = rows["weight"] if sums.study.weight else 1
    for level in service_levels:
        stock, demand = rows[format_quantile_column(level)], rows["actual"].clip(lower=0)
        parts = {
            "sums": 1,
            "over": (stock - rows["forecast"]) * unit_value,
            "forecast": rows["forecast"] * unit_value,
            "covered": rows["actual"] <= stock,
            "met": np.minimum(demand, stock) * unit_value,
            "demand": demand * unit_value,
        }
        by = [rows[key] for key in ("level", "periods", "model")]
        total = pd.DataFrame(parts).groupby(by, observed=True).sum()
        table = total.assign(
            service_level=level,
            safety_stock=total["over"] / total["sums"],
            safety_share=divide_or_nan(total["over"], total["forecast"]),
            served=total["covered"] / total["sums"],
            fill_rate=divide_or_nan(total["met"], total["demand"]),
        )
        tables.append(table.reset_index()[[*KEYS, *_VALUE_COLUMNS]])
    return pd.concat(tables).sort_values(KEYS, ignore_index=True)
