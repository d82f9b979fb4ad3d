"""One series' history as known at an origin, and its latest version."""

import numpy as np
import pandas as pd

from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.ingest.table.versions import END_OF_TIME


def build_history(archive: Archive, snapshot: Snapshot, series: int) -> pd.DataFrame:
    """Return a row for each period from the first value up to horizon 1, including late periods."""
    reported_at_origin, reported_latest, study = (
        snapshot.reported,
        archive.reported.get_labels(END_OF_TIME),
        snapshot.study,
    )
    first_period = snapshot.labels.earliest_periods[
        snapshot.labels.present_series.searchsorted(series)
    ]
    periods = np.arange(first_period, max(snapshot.period + study.lead, first_period + 1))
    series_indices = np.full(len(periods), series)
    known, available_at = reported_at_origin.get_cells(
        reported_at_origin.find_positions(series_indices, periods)
    )
    latest, _ = reported_latest.get_cells(reported_latest.find_positions(series_indices, periods))
    was_known, is_known = ~np.isnan(known), ~np.isnan(latest)
    reasons = {
        "left out": was_known & (snapshot.labels.find_positions(series_indices, periods) < 0),
        "not known yet": ~was_known & is_known,
        "revised later": was_known & is_known & ~np.isclose(known, latest, rtol=1e-9, atol=0),
    }
    times = pd.DatetimeIndex(available_at.astype("M8[us]"), tz="UTC").where(was_known)
    columns = {
        "known": known,
        "known_since": times.tz_convert(study.timezone),
        "latest": latest,
        "note": np.select(list(reasons.values()), list(reasons), ""),
    }
    return pd.DataFrame(columns, archive.grid.to_event_times(periods).rename("event_time"))
