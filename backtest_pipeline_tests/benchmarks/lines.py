"""Loading a long log of sales lines, beside pandas reading and summing it."""

import numpy as np
import pyarrow as pa
from pyarrow import csv

from backtest_pipeline_tests.benchmarks.measure import make_python_job, measure_jobs, print_row

STUDY = """
name: till
timezone: Europe/Zurich
frequency: 1 day
target: till.units
sources:
  till: {path: till.csv, rows: events, series: [shop, item], time: sold_at, aggregate: sum,
         available_after: 1 hour}
origins: {at: 2024-12-02 06:00}
horizon: 7
models: {last_week: {seasonal_naive: 7}}
"""
IMPORTS = """
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources
"""
LOAD = """
study = load_study("study.yaml")
Archive(study, load_sources(study))
"""
READ_AND_SUM = """
lines = pandas.read_csv("till.csv", parse_dates=["sold_at"])
lines.groupby(["shop", "item", lines["sold_at"].dt.floor("D")])["units"].sum()
"""


def benchmark_sales_lines(directory, count, seed, repeats):
    _write_sales_lines(directory / "till.csv", count, seed)
    (directory / "study.yaml").write_text(STUDY)
    jobs = make_python_job(directory, LOAD, IMPORTS), make_python_job(directory, READ_AND_SUM)
    pipeline_measurement, pandas_measurement = measure_jobs(*jobs, repeats=repeats)
    print_row(f"{count:,} sales lines, pandas", pandas_measurement)
    print_row(
        f"{count:,} sales lines, ours",
        pipeline_measurement,
        f"{pandas_measurement.seconds / pipeline_measurement.seconds:.2f}× as fast",
    )


def _write_sales_lines(file, count, seed):
    """Two years of 20 shops and 100 items, shuffled, with times to the second."""
    draw = np.random.default_rng(seed).integers
    seconds = draw(730, size=count) * 86_400 + draw(8 * 3600, 20 * 3600, count)
    columns = {
        "sold_at": np.datetime64("2023-01-01", "s") + seconds,
        "shop": pa.array([f"S{n:02}" for n in range(20)]).take(draw(20, size=count)),
        "item": pa.array([f"item{n:03}" for n in range(100)]).take(draw(100, size=count)),
        "units": draw(1, 5, count),
    }
    csv.write_csv(pa.table(columns), file, csv.WriteOptions(quoting_style="none"))
