"""Hourly electricity demand in three regions, and the weather forecasts that were issued for it."""

import numpy as np
import pandas as pd

_SEED = 50
_MEGAWATTS = {"north": 900.0, "centre": 1400.0, "south": 600.0}
_HOURS = pd.date_range("2025-01-06", "2025-03-09 23:00", freq="h", tz="Europe/Zurich", unit="us")
_ISSUED_AT = (6, 18)
_HOURS_AHEAD = 48


def generate_tables() -> dict[str, pd.DataFrame]:
    """Return the example's sources, by file name."""
    random = np.random.default_rng(_SEED)
    demand, weather = [], []
    for region, megawatts in _MEGAWATTS.items():
        temperature = _generate_temperature(random)
        demand.append(_generate_demand(random, region, megawatts, temperature))
        weather.append(_generate_weather_forecasts(random, region, temperature))
    return {"demand.parquet": pd.concat(demand), "weather.parquet": pd.concat(weather)}


def _generate_temperature(random: np.random.Generator) -> np.ndarray:
    """Return hourly temperatures with anomalies of a few days, and a peak each afternoon."""
    hours = np.arange(len(_HOURS))
    knots = hours[::36]
    anomalies = np.interp(hours, knots, random.normal(2, 4.5, len(knots)))
    return anomalies + 3 * np.cos(2 * np.pi * (_HOURS.hour.to_numpy() - 15) / 24)


def _generate_demand(
    random: np.random.Generator, region: str, megawatts: float, temperature: np.ndarray
) -> pd.DataFrame:
    profile = np.interp(_HOURS.hour, [0, 4, 8, 14, 18, 24], [0.8, 0.7, 1.1, 1.0, 1.2, 0.8])
    weekend = 0.12 * (_HOURS.day_of_week >= 5)
    heating = 0.02 * (5 - temperature)
    load = megawatts * (profile - weekend + heating + random.normal(0, 0.015, len(_HOURS)))
    return pd.DataFrame(
        {
            "region": region,
            "hour": _HOURS,
            "published_at": _HOURS + pd.Timedelta(hours=2),
            "megawatts": load.round(1),
        }
    )


def _generate_weather_forecasts(
    random: np.random.Generator, region: str, temperature: np.ndarray
) -> pd.DataFrame:
    issues = np.flatnonzero(_HOURS.hour.isin(_ISSUED_AT))
    issue = issues.repeat(_HOURS_AHEAD)
    lead_hours = np.tile(np.arange(_HOURS_AHEAD), len(issues))
    # Each issue has one bias, which grows with the lead time.
    error = random.normal(size=len(issues)).repeat(_HOURS_AHEAD) * (0.3 + 0.04 * lead_hours)
    is_in_range = issue + lead_hours < len(_HOURS)
    hour = (issue + lead_hours)[is_in_range]
    return pd.DataFrame(
        {
            "region": region,
            "hour": _HOURS[hour],
            "issued_at": _HOURS[issue[is_in_range]],
            "temperature": (temperature[hour] + error[is_in_range]).round(1),
        }
    )
