"""A forecast is validated against the last issues and each series' history before it is issued."""

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import load_study
from backtest_pipeline.config.timing.origins import Origins
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.models.inactive_series import is_inactive
from backtest_pipeline.models.registry import LAST_RESORT
from backtest_pipeline.serving.plausibility import PlausibilityChecker
from backtest_pipeline.serving.served_forecast import build_forecast_rows
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    LIVE,
    approve_model,
    invoke_cli,
    issue_forecast,
    read_issued_forecast,
    travel_to,
    write_study,
)

BEFORE, NOW = shops.ORIGINS[1:]
KEY = "2024-04-15T0600"
NAIVE = {"naive": shops.NAIVE}
BARCODE = 7612345678901


def build_edited_tables(where, source="sales", **changes):
    tables = shops.make_frames()
    table = tables[source]
    rows = table.eval(where)
    for column, change in changes.items():
        table.loc[rows, column] = change(table[column][rows]) if callable(change) else change
    return tables


def build_tables_without(where):
    return (tables := shops.make_frames()) | {"sales": tables["sales"].query(f"not ({where})")}


def forecast_naive_at(origin, tables):
    study = shops.make_study(origins=LIVE, models=NAIVE)
    naive_backtest = Backtest(study, load_sources(study, tables), audit=False, now=origin)
    return naive_backtest.archive.get_snapshot(origin), build_forecast_rows(
        naive_backtest, naive_backtest.generate_forecasts([origin])[0], "naive"
    )


@pytest.fixture(scope="module")
def last_issue():
    return forecast_naive_at(BEFORE, shops.make_frames())[1]


LAST_WEEK = "date >= '2024-04-07'"
DATA_FAULTS = {
    "half an export": (
        lambda: build_tables_without("shop == 'c'"),
        "1 series of the last forecasts",
        None,
    ),
    "a lost month": (
        lambda: build_tables_without("shop == 'c' and date > '2024-03-01'"),
        "vanished",
        None,
    ),
    "twenty times too much": (
        lambda: build_edited_tables(
            "shop == 'a' and date.dt.day_of_year == 100", sales=lambda v: 20 * v
        ),
        "far out of range for a",
        ["a"],
    ),
    "a negative code": (
        lambda: build_edited_tables("shop == 'b' and date.dt.day_of_year == 100", sales=-87654),
        "far out of range for b",
        ["b"],
    ),
    "a week in grams": (
        lambda: build_edited_tables(LAST_WEEK, sales=lambda v: 1000 * v),
        "far out of range",
        ["a", "b", "c"],
    ),
    "a week of zeros": (
        lambda: build_edited_tables(LAST_WEEK, sales=0),
        "far below",
        ["a", "b", "c"],
    ),
    "all history in cents": (
        lambda: build_edited_tables("shop == 'a'", sales=lambda v: 100 * v),
        "no longer fits the last forecast",
        ["a"],
    ),
    "all history in tonnes": (
        lambda: build_edited_tables("shop == 'b'", sales=lambda v: v / 1000),
        "no longer fits the last forecast",
        ["b"],
    ),
    "day and month swapped": (
        lambda: build_edited_tables(
            "shop == 'c' and date.dt.day_of_year == 100", date=pd.Timestamp("2024-09-04")
        ),
        "dated 2024-09-04",
        ["c"],
    ),
}


@pytest.mark.parametrize("name", DATA_FAULTS)
def test_a_fault_in_the_target_is_detected_and_attributed_to_its_series(name, last_issue):
    tables, expected_text, series = DATA_FAULTS[name]
    snapshot, rows = forecast_naive_at(NOW, tables())
    rows = rows[rows["series"] != "c"] if name == "a lost month" else rows  # it counts as silent
    first, *_ = PlausibilityChecker(snapshot, [last_issue]).collect_warnings(rows)
    assert (expected_text in first.finding, first.series) == (True, series), first


@pytest.mark.parametrize(
    ("where", "factor"),
    [("shop == ''", 1), (LAST_WEEK, 2.5), ("shop == 'a' and date.dt.day == 9", 8)],
    ids=["nothing", "a good week", "a monthly promotion"],
)
def test_ordinary_sales_raise_no_warning(where, factor, last_issue):
    snapshot, rows = forecast_naive_at(NOW, build_edited_tables(where, sales=lambda v: factor * v))
    assert PlausibilityChecker(snapshot, [last_issue]).collect_warnings(rows) == []


def test_a_series_that_goes_silent_in_the_ordinary_way_has_not_vanished(last_issue):
    snapshot, rows = forecast_naive_at(
        NOW, build_tables_without("shop == 'c' and date > '2024-03-12'")
    )
    assert (
        PlausibilityChecker(snapshot, [last_issue]).collect_warnings(rows[rows["series"] != "c"])
        == []
    )


def test_series_that_a_recorded_export_lacks_have_vanished_until_they_are_back(tmp_path):
    source = {"path": "sales.parquet", "series": "shop", "time": "date", "available_after": "1 day"}
    sales = shops.make_frames()["sales"].drop(columns="reported").drop_duplicates(["shop", "date"])
    settings, found = {"models": NAIVE, "sources": {"sales": source}, "features": None}, []
    for day, last_shop in {"01": "c", "08": "b", "15": "b", "22": "c"}.items():
        rows = sales[(sales["shop"] <= last_shop) & (sales["date"] < f"2024-04-{day}")]
        with travel_to(f"2024-04-{day} 05:50"):
            file = write_study(tmp_path, {"sales": rows}, **settings)
            invoke_cli("record", file, "--out", tmp_path / "out")
        found.append("vanished" in str(issue_forecast(file, f"2024-04-{day} 06:01")[0].doubts))
    assert found == [False, True, True, False]


