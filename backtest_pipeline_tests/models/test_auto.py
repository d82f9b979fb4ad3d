"""`method: auto`. test_default_forecasts.py also runs it on the estimators' cases."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from backtest_pipeline import run_backtest
from backtest_pipeline.history.snapshot_batch import SnapshotBatch
from backtest_pipeline.ingest.table.versions import END_OF_TIME
from backtest_pipeline.models.auto.blend import Blend, ValidationForecasts
from backtest_pipeline.models.auto.fitted_members import compute_expected_value
from backtest_pipeline.models.auto.network import QuantileNetwork, compute_pinball_loss
from backtest_pipeline.models.auto.validation_blocks import LEVELS
from backtest_pipeline.models.fold import Fold
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.demand import (
    AUTO,
    DAYS,
    PROFILE,
    add_noise,
    compute_forecasts,
    to_long_frame,
)

ONE_ORIGIN = {"every": "Monday 06:00", "from": "2024-04-01", "to": "2024-04-01"}
MODELS = {"naive": shops.NAIVE, "auto": AUTO}


def test_each_series_gets_the_quantiles_of_its_own_noise():
    spreads = np.repeat([0.1, 0.5], 10)
    sales = to_long_frame(
        [add_noise(np.full(len(DAYS), 100.0), s, n) for n, s in enumerate(spreads)]
    )
    rows = compute_forecasts(sales, AUTO, quantiles=[0.05, 0.5, 0.9])
    spread = spreads[rows["series"].astype(str).str[1:].astype(int)]
    for level in (0.05, 0.5, 0.9):
        true = 100 * np.exp(norm.ppf(level) * np.array([0.1, 0.5]))
        assert rows.groupby(spread)[f"q{level}"].mean().tolist() == pytest.approx(true, rel=0.1)


def test_first_reports_that_run_low_are_allowed_for():
    """Each shop is a random walk, and first reports a fixed share of the week's sales."""
    weeks, random = pd.date_range("2022-01-03", periods=120, freq="7D"), np.random.default_rng(0)
    final = to_long_frame(100 * np.exp(random.normal(0, 0.1, (30, 120)).cumsum(1)), weeks)
    first = final.assign(y=final["y"] * random.uniform(0.4, 1, 30).repeat(120))
    versions = [t.assign(at=t["t"] + pd.Timedelta(days=d)) for t, d in ((first, 7), (final, 28))]
    weekly = {"frequency": "1 week", "horizon": 1}
    weekly["origins"] = {"every": "Monday 06:00", "from": "2024-03-25", "to": "2024-04-08"}
    weekly["sources"] = {"y": {"series": "s", "time": "t", "available_at": "at"}}
    rows = compute_forecasts(pd.concat(versions), AUTO, **weekly)
    # One step of the walk errs by 8%. From the last final figure, four steps err by 16%.
    assert np.log(rows["forecast"] / rows["actual"]).abs().mean() < 0.13


@pytest.mark.parametrize("days", [8, 12, 22, 40])
def test_a_few_days_of_history_are_enough(days):
    sales = to_long_frame([add_noise(50 * PROFILE, 0.03, n) for n in range(2)])
    rows = compute_forecasts(sales[sales["t"] >= DAYS[-7 - days]], AUTO, quantiles=[0.1, 0.9])
    assert (rows["forecast"] / rows["actual"] - 1).abs().mean() < 0.12
    assert (rows["q0.1"] <= rows["q0.9"]).all()


def test_constant_and_dead_series_stay_as_they_are():
    rows = compute_forecasts(
        to_long_frame([0 * PROFILE, 0 * PROFILE + 7]), AUTO, quantiles=[0.1, 0.9]
    )
    for column in ("forecast", "q0.1", "q0.9"):
        assert rows[column].tolist() == pytest.approx([0] * 7 + [7] * 7, abs=0.05)


