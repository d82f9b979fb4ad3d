import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import backtest, nixtla_layout
from backtest_pipeline_tests.api.tables import FAST_OPTIONS, build_sales, get_model_column


@nixtla_layout
def steps_ahead(df, h, freq):
    """Counts its steps from each series' end, as the libraries do."""
    parts = []
    for name, series_rows in df.groupby("unique_id"):
        even = pd.date_range(series_rows["ds"].min(), periods=len(series_rows), freq=freq)
        np.testing.assert_array_equal(series_rows.dropna()["ds"], even)
        ds = pd.date_range(series_rows["ds"].max(), periods=h + 1, freq=freq)[1:]
        parts.append(pd.DataFrame({"unique_id": name, "ds": ds, "M": np.arange(1.0, h + 1)}))
    forecasts = pd.concat(parts)
    return forecasts.assign(**{"M-lo-80": forecasts["M"] - 0.5, "M-hi-80": forecasts["M"] + 2})


def test_steps_count_from_each_series_own_end_and_the_bounds_become_quantiles():
    frame = build_sales()
    late = (frame["shop"] == "south") & frame["day"].between("2024-03-14", "2024-03-16")
    frame = frame[~late & (frame["day"] != "2024-02-07")]

    result = backtest(
        frame, models=steps_ahead, audit=False, **FAST_OPTIONS | {"quantiles": [0.1, 0.9]}
    )

    # On Monday 18 March the north is known up to Saturday, and the south up to Wednesday.
    steps = np.r_[2:9, 5:12]
    assert get_model_column(result, "steps_ahead").tolist() == steps.tolist()
    assert get_model_column(result, "steps_ahead", "q0.1").tolist() == (steps - 0.5).tolist()
    assert get_model_column(result, "steps_ahead", "q0.9").tolist() == (steps + 2).tolist()


@pytest.mark.parametrize(
    ("days", "keys", "first_step"),
    [
        (pd.date_range("2024-03-24", "2024-04-02", freq="h", tz="Europe/Zurich"), {}, 2),
        (pd.date_range("2019-01-31", periods=40, freq="ME"), {}, 1),
        (
            pd.bdate_range(
                "2024-01-08",
                "2024-06-28",
                freq="C",
                holidays=["2024-01-15", "2024-02-19", "2024-05-27", "2024-06-19"],
            ),
            {"holidays": "US", "frequency": "1 business day"},
            1,
        ),
    ],
    ids=["a clock change", "month ends", "business days"],
)
def test_dates_are_evenly_spaced_at_any_frequency(days, keys, first_step):
    keys = FAST_OPTIONS | {"horizon": 3, "available_after": "0 hours"} | keys
    result = backtest(build_sales(days, ["north"]), models=steps_ahead, audit=False, **keys)
    assert get_model_column(result, "steps_ahead").tolist() == [first_step + n for n in range(3)]
