"""One line on how a run compares with the one before, and what changed in between."""

import pandas as pd

from backtest_pipeline.config.replaced_defaults import find_replaced_defaults
from backtest_pipeline.config.study import Study
from backtest_pipeline.formatting import (
    format_count,
    format_list,
    format_metric_name,
    format_metric_value,
    format_percent,
)
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.holdout_mask import get_mask_start
from backtest_pipeline.launch.ledger import LedgerEntry
from backtest_pipeline.launch.run_changes import (
    find_changed_sources,
    find_origins_with_same_actuals,
    list_changes,
)

_MAX_MODELS = 3
# Settings that change what a metric measures, even on the same actuals.
_SETTINGS_BY_METRIC = {"cost": ("cost",), "mase": ("season", "training"), "rmsse": ("training",)}
_SETTINGS_BY_METRIC |= dict.fromkeys(("pinball", "interval_score", "width"), ("quantiles",))


def describe_change_since_last_run(
    current: LedgerEntry, runs: list[LedgerEntry], archive: Archive
) -> str | None:
    """Compare `current` with the last scored run of `runs`. Return None if either has no scores.

    `archive.study` has a `holdout` only while that is locked.
    """
    study = archive.study
    previous = next((run for run in reversed(runs) if not run.holdout and run.scored), None)
    if previous is None or current.scored is None:
        return None
    assert previous.scored
    if study.holdout and pd.Timestamp(previous.scored[1]) > get_mask_start(study, archive.grid):
        return "The last run scored periods of the locked holdout, so it is not compared."
    metric = "wape" if current.metric == "mae" else current.metric
    pairs = _select_model_pairs(previous, current, metric)
    score_changes = [
        _describe_score_change(metric, previous, current, previous_name, current_name)
        for previous_name, current_name in pairs
    ]
    sentences = [
        f"Since the last run: {'; '.join(score_changes) or 'no model has a score in both'}."
    ]
    if changes := list_changes(previous, current):
        sentences.append(f"Changed: {format_list(changes, 6)}.")
    if models_without_defaults := [
        name for name in current.models if _has_lost_default_features(previous, study, name)
    ]:
        sentences.append(
            "That list of features switched off the default features of "
            f"{format_list(models_without_defaults)}: add `defaults: true` to keep them."
        )
    if mismatch := _describe_mismatch(previous, current, metric):
        sentences.append(f"This is not a like-for-like comparison: {mismatch}.")
        sentences += _compare_on_shared_origins(previous, current, *pairs[0]) if pairs else []
    elif not changes:
        has_score_changed = any(
            _format_score(previous, previous_name, metric)
            != _format_score(current, current_name, metric)
            for previous_name, current_name in pairs
        )
        cause = ", so a library has changed or a model is random" if has_score_changed else ""
        data = "data" if previous.data == current.data else "data up to these origins"
        sentences.append(f"The settings, code and {data} are the same{cause}.")
    return " ".join(sentences)


def _format_score(run: LedgerEntry, name: str, metric: str) -> str:
    return format_metric_value(metric, run.models[name].scores[metric])


def _select_model_pairs(
    previous: LedgerEntry, current: LedgerEntry, metric: str
) -> list[tuple[str, str]]:
    """Return (previous name, current name) for a new best model and for each changed model."""

    def rank_models(run: LedgerEntry) -> list[str]:
        scores = {
            n: s for n, trial in run.models.items() if (s := trial.scores.get(metric)) is not None
        }
        return sorted(scores, key=scores.__getitem__)

    previous_ranking, current_ranking = rank_models(previous), rank_models(current)
    if not (previous_ranking and current_ranking):
        return []
    changed = [
        (name, name)
        for name in current_ranking
        if name in previous_ranking
        and previous.models[name].candidate != current.models[name].candidate
    ]
    best = [
        (
            current_ranking[0] if current_ranking[0] in previous_ranking else previous_ranking[0],
            current_ranking[0],
        )
    ]
    pairs = changed if current_ranking[0] in previous_ranking else best + changed
    return pairs[:_MAX_MODELS] or best


def _describe_score_change(
    metric: str, previous: LedgerEntry, current: LedgerEntry, previous_name: str, current_name: str
) -> str:
    previous_score, current_score = (
        _format_score(previous, previous_name, metric),
        _format_score(current, current_name, metric),
    )
    if previous_name != current_name:
        return (
            f"the best {format_metric_name(metric)} went from {previous_score} ({previous_name}) "
            f"to {current_score} ({current_name})"
        )
    change = (
        f"is still {current_score}"
        if previous_score == current_score
        else f"went from {previous_score} to {current_score}"
    )
    return f"{format_metric_name(metric)} of {current_name} {change}"


def _has_lost_default_features(previous: LedgerEntry, study: Study, name: str) -> bool:
    previous_features = (
        previous.models[name].settings.get("features", {}) if name in previous.models else {}
    )
    disabled_defaults = find_replaced_defaults(study, name)
    # If some were already off, the previous run had an explicit list too.
    return bool(disabled_defaults) and all(previous_features.get(key) for key in disabled_defaults)


def _describe_mismatch(previous: LedgerEntry, current: LedgerEntry, metric: str) -> str:
    """Return the reason that the runs are not comparable, or "" if they are."""
    if list(previous.origins) != list(current.origins):
        return (
            f"it has other origins ({_format_origin_range(current)}, against "
            f"{_format_origin_range(previous)})"
        )
    if len(find_origins_with_same_actuals(previous, current)) < len(current.origins):
        return "it is scored on other actuals"
    if (sources := find_changed_sources(previous, current)) != []:
        should_name_sources = sources and len(current.known or ()) > 1
        return (
            f"the data{f' of {format_list(sources or [])}' if should_name_sources else ''} changed"
        )
    keys = ("weight", *_SETTINGS_BY_METRIC.get(metric, ()))
    if previous.settings is not None and current.settings is not None:
        for key in (key for key in keys if previous.settings.get(key) != current.settings.get(key)):
            return f"`{key}` changes what {format_metric_name(metric)} measures"
    return ""


def _format_origin_range(run: LedgerEntry) -> str:
    days = dict.fromkeys(origin[:10] for origin in (min(run.origins), max(run.origins)))
    return f"{len(run.origins):,} {'from ' if len(days) > 1 else 'on '}{' to '.join(days)}"


def _compare_on_shared_origins(
    previous: LedgerEntry, current: LedgerEntry, previous_name: str, current_name: str
) -> list[str]:
    """Compare the runs on their common origins. Only absolute error can be summed for this."""
    shared_origins = find_origins_with_same_actuals(previous, current)
    has_same_loss = previous.metric == current.metric == "mae" and previous.weight == current.weight
    if not (has_same_loss and shared_origins) or list(previous.origins) == list(current.origins):
        return []
    previous_loss, current_loss = (
        sum(
            loss
            for origin, loss in zip(run.origins, run.models[name].losses, strict=True)
            if origin in shared_origins
        )
        for run, name in ((previous, previous_name), (current, current_name))
    )
    if not previous_loss:
        return []
    change = current_loss / previous_loss - 1
    change_text = f"{format_percent(abs(change))} {'higher' if change > 0 else 'lower'}"
    change_text = "the same" if abs(change) < 0.0005 else change_text
    return [
        f"On the {format_count(len(shared_origins), 'origin')} that both have, the error of "
        f"{current_name} is {change_text}."
    ]
