import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import chain, shops
from backtest_pipeline_tests.live_shops import (
    FAILING_CODE,
    approve_model,
    invoke_cli,
    issue_forecast,
    read_issued_forecast,
    travel_to,
)

KEY, NOW = "2024-05-06T0600", "2024-05-06 06:01"
NAIVE = {"naive": shops.NAIVE}
VALUE_COLUMNS = ["forecast", "q0.1", "q0.9"]


def write_study(directory, tables=None, **changes):
    return chain.write_study(
        directory, tables, origins=chain.LIVE, training=chain.SHORT_TRAINING, **changes
    )


def run_replay(file):
    with travel_to(NOW):
        return invoke_cli("replay", file, "--origin", KEY, "--out", file.parent / "out").stdout


def test_a_canarys_totals_add_up_although_each_model_is_reconciled_apart(tmp_path):
    file = write_study(tmp_path, reconcile="mint")
    approve_model(file, "ridge", "canary", ["a/bun", "b/bun", "a/cake"])
    issue_forecast(file, NOW)
    rows, totals = (
        read_issued_forecast(tmp_path, KEY),
        read_issued_forecast(tmp_path, f"totals/{KEY}"),
    )
    chain.assert_adds_up(totals, rows)
    served = totals.groupby("series")["model"].first()
    assert served[["total", "north/bun", "south"]].tolist() == ["naive + ridge", "ridge", "naive"]
    assert run_replay(file).startswith(f"Matches: all {len(rows) + len(totals)} rows")


def test_issued_totals_equal_the_backtests_also_after_a_fallback_to_the_baseline(tmp_path):
    (tmp_path / "mine.py").write_text(FAILING_CODE)
    approve_model(
        file := write_study(tmp_path, models=NAIVE | {"mine": {"function": "mine:forecast"}}),
        "mine",
    )
    (new_issue,) = issue_forecast(file, NOW)
    assert "stands in" in new_issue.withheld
    with travel_to(NOW):
        expected = run_backtest(file, audit=False).totals.query("model == 'naive'")
    pd.testing.assert_frame_equal(
        read_issued_forecast(tmp_path, f"totals/{KEY}")[VALUE_COLUMNS], expected[VALUE_COLUMNS]
    )


def test_a_series_that_opens_is_in_the_totals_and_one_that_is_left_out_is_not(tmp_path):
    tables = chain.with_opening(chain.with_range(chain.make_frames()))
    tables["sales"] = tables["sales"].query("shop != 'a' or item != 'bun' or date < '2024-03-01'")
    file = write_study(
        tmp_path, tables, models=NAIVE, cold_start={"share": 0, "attributes": "range.shelf"}
    )
    (new_issue,) = issue_forecast(file, NOW)
    assert (new_issue.models, new_issue.left_out, new_issue.withheld) == (
        {"cold start": 2, "naive": 7},
        ["a/bun"],
        None,
    )
    rows, totals = (
        read_issued_forecast(tmp_path, KEY),
        read_issued_forecast(tmp_path, f"totals/{KEY}"),
    )
    chain.assert_adds_up(totals, rows)
    for table in (rows, totals):
        widths = np.diff(table[["q0.1", "forecast", "q0.9"]])
        assert ((table["forecast"] > 0).to_numpy() == (widths > 0).T).all()
    # Sales are ten times the shelf, and 30% more at the weekend. It is closed on Sundays.
    new = rows.query("series == 'e/cake'")["forecast"]
    assert new.tolist() == pytest.approx([60] * 5 + [78, 0], rel=0.15)
    assert run_replay(file).startswith("Matches")


def test_a_cold_start_that_cannot_run_blocks_no_other_series(tmp_path):
    cold_start = {"share": 0, "estimator": "sklearn.linear_model.Ridg"}
    tables = chain.with_range(chain.make_frames())
    (new_issue,) = issue_forecast(
        write_study(tmp_path, tables, models=NAIVE, cold_start=cold_start), NOW
    )
    assert new_issue.models == {"naive": 8}
    assert "new series are left out" in new_issue.withheld
