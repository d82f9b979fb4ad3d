"""Record the files that one call reads and writes, before each access."""

import os
import pickle
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from backtest_pipeline.runtime.dependencies import (
    get_input_state,
    get_journal_database,
    get_write_ahead_log,
    to_relative_path,
)
from backtest_pipeline.runtime.installation import is_installed

FileId = tuple[int, int]  # the device and the inode, which are the same for every link to a file

_UNDO_JOURNAL = "journal"  # in `backup_directory`; it survives a crashed or killed worker


class FileLog:
    """The file accesses of one call. With `backup_directory`, its writes can be rolled back.

    A cache written by one probe would hide a leak from the next, and a probe's output must not
    replace the real one.
    """

    def __init__(
        self, directory: Path, source_ids: frozenset[FileId], backup_directory: Path | None
    ) -> None:
        self.directory, self._source_ids, self._backup_directory = (
            directory,
            source_ids,
            backup_directory,
        )
        self.inputs: dict[str, str] = {}
        self.read: set[Path] = set()  # files that existed before the call
        self.sources_read: set[Path] = set()
        self.written: set[Path] = set()
        self.is_complete, self.may_conflict = True, False
        self.uses_hooks = False  # True without seccomp: native code and programs can write unseen
        self._start_time = time.time_ns()
        self.uses_working_directory = False
        self.programs: set[str] = set()
        self._created: set[Path] = set()  # resolved paths whose whole content the call wrote
        self._temporary: set[Path] = set()  # created under unique temporary names
        self._undo_actions: list[Callable[[], None]] = []
        self._backed_up: set[Path] = set()  # paths that `_undo_actions` restores
        # Files opened to read and write, such as databases: only a change shows a write.
        self._initial_states: dict[Path, list[tuple[int, int]]] = {}

    def add_event(self, kind: str, *arguments: Any) -> None:
        """Record one of `access_hooks.FILE_EVENTS`."""
        handlers: dict[str, Callable[..., None]] = {
            "open": self.record_open,
            "rename": self.record_rename,
            "remove": self.record_removal,
            "mkdir": self.record_mkdir,
        }
        handlers[kind](*arguments)

    def record_open(self, name: str, flags: int, mode: int = 0o666) -> None:
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        if is_read and get_file_id(name) in self._source_ids:
            self.sources_read.add(Path(name).resolve())
        if (path := self._to_user_path(name)) is None or path.is_dir():
            return
        exists, resolved = path.exists(), path.resolve()
        if is_read and exists and self._has_unrecorded_write(path):
            self.written.add(path)
            self._created.add(resolved)
            self.may_conflict = True
            return
        if is_read and (exists or not flags & os.O_CREAT) and (not exists or path.is_file()):
            self._record_input("file", path)
            self.read |= {path} if exists else set()
        if not flags & (os.O_WRONLY | os.O_RDWR) or not (exists or flags & os.O_CREAT):
            return
        if exists and is_read:
            self._initial_states.setdefault(path, _get_size_and_mtime(path))
        elif flags & os.O_APPEND:
            self.written.add(path)
            self._created |= set() if exists else {resolved}
        else:
            self._record_write(path, is_temporary=bool(flags & os.O_EXCL) and mode & 0o777 == 0o600)
            self._created |= {resolved} if flags & os.O_TRUNC or not exists else set()

    def record_rename(self, old: str, new: str) -> None:
        is_untracked = self._to_user_path(old) is None
        self.record_removal(old)
        if path := self._to_user_path(new):
            self._record_write(path)
            self._created |= {path.parent.resolve() / path.name} if is_untracked else set()
        if self._backup_directory and not is_untracked and Path(old).is_dir():
            self._add_undo(partial(_restore_directory, Path(new), Path(old)))
            self._backed_up.clear()  # The same names now stand for other files.

    def record_removal(self, name: str) -> None:
        if (path := self._to_user_path(name)) and path.is_file():
            self._record_write(path)

    def record_mkdir(self, name: str, mode: int) -> None:
        if (path := self._to_user_path(name)) and not path.exists():
            self._record_write(path, is_temporary=mode & 0o777 == 0o700)

    def record_stat(self, name: str) -> None:
        if (path := self._to_user_path(name)) and not self.directory.is_relative_to(path):
            self._record_input("path", path)

    def record_execution(self, name: str) -> None:
        self.programs.add(name)
        self.record_open(name, os.O_RDONLY)

    def find_modified_files(self) -> set[Path]:
        """Return the files opened read-write that changed. They are not rolled back."""
        return {
            path
            for path, initial_state in self._initial_states.items()
            if _get_size_and_mtime(path) != initial_state
        }

    def rollback_writes(self) -> None:
        assert self._backup_directory
        steps = []
        journal = self._backup_directory / _UNDO_JOURNAL
        with suppress(OSError, EOFError, pickle.UnpicklingError), journal.open("rb") as stream:
            while True:
                steps.append(pickle.load(stream))
        for undo in reversed(steps):
            with suppress(OSError):
                undo()

    def _add_undo(self, undo: Callable[[], None]) -> None:
        assert self._backup_directory
        self._undo_actions.append(undo)
        with (self._backup_directory / _UNDO_JOURNAL).open("ab") as stream:
            stream.write(pickle.dumps(undo))

    def _has_unrecorded_write(self, path: Path) -> bool:
        """Return whether native code or another program wrote `path` since the call began."""
        if (
            not self.uses_hooks
            or path in self.read
            or path in self.written
            or get_journal_database(path)
        ):
            return False
        return self._start_time <= path.stat().st_mtime_ns <= time.time_ns()

    def _to_user_path(self, name: str) -> Path | None:
        """Return `name` as a path, or None if it is not tracked.

        That is a library's file, a file that this call created, or the journal of an existing
        database, whose commits a rollback would lose.
        """
        # Resolving links comes last: it is slow, and an interpreter opens thousands of libraries.
        normalized = os.path.normpath(name)
        if is_installed(normalized) or is_installed(resolved := os.path.realpath(name)):
            return None
        path = Path(normalized)
        is_created = Path(resolved) in self._created or self._temporary & {path, *path.parents}
        return None if is_created or get_journal_database(path) in self.read else path

    def _record_input(self, kind: str, path: Path) -> None:
        name = f"{kind} {to_relative_path(path, self.directory)}"
        if name not in self.inputs and not get_journal_database(path):
            self.inputs[name] = get_input_state(name, self.directory)

    def _record_write(self, path: Path, is_temporary: bool = False) -> None:
        self.written.add(path)
        self.may_conflict |= not is_temporary
        self._temporary |= {path} if is_temporary else set()
        if (
            self._backup_directory
            and path not in self._backed_up
            and (path.is_file() or not path.exists())
        ):
            # The worker's forks share `_backup_directory`.
            name = f"{os.getpid()}-{len(self._undo_actions)}"
            backup = self._backup_directory / name if path.exists() else None
            if backup:
                copy_file(path, backup)
            self._add_undo(partial(_restore_file, path, backup))
            self._backed_up.add(path)


def copy_file(source: Path, destination: Path) -> None:
    """Copy the content and the times. `shutil.copy2` needs CopyFile2, which Wine 8 lacks."""
    shutil.copystat(source, shutil.copyfile(source, destination))


def _restore_file(path: Path, backup: Path | None) -> None:
    if backup:
        path.parent.mkdir(parents=True, exist_ok=True)
        copy_file(backup, path)
    elif path.is_dir():
        path.rmdir()
    else:
        path.unlink()


def _restore_directory(directory: Path, original_path: Path) -> None:
    if not original_path.exists():  # Otherwise the rename had failed.
        directory.rename(original_path)


def get_file_id(path: str | Path) -> FileId | None:
    try:
        status = Path(path).stat()
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino


def _get_size_and_mtime(path: Path) -> list[tuple[int, int]]:
    parts = (part.stat() for part in (path, get_write_ahead_log(path)) if part and part.is_file())
    return [(status.st_size, status.st_mtime_ns) for status in parts]
