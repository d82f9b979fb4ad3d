"""Convert wall-clock times to UTC across the skipped and repeated hours of DST transitions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.ingest.parsing.times import ParsedTimes

_DAY = np.timedelta64(1, "D")


@dataclass(frozen=True, eq=False)
class Instants:
    """The candidate UTC instants of each distinct cell. They differ only in a repeated hour."""

    early: np.ndarray
    late: np.ndarray
    skipped: np.ndarray  # the time does not exist in the zone

    @classmethod
    def from_times(cls, times: ParsedTimes, zone: str, wall: np.ndarray | None = None) -> Instants:
        wall = times.wall if wall is None else wall
        early, late = wall - times.offset, wall - times.offset
        local = ~times.has_offset
        dst_instants, standard_instants = (_to_utc(wall[local], zone, dst) for dst in (True, False))
        early[local], late[local] = (
            np.minimum(dst_instants, standard_instants),
            np.maximum(dst_instants, standard_instants),
        )
        skipped = np.isnat(early)
        # Use the offset from before the transition, which gives the later instant.
        early[skipped] = late[skipped] = _to_utc(wall[skipped] - _DAY, zone, False) + _DAY
        return cls(early, late, skipped)


def _to_utc(wall: np.ndarray, zone: str, dst: bool) -> np.ndarray:
    local = pd.DatetimeIndex(wall).tz_localize(zone, ambiguous=dst, nonexistent="NaT")
    return local.tz_convert(None).as_unit("us").to_numpy()


def compute_latest_instants(times: ParsedTimes, zone: str) -> np.ndarray:
    """Return each row's availability time in UTC.

    A date resolves to the end of its span, and an ambiguous time to its second occurrence.
    """
    times.column.reject_cells(
        np.full(len(times.wall), times.has_ranges),
        "is a range. A publication time must be one date or time.",
    )
    span = times.span or Duration(1, "day")
    ends = pd.DatetimeIndex(times.wall[~times.has_time]).tz_localize("UTC")
    wall = times.wall.copy()
    wall[~times.has_time] = span.add_to(ends).tz_localize(None)
    return Instants.from_times(times, zone, wall).late[times.column.codes]


def compute_closing_instants(
    times: ParsedTimes, zone: str, step: Duration, keys: pd.DataFrame
) -> Instants:
    """Return the instants of timestamps that mark the end of a period.

    Publishers label the hour before a DST transition with either the old or the new offset. The
    convention that gives fewer nonexistent and unexplained duplicate times is chosen.
    """
    length = np.timedelta64(step.seconds, "s")
    starts = Instants.from_times(times, zone, times.wall - length)
    with_old_offset = Instants(starts.early + length, starts.late + length, starts.skipped)
    with_new_offset = Instants.from_times(times, zone)
    differs = (with_old_offset.early != with_new_offset.early) | (
        with_old_offset.late != with_new_offset.late
    )
    differs |= with_old_offset.skipped | with_new_offset.skipped
    rows = np.flatnonzero(differs[times.column.codes])
    codes = times.column.codes[rows]
    is_duplicate = keys.iloc[rows].assign(_wall=times.wall[codes]).duplicated().to_numpy()

    def count_violations(candidate: Instants) -> int:
        is_unambiguous = (candidate.early == candidate.late)[codes]
        return int(candidate.skipped[codes].sum() + (is_duplicate & is_unambiguous).sum())

    return min(with_old_offset, with_new_offset, key=count_violations)


def resolve_row_instants(
    times: ParsedTimes,
    instants: Instants,
    series: pd.DataFrame,
    available_at: np.ndarray | None,
    values: pd.DataFrame,
) -> np.ndarray:
    """Return each row's instant in UTC. Row order disambiguates two rows with a repeated time."""
    codes = times.column.codes
    result = instants.early[codes]
    repeated = instants.early != instants.late
    if not repeated.any():
        return result
    if (times.has_dst_flag & repeated).any():
        # A flag on repeated times only marks the second occurrence; otherwise it marks the first.
        second = times.has_dst_flag != (times.has_dst_flag & ~repeated).any()
        return np.where(second, instants.late, instants.early)[codes]
    for day in np.unique(times.wall[repeated].astype("M8[D]")):
        nearby_rows = np.flatnonzero((np.abs(times.wall - day - _DAY / 2) < 2 * _DAY)[codes])
        rows = pd.DataFrame(
            {
                "series": _hash_rows(series.iloc[nearby_rows]),
                "stamp": 0 if available_at is None else available_at[nearby_rows].view("int64"),
                "wall": times.wall[codes[nearby_rows]].view("int64"),
                "values": _hash_rows(values.iloc[nearby_rows]),
                "repeated": repeated[codes[nearby_rows]],
            },
            index=nearby_rows,
        )
        second, ambiguous = _find_second_occurrences(rows)
        times.column.reject_cells(
            np.isin(np.arange(len(repeated)), codes[ambiguous]),
            "came twice when the clocks went back, and the rows do not show which is which. "
            "Give the times offsets, such as +01:00.",
        )
        result[second] = instants.late[codes[second]]
    return result


def _hash_rows(frame: pd.DataFrame) -> np.ndarray | int:
    return pd.util.hash_pandas_object(frame, index=False).to_numpy() if frame.shape[1] else 0


def _find_second_occurrences(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the `rows` in the second occurrence of a repeated hour, and the ambiguous `rows`."""
    rows = rows.sort_values("stamp", kind="stable")
    record = ["series", "wall"]
    version_counts = rows.groupby(record)["stamp"].transform("nunique")
    max_version_count = np.max(version_counts[~rows["repeated"]].to_numpy(), initial=1)
    # More versions than any other record has indicate two distinct hours, not revisions.
    has_extra_versions = (rows["repeated"] & (version_counts > max_version_count)).to_numpy()
    is_split_by_availability = has_extra_versions & (version_counts == 2).to_numpy()
    is_later_version = rows["stamp"] > rows.groupby(record)["stamp"].transform("min")

    run_keys = ["series", "stamp"]
    unambiguous_rows = rows[~rows["repeated"]].drop_duplicates([*run_keys, "wall"])
    steps = np.sign(unambiguous_rows.groupby(run_keys)["wall"].diff())
    directions = pd.DataFrame({"rises": steps > 0, "falls": steps < 0}).groupby(
        [unambiguous_rows[k] for k in run_keys]
    )
    repeated_rows = rows[rows["repeated"] & ~has_extra_versions].join(directions.any(), on=run_keys)
    ascending, descending = repeated_rows["rises"].eq(True), repeated_rows["falls"].eq(True)
    pairs = repeated_rows.groupby([*run_keys, "wall"])["values"]
    has_distinct_values = pairs.transform("nunique") > 1
    differs_from_first = repeated_rows["values"] != pairs.transform("first")
    second = (has_distinct_values & (differs_from_first != descending)) | (
        ~has_distinct_values & (pairs.cumcount() > 0)
    )
    return (
        np.r_[
            repeated_rows.index[second], rows.index[is_split_by_availability & is_later_version]
        ].astype(int),
        np.r_[
            repeated_rows.index[has_distinct_values & ascending & descending],
            rows.index[has_extra_versions & ~is_split_by_availability],
        ].astype(int),
    )
