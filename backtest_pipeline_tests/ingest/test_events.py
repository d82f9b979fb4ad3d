import numpy as np
import pandas as pd
import pytest
import time_machine
from pydantic import ValidationError

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests.ingest import receipt_log
from backtest_pipeline_tests.ingest.receipt_log import (
    ABSENT_AS_ZERO,
    EVENTS,
    WITH_AVAILABLE_AT,
    build_archive,
    get_labels,
    make_frame,
)

LATE_EVENTS = make_frame(
    ("tea", "2024-03-04 10:00", 2, "2024-03-04 10:01"),
    ("tea", "2024-03-04 15:00", 6, "2024-03-04 15:01"),
    ("tea", "2024-03-04 08:00", 1, "2024-03-06 12:00"),
)


def run_study(frame, source):
    study = receipt_log.make_study(source, models=receipt_log.NAIVE_AND_LINEAR)
    return run_backtest(study, sources={"till": frame}, audit=False, workers=1)


@pytest.mark.parametrize("seed", range(3))
def test_lines_and_their_sums_with_and_without_zeros_give_one_result(seed):
    log = receipt_log.generate_sales_lines(seed)
    full = run_study(receipt_log.sum_by_day(log, zeros=True), {})
    assert (full.forecasts["actual"] == 0).any()
    for other in (
        run_study(log, EVENTS),
        run_study(receipt_log.sum_by_day(log, zeros=False), ABSENT_AS_ZERO),
    ):
        pd.testing.assert_frame_equal(other.forecasts, full.forecasts)
        pd.testing.assert_frame_equal(other.metrics(), full.metrics())


@pytest.mark.parametrize("seed", range(4))
def test_changing_events_that_were_not_yet_known_changes_no_forecast(seed):
    log, random = receipt_log.generate_sales_lines(seed), np.random.default_rng(seed)
    has_available_at, origin = seed % 2, pd.Timestamp("2024-04-08 06:00")
    log["seen"] = log["at"] + pd.to_timedelta(
        random.choice([0, 0, 72], len(log)) * has_available_at, "h"
    )
    known = log["seen"] < origin
    changed = log[~known].sample(frac=seed / 4, random_state=seed).assign(units=50)
    changed["item"] = random.choice(["bun", "cake", "scone"], len(changed))
    source = EVENTS | (WITH_AVAILABLE_AT if has_available_at else {})
    before, after = (
        run_study(events, source)
        .forecasts.set_index("origin")
        .loc[origin.tz_localize(receipt_log.ZONE)]
        for events in (log, pd.concat([log[known], changed]))
    )
    compared_columns = ["model", "series", "event_time", "forecast"]
    pd.testing.assert_frame_equal(
        before[compared_columns], after[compared_columns], check_categorical=False
    )


@pytest.mark.parametrize(
    ("rule", "on_time", "final"),
    [
        ("sum", 8, 9),
        ("count", 2, 3),
        ("mean", 4, 3),
        ("min", 2, 1),
        ("max", 6, 6),
        ("first", 2, 1),
        ("last", 6, 6),
    ],
)
def test_a_period_has_no_label_until_it_ends_and_a_late_event_revises_it(rule, on_time, final):
    loaded = build_archive(LATE_EVENTS, EVENTS | WITH_AVAILABLE_AT | {"aggregate": rule})
    assert get_labels(loaded, "2024-03-04 23:00") == {}
    assert get_labels(loaded, "2024-03-06 12:00") == {"tea 03-04": on_time}
    assert get_labels(loaded, "2024-03-06 12:01") == {"tea 03-04": final}


def test_equal_lines_all_count_and_spare_columns_are_not_read():
    log = make_frame(*[("tea", "2024-03-04", 1)] * 3).assign(price=[2.5, "free", 2.5])
    assert get_labels(build_archive(log, EVENTS)) == {"tea 03-04": 3}
    counted = build_archive(log.drop(columns="units"), EVENTS | {"aggregate": "count"})
    assert get_labels(counted) == {"tea 03-04": 3}


def test_an_event_belongs_to_the_day_of_the_studys_clock():
    log = make_frame(("tea", "2024-03-04T22:59:59Z", 1), ("tea", "2024-03-04T23:00:00Z", 2))
    assert get_labels(build_archive(log, EVENTS)) == {"tea 03-04": 1, "tea 03-05": 2}


