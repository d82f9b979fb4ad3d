import bz2
import gzip
import lzma
import re
import zipfile
from compression import zstd
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from backtest_pipeline.auditing.targets.script.data.files import DataFile
from backtest_pipeline.auditing.targets.script.data.probes import DataProbe

PROBE = DataProbe("high", np.datetime64("2024-01-15"))


def write_perturbed_copy(name, time="day"):
    copy = Path(f"copy of {name}")
    assert DataFile(f"{name}:{time}", ()).write(PROBE, copy)
    return copy


# Only what stands between < and > may change.
@pytest.mark.parametrize(
    ("text", "encoding", "time"),
    [
        (
            '"day","sold"\r\n"2024-01-14",007.50\r\n"2024-01-15","<8.25>"\r\nSource: till 2,\r\n',
            "utf-8-sig",
            "day",
        ),
        (
            "Verkäufe\n\nday;Ort;sold\n14.01.2024;Köln;1.234,5 €\n"
            "15.01.2024;Köln;<2,5> €\n16.01.2024;Köln;",
            "cp1252",
            "day",
        ),
        (
            'day\tnote\tsold\n1/14/2024\t"two\nlines"\t3\n'
            '1/15/2024\t"a ""b"""\t<4>\n1/16/2024\t\tNA\n',
            "utf-16",
            "day",
        ),
        (",sold\n2024-01-16, <9>\n2024-01-14, 3\n", "ascii", "Unnamed: 0"),
        ("2024-01-14,3\n2024-01-15,<7>\n", "ascii", "0"),
        ("y,m,sold\n2023,12,3\n2024,1,9\n2024,2,<4>\n", "ascii", "y+m"),
    ],
)
def test_csv_keeps_every_other_byte(text, encoding, time):
    Path("a.csv").write_bytes(re.sub("[<>]", "", text).encode(encoding))
    before, old, after = re.split("[<>]", text)
    new = write_perturbed_copy("a.csv", time).read_bytes().decode(encoding)
    assert new.startswith(before) and new.endswith(after)
    number = new.removeprefix(before).removesuffix(after)
    assert re.sub(r"\d", "", number) == re.sub(r"\d", "", old)  # the same mark, or none
    assert float(number.replace(",", ".")) > float(old.replace(",", "."))


@pytest.mark.parametrize(
    ("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_compressed_csv_keeps_its_compression(suffix, codec):
    Path(f"a.csv.{suffix}").write_bytes(codec.compress(b"day,sold\n2024-01-14,3\n2024-01-15,7\n"))
    with codec.open(write_perturbed_copy(f"a.csv.{suffix}")) as stream:
        kept, changed = pd.read_csv(stream)["sold"]
    assert kept == 3 and changed > 7


def test_zip_archive_keeps_the_members_beside_its_table():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "metadata")
        archive.writestr("a.csv", "day,sold\n2024-01-14,3\n2024-01-15,7\n")
    with zipfile.ZipFile(write_perturbed_copy("a.zip")) as archive:
        kept, changed = pd.read_csv(archive.open("a.csv"))["sold"]
        assert archive.read("__MACOSX/._a.csv") == b"metadata"
    assert kept == 3 and changed > 7


def test_parquet_keeps_its_types_and_nulls():
    columns = {
        "day": [date(2024, 1, 14), date(2024, 1, 15), date(2024, 1, 16)],
        "sold": pa.array([3, 9, None], pa.int8()),
        "paid": [Decimal("1.50"), Decimal("2.50"), Decimal("0.25")],
    }
    pq.write_table(table := pa.table(columns), "a.parquet")
    new = pq.read_table(write_perturbed_copy("a.parquet"))
    assert new.schema == table.schema
    assert new.slice(0, 1) == table.slice(0, 1)
    assert new["sold"][1].as_py() > 9 and new["sold"][2].as_py() is None
    assert new["paid"][1].as_py() > 3


def test_workbook_is_changed_in_each_sheet_that_has_the_dates():
    book = openpyxl.Workbook()
    book.active.append(["Made by", "the till"])
    for name, (early, late) in {"north": (3, 7), "south": ("3 €", "7 €")}.items():
        sheet = book.create_sheet(name)
        for row in (
            ["Sales"],
            ["day", "sold"],
            [datetime(2024, 1, 14), early],
            [datetime(2024, 1, 15), late],
        ):
            sheet.append(row)
    book.save("a.xlsx")
    new = openpyxl.load_workbook(write_perturbed_copy("a.xlsx"))
    assert (new.active["B1"].value, new["north"]["B3"].value) == ("the till", 3)
    assert new["north"]["B4"].value > 7
    assert int(new["south"]["B4"].value.removesuffix(" €")) > 7


def test_only_measurements_are_changed():
    draw = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=40)
    shops = [
        pd.DataFrame({"day": days, "branch": n, "area": 50.5 * n, "dow": days.day_of_week + 1})[
            10 * n :
        ]
        for n in range(3)
    ]
    frame = pd.concat(shops)
    frame.assign(sold=draw.poisson(0.7, len(frame)), price=draw.random(len(frame))).to_csv(
        "a.csv", index=False
    )
    assert DataFile("a.csv:day", ["Price"]).measures == ["sold"]


def test_quantities_on_receipts_are_not_taken_for_series():
    days = pd.date_range("2024-01-01", periods=20).repeat(30)
    quantities = np.random.default_rng(0).integers(1, 4, len(days))
    pd.DataFrame({"day": days, "quantity": quantities}).to_csv("a.csv", index=False)
    assert DataFile("a.csv:day", ()).measures == ["quantity"]


def test_first_days_of_months_are_not_read_as_days_of_january():
    rows = [f"01/{month:02}/{year},{month**2}" for year in (2023, 2024) for month in range(1, 13)]
    Path("a.csv").write_text("\n".join(["day,sold", *rows]))
    assert DataFile("a.csv:day", ()).tables[0].times.wall[-1] == np.datetime64("2024-12-01")
