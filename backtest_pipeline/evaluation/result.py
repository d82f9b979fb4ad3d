"""The result of a backtest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.comparison import (
    PriorTrials,
    Skill,
    compare_with_reference,
    find_tied_with_best,
)
from backtest_pipeline.evaluation.releases import collect_assumptions, get_releases
from backtest_pipeline.evaluation.safety_stock import compute_safety_stock
from backtest_pipeline.evaluation.slicing.levels import SUM_SLICES
from backtest_pipeline.evaluation.slicing.scored_rows import ScoredRows, Where
from backtest_pipeline.metrics import compute_row_terms
from backtest_pipeline.verdicts import DISQUALIFYING, PASSING, get_worst_verdict


@dataclass(frozen=True)
class CheckResult:
    """One check's outcome, at one origin or for one source."""

    name: str
    passed: bool
    message: str = ""
    origin: pd.Timestamp | None = None
    model: str | None = None
    source: str | None = None
    warning: bool = False  # failing it leaves the exit status 0


@dataclass(frozen=True)
class Comparison:
    """The outcome of the significance tests between models."""

    skills: dict[str, Skill]  # over the baseline
    tied: list[str]  # with the best
    trial_count: int  # candidates scored on these origins, in any run
    winner: str | None  # the best, if it significantly beats the baseline and every candidate


