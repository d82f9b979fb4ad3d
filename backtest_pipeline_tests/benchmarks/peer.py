"""Each shape and estimator, beside mlforecast's own backtest."""

from collections import defaultdict
from statistics import geometric_mean

from backtest_pipeline_tests.benchmarks.measure import (
    make_mlforecast_job,
    make_study_job,
    measure_jobs,
    print_row,
)
from backtest_pipeline_tests.benchmarks.workloads import write_workload


def benchmark_against_mlforecast(scratch_directory, python, shapes, models, seed, repeats, memory):
    ratios = defaultdict(list)
    for name, shape in shapes.items():
        directory = write_workload(shape, scratch_directory / name, seed)
        for model in models:
            print(f"\n{name}, {model}: {shape.series:,} series of {shape.periods:,} periods")
            audit_modes = {"no audit": False, "audited": True}
            peer_measurement, *measurements = measure_jobs(
                make_mlforecast_job(python, directory, model),
                *(make_study_job(directory, model, audit=audit) for audit in audit_modes.values()),
                repeats=repeats,
                memory=memory,
            )
            print_row(
                "mlforecast, on final values" if shape.versioned else "mlforecast", peer_measurement
            )
            if shape.versioned:
                as_of = make_mlforecast_job(python, directory, model, "as_of")
                print_row("mlforecast, on what was known", *measure_jobs(as_of, memory=False))
            for mode, measurement in zip(audit_modes, measurements, strict=True):
                ratios[model, mode].append(ratio := peer_measurement.seconds / measurement.seconds)
                print_row(f"Ours, {mode}", measurement, f"{ratio:.2f}× as fast")
    print(f"\nGeometric means over {', '.join(shapes)}")
    for (model, mode), speedups in ratios.items():
        print_row(
            f"{model}, {mode}",
            f"{geometric_mean(speedups):.2f}× as fast, at least {min(speedups):.2f}×",
        )
