"""Daily trips by city, with every version of the counts, the rain and the promotions."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

LAST_SUNDAY = pd.Timestamp("2025-12-28")
AVAILABLE_AT_COLUMNS = {
    "trips": "reported_at",
    "weather": "issued_at",
    "promotions": "confirmed_at",
}


def write_rides(shape, directory, random):
    """Write three sources, and return the study of them, with a baseline as its only model."""
    for name, rows in _generate_sources(shape.periods, shape.series, random).items():
        rows = rows.rename(columns={"stamp": AVAILABLE_AT_COLUMNS[name]})
        rows.to_parquet(directory / f"{name}.parquet", index=False)
    sources = {
        name: {
            "path": f"{name}.parquet",
            "series": "city",
            "time": "date",
            "available_at": available_at_column,
        }
        for name, available_at_column in AVAILABLE_AT_COLUMNS.items()
    }
    sources["promotions"]["absent"] = {"discount": 0}
    mondays = pd.date_range(end=LAST_SUNDAY, periods=shape.origins, freq="W-MON").date
    return {
        "frequency": "1 day",
        "target": "trips.trips",
        "sources": sources,
        "origins": {"every": "Monday 06:00", "from": str(mondays[0]), "to": str(mondays[-1])},
        "training": {"window": "expanding"},
        "features": {
            "seasonal_lags": {"season": 7, "count": 4},
            "recent_means": [7, 28],
            "calendar": ["weekday", "month"],
            "columns": ["weather.rain", "promotions.discount"],
        },
        "models": {"naive": {"seasonal_naive": 7}},
    }


def _generate_sources(days, cities, random):
    names = [f"city_{number:05}" for number in range(cities)]
    cells = pd.MultiIndex.from_product(
        [pd.date_range(end=LAST_SUNDAY, periods=days), names], names=["date", "city"]
    ).to_frame(index=False)
    size, day = len(cells), np.arange(days).repeat(cities)

    def make_version(hours_after_midnight, **values):
        delay = pd.to_timedelta(hours_after_midnight, unit="h")
        return cells.assign(stamp=cells["date"].dt.tz_localize("UTC") + delay, **values)

    rain = random.standard_normal(size)
    discount = np.where(random.random(size) < 0.08, random.integers(1, 3, size) / 10, 0)
    shocks = 0.03 * random.standard_normal((days, cities))
    effects = lfilter([1], [1, -0.9], shocks, axis=0).reshape(-1) + 0.1 * rain + 1.5 * discount
    for length, amplitude in ((7, 0.15), (365, 0.1)):
        effects += amplitude * np.sin(2 * np.pi * day / length)
    trips = random.poisson(np.tile(random.lognormal(6, 1, cities), days) * np.exp(effects))

    # A count first comes two days after its day ends, about 4% low, and is put right a week later.
    early = np.rint(trips * random.normal(0.96, 0.02, size)).astype(np.int64)
    weather = [make_version(25, rain=rain)]
    for days_ahead, correlation in enumerate(np.linspace(0.95, 0.39, 8)):
        noise = np.sqrt(1 - correlation**2) * random.standard_normal(size)
        expected = correlation * (correlation * rain + noise)
        weather.append(make_version(3 - 24 * days_ahead, rain=expected))
    notice = random.integers(1, 15, size)
    return {
        "trips": pd.concat([make_version(72, trips=early), make_version(240, trips=trips)]),
        "weather": pd.concat(weather),
        "promotions": make_version(12 - 24 * notice, discount=discount)[discount > 0],
    }
