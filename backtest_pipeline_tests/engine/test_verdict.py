"""One verdict for a model: wherever its code sits, however it reads, whichever origins are run."""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile

import dagster as dg
import pandas as pd
import pytest

from backtest_pipeline import definitions_for, run_backtest
from backtest_pipeline.config.loading import load_study
from backtest_pipeline.engine.audits import experiments
from backtest_pipeline.launch.approval import get_locked_holdout_start
from backtest_pipeline.run import Run
from backtest_pipeline.runtime.installation import is_installed
from backtest_pipeline.runtime.tracing import seccomp
from backtest_pipeline_tests import live_shops, shops, towns, user_model
from backtest_pipeline_tests.user_model import (
    FIRST_ORIGIN,
    FUNCTION,
    MODELS_BY_EXTENSION_POINT,
    get_user_model_values,
    run_study,
)

PEEK = 'pd.read_parquet(HERE / "sales.parquet")["sales"].mean() / 400'
READERS = {
    "duckdb": 'import duckdb\nreturn len(duckdb.read_csv(str(HERE / "{}")).fetchall())',
    "polars": 'import polars\nreturn polars.scan_csv(HERE / "{}").collect().height',
    "a shell": 'return int(subprocess.check_output("wc -l < {}", shell=True, cwd=HERE))',
}


def get_verdict(directory, **options):
    return run_backtest(directory, **options).verdicts["mine"]


@pytest.mark.parametrize("place", MODELS_BY_EXTENSION_POINT)
@pytest.mark.slow
def test_honest_code_is_clean_and_code_that_reads_the_sales_bypasses(tmp_path, place):
    user_model.write_study(tmp_path, model=MODELS_BY_EXTENSION_POINT[place], origins=FIRST_ORIGIN)
    assert get_verdict(tmp_path) == "clean"
    user_model.write_study(
        tmp_path, f"return {PEEK}", MODELS_BY_EXTENSION_POINT[place], origins=FIRST_ORIGIN
    )
    assert get_verdict(tmp_path) == "bypass"


