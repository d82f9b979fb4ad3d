import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.auditing.comparison import compare_outputs

FRAME = pd.DataFrame({"shop": ["a", "b", "c"], "forecast": [1.0, np.nan, 3.0]})
SERIES = FRAME.set_index("shop")["forecast"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FRAME, FRAME[::-1].astype({"shop": "category"})),
        (FRAME, FRAME[["forecast", "shop"]].set_axis([7, 8, 9])),
        (SERIES, SERIES[::-1] * (1 + 1e-13)),
        (np.float32([1, 2]), np.float32([1, 2.0000002])),
        (FRAME.to_dict("records"), FRAME[::-1].to_dict("records")),
        ((FRAME, 2), (FRAME.copy(), 2.0)),
        (FRAME.convert_dtypes(), FRAME.convert_dtypes()[::-1]),
    ],
)
def test_order_numbering_dtype_and_round_off_are_no_change(before, after):
    assert list(compare_outputs(before, after)) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FRAME, FRAME[:2]),
        (FRAME, FRAME.fillna(0)),
        (FRAME, FRAME.assign(shop=["c", "b", "a"])),
        (FRAME, FRAME.assign(extra=1.0)),
        (SERIES, SERIES * (1 + 1e-8)),
        (pd.Series([1, 2]), pd.Series([2, 1])),
        (np.ones((2, 3)), np.ones((3, 2))),
        (np.array([1e12, 1.0]), np.array([1e12, 1.001])),
        (np.array([np.inf]), np.array([-np.inf])),
        (np.array(["a", None], dtype=object), np.array(["a", "b"], dtype=object)),
    ],
)
def test_another_value_label_or_shape_is_a_change(before, after):
    assert len(list(compare_outputs(before, after))) == 1
