import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.config.features import Features
from backtest_pipeline.features.construction import build_serving_features
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.features.training_rows import RowBuilder
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.models.fold import Fold
from backtest_pipeline_tests import shops

MONDAY = pd.Timestamp("2024-01-29 06:00", tz="UTC")  # day 28
DAYS = pd.date_range("2024-01-01", periods=60)


def compute_features(frame, others=None, sources=None, **config):
    sources = {"y": {"series": "s", "time": "t", "available_after": "2 days"}} | (sources or {})
    study = shops.make_single_source_study("1 day", [MONDAY], 7, sources=sources)
    archive = Archive(study, load_sources(study, {"y": frame} | (others or {})))
    snapshot = archive.get_snapshot(MONDAY)
    built = build_serving_features(
        snapshot, Rows.from_snapshot(snapshot), Features.model_validate(config)
    )
    return {name: feature.values.tolist() for name, feature in built.features.items()}


def test_lags_count_back_further_when_the_label_is_late():
    features = compute_features(
        shops.make_counting_series(DAYS), seasonal_lags={"season": 7, "count": 2}
    )
    # Monday 06:00 knows Friday, day 25, and not the weekend.
    assert features["lag_7x1"] == [21, 22, 23, 24, 25, 19, 20]
    assert features["lag_7x2"] == [14, 15, 16, 17, 18, 12, 13]


def test_recent_means_end_at_the_newest_known_label_and_skip_gaps():
    features = compute_features(
        shops.make_counting_series(DAYS).drop(24), recent_means=[1, 3], staleness=True
    )
    assert (features["mean_1"][0], features["mean_3"][0], features["staleness"][0]) == (25, 24, 3)


def test_a_short_series_never_reads_its_neighbours():
    long = [shops.make_counting_series(DAYS, name).assign(y=1e15) for name in "ac"]
    frame = pd.concat([*long, shops.make_counting_series(DAYS[16:26], "b")])
    features = compute_features(frame, seasonal_lags={"season": 7, "count": 3}, recent_means=[28])
    assert features["mean_28"][7] == 4.5
    np.testing.assert_array_equal(
        features["lag_7x2"][7:14], [np.nan, np.nan, 0, 1, 2, np.nan, np.nan]
    )
    assert np.isnan(features["lag_7x3"][7:14]).all()


def test_columns_may_be_shared_static_text_boolean_absent_or_latest():
    others = {
        "plan": pd.DataFrame({"s": "a", "t": DAYS[[29, 30]], "on": True, "at": DAYS[[20, 29]]}),
        "fuel": pd.DataFrame({"t": DAYS, "price": range(60)}),
        "about": pd.DataFrame({"s": ["z", "a"], "region": ["south", "north"]}),
    }
    sources = {
        "plan": {"series": "s", "time": "t", "available_at": "at", "absent": {"on": False}},
        "fuel": {"time": "t", "available_after": "1 day"},
        "about": {"series": "s", "available": "always"},
    }
    config = {"columns": ["plan.on", "about.region"], "latest": ["fuel.price"]}
    features = compute_features(shops.make_counting_series(DAYS), others, sources, **config)
    assert features["plan.on"] == [0, 1, 0, 0, 0, 0, 0]
    assert features["about.region"] == ["north"] * 7
    assert features["latest:fuel.price"] == [26] * 7


def test_calendar_terms_and_holidays_describe_the_target_period():
    config = {"calendar": ["weekday", "month"], "cyclic": ["weekday"], "holidays": "RW"}
    features = compute_features(shops.make_counting_series(DAYS), **config)
    assert features["weekday"] == [0, 1, 2, 3, 4, 5, 6]
    assert features["month"] == [1, 1, 1, 2, 2, 2, 2]
    assert features["weekday_cos"] == pytest.approx(np.cos(np.arange(7) * 2 * np.pi / 7))
    assert features["holiday"] == [0, 0, 0, 1, 0, 0, 0]  # Rwanda's Heroes' Day is 1 February


