import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.auditing.probes.definitions import Probe, ProbedSource
from backtest_pipeline.auditing.probes.source_structure import SourceStructure

ORDERS = [["id", "at", "available_at"], ["at", "id", "available_at"], ["available_at"], []]


def make_random_source(seed):
    """A few sparse records with every kind of column, and an origin among their stamps."""
    rng = np.random.default_rng(seed)
    zone = [None, "UTC", "America/Santiago"][seed % 3]
    unit = ["s", "ms", "us", "ns"][seed // 3 % 4]
    hours = pd.date_range("2026-04-04 12:00", periods=30, freq="h", tz=zone, unit=unit)
    size = rng.choice([1, 5, 60, 200])
    ids = rng.integers(0, 4, size)
    frame = pd.DataFrame(
        {
            "id": [pd.Categorical(ids.astype(str)), ids.astype(str), ids.astype("int16")][
                seed // 4 % 3
            ],
            "at": hours[rng.integers(0, 30, size)],
            "available_at": hours[rng.integers(0, 30, size)],
            "real": rng.random(size, dtype="float32"),
            "count": rng.integers(0, 9, size, dtype="uint8"),
            "nullable": pd.array(rng.choice([1, 2, None], size), dtype="Int64"),
            "arrow": pd.array(rng.random(size), dtype="float64[pyarrow]"),
            "flag": rng.random(size) < 0.5,
            "text": rng.choice(["a", "b"], size),
            "class": pd.Categorical(rng.choice(["x", "y"], size)),
            "lists": [[number] for number in range(size)],
            "ends": hours[rng.integers(0, 30, size)] + pd.Timedelta(days=30),
            "lasts": pd.to_timedelta(rng.integers(0, 9, size), unit="h"),
        }
    ).drop_duplicates(ORDERS[0])
    order = ORDERS[seed % 4]
    return frame.sort_values(order, ignore_index=True), order, hours[15]


@pytest.mark.parametrize("seed", range(24))
def test_a_probe_keeps_the_known_rows_the_dtypes_and_the_order(seed):
    frame, order, origin = make_random_source(seed)
    before = frame.copy()
    source = ProbedSource(
        "s", SourceStructure(frame, ["id", "at"]), origin, unrevised=False, seed=seed
    )

    def known(rows):
        return rows[rows["available_at"] < origin].astype(str).to_numpy().tolist()

    for probe in [*map(Probe, ("delete", "high", "low", "blank")), Probe("blank", in_range=True)]:
        probed = source.apply_probe(probe)
        assert known(probed) == known(before)
        assert list(map(str, probed.dtypes)) == list(map(str, before.dtypes))
        assert not probed.duplicated(ORDERS[0]).any()
        assert probed.sort_values(order, kind="stable").index.is_monotonic_increasing
    assert source.apply_probe(Probe("mirrored")).shape == before.shape
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("seed", [0, 4, 8, 12, 16])
def test_every_record_gets_a_version_at_the_origin_and_probes_share_their_keys(seed):
    frame, _, origin = make_random_source(seed)
    source = ProbedSource(
        "s", SourceStructure(frame, ["id", "at"]), origin, unrevised=False, seed=0
    )
    high, low = source.apply_probe(Probe("high")), source.apply_probe(Probe("low"))
    at_origin = high[high["available_at"] == origin]
    assert set(zip(frame["id"], frame["at"], strict=True)) <= set(
        zip(at_origin["id"], at_origin["at"], strict=True)
    )
    assert len(set(high["id"]) - set(frame["id"])) == 1
    assert np.shares_memory(high["at"].array.asi8, low["at"].array.asi8)


def test_deleting_drops_only_the_categories_that_the_future_alone_used():
    frame = pd.DataFrame(
        {
            "shop": pd.Categorical(["old", "new"], categories=["new", "never", "old"]),
            "available_at": pd.to_datetime(["2026-01-01", "2026-03-01"]),
        }
    )
    source = ProbedSource(
        "s", SourceStructure(frame, ["shop"]), pd.Timestamp("2026-02"), unrevised=False, seed=0
    )
    assert list(source.apply_probe(Probe("delete"))["shop"].cat.categories) == ["never", "old"]
