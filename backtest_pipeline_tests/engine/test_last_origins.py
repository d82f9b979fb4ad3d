import dagster as dg
import pandas as pd
import pytest
from click.testing import CliRunner
from pydantic import ValidationError

from backtest_pipeline import InputError, definitions_for, load_study, run_backtest
from backtest_pipeline.cli import main
from backtest_pipeline.launch.approval import get_active_decision, is_still_approved
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.run import Run
from backtest_pipeline_tests import shops

# 140 days of sales end on Sunday 2024-05-19.
NAIVE = {"naive": shops.NAIVE}


def build_plan(study, tables):
    return Run(study, None).load_sources(tables).plan


def list_planned_origins(origins, days=140, **changes):
    plan = build_plan(shops.make_study(origins=origins, **changes), shops.make_frames(days))
    return [f"{origin:%m-%d %H:%M}" for origin in plan.origins]


@pytest.mark.parametrize(
    ("origins", "changes", "expected"),
    [
        ({"last": 2}, {}, ["05-06 06:00", "05-13 06:00"]),
        ({"last": 2}, {"days": 139}, ["04-29 06:00", "05-06 06:00"]),
        ({"last": 2}, {"lead": 1}, ["04-29 06:00", "05-06 06:00"]),
        ({"last": 1}, {"horizon": "2 weeks"}, ["05-06 06:00"]),
        ({"last": 2, "every": "day 18:00"}, {}, ["05-12 18:00", "05-13 18:00"]),
        ({"last": 3, "every": "0 6 * * 2,4"}, {}, ["05-02 06:00", "05-07 06:00", "05-09 06:00"]),
        ({"last": 2, "every": "month"}, {}, ["04-01 00:00", "05-01 00:00"]),
        ({"last": 2, "to": "2024-04-15"}, {}, ["04-08 06:00", "04-15 06:00"]),
        (
            {"last": 2, "every": "12 hours", "to": "2024-04-15 01:00"},
            {},
            ["04-14 12:00", "04-15 00:00"],
        ),
    ],
)
def test_they_are_the_newest_whose_horizon_the_data_covers(origins, changes, expected):
    assert list_planned_origins(origins, **changes) == expected


def test_monthly_data_has_its_origins_on_the_first_of_a_month():
    sales = shops.make_counting_series(pd.date_range("2020-01-01", "2023-12-01", freq="MS"))
    plan = build_plan(shops.make_single_source_study("1 month", {"last": 2}, 3), {"y": sales})
    assert [f"{o:%Y-%m-%d %H}" for o in plan.origins] == ["2023-09-01 06", "2023-10-01 06"]


def test_new_data_adds_origins_and_does_not_shift_the_others():
    sooner, later = (
        list_planned_origins({"last": 3, "every": "2 weeks"}, days) for days in (133, 140)
    )
    assert sooner[1:] == later[:-1] or sooner == later
    assert list_planned_origins({"last": 3, "every": "2 weeks"}, 147)[:-1] == sooner[1:]


@pytest.mark.parametrize(
    ("changes", "room"),
    [
        ({}, "19, from Mon 2024-01-08"),
        ({"training": {"min": "10 weeks"}}, "10, from Mon 2024-03-11"),
    ],
)
def test_too_little_data_says_how_many_origins_it_has_room_for(changes, room):
    with pytest.raises(InputError, match=f"room for only {room}.*Write `last: {room[:2]}`"):
        list_planned_origins({"last": 30}, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"origins": {"last": 3, "from": "2024-01-01"}}, "`last` or `from`"),
        ({"origins": {"last": 3, "at": "2024-01-01"}}, "`at` alone"),
        ({"origins": {"last": 0}}, "greater than or equal to 1"),
        ({"origins": {"last": 3}, "live": {"timeout": "5 minutes"}}, "a live study needs"),
    ],
)
def test_keys_that_contradict_it_are_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        shops.make_study(**changes)


def test_a_locked_holdout_holds_the_origins_still_while_data_comes():
    holdout = {"from": "2024-04-22"}
    for days in (126, 140):
        assert list_planned_origins({"last": 2}, days, holdout=holdout) == [
            "04-08 06:00",
            "04-15 06:00",
        ]


def test_a_holdout_is_not_spent_on_fewer_origins_than_it_states(tmp_path):
    holdout = {"from": "2024-04-22", "to": "2024-05-27"}
    file = shops.write_study(tmp_path, origins={"last": 2}, holdout=holdout)
    with pytest.raises(InputError, match="still unused"):
        Run(load_study(file), None).spend_holdout("ridge")


def test_an_approval_outlasts_new_data_and_going_live(tmp_path):
    changes = {"holdout": {"from": "2024-04-22", "to": "2024-04-29"}}
    study = load_study(shops.write_study(tmp_path, origins={"last": 2}, **changes))
    decision, _ = Run(study, None).spend_holdout("ridge")
    assert [origin[:10] for origin in decision.origins] == ["2024-04-22", "2024-04-29"]
    live = {"every": "Monday 06:00", "from": "2024-04-01"}
    later = load_study(shops.write_study(tmp_path, shops.make_frames(150), origins=live, **changes))
    assert build_identity(later, "ridge").parts == build_identity(study, "ridge").parts
    assert is_still_approved(later, get_active_decision(later))


def test_the_forecasts_are_those_of_the_same_origins_written_out():
    written = {"every": "Monday 06:00", "from": "2024-05-06", "to": "2024-05-13"}
    one, other = (
        run_backtest(
            shops.make_study(origins=origins), sources=shops.make_frames(), audit=False
        ).forecasts
        for origins in ({"last": 2}, written)
    )
    pd.testing.assert_frame_equal(one, other)


@pytest.mark.slow
def test_replay_and_dagster_follow_the_data(tmp_path, monkeypatch):
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    changes, out = {"origins": {"last": 2}, "models": NAIVE}, tmp_path / "results" / "shops"
    file = shops.write_study(tmp_path, **changes)
    assert CliRunner().invoke(main, ["run", str(file), "--no-audit"]).exit_code == 0
    shops.write_study(tmp_path, shops.make_frames(147), **changes)
    replayed = CliRunner().invoke(main, ["replay", str(file), "--origin", "2024-05-06"])
    assert replayed.output.startswith("Matches") and "Changed" not in replayed.output

    job = definitions_for([(file, out)]).resolve_job_def("shops_backtest")
    with dg.DagsterInstance.ephemeral() as instance:
        instance.add_dynamic_partitions("shops_origins", ["2024-05-06T0600"])
        assert job.execute_in_process(instance=instance, partition_key="2024-05-06T0600").success
        keys = instance.get_dynamic_partitions("shops_origins")
    assert keys == ["2024-05-13T0600", "2024-05-20T0600"]
