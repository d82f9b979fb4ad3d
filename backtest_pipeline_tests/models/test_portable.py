import ast
import datetime
import pickle
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from backtest_pipeline.runtime.portable import bootstrap
from backtest_pipeline.runtime.portable.serialization import serialize_message
from backtest_pipeline_tests.environments import create_linked_environment

LIST_MODULES = """
import sys
import backtest_pipeline.runtime.portable.server
for name, module in sys.modules.items():
    if name.startswith("backtest_pipeline"):
        print(module.__file__)
"""
FRAME = pd.DataFrame(
    {
        "text": ["a", None],
        "object": pd.Series(["a", "b"], dtype=object),
        "category": pd.Categorical(["b", "a"], ["b", "a", "c"]),
        "nullable": pd.array([1, None], "Int32"),
        "local": pd.date_range("2024-03-31 01:00", periods=2, freq="h", tz="Europe/Zurich"),
        "date": [datetime.date(2024, 1, 1), None],
        "period": pd.period_range("2024-01", periods=2, freq="M"),
        0: [0.5, float("nan")],
    }
)


def test_every_module_of_the_server_has_python_310_syntax(tmp_path):
    create_linked_environment(tmp_path)
    command = [tmp_path / "bin" / "python", "-E", "-c", LIST_MODULES]
    output = subprocess.check_output(command, cwd=Path(bootstrap.__file__).parent, text=True)
    files = [Path(line) for line in output.splitlines()]
    assert "captured_state.py" in [file.name for file in files]
    for file in files:
        ast.parse(file.read_bytes(), file, feature_version=(3, 10))


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME[:0],
        FRAME.set_index(["text", "local"]),
        FRAME[["text", "text", 0]],
        FRAME.iloc[[1, 0]],
    ],
    ids=["dtypes", "no rows", "index", "duplicate labels", "reordered"],
)
def test_a_frame_is_unchanged_by_serialization(frame):
    pd.testing.assert_frame_equal(pickle.loads(serialize_message(frame)), frame)


def test_a_column_without_an_arrow_type_becomes_text():
    frame = pd.DataFrame({"mixed": [1, "a", Path("b")]})
    assert pickle.loads(serialize_message(frame))["mixed"].tolist() == ["1", "a", "b"]
