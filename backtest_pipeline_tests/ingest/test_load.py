from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.load import load_source, load_sources
from backtest_pipeline.ingest.table.source_table import ALWAYS
from backtest_pipeline_tests.ingest.source_builders import (
    format_dates,
    format_utc,
    load_frame,
    load_path,
    load_text,
    make_study,
)

ONE_DAY = {"t": ["2024-01-15"], "y": [1]}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-01-16", "2024-01-16 23:00"),
        (date(2024, 1, 16), "2024-01-16 23:00"),
        (20240116, "2024-01-16 23:00"),
        ("2024-03-31", "2024-03-31 22:00"),
        ("2024-01", "2024-01-31 23:00"),
        ("2024-01-16 00:00", "2024-01-15 23:00"),
        (pd.Timestamp("2024-01-16"), "2024-01-15 23:00"),
        ("2024-01-16T08:00:00Z", "2024-01-16 08:00"),
        ("2024-01-16 08:00+05:30", "2024-01-16 02:30"),
        (pd.Timestamp("2024-01-16 08:00", tz="America/New_York"), "2024-01-16 13:00"),
        ("2024-01-16 24:00", "2024-01-16 23:00"),
        ("2024-10-27 02:30", "2024-10-27 01:30"),  # the second 02:30
        ("2024-03-31 02:30", "2024-03-31 01:30"),  # by the winter clock
        (1705392000, "2024-01-16 08:00"),
    ],
)
def test_availability_time_is_the_latest_possible_instant(cell, expected):
    frame = load_frame(ONE_DAY | {"at": [cell]}, available_at="at").frame
    assert list(frame) == ["t", "available_at", "y"]
    assert format_utc(frame["available_at"]) == [expected]


def test_parquet_date_is_the_end_of_its_day(tmp_path):
    table = pa.table({"t": [date(2024, 1, 15)], "at": [date(2024, 1, 16)], "y": [1]})
    pq.write_table(table, tmp_path / "s.parquet")
    source_table = load_path(tmp_path / "s.parquet", available_at="at")
    assert (
        format_dates(source_table.frame["t"]),
        format_utc(source_table.frame["available_at"]),
    ) == (
        ["2024-01-15"],
        ["2024-01-16 23:00"],
    )
    assert source_table.naive == ("t", "available_at")


@pytest.mark.parametrize(("name", "hour"), [("at_utc", "08"), ("At (UTC+1)", "07"), ("at", "06")])
def test_column_whose_name_gives_a_zone_is_in_that_zone(name, hour):
    frame = load_frame(ONE_DAY | {name: ["2024-07-16 08:00"]}, available_at=name).frame
    assert format_utc(frame["available_at"]) == [f"2024-07-16 {hour}:00"]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"available_after": "2 days"}, "2024-01-17 23:00"),
        ({"available_before": "14 days"}, "2023-12-31 23:00"),
        ({"available_after": "1 hour", "study_frequency": "1 week"}, "2024-01-22 00:00"),
        (
            {"available_after": "1 hour", "study_frequency": "1 week", "dated": "end"},
            "2024-01-16 00:00",
        ),
    ],
)
def test_delay_counts_from_the_periods_end_and_notice_from_its_start(declared, expected):
    assert format_utc(load_frame(ONE_DAY, **declared).frame["available_at"]) == [expected]


def test_attributes_are_always_known():
    input_frame = {"city": ["b", "a"], "region": ["NA", "EU"]}
    source_table = load_frame(
        input_frame, series="city", time=None, available="always", target=False
    )
    assert source_table.grid is None
    assert source_table.frame.to_numpy().tolist() == [["a", ALWAYS, "EU"], ["b", ALWAYS, "NA"]]


