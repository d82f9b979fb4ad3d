import sys

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.diagnostics.weaknesses import find_bias_runs
from backtest_pipeline.evaluation.slicing.scored_rows import compute_metrics
from backtest_pipeline_tests.synthetic_results import make_result

GROUPS = {"critical": ["city 0", "city 1"], "north": ["city 1", "city 2", "city 3"]}


def compute_wape(rows):
    return (rows["forecast"] - rows["actual"]).abs().sum() / rows["actual"].abs().sum()


def count_rows_where(result, **where):
    return result.metrics(where=where | {"model": "naive"})["rows"].sum()


@pytest.mark.parametrize("by", ["horizon", "series", "origin", "holiday", ["series", "horizon"]])
def test_slices_equal_a_loop_over_the_rows_in_any_order(by):
    result = make_result(origins=4)
    keys = ["model", *np.atleast_1d(by)]
    shuffled = result.forecasts.sample(frac=1, random_state=0)
    table = compute_metrics(shuffled, result.study, by).set_index(keys)
    expected = {
        key: (len(rows), compute_wape(rows)) for key, rows in result.forecasts.groupby(keys)
    }
    assert len(table) == len(expected)
    for key, expected_values in expected.items():
        assert tuple(table.loc[key, ["rows", "wape"]]) == pytest.approx(expected_values)


def test_table_has_plain_columns_in_the_order_asked_for():
    table = make_result(quantiles=[]).metrics(["horizon", "model"])
    assert list(table.columns[:4]) == ["horizon", "model", "rows", "mae"]
    assert table["model"].tolist()[:2] == ["naive", "boosted"]
    assert (table["model"].dtype, table["horizon"].dtype) == ("str", "int64")
    assert "coverage" not in table


def test_row_that_one_model_lacks_is_scored_for_none():
    result = make_result()
    forecasts = result.forecasts
    is_dropped = (forecasts["series"] == "city 5") & (forecasts["model"] == "boosted")
    table = compute_metrics(forecasts[~is_dropped], result.study)
    kept = forecasts[(forecasts["series"] != "city 5") & (forecasts["model"] == "naive")]
    assert table["rows"].tolist() == [len(kept)] * 2
    assert table["wape"][0] == pytest.approx(compute_wape(kept))


def test_series_in_two_groups_counts_in_both():
    result = make_result(groups=GROUPS)
    table = result.metrics("group", {"horizon": 7}).set_index(["model", "group"])
    for group, series in GROUPS.items():
        rows = result.forecasts.query(f"model == 'boosted' and horizon == 7 and series in {series}")
        assert table.at[("boosted", group), "wape"] == pytest.approx(compute_wape(rows))
    by_series = result.metrics("series", {"group": "critical", "model": "naive"})
    assert by_series["series"].tolist() == GROUPS["critical"]


def test_where_takes_values_as_typed_on_the_command_line():
    result = make_result()
    assert count_rows_where(result, horizon=["6", 7]) == 2 * 6 * 12
    assert (
        count_rows_where(result, holiday="true") == count_rows_where(result, holiday=True) == 3 * 6
    )
    assert count_rows_where(result, origin="2025-01-13 06:00") == 6 * 7
    assert result.metrics(where={"horizon": 99}).empty


def test_equal_weight_is_the_mean_of_each_series_own_figure():
    result = make_result()
    rows = result.forecasts.query("model == 'naive'")
    expected = np.mean([compute_wape(series_rows) for _, series_rows in rows.groupby("series")])
    assert result.metrics(equal_weight=True)["wape"][0] == pytest.approx(expected)
    assert expected != pytest.approx(compute_wape(rows))


def test_peaks_are_each_series_top_tenth_and_never_its_zeros():
    result = make_result(series=["small", "large", "idle"], origins=10, horizon=2)
    counting = np.arange(1, 21)
    for series, actual in {
        "small": counting,
        "large": 99 * counting,
        "idle": counting // 20,
    }.items():
        result.forecasts.loc[result.forecasts["series"] == series, "actual"] = np.tile(actual, 2)
    result.forecasts["forecast"] = 0.0
    peaks = result.metrics("series", {"peak": True, "model": "naive"}).set_index("series")
    assert peaks["mae"].to_dict() == {"small": 19.5, "large": 99 * 19.5, "idle": 1}


