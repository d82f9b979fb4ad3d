"""The state a forecaster references before its call: caches, generators, connections and frames.

A fork inherits all of it. The functions that modify it run only in the isolated process.
"""

import ast
import dis
import functools
import os
import random
import sqlite3
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.runtime.installation import is_user_file
from backtest_pipeline.runtime.tracing.access_hooks import QUERY_AUDIT_EVENT

_LRU_CACHE_TYPE: Any = type(functools.cache(len))
_MAX_OBJECTS = 20_000
_MAX_ITEMS = 500
_EMPTY_LITERALS = {"None", "{}", "[]", "set()", "dict()", "list()", "OrderedDict()"}


@dataclass(frozen=True)
class Reference:
    """An object that a forecaster can reach, and the variable that names it."""

    name: str
    value: Any
    is_user_reference: bool
    namespace: dict[str, Any] | None = None  # for a module's global
    cell: CellType | None = None  # for a variable of an enclosing function

    def set_value(self, value: Any) -> bool:
        """Assign `value` to the variable. Return False if this reference is not a variable."""
        if self.namespace is not None:
            self.namespace[self.name] = value
        elif self.cell is not None:
            self.cell.cell_contents = value
        return self.namespace is not None or self.cell is not None


def iter_references(
    forecaster: Any, name: str = "the forecaster", include_scalars: bool = False
) -> Iterator[Reference]:
    """Yield every object that `forecaster` references, directly or through the code that it calls.

    Strings and integers are omitted unless `include_scalars` is set.
    """
    queue = deque([Reference(name, forecaster, True)])
    seen: dict[tuple[int, bool], Any] = {}  # it keeps them alive, so that no id is reused
    while queue and len(seen) < _MAX_OBJECTS:
        reference = queue.popleft()
        # This package and the user's code may both reference an object.
        key = id(reference.value), reference.is_user_reference
        if isinstance(reference.value, float) or (
            include_scalars and isinstance(reference.value, str | int)
        ):
            yield reference
        elif key not in seen and not isinstance(reference.value, str | int | None):
            seen[key] = reference.value
            yield reference
            queue.extend(_iter_child_references(reference))


def _iter_child_references(reference: Reference) -> Iterator[Reference]:
    value = reference.value
    children: list[Any] = []
    if isinstance(value, FunctionType):
        yield from _iter_function_references(value)
    elif isinstance(value, MethodType):
        children = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        is_user_reference = reference.is_user_reference or _is_user_module(
            getattr(value.func, "__module__", "")
        )
        yield from (
            Reference(name, item, is_user_reference) for name, item in value.keywords.items()
        )
        yield Reference("an argument", value.args, is_user_reference)
        children = [value.func]
    elif isinstance(value, staticmethod | classmethod | _LRU_CACHE_TYPE):
        children = [value.__wrapped__]
    elif isinstance(value, property):
        children = [value.fget]
    elif isinstance(value, dict) and _is_searchable_container(value):
        children = list(value.values())
    elif isinstance(value, list | tuple) and _is_searchable_container(value):
        children = list(value)
    elif not isinstance(value, ModuleType) and type(value).__dictoffset__:
        value_type = value if isinstance(value, type) else type(value)
        is_user_reference = _is_user_module(value_type.__module__)
        if is_user_reference or value_type.__module__.startswith("backtest_pipeline."):
            yield from (
                Reference(name, item, is_user_reference) for name, item in vars(value).items()
            )
            children = list(value_type.__mro__) if is_user_reference else []
        elif hasattr(value_type, "get_params") and value is not value_type:  # a pipeline, say
            yield from (Reference(name, item, False) for name, item in vars(value).items())
    yield from (Reference(reference.name, item, reference.is_user_reference) for item in children)


def _is_searchable_container(value: Any) -> bool:
    """A long container holds data and no code, unless it holds a table for each series."""
    if type(value).__module__ not in ("builtins", "collections"):  # Others may refuse iteration.
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value), None)
    return len(value) <= _MAX_ITEMS or isinstance(first, pd.DataFrame | pd.Series)


