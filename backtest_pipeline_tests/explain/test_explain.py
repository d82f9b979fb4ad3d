import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.cli import main
from backtest_pipeline_tests import shops

MARKUP_NAME = "<b>\x1b[2J"
TABLES = shops.make_frames(shops=("a", MARKUP_NAME, "c"))
CODE = """
def forecast(sources, origin, rows):
    return rows.assign(forecast=sources["sales"]["sales"].mean())

def features(sources, origin, rows):
    return rows.assign(twice=2.0 * rows["horizon"])

def fails(sources, origin, rows):
    raise ValueError("no luck")
"""
MODELS = {
    "naive": shops.NAIVE,
    "ridge": shops.RIDGE,
    "own": shops.RIDGE | {"features": {"recent_means": 7, "function": "mine:features"}},
    "tuned": shops.RIDGE | {"grid": {"params": {"alpha": [1, 1e6]}}, "tune": True},
    "theta": {"method": "theta"},
    "mine": {"function": "mine:forecast"},
    "fails": {"function": "mine:fails"},
    "blend": {"ensemble": ["naive", "ridge"]},
    "given": {"forecasts": "vendor.rain"},
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explain")
    (directory / "mine.py").write_text(CODE)
    features = {"defaults": True, "columns": "weather.rain"}
    origins = {"at": ["2024-04-08 06:00", "2024-04-15 06:00"]}
    sources = shops.make_settings()["sources"]
    sources["vendor"] = dict(sources["weather"])
    file = shops.write_study(
        directory, TABLES, models=MODELS, features=features, origins=origins, sources=sources
    )
    return run_backtest(file, audit=False, workers=1)


def get_final_sales(shop):
    rows = TABLES["sales"].query("shop == @shop").sort_values("reported")
    return rows.groupby("date")["sales"].last()


def get_known_sales(shop):
    """Return sales as known on 8 April: up to the 6th, and 10% low (first reports) from 31 March
    on.
    """
    known = get_final_sales(shop)[:"2024-04-06"].copy()
    known["2024-03-31":] *= 0.9
    return known


def test_the_history_is_what_was_known_beside_what_it_became(result):
    history = result.explain("a", "2024-04-08", "naive").history
    np.testing.assert_allclose(history["known"][:-1], get_known_sales("a"))
    np.testing.assert_allclose(history["latest"], get_final_sales("a")[:"2024-04-07"])
    assert list(history["note"][-9:]) == ["", *["revised later"] * 7, "not known yet"]
    assert history["known_since"].iloc[-2] == pd.Timestamp("2024-04-08", tz="UTC")


def test_features_are_in_the_units_of_the_data(result):
    monday, known = (
        result.explain("c", "2024-04-08", "ridge").features.iloc[0],
        get_known_sales("c"),
    )
    rain = (
        TABLES["weather"]
        .set_index(["shop", "date"])
        .sort_values("issued")
        .xs("c")
        .loc[["2024-04-08"]]
    )
    expected = {
        "newest value, same weekday": known["2024-04-01"],
        "2nd newest value, same weekday": known["2024-03-25"],
        "mean of the newest week": known[-7:].mean(),
        "usual change in 1 day, over 52 weeks": known.diff().abs().mean(),
        "weather.rain": rain["rain"].iloc[1],
    }
    assert monday[list(expected)].to_dict() == pytest.approx(expected)
    assert monday["how values as young as the newest were later revised, %"] == pytest.approx(
        100 / 9
    )
    assert monday["weekday"] == "Mon"
    assert not [name for name in monday.index if "_" in name]


@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_model_shows_the_backtests_own_forecast(result, model):
    explanation = result.explain("a", "2024-04-08 06:00", model)
    rows = result.forecasts.query(
        "model == @model and series == 'a' and origin == @shops.ORIGINS[1]"
    )
    np.testing.assert_array_equal(explanation.forecast["forecast"], rows["forecast"])
    np.testing.assert_allclose(
        explanation.forecast["actual"], get_final_sales("a")["2024-04-08":"2024-04-14"]
    )
    expected_texts = {
        "own": "twice, from your function",
        "tuned": "It took the forecast of tuned:alpha=1,",
        "fails": "It failed at this origin: ValueError: no luck",
        "blend": "Weights: naive 50%, ridge 50%",
        "given": "vendor.rain",
        "mine": "weather.rain",
    }
    assert expected_texts.get(model, "Forecast") in repr(explanation)
    assert explanation.features.empty == (model in ("naive", "theta", "blend"))


def test_by_default_it_is_the_largest_error_at_the_newest_origin(result):
    explanation = result.explain(model="naive")
    assert (explanation.series, explanation.origin) == (
        "c",
        shops.ORIGINS[2],
    )  # c sells nine times what a does


def test_names_stay_text_in_html(result):
    page = result.explain(MARKUP_NAME)._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"series": "A"}, 'no series "A". Did you mean "a"'),
        (
            {"origin": "2024-04-09"},
            'not one of the study\'s origins.*nearest is "2024-04-08 06:00"',
        ),
        ({"origin": "Easter"}, '"Easter" is not a time'),
        ({"model": "rigde"}, 'Did you mean "ridge"'),
    ],
)
def test_an_unknown_argument_is_rejected_with_a_suggestion(result, arguments, message):
    with pytest.raises(InputError, match=message):
        result.explain(**arguments)


def test_the_command_needs_no_run_and_shows_nothing_of_a_locked_holdout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke_explain(tables, *options):
        file = shops.write_study(
            tmp_path, tables, holdout={"from": "2024-04-11"}, quantiles=[0.1, 0.9]
        )
        return CliRunner().invoke(main, ["explain", str(file), "--no-audit", *options])

    sales = TABLES["sales"]
    corrupted = sales.assign(sales=sales["sales"].mask(sales["date"] >= "2024-04-11", 7777.0))
    output = invoke_explain(
        TABLES, "--series", MARKUP_NAME, "--origin", "2024-04-08", "--all"
    ).stdout
    again = invoke_explain(
        TABLES | {"sales": corrupted}, "--series", MARKUP_NAME, "--origin", "2024-04-08", "--all"
    )
    assert again.stdout == output and output.count("in the locked holdout") == 4
    assert "q0.9" in output and "\x1b" not in output
    rejected = invoke_explain(TABLES, "--origin", "2024-04-15")
    assert rejected.exit_code == 2 and "holdout is locked" in rejected.output
    assert not list(tmp_path.glob("*.ledger"))


def test_a_model_that_leaks_has_no_forecast_to_explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    models = {"naive": shops.NAIVE, "mine": MODELS["mine"] | {"raw": True}}
    single_source_settings = {
        "sources": {"sales": shops.make_settings()["sources"]["sales"]},
        "features": None,
    }
    file = shops.write_study(tmp_path, models=models, origins={"last": 1}, **single_source_settings)
    outcome = CliRunner().invoke(main, ["explain", str(file)])
    assert outcome.exit_code == 2 and "verdict on it is leak" in outcome.output