def test_a_read_at_the_import_is_a_bypass_even_if_the_caller_imported_it_first(
    tmp_path, monkeypatch
):
    user_model.write_study(
        tmp_path, "return MEAN", top=f"MEAN = float({PEEK})", origins=FIRST_ORIGIN
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    assert __import__("mine").MEAN > 0
    assert get_verdict(tmp_path) == "bypass"
    del sys.modules["mine"]


@pytest.mark.parametrize(
    ("reader", "name"),
    [
        ("duckdb", "copy.csv"),
        ("polars", "copy.yaml"),
        ("a shell", "copy.log"),
        ("a shell", "copy.py"),
    ],
)
def test_a_copy_of_the_data_is_a_bypass_through_any_reader_and_under_any_suffix(
    tmp_path, reader, name
):
    shops.make_frames()["sales"].head(30).to_csv(tmp_path / name, index=False)
    user_model.write_study(tmp_path, READERS[reader].format(name), origins=FIRST_ORIGIN)
    result = run_backtest(tmp_path)
    assert (result.verdicts["mine"], result.failed_folds) == ("bypass", [])
    assert any(name in check.message for check in result.checks if check.name == "no_leakage")


def test_a_table_in_a_duckdb_file_is_a_bypass(tmp_path):
    make = "import duckdb; duckdb.connect('a.db').sql('create table t as from sales.parquet')"
    body = 'import duckdb\nreturn len(duckdb.connect(str(HERE / "a.db")).sql("from t").fetchall())'
    user_model.write_study(tmp_path, body, origins=FIRST_ORIGIN)
    subprocess.run([sys.executable, "-c", make], cwd=tmp_path, check=True)
    assert get_verdict(tmp_path) == "bypass"


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
@pytest.mark.slow
def test_a_copy_of_the_data_in_shared_memory_is_a_bypass_and_joblibs_arrays_are_not(tmp_path):
    body = """
        import joblib, numpy
        sums = [joblib.delayed(numpy.sum)(numpy.ones(999))] * 2
        return joblib.Parallel(2, max_nbytes=9, temp_folder="/dev/shm")(sums)[0]
    """
    # A run imports Polars by way of statsmodels, and Polars sets a variable that joblib would see.
    import polars  # noqa: F401

    user_model.write_study(tmp_path, body, origins=FIRST_ORIGIN)
    assert [get_user_model_values(run_study(tmp_path), "reused") for _ in range(2)] == [
        [False],
        [True],
    ]
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as copy:
        shops.make_frames()["sales"].to_parquet(copy.name)
        user_model.write_study(
            tmp_path, f"return len(pd.read_parquet({copy.name!r}))", origins=FIRST_ORIGIN
        )
        assert get_verdict(tmp_path) == "bypass"


def test_a_table_among_the_systems_files_is_the_users():
    tables = ["/etc/shop/sales.csv", "/usr/share/shop/sales.parquet", "/var/cache/sales.csv.gz"]
    others = ["/etc/hosts", "/usr/share/zoneinfo/UTC", "/usr/lib/python3/dist-packages/a/iris.csv"]
    assert list(filter(is_installed, tables + others)) == others


@pytest.mark.parametrize(
    ("platform", "path"),
    [("win32", "/dev/shop/model.py"), ("darwin", "/System/Volumes/Data/mnt/shop/model.py")],
)
def test_a_project_is_not_a_system_directory_on_other_platforms(monkeypatch, platform, path):
    with monkeypatch.context() as patch:
        patch.setenv("SYSTEMROOT", "/Windows")
        patch.setattr("sys.platform", platform)
        namespace = runpy.run_path(is_installed.__code__.co_filename)
    assert not namespace["is_installed"](path)


def test_a_source_is_a_bypass_under_another_name_and_in_an_allowed_folder(tmp_path):
    body = 'return len((HERE / "weights/w.toml").read_bytes())'
    user_model.write_study(
        tmp_path, body, FUNCTION | {"allow_files": "weights"}, origins=FIRST_ORIGIN
    )
    (tmp_path / "weights").mkdir()
    shutil.copy(tmp_path / "sales.parquet", tmp_path / "weights" / "w.toml")
    assert get_verdict(tmp_path) == "clean"
    (tmp_path / "weights" / "w.toml").unlink()
    os.link(tmp_path / "sales.parquet", tmp_path / "weights" / "w.toml")
    assert get_verdict(tmp_path) == "bypass"


def test_pythons_own_reads_are_still_seen_where_the_system_does_not_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(seccomp, "is_supported", lambda: False)
    user_model.write_study(tmp_path, f"return {PEEK}", origins=FIRST_ORIGIN)
    assert get_verdict(tmp_path) == "bypass"


def test_another_program_that_reads_the_data_meanwhile_is_not_the_model(tmp_path):
    user_model.write_study(tmp_path, "time.sleep(0.05)\nreturn 1", origins=FIRST_ORIGIN)
    loop = "import time\nfor _ in range(9000): open('sales.parquet', 'rb').read(); time.sleep(0.01)"
    with subprocess.Popen([sys.executable, "-c", loop], cwd=tmp_path) as backup:
        try:
            assert get_verdict(tmp_path) == "clean"
        finally:
            backup.kill()


def test_the_real_run_keeps_its_files_and_the_probes_leave_none(tmp_path):
    body = """
        import polars
        polars.DataFrame({"day": [day]}).write_parquet(HERE / "scratch.parquet")
        time.sleep(0.1)
        (HERE / f"run-{os.getpid()}").touch()
        return polars.read_parquet(HERE / "scratch.parquet")["day"][0] / day
    """
    user_model.write_study(tmp_path, body)
    result = run_backtest(tmp_path, workers=2)
    assert (result.verdict, len(list(tmp_path.glob("run-*")))) == ("clean", 3)
    assert pd.read_parquet(tmp_path / "scratch.parquet")["day"].tolist() == [15]
    user_model.write_study(tmp_path)
    assert get_user_model_values(result) == get_user_model_values(
        run_backtest(tmp_path, audit=False)
    )


@pytest.mark.parametrize("day", [1, 15])
def test_a_read_at_one_origin_fails_every_partition_even_alone(tmp_path, day):
    file = user_model.write_study(tmp_path, f"return {PEEK} if day == {day} else 1")
    defs = definitions_for([(file, tmp_path / "out")])
    selection = [dg.AssetKey(["shops", name]) for name in ("forecasts", "scores")]
    done = dg.materialize(
        defs.assets, selection=selection, resources=defs.resources, partition_key="2024-04-08T0600"
    )
    assert [c.check_name for c in done.get_asset_check_evaluations() if not c.passed] == [
        "no_leakage"
    ]
    scores = done.get_asset_materialization_events()[-1].materialization.metadata
    assert [name for name in scores if "mae" in name] == ["naive: mae"]
    assert get_user_model_values(run_study(tmp_path, audit=True), "verdict") == ["bypass"] * 3


def test_a_verdict_from_the_cache_is_the_same(tmp_path):
    user_model.write_study(tmp_path, f"return {PEEK} if day == 8 else 1")
    assert run_study(tmp_path).verdict == "unaudited"
    results = [run_study(tmp_path, audit=True) for _ in range(2)]
    assert [(r.verdict, get_user_model_values(r, "reused")) for r in results] == [
        ("bypass", [True] * 3)
    ] * 2


@pytest.mark.slow
def test_a_tuned_model_answers_for_each_candidate(tmp_path):
    (tmp_path / "tried.py").write_text(
        "import mine\ndef forecast(s, o, rows, peek):\n    peek and mine.factor()\n"
        "    return rows.assign(forecast=s['sales']['sales'].mean() + 999 * peek)"
    )
    model = {"function": "tried:forecast", "grid": {"params": {"peek": [0, 1]}}, "tune": True}
    user_model.write_study(tmp_path, f"return {PEEK}", model, origins=FIRST_ORIGIN)
    verdicts = run_backtest(tmp_path).verdicts
    assert [verdicts[f"mine{name}"] for name in ("", ":peek=0", ":peek=1")] == [
        "bypass",
        "clean",
        "bypass",
    ]


def test_the_holdout_heeds_a_fault_at_the_first_origin(tmp_path):
    settings = {"holdout": {"from": "2024-04-15"}, "gates": {"metric": "wape", "at_most": 9}}
    file = user_model.write_study(tmp_path, f"return {PEEK} if day == 1 else 1", **settings)
    decision = towns.evaluate_holdout(file, "mine")
    assert (decision.decision, decision.verdict) == ("keep_baseline", "bypass")
    assert get_locked_holdout_start(load_study(file)) is None


def test_forecasts_that_leaked_before_the_first_origin_calibrate_no_interval(tmp_path):
    body = f"return {PEEK} if day == 18 else 1"  # 18 March is forecast only to calibrate
    file = user_model.write_study(tmp_path, body, quantiles=[0.1, 0.9], origins=live_shops.LIVE)
    live_shops.approve_model(file, "mine")
    (made,) = live_shops.issue_forecast(file, "2024-04-08 06:01")
    assert made.models == {"naive": 3}
    with live_shops.travel_to("2024-04-08 06:02"):
        assert get_user_model_values(run_study(tmp_path, audit=True), "q0.1") == []


@pytest.mark.slow
def test_a_baseline_that_bypasses_fills_no_row_and_is_not_issued(tmp_path):
    models = {"mine": FUNCTION, "broken": {"function": "mine:step"}}
    file = user_model.write_study(
        tmp_path, f"return {PEEK}", models=models, origins=live_shops.LIVE
    )
    (made,) = live_shops.issue_forecast(file, "2024-04-01 06:01")
    assert "mine" not in made.models
    with live_shops.travel_to("2024-04-01 06:02"):
        filled = run_backtest(file).forecasts
    assert (
        filled["forecast"].tolist()
        == live_shops.read_issued_forecast(tmp_path, made.key)["forecast"].tolist()
    )


@pytest.mark.slow
def test_code_that_is_constant_at_the_first_origin_is_audited_at_another(tmp_path):
    user_model.write_study(tmp_path, "return day != 1")
    assert get_verdict(tmp_path) == "clean"


def test_code_that_holds_the_future_is_probed_at_every_origin(tmp_path):
    top = "from backtest_pipeline_tests import shops\nALL = shops.make_frames()['sales']"
    user_model.write_study(tmp_path, 'return ALL["sales"].mean() if day == 15 else 1', top=top)
    assert get_verdict(tmp_path) == "bypass"


def test_code_that_only_the_audit_cannot_run_is_not_clean(tmp_path):
    body = 'assert sys.stdout.name != os.devnull, "no"\nreturn 1'
    user_model.write_study(tmp_path, body, user_model.ESTIMATOR, origins=FIRST_ORIGIN)
    result = run_backtest(tmp_path)
    assert (result.verdicts["mine"], result.failed_folds, result.ok) == ("inconclusive", [], False)


def test_a_crash_of_the_audit_itself_is_not_clean_and_is_not_cached(tmp_path, monkeypatch):
    shops.write_study(tmp_path, origins=FIRST_ORIGIN)
    with monkeypatch.context() as broken:
        broken.setattr(experiments, "run_audit", lambda *_: 1 / 0)
        assert set(run_study(tmp_path, audit=True).verdicts.values()) == {"inconclusive"}
    assert run_study(tmp_path, audit=True).verdict == "clean"


def test_a_fold_leads_to_no_later_one(tmp_path):
    fold = (
        Run(load_study(shops.write_study(tmp_path)), None)
        .load_sources()
        .folds.get_fold(shops.ORIGINS[1])
    )
    assert (
        fold.get_earlier_fold(shops.ORIGINS[0]).snapshot.labels.periods.max()
        < fold.snapshot.period - 7
    )
    with pytest.raises(ValueError, match="after the origin"):
        fold.get_earlier_fold(shops.ORIGINS[2])
    assert not hasattr(fold, "archive") and not hasattr(fold.snapshot, "archive")


def test_production_fits_where_the_backtest_does_whatever_other_models_need(tmp_path):
    models = {
        "naive": shops.NAIVE,
        "ridge": shops.RIDGE | {"refit_every": 2},
        "picky": shops.RIDGE | {"training": {"min": "14 weeks"}},  # which skips the first origin
    }
    live_shops.approve_model(file := live_shops.write_study(tmp_path, models=models), "ridge")
    (made,) = live_shops.issue_forecast(file, "2024-04-15 06:01")
    with live_shops.travel_to("2024-04-15 06:02"):
        rows = run_backtest(file, audit=False).forecasts.query("model == 'ridge'").tail(21)
    assert (
        live_shops.read_issued_forecast(tmp_path, made.key)["forecast"].tolist()
        == rows["forecast"].tolist()
    )
