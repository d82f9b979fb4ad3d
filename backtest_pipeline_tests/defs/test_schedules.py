import json
from itertools import takewhile

import dagster as dg
import numpy as np
import pandas as pd
import pytest
from dagster._utils.schedules import schedule_execution_time_iterator

from backtest_pipeline import definitions_for, run_backtest
from backtest_pipeline.defs.cron import build_cron_schedule
from backtest_pipeline.defs.deployment.instance import open_instance
from backtest_pipeline.defs.partitions import (
    build_partitions,
    get_origins_by_key,
    register_partitions,
)
from backtest_pipeline_tests import live_shops, shops
from backtest_pipeline_tests.live_shops import travel_to

ZONE = "Europe/Zurich"
MONDAYS = pd.date_range("2024-03-04 06:00", periods=12, freq="7D").tz_localize(ZONE)
QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def list_ticks(schedule, first, last):
    """Return the ticks of Dagster's scheduler from `first` to `last`."""
    cron, zone = schedule.cron_schedule, schedule.execution_timezone
    times = map(pd.Timestamp, schedule_execution_time_iterator(first.timestamp(), cron, zone))
    return [time.tz_convert(zone) for time in takewhile(lambda time: time <= last, times)]


def execute_tick(defs, schedule, instance):
    """Evaluate `schedule` and execute its run requests, as the daemon does."""
    now = pd.Timestamp.now(tz=schedule.execution_timezone).to_pydatetime()
    context = dg.build_schedule_context(instance, now, repository_def=defs.get_repository_def())
    job = defs.resolve_job_def(schedule.job_name)
    if job.asset_layer.selected_asset_keys:  # The report is slow, and is made afterwards.
        assets = job.asset_layer.selected_asset_keys - {dg.AssetKey(["shops", "report"])}
        job = job.get_subset(asset_selection=assets)
    requests = schedule.evaluate_tick(context).run_requests
    return [
        job.execute_in_process(QUIET_RUN_CONFIG, instance, tags=request.tags)
        for request in requests
    ]


def write_export(file, now):
    """The whole table, written anew at 03:00 each night. The last three days run 10% low."""
    days = pd.date_range("2023-10-02", (now - pd.Timedelta(hours=27)).date())
    number = np.arange(len(days))
    low = np.where(number >= len(days) - 3, 0.9, 1)
    tables = [
        pd.DataFrame({"shop": shop, "date": days, "sales": (level + number + number % 7 * 9) * low})
        for shop, level in {"a": 100, "b": 1000}.items()
    ]
    pd.concat(tables).to_csv(file, index=False)
    return tables[0]


