import json

import numpy as np
import pytest

from backtest_pipeline.evaluation.hindsight_gap import compute_hindsight_gap
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline_tests.synthetic_results import make_result


@pytest.mark.parametrize(
    ("verdicts", "worst", "ok"),
    [
        (["clean", "clean"], "clean", True),
        (["unaudited", "unaudited"], "unaudited", True),
        (["clean", "inconclusive"], "inconclusive", False),
        (["nondeterministic", "inconclusive"], "nondeterministic", False),
        (["nondeterministic", "bypass"], "bypass", False),
        (["bypass", "leak"], "leak", False),
    ],
)
def test_verdict_is_the_worst_of_the_models(verdicts, worst, ok):
    result = make_result()
    result.verdicts = dict(zip(result.verdicts, verdicts, strict=True))
    assert (result.verdict, result.ok) == (worst, ok)


@pytest.mark.parametrize("warning", [True, False])
def test_failed_check_fails_the_run_unless_it_is_a_warning(warning):
    result = make_result()
    result.checks = [
        CheckResult("schema", True),
        CheckResult("not_too_good", False, warning=warning),
    ]
    assert result.ok == warning


def test_model_with_a_failed_fold_cannot_win():
    result = make_result()
    assert result.summary()["best_model"] == "boosted"
    result.folds.loc[13, ["status", "error"]] = "failed", "ValueError: no"
    summary = result.summary()
    assert summary["failed_folds"] == [
        {"model": "boosted", "origin": "2025-01-13T06:00:00+01:00", "error": "ValueError: no"}
    ]
    assert (summary["best_model"], summary["incomplete"]) == ("naive", ["boosted"])
    assert summary["models"]["boosted"]["rows"] == 6 * 12 * 7
    assert not result.ok


def mark_fallback(result, model, rows):
    """Replace `model`'s `rows` with the baseline's forecast and flag them, as the engine does."""
    frame = result.forecasts
    mask = frame.eval(rows)
    model_mask = mask & (frame["model"] == model)
    frame.loc[model_mask, "forecast"] = frame["forecast"][
        mask & (frame["model"] == "naive")
    ].to_numpy()
    frame.loc[model_mask, "fallback"] = True
    return result


@pytest.mark.parametrize("equal_weight", [False, True])
@pytest.mark.parametrize(
    ("rows", "expected_row_count"), [("horizon > 0", 0), ("series == 'city 2'", 5 * 84)]
)
def test_model_that_failed_has_no_overall_score_and_changes_no_other(
    rows, expected_row_count, equal_weight
):
    result = mark_fallback(make_result(), "boosted", rows)
    table = result.metrics(equal_weight=equal_weight).set_index("model")
    assert table.at["boosted", "rows"] == expected_row_count
    assert table.loc["boosted"].drop("rows").isna().all()
    unmodified = make_result().metrics(equal_weight=equal_weight).set_index("model")
    assert table.loc["naive"].equals(unmodified.loc["naive"])
    summary = result.summary()
    assert (summary["models"]["boosted"]["wape"], summary["against_baseline"]) == (None, {})


def test_model_that_failed_at_one_origin_keeps_its_own_scores_at_the_others():
    unmodified = make_result().metrics("origin")
    table = mark_fallback(make_result(), "boosted", "history == 407").metrics("origin")
    assert table.index[table["mae"].isna()].tolist() == [13]
    assert table.drop(index=13).equals(unmodified.drop(index=13))


def test_leaking_model_has_no_scores():
    result = make_result()
    result.verdicts["boosted"] = "leak"
    summary = result.summary()
    assert (list(summary["models"]), summary["best_model"]) == (["naive"], "naive")


@pytest.mark.parametrize(("failed_up_to", "unmatched"), [(1, 72), (7, 0)])
def test_rows_without_a_baseline_are_unmatched_unless_it_has_none_at_all(failed_up_to, unmatched):
    result = make_result()
    failed = result.forecasts.eval(f"model == 'naive' and horizon <= {failed_up_to}")
    result.forecasts.loc[failed, "forecast"] = np.nan
    summary = result.summary()
    assert summary["unscored_rows"]["unmatched"] == unmatched
    assert summary["models"]["boosted"]["rows"] == 504 - unmatched


def test_asymmetric_cost_selects_the_best_model():
    for cost, best in (({}, "boosted"), ({"under": 20}, "naive")):
        result = make_result(cost=cost)
        high = result.forecasts["model"] == "naive"
        result.forecasts.loc[high, "forecast"] = 1.3 * result.forecasts["actual"]
        assert result.summary()["best_model"] == best


def test_summary_counts_what_it_leaves_out_and_holds_no_nan():
    result = make_result(series=2, origins=3)
    forecasts = result.forecasts
    forecasts.loc[forecasts["horizon"] == 7, "actual"] = np.nan
    forecasts.loc[forecasts["horizon"] == 6, ["actual", "provisional"]] = 1e9, True
    forecasts.loc[forecasts["horizon"] == 5, "actual"] = 0
    forecasts[["scale", "squared_scale"]] = 0.0
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    assert summary["origins"] == 3
    assert summary["unscored_rows"] == {"no_actual": 6, "provisional": 6, "unmatched": 0}
    assert summary["terms_left_out"]["naive"] == {
        "mape": 6,
        "smape": 0,
        "mase": 30,
        "rmsse": 30,
        "coverage": 0,
    }
    naive = summary["models"]["naive"]
    assert (naive["rows"], naive["mase"]) == (30, None)
    assert naive["mae"] < 1000
    assert summary["assumptions"] == {"trips": "known 2 days after each period ends"}


def test_hindsight_is_compared_on_its_own_rows_and_changes_no_score():
    result = make_result()
    before = result.summary()
    rows = result.forecasts.query("model == 'naive' and horizon == 1")
    result.hindsight = rows.assign(forecast=rows["actual"] + 1, hindsight="all")
    point_in_time_mae = (rows["forecast"] - rows["actual"]).abs().mean()
    assert compute_hindsight_gap(result, "mae").values.tolist() == [
        ["naive", "all", 72, pytest.approx(point_in_time_mae), 1]
    ]
    assert result.summary() == before
