"""The ledger: every run, its candidates, and its origins."""

import math
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.evaluation.comparison import PriorTrials, sum_losses
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.evaluation.slicing.scored_rows import ScoredRows
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.launch.journal import Journal, JournalEntry
from backtest_pipeline.models.identity import Identity, build_identity
from backtest_pipeline.storage.store import compute_fingerprint

Scores = dict[str, float | None]

_EXCLUDED_SETTINGS = {"name", "origins", "holdout", "live"}


class Trial(BaseModel):
    """One model in one run."""

    candidate: str  # the fingerprint of its whole pipeline
    parts: dict[str, str]  # fingerprints of its settings and its code
    inputs: dict[str, str] = {}  # the files and variables that it read
    settings: dict[str, Any]
    verdict: str
    scores: Scores = {}  # none for a model that leaks
    losses: list[float] = []  # the total at each scored origin

    def matches_identity(self, identity: Identity) -> bool:
        return identity.is_unchanged(compute_fingerprint(self.parts), self.inputs)


class ScoredTarget(BaseModel):
    """Identifies a run's target data, so that another study can detect that it uses the same."""

    column: str
    file: str | None  # relative to the study's directory
    query: str | None  # a fingerprint
    rows: str  # a fingerprint

    @classmethod
    def from_archive(cls, archive: Archive) -> ScoredTarget:
        study, name = archive.study, archive.study.target_source
        source = study.sources[name]
        path = source.path and (study.directory / Path(source.path).expanduser()).resolve()
        return cls(
            column=study.target_column,
            file=Path(os.path.relpath(path, study.directory)).as_posix() if path else None,
            query=source.query and compute_fingerprint(source.query.split(), source.url_env),
            rows=archive.tables[name].digest.compute_fingerprint(),
        )


class LedgerEntry(JournalEntry):
    """One run."""

    release: str
    data: str
    target: ScoredTarget | None = None
    holdout: bool
    baseline: str
    metric: str
    weight: str | None = None
    origins: dict[str, int]  # the rows scored at each
    scored: tuple[str, str] | None  # from the first scored period's start to the last one's end
    models: dict[str, Trial]
    # These detect changes between runs. Release 0.1.0 recorded none of them.
    settings: dict[str, Any] | None = None  # the study as written, except its name and origins
    known: dict[str, str] | None = None  # a fingerprint of each source, up to the last origin
    actuals: dict[str, float] | None = None  # at each origin, the total of the scored actuals

    def has_scored_between(self, start: pd.Timestamp, end: pd.Timestamp) -> bool:
        if self.scored is None:
            return False
        return pd.Timestamp(self.scored[0]) < end and pd.Timestamp(self.scored[1]) > start

    def list_candidates(self, baseline: Identity) -> list[Trial]:
        """Return the trials that have scores, except those of the current `baseline`."""
        return [
            trial
            for trial in self.models.values()
            if trial.scores and not trial.matches_identity(baseline)
        ]


def get_ledger(study: Study) -> Journal[LedgerEntry]:
    return Journal.from_study(study, "ledger", LedgerEntry)


def build_ledger_entry(result: Result, archive: Archive, holdout: bool = False) -> LedgerEntry:
    study, scored, grid = result.study, result.select_scored_rows(), archive.grid
    scores, by_origin = compute_overall_scores(scored), sum_losses(scored, "origin")
    models = {}
    for name in result.verdicts:
        model, inputs = study.models[name], result.inputs.get(name, {})
        parts = build_identity(study, name).parts
        inherited_settings = {
            "features": model.get_features(study),
            "training": model.get_training(study),
        }
        resolved_model = model.model_copy(
            update={key: value for key, value in inherited_settings.items() if value}
        )
        models[name] = Trial(
            candidate=compute_fingerprint(parts, *([inputs] if inputs else [])),
            parts=parts,
            inputs=inputs,
            settings=resolved_model.model_dump(
                mode="json", exclude_defaults=True, by_alias=True, fallback=repr
            ),
            verdict=result.verdicts[name],
            scores=scores.get(name, {}),
            losses=[float(f"{loss:.9g}") for loss in by_origin.get(name, ())],
        )
    spans, span, last_origin = scored.spans, None, to_tick(result.folds["origin"].max())
    if len(spans):
        ends = pd.DatetimeIndex([spans["first"].min(), spans["last"].max()])
        start, last = grid.to_periods(ends if grid.is_sub_daily else ends.tz_localize(None))
        span = grid.get_start(start).isoformat(), grid.get_start(last + 1).isoformat()
    return LedgerEntry(
        release=version("backtest-pipeline"),
        data=archive.digest,
        target=ScoredTarget.from_archive(archive),
        holdout=holdout,
        baseline=study.baseline_model,
        metric=study.ranking_metric,
        weight=study.weight,
        origins={o.isoformat(): rows for o, rows in spans["rows"].items()},
        scored=span,
        models=models,
        settings=study.model_dump(
            mode="json",
            exclude_unset=True,
            exclude=_EXCLUDED_SETTINGS,
            by_alias=True,
            fallback=repr,
        ),
        known={
            name: table.digest.compute_fingerprint(last_origin)
            for name, table in archive.tables.items()
        },
        actuals=_sum_actuals_by_origin(scored),
    )


