"""Find the editable files that an import path depends on, by static analysis.

Approvals depend on this search, so its results must not change. Files that it misses appear in a
run's access log.
"""

import ast
import importlib
import importlib.metadata
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from backtest_pipeline.config.study import Study
from backtest_pipeline.runtime.environments import is_environment_directory

_SETTINGS_SUFFIXES = {".toml", ".yaml", ".yml", ".json", ".ini", ".cfg"}
# Finding a module's distribution takes almost a second, so list the common ones.
_COMMON_DISTRIBUTIONS = {
    "sklearn": "scikit-learn",
    "numpy": "numpy",
    "pandas": "pandas",
    "scipy": "scipy",
}
_PACKAGE_NAME = __name__.partition(".")[0]


def find_user_files(study: Study, references: Iterable[str], local_only: bool = False) -> set[Path]:
    """Return the editable code and settings files that `references` depend on.

    `local_only` searches only the study's directory, for code that another interpreter imports.
    """
    top_modules = {
        _get_top_module(reference) for reference in references if not has_no_file(reference)
    }
    dependencies = [
        _collect_dependencies(study, top_module, local_only) for top_module in top_modules
    ]
    return {
        file
        for files_by_module in dependencies
        for files in files_by_module.values()
        for file in files
    }


def find_imported_libraries(study: Study, references: Iterable[str]) -> set[str]:
    """Return the released packages that `references` name or that the user's files import."""
    top_modules = {
        _get_top_module(reference) for reference in references if not has_no_file(reference)
    }
    return {
        name
        for top_module in top_modules
        for name, files in _collect_dependencies(study, top_module).items()
        if not files
    }


def has_no_file(reference: str) -> bool:
    """Return whether `reference` names code in a script, a notebook or an in-memory module."""
    top_module = _get_top_module(reference)
    return top_module == "__main__" or (
        top_module in sys.modules and not sys.modules[top_module].__spec__
    )


def _collect_dependencies(
    study: Study, top_module: str, local_only: bool = False
) -> dict[str, list[Path]]:
    """Return the files of each module that `top_module` depends on. Released packages have none."""
    dependencies: dict[str, list[Path]] = {}
    pending = [top_module]
    while pending:
        name = pending.pop()
        if name in dependencies or name in sys.stdlib_module_names or name == _PACKAGE_NAME:
            continue
        dependencies[name] = (
            _find_local_files(study, name) if local_only else _list_editable_files(study, name)
        )
        for file in list(dependencies[name]):
            for reference in _iter_references(file):
                if isinstance(reference, Path):
                    dependencies[name].append(reference)
                else:
                    pending.append(reference)
    return dependencies


def _iter_references(file: Path) -> Iterator[str | Path]:
    """Yield the imports of `file`, and the sibling modules and settings files that it names."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError, ValueError:
        return  # Importing it reports this.
    siblings = {path.name: path for path in file.parent.iterdir()}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (_get_top_module(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield _get_top_module(node.module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if f"{node.value}.py" in siblings:
                yield node.value
            elif node.value in siblings and siblings[node.value].suffix in _SETTINGS_SUFFIXES:
                yield siblings[node.value]


def _list_editable_files(study: Study, top_module: str) -> list[Path]:
    """Return the source files of `top_module` if it can be edited in place."""
    if (
        top_module in sys.stdlib_module_names
        or top_module in (_PACKAGE_NAME, *_COMMON_DISTRIBUTIONS)
        or not top_module.isidentifier()
    ):
        return []
    spec = PathFinder.find_spec(top_module, [str(study.directory)])
    if spec is None or (spec.origin is None and top_module in _get_distributions()):
        spec = (
            getattr(sys.modules[top_module], "__spec__", None)
            if top_module in sys.modules
            else find_spec(top_module)
        )
    if spec is None:
        return []
    roots = _get_roots(spec)
    if any("-packages" in part for root in roots for part in root.parts) and _is_released(
        top_module
    ):
        return []
    return _list_source_files(roots)


def _find_local_files(study: Study, top_module: str) -> list[Path]:
    """Return the source files of `top_module` in the study's directory.

    An environment directory is skipped, since it may be named after a library.
    """
    spec = PathFinder.find_spec(top_module, [str(study.directory)])
    roots = _get_roots(spec) if spec else []
    return _list_source_files([root for root in roots if not is_environment_directory(root)])


def _get_roots(spec: ModuleSpec) -> list[Path]:
    return [Path(root) for root in spec.submodule_search_locations or [spec.origin or ""]]


def _list_source_files(roots: list[Path]) -> list[Path]:
    files = [file for root in roots for file in (root.rglob("*.py") if root.is_dir() else [root])]
    return sorted(file for file in files if file.suffix == ".py")


def _is_released(top_module: str) -> bool:
    """Return whether `top_module` came from a package index, so its version identifies it."""
    distributions = [
        importlib.metadata.distribution(name) for name in _get_distributions().get(top_module, [])
    ]
    return bool(distributions) and not any(
        distribution.read_text("direct_url.json") for distribution in distributions
    )


_get_distributions = cache(importlib.metadata.packages_distributions)


def _get_top_module(reference: str) -> str:
    return reference.replace(":", ".").partition(".")[0]
