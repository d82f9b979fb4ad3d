"""Collect the names and fingerprints that stored files, approvals and users' code depend on.

pins.json holds what these functions returned at commit 3a43cae. Never regenerate it: a difference
ends users' approvals, or breaks their files or code.
"""

import inspect
import json
import re
import shutil
from annotationlib import Format
from contextlib import chdir
from pathlib import Path

import dagster as dg
import pandas as pd
from click.testing import CliRunner
from ruamel.yaml import YAML

import backtest_pipeline
from backtest_pipeline.cli import main
from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.runtime.dependencies import get_input_state
from backtest_pipeline_tests.released.scenario import INPUT_FILES, RELEASED_STUDY, enter_study

PINS_FILE = Path(__file__).with_name("pins.json")
DURATIONS = ("0 days", "0 hours", "0 months", "90 seconds", "120 min", "24 hours", "1 day")
DURATIONS += ("14 days", "10 d", "1 quarter", "18 months", "24 months", "1 business day")
INPUT_NAMES = ("file uplift.csv", "file none.csv", "path uplift.csv", "path none.csv")
INPUT_NAMES += ("folder .", "variable SHOPS_OFFSET", "variable SHOPS_UNSET")
# Timestamps, digests and run ids, in file names and JSON keys.
VARIABLE_TEXT = re.compile(
    r"\d{4}-?\d\d-?\d\dT[\d:+]+(\.\d+)?Z?(-[0-9a-f]{8})?|[0-9a-f][0-9a-f-]{11,}"
)
LEAKING_SCRIPT = """\
import pandas as pd
sales = pd.read_csv("sales.csv", parse_dates=["date"]).groupby("date")["units"].sum()
forecast = sales.rolling(3, center=True, min_periods=1).mean().iloc[-7:]
"""


def copy_input_files(directory):
    for name in INPUT_FILES:
        shutil.copy(RELEASED_STUDY / name, directory)


def get_signature(function):
    """Return the signature of `function`, whose annotations may name type-only imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def list_key_paths(value, prefix=""):
    """Return the path of each key in the JSON `value`, such as "/gates/name"."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        path = f"{prefix}/{VARIABLE_TEXT.sub('*', key)}"
        paths |= {path, *list_key_paths(item, path)}
    return paths


def collect_identities(directory):
    """Return the fingerprints of each model of each study in settings.yaml."""
    copy_input_files(directory)
    (directory / "weights").mkdir()
    (directory / "weights/config.json").write_text('{"chronos_pipeline_class": "Chronos2Pipeline"}')
    (directory / "weights/model.safetensors").write_bytes(b"never loaded")
    yaml, identities = YAML(typ="safe", pure=True), {}
    for study_name, settings in yaml.load(PINS_FILE.with_name("settings.yaml")).items():
        file = directory / f"{study_name}.json"
        file.write_text(json.dumps(settings, default=str))
        study = backtest_pipeline.load_study(file)
        for model_name in study.models:
            identity = build_identity(study, model_name)
            identities[f"{study_name}/{model_name}"] = {
                "parts": identity.parts,
                "digest": identity.digest,
                "settings_key": identity.settings_key,
            }
    return identities


def collect_durations():
    return {text: Duration.parse_frequency(text).to_canonical_text() for text in DURATIONS}


def collect_input_states(directory):
    copy_input_files(directory)
    with enter_study(directory):
        return {name: get_input_state(name, directory) for name in INPUT_NAMES}


def collect_file_fields(directory):
    """Return the JSON key paths or Parquet columns of each kind of file under `directory`."""
    fields = {}
    for file in directory.rglob("*"):
        path = file.relative_to(directory)
        if {"cache", "dagster", ".dagster"} & set(path.parts):
            continue
        if file.suffix == ".parquet":
            names = set(pd.read_parquet(file).columns)
        elif file.suffix == ".json":
            names = list_key_paths(json.loads(file.read_text()))
        elif file.suffix == ".jsonl":
            names = list_key_paths([json.loads(line) for line in file.read_text().splitlines()])
        else:
            continue
        fields.setdefault(VARIABLE_TEXT.sub("*", path.as_posix()), set()).update(names)
    return fields


def collect_approval(directory):
    """Return the fingerprints in the holdout record of the study in `directory`."""
    (file,) = directory.glob("shops.holdout/*.json")
    record = json.loads(file.read_text())["spent"]
    decision = {key: record["decision"][key] for key in ("digest", "inputs", "every")}
    return decision | {key: record[key] for key in ("start", "until", "frozen", "data")}


def collect_dagster_names(directory):
    """Return the names in the definitions and the event log of the study in `directory`."""
    with enter_study(directory):
        repository = backtest_pipeline.definitions_for([("study.yaml", "out")]).get_repository_def()
    graph = repository.asset_graph
    names = {
        "assets": {key.to_user_string() for key in graph.get_all_asset_keys()},
        "checks": {key.to_user_string() for key in graph.asset_check_keys},
        "jobs": {job.name for job in repository.get_all_jobs() if job.name.startswith("shops")},
        "schedules": {schedule.name for schedule in repository.schedule_defs},
        "sensors": {sensor.name for sensor in repository.sensor_defs},
        "tags": set(),
        "metadata": set(),
    }
    with dg.DagsterInstance.from_config(str(directory / "out" / "dagster")) as instance:
        for run in instance.get_runs():
            names["tags"] |= {tag for tag in run.tags if "dagster/" not in tag}
            for entry in instance.all_logs(run.run_id):
                if event := entry.asset_materialization:
                    owner = event.asset_key
                elif event := entry.asset_check_evaluation:
                    owner = event.asset_check_key
                else:
                    continue
                names["metadata"] |= {f"{owner.to_user_string()} {key}" for key in event.metadata}
    return names


def collect_audit_keys(directory):
    copy_input_files(directory)
    (directory / "script.py").write_text(LEAKING_SCRIPT)
    command = "audit script.py --data sales.csv:date --output forecast --format json"
    with chdir(directory):
        return {"audit": list_key_paths(json.loads(CliRunner().invoke(main, command).stdout))}


def collect_schema_keys():
    """Return the key paths that `backtest schema` allows, whatever its definitions are named."""
    schema = json.loads(CliRunner().invoke(main, "schema").stdout)

    def list_paths(node, prefix):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from list_paths(schema["$defs"][node["$ref"].rpartition("/")[2]], prefix)
        for key, child in node.get("properties", {}).items():
            yield f"{prefix}/{key}"
            yield from list_paths(child, f"{prefix}/{key}")
        children = [node.get(key) for key in ("items", "additionalProperties", "then", "else")]
        children += [child for key in ("anyOf", "oneOf", "allOf") for child in node.get(key, [])]
        for child in [*children, *node.get("patternProperties", {}).values()]:
            yield from list_paths(child, prefix)

    return {"schema": set(list_paths(schema, ""))}


def collect_command_options():
    context = main.make_context("backtest", [], resilient_parsing=True)
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {
        name: {o for p in command.params for o in (*p.opts, *p.secondary_opts) if o[0] == "-"}
        for name, command in commands.items()
    }


def collect_function_parameters():
    """Return the parameter names of each top-level function."""
    exports = {name: getattr(backtest_pipeline, name) for name in backtest_pipeline.__all__}
    return {
        name: {
            parameter.name
            for parameter in get_signature(value).parameters.values()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }
        if inspect.isfunction(value)
        else set()
        for name, value in exports.items()
    }
