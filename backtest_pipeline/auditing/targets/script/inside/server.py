"""Serve the audit's requests: parse source code, import libraries, and start runs.

A request on stdin is a pickled (method name, arguments), and its response on stdout is pickled.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from . import syntax
from .execute import execute_job
from .filesystem.activation import install_hooks

# Polars, DuckDB, TensorFlow and others may start threads, which a fork would lose.
_PRELOADABLE_PACKAGES = {
    *("numpy", "pandas", "scipy", "sklearn", "statsmodels", "matplotlib", "seaborn", "plotly"),
    *("lightgbm", "xgboost", "torch", "prophet", "pmdarima", "holidays"),
}


class _Server:
    def __init__(self, log_file: str) -> None:
        self._requests, self._responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        _redirect_stderr(Path(log_file))
        streams: tuple[Any, ...] = (sys.stdout, sys.stderr)
        for stream in streams:  # a Windows pipe has a legacy code page, which a console does not
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")

    def serve_requests(self) -> None:
        while self._requests.peek(1):
            method_name, arguments = pickle.load(self._requests)
            getattr(self, method_name)(*arguments)

    def parse_source(self, source: str) -> None:
        self._respond(syntax.serialize_tree(syntax.parse_source(source)))

    def find_syntax_error_line(self, source: str) -> None:
        self._respond(syntax.find_syntax_error_line(source))

    def preload_modules(self, module_names: list[str]) -> None:
        """Send no response, so that the audit continues during the imports."""
        for name in module_names:
            if name.split(".")[0] in _PRELOADABLE_PACKAGES:
                with suppress(Exception):  # the script raises the same error, at its own line
                    import_module(name)
        gc.freeze()

    def run_in_process(self, run_directory: str) -> None:
        self._respond(None)
        self._run_and_exit(Path(run_directory))

    def run_in_fork(self, run_directory: str) -> None:
        pid = os.fork()
        if not pid:
            os.setsid()
            self._run_and_exit(Path(run_directory))
        self._respond(pid)

    def poll_fork(self, pid: int) -> None:
        """Respond with the exit code of `pid` as `Popen.poll` does."""
        exited_pid, status = os.waitpid(pid, os.WNOHANG)
        exit_code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        self._respond(exit_code if exited_pid else None)

    def _respond(self, response: Any) -> None:
        pickle.dump(response, self._responses, 4)
        self._responses.flush()

    def _run_and_exit(self, run_directory: Path) -> NoReturn:
        try:
            self._requests.close()
            self._responses.close()
            _redirect_stderr(run_directory / "log")
            execute_job(run_directory)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(0)


def _redirect_stderr(log_file: Path) -> None:
    os.dup2(os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)


def main() -> None:
    server = _Server(sys.argv[1])
    install_hooks()
    server.serve_requests()
