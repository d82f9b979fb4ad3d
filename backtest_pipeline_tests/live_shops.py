"""The shops as a live study, with a clock that tests set, and a decision that tests make."""

import json

import dagster as dg
import pandas as pd
import time_machine
from click.testing import CliRunner

from backtest_pipeline import load_study
from backtest_pipeline.cli import main
from backtest_pipeline.launch.approval import (
    Decision,
    HoldoutEvaluation,
    HoldoutEvent,
    get_holdout_record,
)
from backtest_pipeline.models.editions import get_edition
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.run import Run
from backtest_pipeline_tests import shops

LIVE = {"every": "Monday 06:00", "from": "2024-04-01"}
LEAKING_CODE = (
    'def forecast(s, origin, rows): return rows.assign(forecast=s["sales"]["sales"].mean())'
)
FAILING_CODE = "def forecast(s, origin): raise OSError"
USER_MODEL = {"function": "mine:forecast", "raw": True}


def travel_to(time, zone="UTC"):
    return time_machine.travel(pd.Timestamp(time, tz=zone).timestamp())


def write_study(directory, tables=None, **overrides):
    return shops.write_study(directory, tables, **{"origins": LIVE} | overrides)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def approve_model(file, model, decision="launch", canary_series=(), start="2024-01-01"):
    study = load_study(file)
    launch_decision = Decision(
        decision=decision,
        model=model,
        canary_series=list(canary_series),
        digest=build_identity(study, model).digest,
        every=study.origins.every,
        edition=get_edition(),
    )
    start = f"{start}T00:00Z"
    spent = HoldoutEvaluation(
        start=start, until=start, frozen={}, data="", decision=launch_decision
    )
    get_holdout_record(study).append(HoldoutEvent(spent=spent))


def issue_forecast(file, time):
    """Return what a run at `time` publishes, without Dagster."""
    with travel_to(time):
        return Run(load_study(file), file.parent / "out").issue_forecasts()


def read_issued_forecast(directory, key):
    return pd.read_parquet(directory / "out" / "issued" / f"{key}.parquet")


def read_alerts(directory):
    file = directory / "out" / "alerts.jsonl"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def open_dagster_instance(directory):
    return dg.DagsterInstance.from_config(str(directory / "out" / "dagster"))
