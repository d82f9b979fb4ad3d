"""Resolve a file name, directory or glob to data files."""

import glob
import os
import re
from pathlib import Path

from backtest_pipeline.errors import InputError, suggest_closest

MAX_FILES = 50_000

_PARQUET_SUFFIXES = {".parquet", ".pq", ".parq"}
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_TABLE_SUFFIXES = _PARQUET_SUFFIXES | _WORKBOOK_SUFFIXES | {".csv", ".tsv", ".tab", ".psv", ".zip"}
_TEXT_SUFFIXES = {".txt", ".dat"}
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zip"}
_PART_FILE_PATTERN = re.compile(r"part[-_]?\w*\d|\d{5,}_\d")  # as Spark and Hive name them
_TRANSACTION_LOGS = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
}


def find_files(directory: Path, path: str) -> dict[str, Path]:
    """Return the files that `path` matches in `directory`, keyed by their names in messages."""
    full_path = directory / Path(path).expanduser()
    if not full_path.exists():
        full_path = directory / Path(path.replace("\\", "/")).expanduser()
    if full_path.is_file():
        return {full_path.name: full_path}
    root, matches = (
        next(ancestor for ancestor in (full_path, *full_path.parents) if ancestor.is_dir()),
        [full_path],
    )
    if not full_path.is_dir():
        pattern = str(Path(path.replace("\\", "/")).expanduser())
        glob_matches = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207
        matches = [directory / match for match in glob_matches]
        matches = [m for m in matches if not any(map(is_hidden, m.parts[len(root.parts) :]))]
    listed = sorted({f for m in matches for f in (_list_table_files(m) if m.is_dir() else [m])})
    files = sorted({file.resolve(): file for file in reversed(listed)}.values())
    if not files:
        if full_path.is_dir():
            raise FileNotFoundError(f'the folder "{path}" has no CSV, Excel or Parquet file.')
        sibling_names = [file.name for file in full_path.parent.glob("*")]
        hint = (
            suggest_closest(full_path.name, sibling_names) or f" Paths are relative to {directory}."
        )
        raise FileNotFoundError(f'there is no file "{path}".{hint}')
    if len(files) > MAX_FILES:
        raise InputError(f'"{path}" is past the limit of {MAX_FILES:,} files. Join some of them.')
    for parent in sorted(
        {ancestor for file in files for ancestor in file.parents if ancestor.is_relative_to(root)}
    ):
        _reject_uncommitted_data(parent)
    return {Path(os.path.relpath(file, root)).as_posix(): file for file in files}


def is_hidden(name: str) -> bool:
    """Return whether `name` is metadata of Spark, macOS or an open workbook. _day=1 is a
    partition.
    """
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def get_file_format(file: Path) -> str:
    inner_suffix = Path(file.stem).suffix if file.suffix.lower() in _COMPRESSED_SUFFIXES else ""
    return (inner_suffix or file.suffix).lower()


def is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"PAR1" or file.suffix.lower() in _PARQUET_SUFFIXES


def select_table_files(files: list[Path]) -> list[Path]:
    """Return the `files` with a table suffix or, only if there are none, the plain text files."""
    tables = [file for file in files if get_file_format(file) in _TABLE_SUFFIXES]
    return tables or [file for file in files if get_file_format(file) in _TEXT_SUFFIXES]


def _list_table_files(directory: Path) -> list[Path]:
    files, seen = [], set()
    for current_directory, subdirectories, names in os.walk(
        directory, onerror=_raise_error, followlinks=True
    ):
        if (
            resolved_path := Path(current_directory).resolve()
        ) in seen:  # symbolic links may form a cycle
            subdirectories.clear()
            continue
        seen.add(resolved_path)
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        files += [Path(current_directory, name) for name in names if not is_hidden(name)]
    for link in (file for file in files if not file.exists()):
        raise FileNotFoundError(f'the link "{link.name}" leads nowhere. Fix or remove it.')
    files = [file for file in files if file.is_file()]
    tables = set(select_table_files(files))
    # A text file whose name differs from a table's only in its digits is also a table.
    stems = {re.sub(r"\d", "0", file.stem) for file in tables if re.search(r"\d", file.stem)}
    table_stems = {file.with_suffix("") for file in tables}
    for file in set(files) - tables:
        if get_file_format(file) in _TEXT_SUFFIXES:
            is_similar = (
                re.sub(r"\d", "0", file.stem) in stems and file.with_suffix("") not in table_stems
            )
            tables |= {file} if is_similar else set()
        elif not file.suffix or get_file_format(file) in _COMPRESSED_SUFFIXES:
            tables |= {file} if _PART_FILE_PATTERN.match(file.name) or is_parquet(file) else set()
    return list(tables)


def _raise_error(error: OSError) -> None:
    raise error


def _reject_uncommitted_data(directory: Path) -> None:
    for log, kind in _TRANSACTION_LOGS.items():
        if any(directory.glob(log)):
            raise InputError(
                f'"{directory.name}" is a {kind} table, '
                "whose files also hold deleted and uncommitted "
                "rows. Export it as plain Parquet, or read it with a `query`."
            )
    has_temporary_files = any(file.is_file() for file in directory.glob("_temporary/**/*"))
    if has_temporary_files and not (directory / "_SUCCESS").exists():
        raise InputError(
            f'"{directory.name}" has parts in _temporary and no _SUCCESS: '
            "the job that writes it has "
            "not finished. Wait for it or, if the other parts are complete, remove _temporary."
        )
