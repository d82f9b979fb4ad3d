"""Import the current on-disk version of the user's code."""

import os
import pkgutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.runtime.installation import get_user_modules, is_user_file

_imported: dict[int, object] = {}  # by pid, the last (directory, version) that was invalidated


@dataclass(frozen=True)
class ReferenceResolver:
    """Imports what a study names, from `directory` or from the installed libraries."""

    directory: str
    location: str  # in the study file, to begin an error message
    objects: Mapping[str, Any] = field(default_factory=dict)  # by reference; these need no import
    interpreter: str | None = None  # for error messages, if it is not the pipeline's own

    def resolve_object(self, reference: str) -> Any:
        """Return the object that "module:name" or "module.name" names."""
        if reference in self.objects:
            return self.objects[reference]
        sys.path[:] = [self.directory, *(entry for entry in sys.path if entry != self.directory)]
        try:
            return pkgutil.resolve_name(reference)
        except (Exception, SystemExit) as error:
            suffix = f" for {self.interpreter}" if self.interpreter else ""
            raise InputError(
                f'{self.location}: cannot import "{reference}" ({describe_error(error)}). '
                f"Its module must be beside the study file or installed{suffix}."
            ) from None

    def resolve_function(self, reference: str) -> Any:
        if not callable(function := self.resolve_object(reference)):
            raise InputError(
                f'{self.location}: "{reference}" is not a function. Write module:function.'
            )
        return function

    def resolve_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Replace each value written {import: module.name} with that object."""
        return {
            key: self.resolve_object(reference) if (reference := get_import_path(value)) else value
            for key, value in params.items()
        }


def get_import_path(value: Any) -> str | None:
    return value["import"] if isinstance(value, dict) and set(value) == {"import"} else None


def invalidate_modules(directory: Path, files: Collection[Path], version: str) -> None:
    """Make the next import of `files`, or of any module in `directory`, execute it again.

    Python caches a module after its file is edited, and after another study used its name. The
    audit must also observe what an import reads, even if the caller has already imported it.
    """
    if not files or _imported.get(os.getpid()) == (directory, version):
        return
    _imported[os.getpid()] = directory, version
    names = {file.parent.name if file.stem == "__init__" else file.stem for file in files}
    for name, file in get_user_modules().items():
        if name != "__main__" and (
            name.partition(".")[0] in names or file.is_relative_to(directory)
        ):
            sys.modules.pop(name, None)
    sys.path_importer_cache.pop(str(directory), None)
    finders = [finder for finder in sys.meta_path if not isinstance(finder, _SourceFinder)]
    finders.insert(finders.index(PathFinder), _SourceFinder(directory))
    sys.meta_path[:] = finders


class _SourceFinder(MetaPathFinder):
    """Bypasses bytecode, which stays valid after an edit of the same size in the same second."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec and (file := spec.origin) and type(spec.loader) is SourceFileLoader:
            is_local = Path(file).is_relative_to(self._directory) and is_user_file(file)
            spec.loader = _SourceLoader(name, file) if is_local else spec.loader
        return spec


class _SourceLoader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)
