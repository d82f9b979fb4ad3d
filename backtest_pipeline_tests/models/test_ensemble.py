import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.launch.approval import is_still_approved
from backtest_pipeline.models import ensemble_weights
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline_tests import shops, towns, user_model

ENSEMBLE = {"ensemble": ["latest", "weekly"]}
DAYS = pd.date_range("2024-01-01", "2024-06-30")
RNG = np.random.default_rng(0)
ACTUALS = pd.concat(shops.make_counting_series(DAYS, f"s{n}") for n in range(20)).assign(y=100.0)


def run_learned_ensemble(a, b, origins=("2024-06-03 06:00",), audit=False, spread=None, **changes):
    """Run a learned ensemble of two members with errors `a` and `b`. Labels are a week late."""
    provided = ACTUALS[["s", "t"]].assign(a=100.0 + a, b=100.0 + b)
    models = {name: {"forecasts": f"said.{name}"} for name in "ab"}
    for name, width in (spread or {}).items():
        provided[f"{name}90"] = provided[name] + width
        models[name]["quantiles"] = {0.9: f"said.{name}90"}
    models["mix"] = {"ensemble": ["a", "b"], "weights": "learned"}
    keys = {"series": "s", "time": "t"}
    sources = {"y": keys | {"available_after": "7 days"}, "said": keys | {"available": "always"}}
    origins = {"every": "Monday 06:00", "from": origins[0][:10], "to": origins[-1][:10]}
    study = shops.make_single_source_study(
        "1 day", origins, 7, models=models, sources=sources, **changes
    )
    return run_backtest(study, sources={"y": ACTUALS, "said": provided}, audit=audit)


def get_weights_of_a(result):
    return result.weights.query("member == 'a'")["weight"].tolist()


def generate_noise(size):
    return RNG.normal(0, size, len(ACTUALS))


def test_equal_weights_average_the_members_forecasts_and_quantiles(tmp_path):
    models = towns.MODELS | {"mix": ENSEMBLE}
    result = run_backtest(towns.write_study(tmp_path, models=models, quantiles=[0.1, 0.9]))
    rows = result.forecasts.set_index("model")[["forecast", "q0.1", "q0.9"]]
    mean = (rows.loc["latest"].to_numpy() + rows.loc["weekly"].to_numpy()) / 2
    assert rows.loc["mix"].to_numpy() == pytest.approx(mean)
    assert result.verdicts["mix"] == "clean"


@pytest.mark.parametrize(
    ("sizes", "min_weight", "max_weight"),
    [((1, 10), 0.95, 1), ((5, 5), 0.45, 0.55), ((1, 2), 0.7, 0.8)],
    ids=["far better", "alike", "better"],
)
def test_learned_weights_lie_between_equal_ones_and_those_of_least_variance(
    sizes, min_weight, max_weight
):
    """For unrelated errors, the least variance is at weights of 0.99, 0.5 and 0.8."""
    (weight,) = get_weights_of_a(run_learned_ensemble(*map(generate_noise, sizes)))
    assert min_weight <= weight <= max_weight


def test_a_worse_member_keeps_its_weight_where_its_errors_offset_the_others():
    assert get_weights_of_a(run_learned_ensemble(1, -3)) == pytest.approx([0.75], abs=0.02)


def test_members_with_their_own_quantiles_are_weighed_by_those():
    error = generate_noise(5)
    result = run_learned_ensemble(error, error, spread={"a": 6.4, "b": 60}, quantiles=[0.9])
    assert get_weights_of_a(result)[0] > 0.9


def test_weights_move_only_once_the_errors_that_show_it_are_known():
    """From 27 May, a is far off. That day's label comes on 4 June."""
    broken = np.where(ACTUALS["t"] >= "2024-05-27", 500, 0)
    origins = "2024-05-27 06:00", "2024-06-10 06:00"
    _, before, after = get_weights_of_a(
        run_learned_ensemble(generate_noise(1) + broken, generate_noise(10), origins)
    )
    assert before > 0.9 and after < 0.1


