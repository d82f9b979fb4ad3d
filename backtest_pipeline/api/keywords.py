"""Build a study from the keywords of `backtest()`. Omitted settings are inferred as by `init`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta, tzinfo
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from backtest_pipeline.api.objects.model_objects import ModelConverter
from backtest_pipeline.config.loading import format_first_error
from backtest_pipeline.config.source import Source
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.inference.infer_columns import SettingsDict
from backtest_pipeline.inference.proposal import PROPOSAL_INPUT_KEYS, propose_for_frame
from backtest_pipeline.inference.proposed_source import propose_covariate_source
from backtest_pipeline.runtime.tracing.captured_state import Reference, iter_references

_FILE_ONLY_KEYS = {"path", "query", "url_env", "timeout", "sheet", "encoding"}
_STUDY_KEYS = set(Study.model_fields)
_SOURCE_KEYS = Source.model_fields.keys() - _FILE_ONLY_KEYS
_REPORTED_KEYS = (
    "target",
    "series",
    "time",
    "frequency",
    "wide",
    "rows",
    "aggregate",
    "dated",
    "absent",
)
_LIST_KEYS = ("series", "ignore", "text", "missing")
_KEYWORD_SUGGESTIONS = {
    "h": "horizon",
    "freq": "frequency",
    "n_windows": "origins",
    "tz": "timezone",
}
_KEYWORD_SUGGESTIONS |= {
    "id_col": "series",
    "time_col": "time",
    "target_col": "target",
    "level": "quantiles",
}


@dataclass(frozen=True)
class FrameStudy:
    """A study built from in-memory frames, with the settings that are needed to save it."""

    study: Study
    settings: SettingsDict  # as in a study file, without frame paths and objects
    frames: dict[str, pd.DataFrame]
    inferred: SettingsDict  # settings of the study and its target source that were inferred
    is_named: bool

    @property
    def objects(self) -> Mapping[str, object]:
        return self.study._objects

    def iter_captured_values(self, model: str, plain: bool = False) -> Iterator[Reference]:
        """Yield the values that the objects of `model` capture. See `iter_references`."""
        for reference in self.study.models[model].list_references(self.study):
            if reference in self.objects:
                yield from iter_references(
                    self.objects[reference], reference.partition(":")[2], plain
                )


def build_frame_study(
    frames: dict[str, pd.DataFrame], models: Any, keywords: SettingsDict
) -> FrameStudy:
    keys = _to_yaml_types({key: value for key, value in keywords.items() if _is_stated(key, value)})
    _reject_unknown_keys(keys, _STUDY_KEYS | _SOURCE_KEYS | {"every"}, "backtest()")
    by_source = _validate_source_keys(keys.pop("sources", {}), frames)
    name = _resolve_target_source(keys, frames)
    stated = by_source.get(name, {}) | _pop_origin_keys(keys)
    stated |= {key: keys.pop(key) for key in keys.keys() & _SOURCE_KEYS - _STUDY_KEYS}
    stated |= {key: keys.pop(key) for key in keys.keys() & {"target", *PROPOSAL_INPUT_KEYS}}
    converter = ModelConverter()
    model_settings = converter.convert_models(models)
    try:
        proposal = propose_for_frame(frames[name], name, _normalize_list_keys(stated))
    except InputError as error:
        raise InputError(_translate_keys_to_keywords(str(error))) from None
    settings = proposal.settings | converter.convert_study_keys(keys)
    # Keys shared by studies and sources apply to the source only if `sources` states them.
    source_keys = by_source.get(name, {})
    settings["sources"][name] |= {key: source_keys[key] for key in source_keys.keys() & _STUDY_KEYS}
    for other in (other for other in frames if other != name):
        series = proposal.archive.study.sources[name].series_columns
        other_keys = _normalize_list_keys(by_source.get(other, {}))
        settings["sources"][other] = propose_covariate_source(
            frames[other], other, other_keys, series
        )
    settings["sources"] |= {
        source_name: source
        for source_name, source in by_source.items()
        if source_name not in frames
    }
    settings["models"] = _add_baseline(model_settings, settings)
    _resolve_column_sources(settings, frames)
    try:
        study = Study.model_validate(settings)
    except ValidationError as error:
        raise InputError(format_first_error(error, None, {})) from None
    study._objects = converter.registry
    proposed = proposal.settings["sources"][name] | proposal.settings
    proposed["target"] = study.target_column
    inferred = {
        key: proposed[key] for key in _REPORTED_KEYS if key in proposed and key not in stated
    }
    return FrameStudy(study, settings, frames, inferred, "name" in stated)


def _is_stated(key: str, value: Any) -> bool:
    return value is not None or key == "absent"  # `absent=None` means that gaps are unknown


def _translate_keys_to_keywords(message: str) -> str:
    """Return `message` with study file keys rewritten as keyword arguments."""

    def format_keyword(match: re.Match[str]) -> str:
        if match[1] not in _STUDY_KEYS | _SOURCE_KEYS:
            return match[0]
        return f'{match[1]}="{match[2].strip(chr(34))}"'

    message = re.sub(r"^study: | on the source|the source's (?=`)", "", message)
    message = re.sub(r"`(\w+): ([A-Za-z\d][^`{]+)`", format_keyword, message)
    return message[:1].upper() + message[1:]


def _to_yaml_types(value: Any) -> Any:
    """Return `value` converted to the types that YAML gives. Other objects are unchanged."""
    if isinstance(value, Mapping):
        return {_to_yaml_types(key): _to_yaml_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | np.ndarray | pd.Index):
        return [_to_yaml_types(item) for item in value]
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
        return (
            f"{seconds / 86_400:g} days" if seconds % 86_400 == 0 else f"{seconds / 60:g} minutes"
        )
    if isinstance(value, date | tzinfo | PurePath | np.datetime64):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def _reject_unknown_keys(keys: SettingsDict, known: set[str], location: str) -> None:
    for key in (key for key in keys if key not in known):
        hint = suggest_closest(
            _KEYWORD_SUGGESTIONS.get(key, key), [*known, "models", "workers", "audit"]
        )
        hint = hint or f" The keys here are {', '.join(sorted(known))}."
        raise InputError(f'{location}: unknown key "{key}".{hint}')


def _validate_source_keys(sources: Any, frames: dict[str, pd.DataFrame]) -> dict[str, SettingsDict]:
    if not isinstance(sources, dict) or not all(
        isinstance(source, dict) for source in sources.values()
    ):
        raise InputError(
            '`sources` holds the keys of each source, as in {"weather": {"available_at": '
            '"issued"}}. The frames go first, as a dict by source.'
        )
    for name, keys in sources.items():
        if name in frames:
            _reject_unknown_keys(keys, _SOURCE_KEYS, f'the source "{name}"')
        elif not keys.keys() & {"path", "query"}:
            hint = suggest_closest(name, frames) or f" The frames are {', '.join(frames)}."
            raise InputError(f'`sources` names "{name}", which has no frame.{hint}')
    return sources


def _resolve_target_source(keys: SettingsDict, frames: dict[str, pd.DataFrame]) -> str:
    """Return the target's source (default: the first), and strip it from `keys["target"]`."""
    if "target" in keys:
        target = keys["target"] = str(keys["target"])
        for name in (name for name, frame in frames.items() if target in frame):
            return name
        name, _, column = target.partition(".")
        if column and name in frames:
            keys["target"] = column
            return name
    return next(iter(frames))


