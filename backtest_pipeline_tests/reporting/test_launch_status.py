"""Test that the pages track the holdout record."""

import json
import re
import shutil
from pathlib import Path

import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.run import Run
from backtest_pipeline_tests import towns
from backtest_pipeline_tests.defs.test_launch import materialize_assets
from backtest_pipeline_tests.reporting.test_page import extract_text

FIRST_HOLDOUT = {"holdout": {"from": "2024-03-04", "to": "2024-03-04"}}
EDITED_MODELS = {"models": towns.MODELS | {"weekly": {"seasonal_naive": 14}}}


@pytest.fixture(scope="module")
def approved_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("approved")
    file = towns.write_study(directory, **FIRST_HOLDOUT)
    run_backtest(file, out=directory / "out", hindsight=True, audit=False)
    Run(load_study(file), directory / "out").spend_holdout("weekly")
    return directory


@pytest.fixture(autouse=True)
def study_directory(approved_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(approved_directory, tmp_path / "study"))
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    return Path.cwd()


def read_page(name):
    return Path(f"out/{name}.html").read_text()


def read_page_texts():
    return [extract_text(read_page(name)) for name in ("report", "holdout")]


def run_rollback():
    assert towns.invoke_cli("rollback", "towns.yaml", "--out", "out").exit_code == 0


def test_the_pages_have_their_own_titles_link_to_each_other_and_keep_the_hindsight():
    assert all("Launch weekly." in text for text in read_page_texts())
    titles = [re.search("<title>(.*?)<", read_page(name))[1] for name in ("report", "holdout")]
    assert titles == ["Backtest: towns", "Holdout test: towns"]
    assert 'href="holdout.html"' in read_page("report") and 'href="report.html"' in read_page(
        "holdout"
    )
    assert (
        "Claimed with hindsight" in read_page_texts()[0] and Path("out/hindsight.parquet").exists()
    )


def test_a_rollback_reaches_both_pages_without_the_data():
    Path("trips.parquet").unlink()
    run_rollback()
    for text in read_page_texts():
        assert "Launch" not in text
        assert "was rolled back. The baseline, latest, is in use." in text


def test_a_rollback_that_finds_no_report_says_how_to_update_it_without_a_second_rollback():
    assert "do not roll back again" in towns.invoke_cli("rollback", "towns.yaml").stdout
    run_backtest("towns.yaml", out="out", audit=False)
    assert all("was rolled back" in text for text in read_page_texts())


def test_a_rollback_of_a_newer_decision_shows_the_older_one_in_force(study_directory):
    file = towns.write_study(
        study_directory, holdout={"from": "2024-03-11"}, gates=[towns.CRITICAL]
    )
    Run(load_study(file), "out").spend_holdout("weekly")
    assert all("2 series may switch" in text for text in read_page_texts())
    run_rollback()
    report, holdout = read_page_texts()
    assert "may switch" not in report + holdout
    assert "Launch weekly." in report
    assert "rolled back. weekly is in use, as decided on the holdout of 4 Mar 2024." in holdout


def test_a_decision_that_was_made_elsewhere_reaches_the_pages_through_dagster(study_directory):
    file = towns.write_study(
        study_directory, holdout={"from": "2024-03-11"}, gates=[towns.CRITICAL]
    )
    towns.evaluate_holdout(file)
    materialize_assets(file, ["launch_decision"], None)
    report, holdout = read_page_texts()
    assert "2 series may switch" in report
    assert "has given way to another" in holdout and "Launch weekly." not in holdout


@pytest.mark.parametrize("command", ["run", "holdout"])
def test_a_change_to_the_approved_model_voids_its_approval_on_both_pages(study_directory, command):
    file = towns.write_study(study_directory, **FIRST_HOLDOUT | EDITED_MODELS)
    if command == "run":
        run_backtest(file, out="out", audit=False)
    else:
        with pytest.raises(InputError, match="changed"):
            Run(load_study(file), "out").spend_holdout("weekly")
    for text in read_page_texts():
        assert "Launch" not in text
        assert "No longer in force weekly has changed since it was approved." in text
    Run(load_study(towns.write_study(study_directory, **FIRST_HOLDOUT)), "out").spend_holdout(
        "weekly"
    )
    assert all("Launch weekly." in text for text in read_page_texts())


@pytest.mark.parametrize("scored_again", [True, False])
def test_a_decision_that_has_left_the_record_is_not_shown_as_in_force(
    study_directory, scored_again
):
    shutil.rmtree("towns.holdout")
    if scored_again:
        run_backtest("towns.yaml", out="out", audit=False)
    else:
        materialize_assets(study_directory / "towns.yaml", ["launch_decision"], None)
    assert not any("Launch" in text for text in read_page_texts())
    assert json.loads(Path("out/decision.json").read_text())["decision"] == "keep_baseline"


def test_the_holdout_does_not_call_a_source_unused_that_another_model_reads(tmp_path):
    file = towns.write_planner_study(tmp_path, **FIRST_HOLDOUT)
    Run(load_study(file), tmp_path / "out").spend_holdout("weekly")
    assert "data of plans" not in extract_text((tmp_path / "out/holdout.html").read_text())