def test_revision_says_how_low_first_reports_run():
    snapshot = shops.make_archive().get_snapshot(shops.ORIGINS[0])
    built = build_serving_features(snapshot, Rows.from_snapshot(snapshot), Features(revision=True))
    revision = built.features["revision"].values
    assert revision == pytest.approx(np.log(1 / 0.9), abs=1e-3)


def build_first_fold(archive):
    return Fold(archive.get_snapshot(shops.ORIGINS[0]), FeatureCache())


def get_ridge_spec(archive):
    return archive.study.models["ridge"].build_forecaster(archive.study, "ridge").features


def test_last_year_is_the_same_weekday_52_weeks_back():
    days = pd.date_range(end=DAYS[-1], periods=400 + len(DAYS))
    features = compute_features(shops.make_counting_series(days), last_year=True)
    monday = days.get_loc(MONDAY.tz_localize(None).normalize())
    assert list(features["last_year"])[:2] == [monday - 364, monday - 363]


def test_all_series_sets_the_sum_of_a_feature_against_the_sum_of_the_levels():
    flat = shops.make_counting_series(DAYS, "b").assign(y=10.0)
    jumps = flat.assign(s="a", y=np.where(DAYS < "2024-01-26", 10.0, 80))
    features = compute_features(pd.concat([flat, jumps]), recent_means=[1], all_series=True)
    # On 26 January the two add up to 90. Their means over the week to then are 20 and 10.
    assert list(features["all_series_mean_1"]) == pytest.approx([np.log(3)] * 14, rel=1e-3)


def test_training_rows_hold_the_forecast_rain_and_the_corrected_sales():
    frames = shops.make_frames()
    archive = shops.make_archive(frames)
    training_set = build_first_fold(archive).get_training_set(get_ridge_spec(archive))
    training_set = training_set[training_set.origins == pd.Timestamp("2024-03-11 06:00", tz="UTC")]
    thursday = "shop == 'a' and '2024-03-14' <= date <= '2024-03-14'"
    assert (
        training_set.feature_rows.features["weather.rain"].values[3]
        == frames["weather"].query(thursday)["rain"].iloc[0]
    )
    assert training_set.labels[3] == frames["sales"].query(thursday)["sales"].iloc[1]


def test_bulk_loaded_history_trains_with_the_typical_staleness():
    frames = shops.make_frames()
    loaded = pd.Timestamp("2024-03-28", tz="UTC")
    frames["sales"]["reported"] = frames["sales"]["reported"].clip(lower=loaded)
    frames["sales"] = frames["sales"].drop_duplicates(["shop", "date", "reported"], keep="last")
    archive = shops.make_archive(frames)
    training_set = build_first_fold(archive).get_training_set(get_ridge_spec(archive))
    assert training_set.origins.nunique() == 12
    assert set(training_set.feature_rows.staleness) == {1}
    assert run_backtest(archive.study, sources=frames).ok


def test_each_training_row_is_built_once(monkeypatch):
    built, original = [], RowBuilder.build_rows

    def record_and_build(self, origin_index, rows):
        built.extend(
            zip(self.training_batch.ticks[origin_index], rows.series, rows.periods, strict=True)
        )
        return original(self, origin_index, rows)

    monkeypatch.setattr(RowBuilder, "build_rows", record_and_build)
    archive, cache = shops.make_archive(), FeatureCache()
    sets = [
        Fold(archive.get_snapshot(o), cache).get_training_set(get_ridge_spec(archive))
        for o in shops.ORIGINS
    ]
    assert len(built) == len(set(built)) < 1.1 * len(sets[-1])


@pytest.mark.parametrize("model", [shops.RIDGE, {"method": "auto"}])
def test_a_feature_that_is_never_known_in_time_is_refused(model):
    frames = shops.make_frames()
    frames["weather"] = frames["weather"].tail(420)  # the observations alone
    with pytest.raises(InputError, match=r'"weather.rain" is never known.*`latest`'):
        run_backtest(shops.make_study(models={"mine": model}), sources=frames)
