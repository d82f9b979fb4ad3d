"""Time a job in a process of its own, and find the peak memory of it and all its workers."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

_SCRIPT = """
import json, time, pandas, pandera.pandas, sklearn.ensemble, sklearn.linear_model
pandera.pandas.DataFrameSchema().validate(pandas.DataFrame())  # for the imports that it sets off
from backtest_pipeline import load_study, run_backtest
from backtest_pipeline.config.models import get_model_kinds as model_kinds
model_kinds()  # likewise
{before}
started = time.perf_counter()
{timed}
seconds = time.perf_counter() - started
print(json.dumps({{"seconds": seconds, **{figures}}}))
"""
# Worked out on the model's own columns, so that it adds little to the peak memory.
_FIGURES = """{{
    "wape": (lambda rows: (rows["forecast"] - rows["actual"]).abs().sum() / rows["actual"].sum())(
        result.forecasts.loc[result.forecasts["model"] == {model!r}, ["forecast", "actual"]]
    ),
    "results": result.forecasts.memory_usage().sum() / 1e9,
    "ok": result.ok,
}}"""
_SAMPLE_INTERVAL = 0.02  # seconds


@dataclass(frozen=True)
class Job:
    """A command. If it prints a line of JSON with `seconds`, those count as its time."""

    arguments: tuple
    directory: Path
    reset: Callable[[], object] = lambda: None  # called before each run


@dataclass(frozen=True)
class Measurement:
    times: list[float]
    gigabytes: float | None
    figures: dict

    @property
    def seconds(self):
        return median(self.times)

    def __str__(self):
        parts = [f"{self.seconds:7.2f} s"]
        if len(self.times) > 1:
            parts.append(f"({min(self.times):.2f} to {max(self.times):.2f})")
        if self.gigabytes is not None:
            parts.append(f"{self.gigabytes:5.2f} GB")
        if "wape" in self.figures:
            parts.append(f"WAPE {self.figures['wape']:.4f}")
        if not self.figures.get("ok", True):
            parts.append("FAILED a fold or a check")
        return "  ".join(parts)


def make_python_job(directory, timed_code, setup_code="", figures="{}"):
    """Return a job that times `timed_code`, excluding imports and `setup_code`."""
    script = _SCRIPT.format(before=setup_code, timed=timed_code, figures=figures)
    return Job((sys.executable, "-c", script), directory)


def make_study_job(directory, model, **options):
    """`run_backtest` on a workload's study of one model."""
    timed = f"result = run_backtest('{model}.yaml', **{options!r})"
    return make_python_job(directory, timed, figures=_FIGURES.format(model=model))


def make_command_job(directory, *arguments):
    """Return a job that times `backtest ARGUMENTS`, including interpreter startup."""
    return Job((sys.executable, "-m", "backtest_pipeline", *arguments), directory)


def make_mlforecast_job(python, directory, *arguments):
    return Job(
        (python, Path(__file__).with_name("run_mlforecast.py"), directory, *arguments), directory
    )


def measure_jobs(*jobs, repeats=1, memory=True):
    """Time `jobs` in interleaved rounds, since a machine's speed drifts.

    Memory is sampled in a separate run, since sampling uses CPU time and stalls the process.
    """
    rounds = [[_run_job(job, sample_memory=False) for job in jobs] for _ in range(repeats)]
    return [
        Measurement(
            [figures["seconds"] for figures in runs],
            _run_job(job, sample_memory=True)["peak"] / 1e9 if memory else None,
            runs[-1],
        )
        for job, runs in zip(jobs, zip(*rounds, strict=True), strict=True)
    ]


def print_row(name, *values):
    print(f"{name:44}", *values, sep="  ", flush=True)


def _run_job(job, sample_memory):
    job.reset()
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(job.arguments, cwd=job.directory, stdout=output, stderr=output)
        while sample_memory and process.poll() is None:
            peak = max(peak, _measure_memory(process.pid))
            time.sleep(_SAMPLE_INTERVAL)
        status, seconds = process.wait(), time.perf_counter() - started
        output.seek(0)
        lines = output.read().splitlines()
    # Status 1 with no traceback is a verdict, such as a gate that fails.
    if status not in (0, 1) or any(line.startswith("Traceback") for line in lines):
        sys.exit("\n".join([*lines, f"The job in {job.directory} ended with status {status}."]))
    printed = [json.loads(line) for line in lines if line.startswith('{"seconds"')]
    return {"seconds": seconds, "peak": peak} | (printed[-1] if printed else {})


def _measure_memory(pid):
    """Return the total PSS (or USS) of `pid` and its descendants, so that shared pages count
    once.
    """
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
    return total