def test_it_is_clean_repeats_itself_and_keeps_its_weights(tmp_path):
    study = shops.make_study(origins=ONE_ORIGIN, models=MODELS, quantiles=[0.1, 0.9], keep=True)
    result = run_backtest(study, sources=shops.make_frames(), out=tmp_path)
    assert result.verdict == "clean"
    again = run_backtest(study, sources=shops.make_frames(), audit=False, workers=1)
    pd.testing.assert_series_equal(result.forecasts["q0.9"], again.forecasts["q0.9"])
    (weights_file,) = tmp_path.glob("folds/auto/*/weights.json")
    assert sum(json.loads(weights_file.read_text()).values()) == pytest.approx(1)


def test_revisions_from_after_the_origin_fail_the_audit(monkeypatch):
    original = SnapshotBatch.get_earlier_labels

    def read_later_labels(self, origin_index, series, periods, lookback):
        _, known_at = original(self, origin_index, series, periods, lookback)
        return original(self, origin_index, series, periods + 14, -lookback)[0], known_at

    monkeypatch.setattr(SnapshotBatch, "get_earlier_labels", read_later_labels)
    result = run_backtest(
        shops.make_study(origins=ONE_ORIGIN, models=MODELS), sources=shops.make_frames()
    )
    assert (result.verdicts, result.leaking_sources) == (
        {"naive": "clean", "auto": "leak"},
        ["sales"],
    )


def test_weighting_the_members_by_final_labels_fails_the_audit(monkeypatch):
    def get_final_labels(fold, training):
        labels = fold.snapshot._archive.labels.get_labels(END_OF_TIME)
        return labels[labels.periods < fold.snapshot.period - 1]

    monkeypatch.setattr(Fold, "get_training_labels", get_final_labels)
    result = run_backtest(
        shops.make_study(origins=ONE_ORIGIN, models=MODELS), sources=shops.make_frames()
    )
    assert result.verdicts == {"naive": "clean", "auto": "leak"}


def build_validation_forecasts(offsets):
    """Return two members' normal quantiles. The second is biased by `offsets` in nine segments."""
    segments = np.arange(9).repeat(400)
    labels = np.random.default_rng(0).normal(size=len(segments))
    true_quantiles = np.tile(norm.ppf(LEVELS), (len(labels), 1))
    return ValidationForecasts(
        np.array([true_quantiles, true_quantiles + np.take(offsets, segments)[:, None]]),
        labels,
        segments,
    )


def test_a_member_loses_weight_for_errors_in_all_segments_but_not_in_one():
    default_weights = np.array([0.5, 0.5])
    assert build_validation_forecasts([3] * 9).fit_weights(default_weights)[1] < 0.05
    assert build_validation_forecasts([9] + [0] * 8).fit_weights(default_weights)[1] > 0.4


def test_quantiles_that_were_too_narrow_are_widened():
    validation = build_validation_forecasts([0] * 9)
    narrow = ValidationForecasts(validation.forecasts / 2, validation.labels, validation.segments)
    widened = Blend.from_validation_errors(narrow, np.array([0.5, 0.5])).combine_forecasts(
        narrow.forecasts
    )
    assert widened[0] == pytest.approx(norm.ppf(LEVELS), abs=0.15)


def test_the_expected_value_of_a_log_normal():
    quantiles = np.exp(0.7 * norm.ppf(LEVELS))[None]
    assert compute_expected_value(quantiles).item() == pytest.approx(np.exp(0.7**2 / 2), rel=0.02)


def test_the_networks_gradient_is_the_slope_of_its_loss():
    random, levels = np.random.default_rng(0), LEVELS.astype(np.float32)
    network, gradient = QuantileNetwork(3, len(levels)), QuantileNetwork(3, len(levels))
    network.parameters[:] = random.normal(0, 0.2, len(network.parameters))
    inputs, labels = random.normal(size=(200, 3)).astype(np.float32), random.normal(size=200)
    network.write_gradient(inputs, labels, levels, gradient)
    direction, losses = 1e-4 * random.normal(size=len(network.parameters)), []
    for step in (direction, -2 * direction):
        network.parameters += step
        losses.append(
            len(levels) * compute_pinball_loss(network.predict(inputs), labels, levels).mean()
        )
    assert (losses[0] - losses[1]) / 2 == pytest.approx(gradient.parameters @ direction, rel=0.02)
