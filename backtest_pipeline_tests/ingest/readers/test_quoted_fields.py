"""Quoted fields of RFC 4180. Python's `csv` writes the files."""

import csv

import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.readers.files import read_table
from backtest_pipeline.ingest.readers.table import Layout

HEADER = ["shop", "date", "y", "note"]
NOTES = [
    'Cafe, "Luna"',
    'a; "b"\t "c" | "d"',
    "two  spaces, ",
    "Damaged: pallets 1,2,3,4\nreturned to the supplier",
    "Damaged:\n1,2,3,4",
    "Delivered\n2024-01-03, 4 pallets, 2 boxes, 1 bag\n",
]


def read_notes(path, rows, **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows([HEADER, *rows])
    return read_table(path, Layout(tuple(HEADER))).cells["note"].tolist()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t| ")
def test_a_quoted_field_is_read_verbatim(tmp_path, separator, quoting):
    rows = [["a", "2024-01-15", 5, note] for note in NOTES]
    assert read_notes(tmp_path / "s.csv", rows, delimiter=separator, quoting=quoting) == NOTES


def test_a_field_that_ends_in_a_line_break_is_read_in_a_long_file(tmp_path):
    notes = ["checked\n", *["ok"] * 50, *["x" * 3000] * 50]
    assert read_notes(tmp_path / "s.csv", [["a", "2024-01-15", 5, note] for note in notes]) == notes


@pytest.mark.parametrize(
    "rows",
    [
        'a,2024-01-15,1,"late\na,2024-01-16,2,ok',
        'a,2024-01-15,1,"\na,2024-01-16,2,"\n',
        'a,2024-01-15,1,"late\na,2024-01-16,2,ok\na,2024-01-17,3,pipe 12"\n',
        'a,2024-01-15,1,"late\n' + "a,2024-01-16,2,ok\n" * 10_000,
    ],
    ids=["no final line break", "ditto marks", "inch mark", "long file"],
)
def test_a_stray_quote_that_merges_rows_is_reported(tmp_path, rows):
    (tmp_path / "s.csv").write_text(f"shop,date,y,note\n{rows}")
    with pytest.raises(InputError, match="row 2: a quote is never closed"):
        read_table(tmp_path / "s.csv", Layout(tuple(HEADER)))
