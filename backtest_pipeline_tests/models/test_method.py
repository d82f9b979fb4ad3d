"""`method: ets`, `theta` and `croston` in a study."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import run_backtest
from backtest_pipeline.ingest.table.versions import END_OF_TIME
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.models.kinds.method import Statistical
from backtest_pipeline.models.statistical.ets import forecast_ets
from backtest_pipeline.models.statistical.recent_labels import RecentLabels
from backtest_pipeline.models.statistical.theta import forecast_theta
from backtest_pipeline_tests import shops

METHODS = {name: {"method": name} for name in ("ets", "theta", "croston")}
DAYS = pd.date_range("2024-01-01", "2024-04-14")
WEEK = np.array([10.0, 12, 14, 16, 30, 40, 5])[DAYS.day_of_week]
M3 = Path(__file__).parents[3] / "shared" / "data" / "m3_monthly.parquet"


def run_methods(table, models=METHODS, workers=1, **changes):
    study = shops.make_single_source_study(
        "1 day", ["2024-04-01 06:00"], 7, "2 days", models=models, **changes
    )
    return run_backtest(study, sources={"y": table}, audit=False, workers=workers)


def build_daily_table(**values):
    return pd.concat(pd.DataFrame({"s": s, "t": DAYS, "y": y}) for s, y in values.items()).dropna()


def test_each_method_is_audited_clean_and_a_look_ahead_is_found(monkeypatch):
    study = shops.make_study(
        models=METHODS, quantiles=[0.1, 0.9], origins={"at": ["2024-04-01 06:00"]}
    )
    assert set(run_backtest(study, sources=shops.make_frames()).verdicts.values()) == {"clean"}

    def read_later_revisions(self, fold):
        return RecentLabels.from_rows(
            fold.snapshot._archive.labels.get_labels(END_OF_TIME), fold.rows, 7
        )

    monkeypatch.setattr(Statistical, "get_recent_labels", read_later_revisions)
    assert set(run_backtest(study, sources=shops.make_frames()).verdicts.values()) == {"leak"}


def test_the_weekday_is_kept_across_late_labels_gaps_and_excluded_days():
    sold_out = np.arange(len(DAYS)) % 10 == 8
    table = build_daily_table(
        late=np.where((DAYS > "2024-03-19") & (DAYS < "2024-04-01"), np.nan, WEEK),
        out=np.where(sold_out & (DAYS < "2024-04-01"), 0, WEEK),
    )
    result = run_methods(table.assign(out=table["y"] == 0), exclude={"y.out": True})
    rows = result.forecasts.query("model != 'croston'")
    assert rows["forecast"].tolist() == pytest.approx(WEEK[:7].tolist() * 4, rel=0.001)


def test_no_edge_case_series_fails_the_fold_and_workers_change_nothing():
    new = np.where(DAYS < "2024-03-29", np.nan, 8)
    noisy = WEEK * np.random.default_rng(0).lognormal(0, 0.2, len(DAYS))
    table = build_daily_table(flat=5.0, new=new, none=0.0, owed=-WEEK, usual=noisy)
    one, two = (run_methods(table, workers=n, quantiles=[0.1, 0.9]).forecasts for n in (1, 2))
    pd.testing.assert_frame_equal(one, two, check_exact=True)
    assert not one["fallback"].any()
    means = one.groupby("series", observed=True)["forecast"].mean()
    assert means[["flat", "new", "none"]].tolist() == pytest.approx([5, 8, 0])
    assert means["owed"] == pytest.approx(-WEEK.mean(), rel=0.05)


def test_labels_before_the_training_window_are_not_seen():
    table = build_daily_table(
        a=np.where(DAYS < "2024-03-24", 100.0, 1), gone=np.where(DAYS.month < 2, 3, np.nan)
    )
    rows = run_methods(table, training={"from": "2024-03-24"}).forecasts
    assert set(rows["forecast"].round(9)) == {1, 3}


def test_trend_extrapolation_is_limited_for_a_series_that_stopped_long_ago():
    brief = np.where(DAYS < "2024-01-09", 10.0 + 10 * np.arange(len(DAYS)), np.nan)
    rows = run_methods(build_daily_table(brief=brief, usual=WEEK)).forecasts.query(
        "series == 'brief'"
    )
    assert rows["forecast"].max() < 300  # its line has reached 980


def test_a_nowcast_does_not_start_from_the_periods_that_it_forecasts():
    table = build_daily_table(a=np.where(DAYS < "2024-03-27", 5.0, 50))
    assert run_methods(table, lead=-5).forecasts["forecast"].tolist() == pytest.approx([5] * 21)


def test_a_models_own_season_replaces_the_studys():
    table = build_daily_table(a=np.resize([1.0, 5, 9], len(DAYS)))
    rows = run_methods(table, {"thirds": {"method": "ets", "season": 3}}).forecasts
    assert rows["forecast"].tolist() == pytest.approx(rows["actual"].tolist())


def test_the_studys_season_is_part_of_the_model():
    digests = {
        build_identity(shops.make_study(models=METHODS, season=n), "ets").digest for n in (7, 14)
    }
    assert len(digests) == 2


@pytest.mark.parametrize(("method", "models"), [("auto", 2), ("ets", 1)])
def test_the_studys_holidays_are_part_of_auto_beside_a_features_block(method, models):
    studies = [
        shops.make_study(models={"mine": {"method": method}}, holidays=h) for h in ("CH", "US")
    ]
    assert len({build_identity(study, "mine").digest for study in studies}) == models


@pytest.mark.slow
@pytest.mark.skipif(not M3.exists(), reason="needs the M3 data")
@pytest.mark.parametrize(("method", "published"), [(forecast_ets, 0.863), (forecast_theta, 0.855)])
def test_m3_monthly_has_the_published_mase(method, published):
    table = pd.read_parquet(M3).pivot(index="series", columns="event_time", values="value")
    past, actual = np.hsplit(table.to_numpy(float), [-18])
    scale = np.nanmean(np.abs(past[:, 12:] - past[:, :-12]), axis=1, keepdims=True)
    errors = method(past, 12, np.arange(1, 19)).mean - actual
    assert np.mean(np.abs(errors) / scale) == pytest.approx(published, rel=0.02)
