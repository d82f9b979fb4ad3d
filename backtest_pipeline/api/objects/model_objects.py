"""Convert models that are passed as Python objects to study settings.

A library's estimator with plain parameters becomes its import path. Any other object is registered
with the study under a reference that has no file, so its results are never cached.
"""

import sys
from collections.abc import Mapping
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np

from backtest_pipeline.api.objects.object_registry import ObjectRegistry
from backtest_pipeline.config.models import get_model_kinds
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.inference.infer_columns import SettingsDict
from backtest_pipeline.runtime.installation import get_module_file, is_user_file
from backtest_pipeline.runtime.portable.signatures import get_parameters

_MODEL_HINT = (
    "Give a scikit-learn regressor, a function(sources, origin, rows), or a dict of settings."
)


class ModelConverter:
    """Converts models to settings, and collects in `registry` the objects that they refer to."""

    def __init__(self) -> None:
        self.registry = ObjectRegistry()

    def convert_models(self, models: Any) -> SettingsDict | None:
        """Return the settings of `models` by name, which defaults to the class or function's."""
        if models is None:
            return None
        if not isinstance(models, Mapping):
            model_list, models = models if isinstance(models, list | tuple) else [models], {}
            for model in model_list:
                names = chain(
                    [name := _get_model_name(model)], (f"{name}_{suffix}" for suffix in count(2))
                )
                models[next(candidate for candidate in names if candidate not in models)] = model
        return {str(name): self._convert_model(str(name), model) for name, model in models.items()}

    def convert_study_keys(self, keys: SettingsDict) -> SettingsDict:
        """Return `keys` with the functions in `features` and `metrics` replaced by references."""
        keys = self._convert_features(keys, "features")
        if isinstance(metrics := keys.get("metrics"), dict):
            keys["metrics"] = {
                name: self._register_object(metric, name) for name, metric in metrics.items()
            }
        return keys

    def _convert_model(self, name: str, model: Any) -> SettingsDict:
        if isinstance(model, str):
            return _parse_model_string(name, model)
        if not isinstance(model, Mapping):
            model = {"estimator" if hasattr(model, "fit") else "function": model}
        keys = self._convert_features(dict(model), name)
        if "estimator" in keys:
            keys = self._convert_estimator(keys, name)
        elif not isinstance(function := keys.get("function", ""), str):
            if not callable(function) or isinstance(function, type):
                description = (
                    "the class " if isinstance(function, type) else ""
                ) + _get_model_name(function)
                raise InputError(f'The model "{name}" cannot be {description}. {_MODEL_HINT}')
            if isinstance(function, partial) and not function.args:
                keys["params"] = function.keywords | keys.get("params", {})
                function = function.func
            keys["function"] = self._register_object(function, name)
        return self._convert_params(keys, name)

    def _convert_estimator(self, keys: SettingsDict, name: str) -> SettingsDict:
        from sklearn.pipeline import Pipeline

        estimator, steps = keys["estimator"], keys.get("steps", [])
        # Parameters such as ridge__alpha are those of the pipeline as a whole.
        if type(estimator) is Pipeline and not keys.keys() & {"params", "grid"}:
            *transformers, estimator = (step for _, step in estimator.steps)
            steps = [*steps, *(step for step in transformers if step not in (None, "passthrough"))]
        if _is_native_forecaster(estimator):
            raise InputError(
                f'The model "{name}" is a {_get_model_name(estimator)}, which is no scikit-learn '
                "regressor. Call it from a function: docs/guides/other-libraries.md shows how."
            )
        keys |= self._build_estimator_settings("estimator", estimator, keys.get("params", {}), name)
        if steps and isinstance(steps, list | tuple):
            keys["steps"] = [self._convert_step(step, f"{name}_step") for step in steps]
        return keys

    def _convert_step(self, step: Any, name: str) -> SettingsDict:
        keys = dict(step) if isinstance(step, Mapping) else {"transformer": step}
        if "transformer" in keys:
            keys |= self._build_estimator_settings(
                "transformer", keys["transformer"], keys.get("params", {}), name
            )
        return self._convert_params(keys, name)

    def _build_estimator_settings(
        self, key: str, estimator: Any, params: SettingsDict, name: str
    ) -> SettingsDict:
        from sklearn.base import clone

        if isinstance(estimator, str):
            return {}
        estimator_class = estimator if isinstance(estimator, type) else type(estimator)
        explicit_params = {} if estimator is estimator_class else get_non_default_params(estimator)
        if (
            (path := find_library_path(estimator_class))
            and explicit_params is not None
            and is_yaml_value(explicit_params)
        ):
            return {key: path} | ({"params": explicit_params | params} if explicit_params else {})
        # An unfitted copy, isolated from later changes to the caller's object.
        return {key: self._register_object(clone(estimator, safe=False), name)}

    def _convert_features(self, keys: SettingsDict, name: str) -> SettingsDict:
        if isinstance(features := keys.get("features"), Mapping):
            keys["features"] = features = dict(features)
            if features.get("function") is not None:
                features["function"] = self._register_object(
                    features["function"], f"{name}_features"
                )
        return keys

    def _convert_params(self, keys: SettingsDict, name: str) -> SettingsDict:
        def convert_param(key: str, value: Any) -> Any:
            value = value.item() if isinstance(value, np.generic) else value
            return (
                value
                if is_yaml_value(value)
                else {"import": self._register_object(value, f"{name}_{key}")}
            )

        if isinstance(params := keys.get("params"), Mapping):
            keys["params"] = {key: convert_param(key, value) for key, value in params.items()}
        if isinstance(grid := keys.get("grid"), Mapping) and isinstance(grid.get("params"), dict):
            grid_values = {
                key: [
                    convert_param(key, param_value)
                    for param_value in (values if np.iterable(values) else [values])
                ]
                for key, values in grid["params"].items()
                if not isinstance(values, str)
            }
            keys["grid"] = {**grid, "params": grid["params"] | grid_values}
        return keys

    def _register_object(self, value: Any, name: str) -> str:
        if isinstance(value, str):  # an import path
            return value
        reference = f"__main__:{name}"
        while reference in self.registry:
            reference += "_"
        self.registry[reference] = value
        return reference


