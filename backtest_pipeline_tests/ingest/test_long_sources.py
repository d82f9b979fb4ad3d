"""Long sources are processed in blocks, whose boundaries must not affect results."""

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.config.timing.periods import to_microseconds
from backtest_pipeline.ingest.table.digests import DataDigest
from backtest_pipeline.ingest.table.factorization import factorize_integers
from backtest_pipeline.ingest.table.ordering import is_strictly_sorted
from backtest_pipeline.runtime.chunks import iter_series_chunks
from backtest_pipeline_tests.ingest.source_builders import load_frame


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("backtest_pipeline.runtime.chunks._CHUNK_SIZE", 7)


def make_panel():
    """Return more series than an int8 code can hold, in an order other than that of their names."""
    keys = [[f"s{n}" for n in range(130)], pd.date_range("2023-01-01", periods=3, unit="us")]
    rows = pd.MultiIndex.from_product(keys, names=["shop", "t"]).to_frame(index=False)
    return rows.assign(y=np.arange(len(rows), dtype=float))


@pytest.mark.parametrize("first_by", ["y", "t"])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_rows_are_sorted_by_name_and_date_and_repeats_go(first_by, dtype):
    rows = pd.concat([make_panel(), make_panel()]).sort_values(first_by).astype({"shop": dtype})
    loaded = load_frame(rows, series="shop", rows="periods").frame
    assert loaded["y"].tolist() == make_panel().sort_values(["shop", "t"])["y"].tolist()


def test_any_two_rows_out_of_order_are_noticed():
    frame = load_frame(make_panel().head(30), series="shop").frame
    assert is_strictly_sorted(frame, ["shop", "t"])
    for row in range(len(frame) - 1):
        order = [*range(row), row + 1, row, *range(row + 2, len(frame))]
        assert not is_strictly_sorted(frame.take(order), ["shop", "t"])


def test_a_digest_sums_the_hashes_that_pandas_gives_the_rows():
    rows = make_panel().assign(
        note=lambda rows: rows["shop"].where(rows["y"] % 5 > 0),
        open=lambda rows: (rows["y"] > 9).astype("boolean").where(rows["y"] % 7 > 0),
        closed=lambda rows: rows["y"] > 9,
        visits=3,
    )
    frame = load_frame(rows, series="shop").frame
    hashes = pd.util.hash_array(pd.util.hash_pandas_object(frame, index=False).to_numpy())
    available_at = to_microseconds(frame["available_at"])
    expected = [hashes[available_at == timestamp].sum() for timestamp in np.unique(available_at)]
    assert DataDigest(frame, available_at, None).sums.tolist() == expected


def test_every_series_is_in_one_batch_however_long_it_is():
    bounds = np.array([0, 3, 200, 201, 230, 260, 400])
    batches = list(iter_series_chunks(bounds))
    assert len(batches) > 2
    assert [start for batch in batches for start in batch[:-1]] == bounds[:-1].tolist()
    assert [end for batch in batches for end in batch[1:]] == bounds[1:].tolist()


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("run_length", [0, 1, 9])
def test_values_in_runs_of_any_length_are_numbered_as_pandas_does(run_length, sort):
    values = np.array([5, -2, 5, 7, 7, 0]).repeat(run_length)
    for actual, expected in zip(
        factorize_integers(values, sort), pd.factorize(values, sort), strict=True
    ):
        assert actual.tolist() == expected.tolist()
