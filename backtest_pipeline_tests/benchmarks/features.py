"""Each feature through Python, the command and Dagster, on the rides example with Ridge."""

import sys

import pandas as pd
from ruamel.yaml import YAML

from backtest_pipeline.examples.write import write_example
from backtest_pipeline_tests.benchmarks.measure import (
    Job,
    make_command_job,
    make_python_job,
    measure_jobs,
    print_row,
)

LOADER = "from backtest_pipeline.ingest.load import load_sources"
REPORTER = "from backtest_pipeline.reporting.page import render_report"
UNAUDITED = "result = run_backtest('study.yaml', audit=False)"
DAGSTER = """
from pathlib import Path
from backtest_pipeline import definitions_for
from backtest_pipeline.defs.deployment.instance import open_instance as opened
from backtest_pipeline.defs.partitions import build_range_tags as range_tags
job = definitions_for([("{name}.yaml", "dagster_{name}")]).resolve_job_def("rides_backtest")
keys = job.partitions_def.get_partition_keys()
"""
FRAME = """
from sklearn.linear_model import Ridge
from backtest_pipeline import backtest
trips = pandas.read_parquet("trips.parquet")
"""
FROM_A_FRAME = """
result = backtest(trips, available_at="reported_at", timezone="Europe/Zurich", horizon=7,
                  origins=8, models={"linear": Ridge()}, progress=False)
"""
SCRIPT = """
import pandas as pd
from sklearn.linear_model import Ridge
trips = pd.read_csv("final.csv", parse_dates=["date"])
trips["lag"] = trips.groupby("city")["trips"].shift(7)
trips = trips.dropna()
train, test = trips[trips["date"] < "2025-12-01"], trips[trips["date"] >= "2025-12-01"]
test = test.assign(forecast=Ridge().fit(train[["lag"]], train["trips"]).predict(test[["lag"]]))
"""
EXECUTE = """
with opened(Path("results/.dagster").resolve()) as instance:
    job.execute_in_process(instance=instance, {which})
"""


def benchmark_features(scratch_directory, sizes):
    """Time each job once and in order, since some reuse results or consume the holdout."""
    for cities, weeks in sizes:
        print(f"\nThe rides example: {cities} cities, {weeks} weeks")
        file = write_example(
            "rides", scratch_directory / f"{cities}_{weeks}", cities=cities, weeks=weeks
        )
        study = YAML().load(file)
        study["models"] = {name: study["models"][name] for name in ("last_week", "linear")}
        YAML().dump(study, file)
        directory = file.parent
        for jobs in (
            _iter_python_jobs(directory, study),
            _iter_command_jobs(directory),
            _iter_dagster_jobs(directory),
            _iter_model_kind_jobs(directory, study),
            _iter_frame_and_script_jobs(directory),
        ):
            for name, job in jobs:
                print_row(name, *measure_jobs(job, memory=False))


def _iter_python_jobs(directory, study):
    yield (
        "Python: loading",
        make_python_job(directory, "load_sources(load_study('study.yaml'))", LOADER),
    )
    points = {key: value for key, value in study.items() if key not in ("quantiles", "gates")}
    for strategy in ("direct", "per_horizon", "recursive"):
        models = {**study["models"], "linear": {**study["models"]["linear"], "strategy": strategy}}
        YAML().dump(points | {"models": models}, directory / "strategy.yaml")
        yield (
            f"Python: {strategy}",
            make_python_job(directory, "run_backtest('strategy.yaml', audit=False)"),
        )
    yield "Python: direct, with intervals", make_python_job(directory, UNAUDITED)
    yield "Python: the same, audited", make_python_job(directory, "run_backtest('study.yaml')")
    hindsight = "run_backtest('study.yaml', audit=False, hindsight=True)"
    yield "Python: with hindsight, no audit", make_python_job(directory, hindsight)
    yield (
        "Python: metrics by series",
        make_python_job(directory, "result.metrics('series')", UNAUDITED),
    )
    yield "Python: explain", make_python_job(directory, "result.explain()", UNAUDITED)
    yield "Python: forecast", make_python_job(directory, "result.forecast()", UNAUDITED)
    yield (
        "Python: report",
        make_python_job(directory, "render_report(result)", f"{REPORTER}\n{UNAUDITED}"),
    )


