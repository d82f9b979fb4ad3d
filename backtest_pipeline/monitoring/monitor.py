"""Score the issued forecasts, compare them with the backtest, and diagnose any alarm."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.config.timing.origins import format_origin, format_origin_key
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.result import CheckResult, Result
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.launch.approval import get_locked_holdout_start
from backtest_pipeline.models.cold_start import COLD_START
from backtest_pipeline.monitoring import backtest_range
from backtest_pipeline.monitoring.alarm_diagnosis import (
    CAUSES,
    find_shifted_inputs,
    is_baseline_worse,
)
from backtest_pipeline.serving.issued import IssueStore
from backtest_pipeline.serving.replay import find_differences
from backtest_pipeline.storage.store import write_json, write_parquet

_MAX_LIVE_ORIGINS = 104  # only the latest ones are scored
_MAX_REFERENCE_ORIGINS = 12  # origins used as the reference if the backtest is too short
_COLUMNS = ["origin", "horizon", "measure", "value", "usual", "low", "high", "beyond"]


@dataclass(frozen=True, eq=False)
class MonitoringResult:
    table: pd.DataFrame
    cause: str | None  # None while there is no alarm
    finding: str

    def to_checks(self, origin: pd.Timestamp | None) -> list[CheckResult]:
        """Return the check result, or an empty list without actuals or a backtest range."""
        if self.table["usual"].isna().all():
            return []
        return [CheckResult("within_backtest_range", self.cause is None, self.finding, origin)]


def monitor_forecasts(
    backtest: Backtest, source_loader: SourceLoader, get_result: Callable[[], Result]
) -> MonitoringResult:
    """Return the monitoring result, and write monitoring.parquet and monitoring.json.

    `get_result` returns the backtest's scores, and is called only if they are needed.
    """
    assert source_loader.store
    result, output_directory = (
        _Monitor(backtest, source_loader, get_result).run(),
        source_loader.store.out,
    )
    write_parquet(output_directory / "monitoring.parquet", result.table)
    summary = {"alarm": result.cause is not None, "cause": result.cause, "finding": result.finding}
    write_json(
        output_directory / "monitoring.json",
        summary | {"origins": result.table["origin"].nunique()},
    )
    return result


class _Monitor:
    def __init__(
        self, backtest: Backtest, source_loader: SourceLoader, get_result: Callable[[], Result]
    ) -> None:
        assert source_loader.store
        self._backtest, self._source_loader, self._get_result = backtest, source_loader, get_result
        self._study, self._issued = source_loader.study, IssueStore(source_loader.store)

    def run(self) -> MonitoringResult:
        tables = [self._compare_with_backtest(rows) for rows in self._group_by_model_mix()]
        if not (tables := [table for table in tables if len(table)]):
            return MonitoringResult(
                pd.DataFrame(columns=_COLUMNS), None, "No actuals are final yet."
            )
        table = pd.concat(tables).sort_values("origin", kind="stable", ignore_index=True)[_COLUMNS]
        if table["usual"].isna().all():
            needed = backtest_range.MIN_ORIGINS
            return MonitoringResult(
                table, None, f"Not judged: the backtest needs {needed} origins."
            )
        if (alarms := backtest_range.select_alarms(table)).empty:
            return MonitoringResult(
                table, None, f"No alarm up to {format_origin(table['origin'].max())}."
            )
        cause, details = self._diagnose_cause(table, alarms)
        since = f"Out of the backtest's range since {format_origin(alarms['origin'].min())}."
        lines = [CAUSES[cause], *details, since, *backtest_range.describe_alarms(alarms)]
        return MonitoringResult(table, cause, "\n".join(lines))

    def _group_by_model_mix(self) -> Iterator[pd.DataFrame]:
        """Yield the issued rows with actuals, grouped by the assignment of models to series."""
        if not (keys := self._issued.list_keys()[-_MAX_LIVE_ORIGINS:]):
            return
        rows = self._attach_actuals(pd.concat(map(self._issued.read_rows, keys), ignore_index=True))
        rows = rows[rows["model"] != COLD_START]  # it has no backtest range
        rows = rows[rows.groupby("origin")["actual"].transform("count") > 0]
        assignment_hashes = pd.util.hash_pandas_object(rows[["model", "series"]], index=False)
        for _, group in rows.groupby(
            assignment_hashes.groupby(rows["origin"]).transform("sum"), sort=False
        ):
            yield group.reset_index(drop=True)

    def _attach_actuals(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with `actual`: NaN if missing, provisional or in a locked holdout."""
        archive, actuals, zone = (
            self._backtest.archive,
            self._backtest.actuals,
            self._study.timezone,
        )
        times = pd.DatetimeIndex(pd.to_datetime(rows["event_time"], utc=True)).tz_convert(zone)
        periods = archive.grid.to_periods(
            times if archive.grid.is_sub_daily else times.tz_localize(None)
        )
        series = archive.series.get_indexer(rows["series"])
        requested = Rows(series, periods, rows["horizon"].to_numpy())
        usable = (series >= 0) & ~actuals.is_provisional(requested)
        if (locked := get_locked_holdout_start(self._study)) is not None:
            usable &= archive.grid.get_starts(periods + 1) <= locked
        actual = np.where(usable, actuals.get_values(requested), np.nan)
        origins = pd.to_datetime(rows["origin"], utc=True).dt.tz_convert(zone)
        return rows.assign(actual=actual, origin=origins)

    @cached_property
    def _result(self) -> Result:
        return self._get_result()

    @cached_property
    def _backtest_origins(self) -> list[pd.Timestamp]:
        origins, first = (
            self._backtest.plan.origins,
            self._issued.read_issue(self._issued.list_keys()[0]).origin,
        )
        before = sum(origin < first for origin in origins)
        if before >= backtest_range.MIN_ORIGINS:
            return origins[:before]
        # Exclude the origins being evaluated, and those whose actuals are pending.
        return origins[
            : max(
                before,
                min(_MAX_REFERENCE_ORIGINS, len(origins) - 2 * backtest_range.CONSECUTIVE_ORIGINS),
            )
        ]

    def _compare_with_backtest(self, live: pd.DataFrame) -> pd.DataFrame:
        """Compare `live` with the backtest of the same models on the same series."""
        rows, keys = self._result.forecasts, ["origin", "series", "horizon"]
        rows = rows[rows["origin"].isin(self._backtest_origins) & ~rows["provisional"]]
        baseline = rows[rows["model"] == self._study.baseline_model][[*keys, "forecast"]]
        rows = rows.merge(live[["model", "series"]].drop_duplicates())
        rows = rows.merge(baseline.rename(columns={"forecast": "baseline"}), "left", keys)
        backtest_measures, live_measures = (
            backtest_range.compute_measures(frame, self._study.horizon) for frame in (rows, live)
        )
        levels = self._study.quantiles or (0,)
        return backtest_range.compare_with_backtest(
            live_measures, backtest_measures, levels[-1] - levels[0]
        )

    def _diagnose_cause(self, table: pd.DataFrame, alarms: pd.DataFrame) -> tuple[str, list[str]]:
        origins = list(alarms["origin"].drop_duplicates().sort_values())
        stale = {origin: self._describe_stale_sources(origin) for origin in origins}
        # Skip stale origins: late rows with an earlier availability time also change the rebuilt
        # forecast.
        if details := self._check_reproducibility(
            [origin for origin in origins if not stale[origin]]
        ):
            return "not_reproduced", details
        if 2 * sum(map(bool, stale.values())) > len(stale):
            return "late_data", next(filter(None, reversed(stale.values())))
        inputs = self._result.covariates
        assert inputs is not None
        backtest_inputs, live_inputs = (
            inputs[inputs["origin"].isin(selected)]
            for selected in (self._backtest_origins, origins)
        )
        if details := find_shifted_inputs(live_inputs, backtest_inputs):
            return "inputs_shifted", details
        return "new_regime" if is_baseline_worse(table, alarms) else "model_only", []

    def _describe_stale_sources(self, origin: pd.Timestamp) -> list[str]:
        stale = self._issued.read_issue(format_origin_key(origin)).stale
        return [
            f"{source}, at {format_origin(origin)}: {finding}" for source, finding in stale.items()
        ]

    def _check_reproducibility(self, origins: list[pd.Timestamp]) -> list[str]:
        """Return a message if the current data does not reproduce the issue at one of `origins`."""
        tables, backtest_options = (
            self._source_loader.get_current_tables(),
            {"cache": self._backtest.cache, "executor": self._backtest.executor},
        )
        for origin in origins:
            stored = self._issued.read_rows(key := format_origin_key(origin))
            try:
                differing_values = find_differences(
                    self._study, tables, stored, origin, **backtest_options
                )
            except InputError as error:
                return [str(error)]
            if len(differing_values):
                return [
                    f"The backtest differs from what was issued at {format_origin(origin)} in "
                    f"{len(differing_values):,} figures. If `backtest replay --origin {key}` "
                    "matches, a source's history was rewritten. If not, it names what else changed."
                ]
        return []
