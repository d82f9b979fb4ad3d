"""A script or notebook, as cells of plain Python."""

import os
import re
import shlex
import tokenize
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from backtest_pipeline.errors import InputError, describe_error

# Cell magics whose body is Python.
_WRAPPERS = ("%%time", "%%timeit", "%%capture", "%%prun", "%%memit")
_MAGIC = re.compile(
    r"(?P<indent>\s*)(?:(?P<name>\w+)\s*=\s*)?"
    r"(?P<magic>[%!?].*|(?:pip|conda|cd|ls|mkdir|cat) .*|[\w.]+\?\??\s*)$"
)

# Returns the line of a cell's first syntax error in the script's Python, or None.
SyntaxChecker = Callable[[str], int | None]


@dataclass(frozen=True)
class Program:
    file: Path  # absolute, and free of links
    working_directory: Path
    cells: tuple[tuple[int | None, str], ...]  # a script is one cell with no number
    arguments: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # shell commands, and magics that may have mattered


def read_program(command: str, find_error_line: SyntaxChecker) -> Program:
    """Read `command`, a file name with optional arguments. A notebook runs in its own directory."""
    try:
        name, *arguments = [command] if Path(command).exists() else _split_command(command)
    except ValueError, OSError:
        name, arguments = command, []
    file = Path(name).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"There is no script {command}. Name a .py file or a notebook.")
    if file.suffix == ".ipynb":
        return _read_notebook(file, name, find_error_line)
    try:
        with tokenize.open(file) as stream:
            return Program(file, Path.cwd().resolve(), ((None, stream.read()),), tuple(arguments))
    except (SyntaxError, UnicodeError, OSError) as error:
        raise InputError(f"{name} cannot be read as Python ({describe_error(error)}).") from None


def _split_command(command: str) -> list[str]:
    """On Windows a backslash separates paths, and escapes nothing."""
    return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)


def _read_notebook(file: Path, name: str, find_error_line: SyntaxChecker) -> Program:
    import nbformat

    try:
        with warnings.catch_warnings(action="ignore"):
            notebook = nbformat.reads(file.read_text("utf-8-sig"), as_version=4)
    except Exception as error:  # nbformat has several for a damaged file
        raise InputError(
            f"{name} is not a notebook ({describe_error(error):.120}). Save it again."
        ) from None
    language = notebook.metadata.get("kernelspec", {}).get("language", "python")
    if not language.lower().startswith("python"):
        raise InputError(f"{name} is a notebook in {language}. Only Python can be audited.")
    skipped: list[str] = []
    cells = tuple(
        (number, _convert_cell(cell.source, skipped, find_error_line))
        for number, cell in enumerate(notebook.cells, 1)
        if cell.cell_type == "code"
    )
    return Program(file, file.parent, cells, skipped=tuple(skipped))


def _convert_cell(source: str, skipped: list[str], find_error_line: SyntaxChecker) -> str:
    """Return `source` as Python with the same line numbers. Only invalid lines count as magics."""
    lines = source.split("\n")
    first = next((n for n, line in enumerate(lines) if line.strip()), 0)
    if lines[first].startswith("%%"):
        if lines[first].split()[0] not in _WRAPPERS:
            skipped.append(lines[first])
            return ""
        lines[first] = ""
    while error_line := find_error_line("\n".join(lines)):
        index = min(error_line, len(lines)) - 1
        if not (match := _MAGIC.match(lines[index])):
            break
        python = _convert_line_magic(match["magic"], skipped)
        assignment = f"{match['name']} = " if match["name"] else ""
        lines[index] = f"{match['indent']}{assignment}{python}"
        is_continued = match["magic"].endswith("\\")
        while is_continued and (index := index + 1) < len(lines):
            is_continued, lines[index] = lines[index].endswith("\\"), ""
    return "\n".join(lines)


def _convert_line_magic(line: str, skipped: list[str]) -> str:
    magic, _, rest = line.removeprefix("%").partition(" ")
    rest = rest.strip()
    if magic == "time":
        return rest
    if magic == "cd":
        directory = rest.strip("\"'")
        return f"__import__('os').chdir({directory!r})"
    if magic == "run" and rest.endswith(".py"):
        file = rest.split()[-1]
        return f"globals().update(__import__('runpy').run_path({file!r}, globals(), '__main__'))"
    if line.startswith("!") or magic in ("run", "env"):
        skipped.append(line)
    return "[]"
