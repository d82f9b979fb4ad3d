import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.source_storage import open_source_table, save_source_table
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests import shops

START = pd.Timestamp("2024-01-01")
WITH_AVAILABLE_AT = {"available_after": None, "available_at": "at"}


def make_instant(hours):
    """Return the instant `hours` after the end of the last test day."""
    return (START + pd.Timedelta(days=10, hours=hours)).tz_localize("UTC")


def build_archive(rows):
    """Return an archive of (series, day, publication hour, y, z) `rows`."""
    table = [(s, START + pd.Timedelta(days=d), make_instant(h), y, z) for s, d, h, y, z in rows]
    frame = pd.DataFrame(table, columns=["s", "t", "at", "y", "z"]).astype({"y": float, "z": float})
    study = shops.make_single_source_study("1 day", ["2024-02-01"], 1, source=WITH_AVAILABLE_AT)
    return Archive(study, load_sources(study, {"y": frame}))


def test_row_published_at_the_origin_is_not_known():
    archive = build_archive([("a", 0, 5, 1, 0), ("a", 0, 6, 2, 0)])
    assert archive.get_snapshot(make_instant(6)).labels.values.tolist() == [1]
    assert archive.get_snapshot(
        make_instant(6) + pd.Timedelta(microseconds=1)
    ).labels.values.tolist() == [2]


def test_a_newer_null_withdraws_the_value_and_versions_are_not_mixed():
    snapshot = build_archive([("a", 0, 1, 1, 7), ("a", 0, 2, None, 8)]).get_snapshot(
        make_instant(3)
    )
    assert len(snapshot.labels) == 0
    assert snapshot.to_frames()["y"][["y", "z"]].fillna(-1).values.tolist() == [[-1, 8]]


records = st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.integers(0, 8))
values = st.one_of(st.none(), st.integers(-3, 3))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(records, st.tuples(values, values), max_size=40), st.integers(0, 9))
def test_snapshot_matches_a_reference_implementation(rows, origin):
    rows = {("a", 9, 0): (1, 1)} | rows
    latest = {}
    for (series, day, available_at), cells in sorted(rows.items(), key=lambda row: row[0][2]):
        if available_at < origin:
            latest[series, day] = cells
    archive = build_archive([(*key, *cells) for key, cells in rows.items()])
    snapshot, day_0 = (
        archive.get_snapshot(make_instant(origin)),
        archive.grid.locate_instant(make_instant(0)) - 10,
    )

    labels = snapshot.labels
    keys = zip(archive.series[labels.series], labels.periods - day_0, strict=True)
    expected = {key: y for key, (y, _) in latest.items() if y is not None}
    assert dict(zip(keys, labels.values, strict=True)) == expected

    series, days = np.divmod(np.arange(len(archive.series) * 11), 11)
    actual, _ = snapshot.get_values("y.z", series, days + day_0)
    requested = zip(archive.series[series], days, strict=True)
    expected_values = [latest.get(key, (None, None))[1] for key in requested]
    np.testing.assert_array_equal(actual, np.array(expected_values, dtype=float))
    assert len(snapshot.to_frames()["y"]) == len(latest)


def make_covariate_reader(frame, origin, zone="UTC", **source):
    other = {"time": "t", "available_after": "0 hours"} | source
    sources = {"y": {"series": "s", "time": "t", "available_after": "0 hours"}, "x": other}
    study = shops.make_single_source_study("1 day", [origin], 1, sources=sources, timezone=zone)
    target = shops.make_counting_series(pd.date_range("2024-01-01", "2024-12-31"))
    archive = Archive(study, load_sources(study, {"y": target, "x": frame}))
    snapshot = archive.get_snapshot(pd.Timestamp(origin, tz=zone))

    def get_values(*days):
        periods = archive.grid.to_periods(pd.DatetimeIndex(days))
        return snapshot.get_values("x.x", np.zeros(len(days), int), periods)[0].tolist()

    return get_values


def test_a_finer_source_is_summed_over_the_local_day_and_only_when_whole():
    hours = pd.date_range("2024-03-29", "2024-04-03", freq="h", tz="Europe/Zurich")
    frame = pd.DataFrame({"t": hours, "x": 1.0})
    get_values = make_covariate_reader(frame, "2024-04-01 12:00", "Europe/Zurich", aggregate="sum")
    assert get_values("2024-03-30", "2024-03-31", "2024-04-01") == pytest.approx(
        [24, 23, np.nan], nan_ok=True
    )


def test_a_coarser_source_carries_its_newest_known_value_forward():
    frame = pd.DataFrame(
        {"t": pd.date_range("2024-01-01", periods=12, freq="MS"), "x": range(1, 13)}
    )
    get_values = make_covariate_reader(frame, "2024-04-10 06:00")
    assert get_values("2024-02-29", "2024-03-01", "2024-04-12") == [2, 3, 3]


def test_a_stored_snapshot_opens_as_it_was_and_shares_unchanged_months(tmp_path):
    store, frames = Store(tmp_path), shops.make_frames()
    archive = shops.make_archive(frames)
    source, table = archive.study.sources["sales"], archive.tables["sales"]
    opened = open_source_table(store, save_source_table(store, source, table))
    pd.testing.assert_frame_equal(opened.frame, table.frame)
    assert (opened.grid, opened.naive) == (table.grid, table.naive)

    before = len(list(store.root.rglob("*.parquet")))
    frames["sales"].loc[0, "sales"] += 1
    save_source_table(store, source, shops.make_archive(frames).tables["sales"])
    assert len(list(store.root.rglob("*.parquet"))) == before + 1 == 6


def test_with_frames_does_not_reuse_cached_results():
    archive = build_archive([("a", 0, 5, 1, 0), ("a", 0, 6, 2, 0)])
    frame = archive.frames["y"]

    def get_label_values(changed):
        return (
            archive.with_frames({"y": changed}).get_snapshot(make_instant(7)).labels.values.tolist()
        )

    assert get_label_values(frame) == [2]
    assert get_label_values(frame.assign(y=[10.0, 20.0])) == [20]
    assert get_label_values(
        frame.assign(available_at=frame["available_at"] + pd.Timedelta(hours=1))
    ) == [1]
    assert get_label_values(frame.iloc[:1]) == [1]
