import pandas as pd
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.times import read_times
from backtest_pipeline.ingest.readers.table import Table


def parse_cells(cells, order=None, **others):
    table = Table(pd.DataFrame({"t": cells} | others), "s.csv")
    times = read_times(table, list(table.cells), order=order)["t"]
    return pd.DatetimeIndex(times.wall[times.column.codes])


@pytest.mark.parametrize(
    "date_format",
    [
        "%F",
        "%Y/%m/%d",
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%d %b %Y",
        "%d-%b-%y",
        "%A, %B %d, %Y",
        "%d%b%Y",
        "%Y年%m月%d日",
    ],
)
@pytest.mark.parametrize("clock", ["", " %H:%M", "T%H:%M:%S.%f", " %I:%M:%S %p"])
def test_dates_round_trip_in_common_formats(date_format, clock):
    times = pd.date_range("2024-01-08", periods=20, freq="12h" if clock else "D", unit="us")
    assert parse_cells(times.strftime(date_format + clock)).equals(times)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-Q2", "2024-04-01"),
        ("2024M03", "2024-03-01"),
        ("Mar-24", "2024-03-01"),
        ("03/2024", "2024-03-01"),
        ("2025-W01", "2024-12-30"),
        ("2024", "2024-01-01"),
        ("3. März 2024", "2024-03-03"),
        ("August 1st, 2024", "2024-08-01"),
        ("45306", "2024-01-15"),
        ("45306.25", "2024-01-15 06:00"),
        ("2024011506", "2024-01-15 06:00"),
        ("20240115T063000Z", "2024-01-15 06:30"),
        ("1705392000500", "2024-01-16 08:00:00.5"),
        ("2024-01-15/2024-01-21", "2024-01-15"),
        ("15.01.2024 - 21.01.2024", "2024-01-15"),
        ("15 Jan 2024 to 21 Jan 2024", "2024-01-15"),
        ("2024-01-15 3 PM", "2024-01-15 15:00"),
        ("15.01.2024 06.30", "2024-01-15 06:30"),
        ("2024-01-15T06", "2024-01-15 06:00"),
        ("2024-01-15 06:00:00 -0500", "2024-01-15 06:00"),
    ],
)
def test_other_spellings_name_the_start_of_their_period(text, expected):
    assert parse_cells([text])[0] == pd.Timestamp(expected)


def test_ambiguous_date_order_is_rejected_unless_declared_or_inferred():
    cells = ["01/02/2024", "01/03/2024"]
    with pytest.raises(InputError, match="`date_order: day_first` or `date_order: month_first`"):
        parse_cells(cells)
    assert parse_cells(cells, "day_first").month.tolist() == [2, 3]
    assert parse_cells(cells, "month_first").month.tolist() == [1, 1]
    assert parse_cells(cells, at=["15/02/2024", "15/03/2024"]).month.tolist() == [2, 3]


def test_two_digit_year_in_front_is_not_taken_for_the_day():
    cells = [f"24-01-{day}" for day in range(13, 25)]
    with pytest.raises(InputError, match="year_first"):
        parse_cells(cells)
    assert set(parse_cells(cells, "year_first").year) == {2024}


@pytest.mark.parametrize(
    "invalid_cell",
    [
        "01/15/2024",
        "31/02/2024",
        "soon",
        "17-Jan",
        "17",
        "02/2024",
        "17/01/2024 25:00",
        "17/01/2024 10:00 XYZ",
        "17/01/0024",
    ],
)
def test_unreadable_date_is_reported_with_its_cell(invalid_cell):
    with pytest.raises(InputError, match=f'row 2, column "t": "{invalid_cell}"'):
        parse_cells(["15/01/2024", "16/01/2024", invalid_cell])
