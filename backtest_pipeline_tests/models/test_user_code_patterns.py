"""Caching, auditing and approval with common code patterns and project layouts."""

import shutil
import sys
import threading
import time

import pytest

from backtest_pipeline import load_study
from backtest_pipeline.config.code.importing import resolve_reference
from backtest_pipeline.launch.approval import is_still_approved
from backtest_pipeline.runtime.workers.pool import map_in_workers
from backtest_pipeline_tests import towns, user_model
from backtest_pipeline_tests.user_model import FIRST_ORIGIN, get_user_model_values, run_study


def test_counting_the_cores_as_lightgbm_does_ties_reuse_to_no_variable(tmp_path, monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context.physical_cores_cache", None)
    body = "import joblib\nreturn joblib.cpu_count(only_physical_cores=True)"
    user_model.write_study(tmp_path, body, origins=FIRST_ORIGIN)
    run_study(tmp_path)
    monkeypatch.setenv("SSH_TTY", "another terminal")
    assert get_user_model_values(run_study(tmp_path), "reused") == [True]


def test_a_probe_restores_a_directory_that_it_cleared_or_moved(tmp_path):
    top = """
    import shutil
    shutil.rmtree(HERE / "plots", ignore_errors=True)
    (HERE / "plots").mkdir()
    shutil.rmtree(HERE / "old", ignore_errors=True)
    (HERE / "new").rename(HERE / "old")
    (HERE / "new").mkdir()
    (HERE / "new/a.txt").write_text("probe")
    """
    files = {"plots/may/a.txt": "1", "old/a.txt": "2", "new/a.txt": "3"}
    user_model.write_study(tmp_path, top=top, origins=FIRST_ORIGIN)
    (tmp_path / "new").mkdir()
    run_study(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_user_model_values(run_study(tmp_path), "reused") == [True]
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_compiled_code_and_libraries_own_files_are_no_data_wherever_they_are_kept(tmp_path):
    caches = ["mine.cpython-311.pyc", "mine.f-3.py311.1.nbc", "fontlist-v390.json", "openssl.cnf"]
    for name in caches:
        (tmp_path / name).write_bytes(bytes(range(256)))
    body = f"return sum(len((HERE / name).read_bytes()) for name in {caches})"
    user_model.write_study(tmp_path, body, origins=FIRST_ORIGIN)
    result = run_study(tmp_path, audit=True)
    assert (result.verdicts["mine"], result.inputs["mine"]) == ("clean", {})


def test_a_folder_named_like_a_librarys_is_still_watched(tmp_path):
    (directory := tmp_path / "data-packages/matplotlib").mkdir(parents=True)
    (directory / "a.txt").write_text("1")
    user_model.write_study(
        directory, 'return float((HERE / "a.txt").read_text())', origins=FIRST_ORIGIN
    )
    assert list(run_study(directory).inputs["mine"]) == ["file a.txt"]


def write_project(directory, **changes):
    """Write a study that reads a file in its parent directory."""
    (directory / "study").mkdir(parents=True)
    (directory / "uplift.txt").write_text("1")
    body = 'return float((HERE.parent / "uplift.txt").read_text())'
    return user_model.write_study(directory / "study", body, **changes)


def test_a_copy_of_a_project_is_not_answered_from_the_originals_files(tmp_path):
    first = get_user_model_values(
        run_study(write_project(tmp_path / "a", origins=FIRST_ORIGIN).parent)
    )
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (copy / "uplift.txt").write_text("2")
    assert get_user_model_values(run_study(copy / "study")) == pytest.approx(
        [2 * value for value in first]
    )


def test_an_approval_follows_the_whole_project_to_another_checkout(tmp_path):
    file = write_project(tmp_path / "laptop", holdout={"from": "2024-04-15"})
    (tmp_path / "laptop/.git").mkdir()
    decision = towns.evaluate_holdout(file, "mine")
    server = shutil.copytree(tmp_path / "laptop", tmp_path / "server")
    (server / "uplift.txt").write_text("2")
    assert not is_still_approved(load_study(server / "study"), decision)
    (server / "uplift.txt").write_text("1")
    shutil.rmtree(tmp_path / "laptop")
    assert is_still_approved(load_study(server / "study"), decision)


def test_a_worker_does_not_inherit_an_import_that_another_thread_is_making(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.5)\nANSWER = 1")
    study = load_study(user_model.write_study(tmp_path))
    other = threading.Thread(target=resolve_reference, args=(study, "slow_to_import.ANSWER"))
    other.start()
    while other.is_alive() and "slow_to_import" not in sys.modules:
        time.sleep(0.01)
    answers = list(map_in_workers(lambda m: __import__(m).ANSWER, ["slow_to_import"], lambda _: 5))
    other.join()
    del sys.modules["slow_to_import"]
    assert answers == [1]


def test_a_variable_in_a_template_is_the_models_own(tmp_path, monkeypatch):
    monkeypatch.setenv("UPLIFT", "1")
    user_model.write_study(
        tmp_path, 'return float(os.path.expandvars("$UPLIFT"))', origins=FIRST_ORIGIN
    )
    assert list(run_study(tmp_path).inputs["mine"]) == ["variable UPLIFT"]
