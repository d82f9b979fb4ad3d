"""Reject input that parses but would give wrong numbers."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.period_length import is_all_midnights
from backtest_pipeline.ingest.parsing.time_index import get_column_zone
from backtest_pipeline.ingest.parsing.times import ParsedTimes
from backtest_pipeline.ingest.readers.table import TOTAL_PATTERN, Table

_SENTINEL = re.compile(r"-99+(\.9+)?|999+(\.9+)?|-(8888+|7777+)|-?3276[78]|-?214748364[78]")
_ZONE = re.compile(
    r"\b(?i:(?:utc|gmt|zulu)(?: ?(?P<hours>[-+]\d\d?)(?::?(?P<minutes>\d\d))?)?)\b"
    r"|\b(?P<name>[A-Z][a-z]+/[A-Za-z_/-]+)"
    r"|\b(?P<short>[CEW]ES?T|[ECMP][SD]T|BST|IST|JST|A[ECW][SD]T|NZ[SD]T|MES?Z)\b"
    r"|\b(?i:(?P<region>eastern|central|mountain|pacific) (?:standard |prevailing )?time)\b"
)
_GERMAN_ZONE_ABBREVIATIONS = {"MEZ": "CET", "MESZ": "CEST"}


def reject_sentinels(table: Table, column: str, values: Any) -> None:
    """Raise `InputError` if an outlier such as -999 looks like a missing-value sentinel."""
    if values.dtype.kind not in "if" or not len(values):
        return
    for extreme in (np.fmin.reduce(values), np.fmax.reduce(values)):  # NaN if all are
        if not _SENTINEL.fullmatch(formatted := f"{extreme:.12g}"):
            continue
        is_extreme = values == extreme
        others = values[~is_extreme & ~np.isnan(values)]
        if extreme < 0:
            is_outlier = len(others) and others.min() > extreme / 2
        else:  # a single 999 may be a real order quantity
            is_outlier = (
                others.any()
                and others.max() < extreme / 5
                and (extreme > 1000 or is_extreme.sum() > 2)
            )
        if is_outlier:
            raise InputError(
                f"{table.format_location(int(is_extreme.argmax()), column)}: "
                f"{formatted} lies far from all other "
                f"values. If it stands for no value, state `missing: [{formatted}]`. "
                "If it is real, state `missing: []`."
            )


def find_total_column(columns: pd.DataFrame) -> Any:
    """Return the name of the column that is the sum of the others, or None."""
    if columns.shape[1] < 3:
        return None
    columns = columns.fillna(0)
    largest = columns.abs().sum().idxmax()
    total, others = columns[largest], columns.drop(columns=largest)
    if (others != 0).any().sum() < 2:
        return None
    if TOTAL_PATTERN.fullmatch(str(largest)):  # it may include series that the table omits
        return largest if (total >= 0.99 * others.sum(axis=1)).mean() > 0.9 else None
    matches_sum = np.isclose(total, others.sum(axis=1), rtol=0.001)[total != 0]
    return largest if total.nunique() > 3 and matches_sum.mean() > 0.99 else None


def reject_total_series(frame: pd.DataFrame, source: Source, location: str) -> None:
    """Raise `InputError` if a wide table contains a total, which would be counted twice."""
    sizes = frame.groupby(source.series_columns)[source.wide].sum().abs()
    if len(sizes) < 3 or sizes.max() < 0.49 * sizes.sum():
        return
    total = find_total_column(
        frame.pivot_table(source.wide, source.time, source.series_columns, "sum")
    )
    if total is not None:
        hint = 'Call its row "Total"' if source.has_period_columns else "List it under `ignore`"
        raise InputError(
            f'{location}: "{total}" is the total of the other series, and would be counted twice. '
            f"{hint} to leave it out."
        )


def reject_short_rows(table: Table, source: Source) -> None:
    """Raise `InputError` for a row with too few cells, whose values may be in the wrong columns."""
    if table.short_rows is None or not len(table.short_rows):
        return
    rows = np.flatnonzero(table.cells.index.isin(table.short_rows))
    values = table.cells.iloc[rows].drop(columns=source.keys, errors="ignore")
    for row in rows[(values.fillna("") != "").any(axis=1)]:
        raise InputError(
            f"{table.format_location(row)}: fewer cells than the header, "
            "so the file is cut off or a value "
            "is in the wrong column. Give the row all its cells, even the empty ones."
        )


def validate_zone_in_notes(study: Study, name: str, times: Mapping[str, ParsedTimes]) -> None:
    """Raise `InputError` if the table's notes name a zone other than that used for `times`."""
    if study.sources[name].timezone:
        return
    for column, column_times in times.items():
        notes, zone = column_times.column.table.notes, get_column_zone(study, name, column)
        # A zone after a time, as in "Exported at 06:00 UTC", does not apply to the rows.
        zone_matches = [
            match
            for match in _ZONE.finditer(notes)
            if not re.search(r"\d:\d\d ?([AP]M )?$", notes[: match.start()])
            and (not match["name"] or match["name"] in available_timezones())
        ]
        if (
            not zone_matches
            or zone != study.timezone
            or any(_matches_zone(match, zone) for match in zone_matches)
        ):
            continue
        has_time_of_day = column_times.has_time.any() and (
            column != study.sources[name].time or not is_all_midnights(column_times.wall)
        )
        if has_time_of_day and not column_times.has_offset.all():
            raise InputError(
                f"{study.format_config_location('sources', name)}: "
                f'the text around the table of "{name}" says '
                f'"{zone_matches[0][0]}", but "{column}" would be read in {zone}. '
                f"State the source's `timezone`, such as UTC or {study.timezone}."
            )


def _matches_zone(match: re.Match[str], zone: str) -> bool:
    sample_instants = [datetime(2025, month, 15, tzinfo=ZoneInfo(zone)) for month in (1, 7)]
    offsets, names = (
        [s.utcoffset() for s in sample_instants],
        [str(s.tzname()) for s in sample_instants],
    )
    if other := match["name"]:
        return offsets == [s.replace(tzinfo=ZoneInfo(other)).utcoffset() for s in sample_instants]
    if match["short"] or match["region"]:
        abbreviation = match["short"] or f"{match['region'][0].upper()}ST"
        return _GERMAN_ZONE_ABBREVIATIONS.get(abbreviation, abbreviation) in names
    hours = match["hours"] or "0"
    offset = pd.Timedelta(hours=abs(int(hours)), minutes=int(match["minutes"] or 0))
    return set(offsets) == {-offset if hours[0] == "-" else offset}
