"""Follows docs/guides/other-libraries.md, in the environment that its own commands build."""

import subprocess

import pandas as pd
import pytest
from ruamel.yaml import YAML

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.api.tables import build_sales
from backtest_pipeline_tests.manual.reader import ROOT, extract_code_blocks
from backtest_pipeline_tests.user_model import FIRST_ORIGIN

PAGE = (ROOT / "docs" / "guides" / "other-libraries.md").read_text("utf-8")
INSTALL, RECIPES, SETTINGS, CALL, WITH_RAIN = (code for _, code in extract_code_blocks(PAGE))
# Each library by itself. At the first origin, sales are known up to 30 March.
CALL_DIRECTLY = """
import numpy as np, pandas as pd, recipes
df = pd.read_parquet("known.parquet")
for name in ("ets", "lgbm"):
    getattr(recipes, name)(df, 8, "D").query("ds >= '2024-04-01'").iloc[:, 2:].to_csv(f"{name}.csv")
np.random.seed(0)
future = pd.DataFrame({"ds": pd.date_range("2024-04-01", periods=7)})
output = recipes.prophet(df[df["unique_id"] == "a"], future)
output[["yhat", "yhat_lower", "yhat_upper"]].to_csv("prophet.csv")
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guide")
    subprocess.run(["bash", "-ec", INSTALL], cwd=directory, check=True)
    (directory / "recipes.py").write_text(RECIPES)
    (directory / "with_rain.py").write_text(WITH_RAIN)
    return directory


@pytest.mark.parametrize("module", [RECIPES, WITH_RAIN], ids=["recipes", "with_rain"])
def test_each_recipe_has_three_lines(module):
    assert [len(recipe.strip().splitlines()) for recipe in module.split("\n\n")[1:]] == [3] * 3


@pytest.mark.slow
def test_the_recipes_are_clean_and_equal_the_libraries_own_output(directory, monkeypatch):
    monkeypatch.setattr(
        "backtest_pipeline.engine.plan.Plan.warm_up_origins", []
    )  # eight folds fewer
    tables = shops.make_frames()
    settings = YAML(typ="safe").load(SETTINGS)

    result = run_backtest(shops.write_study(directory, tables, origins=FIRST_ORIGIN, **settings))

    assert result.verdicts == dict.fromkeys(settings["models"], "clean")
    known = tables["sales"][tables["sales"]["reported"] < shops.ORIGINS[0]]
    known = known.groupby(["shop", "date"], as_index=False)["sales"].last()
    known.set_axis(["unique_id", "ds", "y"], axis=1).to_parquet(directory / "known.parquet")
    python = directory / ".venv-models" / "bin" / "python"
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "backtest_pipeline/runtime/portable/bootstrap"))
    subprocess.run([python, "-c", CALL_DIRECTLY], cwd=directory, check=True)
    forecasts = result.forecasts.set_index("model")[["forecast", "q0.1", "q0.9"]]
    for name in ("ets", "lgbm", "prophet"):
        expected = pd.read_csv(directory / f"{name}.csv", index_col=0).to_numpy()
        assert forecasts.loc[name].to_numpy()[: len(expected)] == pytest.approx(expected)


@pytest.mark.slow
def test_the_python_call_runs_and_its_saved_study_gives_the_same_forecasts(directory, monkeypatch):
    monkeypatch.chdir(directory)
    exec(
        CALL.replace("models=models", "models=models, audit=False"),
        names := {"sales": build_sales()},
    )
    result = names["result"]
    assert result.metrics().set_index("model").loc["ets", "mae"] < 10  # The noise is 4.
    again = run_backtest(result.save("saved"), audit=False)
    pd.testing.assert_frame_equal(again.forecasts, result.forecasts)


@pytest.mark.slow
def test_each_library_is_more_accurate_with_the_rain(directory):
    references = ["recipes:ets", "with_rain:arima"]
    references += [f"{m}:{name}" for name in ("lgbm", "prophet") for m in ("recipes", "with_rain")]
    models = {r.replace(":", "_"): {"function": r, "python": ".venv-models"} for r in references}
    study = shops.write_study(
        directory, models={"naive": shops.NAIVE} | models, origins=FIRST_ORIGIN
    )

    result = run_backtest(study, audit=False)

    assert not result.forecasts["fallback"].any()
    errors = result.metrics().set_index("model").loc[list(models), "mae"].to_numpy()
    assert (errors[1::2] < errors[::2]).tolist() == [True] * 3
