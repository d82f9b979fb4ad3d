"""Format numbers, times and lists for display."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from backtest_pipeline.metrics import RATIOS, SIGNED

MISSING = "–"
_TITLES = {"relative_bias": "Bias", "bias": "Bias in units"}
_TITLES |= {"smape": "sMAPE", "interval_score": "Interval score"}
_TITLES |= {name: name.upper() for name in ("mae", "rmse", "wape", "mape", "mase", "rmsse", "p90")}
_TITLES |= {name: name.title() for name in ("cost", "pinball", "coverage", "width")}


def format_metric_name(metric: str) -> str:
    return _TITLES.get(metric, metric)


def format_metric_label(metric: str) -> str:
    """Return the name of `metric` for a column or an axis that non-specialists read."""
    return "Error (WAPE)" if metric == "wape" else format_metric_name(metric)


def get_loss_noun(metric: str) -> str:
    """Return the noun for `metric` in a phrase such as "10% less error"."""
    nouns = {"mae": "error", "wape": "error", "cost": "cost", "pinball": "pinball loss"}
    return nouns.get(metric, format_metric_name(metric))


def format_number(value: float | None) -> str:
    """Format `value` to about four significant digits, with an exponent only at the extremes."""
    if value is None or not math.isfinite(value):
        return MISSING
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 3 - max(-1, math.floor(math.log10(abs(value)))))}f}"


def format_percent(share: float | None, sign: str = "", digits: int = 1) -> str:
    return MISSING if share is None or not math.isfinite(share) else f"{share:{sign}z,.{digits}%}"


def format_metric_value(metric: str, value: float | None) -> str:
    if metric not in RATIOS:
        return format_number(value)
    if metric in SIGNED:
        return format_percent(value, "+")
    return format_percent(value, digits=2 if value and abs(value) < 0.09995 else 1)


def format_p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.{3 if p < 0.1 else 2}f}"


def format_timestamp(time: Any) -> str:
    """Format `time` as a date, with the time of day unless that is midnight."""
    return MISSING if pd.isna(time) else f"{time:%Y-%m-%d %H:%M}".removesuffix(" 00:00")


def format_date(time: Any) -> str:
    return f"{time.day} {time:%b %Y}"


def format_date_range(times: Iterable[Any]) -> str:
    """Format timestamps, or their ISO text, as a range such as "6 Jan 2025 to 3 Feb 2025"."""
    ordered = sorted(map(pd.Timestamp, times))
    return " to ".join(dict.fromkeys(map(format_date, ordered[:1] + ordered[-1:])))


def escape_formula(cell: Any) -> Any:
    """Prefix a quote to CSV text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if is_formula else cell


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 or noun.endswith('series') else 's'}"


def format_list(names: Sequence[str], max_items: int = 5) -> str:
    """Return "a, b and c", or the first `max_items` of `names` followed by "and 7 more"."""
    items = (
        [*names[:max_items], f"{len(names) - max_items:,} more"]
        if len(names) > max_items
        else list(names)
    )
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
