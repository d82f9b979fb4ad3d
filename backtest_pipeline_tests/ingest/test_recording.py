import json

import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.monitoring.data_checks import check_revisions
from backtest_pipeline.storage.store import Store
from backtest_pipeline_tests import live_shops, shops
from backtest_pipeline_tests.live_shops import LIVE, travel_to

RECORDED = {"available": "when_recorded"}
DECLARED_DELAY = {"available_after": "1 day"}


class OverwrittenCsv:
    """A CSV file that is overwritten before each load. Day numbers refer to March 2024."""

    def __init__(self, directory, **availability):
        self.directory, self.name = directory, "y"
        self.source = {"path": str(directory / "y.csv"), "series": "s", "time": "t"} | availability

    def write_and_load(self, day, values, header="s,t,y"):
        lines = [f"a,2024-03-{date:02},{value}" for date, value in values.items()]
        (self.directory / "y.csv").write_text("\n".join([header, *lines]))
        study = shops.make_study(
            sources={self.name: self.source}, target=f"{self.name}.y", origins=LIVE, features=None
        )
        with travel_to(f"2024-03-{day:02} 12:00"):
            self.loader = SourceLoader(study, Store(self.directory / "out"))
            frame = self.loader.record_source(self.name)[0].frame
        rows = zip(frame[self.source["time"]], frame["available_at"], frame["y"], strict=True)
        return [
            (t.day, f"{available_at:%d %H}h", None if pd.isna(y) else y)
            for t, available_at, y in rows
        ]


def test_each_new_changed_or_removed_row_is_available_from_its_load(tmp_path):
    table = OverwrittenCsv(tmp_path, **RECORDED)
    table.write_and_load(10, {1: 5, 2: 6, 3: 7, 4: 8})
    table.write_and_load(11, {1: 5, 2: 6, 3: 7, 4: 8})
    table.write_and_load(12, {2: 6.5, 3: 7, 5: 9})  # the 1st has rolled off; the 4th was removed
    assert table.write_and_load(13, {2: 6.5, 3: 7, 4: 8}) == [
        (1, "10 12h", 5),
        (2, "10 12h", 6),
        (2, "12 12h", 6.5),
        (3, "10 12h", 7),
        (4, "10 12h", 8),
        (4, "12 12h", None),
        (4, "13 12h", 8),
        (5, "12 12h", 9),
        (5, "13 12h", None),
    ]
    assert len(list((tmp_path / "out/store/recorded/y").glob("*.parquet"))) == 3


def test_a_stated_delay_dates_the_first_load_only_and_never_later_than_it(tmp_path):
    table = OverwrittenCsv(tmp_path, **RECORDED, **DECLARED_DELAY)
    table.write_and_load(4, {1: 5, 3: 6})
    expected = [(1, "03 00h", 5), (3, "04 12h", 6), (4, "20 12h", 7)]
    assert table.write_and_load(20, {1: 5, 3: 6, 4: 7}) == expected


def test_the_archive_outlives_a_missing_file_and_edits_of_the_study(tmp_path):
    table = OverwrittenCsv(tmp_path, **RECORDED)
    first = table.write_and_load(10, {1: 5, 2: 6})
    with pytest.raises(InputError, match="empty"):
        table.write_and_load(11, {})
    table.name, table.source = "renamed", table.source | {"time": "day", "missing": "-999"}
    assert table.write_and_load(12, {1: "5.0", 2: 6}, header="s,day,y") == first
    table.source |= {"series": []}
    with pytest.raises(InputError, match="was recorded with 1 series columns"):
        table.write_and_load(13, {1: 5, 2: 6}, header="s,day,y")
    table.source |= {"series": "s"}
    assert table.write_and_load(14, {1: 5, 2: 6}, header="s,day,y") == first


def test_a_clock_that_is_set_back_keeps_the_versions_in_order(tmp_path):
    table = OverwrittenCsv(tmp_path, **RECORDED)
    table.write_and_load(12, {1: 5})
    assert table.write_and_load(10, {1: 6}) == [(1, "12 12h", 5), (1, "12 12h", 6)]


