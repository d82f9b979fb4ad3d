import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.ingest.table.versions import END_OF_TIME
from backtest_pipeline.models import peers
from backtest_pipeline_tests import shops

DAYS = pd.date_range("2024-01-01", "2024-03-10")
TOWNS = pd.DataFrame(
    {
        "s": [f"town {n:02}" for n in range(41)],
        "region": np.resize(["city", "lake"], 41),
        "people": np.random.default_rng(0).permutation(1000 * 1.1 ** np.arange(41)),
    }
)


def generate_trips(noise_scale=0.0):
    """Return one trip per 100 people, doubled at lakeside weekends. The last town has no rows
    yet.
    """
    rows = TOWNS.assign(luck=np.random.default_rng(1).lognormal(0, noise_scale, 41))[:-1]
    rows = rows.merge(pd.DataFrame({"t": DAYS}), how="cross")
    busy = (rows["region"] == "lake") & (rows["t"].dt.day_of_week >= 5)
    return rows.assign(y=rows["people"] / 100 * rows["luck"] * (1 + busy))[["s", "t", "y"]]


def run_cold_start(labels, towns=TOWNS, audit=False, **settings):
    sources = {
        "y": {"series": "s", "time": "t", "available_after": "0 hours"},
        "towns": {"series": "s", "available": "always"},
    }
    settings = {"share": 0.25, "history": "1 week"} | settings
    study = shops.make_single_source_study(
        "1 day", ["2024-03-04 06:00"], 7, sources=sources, cold_start=settings
    )
    return run_backtest(study, sources={"y": labels, "towns": towns}, audit=audit)


def compute_wape(rows):
    error = (rows["forecast"] - rows["actual"]).abs()
    totals = (
        pd.DataFrame({"e": error, "a": rows["actual"]}).groupby([rows["case"], rows["model"]]).sum()
    )
    return totals["e"] / totals["a"]


def get_held_out_series(rows):
    return set(rows.query("case == 'no history'")["series"])


def test_attributes_that_explain_a_series_forecast_it_without_history():
    errors = compute_wape(run_cold_start(generate_trips()).cold_start)["no history"]
    assert errors["attributes"] < 0.08
    assert min(errors["regional_naive"], errors["global_naive"]) > 0.4


def test_a_short_history_corrects_what_the_attributes_miss():
    errors = compute_wape(run_cold_start(generate_trips(noise_scale=0.5)).cold_start)
    assert errors["no history", "attributes"] > 0.2
    assert errors["short history", "attributes"] < 0.01


def test_the_naive_baselines_are_means_over_the_other_series():
    labels = generate_trips()
    rows = run_cold_start(labels).cold_start
    others = labels[
        ~labels["s"].isin(get_held_out_series(rows)) & (labels["t"] == "2024-03-02")
    ].merge(TOWNS)
    for row in (
        rows.query("case == 'no history' and horizon == 6")
        .merge(TOWNS, left_on="series", right_on="s")
        .itertuples()
    ):
        if row.model != "attributes":
            peers = (
                others if row.model == "global_naive" else others[others["region"] == row.region]
            )
            assert row.forecast == pytest.approx(peers["y"].mean())


def test_the_share_is_held_out_by_its_seed():
    first, again, other = (
        get_held_out_series(run_cold_start(generate_trips(), seed=seed).cold_start)
        for seed in (0, 0, 1)
    )
    assert len(first) == len(other) == 10
    assert first == again != other


def test_labels_beyond_the_allowed_history_move_no_cold_start_forecast():
    labels = generate_trips(noise_scale=0.3)
    real = run_cold_start(labels).cold_start
    is_held_out, allowed = (
        labels["s"].isin(get_held_out_series(real)),
        labels["t"].between("2024-02-26", "2024-03-03"),
    )

    def find_changed_cases(rows):
        corrupt = run_cold_start(labels.assign(y=labels["y"].mask(rows, -1e9))).cold_start
        differs = (corrupt["forecast"] != real["forecast"]) & (real["case"] != "new series")
        return set(real["case"][differs])

    assert find_changed_cases(is_held_out & ~allowed) == set()
    assert find_changed_cases(is_held_out & allowed) == {"short history"}
    assert find_changed_cases(~is_held_out) == {"no history", "short history"}


def test_a_series_with_attributes_and_no_labels_is_forecast():
    rows = run_cold_start(generate_trips(), share=0).cold_start.query("model == 'attributes'")
    assert set(zip(rows["case"], rows["series"], strict=True)) == {("new series", "town 40")}
    assert rows["forecast"].tolist() == pytest.approx([TOWNS["people"][40] / 100] * 7, rel=0.1)


def test_zeros_negatives_and_missing_attributes_still_give_finite_forecasts():
    labels = generate_trips()
    labels["y"] *= labels["s"].str[-1].astype(int) - 3
    towns = TOWNS.assign(people=TOWNS["people"].mask(TOWNS.index % 3 == 0))
    towns = towns.assign(region=towns["region"].mask(TOWNS.index % 4 == 0))[5:]
    assert np.isfinite(run_cold_start(labels, towns).cold_start["forecast"]).all()


def test_a_held_out_series_that_is_alone_in_its_region_does_not_upset_the_audit():
    alone = TOWNS["s"] == min(get_held_out_series(run_cold_start(generate_trips()).cold_start))
    towns = TOWNS.assign(region=TOWNS["region"].mask(alone, "island"))
    result = run_cold_start(generate_trips(), towns, audit=True)
    assert [check.message for check in result.checks if not check.passed] == []


def test_the_audit_finds_a_cold_start_that_reads_the_future(monkeypatch):
    assert run_cold_start(generate_trips(), audit=True).ok
    forecast = peers.forecast_cold_start

    def forecast_with_leak(snapshot, *rest):
        future = snapshot._archive.labels.get_labels(END_OF_TIME)
        forecasts = forecast(snapshot, *rest)
        return forecasts.assign(forecast=forecasts["forecast"] + future.values.mean())

    monkeypatch.setattr(peers, "forecast_cold_start", forecast_with_leak)
    result = run_cold_start(generate_trips(), audit=True)
    assert (result.ok, result.cold_start) == (False, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"region": "towns.regoin"}, '"towns.region"'), ({"share": 0.99}, "Lower `share`")],
)
def test_a_cold_start_that_cannot_run_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run_cold_start(generate_trips(), **settings)


def test_a_new_series_is_forecast_as_zero_until_the_day_on_which_it_opens():
    planned = pd.DataFrame({"s": "town 40", "t": DAYS[-7:], "open": [0, 0, 0, 1, 1, 1, 1]})
    ahead = {"known_ahead": {"open": "21 days"}}
    sources = {
        "y": {"series": "s", "time": "t", "available_after": "0 hours"} | ahead,
        "towns": {"series": "s", "available": "always"},
    }
    settings = {"sources": sources, "cold_start": {"share": 0}, "zero_when": {"y.open": 0}}
    study = shops.make_single_source_study("1 day", ["2024-03-04 06:00"], 7, **settings)
    labels = pd.concat([generate_trips().assign(open=1), planned])
    result = run_backtest(study, sources={"y": labels, "towns": TOWNS})
    assert all(check.passed for check in result.checks if not check.warning)
    for _, rows in result.cold_start.groupby("model"):
        assert (rows["forecast"] > 0).tolist() == [False] * 3 + [True] * 4
