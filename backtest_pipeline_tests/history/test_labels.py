from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backtest_pipeline.history.labels import Labels
from backtest_pipeline.ingest.table.ranges import reduce_ranges

records = st.sets(st.tuples(st.sampled_from([0, 1, 3]), st.integers(-4, 8)), max_size=30)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(records)
def test_looking_up_labels_with_gaps_equals_a_slow_loop(records):
    keys = sorted(records)
    series, periods = np.array(keys, dtype=np.int64).reshape(-1, 2).T
    labels = Labels.from_columns(series, periods, 2.0 ** np.arange(len(keys)), periods)
    queries = [(s, p) for s in range(-1, 7) for p in range(-6, 11)]

    def find_positions(s, first, last):
        return [n for n, key in enumerate(keys) if key[0] == s and first <= key[1] <= last]

    def find_latest_positions(length):
        return [max(find_positions(s, p - length + 1, p), default=-1) for s, p in queries]

    query_arrays = np.array(queries).T
    assert labels.find_positions(*query_arrays).tolist() == find_latest_positions(1)
    assert labels.find_at_or_before(*query_arrays).tolist() == find_latest_positions(99)
    sums = labels.get_window(*query_arrays, 3).sum_values(labels.values)
    assert np.nan_to_num(sums).tolist() == [
        sum(2**n for n in find_positions(s, p - 2, p)) for s, p in queries
    ]
    assert labels.find_seasonal_lag(*query_arrays, 3).tolist() == [
        max((n for n in find_positions(s, -9, p - 1) if (p - keys[n][1]) % 3 == 0), default=-1)
        for s, p in queries
    ]
    assert labels.latest_periods.tolist() == [
        keys[find_positions(s, -9, 9)[-1]][1] for s in sorted(set(series))
    ]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(records, st.integers(-5, 9), st.integers(-5, 9))
def test_selected_periods_do_not_depend_on_other_labels(records, first, last):
    keys = sorted(records)
    series, periods = np.array(keys, dtype=np.int64).reshape(-1, 2).T
    values = {key: n**2 / 7 for n, key in enumerate(keys)}
    part = Labels.from_columns(
        series, periods, np.array([*values.values()]), periods
    ).select_periods(first, last)
    inside = [key for key in keys if first <= key[1] <= last]
    assert list(zip(part.series, part.periods, strict=True)) == inside
    queries = np.arange(-6, 11)
    assert part.count_by_period(queries).tolist() == [
        sum(p == q for _, q in inside) for p in queries
    ]
    changes = [
        [abs(values[s, p] - values[s, p - 2]) for t, p in inside if t == s and (s, p - 2) in inside]
        for s in range(4)
    ]
    np.testing.assert_allclose(
        part.compute_mean_seasonal_change(np.arange(4), 2), [np.mean(c or np.nan) for c in changes]
    )


@settings(max_examples=50, derandomize=True, deadline=None)
@given(records)
def test_each_further_season_back_is_the_next_known_value_in_that_phase(records):
    keys = sorted(records)
    series, periods = np.array(keys, dtype=np.int64).reshape(-1, 2).T
    labels = Labels.from_columns(series, periods, np.ones(len(keys)), periods)
    queries = [(s, p) for s in range(-1, 5) for p in range(-6, 14)]
    positions = np.array(list(islice(labels.iter_seasonal_lags(*np.array(queries).T, 3), 6)))
    for (s, p), actual in zip(queries, positions.T.tolist(), strict=True):
        in_phase = [n for n, (t, q) in enumerate(keys) if t == s and q < p and (p - q) % 3 == 0]
        assert actual == [*reversed(in_phase), *[-1] * 6][:6]


def test_a_sum_is_the_same_to_the_last_bit_whichever_others_are_asked_for():
    values = np.random.default_rng(0).lognormal(size=20_000)
    starts = np.arange(19_700, -1, -50)
    ends = starts + np.arange(300, 300 - len(starts), -1).clip(min=0)
    together = reduce_ranges(np.add, values, starts, ends, 0.0)
    assert together == pytest.approx([sum(values[a:b]) for a, b in zip(starts, ends, strict=True)])
    subset = slice(None, None, 80)
    assert (
        reduce_ranges(np.add, values, starts[subset], ends[subset], 0.0).tolist()
        == together[subset].tolist()
    )
