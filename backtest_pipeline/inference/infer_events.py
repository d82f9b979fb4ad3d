"""Infer whether an undeclared file is an event log, such as sales lines, and what it measures."""

import numpy as np
import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.inference.infer_columns import (
    ANNOTATION_PATTERN,
    IDENTIFIER_PATTERN,
    TRANSACTION_PATTERN,
    SettingsDict,
    TableProfile,
    matches_column_name,
)
from backtest_pipeline.inference.row_counts import count_distinct_rows
from backtest_pipeline.ingest.parsing.event_times import read_event_times
from backtest_pipeline.ingest.parsing.period_length import is_all_midnights
from backtest_pipeline.ingest.tables import merge_time_of_day

_LOCATION_OR_PRODUCT_PATTERN = (
    r"store|shop|branch|outlet|site|location|station|warehouse|filiale|laden|tienda|magasin"
    r"|item|sku|product|article|artikel|produkt|produit|producto|stock ?code|ean|upc|series"
)
_QUANTITY_PATTERN = (
    r"qty|quantity|units|pieces|sold|count|menge|anzahl|st(ü|ue)ck|quantit[éeà]|cantidad"
)
_AMOUNT_PATTERN = r"y|sales|demand|amount|revenue|total|value|money|umsatz|betrag|absatz"
_NON_ADDITIVE_PATTERN = r"price|preis|prix|precio|discount|rate|tax|vat|hour|year|month|week\w*|day"
_MIN_DUPLICATE_SHARE = 0.02  # of periods


def is_event_log(
    profile: TableProfile, roles: SettingsDict, values: list[str], available_at: str | None
) -> bool:
    """Return whether rows look like events. `roles` and `values` assume a table of periods."""
    time_columns = list(filter(None, [roles["time"], roles["time_of_day"]]))
    keys = [*time_columns, *roles["series"], *filter(None, [available_at])]
    rows_per_key = pd.Series(count_distinct_rows(profile.encode_columns(keys)))
    has_transaction_column = any(
        matches_column_name(name, TRANSACTION_PATTERN) and name not in values
        for name in profile.columns
    )
    if _has_irregular_times(profile, roles):
        return (
            has_transaction_column
            or not values
            or any(
                matches_column_name(column_name, f"{_QUANTITY_PATTERN}|{_AMOUNT_PATTERN}")
                for column_name in values
            )
        )
    if (rows_per_key > 1).mean() < _MIN_DUPLICATE_SHARE:
        return False
    if profile.available_at_column and profile.count_distinct(
        [*keys, profile.available_at_column]
    ) == len(profile.table):
        return bool(has_transaction_column)  # or else they are versions
    if profile.count_distinct([*keys, *values]) > len(rows_per_key) * (1 + _MIN_DUPLICATE_SHARE):
        # A constant row count per period suggests series whose key column was not detected.
        return has_transaction_column or rows_per_key.value_counts(normalize=True).iloc[0] < 0.9
    # Exact duplicates are events only if all rows are alike: one unit, or one price.
    series_count = profile.count_distinct(roles["series"]) if roles["series"] else 1
    return not values or profile.count_distinct([*roles["series"], *values]) == series_count


def _has_irregular_times(profile: TableProfile, roles: SettingsDict) -> bool:
    """Return whether a series' rows occur at arbitrary times of day, not at a fixed step."""
    time = roles["time"]
    try:
        table = merge_time_of_day(profile.table, time, roles["time_of_day"])
        order = profile.stated.get("date_order")
        times = read_event_times(table, [time], order=order)[time]
    except InputError:  # loading reports it later, with the study's time zone
        return False
    if is_all_midnights(times.wall):
        return False
    rows = profile.encode_columns(roles["series"]).assign(
        _all=0, _at=times.wall[times.column.codes]
    )
    rows = rows.drop_duplicates().sort_values("_at")
    gaps = rows.groupby([*roles["series"], "_all"])["_at"].diff().dropna()
    # Readings that drift by seconds, or that come at one time of day, still have a step.
    is_regular = np.abs(gaps / gaps.median() - 1) < 0.1
    return (
        len(gaps) > 10 and is_regular.mean() < 0.5 and pd.Series(times.wall).dt.time.nunique() > 2
    )


def infer_event_series(
    profile: TableProfile, time: str, other_columns: list[str], numbers: list[str]
) -> list[str]:
    """Return the columns that identify location and product, without those that they determine."""
    names = [
        name
        for name in other_columns
        if (
            name not in numbers
            or matches_column_name(name, f"{IDENTIFIER_PATTERN}|{_LOCATION_OR_PRODUCT_PATTERN}")
        )
        and not matches_column_name(
            name,
            f"{TRANSACTION_PATTERN}|{ANNOTATION_PATTERN}|{_QUANTITY_PATTERN}|{_NON_ADDITIVE_PATTERN}|time",
        )
        and 5 * profile.count_distinct([name]) <= len(profile.table)
        and 2 * profile.count_distinct([name]) <= profile.count_distinct([time, name])
    ]
    candidates = [name for name in names if matches_column_name(name, _LOCATION_OR_PRODUCT_PATTERN)]
    # Any other column with more than two distinct values may identify the product.
    candidates += [
        column_name
        for column_name in names
        if not candidates or profile.count_distinct([column_name]) > 2
    ]
    key_columns: list[str] = []
    for name in sorted(
        dict.fromkeys(candidates),
        key=lambda name: (
            not matches_column_name(name, _LOCATION_OR_PRODUCT_PATTERN),
            -profile.count_distinct([name]),
        ),
    ):
        has_enough_keys = len(key_columns) >= 2 and not matches_column_name(
            name, _LOCATION_OR_PRODUCT_PATTERN
        )
        if not key_columns or (
            not has_enough_keys
            and profile.count_distinct([*key_columns, name])
            > 1.25 * profile.count_distinct(key_columns)
        ):
            key_columns.append(name)
    return [name for name in other_columns if name in key_columns]


def rank_event_measures(numbers: list[str]) -> list[str]:
    """Return the columns of `numbers` that can be summed, the most likely target first."""
    measures = [
        name
        for name in numbers
        if matches_column_name(name, _QUANTITY_PATTERN)
        or not matches_column_name(
            name, f"{IDENTIFIER_PATTERN}|{TRANSACTION_PATTERN}|{_NON_ADDITIVE_PATTERN}"
        )
    ]
    return sorted(
        measures,
        key=lambda column_name: (
            not matches_column_name(column_name, _QUANTITY_PATTERN),
            not matches_column_name(column_name, _AMOUNT_PATTERN),
        ),
    )
