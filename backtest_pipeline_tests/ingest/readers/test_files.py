import sqlite3
from contextlib import closing
from datetime import date, datetime

import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.load import load_source
from backtest_pipeline.ingest.readers import files, table
from backtest_pipeline.ingest.readers.files import read_table
from backtest_pipeline_tests.ingest.source_builders import (
    format_dates,
    format_utc,
    load_path,
    load_text,
    make_study,
)

PLAIN_CSV = "c,t,y\nZürich,2024-01-15,1234.5\n01,2024-01-16,-2\n"
ROWS = [("01", "2024-01-16", -2), ("Zürich", "2024-01-15", 1234.5)]
CSV_VARIANTS = {
    "byte-order mark": PLAIN_CSV.encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN_CSV.replace(",", "\t").encode("utf-16"),
    "Windows": PLAIN_CSV.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": PLAIN_CSV.replace("\n", "\r").replace("ü", "u\u0308"),
    "German": "c;t;y\nZürich;15.01.2024;1.234,5\n01;16.01.2024;-2\n",
    "American": 'c,t,y\nZürich,1/15/24,"1,234.50"\n01,1/16/24,(2)\n',
    "pipes": PLAIN_CSV.replace(",", " | "),
    "spaces": PLAIN_CSV.replace(",", "   "),
    "quoted": '"c", "t", "y"\n"Zürich", "2024-01-15", "1234.5"\n"01", "2024-01-16", "-2"',
    "titles": 'sep=,\nSales, all "big" shops\nt,to 2024\n\n' + PLAIN_CSV,
    "margins": PLAIN_CSV.replace("y\n", "y\n,date,kWh\n\n") + "Total,,1232.5\n,,\nSource: us\n",
    "trailing separators": PLAIN_CSV.replace("\n", ",\n"),
    "joined exports": PLAIN_CSV + "\ufeff" + PLAIN_CSV,
}


def list_rows(source_table):
    return list(
        zip(
            source_table.frame["c"],
            format_dates(source_table.frame["t"]),
            source_table.frame["y"],
            strict=True,
        )
    )


def make_typed_frame():
    return pd.DataFrame(ROWS, columns=["c", "t", "y"])


def write_workbook(path, **sheets):
    book = Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("form", CSV_VARIANTS)
def test_csv_reads_the_same_however_it_was_saved(tmp_path, form):
    assert list_rows(load_text(tmp_path, CSV_VARIANTS[form], series="c")) == ROWS


def test_table_can_be_read_without_a_study(tmp_path):
    (tmp_path / "s.csv").write_text("Report, final\n\n" + CSV_VARIANTS["German"], "utf-8")
    cells = read_table(tmp_path / "s.csv").cells
    assert cells.loc[4].to_dict() == {"c": "Zürich", "t": "15.01.2024", "y": "1.234,5"}


@pytest.mark.parametrize("name", ["s.csv.gz", "s.csv.bz2", "s.CSV.xz", "s.csv.zip", "s.csv.zst"])
def test_compressed_csv_is_unpacked(tmp_path, name):
    if name.endswith("zst"):
        (tmp_path / name).write_bytes(pa.compress(PLAIN_CSV.encode(), "zstd", asbytes=True))
    else:
        make_typed_frame().to_csv(tmp_path / name, index=False)
    assert list_rows(load_path(tmp_path / name, series="c")) == ROWS


def test_other_alphabets_need_their_encoding_stated(tmp_path):
    data = "c,t,y\nМосква,2024-01-15,1\n".encode("cp1251")  # noqa: RUF001
    with pytest.raises(InputError, match="`encoding`"):
        load_text(tmp_path, data, series="c")
    assert (
        list_rows(load_text(tmp_path, data, series="c", encoding="windows-1251"))[0][0] == "Москва"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,y\n2024-01-15,1\n2024-01-16,1,5\n", "row 3: more cells than the header"),
        ("t,y\n" + "2024-01-15,1\n" * 300 + "2024-01-16,1,5\n", "row 302: more cells"),
        ('Title\n\nt,y\n2024-01-15,1\n2024-01-16,"1\n2024-01-17,1\n', "row 5: a quote is never"),
        ('c,t,y\n"a,2024-01-15,1\n"b,2024-01-16,1\n', "row 2: a quote is never closed"),
        ("Title\n\nt,y\n2024-01-15,1\n\n2024-01-16,x\n", 'row 6, column "y"'),
    ],
)
def test_fault_is_reported_at_the_row_that_an_editor_shows(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text)


def test_partitioned_parquet_directory_preserves_leading_zeros(tmp_path):
    make_typed_frame().to_parquet(tmp_path / "s [new]", partition_cols=["c"])
    (tmp_path / "s [new]/_SUCCESS").touch()
    assert list_rows(load_path(tmp_path / "s [new]", series="c")) == ROWS


def test_glob_joins_files_and_names_the_one_at_fault(tmp_path):
    (tmp_path / "a.csv").write_text("c,t,y\n01,2024-01-16,-2\n")
    (tmp_path / "b.csv").write_text("Y;T;C\n1234.5;2024-01-15;Zürich\n", "utf-8")
    assert list_rows(load_path(tmp_path / "*.csv", series="c")) == ROWS
    (tmp_path / "c.csv").write_text("c,t,y\n01,2024-01-16,5\n")
    with pytest.raises(InputError, match=r"a.csv, row 2 and c.csv, row 2 conflict"):
        load_path(tmp_path / "*.csv", series="c")


