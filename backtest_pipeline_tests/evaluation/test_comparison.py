import numpy as np
import pytest

from backtest_pipeline.evaluation.comparison import (
    compare_with_reference,
    compute_diebold_mariano_p_value,
    compute_max_overlap,
    compute_skill_interval,
    flag_significant,
)
from backtest_pipeline_tests.synthetic_results import make_result


def simulate_losses(random, origins, max_overlap):
    """Return a loss for each origin, correlated with the `max_overlap` - 1 that follow."""
    return np.convolve(
        random.lognormal(sigma=0.5, size=origins + max_overlap - 1), np.ones(max_overlap), "valid"
    )


@pytest.mark.parametrize(("origins", "max_overlap"), [(6, 1), (26, 1), (26, 4), (28, 7), (104, 4)])
def test_equally_good_models_are_called_different_in_about_one_trial_in_twenty(
    origins, max_overlap
):
    random = np.random.default_rng(0)
    p_values = [
        compute_diebold_mariano_p_value(
            simulate_losses(random, origins, max_overlap)
            - simulate_losses(random, origins, max_overlap),
            max_overlap,
        )
        for _ in range(2000)
    ]
    assert 0.035 <= np.mean(np.array(p_values) < 0.05) <= 0.07


def simulate_independent_models(random, origins, max_overlap):
    return (
        0.8 * simulate_losses(random, origins, max_overlap),
        simulate_losses(random, origins, max_overlap),
        0.2,
    )


def simulate_baseline_outliers(random, origins, max_overlap):
    model_loss, baseline_loss = random.lognormal(sigma=0.1, size=(2, origins))
    return (
        0.8 * model_loss,
        baseline_loss * (1 + 4 * (random.random(origins) < 0.15)),
        1 - 0.8 / 1.6,
    )


@pytest.mark.parametrize(
    ("simulate", "origins", "max_overlap", "min_coverage"),
    [
        (simulate_independent_models, 15, 1, 0.93),
        (simulate_independent_models, 30, 4, 0.93),
        (simulate_baseline_outliers, 26, 1, 0.9),
    ],
)
def test_interval_has_its_nominal_coverage_and_agrees_with_p(
    simulate, origins, max_overlap, min_coverage
):
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        loss, baseline_loss, true_skill = simulate(random, origins, max_overlap)
        if bounds := compute_skill_interval(loss, baseline_loss, max_overlap):
            covered.append(bounds[0] <= true_skill <= bounds[1])
            assert (bounds[0] <= 0 <= bounds[1]) == (
                compute_diebold_mariano_p_value(loss - baseline_loss, max_overlap) >= 0.05
            )
            assert (
                min(1 - loss / baseline_loss)
                <= bounds[0]
                <= bounds[1]
                <= max(1 - loss / baseline_loss)
            )
    assert len(covered) > 800
    assert min_coverage <= np.mean(covered) <= 0.97


@pytest.mark.parametrize("origins", [8, 26])
def test_there_is_no_interval_where_one_origin_holds_most_of_the_baselines_loss(origins):
    other = np.array([40.0 * origins, *[10] * (origins - 1)])
    assert compute_skill_interval(np.array([12, 10.5, *[8] * (origins - 2)]), other) is None


def test_half_the_noise_gives_a_significant_skill_of_a_half():
    skill_result = compare_with_reference(
        make_result(series=20, origins=26).select_scored_rows(), "naive"
    )["boosted"]
    assert skill_result.significant
    assert 0.45 < skill_result.low < 0.5 < skill_result.high < 0.55
    assert (skill_result.win_rate, skill_result.series_win_rate) == (1, 1)


@pytest.mark.parametrize(("horizon", "max_overlap", "needed"), [(7, 1, 6), (8, 2, 9), (28, 4, 15)])
def test_too_few_origins_give_no_test_and_say_how_many_would(horizon, max_overlap, needed):
    few, enough = (
        make_result(origins=n, horizon=horizon).select_scored_rows() for n in (needed - 1, needed)
    )
    assert compute_max_overlap(few) == max_overlap
    skill_result = compare_with_reference(few, "naive")["boosted"]
    assert (skill_result.p_value, skill_result.low, skill_result.significant) == (None, None, False)
    assert skill_result.origins_needed == needed
    assert compare_with_reference(enough, "naive")["boosted"].p_value is not None


def test_identical_forecasts_are_not_different():
    assert compute_diebold_mariano_p_value(np.zeros(20)) == 1


@pytest.mark.parametrize("origins", [12, 26])
@pytest.mark.parametrize(("common_scale", "threshold"), [(0, 0.05 / 50), (100, 0.05)])
def test_the_threshold_is_divided_by_the_number_of_independent_candidates(
    common_scale, threshold, origins
):
    random = np.random.default_rng(0)
    differences = common_scale * random.normal(size=(origins, 1)) + random.normal(
        size=(origins, 50)
    )
    assert flag_significant([0.7 * threshold, 1.4 * threshold], differences, 50) == [True, False]


@pytest.mark.parametrize("origins", [12, 26])
def test_copies_of_four_unrelated_candidates_count_as_four(origins):
    differences = np.random.default_rng(0).normal(size=(origins, 4)).repeat(10, axis=1)
    assert flag_significant([0.7 * 0.05 / 4, 1.5 * 0.05 / 4], differences, 40) == [True, False]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_candidates_that_equal_the_baseline_do_not_tighten_the_threshold():
    differences = np.zeros((26, 5))
    differences[:, 0] = np.random.default_rng(0).normal(size=26)
    assert flag_significant([0.035], differences, 5) == [True]


def test_none_of_many_equal_models_has_significant_skill():
    noise = {"naive": 0.1} | {f"try {n}": 0.1 for n in range(50)}
    skills = compare_with_reference(
        make_result(noise, origins=26).select_scored_rows(), "naive"
    ).values()
    assert any(skill_result.p_value < 0.05 for skill_result in skills)
    assert not any(skill_result.significant for skill_result in skills)
