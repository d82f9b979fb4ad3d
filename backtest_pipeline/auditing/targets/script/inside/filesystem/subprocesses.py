"""Extend redirection to the programs that a run starts, and log those that it cannot cover."""

from __future__ import annotations

import functools
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from .embedded_paths import rewrite_command
from .native import PYTHON_IO_PACKAGES
from .paths import is_user_code
from .redirect import redirect_path, suspend_redirection

# Read by `startup/sitecustomize.py` and by the audit's process guard.
RUN_DIRECTORY_VARIABLE, AUDIT_ID_VARIABLE = "BACKTEST_AUDIT_RUN", "BACKTEST_AUDIT_ID"
_STARTUP_DIRECTORY = str(Path(__file__).parents[1] / "startup")
# These start only Python workers, or programs that query the hardware.
_TRUSTED_CALLERS = PYTHON_IO_PACKAGES | {"platform", "uuid", "ctypes", "multiprocessing", "loky"}
_PYTHON_NAME = re.compile(r"pythonw?[\d.]*t?(\.exe)?", re.I)
_OPTION_WITHOUT_SITECUSTOMIZE = re.compile(r"-[A-Za-z]*[IES][A-Za-z]*")
_PROCESS_EVENTS = {"os.exec": 0, "os.posix_spawn": 0, "os.spawn": 1, "os.startfile": 0}


def add_startup_variables(environment: Any) -> None:
    """Make a Python that starts with `environment` attach to this run's mirror."""
    search_path = environment.get("PYTHONPATH", "").split(os.pathsep)
    entries = dict.fromkeys(filter(None, [_STARTUP_DIRECTORY, *search_path]))
    environment.update(PYTHONPATH=os.pathsep.join(entries), PYTHONDONTWRITEBYTECODE="1")
    for name in {RUN_DIRECTORY_VARIABLE, AUDIT_ID_VARIABLE}.intersection(os.environ):
        environment[name] = os.environ[name]


def install_hooks() -> None:
    initialize, run_shell = subprocess.Popen.__init__, os.system
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def initialize_popen(*args: Any, **options: Any) -> None:
        call = signature.bind(*args, **options)
        arguments = call.arguments
        if arguments.get("cwd") is not None:
            arguments["cwd"] = redirect_path(arguments["cwd"], "chdir")
        if arguments.get("env") is not None:
            arguments["env"] = dict(arguments["env"])
            add_startup_variables(arguments["env"])
        arguments["args"] = _prepare_command(arguments["args"], arguments.get("cwd"))
        initialize(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = initialize_popen  # type: ignore[method-assign]
    os.system = lambda command: run_shell(_prepare_command(command, None))
    sys.addaudithook(_log_process_event)


def _prepare_command(command: Any, working_directory: Any) -> Any:
    """Return `command` with its paths redirected, and log it unless it is a redirected Python."""
    with suspend_redirection() as mirror:
        if mirror is None or not command or _is_caller_trusted():
            return command
        is_string = isinstance(command, (str, bytes, os.PathLike))
        arguments = [os.fsdecode(each) for each in ([command] if is_string else command)]
        if is_string or not _is_redirected_python(arguments):
            words = re.findall(r'"[^"]*"|\S+', arguments[0]) if is_string else arguments
            mirror.log.append("program", Path("".join(words[:1]).strip('"')).name)
        directory = os.fsdecode(working_directory or ".")
        arguments = [rewrite_command(argument, mirror, directory) for argument in arguments]
    return arguments[0] if is_string else arguments


def _is_redirected_python(arguments: list[str]) -> bool:
    is_isolated = any(map(_OPTION_WITHOUT_SITECUSTOMIZE.fullmatch, arguments[1:]))
    return bool(_PYTHON_NAME.fullmatch(Path(arguments[0]).name)) and not is_isolated


def _is_caller_trusted(trusted_packages: set[str] = _TRUSTED_CALLERS) -> bool:
    """Return whether one of `trusted_packages` is on the stack below the user's last frame."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_user_code(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").split(".")[0] in trusted_packages:
            return True
        frame = frame.f_back
    return False


def _log_process_event(event: str, arguments: tuple) -> None:
    if event in _PROCESS_EVENTS:
        with suspend_redirection() as mirror:
            if mirror and not _is_caller_trusted(_TRUSTED_CALLERS | {"subprocess"}):
                mirror.log.append("program", Path(str(arguments[_PROCESS_EVENTS[event]])).name)
