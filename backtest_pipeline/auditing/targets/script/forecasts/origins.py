"""Infer the date and the origin of each forecast in a script's output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.targets.script.data.dates import (
    RowTimes,
    format_time,
    try_parse_times,
)
from backtest_pipeline.auditing.targets.script.data.files import DataFile
from backtest_pipeline.auditing.targets.script.forecasts.outputs import ScriptRun
from backtest_pipeline.auditing.targets.script.forecasts.undated import (
    find_same_length_variables,
    get_latest_row_times,
    infer_dates_from_actuals,
    infer_dates_from_last_rows,
    is_holdout_variable,
)
from backtest_pipeline.auditing.targets.script.running.script_text import EVALUATION_PATTERN
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.readers.table import normalize_column_name

_ORIGIN_COLUMN_PATTERN = re.compile(r"origin|cut_?off|as_?of|made|issue|train_?end|run_?date", re.I)
_DAY = np.timedelta64(1, "D")


@dataclass(frozen=True)
class Schedule:
    """The forecast schedule, from the user's options and from `ScriptAnalysis`."""

    rolling: int | None = None  # the periods that each origin forecasts; None for one origin
    origin: pd.Timestamp | None = None
    shifted_label: str | None = None
    scored_with: frozenset[str] = frozenset()
    is_tested: bool = False