def _sum_actuals_by_origin(scored: ScoredRows) -> dict[str, float]:
    totals = scored.spans["volume"]
    return {origin.isoformat(): float(f"{total:.12g}") for origin, total in totals.items()}


def compute_overall_scores(scored: ScoredRows) -> dict[str, Scores]:
    table = scored.compute_table().set_index("model").to_dict("index")
    return {
        model: {metric: to_finite_or_none(value) for metric, value in metric_values.items()}
        for model, metric_values in table.items()
    }


def to_finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def find_prior_trials(run: LedgerEntry, runs: list[LedgerEntry], study: Study) -> PriorTrials:
    """Return the candidates of `runs` that were scored on any period of `run` and are not in it."""
    if run.scored is None:
        return PriorTrials()
    current_identities = [
        build_identity(study, name) for name, trial in run.models.items() if trial.scores
    ]
    baseline = build_identity(study, run.baseline)
    seen, comparable = set(), {}
    for other_run in runs:
        if not other_run.has_scored_between(*map(pd.Timestamp, run.scored)):
            continue
        same_loss = (other_run.metric, other_run.weight) == (run.metric, run.weight)
        same_rows = same_loss and run.origins.items() <= other_run.origins.items()
        for trial in other_run.list_candidates(baseline):
            if not any(map(trial.matches_identity, current_identities)):
                seen.add(trial.candidate)
                if same_rows and trial.losses:
                    by_origin = dict(zip(other_run.origins, trial.losses, strict=True))
                    comparable[trial.candidate] = [by_origin[origin] for origin in run.origins]
    return PriorTrials(len(seen), [comparable[candidate] for candidate in sorted(comparable)])


def build_ledger_table(runs: list[LedgerEntry], metrics: list[str]) -> pd.DataFrame:
    """Return a row for each run and model. Identical pipelines have the same `candidate`."""
    recorded_metrics = list(
        dict.fromkeys(m for r in runs for t in r.models.values() for m in t.scores)
    )
    for metric in set(metrics) - set(recorded_metrics):
        raise InputError(
            f'the ledger has no metric "{metric}".{suggest_closest(metric, recorded_metrics)}'
        )
    selected_metrics = metrics or list(dict.fromkeys(["wape", *(run.metric for run in runs)]))
    rows = [
        {
            "run": run.id,
            "at": pd.Timestamp(run.at).floor("s"),
            "model": name,
            "candidate": trial.candidate[:8],
            "role": "holdout"
            if run.holdout
            else "baseline"
            if name == run.baseline
            else "candidate",
            "data": run.data[:8],
            "origins": len(run.origins),
            "verdict": trial.verdict,
        }
        | {metric: trial.scores.get(metric) for metric in selected_metrics}
        for run in runs
        for name, trial in run.models.items()
    ]
    return pd.DataFrame(rows).astype(dict.fromkeys(selected_metrics, float))


def compare_ledger_entries(runs: list[LedgerEntry], selectors: tuple[str, ...]) -> pd.DataFrame:
    """Return a column per selector: the settings, code and data that differ, and the scores."""
    entries = {selector: _find_trial(runs, selector) for selector in selectors}
    attributes = pd.DataFrame(
        {
            selector: pd.json_normalize(trial.settings).iloc[0].map(str).to_dict()
            | {"code": trial.parts["code"][:8], "data settings": trial.parts["data settings"][:8]}
            | {name: state[:8] for name, state in trial.inputs.items()}
            | {"data": run.data[:8], "origins": _format_origin_range(run), "verdict": trial.verdict}
            for selector, (run, trial) in entries.items()
        }
    ).fillna("")
    scores = pd.DataFrame({selector: trial.scores for selector, (_, trial) in entries.items()})
    return pd.concat([attributes[attributes.nunique(axis=1) > 1], scores]).reset_index(names="what")


def _find_trial(runs: list[LedgerEntry], selector: str) -> tuple[LedgerEntry, Trial]:
    """Return the latest trial that `selector` matches: a model name, a fingerprint or RUN/MODEL."""
    for run in reversed(runs):
        for name, trial in run.models.items():
            if selector in (name, f"{run.id}/{name}", trial.candidate[:8]):
                return run, trial
    names = {name for run in runs for name in run.models}
    hint = (
        suggest_closest(selector, names) or " Give a model, a candidate or RUN/MODEL from the list."
    )
    raise InputError(f'the ledger has no entry "{selector}".{hint}')


def _format_origin_range(run: LedgerEntry) -> str:
    days = [origin[:10] for origin in run.origins]
    return f"{len(days)}, {days[0]} to {days[-1]}" if days else "0"
