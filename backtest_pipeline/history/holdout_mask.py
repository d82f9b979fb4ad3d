"""Mask the holdout, so that no later stage can forecast from, score or display its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import PeriodGrid, to_tick
from backtest_pipeline.errors import InputError
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.table.factorization import find_distinct
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.ingest.table.versions import VersionedTable


@dataclass(frozen=True, eq=False)
class MaskedSourceTable(SourceTable):
    # The availability times of the masked rows. Without them the archive would appear to end early,
    # and its last actuals would never settle.
    masked_available_at: np.ndarray = field(default_factory=lambda: np.arange(0))


def get_mask_start(study: Study, grid: PeriodGrid) -> pd.Timestamp:
    """Return the start of the first period that the holdout may score."""
    assert study.holdout
    return grid.get_start(
        grid.locate_instant(study.holdout.get_start(study.timezone)) + min(study.lead, 0)
    )


def mask_holdout(study: Study, tables: Mapping[str, SourceTable]) -> dict[str, SourceTable]:
    """Return `tables` without the holdout's periods and all later ones.

    The target loses every version of those periods. Another source could leak the target, so it
    retains only the versions published before the holdout began, such as forecasts and plans.
    """
    if study.holdout is None:
        return dict(tables)
    archive = Archive(study, tables)
    masked: dict[str, SourceTable] = {}
    mask_start, holdout_start = (
        get_mask_start(study, archive.grid),
        to_tick(study.holdout.get_start(study.timezone)),
    )
    for name, table in tables.items():
        # Index the table as loaded: zeros are filled after masking.
        versions = VersionedTable(study.sources[name], table)
        is_masked = np.ones(len(versions.available_at), dtype=bool)
        if versions.grid:
            is_masked &= versions.dates >= versions.grid.to_date_ticks(
                np.array([versions.grid.locate_instant(mask_start)])
            )
        if name != study.target_source:
            is_masked &= versions.available_at >= holdout_start
        elif is_masked.all():
            raise InputError(
                f"{study.format_config_location('holdout')}: "
                f"the holdout covers all of {study.target}. "
                "Start it later, so that there are origins to develop on."
            )
        frame = versions.frame[~is_masked].reset_index(drop=True)
        for column in versions.source.series_columns:
            frame[column] = _remove_unused_categories(frame[column].array)
        masked[name] = MaskedSourceTable(
            frame, table.grid, table.naive, find_distinct(versions.available_at[is_masked])
        )
    return masked


def _remove_unused_categories(names: pd.Categorical) -> pd.Categorical:
    """Like `Categorical.remove_unused_categories`, without sorting every row's code."""
    return names.set_categories(names.categories[find_distinct(names.codes)])
