"""The Dagster instance that `backtest run` and `backtest ui` share: SQLite files, and no server."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import dagster as dg
from filelock import FileLock
from ruamel.yaml import YAML

from backtest_pipeline.config.study import Study
from backtest_pipeline.defs.deployment.sqlite_urls import INSTANCE_CLASS
from backtest_pipeline.storage.store import read_json, to_slug, write_atomically, write_json

UI_URL_VARIABLE = "BACKTEST_UI_URL"

_SETTINGS = """\
telemetry:
  enabled: false
nux:
  enabled: false
retention:
  sensor: {purge_after_days: 7}
# Runs from the UI start at once, whether or not a daemon is running.
run_coordinator:
  module: dagster.core.run_coordinator
  class: DefaultRunCoordinator
"""
_NO_COMPUTE_LOGS = {
    "compute_logs": {
        "module": "dagster.core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}


def resolve_dagster_home(output_directory: Path) -> Path:
    """Return DAGSTER_HOME if set. Otherwise all studies in a `results` directory share one home."""
    if configured_home := os.environ.get("DAGSTER_HOME"):
        return Path(configured_home).expanduser().resolve()
    output_directory = output_directory.resolve()
    return (
        output_directory.parent / ".dagster"
        if output_directory.parent.name == "results"
        else output_directory / "dagster"
    )


def prepare_instance(home: Path, study: Study, output_directory: Path) -> None:
    """Create the instance unless it exists, and register `study` there for `backtest ui`."""
    if not (home / "dagster.yaml").exists():
        with write_atomically(home / "dagster.yaml") as temporary_path:
            temporary_path.write_text(_SETTINGS)
    if {"%", "?"} & set(str(home)):
        _set_instance_class(home / "dagster.yaml")
    write_json(
        home / "studies" / f"{to_slug(study.name)}.json",
        [str(study.file), str(output_directory.resolve())],
    )


def _set_instance_class(settings_file: Path) -> None:
    """Add `INSTANCE_CLASS` to `settings_file`, unless that already names a class."""
    yaml = YAML()
    settings = yaml.load(settings_file) or {}
    if "instance_class" not in settings:
        settings["instance_class"] = INSTANCE_CLASS
        with write_atomically(settings_file) as temporary_path:
            yaml.dump(settings, temporary_path)


def open_instance(home: Path, is_interactive: bool = False) -> dg.DagsterInstance:
    """Open the instance at `home`, recreating databases that a killed run left incomplete.

    If `is_interactive`, output goes only to the terminal. Dagster would capture it with
    subprocesses that print a traceback on Ctrl-C.
    """
    marker = home / "being_created"
    with FileLock(home / "open.lock"):
        for name in ("history", "schedules") if marker.exists() else ():
            with suppress(FileNotFoundError):
                (home / name).rename(home / f"{name}_half_made_{time.time_ns()}")
        if not (home / "history").exists():
            marker.touch()
        instance = dg.DagsterInstance.local_temp(
            str(home), _NO_COMPUTE_LOGS if is_interactive else None
        )
        marker.unlink(missing_ok=True)
    return instance


def write_ui_address(home: Path, address: str) -> None:
    """Store `address` for the alert links of other processes, such as cron's `backtest run`."""
    write_json(home / "ui_address.json", os.environ.get(UI_URL_VARIABLE) or address)


def read_ui_address(home: Path) -> str:
    address = os.environ.get(UI_URL_VARIABLE) or read_json(
        home / "ui_address.json", ignore_damage=True
    )
    return (address or "http://127.0.0.1:3000").rstrip("/")


def list_registered_studies(home: Path) -> list[tuple[Path, Path]]:
    """Return the (study file, output directory) pairs at `home` whose file still exists."""
    entries = [json.loads(file.read_bytes()) for file in sorted(home.glob("studies/*.json"))]
    return [
        (Path(file), Path(output_directory))
        for file, output_directory in entries
        if Path(file).exists()
    ]
