"""Metrics that the report, the terminal and the thumbnails share, each computed once."""

from dataclasses import replace
from functools import cached_property

import pandas as pd

from backtest_pipeline import formatting
from backtest_pipeline.evaluation.comparison import Skill, compare_with_reference
from backtest_pipeline.evaluation.diagnostics.weaknesses import compute_named_slices, find_bias_runs
from backtest_pipeline.evaluation.hindsight_gap import compute_hindsight_gap
from backtest_pipeline.evaluation.result import Comparison, Result
from backtest_pipeline.evaluation.safety_stock import compute_safety_stock
from backtest_pipeline.evaluation.slicing.levels import SUM_SLICES
from backtest_pipeline.launch.approval import GateResult
from backtest_pipeline.launch.gates import apply_gates
from backtest_pipeline.reporting.text.findings import (
    FailureGroup,
    group_failed_checks,
    group_failed_folds,
)
from backtest_pipeline.verdicts import PASSING, get_worst_verdict

# Each colour is legible in both the light and the dark theme.
GREY = "#8a929c"
COLOURS = ("#2f7ed8", "#d9822b", "#2a9d8f", "#9467bd", "#c9527a")


class ReportData:
    """Cached tables and comparisons derived from one `Result`."""

    def __init__(self, result: Result) -> None:
        self.result, self.study = result, result.study
        self.scored = result.select_scored_rows()
        overall = self.scored.compute_table()
        self.overall = overall[overall["model"].isin(self.scored.models)]
        self.ranking = result.rank_models(self.overall)
        self.baseline = self.study.baseline_model
        self.ranking_metric = self.study.ranking_metric
        self.metric = "wape" if self.overall["wape"].notna().all() else "mae"
        """The metric that charts show: WAPE, unless every actual is zero."""
        self.bias_metric = "relative_bias" if self.metric == "wape" else "bias"
        self._incomplete = result.incomplete
        failed_audit = [
            model for model, verdict in result.verdicts.items() if verdict not in PASSING
        ]
        self.ineligible_models = {*self._incomplete, *failed_audit}
        self.verdicts = {
            model: verdict
            for model, verdict in result.verdicts.items()
            if not (verdict == "inconclusive" and model in self._incomplete)
        }
        """The audit's verdicts, without "inconclusive" for a model that failed."""
        self.verdict = get_worst_verdict(self.verdicts.values(), default=result.verdict)
        self.missed = result.missed
        self._tables: dict[str, pd.DataFrame] = {}

    @cached_property
    def models(self) -> list[str]:
        """Every scored model: the eligible ones by rank, then the others by loss."""
        by_loss = self.overall.sort_values(self.ranking_metric, kind="stable")["model"]
        return list(dict.fromkeys([*self.ranking, *by_loss]))

    @property
    def focus_model(self) -> str:
        """The model whose errors are explained: the best, which may be the baseline."""
        return self.models[0]

    @property
    def reference_model(self) -> str | None:
        """The model that `focus_model` is compared with: the baseline, or else the next best."""
        others = self.models[1:]
        return self.baseline if self.baseline in others else next(iter(others), None)

    @property
    def compared_models(self) -> list[str]:
        return [self.focus_model, *filter(None, [self.reference_model])]

    @cached_property
    def colours(self) -> dict[str, str]:
        """The colour of each charted model, `focus_model` first. A reference baseline is grey."""
        grey = {self.baseline: GREY} if self.reference_model == self.baseline else {}
        return dict(zip([m for m in self.models if m not in grey], COLOURS, strict=False)) | grey

    @cached_property
    def comparison(self) -> Comparison:
        return self.result.compare_models(self.scored, self.ranking)

    @property
    def skills(self) -> dict[str, Skill]:
        return self.comparison.skills

    @cached_property
    def focus_skill(self) -> Skill | None:
        """The skill of `focus_model` against `reference_model`, if one of them is the baseline."""
        if self.focus_model != self.baseline or self.reference_model is None:
            return self.skills.get(self.focus_model)
        baseline_skill = compare_with_reference(self.scored, self.reference_model)[self.focus_model]
        return replace(baseline_skill, significant=self.skills[self.reference_model].significant)

    @cached_property
    def gates(self) -> dict[str, list[GateResult]]:
        """Gate results by candidate. Empty without gates or a holdout, or if already decided on."""
        is_configured = self.study.holdout or self.study.gates
        decision = self.result.decision
        is_decided = decision and self.result.folds["origin"].min().isoformat() in decision.origins
        return apply_gates(self.result, self.scored) if is_configured and not is_decided else {}

    def describe_status(self, model: str) -> str:
        """Return the remarks to show next to `model`'s metrics, such as "baseline, failed"."""
        verdict = self.verdicts.get(model, "clean")
        missed_count = self.missed["rows"][self.missed["model"] == model].sum()
        notes = {
            "baseline": model == self.baseline,
            verdict: verdict not in PASSING,
            "failed": model in self._incomplete,
            f"missed {formatting.format_count(missed_count, 'forecast')}": missed_count > 0,
        }
        return ", ".join(note for note, applies in notes.items() if applies)

    def get_metric(self, model: str, metric: str) -> float:
        return self.overall.set_index("model").at[model, metric]

    def get_metrics_by(self, name: str) -> pd.DataFrame:
        """Return the main metrics by the slice `name`, with columns such as ("wape", model)."""
        if name not in self._tables:
            table = self.scored.compute_table(name, metrics=self._main_metrics)
            self._tables[name] = table.pivot(index=name, columns="model")
        return self._tables[name]

    @cached_property
    def slices(self) -> pd.DataFrame:
        """The main metrics of the named slices, such as peaks, indexed by kind and name."""
        table, keys = compute_named_slices(self.scored, self._main_metrics), ["kind", "slice"]
        ordered_index = pd.MultiIndex.from_frame(table[keys].drop_duplicates())
        return table.pivot(index=keys, columns="model").reindex(ordered_index)

    def compute_error_shares(self, table: pd.DataFrame) -> pd.Series:
        """Return each row's share of `focus_model`'s error, for a table from `get_metrics_by`."""
        total_error = self.get_metric(self.focus_model, "mae") * self.get_metric(
            self.focus_model, "rows"
        )
        return table["mae"][self.focus_model] * table["rows"][self.focus_model] / total_error

    def compute_savings(self, table: pd.DataFrame) -> pd.Series:
        """Return the share of `focus_model`'s error removed if each row had its overall metric."""
        remaining_share = (
            self.get_metric(self.focus_model, self.metric) / table[self.metric][self.focus_model]
        )
        # WAPE is undefined if every actual is zero, and then all of the error is excess.
        return (self.compute_error_shares(table) * (1 - remaining_share.fillna(0))).fillna(0)

    def format_origin(self, origin: pd.Timestamp) -> str:
        """Return the date of `origin`, with the time if any day has several origins."""
        return formatting.format_date(origin) + (
            f" {origin:%H:%M}" if self._has_intraday_origins else ""
        )

    @cached_property
    def _has_intraday_origins(self) -> bool:
        return not self.result.folds["origin"].drop_duplicates().dt.date.is_unique

    @cached_property
    def levels(self) -> pd.DataFrame:
        """For a study with totals, the metrics by model, level and periods."""
        return self.scored.compute_table(
            SUM_SLICES, metrics=list({*self._main_metrics, "relative_bias", "rmsse"})
        )

    @cached_property
    def safety_stock(self) -> pd.DataFrame:
        return compute_safety_stock(self.scored.totals)

    @cached_property
    def bias_runs(self) -> pd.DataFrame:
        return find_bias_runs(self.scored, self.focus_model)

    @cached_property
    def hindsight(self) -> pd.DataFrame:
        return compute_hindsight_gap(self.result, self.metric)

    @property
    def nominal_coverage(self) -> float | None:
        levels = self.study.quantiles
        return levels[-1] - levels[0] if len(levels) > 1 else None

    @property
    def _main_metrics(self) -> list[str]:
        intervals = ["coverage", "width"] if self.nominal_coverage else []
        return list(
            dict.fromkeys(
                ["mae", "wape", self.bias_metric, "cost", self.ranking_metric, *intervals]
            )
        )

    @cached_property
    def findings(self) -> list[FailureGroup]:
        return group_failed_checks(self.result)

    @cached_property
    def failures(self) -> list[FailureGroup]:
        return group_failed_folds(self.result)
