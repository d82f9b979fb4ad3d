"""A date in `available_at` means the end of that day, whichever library holds the frame."""

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from backtest_pipeline import backtest, run_backtest
from backtest_pipeline_tests import shops

CONVERTERS = {
    "Polars": pl.from_arrow,
    "lazy Polars": lambda table: pl.from_arrow(table).lazy(),
    "Arrow date32": lambda table: table,
    "Arrow date64": lambda table: table.set_column(3, "reported", table[3].cast(pa.date64())),
    "DuckDB": duckdb.from_arrow,
    "pandas with Arrow types": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
ORIGIN = "2024-01-21 06:00"
# y is 0 on 1 January. The 20th is reported on the origin's day, so the 19th is the last known.
EXPECTED_FORECAST = 18


def build_table():
    days = pd.date_range("2024-01-01", "2024-01-31")
    frame = shops.make_counting_series(days.date).assign(reported=days.shift(1).date)
    return pa.table(frame.assign(opened=days[0].date()))


@pytest.mark.parametrize("library", CONVERTERS)
def test_run_backtest_does_not_know_a_row_on_the_day_of_its_date(library):
    study = shops.make_single_source_study("1 day", [ORIGIN], 1, None, {"available_at": "reported"})
    result = run_backtest(study, sources={"y": CONVERTERS[library](build_table())}, audit=False)
    assert result.forecasts["forecast"].tolist() == [EXPECTED_FORECAST]


def test_backtest_and_its_saved_study_keep_a_polars_date(tmp_path):
    result = backtest(
        pl.from_arrow(build_table()),
        time="t",
        target="y",
        available_at="reported",
        origins={"at": [ORIGIN]},
        horizon=1,
        models={"last": {"seasonal_naive": 1}},
        audit=False,
        progress=False,
    )
    result.save(tmp_path)
    for run_result in (result, run_backtest(tmp_path / "study.yaml", audit=False)):
        assert run_result.forecasts.query("model == 'last'")["forecast"].tolist() == [
            EXPECTED_FORECAST
        ]
