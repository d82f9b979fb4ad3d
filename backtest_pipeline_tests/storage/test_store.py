"""A results folder that is damaged, or read-only."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest

from backtest_pipeline import InputError, definitions_for, load_study
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.ingest.source_storage import open_source_table
from backtest_pipeline.run import Run
from backtest_pipeline.serving import issued as issuing
from backtest_pipeline.serving.issued import IssueStore
from backtest_pipeline.storage.store import (
    Store,
    read_json,
    read_parquet,
    write_json,
    write_parquet,
)
from backtest_pipeline_tests import live_shops, shops
from backtest_pipeline_tests.live_shops import invoke_cli, travel_to

RELEASED = Path(__file__).parents[1] / "released" / "study"
KEY = "2024-04-08T0600"


def flipped(file):
    """In JSON a digit, so that it still parses."""
    content = bytearray(file.read_bytes())
    place = 40
    if file.suffix == ".json":
        place = next(i for i in range(place, len(content)) if chr(content[i]).isdigit())
    content[place] ^= 1
    file.write_bytes(content)


def zeroed(file):
    content = file.read_bytes()
    file.write_bytes(content[:40] + bytes(16) + content[56:])


def truncated(file):
    os.truncate(file, file.stat().st_size // 2)


def deleted(file):
    file.unlink()


each_damage = pytest.mark.parametrize("damage", [flipped, zeroed, truncated, deleted])


def sources_of(file):
    return SourceLoader(load_study(file), Store(file.parent / "out"))


def test_no_flipped_bit_of_a_parquet_file_gives_other_rows(tmp_path):
    file, frame = tmp_path / "rows.parquet", pd.DataFrame({"shop": ["a", "b"], "y": [1.5, 2.5]})
    write_parquet(file, frame)
    pd.testing.assert_frame_equal(pd.read_parquet(file), frame)
    whole = file.read_bytes()
    for place, byte in enumerate(whole):
        file.write_bytes(whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            pd.testing.assert_frame_equal(read_parquet(file), frame, check_exact=True)
        except InputError as error:
            assert str(error).startswith(f"{file} is damaged.")


def test_a_damaged_working_file_reads_as_absent_and_any_other_is_refused(tmp_path):
    write_json(file := tmp_path / "shown.json", {"rows": 12}, checksum=True)
    assert read_json(file) == {"rows": 12}
    file.write_text(file.read_text().replace("12", "13", 1))
    assert read_json(file, ignore_damage=True) is None
    with pytest.raises(InputError, match=r"shown\.json is damaged"):
        read_json(file)


@each_damage
@pytest.mark.parametrize("pattern", ["snapshots/parts/*", "snapshots/*.json", "current/*"])
def test_a_damaged_snapshot_is_made_again_from_its_source(pattern, damage, tmp_path):
    raw, name = sources_of(file := shops.write_study(tmp_path)).record_source("sales")
    broken = min((tmp_path / "out/store").glob(pattern))
    damage(broken)
    pd.testing.assert_frame_equal(sources_of(file).get_current_table("sales").frame, raw.frame)
    (tmp_path / "sales.parquet").unlink()
    later = sources_of(file)
    pd.testing.assert_frame_equal(later.get_current_table("sales").frame, raw.frame)
    assert later.snapshots == {"sales": name}


@each_damage
@pytest.mark.parametrize("pattern", ["parts/*", "*.json"])
def test_a_damaged_snapshot_whose_source_is_gone_is_named(pattern, damage, tmp_path):
    sources_of(file := shops.write_study(tmp_path)).record_source("sales")
    damage(broken := min((tmp_path / "out/store/snapshots").glob(pattern)))
    (tmp_path / "sales.parquet").unlink()
    with pytest.raises(InputError, match=f"{broken.name} is (damaged|missing)"):
        sources_of(file).get_current_table("sales")


def test_an_asset_that_is_materialized_alone_mends_the_snapshot_that_it_opens(tmp_path):
    raw, name = sources_of(file := shops.write_study(tmp_path)).record_source("sales")
    truncated(min((tmp_path / "out/store/snapshots/parts").iterdir()))
    defs = definitions_for([(file, tmp_path / "out")])
    features = [key for key in defs.resolve_all_asset_keys() if key.path[-1] == "features"]
    dg.materialize(defs.assets, selection=features, resources=defs.resources, partition_key=KEY)
    pd.testing.assert_frame_equal(open_source_table(Store(tmp_path / "out"), name).frame, raw.frame)


def record(folder, day):
    source = {"path": "y.parquet", "series": "s", "time": "t", "available": "when_recorded"}
    rows = shops.make_counting_series(pd.date_range("2024-03-01", periods=day))
    settings = {"sources": {"y": source}, "target": "y.y", "features": None}
    with travel_to(f"2024-03-{day} 12:00"):
        sources_of(live_shops.write_study(folder, {"y": rows}, **settings)).record_source("y")


@each_damage
@pytest.mark.parametrize("which", [min, max])
def test_a_damaged_recorded_load_is_named(which, damage, tmp_path):
    record(tmp_path, 10)
    record(tmp_path, 11)
    damage(broken := which((tmp_path / "out/store/recorded/y").glob("*.parquet")))
    with pytest.raises(InputError, match=f"{broken.name} is (damaged|missing)"):
        record(tmp_path, 12)


def test_a_changed_time_of_the_last_load_is_noticed_and_recording_can_go_on(tmp_path):
    record(tmp_path, 10)
    about = tmp_path / "out/store/recorded/y/about.json"
    about.write_text(about.read_text().replace("2024-03-10", "2024-03-18"))
    with pytest.raises(InputError, match=r"about\.json is damaged.*delete it"):
        record(tmp_path, 11)
    about.unlink()
    record(tmp_path, 11)
    assert [len(pd.read_parquet(f)) for f in sorted(about.parent.glob("*.parquet"))] == [10, 1]


@pytest.fixture
def issued(tmp_path):
    live_shops.issue_forecast(live_shops.write_study(tmp_path), "2024-04-08 06:01")
    return IssueStore(Store(tmp_path / "out"))


@each_damage
def test_the_stores_copy_of_an_issued_forecast_is_restored_from_the_public_one(
    damage, issued, tmp_path
):
    own = tmp_path / f"out/store/issued/{KEY}.parquet"
    damage(own)
    pd.testing.assert_frame_equal(
        issued.read_rows(KEY), live_shops.read_issued_forecast(tmp_path, KEY)
    )
    assert own.read_bytes() == issued.get_public_path(KEY).read_bytes()


@pytest.mark.parametrize("public", ["edited", "another", "taken"])
def test_a_public_file_that_is_not_what_was_issued_restores_nothing(public, issued, tmp_path):
    if public == "edited":
        live_shops.read_issued_forecast(tmp_path, KEY).assign(forecast=0.0).to_parquet(
            issued.get_public_path(KEY)
        )
    elif public == "another":
        live_shops.issue_forecast(tmp_path / "study.yaml", "2024-04-15 06:01")
        shutil.copyfile(issued.get_public_path("2024-04-15T0600"), issued.get_public_path(KEY))
    else:
        issued.get_public_path(KEY).unlink()
    truncated(tmp_path / f"out/store/issued/{KEY}.parquet")
    with pytest.raises(InputError, match=f"store/issued/{KEY}.parquet is damaged"):
        issued.read_rows(KEY)


@each_damage
def test_a_forecast_whose_record_is_damaged_is_named_and_not_issued_again(damage, issued, tmp_path):
    damage(tmp_path / f"out/store/issued/{KEY}.json")
    with travel_to("2024-04-08 07:00"):
        run = Run(load_study(tmp_path), tmp_path / "out")
        assert run.issue_forecasts() == []
        with pytest.raises(InputError, match=f"{KEY}.json is (damaged|missing)"):
            run.get_issue_checks()


def test_a_public_forecast_is_not_issued_again_by_a_store_that_has_lost_it(issued, tmp_path):
    shutil.rmtree(tmp_path / "out/store/issued")
    assert live_shops.issue_forecast(tmp_path / "study.yaml", "2024-04-08 07:00") == []


def test_a_run_that_dies_before_it_writes_the_record_leaves_the_origin_to_the_next(
    tmp_path, monkeypatch
):
    file = live_shops.write_study(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(issuing, "write_json", lambda *_, **__: sys.exit())
        live_shops.issue_forecast(file, "2024-04-08 06:01")
    assert [issue.key for issue in live_shops.issue_forecast(file, "2024-04-08 06:02")] == [KEY]


def test_a_damaged_copy_that_waits_for_delivery_is_not_published(issued, tmp_path):
    issued.get_public_path(KEY).unlink()
    (tmp_path / f"out/store/issued/{KEY}.undelivered").touch()
    flipped(tmp_path / f"out/store/issued/{KEY}.parquet")
    with pytest.raises(InputError, match="is damaged"):
        issued.deliver_pending()
    assert not issued.get_public_path(KEY).exists()


def test_a_live_run_makes_its_working_files_again(tmp_path):
    file, store = live_shops.write_study(tmp_path), tmp_path / "out/store"
    working = [store / "scores_shown.json", store / "current/sales.json"]
    Store(tmp_path / "out")
    for each in working:
        each.parent.mkdir(exist_ok=True)
        each.write_bytes(bytes(20))
    with travel_to("2024-04-08 06:01"):
        assert invoke_cli("run", file, "--out", tmp_path / "out", "--no-audit").exit_code == 0
    assert all(json.loads(each.read_bytes()) for each in working)


def test_the_files_of_release_0_1_0_still_open(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "study")
    store = Store(folder / "out")
    issued, sales = IssueStore(store), pd.read_csv(folder / "sales.csv")
    assert issued.list_keys() == ["2024-02-26T0600", "2024-03-04T0600"]
    for key in issued.list_keys():
        pd.testing.assert_frame_equal(
            issued.read_rows(key), live_shops.read_issued_forecast(folder, key)
        )
        stored = open_source_table(store, issued.read_issue(key).provenance["snapshots"]["sales"])
        assert stored.frame["units"].sum() == sales.query("date < '2024-03-04'")["units"].sum()
    with travel_to("2024-03-05"):
        sources = sources_of(folder / "study.yaml")
        sources.record_source("sales")
    assert f"{sources.recordings['sales'].first_loaded_at:%F %R}" == "2024-03-04 04:00"
    assert invoke_cli("metrics", folder / "study.yaml", "--out", store.out).exit_code == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert (
        invoke_cli(
            "run", shops.write_study(folder), "--out", folder / "out", "--no-audit"
        ).exit_code
        == 0
    )
    return folder


@pytest.mark.parametrize("damage", [zeroed, truncated, deleted])
@pytest.mark.parametrize("name", ["forecasts.parquet", "store/covariates.parquet", "summary.json"])
def test_metrics_names_a_damaged_result(name, damage, finished, tmp_path):
    out = shutil.copytree(finished / "out", tmp_path / "out")
    damage(out / name)
    done = invoke_cli("metrics", finished / "study.yaml", "--out", out)
    assert done.exit_code == 2
    assert name in done.stderr and "`backtest run` again" in done.stderr


@pytest.fixture
def locked_out(finished, tmp_path):
    """Runs a command on a copy of the finished study, in which one folder is read-only."""
    as_user = []
    if os.getuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("without setpriv, root writes to read-only folders")
        as_user = ["setpriv", "--inh-caps=-dac_override", "--bounding-set=-dac_override"]
    folder = shutil.copytree(finished, tmp_path / "study")

    def command(read_only, name, *options):
        subprocess.run(["chmod", "-R", "a-w", folder / read_only], check=True)
        words = [name, folder / "study.yaml", "--out", folder / "out", *options]
        program = [*as_user, sys.executable, "-m", "backtest_pipeline"]
        return subprocess.run([*program, *words], capture_output=True, text=True)

    yield command
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_a_read_only_results_folder_is_refused_before_the_run_begins(locked_out, tmp_path):
    done = locked_out("out", "run")
    assert done.returncode == 2
    assert done.stderr.startswith(f"Error: {tmp_path}/study/out: this results folder is read-only")


def test_a_read_only_results_folder_can_be_replayed_and_sliced(locked_out):
    assert locked_out("out", "replay", "--origin", "2024-04-08").stdout.startswith("Matches")
    assert "ridge" in locked_out("out", "metrics").stdout


def test_a_read_only_folder_within_the_store_is_named(locked_out):
    done = locked_out("out/store/current", "run", "--no-audit")
    assert done.returncode == 2
    assert "store/current: cannot write here" in done.stderr and "Traceback" not in done.stderr


def test_a_run_goes_on_where_its_ledger_is_read_only(locked_out):
    done = locked_out("shops.ledger", "run", "--no-audit")
    assert done.returncode == 0
    assert "Permission denied" in " ".join(done.stdout.split())
