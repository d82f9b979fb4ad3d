"""Read a directory of dated exports: each file's availability time, and the rows it changed."""

import re

import numpy as np
import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.timing.periods import to_microseconds
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.table.ordering import compute_combined_ranks
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT

_DATE = re.compile(
    r"(?<!\d)(?:(?P<year>(?:19|2\d)\d\d)[-_./]?(?P<month>0[1-9]|1[012])[-_./]?(?P<day>[0-3]\d)"
    r"|(?P<written>\d\d?[-_.]\d\d?[-_.](?:19|2\d)\d\d))"
    r"(?:(?:(?![-_ ]?\d{4}[-_.]\d\d[-_.]\d)"
    r"[t_ -]?(?P<hour>[01]\d|2[0-3])[-:_.h]?(?P<minute>[0-5]\d)"
    r"(?:[-:_.]?(?P<second>[0-5]\d))?|(?:t|[_-]?(?=\d\dz)|)(?P<lone_hour>[01]\d|2[0-3]))"
    r"(?P<zone>z(?![a-z])|[_ ]?utc|\+\d\d:?\d\d|(?<=t\d{6})-\d{4}|(?<=:\d\d)-\d\d:?\d\d)?)?(?!\d)",
    re.IGNORECASE,
)


def extract_file_date(name: str) -> str:
    """Return the date and any time in the file name, or else in its directory names, as text."""
    for part in (name.rpartition("/")[2], name):
        dates = {_format_date_match(match) for match in _DATE.finditer(re.sub(r"/\w+=", "/", part))}
        if len(dates) == 1 and (part == name or not _DATE.search(name.rpartition("/")[0])):
            return dates.pop()
    raise InputError(
        f"{name}: `available: from_file_name` needs one date in each file's name, and this has "
        f"{len(dates) or 'none'}. Name it like sales_2025-01-31.csv or sales_2025-01-31T0600.csv, "
        "or leave it out with a glob."
    )


def _format_date_match(match: re.Match[str]) -> str:
    groups = match.groupdict("")
    day = (
        groups["written"].replace("_", "-") or f"{groups['year']}-{groups['month']}-{groups['day']}"
    )
    if not (hour := groups["hour"] or groups["lone_hour"]):
        return day
    return (
        f"{day} {hour}:{groups['minute'] or '00'}:{groups['second'] or '00'}"
        f"{groups['zone'].strip('_ ')}"
    )


def extract_changes(snapshots: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return the rows that each snapshot adds or changes, and a null row for each withdrawal.

    A record is withdrawn when a snapshot covers its date but does not contain it.
    """
    values = [column for column in snapshots if column not in (*source.keys, AVAILABLE_AT)]
    # Ranked by date first, the records that a snapshot covers form a contiguous range.
    ranks, _ = compute_combined_ranks(snapshots, source.keys[::-1])
    _, first_rows, records = np.unique(ranks, return_index=True, return_inverse=True)
    dates = np.zeros(len(first_rows))
    if source.time:
        dates = to_microseconds(snapshots[source.time])[first_rows]
    row_hashes = pd.util.hash_pandas_object(
        snapshots[values].assign(_all=0), index=False
    ).to_numpy()
    has_value = snapshots[values].notna().any(axis=1).to_numpy()

    current_hashes, is_active = (
        np.zeros(len(first_rows), dtype=np.uint64),
        np.zeros(len(first_rows), dtype=bool),
    )
    changed_rows, withdrawn, availability_rows = [], [], []
    for _, rows in sorted(
        snapshots.groupby(to_microseconds(snapshots[AVAILABLE_AT])).indices.items()
    ):
        present_records = records[rows]
        first = np.searchsorted(dates, dates[present_records].min(), "left")
        last = np.searchsorted(dates, dates[present_records].max(), "right")
        missing_records = np.setdiff1d(
            first + np.flatnonzero(is_active[first:last]), present_records, assume_unique=True
        )
        changed_rows.append(rows[row_hashes[rows] != current_hashes[present_records]])
        withdrawn.append(first_rows[missing_records])
        availability_rows.append(np.full(len(missing_records), rows[0]))
        current_hashes[missing_records], is_active[missing_records] = 0, False
        current_hashes[present_records], is_active[present_records] = (
            row_hashes[rows],
            has_value[rows],
        )

    changed = snapshots.iloc[np.concatenate(changed_rows)]
    nulls = snapshots[source.keys].iloc[np.concatenate(withdrawn)]
    if not len(nulls):
        return changed
    nulls[AVAILABLE_AT] = snapshots[AVAILABLE_AT].array[np.concatenate(availability_rows)]
    boolean_dtypes = dict.fromkeys(changed.select_dtypes(bool), "boolean")
    return pd.concat([changed.astype(boolean_dtypes), nulls])
