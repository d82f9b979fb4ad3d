import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from backtest_pipeline import backtest
from backtest_pipeline_tests.api.tables import (
    FAST_OPTIONS,
    build_sales,
    forecast_known_mean,
    get_model_column,
)

SALES = build_sales()
KNOWN_MEAN = SALES[SALES["day"] <= "2024-03-16"].groupby("shop")["units"].mean()


def run_frame_backtest(models, **keys):
    return backtest(SALES, models=models, **FAST_OPTIONS | {"audit": False} | keys)


def test_objects_forecast_as_their_settings_in_a_study_do():
    class Handmade:
        def fit(self, rows, labels):
            self.inner = Ridge(alpha=50).fit(rows, labels)

        def predict(self, rows):
            return self.inner.predict(rows)

    written = {"estimator": "sklearn.linear_model.Ridge", "params": {"alpha": 50}}
    fitted = Ridge(alpha=50).fit([[0], [1]], [5, 9])
    slope = fitted.coef_[0]
    same = {
        "fitted": fitted,
        "a class": {"estimator": Ridge, "params": {"alpha": np.float64(50)}},
        "handmade": Handmade,
        "a lambda inside": make_pipeline(FunctionTransformer(lambda x: x), Ridge(alpha=50)),
    }
    scaled = written | {"steps": ["sklearn.preprocessing.StandardScaler"]}
    pipeline = make_pipeline(StandardScaler(), Ridge(alpha=50))

    result = run_frame_backtest(
        same | {"written": written, "scaled": scaled, "pipe": pipeline, "other": Ridge()}
    )

    for name in same:
        np.testing.assert_allclose(
            get_model_column(result, name), get_model_column(result, "written"), err_msg=name
        )
    np.testing.assert_allclose(get_model_column(result, "pipe"), get_model_column(result, "scaled"))
    assert not np.allclose(get_model_column(result, "other"), get_model_column(result, "written"))
    assert fitted.coef_.tolist() == [slope]


def test_functions_come_as_partials_lambdas_features_and_metrics():
    def ahead(sources, origin, rows):
        return rows.assign(tenfold=rows["horizon"] * 10)

    models = {
        "twice": partial(forecast_known_mean, times=2),
        "lambda": lambda sources, origin, rows: forecast_known_mean(sources, origin, rows, 3),
        "ridge": {"estimator": Ridge(), "features": {"function": ahead}},
    }
    result = run_frame_backtest(
        models, metrics={"highest": lambda actual, forecast: forecast.max()}
    )

    np.testing.assert_allclose(get_model_column(result, "twice"), np.repeat(2 * KNOWN_MEAN, 7))
    highest = result.metrics().set_index("model")["highest"]
    assert highest["lambda"] == pytest.approx(3 * KNOWN_MEAN["south"])
    features = result.explain("north", model="ridge").features
    assert features.filter(like="tenfold").iloc[:2, 0].tolist() == [10, 20], features.columns


def test_a_redefined_function_is_never_stale():
    for times in (1, 2):
        cell = {"__name__": "__main__"}
        exec(f"def mine(sources, origin, rows): return rows.assign(forecast={times})", cell)
        assert set(get_model_column(run_frame_backtest(cell["mine"]), "mine")) == {times}


def test_a_model_that_fails_warns_with_its_own_traceback_and_has_no_score():
    def inner():
        return {}["absent"]

    with pytest.warns(UserWarning, match='"broken" failed at 1 of 1') as caught:
        result = run_frame_backtest({"broken": lambda sources, origin: inner()})

    message = str(caught[0].message)
    assert 'in inner\n    return {}["absent"]' in message
    assert "engine" not in message
    assert caught[0].filename == __file__
    assert np.isnan(result.metrics().set_index("model").at["broken", "mae"])
    assert not result.ok


