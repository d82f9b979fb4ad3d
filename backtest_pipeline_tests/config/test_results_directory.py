"""Studies that are copied, renamed or moved, and origins that are moved."""

import shutil

import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.config.results_directory import open_owned_store
from backtest_pipeline.launch.approval import get_active_decision
from backtest_pipeline.serving.issued import IssueStore
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    LIVE,
    approve_model,
    invoke_cli,
    issue_forecast,
    write_study,
)


@pytest.fixture
def file(tmp_path):
    """A launched study, with its results in results/shops."""
    (directory := tmp_path / "south").mkdir()
    approve_model(file := write_study(directory), "ridge")
    open_owned_store(load_study(file), directory / "results/shops")
    return file


def rename_study(file, name="stores"):
    file.write_text(file.read_text().replace("name: shops", f"name: {name}"))
    return load_study(file)


@pytest.mark.parametrize("command", ["run", "record", "rollback", "holdout --model ridge"])
def test_a_copy_cannot_write_to_the_originals_directory(command, file, tmp_path):
    output_directory = file.parent / "results/shops"
    copy, before = (
        shutil.copytree(file.parent, tmp_path / "north"),
        sorted(output_directory.rglob("*")),
    )
    result = invoke_cli(*command.split(), copy, "--out", output_directory)
    assert (result.exit_code, f'belongs to the study "shops" in {file}' in result.stderr) == (
        2,
        True,
    )
    assert sorted(output_directory.rglob("*")) == before


def test_a_finished_sibling_copy_cannot_write_to_it_from_python(file):
    copy = file.with_name("trial.yaml")
    copy.write_text(file.read_text().replace("from:", "to: '2024-04-15'\n  from:"))
    with pytest.raises(InputError, match="belongs to"):
        run_backtest(copy, out=file.parent / "results/shops")


def test_a_copy_of_the_study_with_its_results_owns_those_and_can_be_handed_the_others(
    file, tmp_path
):
    copy, output_directory = (
        shutil.copytree(file.parent, tmp_path / "north"),
        file.parent / "results/shops",
    )
    open_owned_store(load_study(copy), copy / "results/shops")
    with pytest.raises(InputError, match="belongs to"):
        open_owned_store(load_study(file), copy / "results/shops")
    (output_directory / "store/study.json").unlink()
    open_owned_store(load_study(copy), output_directory)
    with pytest.raises(InputError, match="belongs to"):
        open_owned_store(load_study(file), output_directory)


def test_finished_studies_may_share_a_directory(tmp_path):
    first = shops.write_study(tmp_path)
    for study_file in (first, shutil.copy(first, tmp_path / "other.yaml")):
        assert open_owned_store(load_study(study_file), tmp_path / "out").out == tmp_path / "out"


def test_a_launch_follows_a_new_name_and_a_moved_file(file, tmp_path):
    output_directory = (file.parent / "results/shops").rename(file.parent / "results/stores")
    open_owned_store(study := rename_study(file), output_directory)
    assert get_active_decision(study).model == "ridge"
    (tmp_path / "elsewhere").mkdir()
    open_owned_store(
        moved := load_study(file.rename(tmp_path / "elsewhere/live.yaml")), output_directory
    )
    assert get_active_decision(moved).model == "ridge"


def test_a_renamed_study_cannot_start_a_second_directory_for_the_same_target(file):
    with pytest.raises(InputError, match='was called "shops"'):
        open_owned_store(rename_study(file), new := file.parent / "results/stores")
    assert not new.exists()
    file.write_text(file.read_text().replace("sales.parquet", "returns.parquet"))
    assert get_active_decision(load_study(file)) is None
    assert open_owned_store(load_study(file), new).out.exists()


@pytest.fixture(scope="module")
def issued_on_monday(tmp_path_factory):
    directory = tmp_path_factory.mktemp("issued")
    issue_forecast(write_study(directory, models={"naive": shops.NAIVE}), "2024-04-08 06:01")
    return directory


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({"origins": LIVE}, "15 06:00"),
        ({"origins": LIVE | {"every": "Monday 07:00"}}, "15 07:00"),
        ({"origins": LIVE | {"every": "Monday 05:00"}}, "15 05:00"),
        ({"origins": LIVE | {"every": "Sunday 18:00"}}, "14 18:00"),
        ({"origins": LIVE | {"every": "day 22:00"}}, "09 22:00"),
        ({"origins": LIVE | {"every": "day 06:00"}}, "09 06:00"),
        ({"origins": LIVE | {"every": "Friday 06:00"}, "frequency": "1 week"}, "19 06:00"),
        ({"origins": LIVE, "timezone": "America/Chicago"}, "15 06:00"),
    ],
)
def test_a_moved_origin_does_not_issue_the_same_periods_again(changes, first, issued_on_monday):
    issued, now = IssueStore(Store(issued_on_monday / "out")), pd.Timestamp("2024-04-20", tz="UTC")
    assert f"{issued.list_pending_origins(shops.make_study(**changes), now)[0]:%d %H:%M}" == first


def test_the_first_issue_after_a_move_says_so(issued_on_monday, tmp_path):
    directory = shutil.copytree(issued_on_monday, tmp_path / "moved")
    file = write_study(
        directory, models={"naive": shops.NAIVE}, origins=LIVE | {"every": "Monday 07:00"}
    )
    first, second = issue_forecast(file, "2024-04-22 07:01")
    assert (
        "from Mon 2024-04-15 07:00, and the one before from Mon 2024-04-08 06:00"
        in first.notices[0]
    )
    assert (first.changed, second.notices) == (None, [])
