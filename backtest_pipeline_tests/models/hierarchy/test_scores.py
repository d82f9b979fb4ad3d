import json

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study
from backtest_pipeline.config.launch import Gate
from backtest_pipeline.launch.decision import make_decision
from backtest_pipeline.launch.gates import apply_gates
from backtest_pipeline.launch.holdout_fingerprints import compute_holdout_fingerprints
from backtest_pipeline.reporting.page import render_report
from backtest_pipeline.run import Run
from backtest_pipeline_tests import chain, shops


def build_tables():
    """Return tables in which one series starts with zeros, which the M5 scale excludes."""
    frames = chain.make_frames()
    frames["sales"].loc[:29, "units"] = 0
    return frames


@pytest.fixture(scope="module")
def result():
    return chain.run_study(build_tables(), audit=True, weight="items.price")


def with_gates(result, *gates):
    study = result.study.model_copy(update={"gates": tuple(map(Gate.model_validate, gates))})
    return type(result)(**vars(result) | {"study": study})


def test_errors_count_in_money(result):
    rows = chain.with_attributes(result.forecasts.query("model == 'ridge'"))
    error, sold = (
        (rows["forecast"] - rows["actual"]) * rows["price"],
        rows["actual"] * rows["price"],
    )
    expected = {
        "mae": error.abs().mean(),
        "rmse": (error**2).mean() ** 0.5,
        "wape": error.abs().sum() / sold.sum(),
        "relative_bias": error.sum() / sold.sum(),
        "mape": np.average(error.abs() / sold, weights=rows["price"]),
        "coverage": rows["actual"].between(rows["q0.1"], rows["q0.9"]).mean(),
    }
    actual = result.metrics(metrics=list(expected)).set_index("model").loc["ridge"]
    assert actual[list(expected)].to_dict() == pytest.approx(expected)


def test_the_levels_give_the_m5s_weighted_rmsse(result):
    sales = build_tables()["sales"].assign(series=lambda s: s["shop"] + "/" + s["item"])
    sales, by_level = chain.with_attributes(sales).assign(all="total"), {}
    rows = chain.with_attributes(result.forecasts.query("model == 'ridge'")).assign(all="total")
    for level, columns in (chain.GROUPS | {"total": ["all"], "series": ["series"]}).items():
        by_level[level] = 0
        for origin, origin_rows in rows.groupby("origin"):
            known = sales[sales["date"] < str(origin.date())]
            recent = known[known["date"] >= str(origin.date() - pd.Timedelta(days=28))]
            money = (recent["units"] * recent["price"]).groupby([recent[c] for c in columns]).sum()
            for (_, past), (_, group_rows), group_value in zip(
                known.groupby(columns), origin_rows.groupby(columns), money, strict=True
            ):
                history = np.trim_zeros(past.groupby("date")["units"].sum().to_numpy(), "f")
                error = (
                    (group_rows["forecast"] - group_rows["actual"])
                    .groupby(group_rows["horizon"])
                    .sum()
                )
                rmsse = np.sqrt(np.mean(error**2) / np.mean(np.diff(history) ** 2))
                by_level[level] += rmsse * group_value / money.sum() / len(chain.ORIGINS)
    actual = result.metrics("level", {"model": "ridge"}).set_index("level")["rmsse"]
    assert actual.to_dict() == pytest.approx(by_level)
    assert result.summary()["totals"]["rmsse"]["ridge"] == pytest.approx(
        np.mean([*by_level.values()])
    )


def test_the_weight_decides_the_ranking_and_a_tuned_models_choice(tmp_path):
    """One model is right on the cheap item alone, and the other on the dear one."""
    (tmp_path / "mine.py").write_text(
        "def forecast(sources, origin, rows, right):\n"
        "    off = rows['item'].map({'bun': 3, 'cake': 1}) * (rows['item'] != right)\n"
        "    return rows.assign(forecast=10 + off)"
    )
    flat = chain.make_frames(shops="a")
    flat["sales"]["units"] = 10
    mine = {
        "function": "mine:forecast",
        "grid": {"params": {"right": ["bun", "cake"]}},
        "tune": True,
    }
    plain = {
        "models": {"mine": mine},
        "baseline": "mine:right=bun",
        "origins": {"at": "2024-05-06"},
    }
    plain |= {"training": {"window": "2 weeks"}, "levels": [], "sum_over": []}
    for weight, best in ((None, "mine:right=bun"), ("items.price", "mine:right=cake")):
        study = load_study(chain.write_study(tmp_path, flat, weight=weight, **plain))
        run = Run(study, None, audit=False)
        run.load_sources()
        actual = run.build_report()
        assert actual.folds["chosen"].dropna().item() == best
        assert best in actual.rank_models(actual.metrics())[:2]