def audit_capturing_function(captured, look_up):
    """Return the verdict and warnings of a function that reads `captured` as well as its sources.

    It reads the sources so that the positive control passes.
    """

    def mine(sources, origin, rows):
        return forecast_known_mean(
            sources, origin, rows, times=1 + look_up(captured, origin.tz_localize(None))
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run_frame_backtest(mine, audit=True)
    return result.verdicts["mine"], [str(warning.message) for warning in caught]


def test_a_function_that_reads_the_whole_frame_is_caught():
    word, (warning,) = audit_capturing_function(
        SALES, lambda df, origin: df["units"][df["day"] < origin].sum()
    )
    assert word == "bypass"
    assert "(captured)" in warning


@pytest.mark.slow
def test_a_frame_that_is_bound_as_a_parameter_is_caught():
    def mine(sources, origin, rows, table):
        return forecast_known_mean(sources, origin, rows, table["units"].mean())

    with pytest.warns(UserWarning, match=r"did not pass the audit(?s:.*)\(table\)"):
        assert (
            run_frame_backtest(partial(mine, table=SALES), audit=True).verdicts["mine"] == "bypass"
        )


def test_honest_constants_tables_and_leftovers_are_clean_without_a_warning():
    days = pd.to_datetime(["2024-01-01", "2024-02-14", "2024-03-20"])
    cell = {
        "__name__": "__main__",
        "holidays": pd.DataFrame({"day": days, "units": [2.0, 5.0, 3.0]}),
        "prices": pd.Series(np.arange(100) % 37 + 0.99),
        "weights": np.exp(-np.arange(28) / 7),
        "third": 1 / 3,
        "past": SALES[SALES["day"] < "2024-03-01"].assign(units=lambda df: df["units"] / 1.07),
        "shop": SALES["units"] / SALES["units"].mean(),  # only an attribute in the function
        "ridge": Ridge().fit([[0], [1]], [5, 9]),
    }
    exec(
        "def mine(sources, origin, rows):\n"
        "    known = sources['data']\n"
        "    level = ridge.fit(known[['units']] * 0, known.units).intercept_\n"
        "    held = holidays.units.sum() + prices.sum() + weights.sum() + past.units.sum()\n"
        "    return rows.assign(forecast=third * level + held + len(rows.shop))",
        cell,
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert run_frame_backtest(cell["mine"], audit=True).verdicts["mine"] == "clean"


def test_numbers_that_the_audit_cannot_trace_give_a_warning():
    index = SALES.groupby("shop")["units"].mean() / SALES["units"].median()
    word, (warning,) = audit_capturing_function(index, lambda held, _: held["north"])
    assert word == "clean"
    assert "uses captured, made before the backtest" in warning


def test_a_pipeline_gets_named_columns_and_its_last_step_the_weights():
    class ByWeight(DummyRegressor):
        def fit(self, rows, labels, sample_weight):
            spread = sample_weight.max() / sample_weight.min()
            return super().fit(rows, np.full(len(labels), spread + 1000 * rows.shape[1]))

    def build_selecting_model(columns):
        pipeline = make_pipeline(make_column_transformer((StandardScaler(), columns)), ByWeight())
        return {"estimator": pipeline, "transform": "none"}

    models = {
        "by name": build_selecting_model(["price", "mean_7"]),
        "by pattern": build_selecting_model(make_column_selector("^mean_7$")),
        "raw": build_selecting_model("shop"),
    }
    frame = SALES.assign(price=np.arange(len(SALES)) % 5)
    keys = {"known_ahead": {"price": "30 days"}, "target": "units", "audit": False}
    with pytest.warns(UserWarning, match=r'asks for "shop"(?s:.*)data\.price'):
        result = backtest(
            frame, models=models, training={"half_life": "2 weeks"}, **FAST_OPTIONS | keys
        )

    halvings = 68 / 14  # from 8 January, the first origin with a history, to 16 March
    np.testing.assert_allclose(get_model_column(result, "by name"), 2000 + 2**halvings)
    np.testing.assert_allclose(get_model_column(result, "by pattern"), 1000 + 2**halvings)


def test_a_second_call_says_what_has_changed():
    def run_again(times, alpha):
        cell = {"__name__": "__main__", "known_mean": forecast_known_mean, "times": times}
        exec(
            "def mine(sources, origin, rows): return known_mean(sources, origin, rows, times)", cell
        )
        return run_frame_backtest([cell["mine"], Ridge(alpha=alpha)], name="again")

    first, second = run_again(1, 2), run_again(1, 3)
    assert first.since_last_run is None
    assert second.since_last_run.endswith("Changed: models.Ridge.params.alpha (was 2, now 3).")
    actual = SALES["units"][SALES["day"] >= "2024-03-18"]
    once, twice = (
        abs(n * np.repeat(KNOWN_MEAN.values, 7) - actual).sum() / actual.sum() for n in (1, 2)
    )
    line = f"WAPE of mine went from {once:.2%} to {twice:.1%}. Changed: the code of mine."
    third = run_again(2, 3)
    assert line in repr(third)
    assert line in third._repr_html_()