def test_low_volume_and_new_series_are_found():
    result = make_result(series=8)
    result.forecasts.loc[result.forecasts["series"] == "city 4", "history"] -= 390
    low = result.metrics("series", {"low_volume": True, "model": "naive"})
    assert low["series"].tolist() == ["city 0", "city 1"]
    new = result.metrics("series", {"new_series": True, "model": "naive"})
    assert new[["series", "rows"]].values.tolist() == [["city 4", 3 * 7]]  # 10, 17 and 24 labels


def test_unusual_covariate_is_its_outer_twentieth_but_not_a_common_zero():
    result = make_result(series=10, origins=10, horizon=2)
    count = np.arange(200.0)
    result.covariates = result.forecasts[["origin", "series", "horizon"]][:200].assign(
        **{"w.heat": count, "w.rain": (count - 99).clip(0), "w.sky": ["sun", None] * 100}
    )

    def count_rows_by(by):
        return result.metrics(by, {"model": "naive"}).set_index(by)["rows"].to_dict()

    assert count_rows_by("w.heat") == {"low": 10, "usual": 180, "high": 10}
    assert count_rows_by("w.rain") == {"usual": 190, "high": 10}
    assert count_rows_by("w.sky") == {"sun": 100, "unknown": 100}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "horizn"}, 'Did you mean "horizon"'),
        ({"metrics": ["r2"]}, "The choices are mae, rmse"),
        ({"where": {"group": "south"}}, "critical, north"),
        ({"by": "group", "where": {"group": []}}, "group"),
        ({"where": {"peak": "maybe"}}, "true, false"),
        ({"where": {"origin": "soon"}}, "2025-01-06 06:00"),
    ],
)
def test_unknown_name_is_refused_with_the_choices(arguments, message):
    with pytest.raises(InputError, match=message):
        make_result(groups=GROUPS).metrics(**arguments)


def test_custom_metric_is_loaded_by_import_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_metrics.py").write_text(
        "def worst(actual, forecast): return (forecast - actual).max()\n"
        "def broken(actual, forecast): return actual"
    )
    result = make_result(metrics={"worst": "own_metrics:worst"})
    rows = result.forecasts.query("model == 'boosted' and horizon == 7")
    assert result.metrics("horizon")["worst"].iloc[-1] == (rows["forecast"] - rows["actual"]).max()
    with pytest.raises(InputError, match='"odd" failed with TypeError'):
        make_result(metrics={"odd": "own_metrics:broken"}).metrics()
    with pytest.raises(InputError, match='"mae" is taken'):
        make_result(metrics={"mae": "own_metrics:worst"}).metrics()


def test_forecasts_from_before_the_study_had_quantiles_are_refused():
    with pytest.raises(InputError, match="Run the study again"):
        compute_metrics(make_result(quantiles=[]).forecasts, make_result().study)


def test_hindsight_rows_cannot_be_measured_as_forecasts():
    result = make_result()
    with pytest.raises(InputError, match="cannot be ranked"):
        compute_metrics(result.forecasts.assign(hindsight="all"), result.study)


def test_planted_run_of_bias_is_the_only_one_beyond_chance():
    result = make_result(series=30, origins=26)
    forecasts = result.forecasts
    planted = (forecasts["series"] == "city 3") & (forecasts["origin"] >= "2025-02-17")
    before = (forecasts["series"] == "city 3") & ~planted
    forecasts["forecast"] += 200 * before - 200 * planted
    runs = find_bias_runs(result.select_scored_rows(), "boosted").query("beyond_chance")
    assert runs[["series", "origins"]].values.tolist() == [["city 3", 20]]
    assert runs["first"][0] == pd.Timestamp("2025-02-17 06:00", tz="Europe/Zurich")
    assert runs["bias"][0] == pytest.approx(-200, abs=15)