def test_a_change_after_a_stated_delay_keeps_both_versions_and_fails_once(tmp_path):
    table = OverwrittenCsv(tmp_path, **DECLARED_DELAY)
    table.write_and_load(4, {1: 5, 3: 1})  # the 3rd is still incomplete, and not due until the 5th
    assert table.write_and_load(6, {1: 5, 3: 6}) == [(1, "03 00h", 5), (3, "05 00h", 6)]
    assert check_revisions(table.loader, "y").passed
    assert table.write_and_load(8, {1: 4, 2: 9, 3: 6}) == [
        (1, "03 00h", 5),
        (1, "08 12h", 4),
        (2, "08 12h", 9),  # late, as the load of the 6th showed, but no revision
        (3, "05 00h", 6),
    ]
    check = check_revisions(table.loader, "y")
    assert not check.passed
    assert "1 of its rows" in check.message and "a, 2024-03-01" in check.message
    table.write_and_load(9, {1: 4, 2: 9, 3: 6})
    assert check_revisions(table.loader, "y").passed


def test_text_flags_and_attributes_are_recorded_too(tmp_path):
    sources = shops.make_settings()["sources"] | {
        "shops": {"series": "shop", "time": None} | RECORDED
    }
    study, store = shops.make_study(sources=sources, features=None), Store(tmp_path)
    loads = [
        {"shop": [1, 2], "kind": ["mall", "street"], "open": [True, True]},
        {"shop": [1, 3], "kind": ["mall", None], "open": [True, False]},
    ]
    for columns in [*loads, loads[1]]:
        frame = SourceLoader(study, store).read_source("shops", pd.DataFrame(columns)).frame
    assert frame.drop(columns="available_at").astype(object).fillna("-").to_numpy().tolist() == [
        [1, "mall", True],
        [2, "street", True],
        [2, "-", "-"],
        [3, "-", False],
    ]


def test_a_frame_that_overrides_the_file_is_not_recorded(tmp_path):
    table = OverwrittenCsv(tmp_path, **RECORDED)
    first = table.write_and_load(10, {1: 5, 2: 6})
    experiment = pd.DataFrame({"s": "a", "t": ["2024-03-01", "2024-03-02"], "y": 0})
    SourceLoader(table.loader.study, table.loader.store).read_source("y", experiment)
    assert table.write_and_load(12, {1: 5, 2: 6}) == first
    with pytest.raises(InputError, match="recorded in a results folder"):
        run_backtest(table.loader.study)


def test_a_revision_that_the_recording_saw_fails_the_next_run_and_alerts(tmp_path):
    source = {"path": "sales.parquet", "series": "shop", "time": "date"} | DECLARED_DELAY
    sales = shops.make_frames()["sales"].drop(columns="reported").drop_duplicates(["shop", "date"])
    settings = {"sources": {"sales": source}, "features": None, "models": {"naive": shops.NAIVE}}
    file, output_directory = (
        live_shops.write_study(tmp_path, {"sales": sales}, **settings),
        tmp_path / "out",
    )
    live_shops.issue_forecast(file, "2024-04-01 06:01")
    live_shops.write_study(tmp_path, {"sales": sales.replace(sales["sales"][0], 0)}, **settings)
    with travel_to("2024-04-08 05:50"):
        assert "421 rows" in live_shops.invoke_cli("record", file, "--out", output_directory).stdout
    with travel_to("2024-04-08 06:00"):
        assert live_shops.invoke_cli("run", file, "--out", output_directory).exit_code == 1
    assert json.loads((output_directory / "alerts.jsonl").read_text())["title"] == (
        "shops: not_revised on raw/sales failed"
    )


def test_with_no_stated_delay_the_first_forecast_comes_at_the_origin_after_the_first_load(tmp_path):
    source = {"path": "sales.parquet", "series": "shop", "time": "date"} | RECORDED
    sales = (
        shops.make_frames(days=100)["sales"]
        .drop(columns="reported")
        .drop_duplicates(["shop", "date"])
    )
    file = live_shops.write_study(
        tmp_path, {"sales": sales}, sources={"sales": source}, features=None
    )
    with pytest.raises(InputError, match="first forecast comes at the next origin"):
        live_shops.issue_forecast(file, "2024-04-10")
    assert [forecast.key for forecast in live_shops.issue_forecast(file, "2024-04-15 06:01")] == [
        "2024-04-15T0600"
    ]
