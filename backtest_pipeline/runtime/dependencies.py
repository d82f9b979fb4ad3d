"""The files and variables that user code read apart from its arguments, and their current state."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from backtest_pipeline.storage.store import compute_fingerprint

ABSENT = "absent"

# Each input's state, by a name such as "file weights/w.csv" or "variable UPLIFT".
InputStates = Mapping[str, str]

_WRITE_AHEAD_LOGS = ("-wal", ".wal")  # of SQLite and DuckDB
_JOURNALS = (*_WRITE_AHEAD_LOGS, "-shm", "-journal")
_LARGE_FILE_SIZE = 1 << 20  # bytes
_SHELL_VARIABLES = {"_", "OLDPWD", "PWD", "SHLVL", "COLUMNS", "LINES", "INVOCATION_ID"}


@dataclass(frozen=True)
class AccessLog:
    """What one or more calls of user code read and wrote."""

    inputs: InputStates = field(default_factory=dict)
    # The inputs that belong to the model, and not to a library or this machine.
    model_inputs: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()  # paths
    data_files: frozenset[str] = frozenset()  # data that no probe can perturb
    is_complete: bool = True  # False if an input cannot be checked again, as with a server
    may_conflict: bool = False  # concurrent calls could write to the same file
    unwatched: frozenset[str] = frozenset()  # a sentence for each kind of access that is not seen

    @classmethod
    def merge(cls, access_logs: Iterable[AccessLog]) -> AccessLog:
        parts = [part for part in access_logs if part is not EMPTY_ACCESS_LOG]
        if len(parts) < 2:
            return parts[0] if parts else EMPTY_ACCESS_LOG
        inputs = {name: state for part in parts for name, state in part.inputs.items()}
        is_consistent = all(part.inputs.items() <= inputs.items() for part in parts)
        return cls(
            inputs,
            frozenset().union(*(part.model_inputs for part in parts)),
            frozenset().union(*(part.written for part in parts)),
            frozenset().union(*(part.data_files for part in parts)),
            is_consistent and all(part.is_complete for part in parts),
            any(part.may_conflict for part in parts),
            frozenset().union(*(part.unwatched for part in parts)),
        )

    def to_json(self) -> dict[str, Any]:
        return {k: sorted(v) if isinstance(v, frozenset) else v for k, v in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> AccessLog:
        sets: Any = {k: frozenset(v) for k, v in stored.items() if isinstance(v, list)}
        access_log = cls(**stored | sets)
        return EMPTY_ACCESS_LOG if access_log == EMPTY_ACCESS_LOG else access_log


EMPTY_ACCESS_LOG = AccessLog()


def to_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory` if it lies there or in the enclosing repository."""
    if path.is_relative_to(directory):
        return path.relative_to(directory).as_posix()
    for root in directory.parents:
        if path.is_relative_to(root) and (root / ".git").exists():
            return Path(os.path.relpath(path, directory)).as_posix()
    return path.as_posix()


def find_changed_inputs(inputs: InputStates, directory: Path) -> list[str]:
    return [
        name
        for name, recorded_state in inputs.items()
        if get_input_state(name, directory) != recorded_state
    ]


def get_input_state(name: str, directory: Path) -> str:
    """Return the current state of the input `name`, such as a file's digest, or `ABSENT`."""
    kind, _, identifier = name.partition(" ")
    try:
        return _STATE_GETTERS[kind](directory, identifier)
    except OSError:
        return ABSENT


def get_journal_database(journal: Path) -> Path | None:
    """Return the database whose journal or write-ahead log is `journal`, or None."""
    names = (
        str(journal).removesuffix(suffix) for suffix in _JOURNALS if journal.name.endswith(suffix)
    )
    return next((Path(name) for name in names if Path(name).is_file()), None)


def get_write_ahead_log(database: Path) -> Path | None:
    """Return the non-empty write-ahead log of `database`, or None."""
    for log in (Path(f"{database}{suffix}") for suffix in _WRITE_AHEAD_LOGS):
        with suppress(OSError):
            if log.stat().st_size:
                return log
    return None


def hash_file(file: Path) -> str:
    """Return the SHA-256 of `file`. CRLF counts as LF in a small file, since Git may convert it."""
    status = file.stat()
    if status.st_size < _LARGE_FILE_SIZE:
        return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    # On Windows, `st_ctime` is the time of creation.
    times = status.st_mtime_ns, status.st_ctime_ns
    return _hash_large_file(file, status.st_ino, status.st_size, *times)


@lru_cache(maxsize=1024)
def _hash_large_file(file: Path, *_cache_key: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _get_file_state(file: Path) -> str:
    return "".join(hash_file(part)[:24] for part in (file, get_write_ahead_log(file)) if part)


def _get_path_state(path: Path) -> str:
    return (
        f"link to {path.readlink()}" if path.is_symlink() else "there" if path.exists() else ABSENT
    )


def _get_variable_state(name: str) -> str:
    if name == "*":
        return compute_fingerprint(
            {k: v for k, v in os.environ.items() if k not in _SHELL_VARIABLES}
        )
    return _hash_secret(name, os.environ[name]) if name in os.environ else ABSENT


@lru_cache(maxsize=1024)
def _hash_secret(name: str, value: str) -> str:
    """Return a slow hash: `value` may be a password, and the ledger is committed."""
    return hashlib.scrypt(os.fsencode(value), salt=os.fsencode(name), n=1 << 12, r=8, p=1).hex()[
        :24
    ]


_STATE_GETTERS: dict[str, Callable[[Path, str], str]] = {
    "file": lambda directory, path: _get_file_state(directory / path),
    "path": lambda directory, path: _get_path_state(directory / path),
    "folder": lambda directory, path: compute_fingerprint(
        sorted(p.name for p in (directory / path).iterdir())
    ),
    "variable": lambda _, name: _get_variable_state(name),
    "working": lambda *_: compute_fingerprint(Path.cwd()),  # "working folder"
}
