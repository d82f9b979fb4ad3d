import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.parsing.values import read_values
from backtest_pipeline.ingest.readers.table import Table


def parse_cells(cells, comma_separated=False, other_cells=None, **options):
    frame = pd.DataFrame({"x": cells} | ({"other": other_cells} if other_cells else {}))
    table = Table(frame, "s.csv", comma_separated=comma_separated)
    return read_values(table, list(frame), **options)["x"]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.234", "0.125"], [1.234, 0.125]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1,234", "12,5"], [1.234, 12.5]),
        (["1,234", "1,23,456.5"], [1234, 123456.5]),
        (["1\u202f234,5", "1\u2019000"], [1234.5, 1000]),
        (["−1.5", "(2.5)", "3.5-", "+4", "1E3", "\uff15"], [-1.5, -2.5, -3.5, 4, 1000, 5]),
        (["$1,200.50", "-$3", "12.5%", "7 €"], [1200.5, -3, 0.125, 7]),
        (["-", "N/A", "", "NA", "#N/A", "2"], [np.nan] * 5 + [2]),
        ([1.234, "2,5"], [1.234, 2.5]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, numbers):
    np.testing.assert_array_equal(parse_cells(cells), numbers)


def test_ambiguous_decimal_mark_is_rejected_unless_declared_or_inferred():
    cells = ["1.234", "980"]
    for comma_separated in (False, True):
        with pytest.raises(InputError, match=r'"1.234".*`decimal: "."`'):
            parse_cells(cells, comma_separated)
    assert parse_cells(cells, decimal=",").tolist() == [1234, 980]
    assert parse_cells(cells, decimal=".").tolist() == [1.234, 980]
    assert parse_cells(cells, other_cells=["0,5", "1"]).tolist() == [1234, 980]


def test_three_decimals_in_every_row_between_commas_are_decimals():
    assert parse_cells(["1.250", "12.000"], comma_separated=True).tolist() == [1.25, 12]


@pytest.mark.parametrize("invalid_cell", ["about 3", "#DIV/0!", "2,5", "1.2.3", "1,23 4"])
def test_stray_cell_does_not_turn_a_column_in_use_into_text(invalid_cell):
    cells = ["1.5", "2.5", invalid_cell]
    with pytest.raises(InputError, match='row 2, column "x"'):
        parse_cells(cells)
    assert parse_cells(cells, unused=["x"]).tolist() == cells
    assert parse_cells(cells, text=["x"]).tolist() == cells


@pytest.mark.parametrize("cells", [["01", "12"], ["NA", "EU"], ["NO", "NA"], ["None", "Gold"]])
def test_codes_stay_text(cells):
    assert parse_cells(cells).tolist() == cells


def test_stated_words_and_numbers_stand_for_no_value():
    values = parse_cells(["-999.0", "closed", "2.5"], missing=["-999", "closed"])
    np.testing.assert_array_equal(values, [np.nan, np.nan, 2.5])


def test_booleans_are_read_in_any_letter_case():
    assert parse_cells(["TRUE", "false", "Yes", ""]).tolist() == [True, False, True, pd.NA]
