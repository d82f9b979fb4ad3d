import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.models.estimator.factory import EstimatorFactory
from backtest_pipeline.models.estimator.regressor import FittedRegressor
from backtest_pipeline_tests import shops

FUNCTION = """
import factor
def forecast(sources, origin, rows):
    means = sources["sales"].groupby("shop")["sales"].mean()
    return rows.assign(forecast=rows["shop"].map(means) * factor.FACTOR)
"""
MODELS = {
    "naive": shops.NAIVE,
    "ridge": shops.RIDGE,
    "recursive": shops.RIDGE | {"strategy": "recursive", "refit_every": 2},
    "mine": {"function": "mine:forecast"},
}


def write_study(directory, tables=None, **changes):
    directory.mkdir(exist_ok=True)
    (directory / "mine.py").write_text(FUNCTION)
    (directory / "factor.py").write_text("FACTOR = 1")
    return shops.write_study(directory, tables, **{"models": MODELS} | changes)


def get_recomputed_folds(result):
    folds = result.folds[~result.folds["reused"]]
    return set(zip(folds["model"], folds["origin"].dt.day, strict=True))


@pytest.mark.parametrize("damage", ["delete", "corrupt"])
def test_rows_unknown_at_an_origin_cannot_change_its_forecasts(tmp_path, damage):
    origin, tables = shops.ORIGINS[1], shops.make_frames()
    for name, stamp, value in (("sales", "reported", "sales"), ("weather", "issued", "rain")):
        frame = tables[name]
        future = frame[stamp] >= origin
        frame.loc[future, value] = np.resize([np.nan, -1e9, 0, 1e9], future.sum())
        newcomer = frame[future].query("shop == 'a'").assign(shop="0 new")
        tables[name] = frame[~future] if damage == "delete" else pd.concat([frame, newcomer])
    whole, damaged = (
        run_backtest(
            write_study(tmp_path / name, given, quantiles=[0.1, 0.9], features=None), audit=False
        )
        .forecasts.query("origin == @shops.ORIGINS[1]")
        .reset_index()[["model", "series", "event_time", "forecast", "q0.1", "q0.9", "scale"]]
        for name, given in (("whole", None), ("damaged", tables))
    )
    assert len(whole) == 4 * 21
    pd.testing.assert_frame_equal(whole, damaged, check_exact=True)


def test_only_what_changed_is_done_again(tmp_path):
    out, tables = tmp_path / "out", shops.make_frames()

    def run():
        stored = run_backtest(tmp_path / "study.yaml", out=out, audit=False)
        afresh = run_backtest(tmp_path / "study.yaml", audit=False)
        pd.testing.assert_frame_equal(stored.forecasts, afresh.forecasts)
        return stored

    write_study(tmp_path, tables)
    first = run()
    assert (len(get_recomputed_folds(first)), get_recomputed_folds(run())) == (12, set())

    (tmp_path / "factor.py").write_text("FACTOR = 2")
    doubled = run()
    assert get_recomputed_folds(doubled) == {("mine", 1), ("mine", 8), ("mine", 15)}
    assert doubled.forecasts["forecast"].iloc[-1] == 2 * first.forecasts["forecast"].iloc[-1]

    changed = MODELS | {"ridge": shops.RIDGE | {"params": {"alpha": 9}}}
    shops.write_study(tmp_path, tables, models=changed)
    assert get_recomputed_folds(run()) == {("ridge", 1), ("ridge", 8), ("ridge", 15)}

    late = tables["sales"].loc[[98]].assign(shop="0 new")  # 8 April, reported on the 10th
    tables["sales"] = pd.concat([tables["sales"], late])
    shops.write_study(tmp_path, tables, models=changed)
    assert get_recomputed_folds(run()) == {(model, 15) for model in MODELS}


def test_a_change_to_a_file_that_a_model_may_read_is_not_answered_from_the_store(tmp_path):
    models = {"mine": MODELS["mine"] | {"allow_files": ["factor.txt"]}}
    file, factor = write_study(tmp_path, models=models), tmp_path / "factor.txt"
    reads = f"float(open({str(factor)!r}).read())"
    (tmp_path / "mine.py").write_text(FUNCTION.replace("factor.FACTOR", reads))
    found = []
    for text in "12":
        factor.write_text(text)
        found.append(run_backtest(file, out=tmp_path / "out", audit=False).forecasts["forecast"])
    assert found[1].tolist() == (2 * found[0]).tolist()


def test_two_studies_may_each_have_a_module_of_the_same_name(tmp_path):
    files = [write_study(tmp_path / name, models={"mine": MODELS["mine"]}) for name in "ab"]
    (tmp_path / "b" / "factor.py").write_text("FACTOR = 3")
    one, other = (run_backtest(file, audit=False).forecasts["forecast"] for file in files)
    assert other.tolist() == (3 * one).tolist()