@pytest.mark.slow
def test_twelve_mondays_with_a_clock_change_and_downtime_equal_a_later_backtest(tmp_path):
    source = {"path": "sales.csv", "series": "shop", "time": "date", "available": "when_recorded"}
    file = live_shops.write_study(
        tmp_path,
        timezone=ZONE,
        sources={"sales": source | {"available_after": "3 hours"}},
        origins={"every": "Monday 06:00", "from": "2024-02-19"},
        features={"seasonal_lags": {"season": 7, "count": 2}, "recent_means": [7]},
        quantiles=[0.1, 0.9],
    )
    live_shops.approve_model(file, "ridge", "canary", ["b"])
    output_directory, down, sundays = tmp_path / "out", MONDAYS[6:8], {}
    with travel_to("2024-03-01"):
        defs = definitions_for([(file, output_directory)])
    span = MONDAYS[0] - pd.Timedelta(days=1), MONDAYS[-1]
    plan = sorted((time, s.name) for s in defs.schedules for time in list_ticks(s, *span))
    assert [time for time, name in plan if name == "shops_schedule"] == list(MONDAYS)
    with open_instance(tmp_path / "home") as instance:
        for time, name in plan:
            sundays[time] = write_export(tmp_path / "sales.csv", time)["sales"].iloc[-1]
            if time.date() not in down.date:
                with travel_to(time.tz_convert("UTC").tz_localize(None)):
                    (run,) = execute_tick(defs, defs.resolve_schedule_def(name), instance)
                assert run.success
        with travel_to("2024-05-20 09:00"):
            assert execute_tick(defs, defs.resolve_schedule_def("shops_schedule"), instance) == []
            afterwards = run_backtest(file, out=output_directory, audit=False)
        assert len(instance.get_materialized_partitions(dg.AssetKey(["shops", "scores"]))) == 14
        rescored = instance.fetch_observations(dg.AssetKey(["shops", "scores"]), 100).records
        assert "2024-03-04T0600" in {record.partition_key for record in rescored}

    issued = pd.read_parquet(output_directory / "issued")
    by_origin = issued.groupby("origin")[["late", "stale"]].all()
    assert list(by_origin.index) == list(MONDAYS)
    assert [list(by_origin.index[by_origin[flag]]) for flag in by_origin] == [list(down)] * 2
    assert issued.groupby("series")["model"].agg(set).to_dict() == {"a": {"naive"}, "b": {"ridge"}}

    # The naive forecast for next Sunday is yesterday's first figure, delivered three hours ago.
    sunday = issued.query("series == 'a' and horizon == 7").set_index("origin")["forecast"]
    for monday in MONDAYS.difference(down):
        assert sunday[monday] == pytest.approx(sundays[monday])

    keys, figures = ["model", "origin", "series", "event_time"], ["forecast", "q0.1", "q0.9"]
    backtest = issued[keys].merge(afterwards.forecasts)
    pd.testing.assert_frame_equal(backtest[figures], issued[figures], check_exact=True)

    assumed = [check.origin for check in afterwards.checks if check.name == "recorded"]
    assert [f"{origin:%m-%d}" for origin in assumed] == ["02-19", "02-26"]
    assert "rest on the stated delay" in (output_directory / "report.html").read_text()
    assert (
        "first load"
        in json.loads((output_directory / "summary.json").read_text())["assumptions"]["sales"]
    )


@pytest.mark.parametrize(
    "every",
    ["Monday 06:00", "day 02:30", "Sunday 00:05", "2 weeks", "5 hours", "month", "0 0,9 * * 1,4"],
)
def test_each_origin_has_its_partition_its_tick_and_a_recording_before_it(every, tmp_path):
    source = {"path": "sales.parquet", "series": "shop", "time": "date", "available_after": "1 day"}
    changes = {"timezone": ZONE, "origins": {"every": every, "from": "2024-09-30"}}
    changes |= {"sources": {"sales": source}, "features": None}
    with travel_to("2024-11-04 06:00", ZONE), dg.DagsterInstance.ephemeral() as instance:
        defs = definitions_for([(live_shops.write_study(tmp_path, **changes), tmp_path / "out")])
        origins = get_origins_by_key(study := shops.make_study(**changes))
        register_partitions(instance, study, partitions := build_partitions(study))
        assert partitions.get_partition_keys(dynamic_partitions_store=instance) == list(origins)
    instants = pd.DatetimeIndex(list(origins.values()))
    span = instants[0] - pd.Timedelta(days=1), instants[-1]
    for name, early in {"shops_schedule": 0, "shops_recording": 10}.items():
        fired = pd.DatetimeIndex(list_ticks(defs.resolve_schedule_def(name), *span))
        assert instants.isin(fired + pd.Timedelta(minutes=early)).all()


