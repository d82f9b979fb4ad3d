import runpy

import pandas as pd
import pytest

from backtest_pipeline.config.loading import load_study
from backtest_pipeline.examples.write import write_example

VALUE_COLUMNS = {"demand": "megawatts", "weather": "temperature"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_study(write_example("energy", tmp_path_factory.mktemp("energy")))


@pytest.fixture(scope="module")
def sources(study):
    frames = {name: pd.read_parquet(study.directory / s.path) for name, s in study.sources.items()}
    for name, frame in frames.items():
        frame["available_at"] = frame[study.sources[name].available_at].dt.tz_convert("UTC")
    return frames


@pytest.fixture(scope="module")
def origins(study):
    return study.origins.list_until(pd.Timestamp("2030-01-01", tz="UTC"), study.timezone)


def run_pipeline(pipeline, sources, origin):
    hours = pd.DataFrame({"hour": pd.date_range(origin, periods=24, freq="h")})
    rows = sources["demand"][["region"]].drop_duplicates().merge(hours, how="cross")
    return runpy.run_path(str(pipeline))["forecast"](sources, origin, rows)


def find_leaking_sources(pipeline, sources, origin):
    """Return the sources whose rows available from `origin` on change the forecast."""
    expected, leaking = run_pipeline(pipeline, sources, origin), []
    for name, column in VALUE_COLUMNS.items():
        changed = sources[name].copy()
        changed.loc[changed["available_at"] >= origin, column] += 10
        if not run_pipeline(pipeline, sources | {name: changed}, origin).equals(expected):
            leaking.append(name)
    return leaking


def test_the_pipeline_leaks_the_weather_alone_at_every_origin(study, sources, origins):
    leaks_by_origin = [
        find_leaking_sources(study.directory / "pipeline.py", sources, origin) for origin in origins
    ]
    assert leaks_by_origin == [["weather"]] * 5


def test_deleting_one_character_ends_the_leak(study, sources, origins, tmp_path):
    text = (study.directory / "pipeline.py").read_text()
    (tmp_path / "fixed.py").write_text(text.replace("<=", "<"))
    assert text.count("<=") == 1
    assert find_leaking_sources(tmp_path / "fixed.py", sources, origins[0]) == []


def test_the_fixed_pipeline_halves_the_error_of_last_week(study, sources, origins):
    actual = sources["demand"].set_index(["region", "hour"])["megawatts"]
    forecasts = []
    for origin in origins:
        known = {name: frame[frame["available_at"] < origin] for name, frame in sources.items()}
        forecasts.append(run_pipeline(study.directory / "pipeline.py", known, origin))
    pipeline_forecast = pd.concat(forecasts).set_index(["region", "hour"])["forecast"]
    last_week = actual.groupby("region").shift(168)
    errors = pd.DataFrame(
        {"ours": pipeline_forecast - actual, "last_week": last_week - actual}
    ).loc[pipeline_forecast.index]
    mae = errors.abs().mean(skipna=False)
    assert mae["ours"] < mae["last_week"] / 2
