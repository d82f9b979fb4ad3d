import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.launch import holdout_evaluation
from backtest_pipeline.launch.approval import (
    get_active_decision,
    get_locked_holdout_start,
    is_still_approved,
)
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.text.launch_status import get_report_launch_status
from backtest_pipeline.run import Run
from backtest_pipeline_tests import shops, towns

START = pd.Timestamp("2024-03-04", tz="Europe/Zurich")
CUSTOM_MODEL = {"function": "mine:forecast"}
CODE = (
    "def forecast(s, origin, rows):\n    return rows.assign(forecast=s['trips']['trips'].mean())\n"
)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)


def test_no_origin_or_actual_of_a_locked_holdout_is_shown_even_where_a_horizon_reaches_it(tmp_path):
    result = run_backtest(towns.write_study(tmp_path, horizon=10), audit=False)
    rows = result.forecasts
    assert rows["origin"].max() < START
    assert [origin.day for origin in result.skipped] == [4, 11]
    assert (rows["event_time"] >= START).any()
    assert rows["actual"].isna().equals(rows["event_time"] >= START)


def test_a_holdout_that_covers_every_origin_is_rejected_with_a_hint(tmp_path):
    file = towns.write_study(tmp_path, holdout={"from": "2024-02-19"})
    outcome = towns.invoke_cli("holdout", file, "--model", "weekly")
    assert outcome.exit_code == 2
    assert "covers every origin" in outcome.stderr


@pytest.mark.parametrize(("gate", "warned"), [(towns.CRITICAL, True), (towns.OVERALL, False)])
def test_a_forecast_says_that_its_model_failed_a_gate_on_the_holdout(tmp_path, gate, warned):
    towns.evaluate_holdout(file := towns.write_study(tmp_path, gates=[gate]))
    outcome = towns.invoke_cli("forecast", file, "--model", "weekly", "-o", "next.csv")
    assert outcome.exit_code == 0
    assert ("did not pass every gate" in outcome.output) == warned


def test_origins_after_the_holdouts_end_are_locked_too(tmp_path):
    file = towns.write_study(tmp_path, holdout={"from": "2024-03-04", "to": "2024-03-04"})
    assert run_backtest(file, audit=False).forecasts["origin"].max() < START


def test_a_week_that_straddles_the_start_is_hidden_whole():
    days = shops.make_counting_series(pd.date_range("2024-01-01", "2024-03-31"))
    study = shops.make_single_source_study(
        "1 week",
        ["2024-02-26 06:00"],
        2,
        source={"aggregate": "sum"},
        holdout={"from": "2024-03-07"},
    )
    actuals = run_backtest(study, sources={"y": days}, audit=False).forecasts["actual"]
    assert actuals.isna().tolist() == [False, True]


def test_the_lock_does_not_keep_the_last_development_actuals_from_settling():
    changes = {"truth": {"settled_after": "20 days"}, "models": {"naive": shops.NAIVE}}
    study = shops.make_study(holdout={"from": "2024-04-15"}, **changes)
    rows = run_backtest(study, sources=shops.make_frames(), audit=False).forecasts
    assert not rows["provisional"].any()


def collect_run_outputs(directory, is_corrupted, **changes):
    """Return every output file of a run that reads data in every way, without timings."""
    directory.mkdir()
    tables = shops.make_frames(shops=list("abcde"))
    for name, column in {"sales": "sales", "weather": "rain"}.items():
        frame, late = tables[name], tables[name]["date"] >= "2024-04-15"
        observed = (
            frame["issued"] > frame["date"].dt.tz_localize("UTC") if "issued" in frame else True
        )
        frame.loc[late & observed & is_corrupted, column] = 987654.0
    tables["shops"] = pd.DataFrame({"shop": list("abcde"), "floor": [1, 3, 9, 27, 81]})
    attributes = {"path": "shops.parquet", "series": "shop", "available": "always"}
    (directory / "everything.py").write_text(
        "def forecast(s, origin, rows):\n"
        "    return rows.assign(forecast=s['sales']['sales'].mean() + s['weather']['rain'].mean())"
    )
    file = shops.write_study(
        directory,
        tables,
        sources=shops.make_settings()["sources"] | {"shops": attributes},
        models=shops.make_settings()["models"]
        | {"raw": {"function": "everything:forecast", "raw": True}},
        horizon=10,
        quantiles=[0.1, 0.9],
        cold_start={"share": 0.2},
        keep=True,
        **changes,
    )
    run_backtest(file, out=directory / "out", hindsight=True, audit=False)
    files = {}
    for path in (directory / "out").rglob("*.*"):
        name = str(path.relative_to(directory))
        if path.suffix == ".parquet" and ("store" not in name or "covariates" in name):
            files[name] = pd.read_parquet(path).drop(columns="seconds", errors="ignore").to_csv()
        elif path.name in ("summary.json", "report.html"):
            files[name] = re.sub(r"[\d.]+ s\b", "", path.read_text())
    return files


