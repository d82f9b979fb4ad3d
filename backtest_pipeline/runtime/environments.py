"""Python environments: the libraries of this one, and the interpreter that `python:` names."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.storage.store import compute_fingerprint

_MIN_PYTHON = (3, 10)
_QUERY_TIMEOUT = 60  # seconds
# In a venv or a conda environment on Unix, a venv on Windows, and a conda environment on Windows.
_INTERPRETER_PATHS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
_LIBRARY_DIRECTORIES = ("lib", "lib64", "Lib", "Library", "DLLs", "share", "bin", "Scripts", "ssl")
# These configure the pipeline's interpreter, and would make another import its libraries.
_EXCLUDED_VARIABLES = {"PYTHONPATH", "PYTHONHOME", "__PYVENV_LAUNCHER__"}
# Valid in any version of Python, so that one that is too old is reported as such.
_QUERY = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json
found = {"version": sys.version, "version_info": sys.version_info[:2], "path": sys.path}
if sys.version_info >= (3, 4):
    from importlib.util import find_spec
    found["executable"], found["prefixes"] = sys.executable, [sys.prefix, sys.base_prefix]
    found["missing"] = [name for name in ("pandas", "pyarrow") if not find_spec(name)]
print("\\n" + json.dumps(found))
"""

_seen_by_this_process: set[str] = set()


@dataclass(frozen=True)
class EnvironmentDescription:
    executable: str
    version: str
    import_path: tuple[str, ...]
    library_directories: tuple[Path, ...]
    digest: str  # of `version` and the installed libraries

    def is_current(self) -> bool:
        """Return whether the libraries at `import_path` still match `digest`."""
        return self.digest == _hash_libraries(self.version, self.import_path)


class Environment:
    """An interpreter, or a directory that holds one. Nothing is run until `describe` is called."""

    def __init__(self, configured_path: str, study_directory: Path, location: str) -> None:
        self.configured_path, self._location = configured_path, location
        # Links are not resolved: a venv's interpreter is a link to one without its libraries.
        self._path = study_directory / os.path.expanduser(configured_path)  # noqa: PTH111
        self._description: EnvironmentDescription | None = None

    def describe(self) -> EnvironmentDescription:
        """Query the interpreter once. Raises `InputError` if it cannot run a model."""
        if self._description is None:
            self._description = self._query_interpreter()
        return self._description

    def create_error(self, problem: str) -> InputError:
        return InputError(f'{self._location}: python is "{self.configured_path}", {problem}')

    def _find_executable(self) -> str:
        path = self._path
        # One study file serves Unix and Windows, whichever layout it names.
        if not path.exists() and path.parent.name in ("bin", "Scripts") and path.stem == "python":
            path = path.parent.parent
        candidates = [path / name for name in _INTERPRETER_PATHS] if path.is_dir() else [path]
        if executable := next(filter(None, map(shutil.which, candidates)), None):
            return executable
        raise self.create_error(
            f"but there is no Python interpreter at {self._path}. Give an interpreter or an "
            "environment's directory, relative to the study file."
        )

    def _query_interpreter(self) -> EnvironmentDescription:
        try:
            process = subprocess.run(
                [self._find_executable(), "-c", _QUERY],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=build_child_variables(),
                timeout=_QUERY_TIMEOUT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = describe_error(error) if isinstance(error, OSError) else "it timed out"
            raise self.create_error(f"which cannot be run ({cause}).") from None
        try:
            response = json.loads(process.stdout.splitlines()[-1])
            version_info = tuple(response["version_info"])
        except ValueError, LookupError, TypeError:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_line[:200] or f"exit status {process.returncode}"
            raise self.create_error(f"which is not a working Python ({cause}).") from None
        if version_info < _MIN_PYTHON:
            actual, required = (".".join(map(str, each)) for each in (version_info, _MIN_PYTHON))
            raise self.create_error(f"which is Python {actual}. Use {required} or later.")
        if missing := response["missing"]:
            raise self.create_error(
                f"which has no {' and no '.join(missing)}. "
                f"Run: {response['executable']} -m pip install {' '.join(missing)}"
            )
        return EnvironmentDescription(
            response["executable"],
            response["version"],
            tuple(response["path"]),
            tuple(_list_library_directories(map(Path, response["prefixes"]))),
            _hash_libraries(response["version"], response["path"]),
        )


def _list_library_directories(prefixes: Iterable[Path]) -> list[Path]:
    """Return subdirectories only, since after `python -m venv .` a prefix holds user data too.

    The system's directories are left out, since `is_installed` has finer rules for them.
    """
    return [
        prefix / name
        for prefix in prefixes
        if prefix not in (Path("/usr"), Path("/usr/local"))
        for name in (*_LIBRARY_DIRECTORIES, "pyvenv.cfg")
    ]


def is_environment_directory(directory: Path) -> bool:
    return (directory / "pyvenv.cfg").is_file() or (directory / "conda-meta").is_dir()


def build_child_variables() -> dict[str, str]:
    """Return the environment variables for another interpreter.

    The hash seed is fixed, or the order of a set would differ between the runs of one audit.
    """
    inherited = {k: v for k, v in os.environ.items() if k not in _EXCLUDED_VARIABLES}
    return {"PYTHONHASHSEED": "0"} | inherited


def hash_installed_libraries() -> str:
    """Return a digest of all libraries, since one may use another that it does not declare.

    A process that has seen an upgrade may hold either version, and so matches no other process.
    """
    _seen_by_this_process.add(_hash_libraries(sys.version, sys.path))
    return compute_fingerprint(sorted(_seen_by_this_process))


def _hash_libraries(python_version: str, import_path: Iterable[str]) -> str:
    installed = distributions(path=[entry for entry in import_path if entry.endswith("-packages")])
    contents = (
        f"{each.read_text('RECORD')} {each.read_text('METADATA') or each.read_text('PKG-INFO')}"
        for each in installed
    )
    digests = sorted({hashlib.sha256(text.encode()).hexdigest() for text in contents})
    return compute_fingerprint(python_version, digests)
