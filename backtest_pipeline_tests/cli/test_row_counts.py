from collections import Counter

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.inference.row_counts import count_distinct_rows


@pytest.mark.parametrize(("columns", "highest"), [(1, 3), (3, 4), (12, 127)])
def test_rows_are_counted_however_many_keys_are_possible(columns, highest):
    rows = np.random.default_rng(0).integers(-1, highest, (200, columns), np.int8, endpoint=True)
    rows = np.vstack([rows, rows[:50]])
    assert sorted(count_distinct_rows(pd.DataFrame(rows))) == sorted(
        Counter(map(tuple, rows)).values()
    )
