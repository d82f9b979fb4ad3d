"""Minimal single-source studies for the loading tests."""

import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.ingest.load import load_source

AVAILABILITY_KEYS = {"available_at", "available_after", "available_before", "available"}


def make_study(
    *, study_frequency="1 day", zone="Europe/Zurich", target=True, feature_columns=None, **source
):
    """Return a study with the source "s". Its column y is the target, unless `target` is false."""
    if not source.keys() & AVAILABILITY_KEYS:
        source["available_after"] = "0 hours"
    if "path" in source:
        source["path"] = str(source["path"])
    sources = {"s": source, "other": {"time": "t", "available_after": "0 hours"}}
    return Study(
        name="test",
        timezone=zone,
        frequency=study_frequency,
        target="s.y" if target else "other.y",
        sources=sources,
        origins={"at": ["2024-01-01"]},
        horizon=1,
        features={"columns": feature_columns} if feature_columns else None,
        models={"naive": {"seasonal_naive": 1}},
    )


def load_frame(columns, **declared):
    return load_source(make_study(**{"time": "t"} | declared), "s", pd.DataFrame(columns))


def load_path(path, **declared):
    return load_source(make_study(path=path, **{"time": "t"} | declared), "s")


def load_text(directory, text, **declared):
    (directory / "s.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_path(directory / "s.csv", **declared)


def format_utc(column):
    return column.dt.tz_convert("UTC").dt.strftime("%Y-%m-%d %H:%M").tolist()


def format_dates(column):
    return column.dt.strftime("%Y-%m-%d").tolist()
