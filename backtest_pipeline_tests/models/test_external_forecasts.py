import json

import pandas as pd
import pytest
from ruamel.yaml import YAML

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.history.snapshot import Snapshot
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline_tests import live_shops, shops, towns

TWO_ORIGINS = towns.make_origins_until("2024-02-26")


def get_mae_by_model(result):
    return result.metrics().set_index("model")["mae"].to_dict()


def test_the_newest_version_that_was_known_before_the_origin_counts(tmp_path):
    file = towns.write_planner_study(
        tmp_path, origins={"at": "2024-02-19 06:00"}, quantiles=[0.1, 0.9]
    )
    plans = pd.read_parquet(tmp_path / "plans.parquet")
    week = plans[plans["issued"] == "2024-02-18"]
    later = [
        week.assign(issued=pd.Timestamp(f"2024-02-19 {at}"), p50=week["p50"] + offset)
        for at, offset in {"05:59": 1, "06:00": 50}.items()
    ]
    result = run_backtest(file, sources={"plans": pd.concat([plans, *later])})
    rows = result.forecasts.query("model == 'planner'")
    errors = rows[["forecast", "q0.1", "q0.9"]].sub(rows["actual"], axis=0)
    assert errors.drop_duplicates().values.tolist() == [[3, -3, 7]]
    assert result.verdict == "clean"


