"""Redirect the standard library's file functions to the mirror."""

from __future__ import annotations

import functools
import io
import os
import shutil
import sys
import threading
from contextlib import contextmanager
from types import BuiltinFunctionType
from typing import Any, Callable, Iterator

from .mirror import Mirror

# For functions of `os`, the mirror operation on each leading path argument.
_OS_OPERATIONS = {
    "stat access listxattr getxattr statvfs": ("stat",),
    "lstat readlink": ("lstat",),
    "chdir": ("chdir",),
    "chmod chown chflags utime truncate setxattr removexattr": ("write",),
    "mkdir mkfifo": ("create",),
    "rmdir": ("rmdir",),
    "remove unlink": ("delete",),
    "rename replace": ("move", "move"),
    "link": ("write", "create"),
    "symlink": (None, "create"),
}
_PATH_KEYWORD_INDEXES = {"file": 0, "path": 0, "src": 0, "dst": 1}
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_mirror: Mirror | None = None
_thread_state = threading.local()


def set_mirror(mirror: Mirror | None) -> None:
    global _mirror
    _mirror = mirror


@contextmanager
def suspend_redirection() -> Iterator[Mirror | None]:
    """Yield the mirror, or None if there is none or this thread has already suspended it."""
    if _mirror is None or getattr(_thread_state, "is_suspended", False):
        yield None
        return
    _thread_state.is_suspended = True
    try:
        yield _mirror
    finally:
        _thread_state.is_suspended = False


def redirect_path(path: Any, operation: str | None) -> Any:
    """Return the path to use for `operation`. A URL or a file descriptor is returned as is."""
    if operation is None or not isinstance(path, (str, bytes, os.PathLike)):
        return path
    with suspend_redirection() as mirror:
        text = os.fsdecode(path)
        if mirror is None or not text or "://" in text or "\0" in text:
            return path
        redirected = mirror.redirect(text, operation)
    if redirected == text:
        return path
    return os.fsencode(redirected) if isinstance(path, bytes) else redirected


def install_hooks() -> None:
    hooks: list[_Hook] = [
        _PathHook(io.open, _get_mode_operations),
        _PathHook(os.open, _get_flag_operations),
        _PathHook(shutil.rmtree, ("delete",)),
        _ListdirHook(os.listdir),
        _ScandirHook(os.scandir),
    ]
    for names, operations in _OS_OPERATIONS.items():
        functions = filter(None, map(vars(os).get, names.split()))  # each platform lacks some
        hooks += [_PathHook(function, operations) for function in functions]
    # On Windows these are native functions that call neither `os.stat` nor `open`.
    for name in ("exists", "isfile", "isdir", "lexists", "islink"):
        if isinstance(getattr(os.path, name), BuiltinFunctionType):
            operation = "lstat" if name in ("lexists", "islink") else "stat"
            hooks.append(_PathHook(getattr(os.path, name), (operation,)))
    copy_file = getattr(sys.modules.get("_winapi"), "CopyFile2", None)
    if copy_file:
        hooks.append(_PathHook(copy_file, ("read", "overwrite")))
    _replace_references({id(hook.function): hook for hook in hooks})


def _replace_references(hooks: dict[int, _Hook]) -> None:
    """Replace each function in every imported module, since some keep their own reference."""
    for name, module in list(sys.modules.items()):
        if name in ("posix", "nt", "_io"):  # the import system uses these
            continue
        namespaces: list[Any] = [module]
        if name.split(".")[0] in ("pathlib", "glob"):
            namespaces += [value for value in vars(module).values() if isinstance(value, type)]
        for namespace in namespaces:
            for attribute, value in list(getattr(namespace, "__dict__", {}).items()):
                function = value.__func__ if type(value) is staticmethod else value
                if id(function) in hooks:
                    setattr(namespace, attribute, hooks[id(function)])


class _Hook:
    """A callable object, so that like a built-in function it never binds as a method."""

    def __init__(self, function: Callable) -> None:
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self.function = function


class _PathHook(_Hook):
    def __init__(self, function: Callable, operations: tuple | Callable[..., tuple]) -> None:
        super().__init__(function)
        self._operations = operations

    def __call__(self, *args: Any, **options: Any) -> Any:
        if any(name.endswith("dir_fd") and value is not None for name, value in options.items()):
            return self.function(*args, **options)
        operations = self._operations
        if callable(operations):
            operations = operations(*args, **options)
        for name in _PATH_KEYWORD_INDEXES.keys() & options.keys():
            options[name] = redirect_path(options[name], operations[_PATH_KEYWORD_INDEXES[name]])
        paths = list(map(redirect_path, args, operations))
        return self.function(*paths, *args[len(paths) :], **options)


def _get_mode_operations(file: Any = None, mode: str = "r", *_: Any, **__: Any) -> tuple[str]:
    return ("overwrite" if "w" in mode else "write" if set(mode) & set("ax+") else "read",)


def _get_flag_operations(path: Any = None, flags: int = 0, *_: Any, **__: Any) -> tuple[str]:
    return ("write" if flags & WRITE_FLAGS else "read",)


def _list_entries(path: Any) -> list[_DirectoryEntry] | None:
    """Return the merged entries of the directory `path`, or None if it is not mirrored."""
    with suspend_redirection() as mirror:
        if mirror is None or isinstance(path, int):
            return None
        path = "." if path is None else os.fspath(path)
        directory = mirror.resolve(os.fsdecode(path)) if path else None
        if directory is None:
            return None
        entries = mirror.list_entries(directory)
    return [_DirectoryEntry(path, entries[name]) for name in sorted(entries)]


class _ListdirHook(_Hook):
    def __call__(self, path: Any = None) -> list:
        entries = _list_entries(path)
        return self.function(path) if entries is None else [entry.name for entry in entries]


class _ScandirHook(_Hook):
    def __call__(self, path: Any = None) -> Any:
        entries = _list_entries(path)
        return self.function(path) if entries is None else _ScandirIterator(entries)


class _DirectoryEntry:
    """An `os.DirEntry` whose `path` starts with the `directory` that the caller passed."""

    def __init__(self, directory: Any, entry: os.DirEntry) -> None:
        self._entry = entry
        self.name = os.fsencode(entry.name) if isinstance(directory, bytes) else entry.name
        self.path = os.path.join(directory, self.name)  # noqa: PTH118

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _ScandirIterator:
    def __init__(self, entries: list[_DirectoryEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _ScandirIterator:
        return self

    def __next__(self) -> _DirectoryEntry:
        return next(self._entries)

    def __enter__(self) -> _ScandirIterator:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
