"""Redirect the paths in commands and string literals, whichever program or library gets them."""

from __future__ import annotations

import ast
import glob
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Callable

from .mirror import Mirror
from .paths import build_prefixes, is_within

_TOKEN = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|((?:\\ |[^\s"'<>|;&=(),`])+)""")
_MAX_PATH_LENGTH = 1024
_MAX_LITERAL_FILE_BYTES = 2**28  # a larger file is not copied merely because a literal names it
_SYSTEM_PREFIXES = build_prefixes(
    filter(None, map(os.environ.get, ("SYSTEMROOT", "PROGRAMFILES")))
    if os.name == "nt"
    else ("/bin", "/sbin", "/lib", "/usr/lib", "/usr/share", "/etc", "/System", "/Library")
)


def rewrite_command(command: str, mirror: Mirror, working_directory: str) -> str:
    """Return a shell command or one argument, with each absolute path replaced by its copy."""

    def rewrite_path(token: str) -> str | None:
        path = Path(os.path.expandvars(token)).expanduser()
        full_path = Path(working_directory, path)
        if _is_executable_path(path):  # its libraries are beside the real file
            return None if full_path.exists() else _find_real_executable(full_path, mirror)
        real_path = mirror.resolve(str(full_path))
        if real_path is None or len(real_path.parts) < 3 or is_within(real_path, _SYSTEM_PREFIXES):
            return None
        if not mirror.locate(real_path.parent).is_dir():
            return None
        if glob.has_magic(real_path.name):
            mirror.copy_small_files(real_path.parent)
        copy = (mirror.copy_small_files if real_path.is_dir() else mirror.copy)(real_path)
        return str(copy) if path.is_absolute() else None

    return _rewrite_tokens(command, rewrite_path)


def rewrite_literals(tree: ast.AST, mirror: Mirror, data_directories: set[Path]) -> None:
    """Replace absolute paths of files and `data_directories` in the string literals of `tree`.

    A file that a literal names by a relative path is made readable in the mirror.
    """

    def rewrite_path(token: str) -> str | None:
        path = Path(token)
        real_path = mirror.resolve(token)
        if real_path is None or _is_executable_path(path) or is_within(real_path, _SYSTEM_PREFIXES):
            return None
        if path.is_absolute() and real_path in data_directories and len(real_path.parts) > 1:
            return str(mirror.copy_small_files(real_path))
        if not real_path.is_file():
            return None
        if mirror.locate(real_path).stat().st_size > _MAX_LITERAL_FILE_BYTES:
            mirror_path = mirror.locate(real_path)
        else:
            mirror_path = mirror.expose(real_path)
        return str(mirror_path) if path.is_absolute() else None

    suffixes: set[ast.AST] = set()  # "/data/sales.csv" in `root + "/data/sales.csv"`
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            suffixes.update(node.values[1:])
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            suffixes.add(node.right)
        elif isinstance(node, ast.Constant) and node not in suffixes:
            value = node.value
            if isinstance(value, str) and re.search(r"[/\\]|\.[A-Za-z]", value):
                node.value = _rewrite_tokens(value, rewrite_path)


def _rewrite_tokens(text: str, rewrite_path: Callable[[str], str | None]) -> str:
    """Apply `rewrite_path` to the whole of `text`, or else to each word and quoted string."""

    def try_rewrite(token: str) -> str | None:
        if not token.strip() or len(token) > _MAX_PATH_LENGTH or "://" in token:
            return None
        with suppress(OSError, ValueError, RuntimeError):  # not a valid path
            path = rewrite_path(token)
            if path is None:
                return None
            if token.endswith(("/", os.sep)):
                path += os.sep
            # Forward slashes need no escaping where `token` is part of source code.
            return path.replace(os.sep, "/") if "/" in token or "\\\\" in token[1:] else path
        return None

    def rewrite_match(match: re.Match) -> str:
        if match[3] is None:
            return match[0][0] + _rewrite_tokens(match[0][1:-1], rewrite_path) + match[0][-1]
        path = try_rewrite(match[3].replace("\\ ", " "))
        return match[0] if path is None else f'"{path}"' if " " in path else path

    has_arguments = re.search(r"""\s[-/"'<>|]|[;<>|]""", text)
    return (None if has_arguments else try_rewrite(text)) or _TOKEN.sub(rewrite_match, text)


def _is_executable_path(path: Path) -> bool:
    is_in_bin = path.parent.name in ("bin", "sbin", "Scripts") and path.suffix != ".py"
    return is_in_bin or path.suffix.lower() in (".exe", ".dll", ".so", ".dylib")


def _find_real_executable(path: Path, mirror: Mirror) -> str | None:
    real_path = Path(mirror.to_real_paths(os.path.normpath(path)))
    return str(real_path) if real_path.is_file() else None