def test_shuffled_and_repeated_rows_load_as_the_sorted_ones_and_the_frame_is_left_alone():
    rows = [
        (shop, item, f"2024-01-{day}", f"2024-02-0{version} 06:00", float(day * version))
        for shop in ("01", "NA")
        for item in (2, 10)
        for day in range(13, 20)
        for version in (1, 2)
    ]
    input_frame = pd.DataFrame(rows * 2, columns=["shop", "item", "t", "at", "y"]).sample(
        frac=1, random_state=0
    )
    before = input_frame.copy(deep=True)
    frame = load_source(
        make_study(series=["shop", "item"], time="t", available_at="at"), "s", input_frame
    ).frame
    loaded = zip(frame["shop"], frame["item"], format_dates(frame["t"]), frame["y"], strict=True)
    assert list(loaded) == [(*row[:3], row[4]) for row in rows]
    pd.testing.assert_frame_equal(input_frame, before)


def test_null_is_kept_as_a_withdrawal():
    input_frame = {"t": ["2024-01-15"] * 2, "at": ["2024-01-16", "2024-01-17"], "y": [1, None]}
    np.testing.assert_array_equal(
        load_frame(input_frame, available_at="at").frame["y"], [1, np.nan]
    )


def test_values_take_the_plain_types():
    input_frame = {
        "t": ["2024-01-15", "2024-01-16"],
        "y": np.array([1.5, 0], "float32"),
        "gaps": pd.array([1, None], "Int32"),
        "count": np.array([1, 2], "uint8"),
        "flag": [True, None],
        "code": pd.Categorical(["1", "2"]),
        "tags": [["a"], ["b"]],
    }
    types = load_frame(input_frame).frame.dtypes.iloc[2:].astype(str).tolist()
    assert types == ["float64", "float64", "int64", "boolean", "str", "str"]


def test_time_may_be_the_frames_index_or_periods():
    input_frame = pd.DataFrame(
        {"y": [1, 2]}, pd.period_range("2024-01", periods=2, freq="M", name="t")
    )
    assert format_dates(load_frame(input_frame, study_frequency="1 month").frame["t"]) == [
        "2024-01-01",
        "2024-02-01",
    ]


def test_nixtla_frame_needs_no_column_names():
    input_frame = pd.DataFrame(
        {"unique_id": ["a"], "ds": pd.to_datetime(["2024-01-15"]), "y": [1.0]}
    )
    study = make_study()
    assert study.sources["s"].keys == ["unique_id", "ds"]
    assert load_source(study, "s", input_frame).frame["unique_id"].tolist() == ["a"]


def test_columns_take_the_studys_spelling(tmp_path):
    text = " T ,Reported At,Y\n2024-01-15,2024-01-16,3\n"
    assert list(load_text(tmp_path, text, available_at="reported_at").frame) == [
        "t",
        "available_at",
        "y",
    ]


def test_wide_table_has_a_series_in_each_column(tmp_path):
    text = "t,until,NA,01,note\n2024-01-15,2024-01-16,1,2,ok\n2024-01-16,2024-01-17,3,4,\n"
    frame = load_text(tmp_path, text, wide="y").frame
    assert frame[["series", "y"]].to_numpy().tolist() == [
        ["01", 2],
        ["01", 4],
        ["NA", 1],
        ["NA", 3],
    ]


def test_scattered_zeros_and_a_stray_year_2999_take_one_row_each():
    dates = [*pd.date_range("2017-01-01", periods=30, freq="85D").strftime("%F"), "2999-07-01"]
    for frequency in ("1 day", "15 minutes"):
        input_frame = {"t": [f"{day} 00:00" for day in dates], "y": 0}
        frame = load_frame(input_frame, study_frequency=frequency).frame
        assert format_dates(frame["t"]) == dates
        assert frame["y"].tolist() == [0] * 31