def _pop_origin_keys(keys: SettingsDict) -> SettingsDict:
    """Remove `origins` and `every` from `keys`, and return them as settings for the proposal."""
    origins = keys.pop("origins", {})
    if isinstance(origins, list | str):
        origins = {"at": origins}
    elif not isinstance(origins, dict):
        origins = {"last": origins}
    origins |= {"every": keys.pop("every")} if "every" in keys else {}
    # A missing first or last day is inferred, as by `init`.
    is_partial = origins.keys() <= {"every", "from", "to"} and None not in origins.values()
    return origins if is_partial else {"origins": origins}


def _normalize_list_keys(keys: SettingsDict) -> SettingsDict:
    lists = {key: keys[key] for key in _LIST_KEYS if key in keys}
    return keys | {
        list_key: list(map(str, value if isinstance(value, list) else [value]))
        for list_key, value in lists.items()
    }


def _add_baseline(model_settings: SettingsDict | None, settings: SettingsDict) -> SettingsDict:
    (name, baseline), *others = settings["models"].items()
    models = dict(others) if model_settings is None else model_settings
    if settings.get("baseline") in models:
        return models
    name = next(
        (model_name for model_name, model in models.items() if model == baseline), None
    ) or next(
        candidate for candidate in (name, "baseline", f"{name}_baseline") if candidate not in models
    )
    return {name: baseline} | models


def _resolve_column_sources(settings: SettingsDict, frames: dict[str, pd.DataFrame]) -> None:
    """Prefix each column in `settings` with its source, if only one frame has that column."""

    def resolve_column(column: Any) -> Any:
        if isinstance(column, list):
            return list(map(resolve_column, column))
        if isinstance(column, dict):
            return {resolve_column(key): value for key, value in column.items()}
        owners = [name for name, frame in frames.items() if str(column) in frame]
        return f"{owners[0]}.{column}" if len(owners) == 1 else column

    def resolve_block(block: Any, *keys: str) -> None:
        for key in block.keys() & keys if isinstance(block, dict) else ():
            block[key] = resolve_column(block[key])

    resolve_block(settings, "exclude", "zero_when", "weight")
    for block in (settings, *settings["models"].values()):
        resolve_block(block, "forecasts")
        resolve_block(block.get("features"), "columns", "latest")
