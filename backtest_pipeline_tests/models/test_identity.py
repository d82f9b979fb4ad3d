"""Anything that can change a forecast must invalidate the cache, the ledger entry and the
approval.
"""

import shutil
import socket

import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.engine import cache
from backtest_pipeline.launch.approval import is_still_approved
from backtest_pipeline.runtime import installation
from backtest_pipeline.runtime.tracing import seccomp
from backtest_pipeline_tests import shops, towns, user_model
from backtest_pipeline_tests.user_model import (
    FIRST_ORIGIN,
    FUNCTION,
    MODELS_BY_EXTENSION_POINT,
    get_user_model_values,
    run_study,
)

# (function body, file, file template). Each reads 1, and 2 after `change_input`.
INPUT_KINDS = {
    "a settings file": ('return float((HERE / "conf/a.txt").read_text())', "conf/a.txt", "{}"),
    "a module imported by a made-up name": (
        'return __import__("he" + "lper").FACTOR',
        "helper.py",
        "FACTOR = {}",
    ),
    "a file that another program reads": (
        'return float(subprocess.check_output(["cat", HERE / "a.txt"]))',
        "a.txt",
        "{}",
    ),
    "a file that a native library reads": (
        'import pyarrow\nreturn float(pyarrow.OSFile(str(HERE / "a.txt")).read())',
        "a.txt",
        "{}",
    ),
    "a file that appears": ('return 1 + (HERE / "boost").exists()', "boost", None),
    "a folder's listing": ('return 1 + len(os.listdir(HERE / "conf"))', "conf/new", None),
    "a variable": ('return float(os.getenv("UPLIFT", 1))', None, None),
    "a copy of the environment": ('return float(dict(os.environ).get("UPLIFT", 1))', None, None),
}


def write_study_with_input(directory, input_kind, **changes):
    body, file, text = INPUT_KINDS[input_kind]
    (directory / "conf").mkdir()
    if text:
        (directory / file).write_text(text.format(1))
    return user_model.write_study(directory, body, **changes)


def change_input(directory, input_kind, monkeypatch):
    _, file, text = INPUT_KINDS[input_kind]
    if file:
        (directory / file).write_text((text or "").format(2))
    else:
        monkeypatch.setenv("UPLIFT", "2")


@pytest.mark.parametrize("input_kind", INPUT_KINDS)
def test_a_forecast_is_reused_until_something_that_it_read_changes(
    tmp_path, input_kind, monkeypatch
):
    write_study_with_input(tmp_path, input_kind, origins=FIRST_ORIGIN)
    first = run_study(tmp_path)
    assert get_user_model_values(run_study(tmp_path), "reused") == [True]
    change_input(tmp_path, input_kind, monkeypatch)
    changed = run_study(tmp_path)
    assert get_user_model_values(changed) == pytest.approx(
        [2 * value for value in get_user_model_values(first)]
    )
    assert (first.summary()["candidates_tried"], changed.summary()["candidates_tried"]) == (1, 2)


@pytest.mark.parametrize("input_kind", INPUT_KINDS)
def test_an_approval_outlasts_a_move_but_no_change_to_what_the_model_read(
    tmp_path, input_kind, monkeypatch
):
    (directory := tmp_path / "laptop").mkdir()
    file = write_study_with_input(directory, input_kind, holdout={"from": "2024-04-15"})
    decision = towns.evaluate_holdout(file, "mine")
    directory = directory.rename(tmp_path / "server")
    monkeypatch.setenv("ANOTHER_VARIABLE", "1")
    assert is_still_approved(load_study(directory), decision)
    change_input(directory, input_kind, monkeypatch)
    assert not is_still_approved(load_study(directory), decision)
    with pytest.raises(InputError, match=r"changed: (file|path|folder|variable)"):
        towns.evaluate_holdout(directory / "study.yaml", "mine")


def test_an_approval_covers_allowed_files_that_were_not_read_but_not_the_models_output(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "may.csv").write_text("1")
    body = '(HERE / "weights/log.csv").write_text(str(day))\nreturn 1'
    model = FUNCTION | {"allow_files": "weights"}
    file = user_model.write_study(tmp_path, body, model, holdout={"from": "2024-04-15"})
    (tmp_path / "weights" / "log.csv").write_text("0")
    decision = towns.evaluate_holdout(file, "mine")
    assert list(decision.inputs) == ["file weights/may.csv"]


def test_no_record_shows_the_value_of_a_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    user_model.write_study(tmp_path, 'return len(os.environ["TOKEN"])', origins=FIRST_ORIGIN)
    result = run_backtest(tmp_path, out=tmp_path / "out", audit=False)
    assert result.inputs["mine"].keys() == {"variable TOKEN"}
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]


