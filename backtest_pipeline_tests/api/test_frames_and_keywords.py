import re
from datetime import timedelta

import pandas as pd
import polars as pl
import pytest

from backtest_pipeline import InputError, backtest
from backtest_pipeline_tests.api.tables import FAST_OPTIONS, build_sales, get_model_column

SALES = build_sales()
NORTH = SALES[SALES["shop"] == "north"].set_index("day")["units"]
WEEK = {"week": {"seasonal_naive": 7}}
# On Monday 18 March, Sunday is not yet known, and is taken from the week before.
EXPECTED = [*NORTH["2024-03-11":"2024-03-16"], NORTH["2024-03-10"]]


def run_frame_backtest(frame=SALES, **keys):
    return backtest(frame, **FAST_OPTIONS | {"models": WEEK, "audit": False} | keys)


FRAMES = {
    "text dates": lambda: SALES.assign(day=SALES["day"].dt.strftime("%d.%m.%Y")),
    "categories": lambda: SALES.astype({"shop": pd.CategoricalDtype(["north", "south", "gone"])}),
    "Nixtla": lambda: SALES.set_axis(["unique_id", "ds", "y"], axis=1),
    "two levels": lambda: SALES.set_index(["shop", "day"]).rename_axis([None, None]),
    "shuffled": lambda: SALES.sample(frac=1, random_state=0),
    "wide": lambda: SALES.pivot(index="day", columns="shop", values="units"),
    "a bare Series": lambda: NORTH.rename(None).rename_axis(None),
    "periods": lambda: NORTH.to_period("D").to_frame(),
    "a zone": lambda: NORTH.tz_localize("Asia/Tokyo"),
    "Polars": lambda: pl.from_pandas(SALES).with_columns(pl.col("day").cast(pl.Date)).lazy(),
}


@pytest.mark.parametrize("shape", FRAMES)
def test_a_frame_of_any_shape_gives_the_same_forecasts(shape):
    result = run_frame_backtest(FRAMES[shape]())
    assert get_model_column(result, "week")[:7].tolist() == EXPECTED
    assert result.study.timezone == ("Asia/Tokyo" if shape == "a zone" else "UTC")


def test_months_as_periods_are_forecast_by_month():
    months = pd.Series(range(100, 148), pd.period_range("2020-01", periods=48, freq="M"))
    result = run_frame_backtest(months, horizon=2, models="naive", available_after=timedelta(0))
    assert result.forecasts["event_time"].dt.strftime("%Y-%m-%d").tolist()[-2:] == [
        "2023-11-01",
        "2023-12-01",
    ]
    assert result.forecasts["forecast"].tolist()[-2:] == [145, 145]


def test_it_changes_no_frame_writes_no_file_and_shows_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = SALES.set_index("day")
    result = run_frame_backtest(frame, progress=True, origins=2)
    pd.testing.assert_frame_equal(frame, build_sales().set_index("day"))
    assert not list(tmp_path.iterdir())
    assert re.search(r"Forecasts.* 2/2", capsys.readouterr().err)
    assert result.folds["origin"].dt.day.tolist() == [11, 18]
    frame.iloc[:, 1] = 0.0
    assert result.forecast("week")["forecast"].min() > 50


def test_other_frames_have_keys_of_their_own_and_columns_need_no_source():
    closed = SALES[["shop", "day"]].assign(open=(SALES["day"] != "2024-03-19").astype(int))
    shops = pd.DataFrame({"shop": ["north", "south"], "region": "all"})
    result = run_frame_backtest(
        {"plan": closed, "shops": shops, "sales": SALES},
        target="units",
        sources={"plan": {"available_before": "21 days"}, "shops": {"available": "always"}},
        zero_when={"open": 0},
        levels=["shops.region"],
        origins=[pd.Timestamp("2024-03-18 06:00")],
    )
    assert get_model_column(result, "week")[:3].tolist() == [EXPECTED[0], 0, EXPECTED[2]]
    assert set(result.totals["series"]) == {"all"}


def test_the_baseline_is_added_and_takes_no_name_of_the_callers():
    result = run_frame_backtest(models={"last_week": "naive"})
    assert result.study.baseline_model == "baseline"
    assert get_model_column(result, "baseline")[:7].tolist() == EXPECTED
    assert len(set(get_model_column(result, "last_week")[:7])) == 1


@pytest.mark.parametrize(
    ("frame", "keys", "message"),
    [
        (SALES, {"available_after": None}, 'no default.*available_after="2 days"'),
        (SALES, {"horizn": 3}, 'unknown key "horizn". Did you mean "horizon"'),
        (SALES, {"h": 3}, 'Did you mean "horizon"'),
        (SALES, {"features": {"calender": "weekday"}}, 'features: .*Did you mean "calendar"'),
        (SALES, {"target": "unit"}, 'no column "unit".*Did you mean "units"'),
        (SALES, {"origins": 50}, "room for only 11"),
        (SALES, {"models": "atuo"}, 'Did you mean "auto"'),
        (SALES, {"models": {"odd": 3}}, '"odd" cannot be'),
        ({"a": SALES, "b": SALES}, {}, 'frame "b" become known. There is no default'),
        (SALES[:0], {}, "no rows"),
        ("sales.csv", {}, "must be a pandas or Polars frame, not a str"),
    ],
)
def test_an_error_names_the_mistake_and_gives_a_hint(frame, keys, message):
    with pytest.raises(InputError, match=re.compile(message, re.S)):
        run_frame_backtest(frame, **keys)
