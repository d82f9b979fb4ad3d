import pandas as pd
import pytest
import sklearn

from backtest_pipeline_tests.golden import studies

PINNED_WITH = "1.9."  # another scikit-learn may grow other trees


@pytest.mark.parametrize(
    "study", [studies.run_auckland, studies.run_rides, studies.run_model_kinds]
)
def test_forecasts_are_those_that_were_pinned(study, tmp_path):
    for name, forecasts in study(tmp_path).items():
        made, pinned = (
            studies.select_pinned_columns(forecasts),
            pd.read_parquet(studies.HERE / f"{name}.parquet"),
        )
        if not sklearn.__version__.startswith(PINNED_WITH):
            made, pinned = (rows[rows["model"] != "boosted"] for rows in (made, pinned))
        pd.testing.assert_frame_equal(made, pinned, rtol=1e-7, check_dtype=False)
