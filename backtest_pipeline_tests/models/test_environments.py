"""A `function` model with `python:`, in an environment that has only pandas and pyarrow."""

import shutil
import subprocess
from functools import partial

import pandas as pd
import pytest

from backtest_pipeline import InputError, backtest, load_study, run_backtest
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.run import Run
from backtest_pipeline.runtime.tracing import seccomp
from backtest_pipeline_tests import live_shops, shops, user_model
from backtest_pipeline_tests.api.tables import FAST_OPTIONS, build_sales, forecast_known_mean
from backtest_pipeline_tests.environments import create_linked_environment, install_environment
from backtest_pipeline_tests.user_model import FIRST_ORIGIN, get_user_model_values, run_study

MODEL = user_model.FUNCTION | {"python": "env"}
write_study = partial(user_model.write_study, model=MODEL, origins=FIRST_ORIGIN)

RECORD_ARGUMENTS = """
import sys
def forecast(sources, origin, rows, scale, aggregate):
    print("running in", sys.prefix)
    with open(f"{sys.prefix == ENVIRONMENT}.txt", "w") as log:
        for frame in (*sources.values(), rows):
            print(frame.dtypes, frame.index, frame.to_csv(), repr(origin), file=log)
    level = rows["shop"].map(sources["sales"].groupby("shop")["sales"].agg(aggregate)) * scale
    output = rows.assign(forecast=level, **{"q0.1": level - 1, "q0.9": level + 2}, model=object())
    return output.set_index(["shop", "date"])
"""


@pytest.fixture(autouse=True)
def site_packages(tmp_path):
    return create_linked_environment(tmp_path / "env")


def write_module(directory, code, **models):
    (directory / "mine.py").write_text(code)
    return shops.write_study(
        directory, models={"naive": shops.NAIVE, **models}, origins=FIRST_ORIGIN
    )


def test_arguments_forecasts_and_quantiles_equal_those_in_process(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    environment = str(tmp_path / "env")
    (tmp_path / "mine.py").write_text(f"ENVIRONMENT = {environment!r}{RECORD_ARGUMENTS}")
    options = {"params": {"aggregate": {"import": "statistics.median"}}}
    options["grid"] = {"params": {"scale": [2]}}
    models = {"inside": user_model.FUNCTION | options, "outside": MODEL | options}
    monkeypatch.setattr(
        "backtest_pipeline.engine.plan.Plan.warm_up_origins", []
    )  # eight folds fewer
    study = shops.write_study(
        tmp_path, models={"naive": shops.NAIVE} | models, origins=FIRST_ORIGIN, quantiles=[0.1, 0.9]
    )

    result = run_backtest(study, audit=False)

    assert result.folds["error"].isna().all()
    forecasts = result.forecasts.set_index("model")[["forecast", "q0.1", "q0.9"]]
    inside, outside = (forecasts.loc[f"{name}:scale=2"].to_numpy() for name in models)
    assert outside.tolist() == inside.tolist()
    assert outside[:, 2] - outside[:, 1] == pytest.approx(3)
    assert (tmp_path / "True.txt").read_text() == (tmp_path / "False.txt").read_text()
    assert f"running in {environment}" in capfd.readouterr().out


def test_a_nixtla_layout_function_is_clean_without_this_packages_dependencies(tmp_path):
    code = """
import importlib.util
from backtest_pipeline import nixtla_layout
assert not importlib.util.find_spec("pydantic")
@nixtla_layout(per_series=True, covariates="weather.rain")
def forecast(df, future, freq):
    assert freq == "D"
    return future.assign(forecast=df["y"].mean() + future["weather.rain"])
"""
    result = run_backtest(write_module(tmp_path, code, mine=MODEL))
    assert result.verdicts["mine"] == "clean"
    assert not result.forecasts["fallback"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "top", "body", "verdict"),
    [
        ({"raw": True}, "", "return 1", "leak"),
        ({}, "ALL = pd.read_parquet(HERE / 'sales.parquet')", "return 1", "bypass"),
        ({}, "", "return pd.read_csv(HERE / 'w.csv').w[0]", "bypass"),
        ({"allow_files": "w.csv"}, "", "return pd.read_csv(HERE / 'w.csv').w[0]", "clean"),
    ],
    ids=["raw", "source read at import", "other data", "allowed data"],
)
def test_verdict_follows_what_the_function_reads(tmp_path, options, top, body, verdict):
    (tmp_path / "w.csv").write_text("w\n2\n")
    study = write_study(tmp_path, body, model=MODEL | options, top=top)
    assert run_backtest(study).verdicts["mine"] == verdict