@dataclass(eq=False)
class Result:
    """
    `forecasts` has a row for each model, origin, series and horizon:

    | Column | Holds |
    |---|---|
    | model, origin, series, event_time, horizon | the row's identity; times in the study's zone |
    | forecast, q0.1, ... | the forecast, and the study's quantiles; NaN where it was `missed` |
    | actual | NaN where there is none |
    | provisional | the actual is still likely to be revised, so the row is not scored |
    | fallback | the model failed on this row, which holds the baseline's forecast, unscored |
    | scale | what MASE divides by; NaN or 0 where the history gives none |
    | squared_scale | what RMSSE divides by |
    | weight, share | with `weight`: the value of a unit, and the series' share of recent value |
    | history | how many labels of the series were known at the origin |
    | holiday | the period holds a holiday of the study's `holidays` |

    A model that leaks or bypasses has no rows. `folds` has a row for each model and origin:
    model, origin, status (ok, incomplete or failed), error, verdict, fitted_at, train_start,
    train_end, train_rows, test_start, test_end, test_rows, seconds, and `chosen`, the candidate
    that a tuned model took. A window ends when its last period does, and `trained_to` is that
    period's date. The times of training are NaT for a model that is not an estimator.
    """

    study: Study
    forecasts: pd.DataFrame
    folds: pd.DataFrame
    verdicts: dict[str, str]  # by model; "unaudited" where the audit was off
    leaking_sources: list[str] = field(default_factory=list)
    checks: list[CheckResult] = field(default_factory=list)
    skipped: dict[pd.Timestamp, str] = field(default_factory=dict)  # origins not run, and why
    covariates: pd.DataFrame | None = None  # origin, series, horizon, and each source.column
    hindsight: pd.DataFrame | None = None  # as `forecasts`, plus `hindsight`: the source, or "all"
    diagnostics: Any = None
    prior_trials: PriorTrials = field(default_factory=PriorTrials)  # from the ledger
    since_last_run: str | None = None  # how it compares with the run before, in one line
    ledger_error: str | None = None  # why this run is not in the ledger of its study file
    decision: Any = None  # the launch decision in force
    cold_start: pd.DataFrame | None = None  # as `forecasts`, by `case` too
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # see `Identity.inputs`
    totals: pd.DataFrame | None = None  # as `forecasts`, for the sums, by `level` and `periods` too
    weights: pd.DataFrame | None = None  # of the ensembles: model, origin, member and weight
    unwatched: dict[str, list[str]] = field(default_factory=dict)  # see `AccessLog.unwatched`
    forecaster: Callable[[str, Any, bool], pd.DataFrame] | None = field(default=None, repr=False)

    def metrics(
        self,
        by: str | Sequence[str] = "model",
        where: Where = None,
        *,
        metrics: Sequence[str] | None = None,
        equal_weight: bool = False,
    ) -> pd.DataFrame:
        """Return a row for each model and slice: its labels, `rows`, and the metrics.

        A model's metrics are NaN for a slice in which it failed on any row.
        """
        return self.select_scored_rows().compute_table(by, where, metrics, equal_weight)

    def forecast(
        self, model: str | None = None, *, at: Any = None, totals: bool = False
    ) -> pd.DataFrame:
        """Return the next forecast from this run's data, as `backtest forecast` makes it.

        Args:
            model: by default the best.
            at: the origin. By default now or, for old data, as soon as all of it was known.
            totals: give the sums of the study's `levels` and `sum_over`, in place of the series.
        """
        if self.forecaster is None:
            raise InputError("this result holds no data to forecast from. Use `run_backtest`.")
        if not (model := model or next(iter(self.rank_models(self.metrics())), None)):
            raise InputError("no model could be ranked. Name the one to forecast with.")
        return self.forecaster(model, at, totals)

    def select_scored_rows(self) -> ScoredRows:
        """Return the scorable rows of the models that are not disqualified."""
        ineligible = [model for model, verdict in self.verdicts.items() if verdict in DISQUALIFYING]
        rows = (
            self.forecasts[~self.forecasts["model"].isin(ineligible)]
            if ineligible
            else self.forecasts
        )
        return ScoredRows(rows, self.study, self.covariates, self.totals)

    def compute_mean_level_rmsse(self, by_level: pd.DataFrame) -> dict[str, float]:
        """Return each model's mean RMSSE over `by_level`. With `weight`, it is M5's WRMSSE."""
        single_period = (
            by_level[by_level["periods"] == 1].dropna(subset="rmsse").groupby("model")["rmsse"]
        )
        has_all_levels = single_period.size() == len(self.study.levels) + 1
        return single_period.mean()[has_all_levels].to_dict() if self.study.levels else {}

    @property
    def verdict(self) -> str:
        return get_worst_verdict(self.verdicts.values(), default="unaudited")

    @property
    def assumptions(self) -> dict[str, str]:
        """Assumptions that no audit can test: stated delays, and origins before a release."""
        return collect_assumptions(self.study, self.verdicts, self.folds["origin"].unique())

    @property
    def failed_folds(self) -> list[dict[str, Any]]:
        failed = self.folds[self.folds["status"] != "ok"]
        return [
            {"model": model, "origin": origin, "error": error if isinstance(error, str) else status}
            for model, origin, error, status in failed[
                ["model", "origin", "error", "status"]
            ].values
        ]

    @property
    def incomplete(self) -> list[str]:
        """The models that failed on some row, and so cannot win."""
        fallback_models = self.forecasts["model"][self.forecasts["fallback"].to_numpy(dtype=bool)]
        failed = {*fallback_models.unique(), *self.folds["model"][self.folds["status"] != "ok"]}
        return [model for model in self.verdicts if model in failed]

    @property
    def missed(self) -> pd.DataFrame:
        """By model and origin, the number of `rows` that have an actual but no issued forecast.

        `whole` is true if the model forecast no row of that origin.
        """
        rows, keys = self.forecasts, ["model", "origin"]
        if not (is_missing := rows["forecast"].isna()).any():
            rows, is_missing = rows[:0], is_missing[:0]
        rows_with_actuals = rows[keys].assign(lacking=is_missing)[rows["actual"].notna()]
        counts = rows_with_actuals.groupby(keys, sort=False)["lacking"].agg(rows="sum", whole="all")
        return counts[counts["rows"] > 0].reset_index()

    @property
    def ok(self) -> bool:
        """False when the run must exit with status 1."""
        checks_passed = all(check.passed or check.warning for check in self.checks)
        return self.verdict in PASSING and checks_passed and not self.incomplete

    def rank_models(self, overall: pd.DataFrame) -> list[str]:
        """Return the eligible models in `overall`, best first. The baseline wins ties."""
        metric = self.study.ranking_metric
        # MAE ranks as WAPE does, and also where every actual is zero.
        losses = overall.set_index("model")["mae" if metric == "wape" else metric]
        ineligible = {*self.incomplete, *(m for m, v in self.verdicts.items() if v not in PASSING)}
        return sorted(
            (model for model in losses.index if model not in ineligible),
            key=lambda model: (losses[model], model != self.study.baseline_model),
        )

    def compare_models(self, scored: ScoredRows, ranking: list[str]) -> Comparison:
        """Test each model against the baseline, and the best against the other candidates."""
        baseline = self.study.baseline_model
        skills, tied = (
            compare_with_reference(scored, baseline, self.prior_trials),
            find_tied_with_best(scored, ranking),
        )
        best_skill = skills.get(ranking[0]) if ranking else None
        has_winner = (
            best_skill and best_skill.significant and (best_skill.skill or 0) > 0 and not tied
        )
        trial_count = len(set(scored.models) - {baseline}) + self.prior_trials.count
        return Comparison(skills, tied, trial_count, ranking[0] if has_winner else None)

    def summary(self) -> dict[str, Any]:
        """Return the content of summary.json."""
        scored = self.select_scored_rows()
        overall = scored.compute_table()
        ranking, holdout = self.rank_models(overall), self.study.holdout
        comparison = self.compare_models(scored, ranking)
        content = {
            "study": self.study.name,
            "verdict": self.verdict,
            "verdicts": self.verdicts,
            "ok": self.ok,
            "leaking_sources": self.leaking_sources,
            "assumptions": self.assumptions,
            "unwatched": self.unwatched,
            "origins": self.folds["origin"].nunique(),
            "skipped_origins": [
                {"origin": o, "reason": reason} for o, reason in self.skipped.items()
            ],
            "failed_folds": self.failed_folds,
            "incomplete": self.incomplete,
            "missed": self.missed.to_dict("records"),
            "unscored_rows": scored.unscored,
            "baseline": self.study.baseline_model,
            "ranked_by": self.study.ranking_metric,
            "weight": self.study.weight,
            "best_model": next(iter(ranking), None),
            "winner": comparison.winner,
            "tied_with_best": comparison.tied,
            "candidates_tried": comparison.trial_count,
            "locked_from": holdout and holdout.get_start(self.study.timezone),
            "models": overall.set_index("model").to_dict("index"),
            "terms_left_out": count_undefined_terms(scored),
            "against_baseline": {
                model: asdict(model_skill) for model, model_skill in comparison.skills.items()
            },
        }
        if get_releases(self.study):
            content["by_release"] = scored.compute_table("release").to_dict("records")
        if self.weights is not None:
            content["weights"] = self.weights.to_dict("records")
        if scored.totals:
            by_level = scored.compute_table(SUM_SLICES)
            content["totals"] = {
                "reconcile": self.study.reconcile,
                "levels": by_level.to_dict("records"),
                "rmsse": self.compute_mean_level_rmsse(by_level),
                "safety_stock": compute_safety_stock(scored.totals).to_dict("records"),
                "unscored_rows": scored.totals.unscored,
            }
        return _to_json_value(content)


def count_undefined_terms(scored: ScoredRows) -> dict[str, dict[str, int]]:
    """Count, by model and metric, the scored rows with a zero denominator or no interval."""
    names = [
        name
        for name in ("mape", "smape", "mase", "rmsse", "coverage")
        if name in scored.metric_names
    ]
    missing = pd.DataFrame(
        {name: np.isnan(compute_row_terms(name, scored.errors)) for name in names}
    )
    return missing.groupby(scored.frame["model"]).sum().to_dict("index")


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json_value(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_to_json_value(part) for part in value]
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    return None if isinstance(value, float) and not math.isfinite(value) else value
