"""Compare the forecasts of a perturbed run with those of the unperturbed run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.comparison import Change, compare_outputs, find_changed_numbers
from backtest_pipeline.auditing.noise import REPEAT_COUNT, is_above_noise
from backtest_pipeline.auditing.targets.script.data.files import DataFile
from backtest_pipeline.auditing.targets.script.forecasts.origins import ForecastDates
from backtest_pipeline.auditing.targets.script.forecasts.outputs import ScriptRun
from backtest_pipeline.auditing.targets.script.running.runner import Runner
from backtest_pipeline.ingest.readers.table import normalize_column_name


@dataclass(frozen=True)
class ProbeEffect:
    """The changes that a run caused in the forecasts made up to an origin."""

    changes: list[Change] = field(default_factory=list)
    times: np.ndarray = field(default_factory=lambda: np.empty(0, "M8[us]"))  # of those that moved
    # Why the run is not comparable: the script failed, or a value filter changed its split.
    invalid_reason: str | None = None
    failed: bool = False


class ReferenceRun:
    """The unperturbed run, with its forecast columns and dates."""

    def __init__(
        self, runner: Runner, run: ScriptRun, columns: list[str], dates: ForecastDates
    ) -> None:
        self.runner, self.run, self.columns, self.dates = runner, run, columns, dates
        self._labels = _find_series_columns(run.output, runner.files, columns)
        self._keys = self._build_row_keys(run, dates.times)

    def select_checked_rows(self, cut: np.datetime64 | None) -> np.ndarray:
        """Return the mask of forecasts with an origin up to `cut`, or of all if `cut` is None."""
        return self.dates.is_forecast & (True if cut is None else self.dates.origins <= cut)

    def measure_effect(self, run: ScriptRun, cut: np.datetime64 | None) -> ProbeEffect:
        if run.error or not {*self.columns, *self._labels} <= {*run.output}:
            return ProbeEffect(
                invalid_reason=run.error or "the output had other columns", failed=True
            )
        checked_rows, times = self.select_checked_rows(cut), self.dates.get_run_times(run)
        if times is None:
            is_aligned = len(run.output) == len(checked_rows) and (
                cut is None or not self._find_resized_variables(run)
            )
            rows = np.arange(len(checked_rows)) if is_aligned else np.full(len(checked_rows), -1)
        else:
            rows = self._build_row_keys(run, times).get_indexer(self._keys)
            lost = (rows[checked_rows] < 0).mean() > 0.5
            is_aligned = times.min() >= self.dates.times.min() and not lost
            is_aligned &= times.min() == self.dates.times.min() or len(times) < len(checked_rows)
        if not is_aligned and cut is not None and self._has_filtered_history(run, cut):
            return ProbeEffect(
                [Change("", 1, int(checked_rows.sum()), reshaped=True)],
                self.dates.times[checked_rows],
            )
        if not is_aligned:
            return ProbeEffect(invalid_reason="the script kept other rows, which moved its split")
        checked_rows = checked_rows & (rows >= 0)
        before = {name: self.run.output[name].to_numpy()[checked_rows] for name in self.columns}
        after = {name: run.output[name].to_numpy()[rows[checked_rows]] for name in self.columns}
        if any(pd.isna(after[n]).all() and not pd.isna(before[n]).all() for n in before):
            return ProbeEffect(invalid_reason="its forecasts were all empty", failed=True)
        moved = np.any([find_moved_cells(before[name], after[name]) for name in before], axis=0)
        changes = list(compare_outputs(before, after))
        if len(self.columns) == 1:  # whose name would add nothing
            changes = [replace(change, entry="") for change in changes]
        return ProbeEffect(changes, self.dates.times[checked_rows][moved])

    def is_moved(self, effect: ProbeEffect) -> bool:
        """Return whether `effect` far exceeds the variation between unperturbed runs."""
        return any(is_above_noise(change, self.noise) for change in effect.changes)

    @cached_property
    def noise(self) -> list[Change]:
        """The changes between unperturbed runs. If two repeats agree, the rest are skipped."""
        noise = self._measure_noise(2)
        return noise and noise + self._measure_noise(REPEAT_COUNT - 2)

    def _measure_noise(self, repeat_count: int) -> list[Change]:
        runs = [run for run in self.runner.run([None] * repeat_count) if not run.error]
        effects = [self.measure_effect(run, None) for run in runs]
        reshaped = [Change("", 1, 1, reshaped=True)]
        return [
            c for effect in effects for c in (reshaped if effect.invalid_reason else effect.changes)
        ]

    def _build_row_keys(self, run: ScriptRun, times: np.ndarray) -> pd.MultiIndex:
        """Return a key per output row, since some libraries return rows in arbitrary order."""
        keys = run.output[self._labels].astype(str).assign(**{" time": times})
        return pd.MultiIndex.from_frame(
            keys.assign(**{" n": keys.groupby(list(keys), dropna=False).cumcount()})
        )

    def _find_resized_variables(self, run: ScriptRun) -> list[str]:
        """Return variables longer than the output whose length differs in `run`, longest first."""
        sizes = {
            name: len(frame)
            for name, frame in self.run.related_variables.items()
            if name in run.related_variables
        }
        long = [name for name in sizes if sizes[name] > len(self.run.output)]
        return sorted(
            (n for n in long if sizes[n] != len(run.related_variables[n])), key=lambda n: -sizes[n]
        )

    def _has_filtered_history(self, run: ScriptRun, cut: np.datetime64) -> bool:
        """Return whether future values filter the earlier rows, as an outlier limit does."""
        for name in self._find_resized_variables(run):
            old, new = (
                self.dates.find_date_columns(each.related_variables[name])
                for each in (self.run, run)
            )
            for column in old.keys() & new.keys():
                before, after = (each[column].get_times(self.dates.utc) for each in (old, new))
                is_whole = (
                    before.min() < cut <= before.max() and before.max() >= self.dates.times.max()
                )
                starts_early = before.min() < self.dates.times.min()
                if is_whole and starts_early and (before < cut).sum() != (after < cut).sum():
                    return True
        return not self.dates.date_source and self._has_changed_prefix(run, cut)

    def _has_changed_prefix(self, run: ScriptRun, cut: np.datetime64) -> bool:
        """Return whether the longest undated variable differs well before `cut`."""
        known = self.dates.data_times < cut
        for name in self._find_resized_variables(run)[:1]:
            old, new = (
                each.related_variables[name].head(int(0.8 * known.sum()))
                for each in (self.run, run)
            )
            is_whole = len(self.run.related_variables[name]) > 0.8 * len(known) and not known[-1]
            return is_whole and len(old) == len(new) and any(compare_outputs(old, new))
        return False


def find_moved_cells(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    if {before.dtype.kind, after.dtype.kind} <= set("iufb"):
        return find_changed_numbers(before, after)
    return before.astype(str) != after.astype(str)


def _find_series_columns(
    output: pd.DataFrame, files: Sequence[DataFile], forecasts: list[str]
) -> list[str]:
    """Return the columns of `output` that identify a series, which no probe changes."""
    fixed = {
        normalize_column_name(n) for file in files for table in file.tables for n in table.unchanged
    }
    return [
        name
        for name in output
        if name not in forecasts
        and (
            normalize_column_name(name.removeprefix("index ")) in fixed
            or name in ("unique_id", "series")
        )
    ]
