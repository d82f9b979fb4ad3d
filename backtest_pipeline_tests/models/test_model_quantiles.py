from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.models.intervals.quantiles import interpolate_quantiles
from backtest_pipeline_tests import shops, user_model

LEVELS = [0.05, 0.1, 0.25, 0.5, 0.9]
COLUMNS = [f"q{level}" for level in LEVELS]


def run_function_returning(directory, returned, model=None, quantiles=LEVELS, audit=False):
    code = f"def forecast(sources, origin, rows):\n    return rows.assign(**{returned})"
    (directory / "mine.py").write_text(code)
    models = {"mine": user_model.FUNCTION | (model or {})}
    settings = {
        "quantiles": quantiles,
        "origins": user_model.FIRST_ORIGIN,
        "training": {"window": "3 weeks"},
    }
    return run_backtest(shops.write_study(directory, models=models, **settings), audit=audit)


def test_levels_between_and_beyond_a_normals_own_quantiles_are_the_normals():
    normal = NormalDist(100, 10)
    native = {level: np.array([normal.inv_cdf(level)]) for level in (0.1, 0.9)}
    levels = [0.01, 0.3, 0.5, 0.975]
    (actual,) = interpolate_quantiles(native, np.array([100.0]), levels, 0)
    assert actual.tolist() == pytest.approx([normal.inv_cdf(level) for level in levels])


def test_quantiles_never_cross_whatever_is_given_or_missing():
    rng = np.random.default_rng(0)
    native_values = np.where(rng.random((4, 500)) < 0.3, np.nan, rng.normal(5, 5, (4, 500)))
    native = dict(zip([0.2, 0.4, 0.5, 0.8], native_values, strict=True))
    table = interpolate_quantiles(
        native, rng.normal(5, 5, 500), [0.01, 0.2, 0.3, 0.5, 0.6, 0.99], 0
    )
    assert not (np.diff(table, axis=1) < 0).any()
    assert np.isfinite(table[np.isfinite(native_values[0] + native_values[3])]).all()
    assert np.nanmin(table[~(native_values < 0).any(axis=0)]) == 0


def test_a_function_keeps_its_quantiles_and_the_others_are_filled(tmp_path):
    rows = run_function_returning(tmp_path, {"forecast": 200, "q0.1": 150, "q0.9": 260}).forecasts
    (actual,) = rows[COLUMNS].drop_duplicates().values.tolist()
    assert actual == pytest.approx([135.8, 150, 173.7, 200, 260], abs=0.1)


def test_a_side_without_any_quantile_takes_its_width_from_past_errors(tmp_path):
    rows = run_function_returning(tmp_path, {"forecast": 200, "q0.9": 210}).forecasts
    assert (rows["q0.9"] == 210).all() and (rows["q0.5"] == 200).all()
    assert (np.diff(rows[COLUMNS], axis=1) >= 0).all() and (rows["q0.1"] < 190).all()


def test_conformal_intervals_replace_a_functions_own_on_request(tmp_path):
    native = {"forecast": 200, "q0.1": 199, "q0.9": 201}
    replaced = run_function_returning(tmp_path, native, {"intervals": "conformal"}).forecasts
    pd.testing.assert_frame_equal(
        replaced, run_function_returning(tmp_path, {"forecast": 200}).forecasts
    )


def test_point_median_takes_a_models_own_median_in_a_study_without_quantiles(tmp_path):
    rows = run_function_returning(
        tmp_path, {"forecast": 200, "q0.5": 180}, {"point": "median"}, []
    ).forecasts
    assert set(rows["forecast"]) == {180} and "q0.5" not in rows


def test_point_median_of_a_model_without_quantiles_is_its_conformal_median():
    def forecast_naive(point, quantiles):
        frame = shops.make_counting_series(pd.date_range("2024-01-01", periods=120))
        models = {"naive": {"seasonal_naive": 7, "point": point}}
        study = shops.make_single_source_study(
            "1 day", ["2024-04-01 06:00"], 7, models=models, quantiles=quantiles
        )
        return run_backtest(study, sources={"y": frame}, audit=False).forecasts

    mean_rows = forecast_naive("mean", [0.5])
    assert (mean_rows["q0.5"] != mean_rows["forecast"]).all()
    assert forecast_naive("median", [])["forecast"].tolist() == mean_rows["q0.5"].tolist()


def test_the_audit_finds_a_leak_that_moves_only_a_quantile(tmp_path):
    known = "sources['sales'].query('reported < @origin')['sales'].mean()"
    returned = f"{{'forecast': {known}, 'q0.9': 9 * sources['sales']['sales'].mean()}}"
    assert (
        run_function_returning(tmp_path, returned, {"raw": True}, [], audit=True).verdict == "leak"
    )


def test_an_unknown_kind_of_interval_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line \d+.*conformal"):
        load_study(shops.write_study(tmp_path, models={"a": shops.NAIVE | {"intervals": "wide"}}))
