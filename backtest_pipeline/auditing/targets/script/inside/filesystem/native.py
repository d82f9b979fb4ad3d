"""Redirect the path arguments of libraries that open files in native code."""

from __future__ import annotations

import functools
import os
import re
import sys
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from typing import Any, Callable, Iterable
from urllib.parse import unquote, urlsplit

from .redirect import redirect_path

# These open files only through Python, or through a function in `_FUNCTION_PATTERNS`.
PYTHON_IO_PACKAGES = {
    *("numpy", "pandas", "scipy", "sklearn", "statsmodels", "matplotlib", "seaborn", "plotly"),
    "joblib",
}
# By module, and by class in it or "" for the module itself: the functions that take a path.
_FUNCTION_PATTERNS = {
    "pandas": {"": "read_(parquet|feather|orc|hdf)", "DataFrame": "to_(parquet|feather|orc|hdf)"},
    "polars": {"": "(read|scan)_.*", "DataFrame": "write_.*", "LazyFrame": "sink_.*"},
    "duckdb": {
        "": "connect|sql|query|execute(many)?|read_.*|from_(csv_auto|parquet|query)",
        "DuckDBPyConnection": "sql|query|execute(many)?|read_.*|from_(csv_auto|parquet|query)",
        "DuckDBPyRelation": "(write|to)_(csv|parquet)",
    },
    "pyarrow.parquet": {"": "read_.*|write_.*", "ParquetFile": "__init__"},
    "pyarrow.dataset": {"": "dataset|write_dataset"},
    "pyarrow.csv": {"": "(read|open|write)_csv"},
    "pyarrow.feather": {"": "read_.*|write_.*"},
    "sqlite3": {"": "connect"},
    "sqlite3.dbapi2": {"": "connect"},
    "torch": {"": "save"},
    "h5py": {"File": "__init__"},
    "lightgbm": {"Booster": "save_model"},
    "xgboost": {"Booster": "save_model"},
    "catboost": {"CatBoost": "save_model"},
}
_PATH_KEYWORDS = (
    *("file", "path", "source", "where", "database", "query", "file_name", "base_dir"),
    *("dest", "output_file", "path_or_buf", "f", "fname", "filename"),
)
_WRITE_KEYWORD = r"\b(?:to|attach|database|attach(?:\s+database)?\s+if\s+not\s+exists)\s+"
_PATH_IN_SQL = re.compile(rf"""({_WRITE_KEYWORD})?(['"])([^'"\n]*[./][^'"\n]*)\2""", re.I)
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,7}$", re.I)
_WRITING_SQL = re.compile(r"\bto\s+[?$]", re.I)


def find_native_packages(imported_modules: Iterable[str]) -> list[str]:
    """Return the packages of `imported_modules` that could open a file without redirection."""
    packages = {name.split(".")[0] for name in imported_modules} - PYTHON_IO_PACKAGES
    native_packages = {"ctypes", "cffi", "polars", "duckdb", "lightgbm", "xgboost"}
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if file.endswith(tuple(EXTENSION_SUFFIXES)) and "-packages" in file:
            native_packages.add(name.split(".")[0])
    return sorted(packages & native_packages & sys.modules.keys())


class NativeLibraryFinder:
    """An import hook that wraps the functions of `_FUNCTION_PATTERNS` once their module loads."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in _FUNCTION_PATTERNS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            for owner_name, pattern in _FUNCTION_PATTERNS[name].items():
                owner = getattr(module, owner_name, None) if owner_name else module
                for each in filter(re.compile(pattern).fullmatch, dir(owner)):
                    with suppress(AttributeError, TypeError):
                        setattr(owner, each, _wrap_function(getattr(owner, each), each))

        spec.loader.exec_module = exec_module
        return spec


def _wrap_function(function: Callable, name: str) -> Callable:
    operation = "write" if re.match("write|sink|save|to_|connect", name) else "scan"
    takes_sql = re.search("sql|query|execute|database", name)

    def redirect_argument(value: Any) -> Any:
        if isinstance(value, list):
            return [redirect_argument(each) for each in value]
        if not isinstance(value, (str, os.PathLike)) or str(value).startswith(":"):
            return value
        if takes_sql:
            return _PATH_IN_SQL.sub(_redirect_sql_literal, str(value))
        path = os.path.expanduser(value)  # noqa: PTH111
        if name == "connect" and path.startswith("file:"):
            return _redirect_sqlite_uri(path)
        is_hdf5 = name == "__init__" and function.__module__.startswith("h5py")
        return redirect_path(path, "write" if is_hdf5 else operation)

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        first = next((n for n, a in enumerate(args) if isinstance(a, (str, os.PathLike, list))), -1)
        args = tuple(redirect_argument(a) if n == first else a for n, a in enumerate(args))
        options = {
            k: redirect_argument(v) if k in _PATH_KEYWORDS else v for k, v in options.items()
        }
        if takes_sql:
            query = str(args[first] if first >= 0 else options.get("query"))
            parameter_operation = "write" if _WRITING_SQL.search(query) else "scan"
            parameters = _redirect_parameters(args[first + 1 :], parameter_operation)
            args = (*args[: first + 1], *parameters)
            for key in {"params", "parameters"}.intersection(options):
                options[key] = _redirect_parameters(options[key], parameter_operation)
        # DuckDB looks up the frames that a query names among its caller's variables.
        caller = sys._getframe(1)
        scope = {**caller.f_locals, "_call": functools.partial(function, *args, **options)}
        return eval("_call()", caller.f_globals, scope)

    return wrapper


def _redirect_sqlite_uri(uri: str) -> str:
    parts = urlsplit(uri)
    if parts.path in ("", ":memory:") or "mode=memory" in parts.query:
        return uri
    path = re.sub(r"^/+(?=[A-Za-z]:)", "", unquote(parts.path))  # file:///C:/...
    return f"{Path(redirect_path(path, 'write')).absolute().as_uri()}?{parts.query}"


def _redirect_sql_literal(match: re.Match) -> str:
    keyword, quote, text = match.groups("")
    if not keyword and not _FILE_SUFFIX.search(text):
        return match[0]
    path = redirect_path(os.path.expanduser(text), "write" if keyword else "scan")  # noqa: PTH111
    return f"{keyword}{quote}{path}{quote}"


def _redirect_parameters(value: Any, operation: str) -> Any:
    """Redirect the absolute file paths among query parameters, and keep all other values."""
    if type(value) in (list, tuple):
        return type(value)(_redirect_parameters(each, operation) for each in value)
    if isinstance(value, dict):
        return {key: _redirect_parameters(each, operation) for key, each in value.items()}
    if isinstance(value, (str, os.PathLike)) and _FILE_SUFFIX.search(str(value)):
        path = os.path.expanduser(value)  # noqa: PTH111
        return redirect_path(path, operation) if os.path.isabs(path) else value  # noqa: PTH117
    return value
