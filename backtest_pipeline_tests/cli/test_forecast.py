import numpy as np
import openpyxl
import pandas as pd
import pytest
from ruamel.yaml import YAML

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline_tests import chain, shops
from backtest_pipeline_tests.live_shops import FAILING_CODE, invoke_cli, travel_to

VALUE_COLUMNS = ["forecast", "q0.1", "q0.9"]
NAIVE = {"naive": shops.NAIVE}
LEAKING_MODEL_CODE = (
    'def forecast(s, origin, rows): return rows.assign(forecast=s["sales"]["units"].mean())'
)


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_shuffled_log_gives_a_workbook_with_the_backtests_numbers(tmp_path):
    sales, random = chain.make_frames(shops="a")["sales"], np.random.default_rng(0)
    lines = sales.loc[sales.index.repeat(sales["units"] // 4), ["date", "item"]].assign(units=1)
    lines["date"] += pd.to_timedelta(random.integers(480, 1080, len(lines)), "min")
    lines.sample(frac=1, random_state=0).to_csv("till.csv", index=False)
    options = ["--available-after", "1 hour", "--timezone", "Europe/Zurich", "--target", "units"]
    assert invoke_cli("init", "cafe", "--from", "till.csv", *options).exit_code == 0
    best = run_backtest("cafe", out="results/cafe", audit=False).summary()["best_model"]
    assert invoke_cli("forecast", "cafe", "-o", "next.xlsx").exit_code == 0
    sheet, settings = (
        pd.read_excel("next.xlsx", engine="openpyxl"),
        YAML().load(tmp_path / "cafe" / "study.yaml"),
    )
    day_after = lines["date"].max().ceil("D")
    assert (set(sheet["model"]), sheet["event_time"].min()) == ({best}, day_after)
    assert set(sheet["origin"]) == {day_after + pd.Timedelta(minutes=61)}
    settings["origins"] = {"at": str(sheet["origin"][0])}
    YAML().dump(settings, tmp_path / "cafe" / "study.yaml")
    rows = run_backtest("cafe", audit=False).forecasts.query("model == @best")
    figures = list(sheet.filter(regex=r"^(forecast|q\d.*)$"))
    assert sheet["series"].tolist() == rows["series"].tolist()
    assert sheet[figures].to_numpy() == pytest.approx(rows[figures].to_numpy())


def test_at_one_of_the_studys_origins_rows_and_totals_are_the_backtests(tmp_path):
    file = chain.write_study(tmp_path, training=chain.SHORT_TRAINING)
    options = ["--model", "ridge", "--at", "2024-05-13", "-o", "next.parquet"]
    assert invoke_cli("forecast", file, *options).exit_code == 0
    assert {path.suffix for path in tmp_path.iterdir()} == {".yaml", ".parquet"}  # and no ledger
    result = run_backtest(file, audit=False, workers=1)
    for name, table in {"next": result.forecasts, "next.totals": result.totals}.items():
        written = pd.read_parquet(f"{name}.parquet")
        expected = table[(table["model"] == "ridge") & (table["origin"] == chain.ORIGINS[1])]
        assert "actual" not in written
        pd.testing.assert_frame_equal(written, expected[written.columns].reset_index(drop=True))
        in_python = result.forecast("ridge", at=chain.ORIGINS[1], totals=name != "next")
        pd.testing.assert_frame_equal(in_python, written)


def test_the_origin_is_now_while_the_data_is_fresh_and_its_end_once_it_is_old():
    result, sales = chain.run_study(models=NAIVE), chain.make_frames()["sales"]
    with travel_to("2024-05-21 09:30"):
        assert f"{result.forecast()['origin'][0]:%d %H:%M}" == "21 09:30"
    rows = chain.run_study(models=NAIVE).forecast()
    assert set(rows["origin"]) == {pd.Timestamp("2024-05-20 01:01", tz="UTC")}
    assert rows["forecast"].tolist() == sales.query("date >= '2024-05-13'")["units"].tolist()


def test_days_after_the_end_of_a_log_are_not_silently_taken_for_zeros():
    sales = chain.make_settings(chain.make_frames())["sources"]["sales"] | {"absent": {"units": 0}}
    result = chain.run_study(models=NAIVE, sources={"sales": sales})
    with travel_to("2024-05-23 09:30"):
        assert result.forecast()["forecast"].min() > 0
    with pytest.warns(UserWarning, match="count as zeros"):
        assert result.forecast(at="2024-05-23 09:30")["forecast"].min() == 0


def test_nothing_of_a_locked_holdout_shows(tmp_path):
    written = []
    for factor in (1, 9):
        tables = chain.make_frames()
        tables["sales"].loc[tables["sales"]["date"] >= "2024-05-13", "units"] *= factor
        file = chain.write_study(tmp_path, tables, models=NAIVE, holdout={"from": "2024-05-13"})
        assert "locked holdout" in invoke_cli("forecast", file, "-o", "next.csv").stdout
        written.append((tmp_path / "next.csv").read_text())
    assert written[0] == written[1]
    refused = invoke_cli("forecast", file, "--at", "2024-05-20", "-o", "later.csv")
    assert (refused.exit_code, "would show the holdout" in refused.stderr) == (2, True)


def test_users_text_stays_text_in_the_workbook_and_runs_in_no_spreadsheet(tmp_path):
    names = ["#N/A", "007", "=1+1", "bell\a"]
    sales = chain.make_frames()["sales"].query("item == 'bun'").drop(columns="item")
    sales["shop"] = sales["shop"].map(dict(zip("abcd", names, strict=True)))
    source = {"series": "shop", "time": "date", "available_after": "1 hour"}
    changes = {"sources": {"sales": source}, "levels": "shop", "models": {"=A1": shops.NAIVE}}
    file = chain.write_study(tmp_path, {"sales": sales}, **changes)
    for name in ("next.xlsx", "next.csv"):
        assert invoke_cli("forecast", file, "-o", name).exit_code == 0
    book = openpyxl.load_workbook("next.xlsx")
    assert book.sheetnames == ["Forecast", "Totals", "About"]
    assert {cell.data_type for sheet in book for row in sheet for cell in row} == {
        "s",
        "n",
        "d",
        "b",
    }
    assert [cell.value for cell in book["Forecast"]["C"][1::7]] == [*names[:3], "bell\\x07"]
    assert "'=1+1" in pd.read_csv("next.totals.csv")["series"].tolist()


def test_a_series_that_is_about_to_open_gets_an_interval_that_holds():
    """Each of 40 shops has a level that its size tells only roughly. Ten have not opened."""
    held = []
    for seed in range(3):
        random, names = np.random.default_rng(seed), [f"s{n:02}" for n in range(40)]
        size = random.uniform(50, 500, 40)
        level = size * random.lognormal(0, 0.3, 40)
        keys = pd.MultiIndex.from_product([names[:30], pd.date_range("2024-03-04", periods=70)])
        sales = keys.to_frame(index=False, name=["shop", "date"])
        sales["units"] = random.poisson(level[:30].repeat(70))
        source = {"series": "shop", "time": "date", "available_after": "1 hour"}
        tables = {"sales": sales, "shops": pd.DataFrame({"shop": names, "size": size})}
        changes = {"sources": {"sales": source}, "levels": [], "cold_start": {"share": 0}}
        new = (
            chain.run_study(tables, models=NAIVE, **changes)
            .forecast()
            .query("model == 'cold start'")
        )
        assert new["series"].unique().tolist() == names[30:]
        actual = random.poisson(level[30:].repeat(7))
        held += list((new["q0.1"] <= actual) & (actual <= new["q0.9"]))
    assert np.mean(held) == pytest.approx(0.8, abs=0.13)


def test_a_model_that_leaks_writes_nothing_and_one_that_fails_says_so(tmp_path):
    models = NAIVE | {"mine": {"function": "mine:forecast", "raw": True}}
    file = chain.write_study(tmp_path, models=models, quantiles=[], levels=[], sum_over=[])
    command = ["forecast", file, "--model", "mine", "--at", "2024-05-06", "-o", "next.csv"]
    (tmp_path / "mine.py").write_text(LEAKING_MODEL_CODE)
    completed = invoke_cli(*command)
    assert (completed.exit_code, "LEAK" in completed.stderr, (tmp_path / "next.csv").exists()) == (
        1,
        True,
        False,
    )
    (tmp_path / "mine.py").write_text(FAILING_CODE)
    completed = invoke_cli(*command)
    assert (completed.exit_code, '"mine" failed' in completed.stdout) == (1, True)
    assert pd.read_csv("next.csv")["fallback"].all()


def test_a_plan_that_stops_before_the_horizons_end_gives_no_forecast():
    tables = chain.make_frames()
    tables["plan"] = pd.DataFrame({"date": tables["sales"]["date"].unique(), "promotion": 1.0})
    plan = {"time": "date", "available_before": "14 days"}
    with pytest.raises(InputError, match="stops at 2024-05-19, before the horizon ends"):
        chain.run_study(tables, sources={"plan": plan}, models=NAIVE).forecast()
    tables["plan"]["fixed"] = tables["plan"]["date"] - pd.Timedelta(days=14)
    changes = {"sources": {"plan": {"time": "date", "available_at": "fixed"}}, "quantiles": []}
    with pytest.raises(InputError, match=r"plan\.promotion, which was not known then"):
        chain.run_study(tables, features={"columns": "plan.promotion"}, **changes).forecast("ridge")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o next.csv", "Run `backtest run` first, with the same --out, or name one with --model"),
        ("-o next.xls --model naive", "ends in .csv, .xlsx or .parquet"),
        ("-o next.csv --model rige", 'Did you mean "ridge"?'),
        ("-o next.csv --model naive --at soon", '"soon" is not a time'),
        ("-o next.csv --model naive --at 2199-01-01", "has not come yet"),
        ("-o next.csv --model naive --at 2020-01-01", "No value of sales.units was known"),
        ("-o sales.parquet --model naive", "belongs to the study's data"),
        ("-o sales.parquet/next.xlsx --model naive", "belongs to the study's data"),
        ("-o study.yaml/next.xlsx --model naive", "cannot write the forecast"),
    ],
)
def test_bad_input_is_refused_in_a_sentence(options, message, tmp_path):
    completed = invoke_cli("forecast", chain.write_study(tmp_path), *options.split())
    assert (completed.exit_code, message in completed.stderr) == (2, True), completed.stderr
