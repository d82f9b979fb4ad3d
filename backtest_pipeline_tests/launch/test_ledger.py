import json
import sys

import numpy as np
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.evaluation.comparison import (
    PriorTrials,
    compute_diebold_mariano_p_value,
    flag_significant,
)
from backtest_pipeline.launch import journal
from backtest_pipeline.launch.ledger import get_ledger
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.text import answers
from backtest_pipeline_tests import towns
from backtest_pipeline_tests.synthetic_results import make_result


def run_study(directory, season=7, name="weekly", **changes):
    models = {"latest": towns.MODELS["latest"], name: {"seasonal_naive": season}}
    return run_backtest(towns.write_study(directory, models=models, **changes), audit=False)


def test_every_run_is_entered_but_only_a_changed_pipeline_is_a_new_candidate(tmp_path):
    trial_counts = [
        run_study(tmp_path, *model).summary()["candidates_tried"]
        for model in [(7,), (7,), (7, "renamed"), (14,), (21,), (7,)]
    ]
    assert trial_counts == [1, 1, 1, 2, 3, 3]
    runs = get_ledger(load_study(tmp_path / "towns.yaml")).read()
    assert [r.models.popitem()[1].scores["mae"] * 3 for r in runs] == pytest.approx(
        [14, 14, 14, 28, 42, 14]
    )


def test_candidates_of_other_periods_and_other_studies_do_not_count(tmp_path):
    run_study(tmp_path, 14, origins={"at": "2024-02-05 06:00"})
    run_backtest(towns.write_study(tmp_path, name="other", baseline="weekly"), audit=False)
    assert run_study(tmp_path, 21).summary()["candidates_tried"] == 1


def test_the_command_lists_and_compares_entries(tmp_path):
    run_study(tmp_path, 7), run_study(tmp_path, 14)
    file = tmp_path / "towns.yaml"
    assert "2 runs, 2 candidates" in towns.invoke_cli("ledger", file).stdout
    entries = json.loads(towns.invoke_cli("ledger", file, "--format", "json").stdout)
    assert [row["mae"] * 3 for row in entries] == pytest.approx([608, 14, 608, 28])
    comparison_text = towns.invoke_cli(
        "ledger", file, "--compare", entries[1]["candidate"], "weekly"
    ).stdout
    rows = [line.split() for line in comparison_text.splitlines()]
    assert ["seasonal_naive", "7", "14"] in rows
    assert ["mae", "4.667", "9.333"] in rows
    assert towns.invoke_cli("ledger", file, "--compare", "weekly", "nothing").exit_code == 2


def test_a_read_only_directory_still_runs_and_reports_a_caveat(tmp_path, monkeypatch):
    def raise_read_only_error(path):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(journal, "write_atomically", raise_read_only_error)
    result = run_study(tmp_path)
    assert result.ok
    assert "not in the ledger" in answers.list_caveats(ReportData(result))[-1]


def test_a_holdout_that_could_not_be_recorded_is_not_evaluated(tmp_path):
    (tmp_path / "towns.holdout").write_text("in the way")
    with pytest.raises(InputError, match="cannot write the record"):
        towns.evaluate_holdout(towns.write_study(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"), [("<<<<<<<", "Restore it"), ('{"format": 2}', "Upgrade")]
)
def test_an_entry_that_cannot_be_read_is_refused_and_not_skipped(tmp_path, text, message):
    run_study(tmp_path)
    next(tmp_path.glob("towns.ledger/*.json")).write_text(text)
    with pytest.raises(InputError, match=message):
        run_study(tmp_path)


def test_a_temporary_file_left_by_a_crash_is_ignored(tmp_path):
    run_study(tmp_path)
    (tmp_path / "towns.ledger" / ".half.draft").write_text("{")
    assert run_study(tmp_path).ok


@pytest.mark.parametrize("baseline", [0.1, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_among_fifty_candidates_that_differ_by_noise_the_report_declares_no_winner(baseline, seed):
    noise = {"naive": baseline} | {f"try {n}": 0.1 for n in range(50)}
    report = ReportData(make_result(noise, series=3, origins=26, seed=seed))
    answer = answers.build_winner_answer(report)
    assert report.comparison.winner is None
    assert ("may be just as good" if baseline > 0.1 else "could be chance") in answer.headline
    assert any("50 models tried" in line for line in answer.details)


def test_one_real_improvement_among_fifty_is_found():
    noise = {"naive": 0.1, "real": 0.05} | {f"try {n}": 0.1 for n in range(49)}
    assert make_result(noise, origins=26).summary()["winner"] == "real"


def test_a_small_skill_is_not_significant_after_correcting_for_prior_trials():
    result = make_result({"naive": 0.1, "boosted": 0.09}, origins=26, seed=1)
    assert result.summary()["winner"] == "boosted"
    result.prior_trials = PriorTrials(count=200)
    assert result.summary()["winner"] is None


@pytest.mark.parametrize(("noise_scale", "is_significant"), [(0.05, True), (5, False)])
def test_candidates_that_are_nearly_the_same_count_as_few(noise_scale, is_significant):
    random = np.random.default_rng(0)
    differences = random.normal(size=(26, 1)) + noise_scale * random.normal(size=(26, 50))
    assert flag_significant([0.01], differences, 50) == [is_significant]


def test_the_false_positive_rate_is_about_one_in_twenty():
    random = np.random.default_rng(0)
    false_positives = 0
    for _ in range(20):
        differences = random.normal(size=(26, 20))
        false_positives += any(
            flag_significant(
                [compute_diebold_mariano_p_value(d) for d in differences.T], differences, 20
            )
        )
    assert false_positives <= 3  # of 20; without the check it is about 13


def test_arch_is_not_imported_for_two_candidates_or_a_plain_outcome(monkeypatch):
    monkeypatch.setitem(sys.modules, "arch.bootstrap", None)  # importing it would now fail
    assert flag_significant([0.03, 0.001], np.eye(2), 2) == [False, True]
    assert flag_significant([0.2, 0.001, 0.7], np.eye(3), 3) == [False, True, False]