@pytest.mark.parametrize("code_location", ["step", "estimator", "features"])
@pytest.mark.parametrize("edited", ["mine.py", "a.txt"])
def test_an_edit_reaches_the_next_run_wherever_the_code_sits(tmp_path, code_location, edited):
    (tmp_path / "a.txt").write_text("1")
    body = 'return 1 * float((HERE / "a.txt").read_text())'
    file = user_model.write_study(
        tmp_path, body, MODELS_BY_EXTENSION_POINT[code_location], origins=FIRST_ORIGIN
    )
    first = get_user_model_values(run_study(tmp_path))
    text = (tmp_path / edited).read_text()
    (tmp_path / edited).write_text("2" if text == "1" else text.replace("return 1 *", "return 2 *"))
    assert (
        first
        != get_user_model_values(run_study(tmp_path))
        == get_user_model_values(run_backtest(file, audit=False))
    )


def test_a_forecast_that_opened_a_connection_is_never_reused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        body = f"import socket\nsocket.create_connection({server.getsockname()}).close()\nreturn 1"
        user_model.write_study(tmp_path, body, origins=FIRST_ORIGIN)
        assert run_study(tmp_path).ok
        assert run_study(tmp_path).folds["reused"].tolist() == [True, False]


def test_users_code_is_not_reused_where_the_system_does_not_tell_what_it_opened(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(seccomp, "is_supported", lambda: False)
    user_model.write_study(tmp_path, origins=FIRST_ORIGIN)
    run_study(tmp_path)
    assert run_study(tmp_path).folds["reused"].tolist() == [True, False]


def test_an_upgrade_of_any_library_or_an_edit_to_any_of_this_package_ends_reuse(
    tmp_path, monkeypatch
):
    def is_reused():
        return run_study(tmp_path).folds["reused"].any()

    monkeypatch.setattr("backtest_pipeline.runtime.environments._seen_by_this_process", set())
    (metadata_directory := tmp_path / "site-packages" / "inner-1.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: inner\nVersion: 1")
    monkeypatch.syspath_prepend(metadata_directory.parent)
    shops.write_study(tmp_path, origins=FIRST_ORIGIN)
    assert (is_reused(), is_reused()) == (False, True)
    (metadata_directory / "METADATA").write_text("Name: inner\nVersion: 2")
    assert (is_reused(), is_reused()) == (False, True)
    copy = shutil.copytree(installation._PACKAGE_DIRECTORY, tmp_path / "copy")
    monkeypatch.setattr(installation, "_PACKAGE_DIRECTORY", copy)
    monkeypatch.setattr(cache, "hash_package_source", installation.hash_package_source.__wrapped__)
    assert is_reused()
    (copy / "ingest" / "parsing" / "values.py").write_text("")
    assert not is_reused()


def test_no_cache_reuses_nothing(tmp_path):
    file = shops.write_study(tmp_path, origins=FIRST_ORIGIN)
    run_study(tmp_path)
    assert towns.invoke_cli("run", file, "--out", tmp_path / "out", "--no-cache").exit_code == 0
    assert not pd.read_parquet(tmp_path / "out" / "folds.parquet")["reused"].any()
    assert not run_study(tmp_path, cache=False).folds["reused"].any()
    assert run_study(tmp_path).folds["reused"].all()


def override_weather_source(**changes):
    sources = shops.make_settings()["sources"]
    return {"sources": sources | {"weather": sources["weather"] | changes}}


@pytest.mark.parametrize(
    "change",
    [
        {"horizon": 5},
        {"lead": 1},
        {"timezone": "Atlantic/Azores"},  # at the origin its clocks show UTC, but not before
        {"season": 1, "rank_by": "mase"},
        override_weather_source(absent={"rain": 3}),
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_of_the_studys_settings_is_not_answered_from_the_cache(tmp_path, change):
    tables = shops.make_frames()
    tables["weather"] = tables["weather"].iloc[::5]
    origins = {"at": "2024-04-01T06:00Z"}
    shops.write_study(tmp_path, tables, origins=origins)
    run_study(tmp_path)
    file = shops.write_study(tmp_path, tables, origins=origins, **change)
    again = run_study(tmp_path)
    assert not again.folds["reused"].iloc[-1]
    pd.testing.assert_frame_equal(again.forecasts, run_backtest(file, audit=False).forecasts)


def test_a_raw_function_is_run_again_when_only_later_rows_change(tmp_path):
    user_model.write_study(tmp_path, model=FUNCTION | {"raw": True}, origins=FIRST_ORIGIN)
    first, sales = get_user_model_values(run_study(tmp_path)), shops.make_frames()["sales"]
    sales.loc[sales["date"] > "2024-05-01", "sales"] *= 9
    sales.to_parquet(tmp_path / "sales.parquet")
    again = run_study(tmp_path)
    assert again.folds["reused"].tolist() == [True, False]
    assert min(get_user_model_values(again)) > 1.5 * min(first)


@pytest.mark.parametrize("relative_offset", [0.01, 0.5, 0.9])
def test_a_cached_file_with_one_bit_flipped_is_made_again(tmp_path, relative_offset):
    shops.write_study(tmp_path, origins=FIRST_ORIGIN)
    first = run_study(tmp_path)
    for file in (tmp_path / "out").rglob("*.cache"):
        content = bytearray(file.read_bytes())
        content[int(len(content) * relative_offset)] ^= 4
        file.write_bytes(content)
    again = run_study(tmp_path)
    assert not again.folds["reused"].any()
    pd.testing.assert_frame_equal(again.forecasts, first.forecasts)
