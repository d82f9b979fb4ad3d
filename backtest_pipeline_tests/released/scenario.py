"""The commands that wrote study_3a43cae/, so that the current code can repeat them."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pandas as pd
import pytest
import time_machine
from click.testing import CliRunner

from backtest_pipeline.cli import main

RELEASED_STUDY = Path(__file__).with_name("study_3a43cae")
INPUT_FILES = ("study.yaml", "sales.csv", "uplift.csv", "weekday_mean.py")
OFFSET = 0.5  # the value of SHOPS_OFFSET, which the approved model reads


def run_command(time, command, *options):
    """Run `backtest COMMAND . --out out OPTIONS` with the clock at `time`, in UTC."""
    with time_machine.travel(pd.Timestamp(time, tz="UTC").timestamp()):
        arguments = [command, ".", "--out", "out", *options]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)


@contextmanager
def enter_study(directory):
    """Change to `directory`, and set the environment in which the model was approved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("SHOPS_OFFSET", str(OFFSET))
        patch.delenv("DAGSTER_HOME", raising=False)
        patch.delenv("BACKTEST_ALERT_URLS", raising=False)
        yield


@contextmanager
def serve_alert_receiver(status):
    """Send alerts to a loopback server that responds with `status`. Yield the received bodies."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BACKTEST_ALERT_URLS", f"json://127.0.0.1:{server.server_port}")
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield bodies
        finally:
            server.shutdown()


def run_scenario(directory):
    """Record, backtest, approve and issue in `directory`. The last alert stays undelivered."""
    for name in INPUT_FILES:
        shutil.copy(RELEASED_STUDY / name, directory)
    with enter_study(directory):
        results = [
            run_command("2024-03-04 04:00", "run"),
            run_command("2024-03-04 05:00", "holdout", "--model", "weekday"),
            run_command("2024-03-04 05:50", "record"),
        ]
        with serve_alert_receiver(500):
            results.append(run_command("2024-03-04 08:00", "run"))
    assert [result.exit_code for result in results] == [0] * 4, [r.output for r in results]