@pytest.mark.slow
def test_corrupting_the_holdouts_actuals_changes_no_score_ranking_or_report_figure(tmp_path):
    locked = {"holdout": {"from": "2024-04-15"}}
    real, corrupt = (
        collect_run_outputs(tmp_path / str(flag), flag, **locked) for flag in (False, True)
    )
    assert {"out/report.html", "out/hindsight.parquet", "out/cold_start.parquet"} <= real.keys()
    assert [name for name in real if real[name] != corrupt[name]] == []
    unlocked = load_study(tmp_path / "True" / "study.yaml").remove_holdout()
    assert 987654 in run_backtest(unlocked, audit=False).forecasts["actual"].to_numpy()


def test_metrics_refuses_results_from_before_the_holdout_was_set(tmp_path):
    run_backtest(towns.write_study(tmp_path, holdout=None), out="out", audit=False)
    file = towns.write_study(tmp_path)
    assert towns.invoke_cli("metrics", file, "--out", "out").exit_code == 2
    run_backtest(file, out="out", audit=False)
    assert towns.invoke_cli("metrics", file, "--out", "out").exit_code == 0


def test_asking_again_shows_the_stored_decision_and_the_period_is_unlocked(tmp_path):
    file = towns.write_study(tmp_path, gates=[towns.CRITICAL])
    first = towns.invoke_cli("holdout", file, "--model", "weekly", "--out", "a")
    assert (first.exit_code, "Decision: canary" in first.stdout) == (1, True)
    assert "2 series may switch" in (tmp_path / "a" / "report.html").read_text()
    assert run_backtest(file, audit=False).folds["origin"].nunique() == 4
    (tmp_path / "trips.parquet").unlink()
    again = towns.invoke_cli("holdout", file, "--model", "weekly", "--out", "b")
    assert (again.exit_code, "stored decision" in again.stdout) == (1, True)
    a, b = (json.loads((tmp_path / out / "decision.json").read_text()) for out in "ab")
    assert a == b
    assert (a["decision"], a["canary_series"]) == ("canary", ["chur", "zurich"])
    assert a["gates"][0].keys() >= {"name", "value", "passed"}


RIDGE = shops.RIDGE | {"params": {"alpha": 1}}
EVALUATED_SETTINGS = {"models": towns.MODELS | {"ridge": RIDGE}, "features": {"recent_means": [7]}}


@pytest.fixture(scope="module")
def evaluated_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("spent")
    towns.evaluate_holdout(towns.write_study(directory, **EVALUATED_SETTINGS), "ridge")
    return directory


@pytest.fixture
def evaluated_copy(evaluated_directory, tmp_path):
    return shutil.copytree(evaluated_directory, tmp_path / "clone")


@pytest.mark.parametrize(
    ("model", "change", "approved"),
    [
        ("weekly", {}, True),
        ("ridge", {"models": towns.MODELS | {"ridge": RIDGE | {"params": {"alpha": 2}}}}, False),
        ("ridge", {"features": {"recent_means": [14]}}, False),
        ("ridge", {"training": {"window": "4 weeks"}}, False),
        ("ridge", {"horizon": 3}, False),
        ("ridge", {"gates": [towns.OVERALL]}, True),
        ("ridge", {"groups": {"critical": ["chur"]}}, True),
        ("ridge", {"baseline": "weekly"}, True),
        ("ridge", {"holdout": {"from": "2024-03-04", "to": "2024-03-04"}}, True),
        ("ridge", {"holdout": {"from": "2024-03-11"}}, True),
    ],
)
def test_a_second_evaluation_with_any_change_is_rejected(evaluated_copy, model, change, approved):
    file = towns.write_study(evaluated_copy, **EVALUATED_SETTINGS | change)
    outcome = towns.invoke_cli("holdout", file, "--model", model, "--out", "elsewhere")
    assert outcome.exit_code == 2
    assert "A later period is needed: a holdout from 2024-03-18" in outcome.stderr
    study = load_study(file)
    assert is_still_approved(study, get_active_decision(study)) == approved