@pytest.mark.slow
def test_a_global_table_with_future_values_is_a_bypass(tmp_path):
    final = shops.make_frames()["sales"].drop_duplicates(["shop", "date"], keep="last")
    columns = final[["date", "sales"]].astype({"date": str}).to_dict("list")
    (tmp_path / "env" / "lib" / "table.json").write_text(pd.DataFrame(columns).to_json())
    top = "HELD = pd.read_json(Path(sys.prefix, 'lib', 'table.json'))"

    result = run_backtest(write_study(tmp_path, "return HELD['sales'].mean()", top=top))

    assert result.verdicts["mine"] == "bypass"
    assert any("loaded before the call (HELD)" in check.message for check in result.checks)


@pytest.mark.parametrize("uses_seccomp", [True, False])
def test_the_access_log_has_the_reads_of_the_function_and_not_of_its_interpreter(
    tmp_path, monkeypatch, uses_seccomp
):
    if not uses_seccomp:
        monkeypatch.setattr(seccomp, "is_supported", lambda: False)
    top = "ALL = pd.read_parquet(HERE / 'sales.parquet')"
    study = load_study(write_study(tmp_path, "return int(os.getenv('UP', 1))", top=top))
    predictions = Run(study, None).load_sources().predictions

    predictions.compute_predictions([key := ("mine", shops.ORIGINS[0])])

    access_log = predictions.access_logs[key]
    assert access_log.data_files == {"sales.parquet"}
    assert access_log.model_inputs == {"file mine.py", "file sales.parquet", "variable UP"}
    assert not {"variable *", "working folder"} & access_log.inputs.keys()


@pytest.mark.slow
def test_the_cache_depends_on_libraries_and_on_files_and_variables_that_are_read(
    tmp_path, site_packages, monkeypatch
):
    def is_reused():
        return get_user_model_values(run_study(tmp_path), "reused") == [True]

    (metadata := site_packages / "inner-1.dist-info" / "METADATA").parent.mkdir()
    metadata.write_text("Name: inner\nVersion: 1")
    (tmp_path / "factor.txt").write_text("2")
    write_study(tmp_path, "return int((HERE / 'factor.txt').read_text()) * int(os.getenv('UP', 1))")
    assert not is_reused()
    monkeypatch.setenv("UNRELATED", "1")
    monkeypatch.chdir(tmp_path)
    assert is_reused()
    monkeypatch.setenv("UP", "3")
    assert not is_reused()
    (tmp_path / "factor.txt").write_text("4")
    assert not is_reused()
    metadata.write_text("Name: inner\nVersion: 2")
    assert not is_reused()


def test_identity_depends_on_the_code_and_not_on_the_environments_path(tmp_path):
    def get_digest(python, body="return 1"):
        top = "def unused():\n    import prophet"
        study = write_study(tmp_path, body, model=MODEL | {"python": python}, top=top)
        return build_identity(load_study(study), "mine").digest

    digest = get_digest("env")
    (tmp_path / "env" / "bin" / "activate_this.py").touch()
    (tmp_path / "env").rename(tmp_path / "prophet")
    assert get_digest("prophet") == digest
    assert get_digest("prophet", "return 2") != digest


@pytest.mark.slow
def test_an_editable_module_is_an_input_and_an_approval_survives_a_move(tmp_path, site_packages):
    (editable := tmp_path / "project").mkdir()
    (editable / "uplift.py").write_text("FACTOR = 1")
    (site_packages / "project.pth").write_text(str(editable))
    study = write_study(tmp_path, "return uplift.FACTOR", top="import uplift")
    assert get_user_model_values(run_study(tmp_path), "reused") == [False]
    assert get_user_model_values(run_study(tmp_path), "reused") == [True]
    (editable / "uplift.py").write_text("FACTOR = 1.01")
    assert get_user_model_values(run_study(tmp_path), "reused") == [False]

    write_study(tmp_path, origins=live_shops.LIVE)
    live_shops.approve_model(study, "mine")
    (tmp_path / "env").rename(tmp_path / "moved")
    write_study(tmp_path, model=MODEL | {"python": "moved"}, origins=live_shops.LIVE)
    live_shops.issue_forecast(study, "2024-04-01 07:00")
    (issued,) = (tmp_path / "out" / "issued").glob("2024-04-01*.parquet")
    assert set(pd.read_parquet(issued)["model"]) == {"mine"}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return {}['key']", r"KeyError: 'key' \(.*mine.py, line 8\)"),
        ("os._exit(3)", "exited with status 3"),
        pytest.param("time.sleep(60)", "5 seconds", marks=pytest.mark.slow),
    ],
    ids=["exception", "exit", "timeout"],
)
def test_a_failure_fails_only_its_fold(tmp_path, body, expected):
    timeout = {"timeout": "5 seconds"} if "sleep" in body else {}
    result = run_backtest(write_study(tmp_path, body, model=MODEL | timeout), audit=False)
    assert pd.Series(get_user_model_values(result, "error")).str.contains(expected).tolist() == [
        True
    ]
    assert all(get_user_model_values(result, "fallback"))


