"""The sample of series on which this package's code is audited at an origin.

A fault in that code does not depend on the number of series, so a large study is audited on a
seeded sample that differs by origin.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.features.sampling import hash_integers
from backtest_pipeline.history.archive import Archive

MAX_UNSAMPLED_ROWS = 250_000  # rows in all sources
_SAMPLE_ROWS = 30_000
_MIN_SERIES, _MAX_SERIES = 4, 200


def count_audited_series(archive: Archive) -> int:
    row_count, series_count = (
        sum(len(v.available_at) for v in archive.versions.values()),
        len(archive.series),
    )
    count = int(np.clip(_SAMPLE_ROWS * series_count // row_count, _MIN_SERIES, _MAX_SERIES))
    return series_count if row_count <= MAX_UNSAMPLED_ROWS or 2 * count > series_count else count


def iter_audit_samples(archive: Archive, origin: pd.Timestamp) -> Iterator[Archive]:
    """Yield archives of more and more series, for use while a smaller one is inconclusive.

    The last is `archive` itself.
    """
    count, known = count_audited_series(archive), archive.get_snapshot(origin).labels.present_series
    if count < len(archive.series):
        order = np.argsort(hash_integers(hash_integers(archive.series_hashes) + to_tick(origin)))
        labelled = np.isin(order, known)
    while count < len(archive.series):
        # Include a few series that have not started yet.
        yield archive.select_series(
            np.append(order[labelled][:count], order[~labelled][: count // 4])
        )
        count *= 8
    yield archive
