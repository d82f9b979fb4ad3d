"""Copy the user's modules into the mirror on demand: the import system is not redirected."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path
from typing import Any

from .mirror import Mirror
from .redirect import suspend_redirection


class UserModuleFinder:
    """An import hook that only prepares the mirror, and leaves the search to `PathFinder`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        with suspend_redirection() as mirror:
            for entry in list(path or sys.path) if mirror else ():
                with suppress(OSError, TypeError):
                    directory = os.path.abspath(entry)  # noqa: PTH100
                    if mirror and mirror.contains(directory):
                        _expose_module(mirror, directory, name.rpartition(".")[2])


def _expose_module(mirror: Mirror, directory: str, name: str) -> None:
    file_names = [name, f"{name}/__init__.py", *(name + suffix for suffix in all_suffixes())]
    for mirror_path in (Path(directory, file_name) for file_name in file_names):
        if Path(mirror.to_real_paths(mirror_path)).exists() and not mirror_path.exists():
            real_path = mirror.resolve(str(mirror_path))
            if real_path:
                mirror.expose(real_path)
                PathFinder.invalidate_caches()
