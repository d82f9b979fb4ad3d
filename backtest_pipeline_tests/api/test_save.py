import importlib
import re
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler

from backtest_pipeline import InputError, backtest, load_study, run_backtest
from backtest_pipeline_tests.api.tables import FAST_OPTIONS, build_sales

MODULE = """
from factor import FACTOR

def scaled(sources, origin, rows, by):
    return rows.assign(forecast=FACTOR * by[0])
"""


def run_frame_backtest(models, frame=None, **keys):
    frame = build_sales() if frame is None else frame
    return backtest(frame, models=models, audit=False, **FAST_OPTIONS | keys)


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    """A module beside the notebook, which imports another."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_models.py").write_text(MODULE)
    (tmp_path / "factor.py").write_text("FACTOR = 2")
    yield importlib.import_module("my_models")
    del sys.modules["my_models"], sys.modules["factor"]


def test_a_saved_study_gives_the_same_forecasts_wherever_it_is_moved(user_module, tmp_path):
    inner = TransformedTargetRegressor(Ridge(alpha=1e-05), func=np.arcsinh, inverse_func=np.sinh)
    means = make_column_selector("mean", dtype_include=np.number)
    models = {
        "no: 1": make_pipeline(make_column_transformer((MinMaxScaler((-1, 1)), means)), inner),
        "mine": {"function": user_module.scaled, "params": {"by": [3]}},
    }
    frame = build_sales().assign(note=[1, "a"] * 84).set_index("day")
    result = run_frame_backtest(models, frame, where={"shop": "north"}, series="shop", text="note")

    assert result.save("sales") == tmp_path.joinpath("sales", "study.yaml").relative_to(tmp_path)

    for file in tmp_path.glob("*.py"):
        file.unlink()
    again = run_backtest((tmp_path / "sales").rename(tmp_path / "moved"), audit=False)
    assert again.study.name == "sales"
    assert again.forecasts["forecast"].tolist()[-7:] == [6] * 7
    pd.testing.assert_frame_equal(again.forecasts, result.forecasts)


def test_the_saved_study_says_which_line_makes_it_live(tmp_path):
    file = run_frame_backtest("naive").save(tmp_path)
    (line,) = re.findall(r"^#   (origins: .*)", text := file.read_text(), re.M)
    file.write_text(re.sub(r"(?m)^origins: .*", line, text))
    origins = load_study(file).origins
    assert origins.is_live
    assert (origins.every, origins.from_) == ("Monday 06:00", pd.Timestamp("2024-03-18"))


def test_a_module_that_was_edited_after_its_import_is_not_saved(user_module, tmp_path):
    result = run_frame_backtest({"mine": {"function": user_module.scaled, "params": {"by": [3]}}})
    (tmp_path / "factor.py").write_text("FACTOR = 5")
    with pytest.raises(InputError, match='"mine" gives other forecasts'):
        result.save("sales")
    assert not (tmp_path / "sales").exists()


def test_what_has_no_module_is_named_and_nothing_is_written(tmp_path):
    def own(sources, origin, rows):
        return rows.assign(forecast=1)

    result = run_frame_backtest(
        {"a": own, "b": make_pipeline(FunctionTransformer(lambda x: x), Ridge())}
    )
    with pytest.raises(InputError, match="move into a module") as refusal:
        result.save(tmp_path / "sales")
    assert '"a" needs the function own\n  "b_step" needs a lambda' in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "data.parquet").write_text("mine")
    with pytest.raises(InputError, match=r"already holds data\.parquet"):
        run_frame_backtest("naive").save(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