def test_a_missed_issue_is_counted_and_the_others_decide_the_comparison(tmp_path):
    file = towns.write_planner_study(
        tmp_path, ["2024-02-25"], origins=TWO_ORIGINS, levels="total", quantiles=0.9
    )
    run = towns.invoke_cli("run", file, "--out", tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (run.exit_code, summary["verdict"], summary["best_model"]) == (0, "clean", "planner")
    assert summary["missed"] == [
        {"model": "planner", "origin": "2024-02-26T06:00:00+01:00", "rows": 21, "whole": True}
    ]
    assert {m: (scores["rows"], scores["mae"]) for m, scores in summary["models"].items()} == {
        "latest": (21, pytest.approx(608 / 3)),
        "weekly": (21, pytest.approx(14 / 3)),
        "planner": (21, 2),
    }
    totals = [row for row in summary["totals"]["levels"] if row["level"] == "total"]
    assert [(row["rows"], row["mae"]) for row in totals if row["model"] == "planner"] == [(7, 6)]
    message = "planner missed 21 forecasts, at 1 of 2 origins"
    assert message in run.output and message in (tmp_path / "out/report.html").read_text()


def test_the_issue_before_a_missed_one_stands_for_the_periods_that_it_covers(tmp_path):
    result = run_backtest(
        towns.write_planner_study(tmp_path, ["2024-02-25"], 10, origins=TWO_ORIGINS), audit=False
    )
    assert result.missed[["rows", "whole"]].values.tolist() == [[3 * 4, False]]
    assert get_mae_by_model(result)["planner"] == 2


def test_as_the_baseline_it_is_what_the_gates_ask_to_beat(tmp_path):
    settings = {"baseline": "planner", "holdout": {"from": "2024-03-04"}}
    decision = towns.evaluate_holdout(
        towns.write_planner_study(tmp_path, ["2024-03-03"], **settings)
    )
    assert decision.decision == "keep_baseline"
    assert decision.gates[0].value == pytest.approx(14 / 3 / 2)


def test_a_forecast_that_is_handed_out_is_filled_and_marked_where_an_issue_was_missed(tmp_path):
    file = towns.write_planner_study(
        tmp_path, ["2024-02-25"], origins=TWO_ORIGINS, baseline="planner"
    )
    result = run_backtest(file, audit=False)
    assert not result.forecast("weekly", at="2024-04-15 06:00")["fallback"].any()  # past its last
    rows = result.forecast("planner", at="2024-02-26 06:00")
    assert rows["fallback"].all()
    assert rows.query("series == 'zurich'")["forecast"].tolist() == [1000] * 6 + [300]


def test_a_live_study_reports_the_fallback_for_a_baseline_that_missed_its_issue(tmp_path):
    origins = {"every": "Monday 06:00", "from": "2024-02-26"}
    file = towns.write_planner_study(tmp_path, ["2024-02-25"], origins=origins, baseline="planner")
    (issue,) = live_shops.issue_forecast(file, "2024-02-26 06:01")
    assert issue.models == {"seasonal naive (last resort)": 3} and "planner" in issue.withheld


def test_its_source_is_a_feature_only_where_it_is_named(tmp_path):
    def run_ridge(file):
        rows = run_backtest(file, audit=False).forecasts.query("model == 'ridge'")
        return rows["forecast"].tolist(), build_identity(load_study(file), "ridge").digest

    once = {"origins": {"at": "2024-02-19 06:00"}, "holdout": None}
    alone = run_ridge(towns.write_study(tmp_path, models={"ridge": shops.RIDGE}, **once))
    models = {"ridge": shops.RIDGE, "planner": towns.PLANNER}
    assert run_ridge(towns.write_planner_study(tmp_path, models=models, **once)) == alone
    forecasts = [
        run_ridge(towns.write_planner_study(tmp_path, models=models, features=features, **once))[0]
        for features in ({"all_columns": True}, {"all_columns": True, "columns": "plans.p50"})
    ]
    assert forecasts[0] != forecasts[1]


def test_mint_leaves_them_as_they_were_issued(tmp_path):
    file = towns.write_planner_study(
        tmp_path, origins=TWO_ORIGINS, levels="total", reconcile="mint"
    )
    assert get_mae_by_model(run_backtest(file, audit=False))["planner"] == 2


def test_reading_a_later_version_is_a_leak_even_with_the_audit_off(tmp_path, monkeypatch):
    def read_final_values(snapshot, reference, series, periods):
        final = snapshot._archive.get_snapshot(pd.Timestamp("2030-01-01", tz="UTC"))
        return final.batch.get_values(reference, 0, series, periods)

    monkeypatch.setattr(Snapshot, "get_values", read_final_values)
    file = towns.write_planner_study(tmp_path, days=14, horizon=14, origins=TWO_ORIGINS)
    assert run_backtest(file, audit=False).verdicts["planner"] == "leak"


def sum_plans(plans):
    return plans.groupby(["day", "issued"], as_index=False)[["p10", "p50", "p90"]].sum()


@pytest.mark.parametrize(
    ("column", "change", "source", "message"),
    [
        ("plans.p05", None, {}, 'no column "p05"'),
        ("plan.p50", None, {}, 'Did you mean "plans"'),
        ("trips.trips", None, {}, "is the target"),
        ("plans.note", lambda plans: plans.assign(note="firm"), {}, "not a column of numbers"),
        ("plans.p50", sum_plans, {"series": []}, "one forecast for several series"),
        ("plans.p50", lambda p: p.assign(issued=p["day"] + pd.Timedelta(days=1)), {}, "too late"),
        (
            "plans.p50",
            lambda plans: plans[plans["day"].dt.day_of_week == 0],
            {"frequency": "1 week"},
            "at that `frequency`",
        ),
    ],
)
def test_a_column_that_cannot_be_compared_is_refused(tmp_path, column, change, source, message):
    file = towns.write_planner_study(tmp_path, models={"planner": {"forecasts": column}})
    settings = YAML().load(file)
    settings["sources"]["plans"].update(source)
    YAML().dump(settings, file)
    plans = pd.read_parquet(tmp_path / "plans.parquet").pipe(change or pd.DataFrame.copy)
    with pytest.raises(InputError, match=rf"(?s)line \d+: .*{message}"):
        run_backtest(file, sources={"plans": plans})


@pytest.mark.slow
def test_the_cdcs_quantiles_come_through_unchanged(shared, tmp_path):
    settings = YAML(typ="safe").load(shared / "studies/flu_hub.yaml")
    for source in settings["sources"].values():
        source["path"] = str(shared / "studies" / source["path"])
    del settings["models"]["auto"]
    YAML().dump(settings, tmp_path / "study.yaml")
    rows = run_backtest(tmp_path / "study.yaml", audit=False).forecasts.query("model == 'cdc'")
    issued = pd.read_parquet(settings["sources"]["cdc"]["path"]).sort_values("available_at")
    for origin, origin_rows in rows.dropna(subset="forecast").groupby("origin"):
        known = issued[issued["available_at"] < origin].groupby(["series", "event_time"]).last()
        weeks = origin_rows["event_time"].dt.tz_localize(None).astype(issued["event_time"].dtype)
        expected = known.loc[
            list(zip(origin_rows["series"], weeks, strict=True)), ["p10", "p50", "p90"]
        ]
        assert origin_rows[["q0.1", "q0.5", "q0.9"]].values.tolist() == expected.values.tolist()
    assert rows["forecast"].notna().mean() > 0.9
