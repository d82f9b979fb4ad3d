"""A model's identity, on which the cache, the ledger, approval and replay all depend."""

import hashlib
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from backtest_pipeline.config.code.discovery import find_user_files, has_no_file
from backtest_pipeline.config.models import ModelSettings
from backtest_pipeline.config.settings import Settings
from backtest_pipeline.config.study import Study
from backtest_pipeline.runtime.dependencies import (
    AccessLog,
    InputStates,
    find_changed_inputs,
    get_input_state,
    get_journal_database,
    to_relative_path,
)
from backtest_pipeline.runtime.environments import Environment
from backtest_pipeline.storage.store import compute_fingerprint

_DATA_SETTING_KEYS = {"timezone", "frequency", "target", "horizon", "lead", "exclude", "zero_when"}
_LOCATION_KEYS = {"path", "url_env", "sheet", "encoding", "timeout"}
# Every other study key is assumed to affect forecasts, unless the model's kind ignores it.
_FORECAST_INDEPENDENT_KEYS = {
    "name",
    "baseline",
    "origins",
    "truth",
    "groups",
    "metrics",
    "keep",
    "gates",
}
_FORECAST_INDEPENDENT_KEYS |= {"holdout", "live", "sum_over"}
_SEPARATELY_HASHED_KEYS = {"models", "sources", "features", "training", "cold_start"}
_SEPARATELY_HASHED_KEYS |= {"weight", "levels", "reconcile"}


@dataclass(frozen=True, eq=False)
class Identity:
    """Fingerprints of a model, at three levels.

    - `parts` covers the user's settings and code. It excludes defaults, releases, data and names.
    - `collect_inputs` covers the files and variables that it reads. With `parts`, this identifies
      a ledger candidate and an approval.
    - `cache_key` adds the other study settings. The cache adds this package's code, the installed
      libraries and the run's full access log.
    """

    directory: Path
    settings: Mapping[str, Any]  # by part
    context: Any  # the other study settings that can affect its forecasts
    references: tuple[str, ...]
    code: frozenset[Path]
    allowed_paths: tuple[Path, ...]
    sources: frozenset[str]
    members: tuple[Identity, ...]
    environment: Environment | None  # in the cache's keys only, like the installed libraries

    @classmethod
    def from_settings(cls, study: Study, model: ModelSettings) -> Identity:
        features, training = model.get_features(study), model.get_training(study)
        explicit_features = model.get_declared_features(study)
        feature_settings = [
            dump_explicit_settings(explicit_features) if explicit_features else study.holidays,
            study.origins.every,
        ]
        if explicit_features and explicit_features.defaults:
            feature_settings += [study.holidays, explicit_features.disabled_keys]
        sources, references = _list_read_sources(study, model), model.list_references(study)
        sources, data_keys = sources | study.condition_sources, _DATA_SETTING_KEYS
        if study.reconcile != "bottom_up":  # the levels then affect the series' forecasts
            data_keys = data_keys | {"levels", "reconcile"}
            sources = sources | {name.partition(".")[0] for name in study.level_attributes}
        settings: dict[str, list[Any]] = {
            "model": [model.get_declared_settings(study)],
            "features": [feature_settings if features else None],
            "training": [dump_explicit_settings(training) if training else None],
            "data settings": [
                dump_explicit_settings(study, include=data_keys),
                dump_source_settings(study, sources),
            ],
        }
        if (
            features
            and features.all_columns
            and (excluded_columns := _list_target_forecast_columns(study))
        ):
            settings["features"].append(excluded_columns)
        environment = model.get_environment(study)
        return cls(
            study.directory,
            settings,
            study.model_dump(
                exclude=_FORECAST_INDEPENDENT_KEYS | _SEPARATELY_HASHED_KEYS | model.ignored_keys
            ),
            tuple(references),
            frozenset(find_user_files(study, references, local_only=bool(environment))),
            tuple(study.directory / path for path in model.get_allowed_files()),
            frozenset(sources),
            tuple(cls.from_settings(study, study.models[name]) for name in model.list_members()),
            environment,
        )

    @cached_property
    def parts(self) -> dict[str, str]:
        """The fingerprint of each part. Ledgers and approvals store these, so never change the
        formula.
        """
        parts = {part: compute_fingerprint(*values) for part, values in self.settings.items()}
        parts["code"] = compute_code_digest(self.references, self.code)
        if self.members:
            parts["members"] = compute_fingerprint([member.digest for member in self.members])
        return parts

    @property
    def digest(self) -> str:
        return compute_fingerprint(self.parts)

    @cached_property
    def cache_key(self) -> str:
        libraries = [self.environment.describe().digest] if self.environment else []
        return compute_fingerprint(self.parts, self.context, self._code_key, *libraries)

    @cached_property
    def settings_key(self) -> str:
        """The fingerprint of its settings and its members', independent of code and data."""
        components = [self.parts[part] for part in ("model", "features", "training")]
        # Two models may differ only in `python`, to compare two releases of a library.
        components += [self.environment.configured_path] if self.environment else []
        return compute_fingerprint(*components, *(member.settings_key for member in self.members))

    @cached_property
    def features_key(self) -> str:
        """Like `cache_key`, for a feature function's rows, which other models may share."""
        return compute_fingerprint(self.parts["data settings"], self.context, self._code_key)

    @cached_property
    def _code_key(self) -> str:
        paths = [
            to_relative_path(path, self.directory)
            for path in (*sorted(self.code), *self.allowed_paths)
        ]
        return compute_fingerprint(self.parts["code"], paths, self._allowed_inputs)

    @property
    def is_external(self) -> bool:
        """Whether it runs code that is neither this package's nor scikit-learn's."""
        return any(not reference.startswith("sklearn.") for reference in self.references)

    def collect_inputs(self, access_log: AccessLog) -> dict[str, str]:
        """Return the state of each input in `access_log`, except its code and written files."""
        states = self._allowed_inputs | {
            name: access_log.inputs[name] for name in access_log.model_inputs
        }
        excluded = access_log.written | {
            to_relative_path(file, self.directory) for file in self.code
        }
        return {
            name: states[name] for name in sorted(states) if name.partition(" ")[2] not in excluded
        }

    def list_changes(self, parts: Mapping[str, str], inputs: InputStates) -> list[str]:
        """Return the names of the `parts` and `inputs` that differ from their recorded values."""
        changed = [part for part, recorded in parts.items() if self.parts.get(part) != recorded]
        return changed + find_changed_inputs(inputs, self.directory)

    def is_unchanged(self, digest: str, inputs: InputStates) -> bool:
        return digest == self.digest and not find_changed_inputs(inputs, self.directory)

    @cached_property
    def _allowed_inputs(self) -> dict[str, str]:
        """The state of each allowed file, read or not. Skips the study's ancestors, which contain
        results.
        """
        paths = [
            path for path in self.allowed_paths if not self.directory.is_relative_to(path.resolve())
        ]
        files = [file for path in paths for file in (path, *path.rglob("[!.]*")) if file.is_file()]
        files = [
            file
            for file in files
            if "__pycache__" not in file.parts and not get_journal_database(file)
        ]
        names = [f"file {to_relative_path(file, self.directory)}" for file in files]
        return {name: get_input_state(name, self.directory) for name in names}


