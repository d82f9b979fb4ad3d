"""Python-level hooks that report the files, programs and environment variables that code uses.

This module also runs in a model's own interpreter, so it imports only the standard library and
supports Python 3.10. The hooks cannot be removed. Each calls `on_event(kind, *arguments)` before
the access happens, with absolute paths:

| kind | arguments |
|---|---|
| `open` | path, `os.open` flags, permission bits |
| `rename` | old path, new path |
| `remove` | path |
| `mkdir` | path, permission bits |
| `list` | directory |
| `use` | path of an open database or a program's argument: read, unless the call writes it |
| `execute` | name of the program |
| `variable` | name, or "*" for all; the source file that read it |
"""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import unquote

FILE_EVENTS = ("open", "rename", "remove", "mkdir")
QUERY_AUDIT_EVENT = "backtest_pipeline.query"

_READ = os.O_RDONLY
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_READ_OR_WRITE = os.O_RDWR  # Only a change to the file shows which it was.
_DUCKDB_READERS = "read_.*|from_(csv_auto|parquet)"
_DUCKDB_QUERIES = "sql|query|execute(many)?|from_query"
# Native code raises no audit event, so its entry points are wrapped.
# By module: the class ("" for the module itself), a pattern of function names, and the flags.
_NATIVE_ENTRY_POINTS = {
    # pandas opens these files with `pyarrow.OSFile`, a native class that cannot be wrapped.
    "pandas": [
        ("", "read_(feather|orc)", _READ),
        ("DataFrame", "to_(parquet|feather|orc)", _WRITE),
    ],
    "pyarrow": [("", "memory_map|input_stream", _READ)],
    "pyarrow.csv": [("", "(read|open)_csv", _READ), ("", "write_csv", _WRITE)],
    "pyarrow.json": [("", "(read|open)_json", _READ)],
    "pyarrow.ipc": [("", "open_(file|stream)", _READ), ("", "new_(file|stream)", _WRITE)],
    "pyarrow.feather": [("", "read_.*", _READ), ("", "write_feather", _WRITE)],
    "pyarrow.orc": [("", "read_table", _READ)],
    "pyarrow.dataset": [("", "dataset", _READ)],
    "pyarrow.parquet": [
        ("ParquetFile", "__init__", _READ),
        ("ParquetDataset", "__init__", _READ),
        ("ParquetWriter", "__init__", _WRITE),
    ],
    "polars": [
        ("", "(read|scan)_(?!database).*", _READ),
        ("DataFrame", "write_(?!database).*", _WRITE),
        ("LazyFrame", "sink_.*", _WRITE),
    ],
    "duckdb": [
        ("", _DUCKDB_READERS, _READ),
        ("", f"connect|{_DUCKDB_QUERIES}", _READ_OR_WRITE),
        ("DuckDBPyConnection", _DUCKDB_READERS, _READ),
        ("DuckDBPyConnection", _DUCKDB_QUERIES, _READ_OR_WRITE),
    ],
    "h5py": [("File", "__init__", _READ_OR_WRITE)],
    "tables": [("", "open_file", _READ_OR_WRITE)],
}
_PATH_KEYWORDS = re.compile(r"(input_|output_)?file\w*|path\w*|source|where|sink|dest|database")
_QUERY_KEYWORDS = ("query", "params", "parameters")
# The audit events that start a program, with the index of the command line in their arguments.
_COMMAND_LINE_INDEX = {
    "subprocess.Popen": 1,
    "os.system": 0,
    "os.exec": 1,
    "os.posix_spawn": 1,
    "os.spawn": 2,
    "_posixsubprocess.fork_exec": 1,
    "_winapi.CreateProcess": 0,
}
_TOKEN_PATTERNS = (r"'([^']+)'", r'"([^"]+)"', r"[^\s'\"<>|;&=()]+")
_SHELL_OUTPUT = re.compile(
    r"""(?<![>=-])>\s*("[^"]+"|'[^']+'|[\w~/\\:.-]+\.[A-Za-z]\w*)(?![\w(])"""
)
_SQL_OUTPUT = re.compile(r"\bTO\s+('[^']+\.[^']+')", re.IGNORECASE)

_thread_state = threading.local()


