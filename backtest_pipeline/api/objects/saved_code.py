"""Make a notebook's objects importable, for a saved study."""

import keyword
import re
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from backtest_pipeline.api.objects.model_objects import find_library_path, get_non_default_params
from backtest_pipeline.config.code.discovery import find_user_files, has_no_file
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.installation import get_module_file
from backtest_pipeline.runtime.portable.signatures import get_parameters

GENERATED_MODULE = "saved_models"
_MAX_ARRAY_SIZE = 1000  # in an array that is written as code


class _NotImportableError(Exception):
    """An object cannot be recreated by an import. The message describes the object."""


class SavedCode:
    """The code of a saved study. `references` maps each registered object to its import path."""

    def __init__(self, study: Study, objects: Mapping[str, object]) -> None:
        self._study, self._imports, self._lines = study, set[str](), list[str]()
        self.references: dict[str, str] = {}
        not_importable = []
        for reference, value in objects.items():
            name = reference.partition(":")[2]
            try:
                self.references[reference] = _find_import_path(value) or self._define_variable(
                    name, value
                )
            except _NotImportableError as error:
                not_importable.append(f'  "{name}" needs {error}')
        model_references = (
            item for model in study.models.values() for item in model.list_references(study)
        )
        self._import_references = {*model_references, *study.metrics.values()} - objects.keys()
        not_importable += [
            f"  {item}, which has no file" for item in self._import_references if has_no_file(item)
        ]
        if not_importable:
            raise InputError(
                "Nothing was saved. A study imports its models, so this must first move into a "
                "module:\n"
                + "\n".join(not_importable)
                + "\nPut it in a file such as my_models.py, "
                "import it from there, and run the backtest again."
            )

    def collect_files(self) -> dict[Path, bytes]:
        """Return the user's modules and the generated one, by path relative to the study."""
        top_level_modules = {
            re.split("[.:]", reference)[0]
            for reference in (*self._import_references, *self.references.values())
        }
        user_files = find_user_files(
            self._study, top_level_modules - {GENERATED_MODULE} | self._imports
        )
        files = {
            relative_path: file.read_bytes()
            for file in user_files
            if (relative_path := self._get_relative_path(file))
        }
        if self._lines:
            imports = "".join(f"import {module}\n" for module in sorted(self._imports))
            files[Path(f"{GENERATED_MODULE}.py")] = (
                f"{imports}\n{''.join(self._lines)}".lstrip().encode()
            )
        return files

    def _get_relative_path(self, file: Path) -> Path | None:
        """Return `file` relative to its import root, or None if it is in site-packages."""
        roots = [self._study.directory, *(Path(entry).resolve() for entry in sys.path)]
        containing_roots = [root for root in roots if file.resolve().is_relative_to(root)]
        root = max(containing_roots, key=lambda root: len(root.parts), default=None)
        return (
            None if root is None or "-packages" in root.name else file.resolve().relative_to(root)
        )

    def _define_variable(self, name: str, value: object) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) + "_model"
        while f"{GENERATED_MODULE}:{name}" in self.references.values():
            name += "_"
        self._lines.append(f"{name} = {self._format_expression(value)}\n")
        return f"{GENERATED_MODULE}:{name}"

    def _format_expression(self, value: Any) -> str:
        """Return a Python expression that recreates `value`."""
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is float and not np.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str, range, slice):
            return repr(value)
        if type(value) is dict:
            pairs = (
                f"{self._format_expression(item_key)}: {self._format_expression(item_value)}"
                for item_key, item_value in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        if type(value) is list:
            return f"[{self._format_arguments(value)}]"
        if type(value) is tuple:
            return f"({self._format_arguments(value)}{',' if len(value) == 1 else ''})"
        if (
            type(value) is np.ndarray
            and value.dtype.kind in "biuf"
            and value.size <= _MAX_ARRAY_SIZE
        ):
            return self._format_call(np.array, [value.tolist(), str(value.dtype)], {})
        if type(value) is partial:
            return self._format_call(partial, [value.func, *value.args], value.keywords)
        if path := _find_import_path(value):
            module, _, name = path.partition(":")
            self._imports.add(module)
            return f"{module}.{name}"
        if not isinstance(value, type) and (params := get_non_default_params(value)) is not None:
            return self._format_call(type(value), [], params)
        if (
            find_library_path(type(value))
            and (params := _get_constructor_arguments(value)) is not None
        ):
            return self._format_call(type(value), [], params)
        raise _NotImportableError(_describe_object(value))

    def _format_call(self, function: Any, arguments: list[Any], keywords: Mapping[str, Any]) -> str:
        identifier_keywords = {
            item_key: item_value
            for item_key, item_value in keywords.items()
            if item_key.isidentifier() and not keyword.iskeyword(item_key)
        }
        parts = [
            self._format_arguments(arguments),
            *(
                f"{item_key}={self._format_expression(item_value)}"
                for item_key, item_value in identifier_keywords.items()
            ),
        ]
        if other_keywords := {
            key: value for key, value in keywords.items() if key not in identifier_keywords
        }:
            parts.append(f"**{self._format_expression(other_keywords)}")
        return f"{self._format_expression(function)}({', '.join(filter(None, parts))})"

    def _format_arguments(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self._format_expression, values))


def _find_import_path(value: Any) -> str | None:
    """Return the `module:name` whose import gives the identical object, or None."""
    if path := find_library_path(value):
        return ":".join(path.rsplit(".", 1))
    module = getattr(value, "__module__", None) or "__main__"
    if has_no_file(module) or not get_module_file(sys.modules.get(module)):
        return None
    names = (name for name, attribute in vars(sys.modules[module]).items() if attribute is value)
    return next((f"{module}:{name}" for name in names), None)


def _get_constructor_arguments(value: Any) -> dict[str, Any] | None:
    """Return the attributes of `value` if they are exactly its constructor's arguments, else None.

    That holds for a column selector or a splitter, for example.
    """
    attributes = getattr(value, "__dict__", None)
    return (
        attributes
        if attributes and {"self", *attributes} == {*get_parameters(type(value).__init__)}
        else None
    )


def _describe_object(value: Any) -> str:
    name = getattr(value, "__name__", None)
    if name == "<lambda>":
        return "a lambda"
    if not isinstance(name, str):
        return f"an object of the class {type(value).__name__}"
    return f"the {'class' if isinstance(value, type) else 'function'} {name}"
