"""A copy-on-write overlay of the whole file system.

A path resolves to its copy in the mirror if there is one, and otherwise to the real file. All state
is on disk, so the processes of a run share it. Call the methods with redirection suspended.
"""

from __future__ import annotations

import errno
import glob
import hashlib
import os
import re
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

from .access_log import AccessLog
from .paths import INSTALLED, build_prefixes, is_within

# Limits on what is copied in advance, for native code that opens a relative path.
_MAX_ENTRY_COUNT, _MAX_TOTAL_BYTES, _MAX_FILE_BYTES = 400, 20 * 2**20, 2 * 2**20
_VIRTUAL_PREFIXES = ("\\\\.\\",) if os.name == "nt" else ("/proc/", "/sys/")
# These operations act on a symbolic link, and not on its target.
_ENTRY_OPERATIONS = ("lstat", "create", "move", "delete", "rmdir")


class Mirror:
    """`shared_directories` are not mirrored.

    With `link_entries`, each mirrored directory has a symbolic link to every entry that was not
    copied. That is safe only where the kernel rejects writes through those links.
    """

    def __init__(
        self, run_directory: str, shared_directories: list[str], link_entries: bool
    ) -> None:
        self.root = Path(run_directory, "files")
        self._markers = Path(run_directory, "detached")
        self._link_entries = link_entries
        self._root_prefixes = build_prefixes([self.root])
        self.writable_prefixes = (
            *build_prefixes([run_directory, *shared_directories]),
            *_VIRTUAL_PREFIXES,
        )
        self._excluded_prefixes = (*INSTALLED, *self.writable_prefixes)
        self._populated_directories: set[Path] = set()
        self._markers.mkdir(exist_ok=True)
        self.log = AccessLog(Path(run_directory, "access.log"))

    def to_mirror_path(self, real_path: str | Path) -> Path:
        path = Path(real_path)
        volume = path.drive.rstrip(":").replace("\\\\", "UNC\\")
        return self.root.joinpath(volume, *path.parts[1:])

    def to_real_paths(self, text: str | Path) -> str:
        """Return `text` with each mirror path in it replaced by the real path."""
        if os.name != "nt":
            return str(text).replace(str(self.root), "") or "/"
        # The separator is doubled in the repr of a path.
        root = r"[\\/]+".join(map(re.escape, str(self.root).split("\\")))
        return re.sub(
            rf"(?i){root}[\\/]+(?:UNC|([a-z]))(?:([\\/]+)|$)",
            lambda match: (f"{match[1]}:" if match[1] else "\\") + (match[2] or "\\"),
            str(text),
        )

    def contains(self, path: str | Path) -> bool:
        return is_within(path, self._root_prefixes)

    def resolve(self, path: str, follow_symlink: bool = True) -> Path | None:
        """Return the canonical real path of `path`, or None if it is not mirrored."""
        if os.name == "nt":
            path = re.sub(r"^\\\\\?\\(UNC)?", lambda match: "\\" if match[1] else "", path)
        absolute_path = os.path.abspath(path)  # noqa: PTH100
        if not self.contains(absolute_path) and is_within(absolute_path, self._excluded_prefixes):
            return None
        given_path = Path(path)
        if not follow_symlink and given_path.name not in ("", ".."):
            parent = self.resolve(str(given_path.parent))
            return parent and parent / given_path.name
        real_path = Path(self.to_real_paths(os.path.realpath(path)))
        if not self._is_detached(real_path):
            real_path = Path(os.path.realpath(real_path))
        is_excluded = is_within(real_path, self._excluded_prefixes)
        return None if is_excluded or not real_path.is_absolute() else real_path

    def redirect(self, path: str, operation: str) -> str:
        """Prepare the mirror for `operation` on `path`, and return the path to use instead."""
        real_path = self.resolve(path, operation not in _ENTRY_OPERATIONS)
        if real_path is None:
            return path
        if operation in ("stat", "lstat"):
            return str(self.locate(real_path))
        if operation == "chdir":
            return str(self.copy_small_files(real_path))
        if operation in ("read", "scan"):
            self.log.append("read", str(real_path))
            if operation == "scan":
                return str(self._prepare_scan(real_path))
            # A directory's descriptor allows writes relative to it.
            return str(self.copy(real_path) if real_path.is_dir() else self.locate(real_path))
        self.log.append("written", str(real_path))
        if operation == "rmdir" and self.list_entries(real_path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if operation == "move":
            self._copy_tree(real_path)
        mirror_path = self.copy(real_path, with_content=operation not in ("overwrite", "delete"))
        if operation in ("move", "delete", "rmdir"):
            self._detach(real_path)
        return str(mirror_path)

    def locate(self, real_path: Path) -> Path:
        """Return the path that has the current content of `real_path`."""
        is_overlaid = self._has_copy(real_path) or self._is_detached(real_path)
        return self.to_mirror_path(real_path) if is_overlaid else real_path

    def list_entries(self, directory: Path) -> dict[str, os.DirEntry]:
        """Return the entries of `directory` by name, merged from the real one and its copy."""
        location = self.locate(directory)
        with os.scandir(location) as iterator:
            entries = {entry.name: entry for entry in iterator}
        if location != directory and not self._is_detached(directory):
            with suppress(OSError), os.scandir(directory) as iterator:
                for entry in iterator:
                    is_copied = entry.name in entries and not entries[entry.name].is_symlink()
                    if not is_copied and not self._get_marker(Path(entry)).exists():
                        entries[entry.name] = entry
        return entries

    def copy(self, real_path: Path, with_content: bool = True) -> Path:
        """Return the writable copy of `real_path`. A directory is copied without its entries."""
        mirror_path = self.to_mirror_path(real_path)
        if self._has_copy(real_path):
            return mirror_path
        if real_path.parent != real_path:
            self.copy(real_path.parent)
        if mirror_path.is_symlink():
            if os.readlink(mirror_path) != str(real_path):
                return mirror_path
            mirror_path.unlink()
        elif self._is_detached(real_path):
            return mirror_path
        if real_path.is_dir():
            mirror_path.mkdir(parents=True, exist_ok=True)
            self._create_links(real_path)
        elif with_content and real_path.is_file():
            # Renamed into position, so that a concurrent process never reads a partial copy.
            partial_copy = self._markers / f"{os.getpid()}-{id(mirror_path)}"
            shutil.copyfile(real_path, partial_copy)
            _copy_modification_time(real_path, partial_copy)
            partial_copy.chmod(0o700)
            partial_copy.replace(mirror_path)
        elif real_path.exists():
            mirror_path.touch()
        return mirror_path

    def expose(self, real_path: Path) -> Path:
        """Return the mirror path of `real_path`, made readable without redirection."""
        mirror_path = self.copy(real_path.parent) / real_path.name
        return mirror_path if mirror_path.exists() else self.copy(real_path)

    def replace_file(self, real_path: Path, replacement: str | None) -> None:
        """Give `real_path` the content of `replacement`, or hide it if that is None."""
        mirror_path = self.copy(real_path, with_content=False)
        mirror_path.unlink(missing_ok=True)
        self._detach(real_path)
        if replacement:
            shutil.copyfile(replacement, mirror_path)
            _copy_modification_time(real_path, mirror_path)

    def copy_small_files(self, directory: Path) -> Path:
        """Copy the small files under `directory` breadth first, and return its mirror path."""
        queue = deque([] if directory in self._populated_directories else [directory])
        entry_count = byte_count = 0
        while queue and entry_count < _MAX_ENTRY_COUNT:
            current = queue.popleft()
            self._populated_directories.add(current)
            paths = []
            with suppress(OSError):
                paths = sorted(current.iterdir())[: _MAX_ENTRY_COUNT - entry_count]
            entry_count += len(paths)
            for path in paths:
                with suppress(OSError):  # an unreadable file is not copied
                    if path.is_symlink() or is_within(path, self._excluded_prefixes):
                        continue
                    size_limit = min(_MAX_FILE_BYTES, _MAX_TOTAL_BYTES - byte_count)
                    if path.is_dir() and not _is_tool_directory(path):
                        self.copy(path)
                        queue.append(path)
                    elif path.is_file() and path.stat().st_size < size_limit:
                        byte_count += self.copy(path).stat().st_size
        return self.copy(directory)

    def _prepare_scan(self, pattern: Path) -> Path:
        """Return a path under which native code finds all of a file, a directory or a glob."""
        base = next(p for p in (pattern, *pattern.parents) if not glob.has_magic(str(p)))
        if pattern.exists():
            base = pattern
        if self.locate(base) == base:
            return pattern
        is_glob = base != pattern
        for path in base.glob(str(pattern.relative_to(base))) if is_glob else [pattern]:
            self.expose(path)
            if not self._link_entries:
                self._copy_tree(path)
        return self.to_mirror_path(pattern)

    def _copy_tree(self, directory: Path) -> None:
        for path in directory.rglob("*") if directory.is_dir() else ():
            if not is_within(path, self._excluded_prefixes):
                self.copy(path)

    def _create_links(self, directory: Path) -> None:
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                link = self.to_mirror_path(entry.path)
                with suppress(OSError):  # creating a symbolic link is a privilege on Windows
                    if entry.is_symlink():  # must lead to the perturbed data, within the mirror
                        link.symlink_to(self.to_mirror_path(os.path.realpath(entry)))
                    elif self._link_entries:
                        link.symlink_to(entry.path)

    def _has_copy(self, real_path: Path) -> bool:
        mirror_path = str(self.to_mirror_path(real_path))
        return os.access(mirror_path, os.F_OK) and os.path.normcase(
            os.path.realpath(mirror_path)
        ) == os.path.normcase(mirror_path)

    def _detach(self, real_path: Path) -> None:
        """Stop resolving `real_path`, and all paths under it, to the real file system."""
        self._get_marker(real_path).touch()

    def _is_detached(self, real_path: Path) -> bool:
        return any(self._get_marker(path).exists() for path in (real_path, *real_path.parents))

    def _get_marker(self, real_path: Path) -> Path:
        return self._markers / hashlib.sha256(os.fsencode(os.path.normcase(real_path))).hexdigest()


def _copy_modification_time(source: Path, destination: Path) -> None:
    """A script may compare a file's modification time with that of a cache."""
    with suppress(OSError):
        os.utime(destination, ns=(source.stat().st_mtime_ns,) * 2)


def _is_tool_directory(directory: Path) -> bool:
    """Return whether `directory` is hidden, a cache or an environment."""
    if directory.name.startswith(".") or directory.name in ("node_modules", "__pycache__"):
        return True
    return any((directory / name).exists() for name in ("pyvenv.cfg", "conda-meta"))