@contextmanager
def guard_event_handler() -> Iterator[None]:
    """Enclose the handling of an event, whose own accesses, such as a backup, are not reported."""
    _thread_state.is_reporting = True
    try:
        # An error raised by a hook would surface inside the user's code.
        with suppress(OSError, TypeError, ValueError):
            yield
    finally:
        _thread_state.is_reporting = False


def install_access_hooks(on_event: Callable[..., None], *, report_files: bool = True) -> None:
    """Report this process's accesses to `on_event`; `FILE_EVENTS` only with `report_files`."""

    def report(get_events: Callable[..., Iterator[tuple]], *arguments: Any) -> None:
        if getattr(_thread_state, "is_reporting", False):
            return
        with guard_event_handler():
            for event in get_events(*arguments):
                on_event(*event)

    def handle_audit_event(name: str, arguments: tuple) -> None:
        if name in ("os.listdir", "os.scandir"):
            report(_iter_listing_events, arguments[0], sys._getframe(1))
        elif name == QUERY_AUDIT_EVENT and arguments[0]:
            report(iter, [("use", arguments[0])])
        elif report_files and name in _COMMAND_LINE_INDEX:
            report(_iter_program_events, arguments[_COMMAND_LINE_INDEX[name]])
        elif report_files and name.startswith(("open", "os.", "sqlite3.connect")):
            report(_iter_file_events, name, arguments)

    class ReportingEnviron(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: Any) -> Any:
            report(iter, [("variable", os.fsdecode(name), _get_caller_file(sys._getframe(1)))])
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[Any]:
            report(iter, [("variable", "*", "")])
            return super().__iter__()

    os.environ.__class__ = getattr(os, "environb", os.environ).__class__ = ReportingEnviron
    sys.addaudithook(handle_audit_event)
    if report_files:
        _NativeEntryPointWrapper(functools.partial(report, _iter_native_events)).install()


def _get_caller_file(frame: FrameType) -> str:
    """Return the file of the first frame outside `os.getenv`, `Mapping.get` and `expandvars`."""
    wrapper_modules = ("os", "collections.abc", "posixpath", "ntpath")
    while frame.f_back and frame.f_globals.get("__name__") in wrapper_modules:
        if frame.f_code.co_name == "expanduser":  # HOME is the machine's setting, not the model's
            break
        frame = frame.f_back
    return frame.f_code.co_filename


def _make_absolute(path: Any) -> str:
    return str(Path(os.fsdecode(path)).absolute())


def _iter_listing_events(directory: Any, caller: FrameType) -> Iterator[tuple]:
    # Imports list every directory on `sys.path`.
    if not isinstance(directory, int) and "importlib" not in caller.f_code.co_filename:
        yield "list", _make_absolute(directory or ".")


def _iter_file_events(name: str, arguments: tuple) -> Iterator[tuple]:
    if name == "open" and arguments[0] != os.devnull:
        # `tempfile` calls `os.open`, whose event has no mode string and no permission bits.
        permissions = 0o600 if arguments[1] is None else 0o666
        yield "open", _make_absolute(arguments[0]), arguments[2], permissions
    elif name == "os.rename":
        yield "rename", _make_absolute(arguments[0]), _make_absolute(arguments[1])
    elif name == "os.remove" and arguments[-1] == -1:  # -1: not relative to a descriptor
        yield "remove", _make_absolute(arguments[0])
    elif name == "os.mkdir" and arguments[-1] == -1:
        yield "mkdir", _make_absolute(arguments[0]), arguments[1]
    elif name == "sqlite3.connect":
        path = unquote(os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0])
        if path != ":memory:":
            path = re.sub(r"^/+(?=[A-Za-z]:)", "", path)  # file:///C:/...
            yield "open", _make_absolute(path), os.O_RDWR | os.O_CREAT, 0o666


def _iter_program_events(command: Any) -> Iterator[tuple]:
    words = [os.fsdecode(w) for w in (command if isinstance(command, (list, tuple)) else [command])]
    program = words[0] if len(words) > 1 else re.split(r'"? ', words[0].lstrip('"'))[0]
    yield "execute", Path(program).name
    for word in words:
        for event in _iter_mentioned_file_events(word, _SHELL_OUTPUT):
            yield event if event[2] == _WRITE else ("use", event[1])


