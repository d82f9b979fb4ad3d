import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, assert_clean, audit
from backtest_pipeline.auditing.findings import Finding
from backtest_pipeline.verdicts import get_worst_verdict
from backtest_pipeline_tests.auditing.shops import (
    KEYS,
    ORIGIN,
    WEEK,
    compute_mean_units,
    forecast_without_leak,
    make_sources,
    select_latest_versions,
    take_snapshot,
)


def run_audit(forecaster, sources=None, **options):
    return audit(forecaster, sources or make_sources(), ORIGIN, KEYS, isolate=False, **options)


def forecast_with_inclusive_cutoff(sources, origin):
    sales = sources["sales"]
    return compute_mean_units(
        select_latest_versions(sales[sales["available_at"] <= origin])
    ).reindex(["bath", "hull", "york"])


def test_a_clean_audit_costs_one_run_four_probes_and_a_control_for_each_source():
    result = run_audit(forecast_without_leak)
    assert (result.verdict, result.runs) == ("clean", 8)
    assert (result.used_sources, result.unused_sources) == (["sales"], ["prices", "shops"])
    pd.testing.assert_series_equal(result.output, forecast_without_leak(make_sources(), ORIGIN))
    assert run_audit(forecast_without_leak, controls=["sales"]).runs == 6
    assert_clean(result)


def test_an_inclusive_cut_is_named_though_no_real_row_is_at_the_origin():
    result = run_audit(forecast_with_inclusive_cutoff)
    (finding,) = result.findings
    assert (finding.source, finding.columns, finding.rows) == ("sales", ("units",), ("at_origin",))
    assert (finding.moved, finding.total) == (3, 3)
    assert Finding(**json.loads(json.dumps(asdict(finding)))) == finding
    with pytest.raises(
        AssertionError, match=r"(?s)LEAK  sales  at Mon 2026-02-02 07:00.*<= where <"
    ):
        assert_clean(result)


def test_the_same_seed_gives_the_same_findings_and_the_sources_stay_as_they_were():
    sources = make_sources()
    assert run_audit(forecast_with_inclusive_cutoff, sources, seed=3) == run_audit(
        forecast_with_inclusive_cutoff, sources, seed=3
    )
    assert all(frame.equals(make_sources()[name]) for name, frame in sources.items())


def test_a_leak_through_the_existence_of_rows_names_no_column():
    (finding,) = run_audit(lambda s, o: forecast_without_leak(s, o) + len(s["prices"])).findings
    assert (finding.source, finding.columns) == ("prices", ())
    assert "only that they exist" in finding.advice


def test_a_leak_is_found_in_a_source_that_has_no_future_rows_yet():
    known = {n: frame[frame["available_at"] < ORIGIN] for n, frame in make_sources().items()}

    def peeks(sources, origin):
        ahead = sources["sales"][sources["sales"]["day"].isin(WEEK)]
        return forecast_without_leak(sources, origin) + ahead["units"].sum()

    assert run_audit(peeks, known).leaking_sources == ["sales"]


def test_a_leak_is_priced_against_actuals():
    def peeks(sources, origin):
        return compute_mean_units(
            sources["sales"][sources["sales"]["day"] <= WEEK[-1]].groupby("shop").tail(1)
        )

    sales = make_sources()["sales"]
    actuals = select_latest_versions(sales[sales["day"] == WEEK[-1]]).rename(
        columns={"units": "actual"}
    )
    last_known = take_snapshot(sales, ORIGIN).groupby("shop")["units"].last().to_numpy()
    (finding,) = run_audit(peeks, actuals=actuals).findings
    assert finding.error_with_leak == 0
    assert finding.error_without_leak == np.abs(last_known - actuals["actual"]).mean()


