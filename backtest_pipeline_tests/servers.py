"""Real Dagster servers on loopback, and a browser page that cannot reach anything else."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pandas as pd
from playwright.sync_api import expect

from backtest_pipeline_tests import shops

TIMEOUT_SECONDS = 300  # seconds


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def is_alive(group):
    states = subprocess.run(["ps", "-o", "stat=", "-g", str(group)], capture_output=True, text=True)
    return any(not state.startswith("Z") for state in states.stdout.split())


@contextmanager
def start_server(directory, *arguments, **environment):
    """Run `python -m ARGUMENTS --port N`, yield its URL, and assert that no process outlives it."""
    port = find_free_port()
    with (directory / "server.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments, "--port", str(port)],
            cwd=directory,
            env=os.environ | {"DAGSTER_HOME": "", "no_proxy": "127.0.0.1"} | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        wait_until(lambda: is_listening(port) or process.poll() is not None)
        assert process.poll() is None, (directory / "server.log").read_text()
        yield f"http://127.0.0.1:{port}"
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0
        wait_until(lambda: not is_alive(process.pid))
    finally:
        if is_alive(process.pid):
            os.killpg(process.pid, signal.SIGKILL)


def block_external_requests(page):
    """Block non-loopback requests of `page`, and return the list that collects their URLs."""
    blocked_urls = []

    def is_outside(url):
        return urlsplit(url).hostname not in ("127.0.0.1", None)

    page.context.route(
        is_outside, lambda route: blocked_urls.append(route.request.url) or route.abort()
    )
    page.context.route_web_socket(is_outside, lambda route: blocked_urls.append(route.url))
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    return blocked_urls


def assert_text_visible(page, text):
    expect(page.get_by_text(text).first).to_be_visible(timeout=TIMEOUT_SECONDS * 1000)


def wait_for_tick(instance, sensor):
    """Wait for a complete tick of `sensor` that starts after this call."""

    def has_ticked():
        states = [state for state in instance.all_instigator_state() if state.name == sensor]
        ticks = [
            t for s in states for t in instance.get_ticks(s.instigator_origin_id, s.selector_id)
        ]
        return any(tick.timestamp > now and tick.status.name == "SKIPPED" for tick in ticks)

    now = time.time()
    wait_until(has_ticked)


def write_live_study(directory, **changes):
    """Write the shops study with its latest origin three days ago. Return its file and origin
    key.
    """
    origin = (pd.Timestamp.now() - pd.Timedelta(days=3)).normalize() + pd.Timedelta(hours=6)
    shift = origin - shops.ORIGINS[2].tz_localize(None)
    tables = {
        name: frame.assign(**{c: frame[c] + shift for c in frame if frame[c].dtype.kind == "M"})
        for name, frame in shops.make_frames().items()
    }
    origins = {"every": f"{origin:%A} 06:00", "from": f"{origin - pd.Timedelta(days=7):%F}"}
    return shops.write_study(
        directory, tables, origins=origins, **changes
    ), f"{origin:%Y-%m-%dT%H%M}"
