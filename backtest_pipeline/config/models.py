"""Settings shared by all model kinds. The kinds are defined in models/kinds/."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import product
from math import prod
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, GetPydanticSchema, SerializeAsAny, model_validator

from backtest_pipeline.config.features import Features
from backtest_pipeline.config.settings import Names, OneOrMore, Settings, make_validation_error
from backtest_pipeline.config.timing.durations import Duration, Length
from backtest_pipeline.config.training import Training, Window
from backtest_pipeline.errors import suggest_closest
from backtest_pipeline.runtime.portable.imports import get_import_path

if TYPE_CHECKING:
    from backtest_pipeline.config.study import Study
    from backtest_pipeline.runtime.environments import Environment

MAX_CANDIDATES = 1000
DEFAULT_TIMEOUT = Duration(1800, "second")

_kinds: dict[str, type[ModelSettings]] = {}
# Typed as str, since a subclass may allow other values.
_Intervals = Annotated[
    str, GetPydanticSchema(lambda _, handler: handler(Literal["own", "conformal"]))
]


@dataclass(frozen=True)
class Release:
    """The publication date of pretrained weights, or None if it is not declared."""

    published_at: pd.Timestamp | None

    @classmethod
    def from_latest(cls, releases: Sequence[Release]) -> Release:
        days = [release.published_at for release in releases if release.published_at]
        return cls(max(days) if len(days) == len(releases) else None)

    def is_after(self, origins: pd.Series) -> np.ndarray:
        """Return a mask of the `origins` whose future may be in the weights' training data."""
        return (
            (origins < self.published_at).to_numpy()
            if self.published_at
            else np.ones(len(origins), bool)
        )


class ModelSettings(Settings):
    """A subclass that states its `kind` is a kind of model. Nothing here imports users' code."""

    kind: ClassVar[str]  # the key that selects it in a study file
    # Study keys that cannot affect its forecasts, other than through `get_declared_settings`.
    ignored_keys: ClassVar[frozenset[str]] = frozenset()
    reads_every_column: ClassVar[bool] = False
    # Its predictions include every required quantile, so no earlier origin is run for calibration.
    has_every_quantile: ClassVar[bool] = False

    point: Literal["mean", "median"] = "mean"
    """`median` forecasts the median in place of the expected value."""
    intervals: _Intervals = "own"
    """`conformal` replaces its own quantiles by ones from its past errors."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if "kind" in vars(cls):
            _kinds[cls.kind] = cls

    def build_forecaster(self, study: Study, name: str) -> Any:
        """Return this kind's `Forecaster`, a class that this layer cannot import."""
        raise NotImplementedError

    def get_declared_settings(self, study: Study) -> list[Any]:
        """Return the explicit settings that affect its forecasts, other than features and
        training.
        """
        excluded_keys = {"features", "training", "timeout", "allow_files", "python"}
        return [self.model_dump(exclude_defaults=True, exclude=excluded_keys)]

    def list_references(self, study: Study) -> list[str]:
        """Return the import paths of the code that the model runs."""
        return []

    def get_environment(self, study: Study) -> Environment | None:
        """Return the Python environment that runs the model's code, or None for the pipeline's
        own.
        """
        return None

    def get_source_names(self, study: Study) -> set[str]:
        return set(study.sources)

    def list_members(self) -> list[str]:
        """Return the names of the study's other models whose forecasts this one uses."""
        return []

    def get_forecast_columns(self) -> dict[str, tuple[str, ...]]:
        """Return the key path of each "source.column" that holds the model's forecasts."""
        return {}

    def get_release(self, study: Study) -> Release | None:
        """Return the release of the pretrained weights that the model uses, if any."""
        return None

    def describe_model(self, study: Study) -> str | None:
        """Return a description for `backtest plan`, if the study file is not self-explanatory."""
        return None

    def can_omit_forecasts(self, study: Study) -> bool:
        """Return whether a missing forecast means that none was issued, rather than a failure."""
        return False

    def build_candidates(self, name: str, training: Training) -> dict[str, Self]:
        """Return the models that this entry expands to or is tuned among."""
        return {}

    def expand_entry(self, name: str, training: Training) -> dict[str, Self]:
        """Return the study's models that this entry defines, by name."""
        return {name: self}

    def get_features(self, study: Study) -> Features | None:
        return None

    def get_training(self, study: Study) -> Training | None:
        return None

    def get_feature_override(self) -> Features | None:
        """Return the model-level `features` block, if any."""
        return None

    def get_declared_features(self, study: Study) -> Features | None:
        """Return the model's or else the study's `features` block, without defaults."""
        return self.get_feature_override() or study.features

    def get_allowed_files(self) -> tuple[str, ...]:
        """Return the data files and directories that the model's code may read."""
        return ()

    def get_timeout_seconds(self) -> float:
        return DEFAULT_TIMEOUT.seconds

    def get_max_workers(self) -> int | None:
        """Return the limit on concurrent workers if they would share one device, and otherwise
        None.
        """
        return None


