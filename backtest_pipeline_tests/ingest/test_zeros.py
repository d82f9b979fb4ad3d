import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.history import archive as archive_module
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.holdout_mask import mask_holdout
from backtest_pipeline.ingest.table import derived
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline_tests.ingest import receipt_log
from backtest_pipeline_tests.ingest.receipt_log import (
    ABSENT_AS_ZERO,
    EVENTS,
    WITH_AVAILABLE_AT,
    build_archive,
    get_labels,
    make_frame,
)

SALES = make_frame(
    ("bun", "2024-03-04", 5, "2024-03-05 01:00"),
    ("bun", "2024-03-05", 7, "2024-03-09 01:00"),
    ("tea", "2024-03-06", 2, "2024-03-07 01:00"),
)


def test_a_zero_is_known_once_due_but_is_an_actual_only_up_to_the_last_row():
    loaded = build_archive(SALES.drop(columns="seen"), ABSENT_AS_ZERO)
    actuals = {"bun 03-04": 5, "bun 03-05": 7, "bun 03-06": 0, "tea 03-06": 2}
    assert get_labels(loaded, "2024-03-08 01:00") == actuals
    assert get_labels(loaded, "2024-03-08 01:01") == actuals | {"bun 03-07": 0, "tea 03-07": 0}
    assert get_labels(loaded) == actuals


def test_with_available_at_zeros_reach_the_latest_known_period_and_can_be_revised():
    loaded = build_archive(SALES, ABSENT_AS_ZERO | WITH_AVAILABLE_AT)
    assert get_labels(loaded, "2024-03-07 01:00") == {"bun 03-04": 5}
    filled = {"bun 03-04": 5, "bun 03-05": 0, "bun 03-06": 0, "tea 03-06": 2}
    assert get_labels(loaded, "2024-03-09 01:00") == filled
    assert get_labels(loaded, "2024-04-01") == filled | {"bun 03-05": 7}


def test_an_empty_cell_is_not_a_zero():
    sales = make_frame(
        ("bun", "2024-03-04", 5), ("bun", "2024-03-05", None), ("bun", "2024-03-07", 1)
    )
    assert get_labels(build_archive(sales, ABSENT_AS_ZERO)) == {
        "bun 03-04": 5,
        "bun 03-06": 0,
        "bun 03-07": 1,
    }


@pytest.mark.parametrize("unit", [1, 6, 2.35])
def test_counts_with_gaps_and_no_zero_are_refused_until_the_study_says_what_gaps_are(unit):
    sums = receipt_log.sum_by_day(receipt_log.generate_sales_lines(0), zeros=False)
    sums["units"] *= unit
    with pytest.raises(InputError, match=r"absent: \{units: 0\}.*absent: \{units: null\}"):
        build_archive(sums)
    assert len(get_labels(build_archive(sums, {"absent": {"units": None}}))) == len(sums)


def test_a_closed_weekday_and_gaps_among_large_counts_are_not_taken_for_zeros():
    days = receipt_log.DAYS[receipt_log.DAYS.day_of_week < 6]
    small = pd.DataFrame({"item": "bun", "at": days, "units": 1 + days.day % 3})
    large = small.assign(item="tea", units=200 + days.day)[days.day % 4 > 0]
    assert len(get_labels(build_archive(pd.concat([small, large])))) == len(small) + len(large)


def test_a_mistyped_year_does_not_become_years_of_zeros():
    with pytest.raises(InputError, match="2042-03-04 lies"):
        build_archive(
            pd.concat(
                [
                    receipt_log.generate_sales_lines(0),
                    make_frame(("tea", pd.Timestamp("2042-03-04"), 1)),
                ]
            ),
            EVENTS,
        )


def test_a_locked_holdout_has_no_zeros_and_masking_sums_nothing_twice():
    log = receipt_log.generate_sales_lines(1)
    log["seen"] = log["at"] + pd.to_timedelta(log.index % 2 * 2, "D")
    holdout = {"from": "2024-04-15", "to": "2024-04-15"}
    full_archive = build_archive(log, EVENTS | WITH_AVAILABLE_AT, holdout=holdout)
    masked = get_labels(
        Archive(full_archive.study, mask_holdout(full_archive.study, full_archive.tables))
    )
    assert masked == {
        key: value for key, value in get_labels(full_archive).items() if key[-5:] < "04-14"
    }


def test_some_of_the_series_get_the_zeros_that_they_get_among_all():
    full_archive = build_archive(receipt_log.generate_sales_lines(0), EVENTS)
    frame = full_archive.frames["till"]
    subset_archive = full_archive.with_frames(
        {"till": frame[frame["item"] == "cake"].reset_index(drop=True)}
    )
    cake = {
        key: value for key, value in get_labels(full_archive, "2024-04-22").items() if "cake" in key
    }
    assert get_labels(subset_archive, "2024-04-22") == cake
    assert get_labels(full_archive.with_frames({"till": frame[:0]}), "2024-04-22") == {}


def get_audit_verdict(source, models=receipt_log.NAIVE):
    log = receipt_log.generate_sales_lines(2)
    log["seen"] = log["at"] + pd.to_timedelta(log.index % 2 * 2, "D")
    stopped = (log["item"] == "cake") & log["at"].between("2024-03-25", "2024-04-10")
    origins = {"at": ["2024-04-08 06:00"]}
    study = receipt_log.make_study(EVENTS | source, origins=origins, models=models)
    return run_backtest(study, sources={"till": log[~stopped]}, workers=1).verdict


@pytest.mark.parametrize("source", [{}, WITH_AVAILABLE_AT])
def test_running_sums_and_zeros_pass_the_audit(source):
    assert get_audit_verdict(source, receipt_log.NAIVE_AND_LINEAR) == "clean"


def fill_from_source_start(study, name, source_table, origin=None):
    """Planted fault: leak that a series will exist."""
    first = source_table.frame.sort_values(AVAILABLE_AT).iloc[0]
    starts = source_table.frame.drop_duplicates("item").assign(at=first["at"], units=0)
    frame = pd.concat([source_table.frame, starts.assign(**{AVAILABLE_AT: first[AVAILABLE_AT]})])
    frame = frame.drop_duplicates(["item", "at", AVAILABLE_AT], ignore_index=True)
    return derived.derive_versions(study, name, SourceTable(frame, source_table.grid), origin)


def fill_between_sales(study, name, source_table, origin=None):
    """Planted fault: leak that a series will have another sale."""
    frame = derived.derive_versions(study, name, source_table, origin).frame
    last_sale = frame["at"].where(frame["units"] != 0).groupby(frame["item"]).transform("max")
    return SourceTable(frame[frame["at"] <= last_sale].reset_index(drop=True), source_table.grid)


@pytest.mark.parametrize("fault", [fill_from_source_start, fill_between_sales])
def test_the_audit_detects_zeros_that_leak_future_rows(fault, monkeypatch):
    monkeypatch.setattr(archive_module, "derive_versions", fault)
    assert get_audit_verdict({}) == "leak"
