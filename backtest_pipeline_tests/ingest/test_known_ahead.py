import numpy as np
import pandas as pd
import pytest
import time_machine

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests.ingest import receipt_log
from backtest_pipeline_tests.ingest.receipt_log import (
    ABSENT_AS_ZERO,
    DAYS,
    WITH_AVAILABLE_AT,
    build_archive,
    make_frame,
)

KNOWN_AHEAD = {"known_ahead": {"promo": "10 days"}}
SINGLE_ORIGIN = {"at": ["2024-04-08 06:00"]}
PLAN = {"series": "item", "time": "at", "available_before": "10 days"}


def make_promotion_sales():
    random = np.random.default_rng(3)
    promo = random.integers(2, size=len(DAYS))
    units = 100 + 80 * promo + random.integers(9, size=len(DAYS))
    return pd.DataFrame(
        {"item": "tea", "at": DAYS, "units": units, "promo": promo, "guests": units}
    )


def get_known_rows(loaded, origin):
    return (
        loaded.get_snapshot(pd.Timestamp(origin, tz=receipt_log.ZONE))
        .to_frames()["till"]
        .set_index("at")
    )


def test_only_the_named_columns_are_known_ahead():
    seen = get_known_rows(build_archive(make_promotion_sales(), KNOWN_AHEAD), "2024-03-04 06:00")
    last_dates = {
        name: f"{seen[name].last_valid_index():%m-%d}" for name in ("promo", "units", "guests")
    }
    assert last_dates == {"promo": "03-14", "units": "03-03", "guests": "03-03"}


def test_a_later_change_to_a_plan_retains_its_availability_time():
    rows = make_frame(
        ("tea", "2024-03-04", 5, "2024-03-05"), ("tea", "2024-03-04", 5, "2024-03-09")
    )
    loaded = build_archive(rows.assign(promo=[0, 1]), KNOWN_AHEAD | WITH_AVAILABLE_AT)
    seen = [
        get_known_rows(loaded, day)["promo"].item()
        for day in ("2024-03-01", "2024-03-08", "2024-03-11")
    ]
    assert seen == [0, 0, 1]


def test_the_default_features_use_a_plan_and_the_audit_passes():
    study = receipt_log.make_study(
        KNOWN_AHEAD, origins=SINGLE_ORIGIN, models=receipt_log.NAIVE_AND_LINEAR
    )
    result = run_backtest(
        study, sources={"till": make_promotion_sales()}, workers=1, hindsight=True
    )
    assert result.hindsight["forecast"].sum() == pytest.approx(result.forecasts["forecast"].sum())
    errors = result.metrics().set_index("model")["mae"]
    assert result.verdict == "clean"
    assert errors["linear"] < errors["naive"] / 2


def test_a_plan_in_rows_that_exist_only_for_sales_is_refused():
    sums = receipt_log.sum_by_day(receipt_log.generate_sales_lines(0), zeros=False).assign(promo=1)
    with pytest.raises(InputError, match="would give away a sale"):
        build_archive(sums, KNOWN_AHEAD | ABSENT_AS_ZERO)


def test_a_recorded_plan_that_changes_counts_from_the_load_that_showed_it(tmp_path):
    live = {"every": "Monday 06:00", "from": "2024-03-04"}
    study = receipt_log.make_study(KNOWN_AHEAD | {"path": str(tmp_path / "till.csv")}, origins=live)
    for day, promo in (("2024-03-05", 0), ("2024-03-07", 1)):
        rows = make_frame(("tea", "2024-03-03", 5), ("tea", "2024-03-09", None))
        rows.assign(promo=[0, promo]).to_csv(tmp_path / "till.csv", index=False)
        with time_machine.travel(pd.Timestamp(day, tz="UTC").timestamp()):
            loader = SourceLoader(study, Store(tmp_path / "out"))
            loaded = Archive(study, {"till": loader.read_source("till")})
    seen = [
        get_known_rows(loaded, day)["promo"].tolist()
        for day in ("2024-03-01", "2024-03-06", "2024-03-08")
    ]
    assert seen == [[0, 0], [0, 0], [0, 1]]
    assert get_known_rows(loaded, "2024-03-01")["units"].isna().all()
    assert len(loader.new_revisions["till"]) == 1


@pytest.mark.parametrize(
    ("last", "keys", "fails"),
    [
        ("2024-04-13", {}, True),
        ("2024-04-14", {}, False),
        ("2024-04-13", {"absent": {"promo": 0}}, False),
    ],
)
def test_a_plan_that_stops_before_the_horizon_ends_fails_the_run(last, keys, fails):
    sales = make_promotion_sales()
    frames = {"till": sales, "plan": sales.loc[sales["at"] <= last, ["item", "at", "promo"]]}
    study = receipt_log.make_study(others={"plan": PLAN | keys}, origins=SINGLE_ORIGIN)
    checks = run_backtest(study, sources=frames, audit=False, workers=1).checks
    assert [c.source for c in checks if not (c.passed or c.warning)] == (["plan"] if fails else [])
