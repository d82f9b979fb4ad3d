import pandas as pd
import pytest

from backtest_pipeline import assert_study_is_clean, run_backtest
from backtest_pipeline_tests import shops

ONE_ORIGIN = {"at": ["2024-04-01 06:00"]}
MEAN = """
import numpy as np
def forecast(sources, origin, rows):
    sales = sources["sales"]
    {cut}
    return rows.assign(forecast=rows["shop"].map(sales.groupby("shop")["sales"].mean()){more})
"""


def write_function_study(tmp_path, code, origins=ONE_ORIGIN, **options):
    (tmp_path / "mine.py").write_text(code)
    models = {"naive": shops.NAIVE, "mine": {"function": "mine:forecast"} | options}
    return shops.write_study(tmp_path, models=models, origins=origins)


def test_a_function_gets_the_snapshot_in_its_own_column_names(tmp_path):
    code = """
import pandas as pd
def forecast(sources, origin):
    sales = sources["sales"]
    assert set(sales) == {"shop", "date", "reported", "sales", "available_at"}
    assert sales["shop"].dtype == "str" and sales["date"].max() == pd.Timestamp("2024-03-30")
    days = pd.DataFrame({"date": pd.date_range(origin.date(), periods=10)})
    last = sales.sort_values("date").groupby("shop")["sales"].last().rename("forecast")
    return last.reset_index().merge(days, how="cross").iloc[::-1]
"""
    result = run_backtest(write_function_study(tmp_path, code))
    first_reports = (
        shops.make_frames()["sales"].query("'2024-03-30' <= date <= '2024-03-30'")["sales"].head(3)
    )
    assert result.ok
    assert result.forecasts.query("model == 'mine'")["forecast"].tolist() == list(
        first_reports.repeat(7)
    )


@pytest.mark.slow
def test_a_raw_function_that_filters_on_its_availability_column_with_le_leaks(tmp_path):
    file = write_function_study(
        tmp_path, MEAN.format(cut='sales = sales[sales["reported"] <= origin]', more=""), raw=True
    )
    result = run_backtest(file)
    assert (result.verdicts, result.leaking_sources) == (
        {"naive": "clean", "mine": "leak"},
        ["sales"],
    )
    assert list(result.summary()["models"]) == ["naive"] == list(result.forecasts["model"].unique())
    with pytest.raises(AssertionError, match="Look for <= where < is meant"):
        assert_study_is_clean(file)


def test_a_raw_function_may_filter_by_date_when_the_delay_is_configured(tmp_path):
    code = """
import pandas as pd
def forecast(sources, origin, rows):
    y = sources["y"]
    known = y[y["t"] + pd.Timedelta(days=3) < origin.tz_localize(None)]
    size = sources["about"].set_index("s")["size"]
    return rows.assign(forecast=known["y"].mean() + rows["s"].map(size) / size.mean())
"""
    (tmp_path / "mine.py").write_text(code)
    frames = {"y": shops.make_counting_series(pd.date_range("2024-01-01", periods=120))}
    frames["about"] = pd.DataFrame({"s": ["a", "b"], "size": [3.0, 4.0]})
    sources = {
        "y": {"path": "y.parquet", "series": "s", "time": "t", "available_after": "2 days"},
        "about": {"path": "about.parquet", "series": "s", "available": "always"},
    }
    models = {"mine": {"function": "mine:forecast", "raw": True}}
    settings = {"target": "y.y", "features": None, "models": models, "origins": ONE_ORIGIN}
    file = shops.write_study(tmp_path, frames, sources=sources, **settings)
    assert run_backtest(file).verdict == "clean"


@pytest.mark.parametrize(
    ("cut", "more", "verdict"),
    [
        ("", " * np.random.normal(1, 0.1)", "nondeterministic"),
        ("", ".fillna(0).clip(1, 1)", "inconclusive"),
        (
            'import pandas; sales = pandas.read_parquet(__file__[:-7] + "sales.parquet")',
            "",
            "bypass",
        ),
    ],
)
def test_each_verdict_belongs_to_its_model_alone(tmp_path, cut, more, verdict):
    result = run_backtest(write_function_study(tmp_path, MEAN.format(cut=cut, more=more)))
    assert (result.verdicts, result.ok) == ({"naive": "clean", "mine": verdict}, False)


