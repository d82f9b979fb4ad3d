"""Check that the sources that are known ahead extend to the end of the horizon."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.config.timing.horizon import compute_horizon_end
from backtest_pipeline.config.timing.periods import PeriodGrid, to_microseconds
from backtest_pipeline.ingest.table.factorization import find_distinct
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable

# The share of periods with a row. A sparser source, such as a holiday list, may end at any date.
_MIN_PLAN_DENSITY = 0.6


@dataclass(frozen=True)
class _PlanExtent:
    source: str
    subject: str
    grid: PeriodGrid
    last_period: int
    lead_time: Duration | None


class PlanCoverage:
    def __init__(self, study: Study, tables: Mapping[str, SourceTable]) -> None:
        self._study, self._extents = study, []
        target = tables[study.target_source]
        assert target.grid
        default_grid = PeriodGrid.from_frequency(study.frequency, study.timezone, study.holidays)
        self._grid = target.grid if target.grid.step == study.frequency else default_grid
        periods = _find_periods_with_values(
            study, study.target_source, target, [study.target_column]
        )
        self._scored_until = target.grid.get_start(periods[-1] + 1)
        for name, table in tables.items():
            source = study.sources[name]
            plans: dict[str, tuple[list[str], Duration | None]]
            plans = {f'"{c}"': ([c], lead_time) for c, lead_time in source.known_ahead.items()}
            is_known_ahead = source.available_before is not None or source.available == "always"
            if is_known_ahead and name != study.target_source:
                values = list(table.frame.columns.drop([*source.keys, AVAILABLE_AT]))
                plans["It"] = values, source.available_before
            for subject, (columns, lead_time) in plans.items():
                columns = [column for column in columns if source.absent.get(column) is None]
                columns = [column for column in columns if not study.has_forecasts(name, column)]
                if table.grid is None or not columns or source.is_event_log:
                    continue
                periods = _find_periods_with_values(study, name, table, columns)
                if len(periods) > 3 and len(periods) > _MIN_PLAN_DENSITY * np.ptp(periods):
                    self._extents.append(
                        _PlanExtent(name, subject, table.grid, periods[-1], lead_time)
                    )

    def find_shortfalls(self, origin: pd.Timestamp, issued: bool) -> dict[str, str]:
        """Return a message for each source whose plan ends before the horizon of `origin` does.

        Unless the forecast is `issued`, only scored periods count.
        """
        study, messages = self._study, {}
        end = self._grid.get_start(compute_horizon_end(study, self._grid, origin))
        end = end if issued else min(end, self._scored_until)
        for extent in self._extents:
            until = end if extent.lead_time is None else min(end, extent.lead_time.add_to(origin))
            plan_end = extent.grid.get_start(extent.last_period + 1)
            if plan_end < until and origin < end:
                last = extent.grid.to_dates(np.array([extent.last_period]))[0]
                target_hint = (
                    ", with the target left empty" if extent.source == study.target_source else ""
                )
                messages[extent.source] = (
                    f"{extent.subject} is known ahead, but stops at {last:%Y-%m-%d}, before the "
                    "horizon ends. Add rows for the periods ahead to "
                    f'"{extent.source}"{target_hint}. '
                    "If no row means a fixed value, such as no promotion, state it with `absent`."
                )
        return messages


def _find_periods_with_values(
    study: Study, name: str, table: SourceTable, columns: list[str]
) -> np.ndarray:
    assert table.grid
    dates = to_microseconds(table.frame[study.sources[name].time])
    has_value = table.frame[columns].notna().any(axis=1).to_numpy()
    dates = find_distinct(dates if has_value.all() else dates[has_value])
    return table.grid.to_periods(pd.DatetimeIndex(dates.view("M8[us]")))
