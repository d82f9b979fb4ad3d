"""How time and memory grow with origins, history and rows, and what a slow model's audit costs."""

import shutil
from dataclasses import replace

from backtest_pipeline_tests.benchmarks.measure import (
    make_command_job,
    make_mlforecast_job,
    make_study_job,
    measure_jobs,
    print_row,
)
from backtest_pipeline_tests.benchmarks.shapes import SHAPES
from backtest_pipeline_tests.benchmarks.workloads import write_workload

SLOW_MODEL = """
import time


def forecast(sources, origin, rows):
    time.sleep(1)
    newest = sources["panel"].groupby("unique_id")["y"].last()
    return rows.assign(forecast=rows["unique_id"].map(newest))
"""


def benchmark_origins(scratch_directory, options):
    """Memory should grow by no more than the results do."""
    shape = replace(SHAPES["retail"], series=options.series or 1000)
    for count in (4, 40):
        directory = write_workload(
            replace(shape, origins=count), scratch_directory / str(count), options.seed
        )
        (measurement,) = measure_jobs(make_study_job(directory, "ridge"), repeats=options.repeats)
        print_row(
            f"Ridge, audited, {count} origins",
            measurement,
            f"results {measurement.figures['results']:.2f} GB",
        )


def benchmark_history(scratch_directory, options):
    """A fold's time is what one more origin adds on one core, which leaves out loading."""
    shape, few, many = replace(SHAPES["retail"], series=options.series or 1000), 2, 22
    for periods in (shape.periods, 10 * shape.periods):
        jobs = []
        for count in (few, many):
            sized, directory = (
                replace(shape, periods=periods, origins=count),
                scratch_directory / str(count),
            )
            write_workload(sized, directory, options.seed)
            jobs.append(make_study_job(directory, "ridge", audit=False, workers=1))
        short, long = measure_jobs(*jobs, repeats=options.repeats, memory=False)
        fold = (long.seconds - short.seconds) / (many - few)
        print_row(f"Ridge, no audit, {periods:,} days", f"{fold:7.2f} s a fold")


def benchmark_m5(scratch_directory, options):
    shape = replace(SHAPES["m5"], series=options.series or SHAPES["m5"].series)
    directory = write_workload(shape, scratch_directory, options.seed)
    jobs = {
        "m5, boosted, audited": make_study_job(directory, "boosted"),
        "m5, the same as a command": replace(
            make_command_job(directory, "run", "boosted.yaml"),
            reset=lambda: shutil.rmtree(directory / "results", ignore_errors=True),
        ),
    }
    if options.peer_python:
        jobs["m5, mlforecast with Ridge"] = make_mlforecast_job(
            options.peer_python, directory, "ridge"
        )
    for name, measurement in zip(
        jobs, measure_jobs(*jobs.values(), repeats=options.repeats), strict=True
    ):
        print_row(name, measurement)


def benchmark_slow_model(scratch_directory, options):
    """A function that takes a second at each of 26 origins."""
    shape = replace(SHAPES["retail"], series=options.series or 20, horizon=7, origins=26)
    write_workload(shape, scratch_directory, options.seed, {"slow": {"function": "slow.forecast"}})
    (scratch_directory / "slow.py").write_text(SLOW_MODEL)
    jobs = (make_study_job(scratch_directory, "slow", audit=audit) for audit in (False, True))
    plain, audited = measure_jobs(*jobs, repeats=options.repeats, memory=False)
    print_row("A slow function, no audit", plain)
    print_row(
        "A slow function, audited", audited, f"{audited.seconds / plain.seconds:.2f}× as long"
    )


PARTS = {
    "origins": benchmark_origins,
    "history": benchmark_history,
    "m5": benchmark_m5,
    "slow": benchmark_slow_model,
}
