import json
import re

import pytest
from click.testing import CliRunner

from backtest_pipeline import run_backtest
from backtest_pipeline.cli import main
from backtest_pipeline_tests import shops

NOT_COMPARABLE = "not a like-for-like comparison"


@pytest.fixture
def study_runner(tmp_path):
    def run_once(tables=None, **changes):
        file = shops.write_study(tmp_path, tables, **{"features": None} | changes)
        return run_backtest(file, audit=False, workers=1)

    return run_once


def format_wape(result, model="ridge"):
    rows = result.forecasts.query("model == @model")
    share = (rows["forecast"] - rows["actual"]).abs().sum() / rows["actual"].sum()
    return f"{share:.{2 if share < 0.1 else 1}%}"


def test_a_list_that_switches_off_the_defaults_is_named_with_what_it_cost(study_runner):
    first, second = study_runner(), study_runner(features={"calendar": "month"})
    assert first.since_last_run is None
    assert second.since_last_run == (
        f"Since the last run: WAPE of ridge went from {format_wape(first)} "
        f"to {format_wape(second)}. "
        "Changed: features.calendar (was unset, now [month]). That list of features switched off "
        "the default features of ridge: add `defaults: true` to keep them."
    )
    assert "switched off" not in study_runner(features={"calendar": "week"}).since_last_run


def test_the_same_run_again_says_so_also_with_rows_that_came_too_late_to_matter(study_runner):
    tables = shops.make_frames(150)
    truncated_tables = {name: table[table["date"] < "2024-05-20"] for name, table in tables.items()}
    first = study_runner(truncated_tables)
    assert study_runner(tables).since_last_run == (
        f"Since the last run: WAPE of ridge is still {format_wape(first)}. "
        "The settings, code and data up to these origins are the same."
    )


def test_a_new_best_model_is_set_against_the_old_best(study_runner):
    first, second = study_runner(models={"naive": shops.NAIVE}), study_runner()
    assert second.since_last_run == (
        f"Since the last run: the best WAPE went from {format_wape(first, 'naive')} (naive) to "
        f"{format_wape(second)} (ridge). Changed: added ridge."
    )


def test_edited_code_and_a_parameter_are_named(study_runner, tmp_path):
    code = "def forecast(s, origin, rows, n):\n    return rows.assign(forecast=n * {})\n"
    for n in (1, 20):
        (tmp_path / "mine.py").write_text(code.format(n))
        model = {"function": "mine:forecast", "params": {"n": n}}
        output = study_runner(models={"naive": shops.NAIVE, "mine": model}).since_last_run
    assert "Changed: models.mine.params.n (was 1, now 20) and the code of mine." in output


def test_other_origins_are_compared_on_those_that_both_have(study_runner):
    study_runner()
    output = study_runner(
        origins={"every": "Monday 06:00", "from": "2024-04-08", "to": "2024-04-29"}
    )
    assert output.since_last_run.endswith(
        f"{NOT_COMPARABLE}: it has other origins (4 from 2024-04-08 to 2024-04-29, against 3 from "
        "2024-04-01 to 2024-04-15). On the 2 origins that both have, "
        "the error of ridge is the same."
    )


def test_other_data_or_actuals_make_it_no_fair_comparison(study_runner):
    tables = shops.make_frames()
    study_runner(tables)
    tables["weather"]["rain"] **= 2
    assert f"{NOT_COMPARABLE}: the data of weather changed." in study_runner(tables).since_last_run
    assert (
        f"{NOT_COMPARABLE}: it is scored on other actuals."
        in study_runner(tables, horizon=3).since_last_run
    )


def test_a_run_that_scored_what_is_now_locked_shows_none_of_its_figures(study_runner):
    study_runner()
    assert not re.search(r"\d", study_runner(holdout={"from": "2024-04-15"}).since_last_run)
    assert "is still" in study_runner(holdout={"from": "2024-04-15"}).since_last_run


def test_the_command_compares_with_an_entry_of_the_first_release(
    study_runner, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    study_runner()
    (file,) = tmp_path.glob("*.ledger/*.json")
    entry = json.loads(file.read_text())
    file.write_text(
        json.dumps({k: entry[k] for k in entry.keys() - {"settings", "known", "actuals"}})
    )
    study = shops.write_study(tmp_path, features={"calendar": "month"})
    output = CliRunner().invoke(main, ["run", str(study), "--no-audit"]).stdout
    assert "Changed: the features of ridge" in output and "switched off the default" in output
    assert NOT_COMPARABLE not in output
