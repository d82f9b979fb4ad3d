"""Path comparison for POSIX and Windows."""

from __future__ import annotations

import os
import site
import sysconfig
from functools import lru_cache
from pathlib import Path
from typing import Iterable


def build_prefixes(directories: Iterable[str | Path]) -> tuple[str, ...]:
    """Return the `prefixes` argument of `is_within` for `directories`."""
    return tuple(
        {
            os.path.normcase(spelling).rstrip(os.sep) + os.sep
            for directory in directories
            for spelling in (directory, os.path.realpath(directory))
        }
    )


def is_within(path: str | Path, prefixes: tuple[str, ...]) -> bool:
    return (os.path.normcase(path) + os.sep).startswith(prefixes)


INSTALLED = build_prefixes(
    [
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    ]
)


@lru_cache(maxsize=None)
def is_user_code(file: str) -> bool:
    is_library = is_within(file, INSTALLED) or f"-packages{os.sep}" in file
    return Path(file).is_absolute() and not is_library
