"""Derive a call's `AccessLog` from the accesses that were recorded during it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from backtest_pipeline.auditing.isolation.source_copies import contains_source
from backtest_pipeline.auditing.probes.source_structure import SourceStructure
from backtest_pipeline.runtime.dependencies import (
    ABSENT,
    AccessLog,
    InputStates,
    get_input_state,
    to_relative_path,
)
from backtest_pipeline.runtime.installation import is_installed, is_user_file
from backtest_pipeline.runtime.tracing.data_files import is_data
from backtest_pipeline.runtime.tracing.file_log import FileId, FileLog

_UNWATCHED_NATIVE_CODE = (
    "Without Linux's seccomp, the audit misses a file that native code opens by its absolute "
    "path, unless that is passed to a reader function of Arrow, Polars, DuckDB, SQLite or HDF5."
)


@dataclass(frozen=True)
class FileAccessPolicy:
    """Where a model's code runs, and which data files it may read."""

    directory: Path = field(default_factory=Path.cwd)
    source_files: dict[FileId, Path] = field(default_factory=dict)
    allowed_paths: tuple[Path, ...] = ()  # `allow_files`; a source's file is never allowed
    sources: tuple[SourceStructure, ...] = ()
    runs_user_code: bool = True  # False for an estimator of a well-known library


@dataclass
class HookRecord:
    """What the Python hooks recorded during one call, apart from file events."""

    variables: set[str] = field(default_factory=set)  # "*" stands for all
    user_variables: set[str] = field(default_factory=set)  # read directly by the user's code
    listed_directories: set[str] = field(default_factory=set)
    used_files: set[str] = field(default_factory=set)  # of `use` events
    programs: set[str] = field(default_factory=set)
    module_files: dict[str, str] = field(default_factory=dict)  # by module name
    library_directories: set[Path] = field(default_factory=set)  # of a model's own interpreter

    def is_library_file(self, path: str | Path) -> bool:
        return any(map(Path(path).is_relative_to, self.library_directories))


def build_access_log(log: FileLog, record: HookRecord, policy: FileAccessPolicy) -> AccessLog:
    """Return the inputs, outputs and data files of the call that `log` and `record` describe."""
    directory = policy.directory
    code_files = {
        Path(file) for file in record.module_files.values() if file and is_user_file(file)
    }
    # A module that was loaded from bytecode did not open its source file.
    for path in [*record.used_files, *map(str, code_files)]:
        log.record_open(path, os.O_RDONLY)
    modified = log.find_modified_files()
    read = {path for path in log.read - code_files if not record.is_library_file(path)}
    data_files = _select_data_files(read, modified, policy) | log.sources_read
    written = frozenset(to_relative_path(path, directory) for path in log.written | modified)

    def is_input(name: str, state: str) -> bool:
        path = name.partition(" ")[2]
        # The absence of a file that the call then wrote did not affect the forecast.
        is_output = path in written and not (name.startswith("file") and state != ABSENT)
        return not (is_output or record.is_library_file(directory / path))

    inputs = {name: state for name, state in log.inputs.items() if is_input(name, state)}
    listed = (Path(each) for each in record.listed_directories if not is_installed(each))
    names = [
        f"folder {to_relative_path(path, directory)}" for path in listed if path not in log.written
    ]
    # Another program may read any variable.
    has_programs = record.programs or not all(map(record.is_library_file, log.programs))
    variables = {"*"} if has_programs or "*" in record.variables else record.variables
    user_variables = [f"variable {name}" for name in _find_user_variables(record, code_files)]
    names += [*(f"variable {name}" for name in variables), *user_variables]
    if log.uses_working_directory:
        names.append("working folder")
    inputs |= {name: get_input_state(name, directory) for name in names}
    model_inputs = frozenset(
        [*user_variables, *(name for name in inputs if _is_model_input(name, inputs[name]))]
    )
    return AccessLog(
        inputs | _make_paths_relative({name: inputs[name] for name in model_inputs}, directory),
        model_inputs,
        written,
        frozenset(to_relative_path(path, directory) for path in data_files),
        log.is_complete,
        log.may_conflict or bool(modified),
        _describe_unwatched(record) if policy.runs_user_code and log.uses_hooks else frozenset(),
    )


def _describe_unwatched(record: HookRecord) -> frozenset[str]:
    return frozenset([_UNWATCHED_NATIVE_CODE]) | {
        f'It starts the program "{program}". Without Linux\'s seccomp, the audit misses what that '
        "writes, and a file that it reads by an absolute path that is not on its command line."
        for program in record.programs
    }


def _select_data_files(read: set[Path], modified: set[Path], policy: FileAccessPolicy) -> set[Path]:
    """A modified database counts only if it holds a source: it may be an experiment log."""
    allowed = [path.resolve() for path in policy.allowed_paths]
    return {
        path.resolve()
        for path in read
        if not any(map(path.resolve().is_relative_to, allowed))
        and is_data(path)
        and (path not in modified or contains_source(path, policy.sources))
    }


def _make_paths_relative(inputs: InputStates, directory: Path) -> dict[str, str]:
    """Name the files near `directory` by relative paths, which a copy of the study would use."""
    files = {Path(n.removeprefix("file ")): s for n, s in inputs.items() if n.startswith("file ")}
    return {
        f"file {Path(os.path.relpath(file, directory)).as_posix()}": state
        for file, state in files.items()
        if file.is_absolute() and file.parts[:2] == directory.parts[:2]
    }


def _find_user_variables(record: HookRecord, code_files: set[Path]) -> set[str]:
    if "*" not in record.variables:
        return record.user_variables
    # A copy of the environment reads every variable, so only the source shows which are used.
    texts = (file.read_text("utf-8", "replace") for file in code_files if file.is_file())
    quoted = {name for text in texts for name in re.findall(r"""["'](\w+)["']""", text)}
    return {name for name in quoted if name in record.variables or (name.isupper() and name[2:])}


def _is_model_input(name: str, state: str) -> bool:
    """Return False for inputs that differ between machines, such as a cache under ~/.cache."""
    kind, _, location = name.partition(" ")
    path = Path(location)
    if path.is_absolute() or path.parts[:1] == ("..",):
        parts = path.parts if path.is_absolute() else path.parent.parts  # a project's .env counts
        is_hidden = any(part == "AppData" or (part[0] == "." and part != "..") for part in parts)
        return kind == "file" and state != ABSENT and not is_hidden
    return (
        kind == "file"
        or (kind == "path" and state == ABSENT)
        or (kind == "folder" and location != ".")
    )