def test_a_damaged_cache_is_rebuilt_and_a_newer_format_is_refused(tmp_path):
    file, out = shops.write_study(tmp_path), tmp_path / "out"
    first = run_backtest(file, out=out)
    for cached in out.rglob("*.cache"):
        cached.write_bytes(cached.read_bytes()[:100])
    pd.testing.assert_frame_equal(run_backtest(file, out=out).forecasts, first.forecasts)
    (out / "store" / "format.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        run_backtest(file, out=out)


def test_an_origin_before_any_data_is_refused():
    with pytest.raises(
        InputError, match=r"Mon 2024-01-01 06:00 is before any data.*Wed 2024-01-03"
    ):
        run_backtest(
            shops.make_study(origins={"at": ["2024-01-01 06:00"]}), sources=shops.make_frames()
        )


def test_hindsight_flatters_the_model_and_stays_out_of_the_scores():
    study, frames = shops.make_study(), shops.make_frames()
    result = run_backtest(study, sources=frames, audit=False, hindsight=True)
    rows = result.hindsight.query("model == 'ridge'")
    mae = (rows["forecast"] - rows["actual"]).abs().groupby(rows["hindsight"]).mean()
    assert set(mae.index) == {"sales", "weather", "all"}
    assert mae["all"] < 0.7 * result.metrics().set_index("model")["mae"]["ridge"]
    assert result.summary() == run_backtest(study, sources=frames, audit=False).summary()


def test_python_needs_no_dagster(tmp_path):
    code = (
        "import sys, backtest_pipeline as b; assert b.run_backtest(sys.argv[1]).ok; "
        "assert 'dagster' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", code, shops.write_study(tmp_path)], check=True, cwd=tmp_path
    )
    assert not (tmp_path / "results").exists()


def test_each_fit_is_made_once_for_the_forecasts_the_audit_and_the_report(tmp_path, monkeypatch):
    fits, real = tmp_path / "fits", FittedRegressor.fit

    def fit(*given):
        with fits.open("a") as file:  # in a worker
            file.write("x" * isinstance(given[-1], EstimatorFactory))  # not the audit's recorder
        return real(*given)

    monkeypatch.setattr(FittedRegressor, "fit", fit)
    mondays = {"every": "Monday 06:00", "from": "2024-04-01"}

    def run(to, **changes):
        fits.write_text("")
        file = shops.write_study(tmp_path, origins=mondays | {"to": to}, **changes)
        result = run_backtest(file, out=tmp_path / "out", workers=1)
        assert result.diagnostics["folds"][-1]["importance"]["weather.rain"] > 0
        return len(fits.read_text())

    assert run("2024-04-15") == 3
    assert run("2024-04-15") == 0
    assert run("2024-04-22") == 1
    assert run("2024-04-22", cost={"under": 3, "over": 1}) == 0


def with_plans(directory, values, absent):
    tables, settings = shops.make_frames(), shops.make_settings()
    tables["plans"] = tables["weather"].iloc[:400:5, :3].assign(kind=np.resize(values, 80))
    plans = settings["sources"]["weather"] | {"path": "plans.parquet", "absent": {"kind": absent}}
    sources = settings["sources"] | {"plans": plans}
    features = settings["features"] | {"columns": ["plans.kind"]}
    return shops.write_study(directory, tables, sources=sources, features=features)


@pytest.mark.parametrize(
    ("values", "absent", "seen"),
    [(["x", "y"], 0, {"x", "y", "0"}), ([1, 2], "0", {0, 1, 2}), ([True], "no", {0, 1})],
)
def test_absent_takes_its_columns_type_in_stored_rows_and_in_the_audit(
    tmp_path, values, absent, seen
):
    file = with_plans(tmp_path, values, absent)
    run_backtest(file, out=tmp_path / "out", audit=False)
    result = run_backtest(file, out=tmp_path / "out")
    assert (result.verdict, set(result.covariates["plans.kind"])) == ("clean", seen)


def test_a_word_for_an_absent_number_is_refused(tmp_path):
    with pytest.raises(InputError, match='"kind" holds numbers, and "none" is not one'):
        run_backtest(with_plans(tmp_path, [1, 2], "none"))


def test_a_model_does_not_take_the_rows_that_another_borrowed_from_bulk_history(tmp_path):
    tables = shops.make_frames(100)
    sales = tables["sales"].drop_duplicates(["shop", "date"], keep="last")
    sales = sales[sales["date"] >= "2024-03-01"]
    tuesdays = sales["date"] + pd.to_timedelta(8 - sales["date"].dt.day_of_week, "D")
    tables["sales"] = sales.assign(reported=tuesdays.clip(lower=pd.Timestamp("2024-03-26")))
    origins = {"every": "2 weeks", "from": "2024-04-01 06:00", "to": "2024-04-02"}

    def forecasts(**others):
        study = shops.make_study(horizon=3, origins=origins, models=others | {"b": shops.RIDGE})
        result = run_backtest(study, sources=tables, out=tmp_path / str(len(others)))
        assert result.verdict == "clean"
        return result.forecasts.query("model == 'b'")["forecast"].tolist()

    assert forecasts(a=shops.RIDGE | {"training": {"window": "10 weeks"}}) == forecasts()
