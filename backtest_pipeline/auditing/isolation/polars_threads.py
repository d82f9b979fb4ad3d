"""Avoid forking after Polars has started its threads, since such a fork deadlocks in Polars."""

import re
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.installation import get_module_file, is_user_file
from backtest_pipeline.runtime.tracing.captured_state import iter_references, list_code_names
from backtest_pipeline.runtime.workers.serialization import serialize_work
from backtest_pipeline.runtime.workers.start_method import can_fork, disable_forks

_POLARS_THREAD_NAME = re.compile(r"polars-\d|rayon|async-executor|tokio")
# Each run of an audit then takes seconds, so only these count.
_POLARS_LIBRARIES = {"polars", "prophet", "functime"}


def select_polars_safe_start_method(forecaster: Any) -> AbstractContextManager[None]:
    """Return a context in which workers are spawned, if `forecaster` would deadlock in a fork."""
    if not has_polars_threads():
        return nullcontext()
    if not _POLARS_LIBRARIES & {name.partition(".")[0] for name in find_used_modules(forecaster)}:
        return nullcontext()
    try:
        serialize_work(forecaster)
    except InputError as error:
        warn_of_deadlock(error)
        return nullcontext()
    return disable_forks()


def warn_of_deadlock(serialization_error: InputError) -> None:
    warnings.warn(
        f"{serialization_error} Until then, it will hang if it uses Polars.", stacklevel=3
    )


def has_polars_threads() -> bool:
    for name in Path("/proc/self/task").glob("*/comm") if "polars" in sys.modules else ():
        with suppress(OSError):  # The thread has ended.
            if _POLARS_THREAD_NAME.match(name.read_text(errors="replace")):
                return can_fork()
    return False


def find_used_modules(code: Any) -> set[str]:
    """Return the modules that `code` imports when called, and installed ones it references."""
    imported, referenced = set[str](), set[str]()
    for value in (reference.value for reference in iter_references(code)):
        definition = value if isinstance(value, type | FunctionType) else type(value)
        referenced.add(
            value.__name__ if isinstance(value, ModuleType) else definition.__module__ or ""
        )
        if isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
            imported.update(list_code_names(value.__code__, "IMPORT_NAME"))
    # `iter_references` has already searched the user's modules.
    return imported | {
        name for name in referenced if not is_user_file(get_module_file(sys.modules.get(name)))
    }
