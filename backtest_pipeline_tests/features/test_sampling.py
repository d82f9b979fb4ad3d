import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, run_backtest
from backtest_pipeline.config.loading import load_study
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.models.fold import Fold
from backtest_pipeline_tests import shops

DAYS = pd.date_range("2023-01-02", "2024-04-30")
WEEKLY = {"every": "Monday 06:00", "from": "2024-04-01", "to": "2024-04-15"}


def generate_panel(series_count=40):
    keys = pd.MultiIndex.from_product(
        [[f"s{n}" for n in range(series_count)], DAYS], names=["s", "t"]
    )
    return keys.to_frame(index=False).assign(y=np.random.default_rng(0).poisson(50, len(keys)))


def build_archive(frames, max_rows, **changes):
    models = {"ridge": shops.RIDGE}
    study = shops.make_single_source_study(
        "1 day", WEEKLY, 14, models=models, training={"max_rows": max_rows}, **changes
    )
    return Archive(study, load_sources(study, frames))


def build_training_frame(archive, origin=shops.ORIGINS[0], cache=None):
    """Return each training row with its label and features."""
    spec = archive.study.models["ridge"].build_forecaster(archive.study, "ridge").features
    training_set = Fold(archive.get_snapshot(origin), cache or FeatureCache()).get_training_set(
        spec
    )
    rows = training_set.feature_rows.rows
    keys = {
        "origin": training_set.origins,
        "s": archive.series[rows.series],
        "t": archive.grid.to_dates(rows.periods),
    }
    values = {name: feature.values for name, feature in training_set.feature_rows.features.items()}
    return pd.DataFrame(keys | {"label": training_set.labels} | values)


def test_all_is_every_label_at_every_origin_that_forecast_it():
    frame = generate_panel(3).drop([100, 101, 700])
    mondays = pd.DataFrame({"origin": pd.date_range("2023-01-09", "2024-03-25", freq="7D")})
    pairs = frame.merge(mondays, "cross").query("t < '2024-04-01'")
    pairs = pairs[(pairs["t"] - pairs["origin"]).dt.days.between(0, 13)]
    pairs = pairs.sort_values(["origin", "s", "t"])
    actual = build_training_frame(build_archive({"y": frame}, "all"))
    assert actual[["s", "t", "label"]].values.tolist() == pairs[["s", "t", "y"]].values.tolist()


def test_a_sample_holds_so_many_of_those_rows_from_all_series_times_and_horizons():
    all_rows, sample = (
        build_training_frame(build_archive({"y": generate_panel()}, limit))
        for limit in ("all", 3000)
    )
    assert len(sample) == 3000 == len(sample.merge(all_rows))  # with the very same features
    horizons = (sample["t"] - sample["origin"].dt.tz_localize(None)).dt.days
    for groups in (sample["s"], horizons, pd.cut(sample["t"], 8)):
        assert groups.value_counts().std() < 0.15 * groups.value_counts().mean()


def test_the_sample_follows_from_the_known_rows_alone():
    frame = generate_panel(100)
    late = frame.query("t > '2024-04-02'").assign(s=lambda rows: "a" + rows["s"])
    frames = [frame.query("t < '2024-04-01'"), pd.concat([late, frame])]
    without_future, with_future = (
        build_training_frame(build_archive({"y": source_frame}, 500)) for source_frame in frames
    )
    pd.testing.assert_frame_equal(without_future, with_future, check_exact=True)


def test_a_fold_is_the_same_whichever_came_before_it():
    archive, cache = (
        shops.make_archive(
            shops.make_frames(shops=[*map(str, range(80))]),
            features=None,
            training={"max_rows": 400},
        ),
        FeatureCache(),
    )
    for origin in shops.ORIGINS[[1, 2, 0, 2]]:
        alone = build_training_frame(archive, origin)
        pd.testing.assert_frame_equal(
            build_training_frame(archive, origin, cache), alone, check_exact=True
        )


def test_promotions_holidays_and_new_series_are_kept():
    frame = generate_panel()
    frame = frame[(frame["s"] != "s7") | (frame["t"] >= "2024-03-01")]
    promotions = (
        frame.query("s != 's7'").sample(30, random_state=0).assign(off=0.2).drop(columns="y")
    )
    sources = {
        "y": {"series": "s", "time": "t", "available_after": "0 days"},
        "promo": {
            "series": "s",
            "time": "t",
            "available_before": "30 days",
            "absent": {"off": 0},
            "frequency": "1 day",
        },
    }
    frames = {"y": frame, "promo": promotions}
    all_rows, sample = (
        build_training_frame(build_archive(frames, n, sources=sources, holidays="GB"))
        for n in ("all", 2000)
    )
    assert len(sample) == 2000 < len(all_rows) / 15
    for rare in ("`promo.off` > 0", "s == 's7'"):
        assert len(sample.query(rare)) == len(all_rows.query(rare)) > 30
    assert sample["holiday"].mean() > 1.5 * all_rows["holiday"].mean()


def test_a_long_history_is_sampled_from_end_to_end():
    hours = pd.date_range("2016-01-01", "2024-04-02", freq="h")
    frame = pd.concat([shops.make_counting_series(hours, name) for name in "ab"])
    daily = WEEKLY | {"every": "1 day", "from": "2024-04-01 00:01", "to": "2024-04-01"}
    study = shops.make_single_source_study(
        "1 hour", daily, 24, models={"ridge": shops.RIDGE}, training={"max_rows": 1000}
    )
    sample = build_training_frame(
        Archive(study, load_sources(study, {"y": frame})),
        study.origins.list_until(shops.ORIGINS[1], "UTC")[0],
    )
    assert len(sample) == 1000
    assert sample["t"].dt.year.value_counts().drop(2024).between(85, 160).all()


@pytest.mark.parametrize("max_rows", [None, 600])
def test_estimators_for_each_series_give_the_same_however_they_are_split(max_rows):
    models = {"own": shops.RIDGE | {"per_series": True}}
    study = shops.make_single_source_study(
        "1 day", WEEKLY | {"to": "2024-04-01"}, 14, models=models, training={"max_rows": max_rows}
    )
    one, split = (run_backtest(study, sources={"y": generate_panel(6)}, workers=n) for n in (1, 4))
    assert (one.verdict, one.ok) == ("clean", True)
    pd.testing.assert_frame_equal(one.forecasts, split.forecasts, check_exact=True)
    assert (
        one.folds["train_rows"].tolist()
        == split.folds["train_rows"].tolist()
        == [max_rows or 6 * 889]
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [("All", "all"), ('"20,000"', 20_000), ("1e5", 10**5), ("lots", None), ("0", None)],
)
def test_max_rows_is_parsed_from_text(tmp_path, text, expected):
    file = shops.write_study(tmp_path)
    file.write_text(f"{file.read_text()}training: {{max_rows: {text}}}\n")
    if expected:
        assert load_study(file).training.max_rows == expected
    else:
        with pytest.raises(InputError, match=r"max_rows.*a whole number"):
            load_study(file)