def _parse_model_string(name: str, text: str) -> SettingsDict:
    methods = get_model_kinds()["method"].model_json_schema()["properties"]["method"]["enum"]
    if text in methods:
        return {"method": text}
    if text == "naive":
        return {"seasonal_naive": 1}
    if ":" in text:
        return {"function": text}
    if "." in text:
        return {"estimator": text}
    hint = suggest_closest(text, methods) or f" The names are {', '.join(methods)} and naive."
    if text in get_model_kinds():
        hint = f' Give it as settings, such as {{"{text}": ...}}.'
    raise InputError(f'The model "{name}": there is no method "{text}".{hint}')


def _get_model_name(model: Any) -> str:
    if isinstance(model, str):
        return model
    named = model.func if isinstance(model, partial) else model
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def _is_native_forecaster(estimator: Any) -> bool:
    """Return whether `fit` takes a time series, as Prophet's does, rather than rows of features."""
    if not callable(fit := getattr(estimator, "fit", None)):
        return False
    first = [name for name in get_parameters(fit) if name != "self"][:1]
    return first in (["y"], ["df"], ["series"]) and bool(find_library_path(type(estimator)))


def is_yaml_value(value: Any) -> bool:
    """Return whether `value` survives a YAML round trip unchanged."""
    if type(value) is dict:
        return all(type(key) is str and is_yaml_value(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_yaml_value, value))
    return value is None or type(value) in (bool, int, float, str)


def get_non_default_params(estimator: Any) -> SettingsDict | None:
    """Return the non-default parameters of `estimator`, or None if it has no `get_params`."""
    if not hasattr(estimator, "get_params"):
        return None
    defaults = {
        name: parameter.default
        for base_class in reversed(type(estimator).__mro__)
        for name, parameter in get_parameters(base_class.__init__).items()  # type: ignore[misc]
    }
    params = estimator.get_params(deep=False)
    params = {
        param_name: param_value.item() if isinstance(param_value, np.generic) else param_value
        for param_name, param_value in params.items()
    }
    return {
        param_name: param_value
        for param_name, param_value in params.items()
        if param_name not in defaults or repr(param_value) != repr(defaults[param_name])
    }


def find_library_path(definition: Any) -> str | None:
    """Return the shortest import path of a class or function of an installed library, or None."""
    module, name = (
        getattr(definition, "__module__", None) or "",
        getattr(definition, "__name__", ""),
    )
    parts = module.split(".")
    file = get_module_file(sys.modules.get(parts[0]))
    if not (parts[0] in sys.stdlib_module_names or (file and not is_user_file(file))):
        return None
    packages = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    exporting_packages = (
        package
        for package in packages
        if vars(sys.modules.get(package, sys)).get(name) is definition
    )
    return next((f"{package}.{name}" for package in exporting_packages), None)
