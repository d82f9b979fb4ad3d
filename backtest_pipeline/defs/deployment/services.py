"""The webserver and the daemon, started and stopped together."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from dagster_shared.ipc import get_ipc_shutdown_pipe, open_ipc_subprocess, send_ipc_shutdown_message

from backtest_pipeline.defs.deployment.location import CODE_LOCATION
from backtest_pipeline.defs.deployment.studies import STUDIES_VARIABLE
from backtest_pipeline.errors import InputError

_STOP_TIMEOUT, _RELOAD_TIMEOUT = 30, 120  # seconds


def run_services(host: str, port: int, home: Path, studies: Sequence[tuple[Path, Path]]) -> None:
    """Run the webserver and the daemon until Ctrl-C or SIGTERM, or until either exits."""
    listen_options, load_error_location = (
        ["--host", host, "--port", str(port)],
        "backtest_pipeline.defs.deployment.load_errors",
    )
    commands = {
        "webserver": ["dagster_webserver", *listen_options, "-m", load_error_location],
        "daemon": ["dagster._daemon", "run"],
    }
    environment = os.environ | {
        "DAGSTER_HOME": str(home),
        STUDIES_VARIABLE: json.dumps(studies, default=str),
    }
    loaded_mtimes = _get_modification_times(studies)
    running: dict[str, tuple[subprocess.Popen, int]] = {}
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        for name, command in commands.items():
            running[name] = _start_service(command, environment)
        while True:
            time.sleep(0.2)
            for name, (process, _) in running.items():
                if process.poll() is not None:
                    raise InputError(f"The {name} has stopped. Its last lines above say why.")
            # The daemon reloads by itself each minute. The webserver would show the old studies.
            if (
                current_mtimes := _get_modification_times(studies)
            ) != loaded_mtimes and _reload_workspace(host, port):
                loaded_mtimes = current_mtimes
    except KeyboardInterrupt:
        pass
    finally:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, signal.SIG_IGN)
        _stop_services(list(running.values()))


def _get_modification_times(studies: Sequence[tuple[Path, Path]]) -> dict[Path, int]:
    modification_times = {}
    for file, _ in studies:
        with suppress(OSError):
            modification_times[file] = file.stat().st_mtime_ns
    return modification_times


def _reload_workspace(host: str, port: int) -> bool:
    """Ask the webserver to reload, and return whether it responded."""
    query = json.dumps({"query": "mutation { reloadWorkspace { __typename } }"})
    try:
        with closing(HTTPConnection(host, port, _RELOAD_TIMEOUT)) as connection:
            connection.request("POST", "/graphql", query, {"Content-Type": "application/json"})
            connection.getresponse().read()
    except OSError, HTTPException:
        return False
    return True


def _start_service(
    command: list[str], environment: Mapping[str, str]
) -> tuple[subprocess.Popen, int]:
    read_fd, write_fd = get_ipc_shutdown_pipe()
    options = ["-m", CODE_LOCATION, "--shutdown-pipe", str(read_fd)]
    process = open_ipc_subprocess(
        [sys.executable, "-m", *command, *options, "--log-level", "warning"],
        env=environment,
        pass_fds=[read_fd],
    )
    if sys.platform != "win32":  # There it is a handle, whose descriptor Dagster does not return.
        os.close(read_fd)
    return process, write_fd


def _stop_services(running: list[tuple[subprocess.Popen, int]]) -> None:
    for _, pipe in running:
        with suppress(OSError):
            send_ipc_shutdown_message(pipe)
    for process, _ in running:
        try:
            process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
