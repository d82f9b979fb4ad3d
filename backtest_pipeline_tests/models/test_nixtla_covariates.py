import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.user_model import FIRST_ORIGIN, FUNCTION, get_user_model_values

MODULE = """
from pathlib import Path
from backtest_pipeline import nixtla_layout
@nixtla_layout({options})
def forecast(df, future, {parameters}):
    for name, frame in dict(locals()).items():
        if frame is not None:
            frame.to_parquet(Path(__file__).with_name(name))
    return future.assign(model=1.0)
"""


def run_function(directory, options="", parameters="", tables=None):
    (directory / "mine.py").write_text(MODULE.format(options=options, parameters=parameters))
    models = {"naive": shops.NAIVE, "mine": FUNCTION}
    return run_backtest(
        shops.write_study(directory, tables, models=models, origins=FIRST_ORIGIN), audit=False
    )


def test_covariates_are_the_newest_versions_known_at_the_origin(tmp_path):
    tables = shops.make_frames()
    # No row for 3 April.
    tables["weather"] = weather = (
        tables["weather"].query("date.dt.dayofyear != 94").assign(sky="grey")
    )

    result = run_function(tmp_path, parameters="X_df", tables=tables)

    assert set(get_user_model_values(result)) == {1.0}
    known = weather[weather["issued"] < shops.ORIGINS[0]].sort_values("issued")
    expected = known.groupby(["shop", "date"])["rain"].last()
    for shop in "abc":
        expected[shop, pd.Timestamp("2024-04-03")] = expected[shop, pd.Timestamp("2024-04-02")]
    # Sales are known up to 30 March.
    spans = {"df": ("01-01", "03-30"), "X_df": ("03-31", "04-07"), "future": ("04-01", "04-07")}
    for name, (start, end) in spans.items():
        frame = pd.read_parquet(tmp_path / name).set_index(["unique_id", "ds"])
        days = pd.date_range(f"2024-{start}", f"2024-{end}")
        assert list(frame.index) == [(shop, day) for shop in "abc" for day in days]
        assert list(frame) == (["y", "weather.rain"] if name == "df" else ["weather.rain"])
        assert frame["weather.rain"].tolist() == expected[frame.index].tolist()


@pytest.mark.parametrize(
    ("options", "parameters", "expected"),
    [
        ("", "", []),
        ("covariates=False", "X_df", []),
        ("covariates=True", "", ["weather.rain"]),
        ("covariates=['weather.sky']", "", ["weather.sky"]),
    ],
)
def test_a_function_gets_only_the_covariates_it_requests(tmp_path, options, parameters, expected):
    tables = shops.make_frames()
    tables["weather"]["sky"] = "grey"
    run_function(tmp_path, options, parameters, tables)
    assert list(pd.read_parquet(tmp_path / "df")) == ["unique_id", "ds", "y", *expected]
    assert list(pd.read_parquet(tmp_path / "future")) == ["unique_id", "ds", *expected]


def test_an_unknown_covariate_fails_with_the_nearest_name(tmp_path):
    (error,) = get_user_model_values(run_function(tmp_path, "covariates=['weather.rian']"), "error")
    assert 'Did you mean "weather.rain"?' in error