@pytest.mark.parametrize("form", ["%d.%m.%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%b %d, %Y %H:%M"])
def test_times_are_read_however_they_are_written(form):
    log = receipt_log.generate_sales_lines(0)
    written = build_archive(
        log.assign(at=log["at"].dt.strftime(form)), EVENTS, frequency="12 hours"
    )
    assert written.frames["till"].equals(
        build_archive(log, EVENTS, frequency="12 hours").frames["till"]
    )


def test_a_faulty_time_is_named_with_its_row():
    log = make_frame(("tea", "2024-03-04 10:00", 1), ("tea", "2024-03-04 27:00", 2))
    with pytest.raises(InputError, match='row 2, column "at": "2024-03-04 27:00"'):
        build_archive(log, EVENTS)


def test_a_week_in_which_the_log_stops_is_neither_scored_nor_taken_for_zero():
    log = pd.DataFrame({"item": "tea", "at": pd.date_range("2024-03-04", "2024-03-19"), "units": 1})
    loaded = build_archive(pd.concat([log, log[:1].assign(item="bun")]), EVENTS, frequency="1 week")
    expected = {"bun 03-04": 1, "bun 03-11": 0, "tea 03-04": 7, "tea 03-11": 7}
    assert get_labels(loaded) == get_labels(loaded, "2024-03-26") == expected


def test_a_recorded_log_has_no_actual_for_today_and_a_zero_for_it_tomorrow(tmp_path):
    live = {"every": "day 06:00", "from": "2024-03-05"}
    study = receipt_log.make_study(EVENTS | {"path": str(tmp_path / "till.csv")}, origins=live)
    log = make_frame(("bun", "2024-03-04", 4), ("tea", "2024-03-05", 1), ("tea", "2024-03-05", 2))

    def record_actuals(rows, now):
        rows.to_csv(tmp_path / "till.csv", index=False)
        with time_machine.travel(pd.Timestamp(now, tz=receipt_log.ZONE).timestamp()):
            source_table = SourceLoader(study, Store(tmp_path / "out")).read_source("till")
        return get_labels(Archive(study, {"till": source_table}))

    assert record_actuals(log[:2], "2024-03-05 12:00") == {"bun 03-04": 4}
    assert record_actuals(log, "2024-03-06 05:00") == {
        "bun 03-04": 4,
        "bun 03-05": 0,
        "tea 03-05": 3,
    }


def test_each_dated_copy_of_a_log_replaces_the_last(tmp_path):
    log = make_frame(*[("tea", "2024-03-04", 1)] * 2, ("bun", "2024-03-04", 4))
    log.to_csv(tmp_path / "till_2024-03-05.csv", index=False)
    log[:1].to_csv(tmp_path / "till_2024-03-07.csv", index=False)
    copies = {"path": str(tmp_path), "available": "from_file_name", "available_after": None}
    loaded = build_archive(None, EVENTS | copies)
    assert get_labels(loaded, "2024-03-07") == {"bun 03-04": 4, "tea 03-04": 2}
    assert get_labels(loaded) == {"bun 03-04": 0, "tea 03-04": 1}


@pytest.mark.parametrize(
    ("change", "source"),
    [
        (lambda log: log, {}),
        (lambda log: log, {"aggregate": "sum"}),
        (lambda log: log.assign(at=log["at"].dt.date), {}),
        (lambda log: log.assign(at=log["at"].dt.date, units=1), {}),
        (lambda log: log.assign(at=log["at"].dt.date, units=1), {"aggregate": "sum"}),
    ],
)
def test_lines_that_the_study_does_not_call_events_are_refused(change, source):
    with pytest.raises(InputError, match="`rows: events`"):
        build_archive(change(receipt_log.generate_sales_lines(0)), source)


def test_repeats_are_dropped_where_the_rows_are_stated_to_be_periods():
    log = make_frame(*[("tea", "2024-03-04", 1)] * 3)
    assert get_labels(build_archive(log, {"aggregate": "sum", "rows": "periods"})) == {
        "tea 03-04": 1
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"rows": "events"}, "aggregate: sum"),
        ({"aggregate": "count"}, "rows: events"),
        (EVENTS | {"dated": "end"}, "no effect"),
        (EVENTS | {"known_ahead": {"promo": "1 day"}}, "gives away"),
        ({"known_ahead": {"at": "1 day"}}, "not a column of values"),
        ({"available_after": "1 business day"}, "only a `frequency`"),
    ],
)
def test_incompatible_source_keys_are_rejected(source, message):
    with pytest.raises(ValidationError, match=message):
        receipt_log.make_study(source)
