import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops


def run_last_week(archive_end=None, **changes):
    """Return shop a's rows for 15 to 21 April, and the result."""
    frames = shops.make_frames()
    if archive_end:
        frames["sales"] = frames["sales"].query(f"reported <= '{archive_end}T00:00Z'")
    result = run_backtest(
        shops.make_study(models={"n": shops.NAIVE}, **changes), sources=frames, audit=False
    )
    return result.forecasts.query("series == 'a'").tail(7), result


def get_final_sales():
    sales = shops.make_frames()["sales"].tail(420)
    return sales.query("shop == 'a' and '2024-04-15' <= date <= '2024-04-21'")["sales"].to_numpy()


def test_the_actual_is_the_newest_version_by_default():
    rows, _ = run_last_week()
    assert rows["actual"].tolist() == get_final_sales().tolist()
    assert not rows["provisional"].any()


def test_settled_after_takes_the_version_known_by_then():
    rows, _ = run_last_week(truth={"settled_after": "3 days"})
    assert rows["actual"].to_numpy() == pytest.approx(0.9 * get_final_sales())


def test_actuals_still_due_a_revision_are_provisional_and_not_scored():
    rows, result = run_last_week("2024-04-26")  # corrections are in up to 17 April
    assert rows["provisional"].tolist() == [False] * 3 + [True] * 4
    assert result.metrics()["rows"].item() == 63 - 12


def test_rows_with_no_actual_are_kept_and_not_scored():
    rows, _ = run_last_week("2024-04-19")
    assert rows["actual"].isna().tolist() == [False] * 3 + [True] * 4
    assert rows["provisional"].tolist() == [True] * 3 + [False] * 4


def test_mase_is_scaled_by_the_training_window_as_known_at_the_origin():
    frame = shops.make_counting_series(pd.date_range("2024-01-01", periods=60)).assign(
        y=np.arange(60.0) ** 2
    )
    study = shops.make_single_source_study(
        "1 day", ["2024-01-31 06:00"], 1, season=1, training={"window": "10 days"}
    )
    rows = run_backtest(study, sources={"y": frame}, audit=False).forecasts
    assert rows["scale"].item() == (29**2 - 20**2) / 9
