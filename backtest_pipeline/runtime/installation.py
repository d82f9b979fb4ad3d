"""Classify files as the user's, or as part of Python, a library or this package."""

import hashlib
import os
import platform
import re
import sys
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SYSTEM_DIRECTORIES = [
    "/proc",
    "/sys",
    "/dev",
    "/etc",
    "/var/cache",
    "/usr/share",
    "/usr/lib",
    "/usr/lib64",
]
_SYSTEM_DIRECTORIES += ["/lib", "/lib64", "/bin", "/usr/bin", "/usr/local/lib", "/usr/local/share"]
_SYSTEM_DIRECTORIES += ["/System/Library", "/Library", "/var/db", "/opt/homebrew"]  # macOS
if sys.platform == "win32":  # There "/dev" resolves to C:\dev, a common directory for projects.
    _SYSTEM_DIRECTORIES = [os.environ["SYSTEMROOT"]]
_PYTHON_DIRECTORIES = [
    f"{prefix}/{part}"
    for prefix in (sys.prefix, sys.base_prefix)
    for part in ("lib", "Lib", "DLLs", "Library", "Scripts", "share", "bin", "ssl", "pyvenv.cfg")
]
_SYSTEM_PREFIXES, _CODE_PREFIXES = (
    tuple(f"{each}{os.sep}" for path in map(Path, names) for each in (path, path.resolve()))
    for names in (
        _SYSTEM_DIRECTORIES,
        {*_PYTHON_DIRECTORIES, str(_PACKAGE_DIRECTORY)} - {*_SYSTEM_DIRECTORIES},
    )
)
_LIBRARY_DIRECTORY = re.compile(
    r"[/\\]((site|dist)-packages|lib/python3\.\d+|__pycache__|\.(cache/|config/)?matplotlib|\.git"
    r"|[^/\\]*\.(dist|egg)-info)[/\\]"
)
# Settings such as PYTHONPYCACHEPREFIX, NUMBA_CACHE_DIR and OPENSSL_CONF can put these anywhere.
_LIBRARY_FILE = re.compile(
    r"(\.pyc|\.nb[ic]|[/\\](fontlist-v[\d.]+\.json|openssl\.cnf))(\.[^/\\]+)?[/\\]$"
)
# People keep data among the system's files too. Semaphores and joblib's arrays are not theirs.
_USER_DATA_IN_SYSTEM_DIRECTORY = re.compile(
    r"/dev/shm/(?!$|sem\.|__KMP_|joblib_memmapping_folder_)"
    r"|/(etc|var/cache|usr/share|usr/local/share)/.*"
    r"\.([ct]sv(\.gz)?|parquet|feather|arrow|jsonl|xlsx|pkl|sqlite3?|duckdb)/$"
)
# Slow to import, and known to keep no data between calls and to read no user file at import.
WELL_KNOWN_LIBRARIES = frozenset(
    {"numpy", "pandas", "pyarrow", "scipy", "sklearn", "statsmodels", "torch", "prophet"}
    | {"lightgbm", "xgboost", "catboost", "statsforecast", "mlforecast"}
)
_CORE_DISTRIBUTIONS = ("backtest-pipeline", "numpy", "pandas", "scipy", "scikit-learn", "holidays")


def is_installed(path: str) -> bool:
    """Return whether absolute `path` belongs to the system, Python, a library or this package."""
    path += os.sep
    if (
        _LIBRARY_DIRECTORY.search(path)
        or _LIBRARY_FILE.search(path)
        or path.startswith(_CODE_PREFIXES)
    ):
        return True
    return path.startswith(_SYSTEM_PREFIXES) and not _USER_DATA_IN_SYSTEM_DIRECTORY.match(path)


def is_package_file(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE_DIRECTORY)


@cache
def is_user_file(file: str) -> bool:
    """Return whether the source file `file` is the user's code."""
    built_in = file.startswith("<frozen") or file.endswith((".pyx", ".pxi"))
    return not (built_in or is_installed(file))


def get_user_modules() -> dict[str, Path]:
    """Return the files of the imported user modules, by name.

    The result is cached, since a fork copies the memory of each module that it inspects.
    """
    last_name = next(name for name in reversed(sys.modules) if name != "builtins")
    return _find_user_modules(len(sys.modules), last_name, id(sys.modules[last_name]))


@lru_cache(maxsize=1)
def _find_user_modules(*_cache_key: object) -> dict[str, Path]:
    files = {name: get_module_file(module) for name, module in list(sys.modules.items())}
    return {name: Path(f) for name, f in files.items() if f.endswith(".py") and is_user_file(f)}


def get_module_file(module: object) -> str:
    """Return `module.__file__`, or "", without triggering a lazy module's import."""
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


@cache
def hash_package_source() -> str:
    """Return the SHA-256 of this package's source files."""
    files = sorted(_PACKAGE_DIRECTORY.rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def get_core_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that most affect forecasts."""
    return {"Python": platform.python_version()} | {p: version(p) for p in _CORE_DISTRIBUTIONS}