@pytest.mark.parametrize("audit", [True, False])
def test_a_fold_that_fails_is_recorded_and_takes_the_baselines_forecast(tmp_path, audit):
    code = MEAN.format(cut="assert origin.day != 8, 'no forecast today'", more="")
    result = run_backtest(
        write_function_study(tmp_path, code, shops.make_settings()["origins"]), audit=audit
    )
    (failed,) = result.failed_folds
    assert (failed["model"], failed["origin"]) == ("mine", shops.ORIGINS[1])
    assert "no forecast today" in failed["error"]
    naive, mine = (rows.reset_index() for _, rows in result.forecasts.groupby("model", sort=False))
    assert mine["fallback"].tolist() == [False] * 21 + [True] * 21 + [False] * 21
    assert (mine["forecast"] == naive["forecast"]).equals(mine["fallback"])
    assert (result.ok, result.incomplete) == (False, ["mine"])


def test_missing_and_infinite_forecasts_are_failures_and_never_dropped_rows(tmp_path):
    code = MEAN.format(cut="rows = rows.iloc[1:]", more=' / (rows["horizon"] != 7)')
    result = run_backtest(write_function_study(tmp_path, code), audit=False)
    assert result.failed_folds[0]["error"] == "4 of 21 forecasts are missing or not finite."
    assert len(result.forecasts) == 42


FEATURES = """
def extra(sources, origin, rows):
    weather = {weather}
    wet = weather.drop_duplicates(["shop", "date"], keep="last").assign(wet=lambda w: w["rain"] * 2)
    return rows.merge(wet[["shop", "date", "wet"]], how="left")
"""


@pytest.mark.parametrize(
    ("weather", "verdict"),
    [
        ('sources["weather"]', "clean"),
        ('__import__("pandas").read_parquet(__file__[:-7] + "weather.parquet")', "bypass"),
    ],
)
def test_a_feature_function_is_used_and_audited(tmp_path, weather, verdict):
    (tmp_path / "mine.py").write_text(FEATURES.format(weather=weather))
    features = {"calendar": ["weekday"], "function": "mine:extra"}
    file = shops.write_study(
        tmp_path, features=features, origins=ONE_ORIGIN, training={"window": "5 weeks"}
    )
    result = run_backtest(file)
    assert result.verdicts == {"naive": "clean", "ridge": verdict}
    if verdict == "clean":
        naive, ridge = result.metrics()["mae"]
        assert ridge < 0.75 * naive


def test_an_estimator_with_noise_of_its_own_is_nondeterministic(tmp_path):
    (tmp_path / "mine.py").write_text("""
import numpy as np
from sklearn.linear_model import Ridge
class Noisy(Ridge):
    def predict(self, X):
        return super().predict(X) + np.random.normal(0, 0.1, len(X))
""")
    result = run_backtest(shops.write_study(tmp_path, models={"m": {"estimator": "mine.Noisy"}}))
    assert result.verdict == "nondeterministic"
    assert "Seed it" in next(check.message for check in result.checks if not check.passed)


CAPTURES_FINAL_SALES = """
from backtest_pipeline_tests import shops
FINAL = shops.make_frames()["sales"].drop_duplicates(["shop", "date"], keep="last")
def extra(sources, origin, rows):
    return rows.merge(FINAL[["shop", "date", "sales"]], how="left")
"""


@pytest.mark.slow
def test_a_feature_function_that_holds_the_future_in_its_module_bypasses(tmp_path):
    (tmp_path / "held.py").write_text(CAPTURES_FINAL_SALES)
    origins, features = {"at": ["2024-02-12 06:00"]}, {"function": "held:extra"}
    result = run_backtest(shops.write_study(tmp_path, origins=origins, features=features))
    assert result.verdicts == {"naive": "clean", "ridge": "bypass"}


@pytest.mark.parametrize(
    "definition",
    [
        "def forecast(sources, origin: pd.Timestamp, rows: pd.DataFrame) -> pd.DataFrame:\n"
        "    return rows.assign(forecast=3.0)",
        "@nixtla_layout\ndef forecast(df: pd.DataFrame, future: pd.DataFrame):\n"
        "    return future.assign(forecast=3.0)",
    ],
    ids=["plain", "nixtla_layout"],
)
def test_annotations_of_a_function_are_not_evaluated(tmp_path, definition):
    study = write_function_study(
        tmp_path, f"from backtest_pipeline import nixtla_layout\n{definition}"
    )
    forecasts = run_backtest(study, audit=False).forecasts
    assert set(forecasts.query("model == 'mine'")["forecast"]) == {3.0}
