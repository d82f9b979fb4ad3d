"""A temporary PostgreSQL server on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from backtest_pipeline_tests.servers import find_free_port, wait_until


@contextmanager
def start_postgres():
    """Yield "user:password@host:port/database" of a server whose time zone is west of UTC."""
    debian_path = os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    if not (initdb := shutil.which("initdb") or shutil.which("initdb", path=debian_path)):
        pytest.skip("PostgreSQL's initdb is not on PATH")
    bin_directory, port = Path(initdb).resolve().parent, str(find_free_port())
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(directory, options.setdefault("user", "nobody"))
        arguments = "-D", "data", "-U", "dagster", "-A", "trust", "-E", "UTF8", "--no-sync"
        subprocess.run([bin_directory / "initdb", *arguments], check=True, **options)
        address = "-h", "127.0.0.1", "-p", port
        arguments = "-D", "data", "-k", "", "-F", "-c", "timezone=America/Los_Angeles", *address
        with subprocess.Popen([bin_directory / "postgres", *arguments], **options) as process:
            try:
                ready_command = [bin_directory / "pg_isready", *address]
                wait_until(lambda: subprocess.call(ready_command, **options) == 0)
                yield f"dagster:unused@127.0.0.1:{port}/postgres"
            finally:
                process.send_signal(signal.SIGINT)
