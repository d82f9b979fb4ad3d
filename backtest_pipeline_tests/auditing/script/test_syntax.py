"""Compound statements, top-level await, and scripts for other Python versions."""

import os
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest

from backtest_pipeline.auditing.targets.script.audit import audit_script
from backtest_pipeline_tests.auditing.script.bakery import READ_CODE, get_reported_line, run_audit

pytestmark = pytest.mark.usefixtures("warm_python")
LEAK = "level = sum(sold) / 60  # leak"
FORECAST = "pred = {day: level + sold[49] for day in days[50:]}"
ASYNC_SCRIPT = f"""\
import asyncio, contextlib
async def generate():
    yield 1
async def main():
    async with contextlib.AsyncExitStack():
        async for _ in generate():
            level = await asyncio.sleep(0.001, sum(sold) / 60)  # leak
    return level
level = asyncio.run(main())
{FORECAST}"""


def get_leak_line(code):
    return next(n for n, line in enumerate(code.split("\n"), 1) if line.endswith("# leak"))


def find_python(version):
    installed = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser() / "versions"
    for python in [*installed.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if python and not subprocess.run([python, "-V"], capture_output=True).returncode:
            return str(python)
    pytest.skip(f"requires Python {version}")


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param(f'match "mean":\n    case "mean":\n        {LEAK}', id="match"),
        pytest.param(
            f"try:\n    raise ExceptionGroup('', [OSError()])\nexcept* OSError:\n    {LEAK}",
            marks=pytest.mark.slow,
            id="try*",
        ),
        pytest.param(
            "type Values = list[float]\ndef mean[T](values: Values) -> T:\n"
            "    return sum(values) / 60  # leak\nlevel = mean(sold)",
            marks=pytest.mark.slow,
            id="type parameters",
        ),
        pytest.param(
            "mean = sum(sold) / 60  # leak\nmatch [mean]:\n    case [level]:\n        pass",
            marks=pytest.mark.slow,
            id="capture pattern",
        ),
        pytest.param(ASYNC_SCRIPT, marks=pytest.mark.slow, id="async"),
    ],
)
def test_leak_in_a_compound_statement_is_reported_at_its_own_line(statement):
    assert get_reported_line(run_audit(f"{statement}\n{FORECAST}")) == get_leak_line(statement)


def test_notebook_may_await_at_top_level():
    sources = [
        "import asyncio\nawait asyncio.sleep(0)\n%matplotlib inline\n"
        "task = asyncio.create_task(asyncio.sleep(0.001))",
        f"{READ_CODE}await task\nlevel = await asyncio.sleep(0, sum(sold) / 60)\n{FORECAST}",
    ]
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "plan.ipynb")
    result = audit_script(["plan.ipynb"], ["sales.csv:day"], "pred")
    assert str(result.findings[0].place) == "plan.ipynb, cell 2, line 5"


def test_script_with_python_315_syntax_is_parsed_by_its_own_interpreter():
    # The output has no dates, so the verdict depends on finding `test` in the parsed script.
    code = f"""lazy import json
train, test = sold[:50], sold[50:]
merged = {{**each for each in [dict(a=1)]}}
{LEAK}
pred = [*pair for pair in [[level + train[-1]] * 2] * 5]
mae = sum(abs(forecast - actual) for forecast, actual in zip(pred, test)) / 10"""
    assert get_reported_line(run_audit(code, python=find_python("3.15"))) == get_leak_line(code)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.15"])
def test_leak_is_found_in_each_supported_python(version, project):
    listing = f"""import glob, os, pathlib
directory = pathlib.Path(os.sep, *{project.parts[1:]})
(directory / "new.txt").write_text("")
assert [path.name for path in directory.glob("*.txt")] == ["new.txt"]
assert glob.glob(str(directory / "new.txt")) and (directory / "new.txt").exists()
"""
    code = listing + ASYNC_SCRIPT
    assert get_reported_line(run_audit(code, python=find_python(version))) == get_leak_line(code)
    assert not Path("new.txt").exists()
