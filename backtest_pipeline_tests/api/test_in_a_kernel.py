"""Tests that run in a real Jupyter kernel."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def execute_notebook(notebook, directory, *extra_cells):
    """Run `notebook` with `extra_cells` appended, and return the outputs of its code cells."""
    notebook.cells += map(nbformat.v4.new_code_cell, extra_cells)
    client = NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(directory)}})
    client.execute(env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"})
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def join_text_outputs(outputs):
    return "".join(output.get("text", "") for output in outputs)


def test_the_guide_goes_from_a_frame_to_a_study_with_the_same_forecasts(tmp_path):
    (directory := tmp_path / "docs" / "guides").mkdir(parents=True)
    (tmp_path / "data").symlink_to(ROOT / "data")
    guide = nbformat.read(ROOT / "docs" / "guides" / "notebook.ipynb", 4)
    assert not any(cell.get("outputs") for cell in guide.cells)

    _, table, plot, forecast, _, last = execute_notebook(
        guide,
        directory,
        "import sys; result.forecasts.to_parquet('../own.pq'); print('dagster' in sys.modules)",
    )

    assert [output.output_type for output in table] == ["display_data", "execute_result"]
    assert "Verdict: clean" in table[-1].data["text/html"]
    traces = plot[-1].data["application/vnd.plotly.v1+json"]["data"]
    assert {"Actual", "last_week"} < {trace["name"] for trace in traces}
    assert "2026-01-0" in forecast[-1].data["text/plain"]
    assert join_text_outputs(last) == "False\n"
    assert [entry.name for entry in directory.iterdir()] == ["pedestrians"]
    command = [sys.executable, "-m", "backtest_pipeline", "run", "pedestrians", "--out", "out"]
    command += ["--no-audit"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True, timeout=300)
    notebook_forecasts, saved = map(
        pd.read_parquet, (directory / "../own.pq", directory / "out/forecasts.parquet")
    )
    assert len(notebook_forecasts) == 3 * 21 * 8 * 7
    pd.testing.assert_frame_equal(saved, notebook_forecasts)


USED_OPENMP = """
import numpy as np
from lightgbm import LGBMRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from backtest_pipeline import backtest
from backtest_pipeline_tests.api.tables import FAST_OPTIONS, build_sales

rows = np.random.rand(500, 5)
boosted = {
    "lgbm": LGBMRegressor(n_estimators=3, n_jobs=2, verbose=-1).fit(rows, rows[:, 0]),
    "hgb": HistGradientBoostingRegressor(max_iter=3).fit(rows, rows[:, 0]),
}
def talks(sources, origin, rows):
    print("called at", origin.day)
    return rows.assign(forecast=sources["data"]["units"].mean())
models = boosted | {"talks": talks}
print(backtest(build_sales(), models=models, workers=2, **FAST_OPTIONS).verdicts)
"""
USED_POLARS = """
import polars as pl
whole = pl.from_pandas(build_sales())
whole.group_by("shop").len()

def honest(sources, origin, rows):
    means = pl.from_pandas(sources["data"]).group_by("shop").agg(forecast=pl.mean("units"))
    return pl.from_pandas(rows).join(means, on="shop")

def peeks(sources, origin, rows):
    return rows.merge(whole.group_by("shop").agg(forecast=pl.mean("units")).to_pandas())

def fails(sources, origin, rows):
    return 1 / 0

result = backtest(whole, models=[honest, peeks, fails], **FAST_OPTIONS | {"progress": True})
print(result.verdicts, len(result.forecast("honest")))
"""
AUDITED = """
from backtest_pipeline import audit
whole.write_parquet("whole.parquet")

def reads(sources, origin):
    known = pl.from_pandas(sources["sales"]).filter(pl.col("available_at") < origin)
    both = known, pl.read_parquet("whole.parquet")
    return [each["units"].sum() for each in both]

stamped = build_sales().assign(available_at=lambda df: df["day"])
print(audit(reads, {"sales": stamped}, "2024-03-01", timeout=60).verdict)
"""


def test_a_kernel_whose_libraries_have_started_threads_does_not_hang(tmp_path):
    cells = USED_OPENMP, USED_POLARS, AUDITED
    openmp, polars, audited = execute_notebook(nbformat.v4.new_notebook(), tmp_path, *cells)

    assert "'lgbm': 'clean', 'hgb': 'clean', 'talks': 'clean'" in join_text_outputs(openmp)
    assert join_text_outputs(openmp).count("called at 18") == 1
    assert "'honest': 'clean', 'peeks': 'bypass', 'fails': 'inconclusive'} 14" in join_text_outputs(
        polars
    )
    assert "in fails\n    return 1 / 0" in join_text_outputs(polars)
    assert join_text_outputs(audited) == "bypass\n"