@pytest.mark.parametrize(
    ("text", "declared", "message"),
    [
        ("t,y\n2024-01-15,1\n2024-01-16,1\n2024-01-15,2\n", {}, "row 2 and s.csv, row 4 conflict"),
        ("t,y\n2024-01-15,1\n2024-01-15,\n", {}, "1 in one and empty in the other"),
        ("t,y\n2024-01-15,1\n2024-01-16 06:00,1\n", {}, 'row 3, column "t".*does not fit periods'),
        (
            "t,y\n2024-01-15,1\n2024-01-22,1\n2024-01-30,1\n",
            {"study_frequency": "1 week"},
            "row 4.*does not fit periods of 1 week",
        ),
        ("t,y\n2024-01-15,1\n", {"study_frequency": "1 hour"}, "periods of 1 day"),
        ("t,y\n", {}, 'source "s" is empty'),
        ("", {}, "s.csv is empty"),
        ("t,y\n2024-01-15,\n", {}, "empty in every row"),
        ("t,y\n2024-01-15,1\n,2\n2024-01-17,1\n", {}, 'row 3, column "t".*needs a date'),
        ("t,y\n2024-01-15,1\n,2\n", {}, 'row 3, column "t".*needs a date'),
        ("c,t,y\n,2024-01-15,1\n", {"series": "c"}, 'row 2, column "c".*names no series'),
        ("t,at,y\n2024-01-15,,1\n", {"available_at": "at"}, 'row 2, column "at".*needs a date'),
        ("t,y\n2024-01-15,many\n", {}, 'row 2, column "y": "many" is not a number'),
        ("t,y\n2024-01-15,inf\n", {}, 'row 2, column "y".*infinite'),
        ("t,issued_at,y\n1,1,1\n", {"available_at": "issued"}, 'Did you mean "issued_at"'),
        ("t,x\n2024-01-15,1\n", {}, 'no column "y"'),
        ("t,y\n2024-01-15,1\n", {"feature_columns": ["s.rain"]}, 'no column "rain"'),
        ("t,y\n2024-01-15,1\n", {"absent": {"cut": 0}}, 'no column "cut"'),
        ("t,y\n2024-01-15,1\n", {"aggregate": {"sun": "sum"}}, 'no column "sun"'),
        ("t,y,y\n2024-01-15,1,2\n", {}, 'two columns called "y"'),
        ("t,y,available_at\n2024-01-15,1,2024-02-01\n", {}, "does not use"),
    ],
)
def test_invalid_input_is_rejected_with_its_location_and_cause(tmp_path, text, declared, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text, **declared)


def test_frame_for_a_source_that_the_study_lacks_is_refused():
    with pytest.raises(InputError, match='Did you mean "other"'):
        load_sources(make_study(time="t"), {"others": pd.DataFrame(ONE_DAY)})


def test_german_grid_export_gives_its_published_figures(shared):
    column = "Gesamt (Netzlast) [MWh] Berechnete Auflösungen"
    frame = load_path(
        next((shared / "data/exports").glob("Prognos*.csv")),
        time="Datum von",
        study_frequency="1 hour",
        zone="Europe/Berlin",
        target=False,
    ).frame
    assert len(frame) == 4559
    assert format_utc(frame["Datum von"].iloc[[0, -1]]) == ["2023-12-31 23:00", "2024-07-08 21:00"]
    assert frame[column].sum() == pytest.approx(243_163_526.50, abs=1e-3)
    assert (frame.iloc[:, -1].isna().sum(), (frame.iloc[:, -1] < 0).sum()) == (24, 75)


def test_texan_grid_export_gives_its_published_figures(shared):
    frame = load_path(
        shared / "data/exports/Native_Load_2020.xlsx",
        time="HourEnding",
        dated="end",
        wide="y",
        study_frequency="1 hour",
        zone="America/Chicago",
    ).frame
    coast = frame[frame["series"] == "COAST"]
    hours = pd.date_range("2020-01-01 01:00", periods=8784, freq="h", tz="America/Chicago")
    assert format_utc(coast["HourEnding"]) == format_utc(hours.to_series())
    assert coast["y"].sum() == pytest.approx(109_933_527.549, abs=1e-3)