def _iter_mentioned_file_events(text: str, output_pattern: re.Pattern) -> Iterator[tuple]:
    """Yield `open` events for the existing files that a command line or SQL text names.

    A path that `output_pattern` matches is reported as written, so that a probe restores it.
    """
    outputs = [path.strip("'\"") for path in output_pattern.findall(text)]
    text = output_pattern.sub(" ", text)
    tokens = [token for pattern in _TOKEN_PATTERNS for token in re.findall(pattern, text)]
    for token in dict.fromkeys([text, *tokens]):
        # A bare `*` or `.` is SQL or an operator, and matches no particular file.
        for path in _expand_pattern(token) if re.search(r"\w", token) else ():
            if os.path.isfile(path):  # noqa: PTH113  (False for text that is no valid path)
                yield "open", _make_absolute(path), _READ_OR_WRITE, 0o666
    for path in outputs:
        yield "open", _make_absolute(os.path.expanduser(path)), _WRITE, 0o666  # noqa: PTH111


def _expand_pattern(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)  # noqa: PTH111
    return [path] if "*" not in path else glob.glob(path, recursive=True)  # noqa: PTH207


def _iter_native_events(flags: int, arguments: tuple, options: dict) -> Iterator[tuple]:
    values = [value for key, value in options.items() if _PATH_KEYWORDS.fullmatch(key)]
    if flags == _READ_OR_WRITE:
        values += [*arguments, *(options.get(key) for key in _QUERY_KEYWORDS)]
        for text in _iter_strings(values):
            yield from _iter_mentioned_file_events(text, _SQL_OUTPUT)
        return
    values += [value for value in arguments if isinstance(value, (str, os.PathLike, list))][:1]
    for path in (Path(match) for text in _iter_strings(values) for match in _expand_pattern(text)):
        for file in path.rglob("*") if flags == _READ and path.is_dir() else [path]:
            yield "open", _make_absolute(file), flags, 0o666


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, (str, os.PathLike)):
        yield os.fsdecode(value)
    elif isinstance(value, (list, tuple, dict)):
        # A long sequence holds a query's rows, not its paths.
        for item in list(value.values() if isinstance(value, dict) else value)[:1000]:
            yield from _iter_strings(item)


class _NativeEntryPointWrapper:
    """Wraps `_NATIVE_ENTRY_POINTS`, now for imported modules and later as a meta path finder."""

    def __init__(self, report_call: Callable[[int, tuple, dict], None]) -> None:
        self._report_call = report_call

    def install(self) -> None:
        wrappers = {}
        for name in _NATIVE_ENTRY_POINTS.keys() & sys.modules.keys():
            wrappers.update(self._wrap_module(name, sys.modules[name]))
        # Replace the aliases that `from pyarrow.csv import read_csv` has already made.
        for module in [each for each in sys.modules.copy().values() if type(each) is ModuleType]:
            namespace = vars(module)
            namespace.update(
                {k: wrappers[id(v)] for k, v in namespace.items() if id(v) in wrappers}
            )
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in _NATIVE_ENTRY_POINTS else None
        if spec is None or spec.loader is None:
            return None
        exec_module = spec.loader.exec_module

        def exec_and_wrap_module(module: ModuleType) -> None:
            exec_module(module)
            self._wrap_module(name, module)

        spec.loader.exec_module = exec_and_wrap_module
        return spec

    def _wrap_module(self, name: str, module: ModuleType) -> dict[int, Callable]:
        """Return the wrappers by the `id` of the function that each replaces."""
        wrappers = {}
        for class_name, pattern, flags in _NATIVE_ENTRY_POINTS[name]:
            owner = getattr(module, class_name, None) if class_name else module
            for function_name in filter(re.compile(pattern).fullmatch, dir(owner) if owner else ()):
                function = getattr(owner, function_name)
                wrappers[id(function)] = self._wrap_function(function, flags)
                setattr(owner, function_name, wrappers[id(function)])
        return wrappers

    def _wrap_function(self, function: Callable, flags: int) -> Callable:
        @functools.wraps(function)
        def call_function(*arguments: Any, **options: Any) -> Any:
            self._report_call(flags, arguments, options)
            # DuckDB looks up the frames that a query names among its caller's variables.
            caller = sys._getframe(1)
            call = functools.partial(function, *arguments, **options)
            return eval("_call()", caller.f_globals, {**caller.f_locals, "_call": call})

        return call_function