@pytest.mark.parametrize(
    ("zone", "every", "before"),
    [
        *[(ZONE, f"day {time}", 10) for time in ("02:00", "02:30", "03:00", "03:05")],
        *[(ZONE, cron, 10) for cron in ("0 6 * * 5L", "0 6 LW * *", "0 6 * * 1#2", "0 6 1 * 1")],
        (ZONE, "1/2 6 31 * *", 10),
        (ZONE, "30 * * * 0", 45),
        (ZONE, "Sunday 06:00", 300),
        (ZONE, "Monday 00:00", 10),
        ("America/New_York", "Sunday 01:30", 10),
        ("America/Santiago", "day 00:00", 10),
        ("Australia/Lord_Howe", "day 02:15", 10),
        ("Asia/Kolkata", "5 hours", 10),
    ],
)
def test_no_tick_is_lost_to_daylight_saving_or_the_cron_dialect(zone, every, before):
    study = shops.make_study(timezone=zone, origins={"every": every, "from": "2025-03-01"})
    origins = pd.DatetimeIndex(study.origins.list_until(pd.Timestamp("2025-11-09", tz=zone), zone))
    for minutes in (0, before):
        expected = origins - pd.Timedelta(minutes=minutes)
        settings = build_cron_schedule(study, 60 * minutes).to_schedule_options()
        schedule = dg.ScheduleDefinition(name="any", job_name="any", **settings)
        fired = pd.DatetimeIndex(list_ticks(schedule, expected[0], expected[-1]))
        assert list(expected.difference(fired.tz_convert(zone))) == []


def test_sources_are_recorded_more_often_if_asked(tmp_path):
    source = {"path": "sales.parquet", "series": "shop", "time": "date"}
    file = live_shops.write_study(
        tmp_path,
        sources={"sales": source | {"available": "when_recorded"}},
        features=None,
        live={"record_every": "6 hours", "record_before": "1 hour"},
    )
    schedule = definitions_for([file]).resolve_schedule_def("shops_recording")
    day = pd.Timestamp("2024-04-01", tz="UTC")
    fired = list_ticks(schedule, day, day + pd.Timedelta(days=1))
    assert [time.hour for time in fired] == [0, 5, 6, 12, 18, 0]


def test_an_origin_that_was_missed_is_tried_again_once_the_schedule_has_had_its_turn(tmp_path):
    file = live_shops.write_study(tmp_path, models={"naive": shops.NAIVE})
    defs = definitions_for([(file, tmp_path / "out")])
    sensor, cursor = defs.resolve_sensor_def("shops_catch_up"), None

    def list_run_requests(time):
        nonlocal cursor
        with travel_to(time):
            repository = defs.get_repository_def()
            context = dg.build_sensor_context(instance, cursor, repository_def=repository)
            tick = sensor.evaluate_tick(context)
        cursor = tick.cursor
        return [request.tags["dagster/asset_partition_range_end"] for request in tick.run_requests]

    with dg.DagsterInstance.ephemeral() as instance:
        assert (
            list_run_requests("2024-04-08 06:00") == list_run_requests("2024-04-08 07:00") == []
        )  # not live yet
        live_shops.issue_forecast(file, "2024-04-08 07:00")
        assert list_run_requests("2024-04-15 06:00") == []
        assert list_run_requests("2024-04-15 06:03") == ["2024-04-15T0600"]


def test_a_damaged_record_of_the_last_issue_does_not_stop_the_schedule(tmp_path):
    file = live_shops.write_study(tmp_path, models={"naive": shops.NAIVE})
    live_shops.issue_forecast(file, "2024-04-01 06:00")
    (tmp_path / "out" / "store" / "issued" / "2024-04-01T0600.json").write_text("{")
    defs = definitions_for([(file, tmp_path / "out")])
    with travel_to("2024-04-08 06:00"), open_instance(tmp_path / "home") as instance:
        context = dg.build_schedule_context(instance, repository_def=defs.get_repository_def())
        (request,) = defs.resolve_schedule_def("shops_schedule").evaluate_tick(context).run_requests
    assert request.tags["dagster/asset_partition_range_end"] == "2024-04-08T0600"


def test_no_schedule_or_sensor_can_reach_the_job_that_spends_the_holdout(tmp_path):
    defs = definitions_for([live_shops.write_study(tmp_path, holdout={"from": "2024-04-15"})])
    dg.Definitions.validate_loadable(defs)
    targets = {t.job_name for sensor in defs.sensors for t in sensor.targets}
    assert targets | {schedule.job_name for schedule in defs.schedules} == {"shops_backtest"}
    assert "shops_holdout" not in defs.resolve_job_def("shops_backtest").graph.node_names()