def test_the_audit_finds_weights_that_read_actuals_before_they_are_known(monkeypatch):
    errors = generate_noise(1), generate_noise(2)
    assert run_learned_ensemble(*errors, audit=True).verdicts["mix"] == "clean"
    original = ensemble_weights.fit_ensemble_weights

    def fit_leaking_weights(fold, upstream, names):
        later = Snapshot(fold.snapshot._archive, fold.origin)
        later.labels = later._archive.get_snapshot(fold.origin + pd.Timedelta(days=7)).labels
        return original(type(fold)(later, fold._cache), upstream, names)

    monkeypatch.setattr(ensemble_weights, "fit_ensemble_weights", fit_leaking_weights)
    verdicts = run_learned_ensemble(*errors, audit=True).verdicts
    assert verdicts == {"a": "clean", "b": "clean", "mix": "leak"}


def test_a_member_that_missed_an_issue_leaves_those_rows_to_the_others(tmp_path):
    models = towns.MODELS | {"planner": towns.PLANNER, "mix": {"ensemble": ["weekly", "planner"]}}
    file = towns.write_planner_study(
        tmp_path, ["2024-02-25"], models=models, origins=towns.make_origins_until("2024-02-26")
    )
    result = run_backtest(file, audit=False)
    rows = result.forecasts.query("model == 'mix' and series == 'zurich' and horizon == 1")
    assert result.ok and rows["forecast"].tolist() == pytest.approx([1001, 1000])


def write_ensemble_with_function(directory, body, model=user_model.FUNCTION):
    models = {"naive": shops.NAIVE, "mine": model, "mix": {"ensemble": ["naive", "mine"]}}
    return user_model.write_study(directory, body, models=models, origins=user_model.FIRST_ORIGIN)


def test_it_fails_where_a_member_does(tmp_path):
    result = run_backtest(write_ensemble_with_function(tmp_path, "return 1 / 0"), audit=False)
    assert result.incomplete == ["mine", "mix"]
    assert result.failed_folds[-1]["error"].startswith('Its member "mine" failed. ZeroDivision')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("return rows.assign(forecast=sources['sales']['sales'].mean())", "leak"),
        ("return rows.assign(forecast=5.0)", "inconclusive"),
    ],
)
def test_an_ensemble_inherits_a_members_verdict(tmp_path, code, verdict):
    file = write_ensemble_with_function(tmp_path, "pass", user_model.FUNCTION | {"raw": True})
    (tmp_path / "mine.py").write_text(f"def forecast(sources, origin, rows):\n    {code}")
    assert run_backtest(file).verdicts == {"naive": "clean", "mine": verdict, "mix": verdict}


def test_its_identity_follows_its_members_code_and_not_their_names(tmp_path):
    def get_digest(file):
        return build_identity(load_study(file), "mix").digest

    first = get_digest(file := write_ensemble_with_function(tmp_path, "return 1"))
    file.write_text(file.read_text().replace("mine:\n", "own:\n").replace("- mine", "- own"))
    assert (
        get_digest(file) == first != get_digest(write_ensemble_with_function(tmp_path, "return 2"))
    )


def test_it_is_cached_with_its_weights_and_approved_until_a_member_changes(tmp_path):
    models = towns.MODELS | {"mix": ENSEMBLE | {"weights": "learned"}, "even": ENSEMBLE}
    file = towns.write_study(tmp_path, models=models)
    first, again = (user_model.run_study(file, out=tmp_path / "out") for _ in range(2))
    assert again.folds["reused"].all()
    pd.testing.assert_frame_equal(first.weights, again.weights)
    decision = towns.evaluate_holdout(file, "mix")
    assert decision.decision == "launch" and is_still_approved(load_study(file), decision)
    towns.write_study(tmp_path, models=models | {"weekly": {"seasonal_naive": 14}})
    assert not is_still_approved(load_study(file), decision)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"mix": {"ensemble": ["latest", "weakly"]}}, 'Did you mean "weekly"'),
        ({"mix": {"ensemble": "latest"}}, "two models or more"),
        ({"mix": {"ensemble": ["latest", "latest"]}}, "each once"),
        (
            {"a": {"ensemble": ["latest", "b"]}, "b": {"ensemble": ["a", "latest"]}},
            "a uses b uses a",
        ),
        (
            {
                "r": shops.RIDGE | {"grid": {"params": {"alpha": 1}}},
                "e": {"ensemble": ["r", "latest"]},
            },
            "such as r:alpha=1",
        ),
    ],
)
def test_a_mistaken_ensemble_is_refused_with_its_line(tmp_path, models, message):
    with pytest.raises(InputError, match=rf"line \d+: .*{message}"):
        load_study(towns.write_study(tmp_path, models=towns.MODELS | models))