def _list_read_sources(study: Study, model: ModelSettings) -> set[str]:
    """Return the model's sources, without forecast sources that its features do not reference."""
    features = model.get_features(study)
    if not features or features.function or model.reads_every_column:
        return model.get_source_names(study)
    references = [*features.columns, *features.latest, *filter(None, [study.weight])]
    referenced_sources = {reference.partition(".")[0] for reference in references}
    return {
        s
        for s in model.get_source_names(study)
        if s in referenced_sources or not study.has_forecasts(s)
    }


def _list_target_forecast_columns(study: Study) -> list[str]:
    known_ahead = study.sources[study.target_source].known_ahead
    return [column for column in known_ahead if study.has_forecasts(study.target_source, column)]


def build_identity(study: Study, name: str) -> Identity:
    return Identity.from_settings(study, study.models[name])


def dump_source_settings(study: Study, sources: Iterable[str]) -> dict[str, Any]:
    """Return the explicit settings of `sources`, excluding their storage location."""
    return {
        name: dump_explicit_settings(study.sources[name], exclude=_LOCATION_KEYS)
        for name in sources
    }


def dump_explicit_settings(settings: Settings, **dump_options: Any) -> Any:
    return settings.model_dump(exclude_defaults=True, **dump_options)


def compute_code_digest(references: Iterable[str], files: Iterable[Path]) -> str:
    if any(map(has_no_file, references)):
        return uuid.uuid4().hex  # Code without a file never matches an earlier digest.
    # Git may change line endings from one machine to the next.
    texts = (file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return compute_fingerprint(sorted(hashlib.sha256(text).hexdigest() for text in texts))
