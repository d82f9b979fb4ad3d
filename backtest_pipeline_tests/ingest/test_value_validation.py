import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backtest_pipeline import InputError
from backtest_pipeline.ingest.load import load_source, load_sources
from backtest_pipeline_tests.ingest import receipt_log
from backtest_pipeline_tests.ingest.source_builders import (
    format_utc,
    load_frame,
    load_path,
    load_text,
    make_study,
)

WEEK = pd.date_range("2024-01-01", periods=7)


@pytest.mark.parametrize("sentinel", [-999, -99.9, -32768, 99999])
def test_a_sentinel_is_rejected_unless_missing_is_declared(sentinel):
    columns = {"t": WEEK, "y": [3, -2, sentinel, 5, 8, 1, 4]}
    with pytest.raises(InputError, match=rf"row 3.*`missing: \[{sentinel}\]`"):
        load_frame(columns)
    assert load_frame(columns, missing=[sentinel]).frame["y"].sum() == 19
    assert sentinel in set(load_frame(columns, missing=[]).frame["y"])


def test_sentinel_like_values_near_other_values_are_accepted():
    assert len(load_frame({"t": WEEK, "y": [-999, -700, 0, 9999, 8000, 1, 4]}).frame) == 7


@pytest.mark.parametrize("name", ["Total", "Switzerland"])
def test_a_column_of_totals_is_refused_until_it_is_ignored(name):
    wide = pd.DataFrame({"t": WEEK, "east": range(7), "west": range(20, 27)})
    wide[name] = wide["east"] + wide["west"]
    with pytest.raises(InputError, match=f'"{name}" is the total'):
        load_frame(wide, wide="y")
    assert set(load_frame(wide, wide="y", ignore=name).frame["series"]) == {"east", "west"}


def test_a_short_row_is_refused_unless_it_only_lacks_a_rare_remark(tmp_path):
    rows = "2024-01-01,5,2\n2024-01-02,2\n2024-01-03,6,2\n"
    with pytest.raises(InputError, match="row 3: fewer cells"):
        load_text(tmp_path, "t,y,price\n" + rows)
    remarked = "t,y,remark\n2024-01-01,5,storm\n2024-01-02,2\n2024-01-03,6\n"
    assert load_text(tmp_path, remarked).frame["y"].tolist() == [5, 2, 6]


@pytest.mark.parametrize(
    "text",
    [
        "Times in UTC\nt,y,seen\n{row}",
        "Zone: America/New_York\nt,y,seen\n{row}",
        "t,y,seen\nday,units,GMT+1\n{row}",
        "t,y,seen\n{row}Note: all times are Eastern Time\n",
    ],
)
def test_a_zone_around_the_table_is_refused_until_the_source_states_one(text, tmp_path):
    text = text.format(row="2024-01-01,5,2024-01-02 05:00\n")
    with pytest.raises(InputError, match="`timezone`"):
        load_text(tmp_path, text, available_at="seen")
    frame = load_text(tmp_path, text, available_at="seen", timezone="UTC").frame
    assert format_utc(frame["available_at"]) == ["2024-01-02 05:00"]


@pytest.mark.parametrize("title", ["Times in CET", "Exported 2024-02-01 09:00 UTC"])
def test_a_title_that_agrees_or_dates_the_export_is_passed_over(title, tmp_path):
    text = f"{title}\nt,y,seen\n2024-01-01,5,2024-01-02 05:00\n"
    frame = load_text(tmp_path, text, available_at="seen").frame
    assert format_utc(frame["available_at"]) == ["2024-01-02 04:00"]


def load_joined_sources(target_name, source_name):
    plan = {"series": "item", "time": "at", "available": "always"}
    frames = {
        name: pd.DataFrame({"item": ["tea", item], "at": "2024-01-01", "units": 1})
        for name, item in (("till", target_name), ("plan", source_name))
    }
    return load_sources(receipt_log.make_study(others={"plan": plan}), frames)


