"""Text descriptions of each model's features."""

from collections.abc import Iterator

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.replaced_defaults import find_replaced_defaults
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import BUSINESS_DAY, Duration
from backtest_pipeline.features.construction import select_feature_columns
from backtest_pipeline.formatting import format_list
from backtest_pipeline.history.snapshot import Snapshot

_FLAG_DESCRIPTIONS = {
    "column_changes": "how those columns differ from other periods",
    "momentum": "what the newest values were a season earlier",
    "volatility": "how much the series changes",
    "last_year": "last year's value",
    "all_series": "how all series stand together",
    "staleness": "how old the newest value is",
    "revision": "how much recent values are later revised",
    "trend": "the date as a number",
}


def iter_feature_lines(snapshot: Snapshot) -> Iterator[str]:
    """Yield lines that describe the features. Models with the same features share a paragraph."""
    study, groups = snapshot.study, dict[tuple[Features, str, bool], list[str]]()
    for name, model in study.models.items():
        if features := model.get_features(study):
            key = (
                features,
                _describe_feature_provenance(study, name),
                bool(find_replaced_defaults(study, name)),
            )
            groups.setdefault(key, []).append(name)
    for (features, provenance, _), names in groups.items():
        yield ""
        yield f"Features of {format_list(names)}: {provenance}"
        for label, text in _iter_feature_descriptions(snapshot, features):
            yield f"  {label:<16}{text}"
        if disabled_defaults := find_replaced_defaults(study, names[0]):
            yield (
                "  This list replaces the defaults, which switches off "
                f"{format_list(disabled_defaults, 20)}. To keep them, add `defaults: true` to it."
            )


def _describe_feature_provenance(study: Study, name: str) -> str:
    model_features = study.models[name].get_feature_override()
    if (block := model_features or study.features) is None:
        return "the defaults"
    owner = "the model's own" if model_features else "the study's"
    if not block.defaults:
        return f"{owner} list"
    exclusions = f" without {format_list(block.disabled_keys, 20)}" if block.disabled_keys else ""
    return f"the defaults{exclusions}, and {owner} list"


def _describe_lags(value_count: int, season: int, step: Duration) -> str:
    phrase = "the newest value" if value_count == 1 else f"the newest {value_count:,} values"
    return phrase + describe_season(step, season)


def _iter_feature_descriptions(snapshot: Snapshot, features: Features) -> Iterator[tuple[str, str]]:
    step = snapshot.study.frequency
    if features.seasonal_lags:
        lags = [_describe_lags(lag.count, lag.season, step) for lag in features.seasonal_lags]
        yield "seasonal_lags", "; ".join(lags)
    if features.seasonal_means:
        means = [
            f"of {_describe_lags(lag.count, lag.season, step)}" for lag in features.seasonal_means
        ]
        yield "seasonal_means", "; ".join(means)
    if features.recent_means:
        lengths = [str(length) for length in sorted(features.recent_means)]
        yield "recent_means", f"of the newest {format_list(lengths, 20)} periods"
    columns = select_feature_columns(snapshot, features)
    names_by_key = {
        "calendar": features.calendar,
        "cyclic": features.cyclic,
        "holidays": [features.holidays] if features.holidays else [],
        "function": [features.function] if features.function else [],
        "latest": features.latest,
        "columns": columns,
    }
    yield from ((key, format_list(names, 20)) for key, names in names_by_key.items() if names)
    target = snapshot.study.sources[snapshot.study.target_source]
    inactive = {"column_changes": not columns, "revision": bool(target.assumption)}
    for key in _FLAG_DESCRIPTIONS:
        if getattr(features, key) and not inactive.get(key):
            yield key, _FLAG_DESCRIPTIONS[key]


def describe_season(frequency: Duration, season: int) -> str:
    """Return a phrase to follow "values", such as ", same weekday"."""
    if season == 1:
        return ""
    step = frequency * season
    phrases = {
        Duration(86_400, "second"): "time of day",
        Duration(7 * 86_400, "second"): "time of the week",
        Duration(7, "day"): "weekday",
        BUSINESS_DAY * 5: "weekday",
        Duration(12, "month"): "time of year",
    }
    return f", same {phrases[step]}" if step in phrases else f", in steps of {step}"