def test_a_mistyped_date_marks_no_series_inactive(tmp_path):
    (new_issue,) = issue_forecast(
        write_study(tmp_path, DATA_FAULTS["day and month swapped"][0](), models=NAIVE), "2024-04-16"
    )
    assert new_issue.left_out == []
    suspect = read_issued_forecast(tmp_path, KEY).groupby("series")["suspect"].all()
    assert suspect.to_dict() == {"a": False, "b": False, "c": True}


def test_a_barcode_is_replaced_by_the_week_before_and_that_can_be_replayed(tmp_path):
    tables = build_edited_tables("shop == 'a' and date.dt.day_of_year == 100", sales=BARCODE)
    (new_issue,) = issue_forecast(
        file := write_study(tmp_path, tables, models=NAIVE), "2024-04-15 06:01"
    )
    rows = read_issued_forecast(tmp_path, KEY).set_index(["series", "horizon"])
    week_before = (
        tables["sales"].query("shop == 'a' and date.dt.day_of_year == 93")["sales"].iloc[-1]
    )
    assert rows.loc[("a", 2), ["model", "forecast"]].tolist() == [LAST_RESORT, week_before]
    assert rows[["fallback", "suspect"]].groupby("series").all().sum().tolist() == [1, 1]
    assert "for a: 7.61235e+12" in new_issue.doubts[0]
    assert invoke_cli("replay", file, "--origin", KEY, "--out", tmp_path / "out").exit_code == 0


def test_the_baseline_serves_only_the_series_where_the_approved_model_is_out_of_range(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def forecast(s, origin, rows):\n"
        "    usual = rows.shop.map(s['sales'].groupby('shop').sales.mean())\n"
        "    return rows.assign(forecast=usual * (1 + 999 * (rows.shop == 'b')))"
    )
    models = NAIVE | {"mine": {"function": "mine:forecast"}}
    approve_model(
        file := write_study(tmp_path, models=models, origins=LIVE | {"from": "2024-04-15"}), "mine"
    )
    issue_forecast(file, "2024-04-15 06:01")
    served = read_issued_forecast(tmp_path, KEY).groupby("series")[["model", "fallback"]].first()
    assert served.to_numpy().tolist() == [["mine", False], ["naive", True], ["mine", False]]


@pytest.mark.parametrize(
    ("where", "expected", "series"),
    [
        ("shop == ''", {}, None),
        ("date >= '2024-04-15'", {}, ["a", "b", "c"]),
        ("date >= '2024-04-18'", {}, ["a", "b", "c"]),
        ("date >= '2024-04-15' and shop == 'b'", {}, ["b"]),
        ("shop != ''", {"weather.rain": 0.75}, ["a", "b", "c"]),
        ("shop != ''", {}, None),  # a spare column, which never had a value
    ],
)
def test_a_covariate_that_came_empty_is_found(where, expected, series):
    archive = shops.make_archive(build_edited_tables(where, "weather", rain=np.nan), origins=LIVE)
    doubts, _ = PlausibilityChecker(archive.get_snapshot(NOW), []).check_covariates(
        ["weather.rain"], expected
    )
    assert [doubt.series for doubt in doubts] == ([series] if series else [])


def test_an_empty_covariate_counts_only_for_a_model_that_serves_and_reads_it(tmp_path):
    tables = build_edited_tables("date >= '2024-04-08'", "weather", rain=np.nan)
    (new_issue,) = issue_forecast(file := write_study(tmp_path, tables), "2024-04-08 06:01")
    assert new_issue.doubts == []
    approve_model(file, "ridge")
    (new_issue,) = issue_forecast(file, "2024-04-15 06:01")
    assert new_issue.doubts[0].startswith("weather.rain came empty")
    assert read_issued_forecast(tmp_path, KEY)["suspect"].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "every", "first", "last"),
    [
        ("flu_admissions", "Monday 06:00", "2024-09-02", "2025-06-02"),
        ("zurich_bikes", "Monday 06:00", "2020-07-06", "2020-12-21"),
        ("orange_juice", "Thursday 06:00", "1991-01-03", "1991-09-26"),
        ("wind_power", "day 00:00", "2010-12-01", "2010-12-28"),
        ("car_parts", "month 06:00", "2000-01-01", "2002-03-01"),
    ],
)
def test_waves_outages_promotions_calms_and_rare_sales_raise_no_warning(
    name, every, first, last, shared
):
    origins = Origins.model_validate({"every": every, "from": first, "to": last})
    study = load_study(shared / "studies" / f"{name}.yaml")
    study = study.model_copy(update={"origins": origins, "quantiles": ()})
    naive_backtest, earlier = Backtest(study, load_sources(study), ["naive"], audit=False), []
    for forecasts in naive_backtest.generate_forecasts(naive_backtest.plan.origins):
        rows, snapshot = (
            build_forecast_rows(naive_backtest, forecasts, "naive"),
            naive_backtest.archive.get_snapshot(forecasts.origin),
        )
        rows = rows[~is_inactive(snapshot, forecasts.context.rows.series)]
        assert PlausibilityChecker(snapshot, earlier[-3:]).collect_warnings(rows) == []
        earlier.append(rows)
    assert len(earlier) > 20