def test_sources_that_leak_only_together_are_both_named():
    sizes = {name: len(frame) for name, frame in make_sources().items()}

    def both(sources, origin):
        return forecast_without_leak(sources, origin) + all(
            len(sources[n]) > sizes[n] for n in ("sales", "shops")
        )

    assert run_audit(both).leaking_sources == ["sales", "shops"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("noise", ["normal", "standard_cauchy", "coin"])
def test_noise_alone_is_never_a_leak(noise, seed):
    rng, level = np.random.default_rng(seed), forecast_without_leak(make_sources(), ORIGIN)
    draw = (lambda: rng.integers(2)) if noise == "coin" else getattr(rng, noise)
    assert run_audit(lambda s, o: level + draw()).verdict == "nondeterministic"


def test_a_gross_leak_shows_through_noise():
    rng = np.random.default_rng(0)
    result = run_audit(
        lambda s, o: forecast_without_leak(s, o) + s["prices"]["price"].mean() + rng.normal()
    )
    assert result.leaking_sources == ["prices"]
    assert [finding.verdict for finding in result.findings] == ["leak", "nondeterministic"]


def test_a_forecaster_that_no_control_moves_is_inconclusive():
    assert run_audit(lambda s, o: [1.0, 2.0]).verdict == "inconclusive"


def test_a_source_whose_every_probe_crashes_is_not_clean():
    prices = make_sources()["prices"]

    def fussy(sources, origin):
        assert sources["prices"].equals(prices)
        return forecast_without_leak(sources, origin)

    (finding,) = run_audit(fussy).findings
    assert (finding.verdict, finding.source) == ("inconclusive", "prices")


def test_a_cut_on_the_period_is_honest_only_where_stamps_follow_from_it():
    sources = make_sources()
    sources["sales"] = sources["sales"].drop_duplicates(["shop", "day"])

    def by_day(sources, origin):
        return compute_mean_units(sources["sales"][sources["sales"]["day"] <= "2026-02-01"])

    assert run_audit(by_day, sources, unrevised=["sales"]).verdict == "clean"
    assert run_audit(by_day, sources).verdict == "leak"


def test_a_cut_on_the_users_own_copy_of_the_stamp_is_honest():
    sales = make_sources()["sales"]
    sales["booked"] = sales["available_at"].dt.tz_convert("Asia/Tokyo").dt.tz_localize(None)

    def by_own_column(sources, origin):
        rows = sources["sales"]
        return compute_mean_units(
            rows[rows["booked"] < origin.tz_convert("Asia/Tokyo").tz_localize(None)]
        )

    assert run_audit(by_own_column, make_sources() | {"sales": sales}).verdict == "clean"


def test_a_finding_names_the_arrays_that_moved():
    def matrices(sources, origin):
        known = take_snapshot(sources["sales"], origin)
        labels = np.array([*known["shop"], None], dtype=object)
        return {
            "y": known["units"].to_numpy(),
            "shop": labels,
            "X": np.ones((len(sources["shops"]), 2)),
        }

    assert run_audit(matrices).findings[0].entries == ("X",)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.rename(columns={"available_at": "availble_at"}), 'Did you mean "availble_at"'),
        (lambda f: f.astype({"available_at": str}), "pd.to_datetime"),
        (lambda f: f.assign(available_at=f["available_at"].shift()), "empty in 1 rows"),
        (lambda f: f.drop(columns="day"), 'no column "day"'),
        (lambda f: f["units"], "is a Series"),
    ],
)
def test_a_source_that_cannot_be_audited_is_refused_with_the_cause(spoil, message):
    sources = make_sources()
    with pytest.raises(InputError, match=message):
        run_audit(forecast_without_leak, sources | {"sales": spoil(sources["sales"])})


def test_a_misspelt_source_or_an_origin_without_a_zone_is_refused():
    with pytest.raises(InputError, match='Did you mean "sales"'):
        run_audit(forecast_without_leak, unrevised=["sale"])
    with pytest.raises(InputError, match="the origin has none"):
        audit(forecast_without_leak, make_sources(), "2026-02-02")


def test_the_worst_verdict_wins():
    assert get_worst_verdict(["clean", "nondeterministic", "bypass"]) == "bypass"


def test_a_forecaster_that_only_counts_known_rows_is_clean():
    assert (
        run_audit(lambda s, o: take_snapshot(s["sales"], o).groupby("shop").size()).verdict
        == "clean"
    )


def test_a_control_gets_round_a_column_that_is_validated():
    sources = make_sources()
    sources["sales"]["version"] = 1

    def validates(sources, origin):
        assert (sources["sales"]["version"] == 1).all()
        return (
            forecast_without_leak(sources, origin)
            * take_snapshot(sources["prices"], origin)["price"].mean()
        )

    assert run_audit(validates, sources).used_sources == ["prices", "sales"]


@pytest.mark.parametrize(
    ("valid", "rule"),
    [
        (lambda price: not (price > 9).any(), lambda rows: (rows["price"] < 0).any()),
        (lambda price: True, lambda rows: (rows["price"] == 0).any()),
        (lambda price: True, lambda rows: rows["price"].isna().any()),
        (lambda price: True, lambda rows: rows["available_at"].max().year > 2026),
    ],
    ids=["negative behind a check", "zero", "null", "late stamp"],
)
def test_a_rule_that_the_real_future_never_trips_is_a_leak(valid, rule):
    def forecaster(sources, origin):
        assert valid(sources["prices"]["price"])
        return forecast_without_leak(sources, origin) + rule(sources["prices"])

    assert run_audit(forecaster).leaking_sources == ["prices"]