class ParameterGrid(Settings):
    """Every combination of these is a candidate."""

    params: dict[str, Annotated[tuple[Any, ...], OneOrMore, Field(min_length=1)]] = {}
    windows: Annotated[tuple[Window, ...], OneOrMore] = ()
    """Training windows, such as [26 weeks, expanding]."""

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if not self.params and not self.windows:
            raise make_validation_error("a grid needs `params` or `windows`.")
        if any(window and not window.count for window in self.windows):
            raise make_validation_error("a window must be longer than zero.", "windows")
        size = prod(map(len, self.params.values())) * max(1, len(self.windows))
        if size > MAX_CANDIDATES:
            raise make_validation_error(
                f"{size:,} candidates are past the limit of {MAX_CANDIDATES:,}."
            )
        return self


class CodeSettings(ModelSettings):
    """For a kind that runs code which the study names."""

    ignored_keys = frozenset({"quantiles", "cost", "rank_by"})

    params: dict[str, Any] = {}
    """Its parameters. A value `{import: module.name}` is that object."""
    allow_files: Names = ()
    """Files or folders without future data that your code may read."""
    timeout: Length = DEFAULT_TIMEOUT
    """How long one fold may take."""
    grid: ParameterGrid | None = None
    """Lists of `params` and training `windows` to try. Each combination becomes a model."""
    tune: bool = False
    """At each origin, use the grid's best candidate so far."""

    @model_validator(mode="after")
    def _validate_tuning(self) -> Self:
        if self.tune and not self.grid:
            raise make_validation_error(
                "`tune` chooses among the candidates of a `grid`. Add one.", "tune"
            )
        if self.grid and self.grid.windows and "training" not in type(self).model_fields:
            raise make_validation_error(
                f"a `{self.kind}` model has no training window.", "grid", "windows"
            )
        return self

    def get_declared_settings(self, study: Study) -> list[Any]:
        ranking = study.model_dump(exclude_defaults=True, include={"rank_by", "cost", "weight"})
        return super().get_declared_settings(study) + ([ranking] if self.tune else [])

    def get_allowed_files(self) -> tuple[str, ...]:
        return self.allow_files

    def get_timeout_seconds(self) -> float:
        return self.timeout.seconds

    def build_candidates(self, name: str, training: Training) -> dict[str, Self]:
        """Return the grid's models, with names such as linear:alpha=10,window=26weeks."""
        if self.grid is None:
            return {}
        candidates = {}
        for *values, window in product(*self.grid.params.values(), self.grid.windows or [None]):
            params = dict(zip(self.grid.params, values, strict=True))
            name_parts = [f"{key}={value}" for key, value in params.items()]
            changes: dict[str, Any] = {"params": self.params | params, "grid": None, "tune": False}
            if self.grid.windows:
                name_parts.append(f"window={window or 'expanding'}")
                base_training = getattr(self, "training", None) or training
                changes["training"] = base_training.model_copy(update={"window": window})
            candidates[f"{name}:{','.join(name_parts).replace(' ', '')}"] = self.model_copy(
                update=changes
            )
        return candidates

    def expand_entry(self, name: str, training: Training) -> dict[str, Self]:
        """Return the grid's candidates, plus this model if `tune` is set or there is no grid."""
        candidates = self.build_candidates(name, training)
        if not self.tune:
            return candidates or {name: self}
        params = next(iter(candidates.values())).params
        return {name: self.model_copy(update={"params": params})} | candidates

    def iter_imports(self, *other_params: dict[str, Any]) -> Iterator[str]:
        """Yield each {import: module.name} reference in the grid, `params` and `other_params`."""
        grid_values = (
            [v for values in self.grid.params.values() for v in values] if self.grid else []
        )
        for value in [
            *grid_values,
            *(v for params in (self.params, *other_params) for v in params.values()),
        ]:
            if reference := get_import_path(value):
                yield reference


