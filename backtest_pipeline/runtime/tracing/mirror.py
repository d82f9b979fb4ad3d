"""A temporary copy of selected user files, at the same paths under another root."""

import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from backtest_pipeline.runtime.environments import is_environment_directory
from backtest_pipeline.runtime.tracing.file_log import copy_file

_MAX_LISTED_PATHS = 2000
_MAX_COPIED_BYTES = 2**31


@dataclass(frozen=True)
class DirectoryMirror:
    root: Path

    def map_path(self, path: Path) -> Path:
        """Return where the absolute `path` lies in the mirror."""
        path = Path(os.path.normpath(path))
        return self.root / path.relative_to(path.anchor)


@contextmanager
def create_mirror(paths: Iterable[Path]) -> Iterator[DirectoryMirror]:
    """Copy the files among `paths`, up to `_MAX_COPIED_BYTES`, and create the directories."""
    with tempfile.TemporaryDirectory(prefix="mirror-", ignore_cleanup_errors=True) as root:
        mirror, byte_budget = DirectoryMirror(Path(root).resolve()), _MAX_COPIED_BYTES
        for path in dict.fromkeys(paths):
            copy = mirror.map_path(path)
            with suppress(OSError):  # The code could not have read it either.
                if path.is_dir():
                    copy.mkdir(parents=True, exist_ok=True)
                elif path.is_file() and (size := path.stat().st_size) <= byte_budget:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy_file(path, copy)
                    byte_budget -= size
        yield mirror


def list_project_paths(directories: Iterable[Path]) -> list[Path]:
    """Return the nearest files and directories under `directories`, without environments."""
    return list(islice(_walk_breadth_first(directories), _MAX_LISTED_PATHS))


def _walk_breadth_first(directories: Iterable[Path]) -> Iterator[Path]:
    queue = deque(dict.fromkeys(directories))
    visited = set[Path]()
    while queue:
        directory = queue.popleft()
        with suppress(OSError):
            if directory.resolve() in visited:
                continue
            visited.add(directory.resolve())
            for path in sorted(directory.iterdir()):
                if not path.is_dir():
                    yield path
                elif not _is_tool_directory(path):
                    yield path
                    queue.append(path)


def _is_tool_directory(directory: Path) -> bool:
    if directory.name in (".git", "__pycache__", "node_modules"):
        return True
    return is_environment_directory(directory)
