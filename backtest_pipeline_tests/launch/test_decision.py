import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.launch.decision import make_decision
from backtest_pipeline.launch.gates import apply_gates
from backtest_pipeline_tests import towns
from backtest_pipeline_tests.synthetic_results import make_result


def test_a_model_that_meets_every_gate_launches(tmp_path):
    decision = towns.evaluate_holdout(towns.write_study(tmp_path, gates=[towns.OVERALL]))
    assert (decision.decision, decision.canary_series) == ("launch", [])
    assert decision.gates[0].value == pytest.approx(14 / 608)
    assert [origin[:10] for origin in decision.origins] == ["2024-03-04", "2024-03-11"]
    assert decision.assumptions.keys() == {"trips"}


def test_a_model_that_wins_by_volume_and_loses_in_a_critical_town_gets_a_canary(tmp_path):
    decision = towns.evaluate_holdout(
        towns.write_study(tmp_path, gates=[towns.OVERALL, towns.CRITICAL])
    )
    assert decision.decision == "canary"
    assert (decision.canary_series, decision.held_back) == (["chur", "zurich"], ["bern"])
    assert [(gate.value, gate.passed) for gate in decision.gates][1] == (7 / 4, False)
    assert decision.gain.by_volume == pytest.approx(1 - 14 / 608)
    assert decision.gain.equal_weight == pytest.approx((1 - 0.75 - 0.75) / 3)
    assert decision.canary_gain.by_volume == pytest.approx(1 - 11 / 608)


@pytest.mark.parametrize("gates", [None, [towns.CRITICAL]])
def test_a_model_that_loses_overall_keeps_the_baseline(tmp_path, gates):
    file = towns.write_study(tmp_path, towns.make_trips().query("town != 'zurich'"), gates=gates)
    decision = towns.evaluate_holdout(file)
    assert (decision.decision, decision.canary_series) == ("keep_baseline", [])
    assert decision.gates[0].value == 7 / 4


def test_a_model_that_leaks_keeps_the_baseline_although_it_is_perfect(tmp_path):
    (tmp_path / "peek.py").write_text(
        "def forecast(sources, origin, rows):\n"
        "    found = rows.merge(sources['trips'], how='left')\n"
        "    return found.assign(forecast=found['trips'].fillna(0))\n"
    )
    models = towns.MODELS | {"peek": {"function": "peek:forecast", "raw": True}}
    decision = towns.evaluate_holdout(
        towns.write_study(tmp_path, models=models, origins=towns.make_origins_until("2024-03-04")),
        "peek",
    )
    assert (decision.decision, decision.verdict) == ("keep_baseline", "leak")
    assert "peek" not in decision.scores


@pytest.fixture(scope="module")
def gate_evaluator(tmp_path_factory):
    """A function that applies gates to the towns' development folds, and returns the decision."""
    directory = tmp_path_factory.mktemp("towns")
    result = run_backtest(towns.write_study(directory))

    def evaluate_gates(*gates, **changes):
        result.study = load_study(
            towns.write_study(directory, gates=list(gates) or None, **changes)
        )
        return make_decision(result, "weekly")

    return evaluate_gates


@pytest.mark.parametrize(
    ("gate", "value", "passed"),
    [
        ({"metric": "mae", "at_most": 5}, 14 / 3, True),
        ({"metric": "mae", "at_most": 7, "each": "series"}, 7, True),
        ({"metric": "mae", "below": 7, "each": "series"}, 7, False),
        ({"metric": "mae", "at_least": 1, "at_most": 9, "each": "series"}, 0, False),
        # On Sunday `latest` is right in Zurich and 7 off elsewhere, as `weekly` is.
        ({"metric": "mae", "relative": True, "below": 1, "where": {"horizon": 7}}, 1, False),
        ({"metric": "mae", "relative": True, "at_most": 1, "each": "horizon"}, 1, True),
        ({"metric": "mae", "at_most": 7, "where": {"peak": True, "series": "bern"}}, 7, True),
        ({"metric": "bias", "at_least": 0}, -14 / 3, False),
        ({"metric": "bias", "relative": True, "at_most": 1, "each": "group"}, 7 / 4, False),
        ({"metric": "mae", "at_most": 99, "where": {"holiday": True}}, None, False),
    ],
)
def test_gate_has_the_value_worked_out_on_paper(gate_evaluator, gate, value, passed):
    (outcome,) = gate_evaluator(gate).gates
    assert (outcome.value, outcome.passed) == (pytest.approx(value), passed)


def test_a_gate_on_a_whole_group_holds_back_all_of_it(gate_evaluator):
    gate = {"metric": "mae", "at_most": 1, "where": {"group": "small"}}
    decision = gate_evaluator(gate, groups={"small": ["bern", "chur"]})
    assert (decision.decision, decision.canary_series) == ("canary", ["zurich"])


@pytest.mark.parametrize(
    "gate",
    [
        {"metric": "mae", "at_most": 1, "where": {"horizon": 7}},
        {"metric": "mae", "at_most": 99, "where": {"group": "critical", "holiday": True}},
        {"metric": "mae", "at_least": 1, "each": "series"},  # leaves only the towns that lose
    ],
)
def test_no_canary_without_a_part_that_is_shown_to_gain(gate_evaluator, gate):
    assert gate_evaluator(gate).decision == "keep_baseline"


def test_a_tie_does_not_beat_the_baseline():
    result = make_result({"naive": 0, "boosted": 0})
    assert make_decision(result, "boosted").decision == "keep_baseline"


@pytest.mark.parametrize("model", ["naive", "boosted"])
@pytest.mark.parametrize("fault", ["failed", "unaudited", "inconclusive", "nondeterministic"])
def test_a_failed_fold_or_an_unclean_verdict_fails_a_gate(model, fault):
    result = make_result()
    assert apply_gates(result)["boosted"][0].passed
    if fault == "failed":
        result.folds.loc[result.folds["model"].eq(model).idxmax(), "status"] = fault
    else:
        result.verdicts[model] = fault
    assert not apply_gates(result)["boosted"][0].passed


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"metric": "wapee", "at_most": 1}, 'Did you mean "wape"'),
        ({"metric": "coverage", "at_least": 0.8}, "needs `quantiles`"),
        ({"metric": "mae"}, "needs `at_most`"),
        ({"metric": "mae", "at_most": 1, "at_least": 2}, "nothing can pass"),
        ({"metric": "mae", "at_most": 1, "where": {"group": "critcal"}}, '"critical"'),
        ({"metric": "mae", "at_most": 1, "where": {"horizn": 1}}, '"horizon"'),
        ({"metric": "mae", "at_most": 1, "where": {"series": "Bern"}}, '"bern"'),
    ],
)
def test_an_invalid_gate_is_rejected_with_its_line_and_leaves_the_holdout_unused(
    tmp_path, gate, message
):
    with pytest.raises(InputError, match=rf"towns.yaml, line \d+: .*{message}"):
        towns.evaluate_holdout(towns.write_study(tmp_path, gates=[gate]))
    assert not list(tmp_path.glob("*.holdout/*.json"))