def expand_models(models: dict[str, ModelSettings], training: Training) -> dict[str, ModelSettings]:
    """Return `models` with each grid expanded to its candidates."""
    expanded: dict[str, ModelSettings] = {}
    for name, model in models.items():
        for key, expanded_model in model.expand_entry(name, training).items():
            if expanded.setdefault(key, expanded_model) != expanded_model:
                raise make_validation_error(f'two models are called "{key}". Rename one.', name)
    for name in expanded:
        _check_members(expanded, [name])
    return expanded


def _check_members(models: dict[str, ModelSettings], path: list[str]) -> None:
    for member in models[path[-1]].list_members():
        if member not in models:
            grid_candidates = [name for name in models if name.startswith(f"{member}:")]
            hint = suggest_closest(member, models) or f" The study has {', '.join(models)}."
            if grid_candidates:
                hint = f" Name a candidate of its grid, such as {grid_candidates[0]}, or tune it."
            raise make_validation_error(f'there is no model "{member}".{hint}', path[-1])
        if member in path:
            cycle = " uses ".join([*path[path.index(member) :], member])
            raise make_validation_error(f"a model cannot use its own forecasts: {cycle}.", member)
        _check_members(models, [*path, member])


def collect_forecast_columns(models: dict[str, ModelSettings]) -> dict[str, tuple[str, ...]]:
    """Return the key path of each "source.column" that holds a model's forecasts."""
    return {
        reference: ("models", name, *keys)
        for name, model in models.items()
        for reference, keys in model.get_forecast_columns().items()
    }


def get_model_kinds() -> dict[str, type[ModelSettings]]:
    _import_model_kinds()
    return _kinds


@cache
def _import_model_kinds() -> None:
    """Import every module of the kinds package, so that adding a kind takes only one new file."""
    package = import_module("backtest_pipeline.models.kinds")
    for module in iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")


def _parse_model_settings(value: Any) -> Any:
    if isinstance(value, ModelSettings):
        return value
    kinds = get_model_kinds()
    hint_prefix = f"give exactly one of {', '.join(f'`{key}`' for key in sorted(kinds))}"
    if not isinstance(value, dict):
        raise make_validation_error(
            f"{hint_prefix}, as in {{estimator: sklearn.linear_model.Ridge}}."
        )
    known_keys = list(dict.fromkeys(key for kind in kinds.values() for key in kind.model_fields))
    for key in (key for key in value if key not in known_keys):
        hint = suggest_closest(key, known_keys) or f" The keys here are {', '.join(known_keys)}."
        raise make_validation_error(f'unknown key "{key}".{hint}', key)
    if len(matching_kinds := [kinds[key] for key in value if key in kinds]) != 1:
        raise make_validation_error(f"{hint_prefix}.")
    for key in (key for key in value if key not in matching_kinds[0].model_fields):
        raise make_validation_error(
            f"`{key}` does not apply to a `{matching_kinds[0].kind}` model.", key
        )
    return matching_kinds[0].model_validate(value)


AnyModel = Annotated[SerializeAsAny[ModelSettings], BeforeValidator(_parse_model_settings)]