def test_going_live_new_data_other_models_and_upgrades_leave_the_approval(
    evaluated_copy, monkeypatch
):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    models = EVALUATED_SETTINGS["models"] | {"other": shops.NAIVE}
    changes = EVALUATED_SETTINGS | {
        "models": models,
        "origins": {"every": "Monday 06:00", "from": "2024-02-19"},
    }
    study = load_study(towns.write_study(evaluated_copy, towns.make_trips("2024-06-30"), **changes))
    assert is_still_approved(study, get_active_decision(study))


def test_an_edit_to_the_users_code_voids_the_approval_but_line_endings_do_not(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    file = towns.write_study(
        tmp_path,
        models=towns.MODELS | {"mine": CUSTOM_MODEL},
        origins=towns.make_origins_until("2024-03-04"),
    )
    decision = towns.evaluate_holdout(file, "mine")
    (tmp_path / "mine.py").write_bytes(CODE.replace("\n", "\r\n").encode())
    assert is_still_approved(load_study(file), decision)
    (tmp_path / "mine.py").write_text(CODE.replace("mean", "median"))
    assert not is_still_approved(load_study(file), decision)
    with pytest.raises(InputError, match="changed: code"):
        towns.evaluate_holdout(file, "mine")


def test_the_report_says_when_the_model_is_no_longer_the_one_that_was_approved(evaluated_copy):
    def get_headline(**changes):
        result = run_backtest(
            towns.write_study(evaluated_copy, **EVALUATED_SETTINGS | changes), audit=False
        )
        return get_report_launch_status(ReportData(result)).answer.headline

    assert get_headline() == "Launch ridge."
    assert "has changed" in get_headline(features={"recent_means": [14]})


def test_a_source_that_begins_inside_the_holdout_is_simply_unknown_before():
    tables = shops.make_frames()
    tables["weather"] = tables["weather"].query("date >= '2024-05-01'")
    study = shops.make_study(holdout={"from": "2024-04-08"}, features=None)
    assert run_backtest(study, sources=tables).ok


def test_another_study_in_the_directory_has_its_own_holdout(evaluated_copy):
    assert (
        get_locked_holdout_start(load_study(towns.write_study(evaluated_copy, name="other")))
        == START
    )


@pytest.mark.parametrize(
    "earlier", [{}, {"origins": towns.make_origins_until("2024-02-26"), "horizon": 8}]
)
def test_a_period_that_the_ledger_shows_as_scored_is_refused(tmp_path, earlier):
    run_backtest(towns.write_study(tmp_path, holdout=None, **earlier), audit=False)
    with pytest.raises(InputError, match=r"already scored.*later period"):
        towns.evaluate_holdout(towns.write_study(tmp_path))


@pytest.mark.parametrize(
    ("copy", "path", "factor", "is_allowed"),
    [
        (".", "trips.parquet", 1, False),
        (".", "copy.parquet", 1, False),
        ("../next", "../study/trips.parquet", 1, False),
        (".", "other.parquet", 2, True),
    ],
)
def test_a_period_that_a_study_nearby_has_scored_on_the_same_data_is_refused(
    tmp_path, copy, path, factor, is_allowed
):
    (directory := tmp_path / "study").mkdir()
    (other := (directory / copy).resolve()).mkdir(exist_ok=True)
    source = {"path": path, "series": "town", "time": "day", "available_after": "0 hours"}
    quick = towns.write_study(
        other, name="quick", holdout=None, horizon=5, sources={"trips": source}
    )
    towns.make_trips().eval(f"trips = trips * {factor}").to_parquet(other / path)
    run_backtest(quick, audit=False)
    outcome = towns.invoke_cli("holdout", towns.write_study(directory), "--model", "weekly")
    assert (outcome.exit_code, "quick.ledger" in outcome.stderr) == (
        (0, False) if is_allowed else (2, True)
    )


@pytest.mark.parametrize(("only_model", "is_allowed"), [("latest", True), ("weekly", False)])
def test_only_baseline_scores_leave_the_holdout_usable(tmp_path, only_model, is_allowed):
    run_backtest(
        towns.write_study(tmp_path, holdout=None, models={"m": towns.MODELS[only_model]}),
        audit=False,
    )
    outcome = towns.invoke_cli("holdout", towns.write_study(tmp_path), "--model", "weekly")
    assert outcome.exit_code == (0 if is_allowed else 2)


def make_version(days, factor=1):
    frame = towns.make_trips()
    return frame.assign(at=frame["day"] + pd.to_timedelta(days, "D"), trips=frame["trips"] * factor)


def select_known_by(day, *versions):
    return pd.concat(versions).query("at <= @day")


@pytest.mark.parametrize(
    "frame",
    [
        towns.make_trips("2024-03-16"),
        select_known_by("2024-03-20", make_version(1.1, 0.9), make_version(8)),
        select_known_by(
            "2024-03-20",
            make_version(1.1).query("town != 'bern'"),
            make_version(6).query("town == 'bern'"),
        ),
    ],
    ids=["due", "provisional", "one town is late"],
)
def test_unsettled_actuals_are_refused_and_leave_the_holdout_unspent(tmp_path, frame):
    with pytest.raises(InputError, match=r"provisional or still due.*to: 2024-03-04"):
        towns.evaluate_holdout(towns.write_study(tmp_path, frame))
    assert towns.evaluate_holdout(towns.write_study(tmp_path)).decision == "launch"


def test_a_town_that_closed_is_not_waited_for(tmp_path):
    frame = towns.make_trips("2024-03-17").query("town != 'chur' or day < '2024-02-01'")
    assert towns.evaluate_holdout(towns.write_study(tmp_path, frame)).decision == "launch"


def test_a_crash_before_the_record_writes_no_scores_and_leaves_the_holdout_unused(
    tmp_path, monkeypatch
):
    file = towns.write_study(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(holdout_evaluation, "make_decision", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            Run(load_study(file), "out").spend_holdout("weekly")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["store"]
    assert towns.evaluate_holdout(file).decision == "launch"


def test_of_two_requests_at_once_only_one_is_answered(tmp_path):
    file = towns.write_study(
        tmp_path, models=towns.MODELS | {"fortnightly": {"seasonal_naive": 14}}
    )
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(towns.evaluate_holdout, file, model) for model in ("weekly", "fortnightly")
        ]
    assert {type(future.exception()) for future in futures} == {type(None), InputError}
    assert len(list(tmp_path.glob("towns.holdout/*.json"))) == 1


def test_rollback_restores_each_earlier_decision_and_leaves_the_holdout_spent(tmp_path):
    first = {"holdout": {"from": "2024-03-04", "to": "2024-03-04"}}
    towns.invoke_cli("holdout", towns.write_study(tmp_path, **first), "--model", "weekly")
    file = towns.write_study(tmp_path, holdout={"from": "2024-03-11"}, gates=[towns.CRITICAL])
    assert towns.evaluate_holdout(file).decision == "canary"
    for restored in ("launch", "keep_baseline"):
        assert towns.invoke_cli("rollback", file, "--out", "out").exit_code == 0
        assert json.loads((tmp_path / "out" / "decision.json").read_text())["decision"] == restored
    assert towns.invoke_cli("rollback", file).exit_code == 2
    assert get_locked_holdout_start(load_study(file)) is None
    assert "no longer in force" in towns.invoke_cli("holdout", file, "--model", "weekly").stdout
    assert get_active_decision(load_study(file)) is None


def test_if_two_branches_used_one_holdout_only_the_first_evaluation_counts(
    evaluated_copy, tmp_path
):
    towns.evaluate_holdout(towns.write_study(tmp_path))
    shutil.copytree(
        tmp_path / "towns.holdout", evaluated_copy / "towns.holdout", dirs_exist_ok=True
    )
    assert get_active_decision(load_study(evaluated_copy / "towns.yaml")).model == "ridge"


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("wekly", {}, '"weekly"'),
        ("latest", {}, "baseline"),
        ("weekly", {"holdout": None}, "no holdout"),
    ],
)
def test_an_invalid_model_or_missing_holdout_is_rejected(tmp_path, model, changes, message):
    with pytest.raises(InputError, match=message):
        towns.evaluate_holdout(towns.write_study(tmp_path, **changes), model)
