"""A panel of counts, each of which is final as soon as its period ends."""

import numpy as np
import pandas as pd

FREQUENCIES = {"hour": ("h", 24), "day": ("D", 7), "week": ("W-MON", 52), "month": ("MS", 12)}


def write_panel(shape, directory, random):
    """Write panel.parquet, and return the study of it, with a baseline as its only model."""
    alias, season = FREQUENCIES[shape.frequency]
    dates = pd.date_range(end="2025-12-01", periods=shape.periods, freq=alias)
    counts = np.empty((shape.series, shape.periods), np.float32)
    angles = np.arange(shape.periods) * (2 * np.pi / season)
    for row in counts:  # a level of its own, which wanders, times a seasonal wave
        walk = np.cumsum(0.01 * random.standard_normal(shape.periods))
        wave = 0.3 * np.sin(angles + random.random())
        row[:] = random.poisson(random.lognormal(2, 1) * np.exp(walk + wave))
    # Numbered without padding, so that the file's order is not that of the names.
    names = [f"s{number}" for number in range(shape.series)]
    columns = {
        "unique_id": pd.Categorical(names, categories=names).repeat(shape.periods),
        "ds": np.tile(dates.to_numpy(), shape.series),
        "y": counts.reshape(-1),
    }
    pd.DataFrame(columns, copy=False).to_parquet(directory / "panel.parquet", index=False)

    # A value that is known as its period ends is known to an origin a minute later.
    origins = dates[-shape.horizon :: -shape.step][: shape.origins] + pd.Timedelta(minutes=1)
    return {
        "frequency": f"1 {shape.frequency}",
        "target": "panel.y",
        "sources": {"panel": {"path": "panel.parquet", "available_after": "0 days"}},
        "origins": {
            "every": f"{shape.step} {shape.frequency}s",
            "from": str(origins[-1]),
            "to": str(origins[0]),
        },
        "models": {"naive": {"seasonal_naive": season}},
    }
