from contextlib import closing
from copy import copy

import pytest

from backtest_pipeline.auditing.targets.script import audit
from backtest_pipeline.auditing.targets.script.running.interpreter import Interpreter
from backtest_pipeline_tests.auditing.script.bakery import write_sales


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    write_sales()
    return directory


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    with closing(Interpreter(None, tmp_path_factory.mktemp("python"))) as started:
        yield started


@pytest.fixture
def warm_python(interpreter, monkeypatch):
    """A module's audits share one interpreter, since imports take longer than these scripts."""
    shared_interpreter = copy(interpreter)
    shared_interpreter.close = lambda: None
    monkeypatch.setattr(
        audit,
        "Interpreter",
        lambda python, directory: Interpreter(python, directory) if python else shared_interpreter,
    )
