"""Changes to the serving pipeline between one issue and the next."""

import shutil
from pathlib import Path

import pytest

from backtest_pipeline import load_study
from backtest_pipeline.launch.approval import (
    get_active_decision,
    is_still_approved,
    rollback_decision,
)
from backtest_pipeline.launch.ledger import get_ledger
from backtest_pipeline.models import editions
from backtest_pipeline.models.editions import ForecastChange, format_upgrade_notice
from backtest_pipeline.serving.pipeline_changes import PipelineChanges
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.live_shops import (
    LIVE,
    approve_model,
    invoke_cli,
    issue_forecast,
    read_alerts,
    read_issued_forecast,
    travel_to,
    write_study,
)

MODELS = {"naive": shops.NAIVE, "weekly": {"seasonal_naive": 14}}
RELEASED = Path(__file__).parents[1] / "released" / "study"


@pytest.fixture(scope="module")
def last_issue(tmp_path_factory):
    return issue_forecast(
        write_study(tmp_path_factory.mktemp("last"), models=MODELS), "2024-04-08 06:01"
    )[0]


@pytest.mark.parametrize(
    ("models", "expected_text"),
    [
        (MODELS, None),
        ({"renamed": shops.NAIVE, "idea": shops.RIDGE}, None),
        ({"idea": shops.RIDGE} | MODELS, 'is now "idea" and not "naive"'),
        ({"naive": {"seasonal_naive": 1}}, 'of the baseline "naive" changed'),
    ],
)
def test_only_another_baseline_is_a_change_that_nobody_decided(models, expected_text, last_issue):
    study = shops.make_study(origins=LIVE, models=models)
    change = PipelineChanges(
        study, None, {study.baseline_model: {}}, last_issue
    ).find_unapproved_change()
    assert expected_text in change if expected_text else change is None


def test_a_launched_model_may_be_made_the_baseline(tmp_path):
    approve_model(file := write_study(tmp_path, models=MODELS), "weekly")
    issue_forecast(file, "2024-04-01 06:01")
    (new_issue,) = issue_forecast(
        write_study(tmp_path, models=MODELS, baseline="weekly"), "2024-04-08 06:01"
    )
    assert (new_issue.models, new_issue.changed, new_issue.withheld) == ({"weekly": 3}, None, None)


def test_a_decision_or_a_rollback_is_no_such_change_but_a_record_that_is_lost_is(tmp_path):
    file, days = (
        write_study(tmp_path, models=MODELS),
        iter(["04-01", "04-08", "04-15", "04-22", "04-29"]),
    )

    def issue_and_get_change():
        return issue_forecast(file, f"2024-{next(days)} 06:01")[0].changed

    approve_model(file, "weekly")
    assert issue_and_get_change() is None
    rollback_decision(load_study(file))
    assert issue_and_get_change() is None
    approve_model(file, "weekly", "canary", ["a"], start="2024-02-01")
    assert issue_and_get_change() is None
    max(tmp_path.glob("shops.holdout/*.json"), key=lambda f: 'canary"' in f.read_text()).unlink()
    assert 'The decision "canary" that the last forecast followed is gone' in issue_and_get_change()
    assert read_issued_forecast(tmp_path, "2024-04-22T0600")["suspect"].all()
    assert issue_and_get_change() is None


@pytest.mark.parametrize(
    ("every", "expect_approved"),
    [("Monday 07:00", True), ("Friday 18:00", True), ("day 06:00", False)],
)
@pytest.mark.parametrize("noted", [True, False], ids=["today", "under 0.1.0"])
def test_an_approval_survives_shifted_origins_but_not_another_interval(
    every, expect_approved, noted, tmp_path
):
    approve_model(file := write_study(tmp_path), "ridge")
    decision = get_active_decision(load_study(file))
    if not noted:
        decision = decision.model_copy(update={"every": None, "origins": ["2024-04-01T06:00Z"]})
    assert (
        is_still_approved(shops.make_study(origins=LIVE | {"every": every}), decision)
        == expect_approved
    )


def test_a_change_of_a_release_reaches_the_models_that_are_made_of_its_kind():
    tuned = shops.RIDGE | {"grid": {"params": {"alpha": [1, 2]}}, "tune": True}
    models = MODELS | {"ridge": shops.RIDGE, "tuned": tuned}
    models |= {"blend": {"ensemble": ["naive", "tuned"]}, "plain": {"ensemble": list(MODELS)}}
    study = shops.make_study(models=models)
    reached = [name for name in models if format_upgrade_notice(0, study, name)]
    assert reached == ["ridge", "tuned", "blend"]
    assert format_upgrade_notice(editions.get_edition(), study, "ridge") is None


def test_a_later_release_reports_its_change_once(tmp_path, monkeypatch):
    approve_model(file := write_study(tmp_path, models=MODELS), "weekly", "canary", ["a"])
    assert issue_forecast(file, "2024-04-01 06:01")[0].notices == []
    later = ForecastChange("seasonal_naive", "It now skips holidays.")
    monkeypatch.setattr(editions, "CHANGES", [*editions.CHANGES, later])
    first, second = issue_forecast(file, "2024-04-15 06:01")
    assert [("skips holidays" in n, "keeps its approval" in n) for n in first.notices] == [
        (True, True),
        (True, False),
    ]
    assert second.notices == []


@pytest.mark.slow
def test_a_tuned_estimator_that_0_1_0_approved_keeps_serving_and_one_alert_says_so(tmp_path):
    directory = shutil.copytree(RELEASED, tmp_path / "study")
    study = load_study(directory)
    (record,) = directory.glob("shops.holdout/*.json")
    # As if 0.1.0 had approved this model, with the digest that its own ledger gives.
    digest = next(run for run in get_ledger(study).read()).models["linear"].candidate
    old = get_active_decision(study).digest
    record.write_text(record.read_text().replace(old, digest).replace('"weekday",', '"linear",'))
    earlier = len(read_alerts(directory))
    for time in ("2024-03-11 06:01", "2024-03-11 09:00", "2024-03-18 06:01"):
        with travel_to(time):
            invoke_cli("run", directory, "--out", directory / "out")
    upgrade_alerts = [
        alert for alert in read_alerts(directory)[earlier:] if "An upgrade" in alert["body"]
    ]
    assert len(upgrade_alerts) == 1
    assert (
        'forecasts of "linear".' in upgrade_alerts[0]["body"]
        and "keeps its approval" in upgrade_alerts[0]["body"]
    )
    for key in ("2024-03-11T0600", "2024-03-18T0600"):
        assert set(read_issued_forecast(directory, key)["model"]) == {"linear"}