def _iter_command_jobs(directory):
    yield "Command: --help", make_command_job(directory, "--help")
    yield "Command: plan", make_command_job(directory, "plan", "study.yaml")
    yield "Command: run", make_command_job(directory, "run", "study.yaml")
    yield "Command: run again", make_command_job(directory, "run", "study.yaml")
    yield "Command: metrics", make_command_job(directory, "metrics", "study.yaml", "--by", "series")
    yield "Command: explain", make_command_job(directory, "explain", "study.yaml")
    yield (
        "Command: forecast",
        make_command_job(directory, "forecast", "study.yaml", "-o", "next.xlsx"),
    )
    origin = pd.read_parquet(directory / "results/rides/folds.parquet")["origin"].max().isoformat()
    yield "Command: replay", make_command_job(directory, "replay", "study.yaml", "--origin", origin)
    yield (
        "Command: holdout",
        make_command_job(directory, "holdout", "study.yaml", "--model", "linear"),
    )


def _iter_dagster_jobs(directory):
    runs = {
        "Dagster: one partition": "partition_key=keys[1]",
        "Dagster: then all partitions": "tags=range_tags(keys[0], keys[-1])",
    }
    for name, which in runs.items():
        yield (
            name,
            make_python_job(directory, EXECUTE.format(which=which), DAGSTER.format(name="study")),
        )


def _iter_model_kind_jobs(directory, study):
    models = {
        "last_week": study["models"]["last_week"],
        "auto": {"method": "auto"},
        "ets": {"method": "ets"},
        "both": {"ensemble": ["auto", "ets"]},
    }
    kept = {key: value for key, value in study.items() if key not in ("gates", "holdout")}
    origins = dict(study["origins"]) | {"from": "2025-12-01"}
    YAML().dump(kept | {"models": models, "origins": origins}, directory / "kinds.yaml")
    label = "auto, ets and their mean"
    yield f"Python: {label}", make_python_job(directory, "run_backtest('kinds.yaml')")
    yield f"Command: {label}", make_command_job(directory, "run", "kinds.yaml", "--out", "kinds")
    every_origin = EXECUTE.format(which="tags=range_tags(keys[0], keys[-1])")
    yield (
        f"Dagster: {label}",
        make_python_job(directory, every_origin, DAGSTER.format(name="kinds")),
    )


def _iter_frame_and_script_jobs(directory):
    yield "Python: backtest(frame)", make_python_job(directory, FROM_A_FRAME, FRAME)
    yield "Python: plot", make_python_job(directory, "result.plot()", FRAME + FROM_A_FRAME)
    yield "Python: save", make_python_job(directory, "result.save('saved')", FRAME + FROM_A_FRAME)
    yield "Python: the saved study", make_python_job(directory, "run_backtest('saved')")
    yield "Command: the saved study", make_command_job(directory, "run", "saved")

    trips = pd.read_parquet(directory / "trips.parquet").drop_duplicates(
        ["city", "date"], keep="last"
    )
    trips.sort_values("date")[["city", "date", "trips"]].to_csv(
        directory / "final.csv", index=False
    )
    (directory / "script.py").write_text(SCRIPT)
    yield "A script by itself", Job((sys.executable, "script.py"), directory)
    audit = ("audit", "script.py", "--data", "final.csv:date", "--output", "test:forecast")
    yield "Command: audit, clean", make_command_job(directory, *audit, "--rolling")
    yield "Command: audit, with a leak", make_command_job(directory, *audit)