@pytest.mark.parametrize(
    ("target_name", "source_name"),
    [
        ("Plzeň".encode("cp1250").decode("cp1252"), "Plzeň"),
        ("Genève", "GENEVE"),
        ("7", "007"),
        ("Iced tea", "iced_tea"),
    ],
)
def test_a_series_that_misses_its_covariates_by_a_spelling_is_refused(target_name, source_name):
    with pytest.raises(InputError, match=f'"{target_name}" of "till" is "{source_name}" in "plan"'):
        load_joined_sources(target_name, source_name)


@pytest.mark.parametrize(
    ("target_name", "source_name"), [("bun", "cake"), ("Москва", "Казань"), ("10", "100")]
)
def test_a_source_may_lack_a_series(target_name, source_name):
    assert len(load_joined_sources(target_name, source_name)["plan"].frame) == 2


def test_utf8_with_a_stray_byte_is_not_read_as_another_code_page(tmp_path):
    with pytest.raises(InputError, match="UTF-8"):
        load_text(tmp_path, "k,t,y\nÖl,2024-01-01,1\n".encode() + b"In \xa3\n", series="k")


def test_names_stored_as_bytes_are_text():
    frame = load_frame({"k": ["Öl".encode()], "t": WEEK[:1], "y": 1}, series="k").frame
    assert frame["k"].tolist() == ["Öl"]


def test_a_formula_without_a_value_is_refused_unless_its_column_is_ignored(tmp_path):
    book = openpyxl.Workbook()
    for row in (["t", "y", "double"], [WEEK[0], 4, "=2*B2"], ["Total", "=SUM(B2:B2)"]):
        book.active.append(row)
    book.save(tmp_path / "s.xlsx")
    with pytest.raises(InputError, match="cell C2: the formula"):
        load_path(tmp_path / "s.xlsx")
    assert load_path(tmp_path / "s.xlsx", ignore="double").frame["y"].tolist() == [4]


def test_int96_timestamps_are_in_utc_and_do_not_overflow(tmp_path):
    def load_available_at(seen):
        rows = pa.table({"t": [date(2024, 1, 1)], "y": [1], "seen": [seen]})
        file = tmp_path / "s.parquet"
        pq.write_table(rows, file, use_deprecated_int96_timestamps=True, store_schema=False)
        return format_utc(load_path(file, available_at="seen").frame["available_at"])

    assert load_available_at(datetime(2024, 1, 2, 5, tzinfo=UTC)) == ["2024-01-02 05:00"]
    assert load_available_at(datetime(3000, 1, 1, tzinfo=UTC)) == ["3000-01-01 00:00"]


def write_parts(directory, *names):
    for day, name in zip(WEEK, names, strict=False):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"t": [day], "y": day.day}).to_parquet(directory / name)


def test_linked_directories_and_parts_without_a_suffix_are_read_once(tmp_path):
    write_parts(tmp_path, "s/a.parquet", "s/_n=2/000001_0", "old/b.parquet")
    (tmp_path / "s/old").symlink_to(tmp_path / "old")
    (tmp_path / "s/again").symlink_to(tmp_path / "s")
    assert load_path(tmp_path / "s").frame["y"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("path", ["s", "s/**/*.parquet"])
def test_uncommitted_parts_are_never_read(path, tmp_path):
    write_parts(tmp_path, "s/a.parquet", "s/_temporary/0/b.parquet")
    with pytest.raises(InputError, match="has not finished"):
        load_path(tmp_path / path)
    (tmp_path / "s/_SUCCESS").touch()
    assert load_path(tmp_path / path).frame["y"].tolist() == [1]
    (tmp_path / "s/_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta table"):
        load_path(tmp_path / path)


@pytest.mark.parametrize(
    "query", ["DROP TABLE s", "WITH a AS (SELECT 1) UPDATE s SET y = 0 RETURNING *"]
)
def test_a_query_cannot_change_an_sqlite_file(query, tmp_path, monkeypatch):
    file = tmp_path / "s.db"
    with closing(sqlite3.connect(file)) as database:
        pd.DataFrame({"t": WEEK, "y": 1}).to_sql("s", database, index=False)
    before = file.read_bytes()
    monkeypatch.setenv("S_URL", f"sqlite:///{file}")
    with pytest.raises(InputError, match="readonly"):
        load_source(make_study(time="t", query=query, url_env="S_URL"), "s")
    assert file.read_bytes() == before