def test_missing_file_is_refused_with_the_nearest_name(tmp_path):
    (tmp_path / "trips.csv").touch()
    with pytest.raises(InputError, match=r'Did you mean "trips.csv"'):
        load_path(tmp_path / "trip.csv")


@pytest.mark.parametrize("name", ["s.parquet", "s.xlsx", "s.csv.gz"])
def test_damaged_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(InputError, match="cannot be read"):
        load_path(tmp_path / name)


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    make_typed_frame().to_parquet(tmp_path / "s.parquet")
    pd.DataFrame({"t": ["2024-01-15"] * 1000}).to_csv(tmp_path / "s.csv.gz", index=False)
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    for name, limit in {"s.parquet": "1 rows", "s.csv.gz": "GiB"}.items():
        with pytest.raises(InputError, match=f"past the limit.*{limit}"):
            load_path(tmp_path / name)


def test_workbooks_table_is_found_by_its_columns_or_its_sheet(tmp_path):
    rows = [
        ["Sales"],
        [],
        [None, "c", "t", "y"],
        [None, "Zürich", date(2024, 1, 15), "1.234,5"],
        [None, "01", "2024-01-16", -2],
    ]
    write_workbook(tmp_path / "s.xlsx", notes=[["About", "us"]], data=rows)
    assert list_rows(load_path(tmp_path / "s.xlsx", series="c")) == ROWS
    write_workbook(tmp_path / "s.xlsx", old=rows[:-1], new=rows)
    with pytest.raises(InputError, match="`sheet: old`"):
        load_path(tmp_path / "s.xlsx", series="c")
    assert list_rows(load_path(tmp_path / "s.xlsx", series="c", sheet="new")) == ROWS


def test_excel_date_is_the_end_of_its_day_and_an_excel_midnight_is_not(tmp_path):
    rows = [
        ["t", "at", "y"],
        ["2024-01-15", date(2024, 2, 1), 1],
        ["2024-01-16", datetime(2024, 2, 1), 1],
    ]
    write_workbook(tmp_path / "s.xlsx", data=rows)
    frame = load_path(tmp_path / "s.xlsx", available_at="at", zone="UTC").frame
    assert format_utc(frame["available_at"]) == ["2024-02-02 00:00", "2024-02-01 00:00"]


def test_spreadsheet_error_is_not_taken_for_an_empty_cell(tmp_path):
    write_workbook(
        tmp_path / "s.xlsx", data=[["t", "y"], ["2024-01-15", 7], ["2024-01-16", "#DIV/0!"]]
    )
    with pytest.raises(InputError, match='row 3, column "y": "#DIV/0!"'):
        load_path(tmp_path / "s.xlsx")


def test_last_row_without_a_date_is_not_taken_for_a_note(tmp_path):
    with pytest.raises(InputError, match=r"row 3.*needs a date"):
        load_text(tmp_path, "c,t,x\nbern,2024-01-15,fair\nbern,,strike\n", series="c", target=False)


def test_vertically_merged_cell_is_repeated_in_each_row(tmp_path):
    book = write_workbook(tmp_path / "s.xlsx", data=[["t", "y"], ["2024-01-15", 7], ["2024-01-16"]])
    book["data"].merge_cells("B2:B3")
    book.save(tmp_path / "s.xlsx")
    assert load_path(tmp_path / "s.xlsx").frame["y"].tolist() == [7, 7]


def load_query(text):
    return load_source(make_study(query=text, url_env="WAREHOUSE", series="c", time="t"), "s")


def test_query_reads_the_database_that_the_environment_names(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "secret.db")) as database:
        make_typed_frame().to_sql("sales", database, index=False)
    monkeypatch.setenv("WAREHOUSE", f"sqlite:///{tmp_path}/secret.db")
    assert list_rows(load_query("select * from sales where t like '2024%' and c != ':x'")) == ROWS
    with pytest.raises(InputError, match="no such table: sails"):
        load_query("select * from sails")


@pytest.mark.parametrize(
    "url", ["", "secret", "nosuch://me:secret@/x", "sqlite:///{}/secret/no.db"]
)
def test_no_message_shows_the_databases_url(tmp_path, monkeypatch, url):
    monkeypatch.setenv("WAREHOUSE", url.format(tmp_path))
    with pytest.raises(InputError, match="WAREHOUSE") as error_info:
        load_query("select 1")
    assert "secret" not in str(error_info.value)
    assert error_info.value.__cause__ is None


@pytest.mark.parametrize("dtype", ["uint64", "UInt64", "uint64[pyarrow]", "category"])
def test_uint64_series_ids_stay_distinct_beside_a_file_of_int64(tmp_path, dtype):
    large_ids = [2**63 + 5, 2**63 + 6]
    make_typed_frame().assign(c=pd.Series(large_ids, dtype=dtype)).to_parquet(
        tmp_path / "large.parquet"
    )
    make_typed_frame().assign(c=[1, 2]).to_parquet(tmp_path / "small.parquet")
    table = load_path(tmp_path / "*.parquet", series="c")
    assert set(table.frame["c"]) == {"1", "2", *map(str, large_ids)}
