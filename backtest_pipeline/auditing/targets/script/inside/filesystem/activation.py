"""Create a run's mirror, and attach processes to it."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path

from . import redirect, subprocesses, write_guard
from .imports import UserModuleFinder
from .mirror import Mirror
from .native import NativeLibraryFinder
from .paths import build_prefixes, is_within


def install_hooks() -> None:
    """Install all hooks. They have no effect until a mirror is active."""
    redirect.install_hooks()
    subprocesses.install_hooks()
    sys.meta_path[:0] = [UserModuleFinder(), NativeLibraryFinder()]
    sys.addaudithook(write_guard.reject_unredirected_write)


def create_mirror(run_directory: Path, job: dict) -> tuple[Mirror, bool]:
    """Build and activate the mirror for `job`. Return it, and whether Landlock is enforced."""
    working_directories = [Path(program["working_directory"]) for program in job["programs"]]
    user_paths = [*working_directories, *job["data"]]
    device_directories = [] if os.name == "nt" else ["/dev"]  # C:\dev holds the user's files
    shared_directories = [
        directory
        for directory in (*device_directories, os.path.realpath(Path("~/.cache").expanduser()))
        if not any(is_within(path, build_prefixes([directory])) for path in user_paths)
    ]
    has_landlock = job["use_landlock"] and write_guard.enforce_landlock(
        [str(run_directory), *shared_directories]
    )
    settings = (str(run_directory), shared_directories, has_landlock)
    (run_directory / "mirror.json").write_bytes(json.dumps(settings).encode())
    mirror = Mirror(*settings)
    for real_path, replacement in job["data"].items():
        mirror.replace_file(Path(real_path), replacement)
    for output_file in job["output_files"]:
        mirror.replace_file(Path(output_file), None)
    for directory in working_directories:
        mirror.copy_small_files(directory)
    for program in job["programs"]:
        mirror.copy(Path(program["file"]))
    (run_directory / "temp").mkdir()
    tempfile.tempdir = str(run_directory / "temp")
    for name in ("TMPDIR", "TEMP", "TMP", "JOBLIB_TEMP_FOLDER"):
        os.environ[name] = tempfile.tempdir
    os.environ[subprocesses.RUN_DIRECTORY_VARIABLE] = str(run_directory)
    subprocesses.add_startup_variables(os.environ)
    sys.dont_write_bytecode = True
    redirect.set_mirror(mirror)
    return mirror, has_landlock


def attach_subprocess() -> None:
    """Activate the mirror of the run that started this process."""
    settings_file = Path(os.environ[subprocesses.RUN_DIRECTORY_VARIABLE], "mirror.json")
    mirror = Mirror(*json.loads(settings_file.read_bytes()))
    install_hooks()
    redirect.set_mirror(mirror)
