import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.dated_files import extract_file_date
from backtest_pipeline_tests.ingest.source_builders import format_dates, format_utc, load_path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sales_2024-02-01.csv", "2024-02-01"),
        ("sales_20240201_01.csv", "2024-02-01"),
        ("v2_20240201T0630Z.csv", "2024-02-01 06:30:00Z"),
        ("gfs_2024020106.csv", "2024-02-01 06:00:00"),
        ("2024-02-01_06-30-15.csv.gz", "2024-02-01 06:30:15"),
        ("dt=2024-02-01/part-0001.parquet", "2024-02-01"),
        ("2024-02-01/0001.parquet", "2024-02-01"),
        ("year=2024/month=02/day=01/data.csv", "2024-02-01"),
        ("Umsatz 13.02.2024.xlsx", "13.02.2024"),
    ],
)
def test_date_is_found_in_a_files_path(name, expected):
    assert extract_file_date(name) == expected


@pytest.mark.parametrize("name", ["latest.csv", "2024-02-01_2024-02-08.csv"])
def test_name_without_exactly_one_date_is_refused(name):
    with pytest.raises(InputError, match="needs one date"):
        extract_file_date(name)


def test_record_is_withdrawn_only_within_the_dates_that_a_later_snapshot_covers(tmp_path):
    (tmp_path / "2024-02-01.csv").write_text("t,y\n2024-01-13,1\n2024-01-14,2\n2024-01-15,3\n")
    (tmp_path / "2024-02-02.csv").write_text("t,y\n2024-01-14,2\n2024-01-16,4\n")
    frame = load_path(tmp_path, available="from_file_name", zone="UTC").frame
    assert [day[-2:] for day in format_dates(frame["t"])] == ["13", "14", "15", "15", "16"]
    assert format_utc(frame["available_at"]) == ["2024-02-02 00:00"] * 3 + ["2024-02-03 00:00"] * 2
    np.testing.assert_array_equal(frame["y"], [1, 2, 3, np.nan, 4])


def test_date_partitions_are_not_value_columns(tmp_path):
    for day in ("01", "02"):
        (tmp_path / f"dt=2024-02-{day}").mkdir()
        (tmp_path / f"dt=2024-02-{day}/0001.csv").write_text("t,y\n2024-01-15,1\n")
    frame = load_path(tmp_path, available="from_file_name", zone="UTC").frame
    assert format_utc(frame["available_at"]) == ["2024-02-02 00:00"]


def test_changes_are_those_that_a_slow_loop_finds(tmp_path):
    rng, state, expected = np.random.default_rng(0), {}, []
    for n in range(1, 13):
        start = rng.integers(13, 20)
        keys = [(c, f"2024-01-{d}") for c in "ab" for d in range(start, start + 5)]
        snapshot = {key: int(rng.integers(2)) for key in keys if rng.random() < 0.7}
        rows = [(*key, y) for key, y in snapshot.items()]
        pd.DataFrame(rows, columns=["c", "t", "y"]).to_parquet(
            tmp_path / f"2024-02-{n:02}T0600.parquet"
        )
        dates = [day for _, day in snapshot]
        covered = {key: -1 for key in state if min(dates) <= key[1] <= max(dates)}
        for key, y in (covered | snapshot).items():
            if state.get(key) != y:
                expected.append((*key, n, y))
                state[key] = y
    frame = load_path(tmp_path / "*.parquet", series="c", available="from_file_name").frame
    loaded = zip(
        frame["c"],
        format_dates(frame["t"]),
        frame["available_at"].dt.day,
        frame["y"].fillna(-1),
        strict=True,
    )
    assert list(loaded) == sorted(expected)