def test_rows_without_a_weight_are_counted_and_not_scored():
    frames = chain.make_frames()
    frames["items"] = frames["items"].iloc[:1]
    summary = chain.run_study(frames, weight="items.price", models={"naive": shops.NAIVE}).summary()
    assert (summary["unscored_rows"]["no_weight"], summary["models"]["naive"]["rows"]) == (56, 56)


def test_sums_of_different_kinds_are_never_pooled(result):
    table = result.metrics(
        where={"level": ["total", "series"], "periods": [1, 7], "model": "naive"}
    )
    assert table[["level", "periods", "rows"]].to_numpy().tolist() == [
        ["total", 1, 14],
        ["total", 7, 2],
        ["series", 1, 112],
        ["series", 7, 16],
    ]
    with pytest.raises(InputError, match="`peak` is a slice of the series"):
        result.metrics(["level", "peak"])


def test_a_gate_on_a_sum_takes_that_sums_error(result):
    where = {"level": "shops.region", "series": "north", "periods": 7}
    gated = with_gates(result, {"metric": "wape", "relative": True, "below": 1, "where": where})
    weeks = result.totals.query("series == 'north' and periods == 7")
    errors = (
        ((weeks["forecast"] - weeks["actual"]).abs() * weeks["weight"])
        .groupby(weeks["model"])
        .sum()
    )
    assert apply_gates(gated)["ridge"][0].value == pytest.approx(errors["ridge"] / errors["naive"])


def test_a_series_own_lead_time_can_hold_it_back_but_a_regions_holds_back_the_model(result):
    worst = result.metrics("series", {"periods": 7, "model": "ridge"}).set_index("series")["wape"]
    gate = {"metric": "wape", "below": worst.max(), "each": "series", "where": {"periods": 7}}
    decision = make_decision(with_gates(result, gate), "ridge")
    assert (decision.decision, decision.held_back) == ("canary", [worst.idxmax()])
    gate |= {"below": 0, "where": {"level": "shops.region"}}
    assert make_decision(with_gates(result, gate), "ridge").decision == "keep_baseline"


def test_the_report_gives_the_stock_that_a_lead_time_needs_beside_the_baselines(result):
    weeks = chain.with_attributes(result.totals.query("level == 'series' and periods == 7"))
    page = render_report(result)
    for model, rows in weeks.groupby("model"):
        over = np.dot(rows["q0.9"], rows["price"]) / np.dot(rows["forecast"], rows["price"]) - 1
        served = (rows["actual"] <= rows["q0.9"]).mean()
        assert f"{model} needs {over:.1%} over its forecast, which was enough {served:.1%}" in page


def test_the_holdout_freezes_the_sums_refuses_a_misspelt_one_and_writes_its_totals(tmp_path):
    def write_gated_study(name, **changes):
        gate = {"metric": "wape", "below": 0.5, "where": {"level": "shops.region", "series": name}}
        changes |= {"holdout": {"from": "2024-05-13"}, "gates": gate, "quantiles": []}
        return load_study(chain.write_study(tmp_path, **changes))

    assert compute_holdout_fingerprints(
        write_gated_study("north"), "ridge"
    ) != compute_holdout_fingerprints(write_gated_study("north", weight="items.price"), "ridge")
    with pytest.raises(InputError, match='Did you mean "north"'):
        Run(write_gated_study("nort"), None).spend_holdout("ridge")
    Run(write_gated_study("north"), out := tmp_path / "out", audit=False).spend_holdout("ridge")
    totals, rows = (pd.read_parquet(out / f"holdout{part}.parquet") for part in ("_totals", ""))
    chain.assert_adds_up(totals, rows, "actual", ["model"])
    assert json.loads((out / "decision.json").read_text())["decision"] == "launch"
