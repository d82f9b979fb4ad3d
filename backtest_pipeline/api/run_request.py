"""One run requested through `backtest()` or `run_backtest()`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from backtest_pipeline.api.fork_safety import run_in_fork_safe_process
from backtest_pipeline.api.results import StudyResult
from backtest_pipeline.api.session_ledger import LastRun
from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.execution.executor import Executor, Progress
from backtest_pipeline.launch.ledger import LedgerEntry
from backtest_pipeline.run import Run


class RunOutcome(NamedTuple):
    result: StudyResult
    tracebacks: dict[str, str]  # by model, of its first failure
    entry: LedgerEntry | None  # where the request has a `last_run`


@dataclass(frozen=True)
class RunRequest:
    frames: Mapping[str, pd.DataFrame] | None
    audit: bool
    hindsight: bool
    workers: int | None
    dask: str | None
    output_directory: str | Path | None = None
    reuse: bool = True
    last_run: LastRun | None = None

    def run(self, study: Study, progress: Progress | None = None) -> RunOutcome:
        return run_in_fork_safe_process(study, partial(self._run_study, study), progress)

    def _run_study(self, study: Study, progress: Progress | None) -> RunOutcome:
        with Executor(self.workers, self.dask, progress) as executor:
            options = {"audit": self.audit, "hindsight": self.hindsight, "reuse": self.reuse}
            run = Run(study, self.output_directory, executor, **options)
            backtest = run.load_sources(self.frames)
            for name in study.sources if self.output_directory is not None else ():
                run.source_loader.record_source(name)
            result = run.build_report()
        tracebacks: dict[str, str] = {}
        for fold in result.failed_folds:
            prediction = backtest.predictions.results[fold["model"], fold["origin"]]
            tracebacks.setdefault(fold["model"], prediction.traceback)
        entry, change_summary = None, result.since_last_run
        if self.last_run:
            entry, change_summary = self.last_run.compare_result(result, backtest.archive)
        result = StudyResult.from_result(
            result, tables=run.source_loader.get_current_tables(), since_last_run=change_summary
        )
        return RunOutcome(result, tracebacks, entry)