class ForecastDates:
    """For each row of the output: `times`, `origins`, and whether it `is_forecast` at all."""

    def __init__(
        self, run: ScriptRun, columns: list[str], files: Sequence[DataFile], schedule: Schedule
    ) -> None:
        self._files, self._table = files, files[0].tables[0]
        self.assumptions: list[str] = []
        # The variable that holds the dates (None for the output), and its column.
        self.date_source: tuple[str | None, str] | None = None
        row_times = self._find_output_times(run, schedule.scored_with)
        self.utc = row_times is not None and _is_in_utc(row_times, self._table.times)
        self.data_times = self._table.times.get_times(self.utc)
        self.periods = np.unique(self.data_times)
        origin = None if schedule.origin is None else self._to_data_timezone(schedule.origin)
        actuals = None
        if row_times:
            self.times = row_times.get_times(self.utc)
        elif origin is not None:
            self.times = self._get_times_from(origin, len(run.output))
        else:
            actuals = infer_dates_from_actuals(run, columns, files[0], schedule.scored_with)
            self.times, assumption = actuals or infer_dates_from_last_rows(
                len(run.output), columns, files[0]
            )
            self.assumptions.append(assumption)
        is_dated = bool(actuals) or (self.date_source is not None and self.date_source[0] is None)
        is_stated = origin is not None or schedule.rolling is not None
        # The last rows may be what it forecasts, or the history of a forecast beyond them.
        self.may_be_beyond = not (
            is_dated or is_stated or schedule.is_tested or self._has_holdout(run)
        )
        self.is_forecast = run.output[columns].notna().any(axis=1).to_numpy()
        if origin is not None:
            self.is_forecast = self.is_forecast & (self.times >= origin)
        if not self.is_forecast.any():
            since = "" if origin is None else f" from {format_time(origin)} on. Check --origin"
            raise InputError(f"The output has no forecasts{since}.")
        self.origins = self._infer_origins(run, schedule, origin)

    def find_date_columns(self, frame: pd.DataFrame) -> dict[str, RowTimes]:
        time_columns = {normalize_column_name(file.time) for file in self._files}
        parsed_times = {
            name: try_parse_times(
                cells,
                self._table.times.wall,
                normalize_column_name(name.removeprefix("index ")) in time_columns,
            )
            for name, cells in frame.items()
        }
        return {name: times for name, times in parsed_times.items() if times}

    def get_run_times(self, run: ScriptRun) -> np.ndarray | None:
        """Return the dates of the output of `run`, or None if no column holds them."""
        if not self.date_source:
            return None
        variable, column = self.date_source
        frame = (
            run.output if variable is None else run.related_variables.get(variable, pd.DataFrame())
        )
        row_times = self.find_date_columns(frame.filter([column])).get(column)
        return (
            row_times.get_times(self.utc) if row_times and len(frame) == len(run.output) else None
        )

    def _find_output_times(self, run: ScriptRun, scored_with: frozenset[str]) -> RowTimes | None:
        last_rows = np.sort(self._table.times.wall)[-len(run.output) :]
        for variable, frame in [
            (None, run.output),
            *find_same_length_variables(run, scored_with).items(),
        ]:
            if not (dated := self.find_date_columns(frame)):
                continue
            column = max(
                dated, key=lambda n: (not _ORIGIN_COLUMN_PATTERN.search(n), dated[n].wall.max())
            )
            if variable:
                if dated[column].wall.max() < last_rows[0] and not is_holdout_variable(
                    variable, scored_with
                ):
                    continue
                self.assumptions.append(f"The output has no dates, so it got those of {variable}.")
            self.date_source = variable, column
            return dated[column]
        return None

    def _has_holdout(self, run: ScriptRun) -> bool:
        """Whether a test set is as long as the output, or a history stops just before its dates."""
        known = self.data_times[self.data_times < self.times.min()]
        for name, frame in run.related_variables.items():
            if len(frame) == len(run.output):
                is_match = bool(EVALUATION_PATTERN.search(name))
            else:
                ends = [
                    times.get_times(self.utc).max()
                    for times in self.find_date_columns(frame).values()
                ]
                is_match = len(known) > 0 and known.max() in ends
            if is_match or (len(frame) == len(known) and "train" in name.lower()):
                return True
        return False

    def _get_times_from(self, origin: np.datetime64, count: int) -> np.ndarray:
        """Return the dates of the first `count` data rows from `origin` on."""
        times = np.sort(self.data_times)
        rows = (np.searchsorted(times, origin) + np.arange(count)).clip(max=len(times) - 1)
        return get_latest_row_times(np.maximum(times[rows], origin))

    def _infer_origins(
        self, run: ScriptRun, schedule: Schedule, origin: np.datetime64 | None
    ) -> np.ndarray:
        starts = self._get_period_starts(self.times)
        if schedule.shifted_label and origin is None and self._has_early_end():
            starts = self._get_next_periods(self.times)
            self.assumptions.append(
                f"Because of {schedule.shifted_label}, a row's date was taken as the last that its "
                "forecast knows."
            )
        grid = np.unique(starts[self.is_forecast])
        if schedule.rolling is None:
            return np.full(len(starts), grid[0] if origin is None else origin)
        for name, row_times in self.find_date_columns(run.output).items():
            times = row_times.get_times(self.utc)
            if (
                (None, name) != self.date_source
                and _ORIGIN_COLUMN_PATTERN.search(name)
                and (times <= self.times).all()
            ):
                column = name.removeprefix("index ")
                self.assumptions.append(f'Each forecast was made at the date in its "{column}".')
                return times if (times == self.times).any() else self._get_next_periods(times)
        steps = np.searchsorted(grid, starts).clip(max=len(grid) - 1)
        return grid[steps - steps % schedule.rolling]

    def _has_early_end(self) -> bool:
        """Return whether the output ends before the data, as when dated by its inputs."""
        return bool(self.date_source) and self.times[self.is_forecast].max() < self.periods[-1]

    def _get_next_periods(self, times: np.ndarray) -> np.ndarray:
        beyond = np.append(self.periods, max(self.periods[-1], times.max()) + _DAY)
        return beyond[np.searchsorted(self.periods, times, side="right")]

    def _get_period_starts(self, times: np.ndarray) -> np.ndarray:
        """Undo pandas' resampling labels: a month's last day, and a week's Sunday."""
        labels = pd.DatetimeIndex(np.unique(times))
        if len(labels) < 2 or len(self.periods) < 2 or np.median(np.diff(self.periods)) > _DAY:
            return times
        if labels.is_month_end.all():
            return times.astype("M8[M]").astype(times.dtype)
        if (labels.day_of_week == 6).all() and (labels[1:] - labels[:-1]).min().days >= 7:
            latest = self.periods[(np.searchsorted(self.periods, times, "right") - 1).clip(0)]
            return np.where(times - latest < 3 * _DAY, np.minimum(latest, times), times)
        return times

    def _to_data_timezone(self, origin: pd.Timestamp) -> np.datetime64:
        zoned = self._table.times.utc
        if origin.tz is None and self.utc and zoned is not None:
            wall = self._table.times.wall
            nearest = np.abs(wall - origin.to_datetime64()).argmin()
            return origin.to_datetime64() - (wall - zoned)[nearest]
        return (origin if self.utc else origin.tz_localize(None)).to_datetime64()


def _is_in_utc(output: RowTimes, data: RowTimes) -> bool:
    """Whether both have offsets, or the script has turned the data's into UTC."""
    if data.utc is None:
        return False
    return output.utc is not None or bool(output.wall.max() == data.utc.max() != data.wall.max())
