"""The script's own Python: it parses the script, and runs each job in a new process."""

import ast
import os
import pickle
import shutil
import subprocess
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

from backtest_pipeline.auditing.targets.script.inside.filesystem.subprocesses import (
    AUDIT_ID_VARIABLE,
)
from backtest_pipeline.auditing.targets.script.inside.syntax import deserialize_tree
from backtest_pipeline.auditing.targets.script.running.process_tree import (
    POPEN_OPTIONS,
    ProcessGuard,
    ProcessTree,
)
from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.workers.resources import get_core_count
from backtest_pipeline.runtime.workers.start_method import can_fork

# `inside` is loaded by its path, since this package need not be installed in that Python.
_BOOTSTRAP = """
import sys
if sys.version_info < (3, 8):
    sys.exit("It is Python %d.%d, and the audit needs 3.8 or later." % sys.version_info[:2])
import importlib.util as u
sys.path[:] = [p for p in sys.path if p]
spec = u.spec_from_file_location("_backtest_audit", sys.argv.pop(1))
sys.modules[spec.name] = u.module_from_spec(spec)
__import__("_backtest_audit.server").server.main()
"""
_FIXED_VARIABLES = {"MPLBACKEND": "Agg", "PYTHONHASHSEED": "0"}
# Runs are concurrent, and sums over several threads differ from run to run.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_MAX_CONCURRENT_RUNS = 4  # each holds the script's data in memory
_POLL_INTERVAL = 0.005


class Interpreter:
    """Forks each run from one server or, without fork, gives it a server started in advance."""

    def __init__(self, python: str | None, scratch_directory: Path) -> None:
        self.concurrency = min(get_core_count(), _MAX_CONCURRENT_RUNS)
        self._executable = _find_executable(python or sys.executable)
        self._log_file = scratch_directory / "interpreter.log"
        self._can_fork = can_fork()
        self._module_names: list[str] = []
        self._audit_id = uuid.uuid4().hex
        self._guard = ProcessGuard(AUDIT_ID_VARIABLE, self._audit_id)
        self._servers: deque[_Server] = deque()
        for _ in range(1 if self._can_fork else self.concurrency):
            self._start_server()

    def parse_source(self, source: str) -> ast.AST:
        """Return the tree of `source`, which is empty if `source` has a syntax error."""
        return deserialize_tree(self._servers[0].call("parse_source", source))

    def find_syntax_error_line(self, cell_source: str) -> int | None:
        return self._servers[0].call("find_syntax_error_line", cell_source)

    def preload_modules(self, module_names: Iterable[str]) -> None:
        """Start to import `module_names` in the background, for all later runs."""
        self._module_names = list(module_names)
        for server in self._servers:
            server.send("preload_modules", self._module_names)

    def run_jobs(self, jobs: Sequence[tuple[Path, dict]], timeout: float) -> list[dict[str, Any]]:
        """Run each (run directory, job) concurrently, and return their results."""
        exit_codes: dict[Path, int] = {}
        with ExitStack() as cleanup:
            pollers = {}
            for directory, job in jobs:
                settings = job | {"use_landlock": self._can_fork}
                (directory / "job").write_bytes(pickle.dumps(settings, 4))
                pollers[directory] = self._start_run(directory, cleanup)
            deadline = time.monotonic() + timeout
            while len(exit_codes) < len(jobs) and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL)
                for directory in pollers.keys() - exit_codes.keys():
                    if (exit_code := pollers[directory]()) is not None:
                        exit_codes[directory] = exit_code
        return [_read_result(each, exit_codes.get(each), timeout) for each, _ in jobs]

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        self._guard.close()

    def _start_run(self, directory: Path, cleanup: ExitStack) -> Callable[[], int | None]:
        """Return a function that polls the run's exit code. `cleanup` kills its process tree."""
        if self._can_fork:
            pid = self._servers[0].call("run_in_fork", str(directory))
            cleanup.callback(ProcessTree(pid).kill)
            return partial(self._servers[0].call, "poll_fork", pid)
        server = self._servers.popleft()
        cleanup.callback(server.close)
        server.call("run_in_process", str(directory))
        self._start_server()
        return server.process.poll

    def _start_server(self) -> None:
        variables = _FIXED_VARIABLES | {AUDIT_ID_VARIABLE: self._audit_id}
        server = _Server(self._executable, self._log_file, _ONE_THREAD | os.environ | variables)
        self._servers.append(server)
        server.send("preload_modules", self._module_names)


class _Server:
    """A process that runs `inside.server`."""

    def __init__(self, executable: Path, log_file: Path, environment: dict[str, str]) -> None:
        self._executable, self._log_file = executable, log_file
        package_file = Path(__file__).parents[1] / "inside" / "__init__.py"
        self.process = subprocess.Popen(
            [executable, "-c", _BOOTSTRAP, package_file, log_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            **POPEN_OPTIONS,
        )
        self._tree = ProcessTree(self.process.pid)

    def send(self, method_name: str, *arguments: Any) -> None:
        assert self.process.stdin
        with suppress(OSError):  # the process has exited, which the next `call` reports
            self.process.stdin.write(pickle.dumps((method_name, arguments), 4))
            self.process.stdin.flush()

    def call(self, method_name: str, *arguments: Any) -> Any:
        assert self.process.stdout and self.process.stderr
        self.send(method_name, *arguments)
        try:
            return pickle.load(self.process.stdout)
        except EOFError, pickle.UnpicklingError:
            self.process.kill()
            reason = _get_last_line(self.process.stderr.read() + _read_log(self._log_file))
            raise InputError(f"{self._executable} cannot run the script. {reason}") from None

    def close(self) -> None:
        # A zombie stays in its process group, so it is reaped while `kill` waits for the group.
        Thread(target=self.process.wait).start()
        self._tree.kill()
        with suppress(OSError):
            self.process.__exit__(None, None, None)


def _find_executable(python: str) -> Path:
    """Return the absolute path of `python`, which names a program or an environment."""
    path = Path(python).expanduser()
    candidates = [path / each for each in ("bin/python", "Scripts/python.exe", "python.exe")]
    for candidate in candidates if path.is_dir() else [path]:
        if executable := shutil.which(candidate):
            return Path(executable).absolute()
    example = r".venv\Scripts\python.exe" if sys.platform == "win32" else ".venv/bin/python"
    raise InputError(f"--python {python} is no program. Name one such as {example}.")


def _read_result(run_directory: Path, exit_code: int | None, timeout: float) -> dict[str, Any]:
    if exit_code is None:
        return {"error": {"text": f"it had not ended after {timeout:.0f} seconds", "hung": True}}
    if (run_directory / "result").exists():
        return pickle.loads((run_directory / "result").read_bytes())
    reason = _get_last_line(_read_log(run_directory / "log"))
    return {"error": {"text": f"Python ended with status {exit_code}. {reason}"}}


def _read_log(log_file: Path) -> bytes:
    return log_file.read_bytes() if log_file.exists() else b""


def _get_last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2][:300]
