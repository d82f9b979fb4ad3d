import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.engine.actuals import Actuals
from backtest_pipeline.models import tuning
from backtest_pipeline_tests import shops, towns
from backtest_pipeline_tests.synthetic_results import make_result

DUMMY = {"estimator": "sklearn.dummy.DummyRegressor", "transform": "none"}
CONSTANTS = DUMMY | {"params": {"strategy": "constant"}, "grid": {"params": {"constant": [10, 20]}}}


def test_a_grid_becomes_a_model_for_each_combination():
    grid = {"params": {"alpha": [1, 1e6]}, "windows": ["4 weeks", "expanding"]}
    study = shops.make_study(
        models={"naive": shops.NAIVE, "r": shops.RIDGE | {"grid": grid}},
        origins={"at": "2024-04-01 06:00"},
    )
    result = run_backtest(study, sources=shops.make_frames(), audit=False)
    explicit = shops.RIDGE | {"params": {"alpha": 1}, "training": {"window": "4 weeks"}}
    alone = shops.make_study(models={"r": explicit}, origins={"at": "2024-04-01 06:00"})
    maes = result.metrics().set_index("model")["mae"]
    assert maes.nunique() == 5
    expected = run_backtest(alone, sources=shops.make_frames(), audit=False).metrics()["mae"][0]
    assert maes["r:alpha=1,window=4weeks"] == pytest.approx(expected)
    assert result.summary()["best_model"].startswith("r:alpha=1,")


@pytest.mark.parametrize(("metric", "best"), [("mae", "spiky"), ("rmse", "steady")])
def test_candidates_are_ranked_by_the_chosen_metric(metric, best):
    result = make_result({"naive": 1, "steady": 0, "spiky": 0}, rank_by=metric)
    rows = result.forecasts
    rows.loc[rows["model"] == "steady", "forecast"] += 2
    rows.loc[(rows["model"] == "spiky") & (rows["horizon"] == 1), "forecast"] += 7
    summary = result.summary()
    assert (summary["ranked_by"], summary["best_model"]) == (metric, best)
    scores = {model: summary["models"][model][metric] for model in (best, "naive")}
    skill = summary["against_baseline"][best]["skill"]
    assert skill == pytest.approx(1 - scores[best] / scores["naive"])


def run_step_change_study(first="2024-01-29", last="2024-02-19", audit=False, **changes):
    """Run a study whose target is 10, and 20 from 29 January. Labels are a week late."""
    days = pd.date_range("2024-01-01", "2024-03-31")
    frame = shops.make_counting_series(days).assign(y=np.where(days < "2024-01-29", 10.0, 20))
    origins = {"every": "Monday 06:00", "from": first, "to": last}
    models = {"naive": shops.NAIVE, "c": CONSTANTS | {"tune": True}}
    study = shops.make_single_source_study("1 day", origins, 7, "7 days", models=models, **changes)
    return run_backtest(study, sources={"y": frame}, audit=audit)


@pytest.mark.parametrize("changes", [{}, {"quantiles": [0.1, 0.9], "rank_by": "pinball"}])
def test_tuning_switches_only_once_the_errors_that_show_it_are_known(changes):
    # With nothing to go on it takes the first. 29 January's value is known on 6 February.
    result = run_step_change_study(**changes)
    forecasts = result.forecasts.query("model == 'c' and horizon == 1")["forecast"]
    assert forecasts.tolist() == [10, 10, 20, 20]
    assert result.folds.query("model == 'c'")["chosen"].iloc[-1] == "c:constant=20"


def test_the_audit_finds_a_choice_that_reads_actuals_before_they_are_known(monkeypatch):
    once = {"first": "2024-02-05", "last": "2024-02-12", "audit": True}
    assert run_step_change_study(**once).verdicts["c"] == "clean"
    original = tuning.compute_candidate_losses

    def compute_leaking_losses(fold, records):
        actuals = Actuals(fold.snapshot._archive, pd.Timestamp.now(tz="UTC")).get_values(
            records[0].rows
        )
        return original(fold, records) + [np.nansum(abs(r.forecast - actuals)) for r in records]

    monkeypatch.setattr(tuning, "compute_candidate_losses", compute_leaking_losses)
    verdicts = run_step_change_study(**once).verdicts
    assert (verdicts["c"], verdicts["c:constant=10"]) == ("leak", "clean")


def test_a_tuned_model_can_be_launched(tmp_path):
    model = shops.RIDGE | {"grid": {"params": {"alpha": [1, 10]}}, "tune": True}
    file = towns.write_study(
        tmp_path, models=towns.MODELS | {"r": model}, origins=towns.make_origins_until("2024-03-04")
    )
    assert towns.evaluate_holdout(file, "r").decision == "launch"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"tune": True}, "Add one"),
        ({"grid": {"alpha": [1]}}, "The keys here are params, windows"),
        ({"grid": {"params": {c: list(range(10)) for c in "abcdefgh"}}}, "past the limit"),
        ({"grid": {"params": {"alpah": [1]}}}, 'Did you mean "alpha"'),
    ],
)
def test_a_mistaken_grid_is_refused_with_its_line(tmp_path, model, message):
    with pytest.raises(InputError, match=rf"line \d+: .*{message}"):
        run_backtest(load_study(towns.write_study(tmp_path, models={"r": shops.RIDGE | model})))
