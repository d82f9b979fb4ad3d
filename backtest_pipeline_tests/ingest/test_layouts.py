from datetime import date

import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.source_storage import open_source_table, save_source_table
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests.ingest import receipt_log
from backtest_pipeline_tests.ingest.receipt_log import build_archive, get_labels, make_frame

SHEET = {"wide": "units"}
MONTHS = {"frequency": "1 month"}
WORKDAYS = {"frequency": "1 business day", "holidays": "CH-ZH"}


def load_archive_from_text(directory, text, source, **settings):
    (directory / "till.csv").write_text(text)
    return build_archive(None, {"path": str(directory / "till.csv")} | source, **settings)


@pytest.mark.parametrize(
    "months", ["2024-01,2024-02", "Jan 2024,Feb 2024", "Jan-24,Feb-24", "2024-01-31,2024-02-29"]
)
def test_a_column_for_each_month_is_read_without_totals_and_remarks(months, tmp_path):
    text = f"Plan\nitem,size,{months},Total\n,g,kg,kg,kg\n"
    text += "bun,50,1,2,3\ntea,20,,4.000E+00,4\nTotal,,1,6,7\nBy Ana\n"
    actual = get_labels(load_archive_from_text(tmp_path, text, SHEET, **MONTHS))
    assert [(key[:6], value) for key, value in actual.items()] == [
        ("bun 01", 1),
        ("bun 02", 2),
        ("tea 02", 4),
    ]


def test_a_workbook_with_dates_for_headings_gets_zeros_for_its_empty_cells(tmp_path):
    months = {date(2024, month, 1): [units] for month, units in ((1, 3), (2, None), (3, 5))}
    pd.DataFrame({"item": ["bun"]} | months).to_excel(tmp_path / "plan.xlsx", index=False)
    source = SHEET | receipt_log.ABSENT_AS_ZERO | {"path": str(tmp_path / "plan.xlsx")}
    assert get_labels(build_archive(None, source, **MONTHS)) == {
        "bun 01-01": 3,
        "bun 02-01": 0,
        "bun 03-01": 5,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,Jan 2024,Fbe 2024,Mar 2024\nbun,1,2,3\n", '"Fbe 2024" stands among the periods'),
        ("item,Jan 2024,Feb 2024\nbun,1,two\n", 'row 2, column "Feb 2024": "two"'),
        ("item,d_1,d_2\nbun,1,2\n", "first_period"),
    ],
)
def test_a_fault_in_a_sheet_is_named_by_its_heading(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_archive_from_text(tmp_path, text, SHEET, **MONTHS)


def test_numbered_periods_are_dated_from_the_first(tmp_path):
    first, expected = {"first_period": "2024-02-28"}, {"bun 02-28": 4, "bun 03-01": 6}
    assert (
        get_labels(load_archive_from_text(tmp_path, "item,d_1,d_3\nbun,4,6\n", SHEET | first))
        == expected
    )
    numbered = make_frame(("bun", 1, 4), ("bun", 3, 6))
    assert get_labels(build_archive(numbered, first)) == expected
    with pytest.raises(InputError, match="numbered"):
        build_archive(numbered)


def test_where_keeps_the_rows_that_have_the_values_and_reads_no_others(tmp_path):
    text = "item,at,units,till,void\nbun,2024-03-04,1,1,no\nbun,2024-03-04,2,2.0,no\n"
    text += "bun,soon,?,3,no\nbun,2024-03-04,8,1,yes\n"
    where = {"where": {"till": [1, 2], "void": False}}
    assert get_labels(load_archive_from_text(tmp_path, text, receipt_log.EVENTS | where)) == {
        "bun 03-04": 3
    }
    with pytest.raises(InputError, match=r'no row has "bum" in "item"\. Did you mean "bun"'):
        load_archive_from_text(tmp_path, text, {"where": {"item": "bum"}})


def make_business_day_sales():
    """Good Friday and Easter Monday, 29 March and 1 April, are listed without a value."""
    days = pd.bdate_range("2024-02-05", "2024-04-19")
    units = pd.Series(100.0 + days.day_of_year).mask(
        days.isin(pd.to_datetime(["2024-03-29", "2024-04-01"]))
    )
    return pd.DataFrame({"item": "oil", "at": days, "units": units})


def test_business_days_skip_weekends_and_holidays():
    origins = {"at": ["2024-03-23 06:00"]}  # a Saturday, by which Friday is known
    models = receipt_log.NAIVE_AND_LINEAR | {"naive": {"seasonal_naive": 1}}
    study = receipt_log.make_study(origins=origins, horizon=5, models=models, **WORKDAYS)
    result = run_backtest(study, sources={"till": make_business_day_sales()}, workers=1)
    rows = result.forecasts.query("model == 'naive'")
    assert rows["event_time"].dt.day.tolist() == [25, 26, 27, 28, 2]
    assert rows["actual"].tolist() == [185, 186, 187, 188, 193]
    assert (set(rows["forecast"]), result.verdict) == ({182}, "clean")


def test_a_monday_takes_a_daily_sources_monday_and_counts_notice_from_its_own_start():
    plan = {"time": "at", "available_before": "1 day"}
    study = receipt_log.make_study(
        others={"days": plan, "work": plan | {"frequency": "1 business day"}}, **WORKDAYS
    )
    days = pd.DataFrame({"at": receipt_log.DAYS, "day": receipt_log.DAYS.day})
    frames = {
        "till": make_business_day_sales(),
        "days": days,
        "work": make_business_day_sales()[["at", "units"]],
    }
    loaded = receipt_log.Archive(study, load_sources(study, frames))
    monday = loaded.grid.to_periods(pd.DatetimeIndex(["2024-03-11"]))

    def get_known_value(reference, origin):
        return loaded.get_snapshot(pd.Timestamp(origin, tz=receipt_log.ZONE)).get_values(
            reference, monday * 0, monday
        )[0][0]

    assert (
        get_known_value("days.day", "2024-03-10 06:00"),
        get_known_value("work.units", "2024-03-10 06:00"),
    ) == (
        11,
        171,
    )
    assert pd.isna(get_known_value("work.units", "2024-03-09 06:00"))


def test_a_value_on_a_day_off_is_refused():
    with pytest.raises(InputError, match=r"2024-03-29.*is no business day"):
        build_archive(make_business_day_sales().fillna(1), **WORKDAYS)


def test_a_stored_snapshot_keeps_its_holidays(tmp_path):
    loaded, store = build_archive(make_business_day_sales(), **WORKDAYS), Store(tmp_path)
    name = save_source_table(store, loaded.study.sources["till"], loaded.tables["till"])
    assert open_source_table(store, name).grid == loaded.grid


def test_months_of_a_retail_calendar_are_named():
    weeks = pd.Series([4, 4, 5] * 4).cumsum()
    starts = pd.Timestamp("2023-01-29") + pd.to_timedelta(weeks, "W")
    with pytest.raises(InputError, match="4-4-5"):
        build_archive(pd.DataFrame({"item": "bun", "at": starts, "units": 9}), **MONTHS)