def _iter_function_references(function: FunctionType) -> Iterator[Reference]:
    code = function.__code__
    is_user_reference = is_user_file(code.co_filename)
    yield Reference(
        function.__name__, (function.__defaults__, function.__kwdefaults__), is_user_reference
    )
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != type(cell)():  # an empty cell raises when read
            yield Reference(name, cell.cell_contents, is_user_reference, cell=cell)
    if is_user_reference:
        # In `frame.sales`, `sales` is an attribute, even if a notebook has a variable of that name.
        names, variables = list_code_names(code), list_code_names(code, "_GLOBAL", "LOAD_NAME")
        if {"globals", "eval", "__globals__"} & {*names}:
            variables = names = (*names, *(name for name in function.__globals__ if name[0] != "_"))
        values = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
        modules = [m for m in values if isinstance(m, ModuleType) and _is_user_module(m.__name__)]
        for namespace, used_names in [
            (function.__globals__, variables),
            *((vars(m), names) for m in modules),
        ]:
            yield from (
                Reference(n, namespace[n], True, namespace) for n in used_names if n in namespace
            )


@functools.lru_cache(maxsize=4096)
def list_code_names(code: CodeType, *operations: str) -> tuple[str, ...]:
    """Return the names in `code` and nested code, filtered by any opcode suffixes `operations`."""
    names = code.co_names
    if operations:
        names = tuple(i.argval for i in dis.get_instructions(code) if i.opname.endswith(operations))
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (
        *names,
        *(name for constant in nested_code for name in list_code_names(constant, *operations)),
    )


def _is_user_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (file is not None and is_user_file(file))


def reset_captured_state(forecaster: Any) -> None:
    """Clear memoized results, advance random generators, and report SQLite queries as reads."""
    for reference in iter_references(forecaster):
        value, steps = reference.value, int.from_bytes(os.urandom(2))
        if isinstance(value, _LRU_CACHE_TYPE) and reference.is_user_reference:
            value.cache_clear()
        elif (
            isinstance(value, np.random.Generator | np.random.RandomState)
            and reference.is_user_reference
        ):
            value.random(steps)
        elif isinstance(value, random.Random) and reference.is_user_reference:
            value.randbytes(4 * steps)
        elif isinstance(value, sqlite3.Connection):
            file = value.execute("PRAGMA database_list").fetchone()[2]
            value.set_trace_callback(lambda _, file=file: sys.audit(QUERY_AUDIT_EVENT, file))  # type: ignore[misc]


def has_sqlite_connection(forecaster: Any) -> bool:
    return any(
        isinstance(reference.value, sqlite3.Connection) for reference in iter_references(forecaster)
    )


def find_filled_caches(forecaster: Any) -> list[str]:
    """Return the globals that were defined empty and no longer are, and dicts named like caches."""
    return [
        reference.name for reference in iter_references(forecaster) if _is_filled_cache(reference)
    ]


def _is_filled_cache(reference: Reference) -> bool:
    if not reference.is_user_reference or _is_empty(reference.value):
        return False
    if reference.namespace is not None and reference.name in _find_empty_globals(
        reference.namespace.get("__file__")
    ):
        return True
    return isinstance(reference.value, dict) and any(
        w in reference.name.lower() for w in ("cache", "memo")
    )


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list | set) and not value)


@functools.cache
def _find_empty_globals(file: str | None) -> set[str]:
    if file is None or not file.endswith(".py") or not Path(file).is_file():
        return set()
    return {
        ast.unparse(line.target if isinstance(line, ast.AnnAssign) else line.targets[0])
        for line in ast.parse(Path(file).read_bytes()).body
        if isinstance(line, ast.Assign | ast.AnnAssign)
        and line.value
        and ast.unparse(line.value) in _EMPTY_LITERALS
    }


def with_empty_caches(forecaster: Callable, names: Collection[str]) -> Callable:
    """Wrap `forecaster` to clear the caches `names` first.

    The wrapper raises `LookupError` unless the call refills them: what it does not refill is a
    registry or a setting.
    """

    def forecast_without_caches(sources: Any, origin: pd.Timestamp) -> Any:
        caches = [h for h in iter_references(forecaster) if h.name in names and _is_filled_cache(h)]
        for reference in caches:
            if isinstance(reference.value, dict | list | set):
                reference.value.clear()
            elif reference.namespace is not None:
                reference.namespace[reference.name] = None
        output = forecaster(sources, origin)
        if any(_is_empty(h.namespace[h.name] if h.namespace else h.value) for h in caches):
            raise LookupError("not a cache")
        return output

    return forecast_without_caches