def test_a_warning_shows_the_users_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def forecast(sources, origin):\n    return 1 / 0")
    models = {"mine": MODEL | {"python": tmp_path / "env"}}
    with pytest.warns(UserWarning, match=r'mine.py", line 2, in forecast\n +return 1 / 0'):
        backtest(build_sales(), models=models, audit=False, **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("python", "top", "key", "expected"),
    [
        ("absent", "", "python", "no Python interpreter at"),
        ("sales.parquet", "", "python", "no Python interpreter at"),
        ("no_arrow", "", "python", "has no pyarrow.*pip install pyarrow"),
        ("env/bin/python", "import sklearn", "function", "No module named 'sklearn'"),
        ("env/Scripts/python.exe", "os._exit(3)", "function", "exited with status 3"),
    ],
)
def test_an_unusable_environment_is_refused_with_its_line(tmp_path, python, top, key, expected):
    create_linked_environment(tmp_path / "no_arrow", exclude=["pyarrow"])
    study = write_study(tmp_path, model=MODEL | {"python": python}, top=top)
    keys = [line.strip().partition(":")[0] for line in study.read_text().splitlines()]
    with pytest.raises(InputError, match=f"^study.yaml, line {keys.index(key) + 1}: .*{expected}"):
        run_backtest(study)


def test_a_function_object_is_refused(tmp_path):
    models = {"mine": {"function": forecast_known_mean, "python": tmp_path / "env"}}
    with pytest.raises(InputError, match="cannot receive the object"):
        backtest(build_sales(), models=models, **FAST_OPTIONS)


@pytest.mark.slow
def test_a_dask_worker_runs_the_environment(tmp_path):
    from distributed import LocalCluster

    study = write_study(tmp_path)
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        remote = run_backtest(study, dask=cluster.scheduler_address)
    assert remote.verdicts["mine"] == "clean"
    assert get_user_model_values(remote) == get_user_model_values(run_backtest(study, audit=False))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.10", "3.15"])
def test_the_oldest_and_newest_python_pass_the_audit(tmp_path, version, monkeypatch):
    monkeypatch.setenv("PYENV_VERSION", version)
    interpreter = shutil.which(f"python{version}")
    if not interpreter or subprocess.run([interpreter, "-c", ""], capture_output=True).returncode:
        pytest.skip(f"python{version} is not on PATH")
    install_environment(tmp_path / "other", interpreter, "pandas", "pyarrow")
    top = "from backtest_pipeline import nixtla_layout\nWEIGHTS = pd.Series([1.0], [HERE])"
    models = {"naive": shops.NAIVE, "inside": user_model.FUNCTION}
    models["mine"] = MODEL | {"python": "other"}

    result = run_backtest(write_study(tmp_path, "return WEIGHTS.iloc[0]", top=top, models=models))

    assert result.verdicts["mine"] == "clean"
    assert get_user_model_values(result) == pytest.approx(
        result.forecasts.query("model == 'inside'")["forecast"]
    )


@pytest.mark.slow
def test_the_backup_of_an_overwritten_file_is_not_a_read_without_seccomp(tmp_path, monkeypatch):
    monkeypatch.setattr(seccomp, "is_supported", lambda: False)
    (tmp_path / "log.csv").write_text("count")
    study = write_study(tmp_path, "(HERE / 'log.csv').write_text('count')\nreturn 1")
    assert run_backtest(study).verdicts["mine"] == "clean"
