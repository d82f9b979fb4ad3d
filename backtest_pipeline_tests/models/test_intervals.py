import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline_tests import shops


@pytest.fixture(scope="module")
def rows():
    """Random walks around 1,000: half of them with steps of 1, and half with steps of 10."""
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=300)
    steps = {
        f"{kind} {n}": size for kind, size in {"calm": 1, "wild": 10}.items() for n in range(30)
    }
    frame = pd.concat(
        shops.make_counting_series(days, name).assign(
            y=1000 + rng.normal(0, size, len(days)).cumsum()
        )
        for name, size in steps.items()
    )
    origins = {"every": "Monday 06:00", "from": "2024-06-03", "to": "2024-10-14"}
    study = shops.make_single_source_study("1 day", origins, 4, quantiles=[0.1, 0.9])
    rows = run_backtest(study, sources={"y": frame}, audit=False).forecasts
    covered = rows["actual"].between(rows["q0.1"], rows["q0.9"])
    return rows.assign(
        covered=covered, kind=rows["series"].str[:4], width=rows["q0.9"] - rows["q0.1"]
    )


def test_the_80_percent_interval_covers_about_80_percent_for_calm_and_wild_series(rows):
    assert rows.groupby("kind")["covered"].mean().tolist() == pytest.approx([0.8, 0.8], abs=0.05)
    assert rows.groupby("horizon")["covered"].mean().tolist() == pytest.approx([0.8] * 4, abs=0.04)


def test_a_random_walks_interval_grows_with_the_root_of_the_horizon(rows):
    width = rows.query("kind == 'wild'").groupby("horizon")["width"].mean()
    assert width.tolist() == pytest.approx(2 * 1.2816 * 10 * np.sqrt([1, 2, 3, 4]), rel=0.12)


def test_the_first_origin_has_calibrated_intervals_too(rows):
    assert 0.7 < rows[rows["origin"] == rows["origin"].min()]["covered"].mean() < 0.9


def test_intervals_exist_with_almost_no_history():
    frame = shops.make_counting_series(pd.date_range("2024-01-01", periods=12)).assign(
        y=[5, 7, 4] * 4
    )
    study = shops.make_single_source_study("1 day", ["2024-01-06 06:00"], 7, quantiles=[0.1, 0.9])
    rows = run_backtest(study, sources={"y": frame}).forecasts
    assert (rows["q0.1"] < rows["q0.9"]).all()
