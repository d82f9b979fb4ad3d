import pandas as pd

from backtest_pipeline import load_study
from backtest_pipeline.examples.live import update_live_example
from backtest_pipeline_tests.live_shops import travel_to


def test_the_live_example_keeps_up_with_the_calendar_and_keeps_its_study(tmp_path):
    with travel_to("2027-03-01 06:00"):
        text = update_live_example(tmp_path).read_text()
    before = pd.read_parquet(tmp_path / "trips.parquet")
    with travel_to("2027-03-08 06:00"):
        file = update_live_example(tmp_path)
    after = pd.read_parquet(tmp_path / "trips.parquet")
    assert (file.read_text(), load_study(file).origins.is_live) == (text, True)
    assert f"{after['date'].max():%F}" == "2027-03-07"
    pd.testing.assert_frame_equal(after[: len(before)], before)
