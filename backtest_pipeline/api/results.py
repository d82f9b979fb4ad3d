"""The result classes of the Python API, with display, plotting and explanation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from backtest_pipeline.api.fork_safety import run_in_fork_safe_process
from backtest_pipeline.api.keywords import FrameStudy
from backtest_pipeline.api.objects.save import save_study
from backtest_pipeline.api.plot import plot_series
from backtest_pipeline.api.summary import ResultSummary
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.explain.explain import explain_result
from backtest_pipeline.explain.explanation import Explanation
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.holdout_mask import mask_holdout
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.reporting.report_data import ReportData

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(eq=False, repr=False)
class StudyResult(Result):
    tables: Mapping[str, SourceTable] = field(default_factory=dict)

    @classmethod
    def from_result(cls, result: Result, **overrides: Any) -> Self:
        return cls(
            **{
                result_field.name: getattr(result, result_field.name)
                for result_field in fields(result)
            }
            | overrides
        )

    @wraps(Result.forecast)
    def forecast(
        self, model: str | None = None, *, at: Any = None, totals: bool = False
    ) -> pd.DataFrame:
        task = partial(Result.forecast, self, model, at=at, totals=totals)
        return run_in_fork_safe_process(self.study, lambda _: task())

    def plot(self, series: Any = None, models: str | Sequence[str] | None = None) -> Figure:
        """A series' forecasts against its actuals. Each period shows its newest forecast.

        Args:
            series: by default the largest.
            models: by default the best and the baseline. The first gets its interval drawn.
        """
        archive = Archive(self.study, mask_holdout(self.study, self.tables))
        return plot_series(ReportData(self), archive, series, models)

    def explain(
        self, series: Any = None, origin: Any = None, model: str | None = None
    ) -> Explanation:
        """One forecast, with the history as it was known, its features, and what happened.

        Args:
            series: by default the one with the largest error.
            origin: a day or a time. By default the newest origin that has its actuals.
            model: by default the best.
        """
        return run_in_fork_safe_process(
            self.study, lambda _: explain_result(self, self.tables, series, origin, model)
        )

    def __repr__(self) -> str:
        return self._summary.to_text()

    def _repr_html_(self) -> str:
        return self._summary.to_html()

    @cached_property
    def _summary(self) -> ResultSummary:
        return ResultSummary.from_report(ReportData(self), self._list_notes())

    def _list_notes(self) -> list[str]:
        return []


@dataclass(eq=False, repr=False, kw_only=True)
class FrameResult(StudyResult):
    """What `backtest()` returns."""

    frame_study: FrameStudy

    def save(self, folder: str | Path) -> Path:
        """Write study.yaml, the data and the models' modules, for `backtest run` and Dagster.

        It overwrites nothing. If a model cannot leave the notebook, it says so and writes nothing.
        Returns the study file.
        """
        return save_study(self.frame_study, self.study, self.tables, Path(folder).expanduser())

    def _list_notes(self) -> list[str]:
        settings = [
            f"{key}={value[0] if isinstance(value, list) and len(value) == 1 else value!r}"
            for key, value in self.frame_study.inferred.items()
        ]
        return [f"Inferred: {', '.join(settings)}."] if settings else []
