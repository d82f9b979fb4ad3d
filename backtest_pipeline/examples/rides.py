"""Daily trips in many cities, with every version of every row as it was published.

Arrays have a row for each day and a column for each city. A day's random numbers depend on its
date alone, so an archive that ends later holds the same rows and adds new ones.
"""

from dataclasses import dataclass
from datetime import date, timedelta
from zlib import crc32

import holidays
import numpy as np
import pandas as pd
from scipy.special import ndtr

from backtest_pipeline.examples.cities import generate_cities

LAST_DAY = date(2026, 1, 7)
ZONE = "Europe/Zurich"

_SEED = 2025
_WEATHER_LEADS = (7, 3, 1)
_MAX_NOTICE_DAYS = 21
_DAYS_UNTIL_FINAL = 7
_BLOCK_DAYS = 64  # days that share one random generator


@dataclass(frozen=True)
class _Simulation:
    cities: pd.DataFrame
    days: pd.DatetimeIndex

    def get_city_attribute(self, name: str) -> np.ndarray:
        return self.cities[name].to_numpy()

    def draw_normal(self, stream_name: str, window: int = 1) -> np.ndarray:
        """Return standard normal draws. Days less than `window` apart are correlated."""
        first, last = self.days[0].toordinal() - window + 1, self.days[-1].toordinal()
        shape = (_BLOCK_DAYS, len(self.cities))
        blocks = [
            np.random.default_rng([_SEED, crc32(stream_name.encode()), block]).normal(size=shape)
            for block in range(first // _BLOCK_DAYS, last // _BLOCK_DAYS + 1)
        ]
        draws = np.concatenate(blocks)[first % _BLOCK_DAYS :]
        return sum(draws[n : n + len(self.days)] for n in range(window)) / np.sqrt(window)

    def draw_uniform(self, stream_name: str) -> np.ndarray:
        return ndtr(self.draw_normal(stream_name))

    def draw_regional_normal(self, stream_name: str, window: int) -> np.ndarray:
        """Return standard normal draws that are strongly correlated within a region."""
        shared = self.draw_normal(f"{stream_name} in the region", window)[
            :, self.get_city_attribute("region_number")
        ]
        return 0.9 * shared + np.sqrt(1 - 0.9**2) * self.draw_normal(stream_name, window)

    def build_rows(
        self,
        where: np.ndarray,
        available_at_column: str,
        hours: np.ndarray | int,
        **values: np.ndarray,
    ) -> pd.DataFrame:
        """Return the cells in `where`, available `hours` of wall-clock time after their day
        begins.
        """
        day, city = np.nonzero(where)
        dates = self.days[day]
        available_at = dates + np.broadcast_to(hours, where.shape)[where].astype("m8[h]")
        keys = {
            "city": self.cities["city"].array.take(city),
            "date": dates,
            available_at_column: available_at,
        }
        return pd.DataFrame(keys | {name: cells[where] for name, cells in values.items()})


def generate_tables(cities: int, weeks: int, until: date | None = None) -> dict[str, pd.DataFrame]:
    """Return the sources by file name, as published by the end of `until` or `LAST_DAY`.

    History starts `weeks` before the earlier of the two, so a live archive never loses a row.
    """
    last = until or LAST_DAY
    first = min(last, LAST_DAY) - timedelta(weeks=weeks)
    simulation = _Simulation(
        generate_cities(cities, np.random.default_rng(_SEED)),
        pd.date_range(first, last + timedelta(days=_MAX_NOTICE_DAYS), unit="us"),
    )
    is_open = _generate_open_mask(simulation, weeks)
    wetness, temperature = _generate_weather(simulation)
    discount, promotions = _generate_promotions(simulation, is_open)
    trips = _generate_trips(simulation, _to_rainfall(wetness), temperature, discount)
    forecasts = _generate_weather_forecasts(simulation, wetness, temperature)
    return {
        "trips.parquet": _select_published(
            _generate_reports(simulation, trips, is_open), "reported_at", last
        ),
        "weather.parquet": _select_published(forecasts, "issued_at", last),
        "promotions.csv": _select_published(promotions, "confirmed_at", last),
        "planners.csv": _select_published(
            _generate_plans(simulation, trips, is_open), "issued_at", last
        ),
        "cities.csv": simulation.cities[["city", "region", "population"]],
    }


def build_study_fields(cities: pd.DataFrame, weeks: int, until: date | None) -> dict[str, str]:
    """Return the study template's values: its origins, its holdout, and the three largest
    cities.
    """
    # A backtest's last week of actuals has settled, with two days to spare.
    day = until or LAST_DAY - timedelta(days=7 + _DAYS_UNTIL_FINAL + 2)
    last = day - timedelta(days=day.weekday())
    first = last - timedelta(weeks=min(8 if until else 26, weeks // 3) - 1)
    holdout = last - timedelta(weeks=max(1, min(26, weeks // 3) // 3) - 1)
    return {
        "holdout": "# holdout: {from: DATE}" if until else f"holdout: {{from: {holdout}}}",
        "span": f"from: {first}" if until else f"from: {first}, to: {last}",
        "critical": ", ".join(cities["city"][:3]),
    }


def _select_published(
    versions: list[pd.DataFrame], available_at_column: str, last: date
) -> pd.DataFrame:
    rows = pd.concat(versions, ignore_index=True)
    rows = rows[rows[available_at_column] < pd.Timestamp(last + timedelta(days=1))]
    rows = rows.sort_values(available_at_column, kind="stable", ignore_index=True)
    return rows.assign(**{available_at_column: rows[available_at_column].dt.tz_localize(ZONE)})


def _generate_open_mask(simulation: _Simulation, weeks: int) -> np.ndarray:
    """One city in 25 opens late, the last of them during the backtest."""
    opens = np.zeros(len(simulation.cities))
    late = opens[9::25]
    late[:] = np.linspace(0.88, 0.3, len(late)) * 7 * weeks
    return np.arange(len(simulation.days))[:, None] >= opens


def _generate_weather(simulation: _Simulation) -> tuple[np.ndarray, np.ndarray]:
    summer = np.cos(2 * np.pi * (simulation.days.day_of_year.to_numpy()[:, None] - 200) / 365.25)
    anomaly = 3.5 * simulation.draw_regional_normal("temperature", window=5)
    return simulation.draw_regional_normal(
        "rain", window=2
    ), 10 + 9 * summer + simulation.get_city_attribute("degrees_warmer") + anomaly


def _to_rainfall(wetness: np.ndarray) -> np.ndarray:
    """Return rainfall in millimetres, which is positive on about two days in five."""
    return 9 * np.maximum(wetness - 0.25, 0)


def _generate_weather_forecasts(
    simulation: _Simulation, wetness: np.ndarray, temperature: np.ndarray
) -> list[pd.DataFrame]:
    versions = []
    for lead in _WEATHER_LEADS:
        noise_scale = 0.15 + 0.07 * lead
        forecast_wetness = np.sqrt(
            1 - noise_scale**2
        ) * wetness + noise_scale * simulation.draw_regional_normal(f"rain {lead}", 1)
        forecast_temperature = temperature + 4 * noise_scale * simulation.draw_regional_normal(
            f"temperature {lead}", 1
        )
        values = {
            "rain": _to_rainfall(forecast_wetness).round(1),
            "temperature": forecast_temperature.round(1),
        }
        versions.append(
            simulation.build_rows(
                np.full(forecast_wetness.shape, True), "issued_at", 5 - 24 * lead, **values
            )
        )
    return versions


def _generate_promotions(
    simulation: _Simulation, is_open: np.ndarray
) -> tuple[np.ndarray, list[pd.DataFrame]]:
    """Return the applied discounts, and the versions that confirm and cancel them."""
    planned = is_open & (simulation.draw_uniform("promotion") < 0.06)
    cancelled = planned & (simulation.draw_uniform("cancellation") < 0.1)
    discount = np.ceil(3 * simulation.draw_uniform("discount")) / 10
    notice = 1 + np.ceil((_MAX_NOTICE_DAYS - 1) * simulation.draw_uniform("notice"))
    office_hour = 9 + np.floor(8 * simulation.draw_uniform("office hour"))
    return discount * (planned & ~cancelled), [
        simulation.build_rows(
            planned, "confirmed_at", office_hour - 24 * notice, discount=discount
        ),
        simulation.build_rows(
            cancelled, "confirmed_at", office_hour - 24 * (notice // 2), discount=0 * discount
        ),
    ]


def _generate_trips(
    simulation: _Simulation, rain: np.ndarray, temperature: np.ndarray, discount: np.ndarray
) -> np.ndarray:
    weekday = simulation.days.day_of_week.to_numpy()[:, None]
    calendar = holidays.country_holidays("CH", subdiv="ZH")
    holiday = np.array([day in calendar for day in simulation.days.date])[:, None]
    lift = (
        np.array([-0.06, -0.02, 0, 0.03, 0.12, 0.05, -0.12])[weekday]
        + (weekday >= 5) * simulation.get_city_attribute("weekend_lift")
        - 0.35 * holiday
        - 0.09 * np.sqrt(rain)
        + 0.018 * (np.minimum(temperature, 24) - 10)
        + 1.1 * discount
        + 0.08 * simulation.draw_normal("drift", window=90)
        + 0.04 * simulation.draw_normal("day")
    )
    expected = simulation.get_city_attribute("level") * np.exp(lift)
    return np.maximum(expected + np.sqrt(expected) * simulation.draw_normal("riders"), 0)


def _generate_reports(
    simulation: _Simulation, trips: np.ndarray, is_open: np.ndarray
) -> list[pd.DataFrame]:
    """Return a first report at 04:00 the next day or up to two days later, then two revisions."""
    first_delay_days = 1 + np.digitize(simulation.draw_uniform("delay"), [0.88, 0.96])
    missing_share = 0.04 + 0.12 * simulation.draw_uniform("missing")
    return [
        simulation.build_rows(
            is_open, "reported_at", 24 * days + 4, trips=np.rint(trips * share).astype(int)
        )
        for days, share in [
            (first_delay_days, 1 - missing_share),
            (4, 1 - missing_share / 4),
            (_DAYS_UNTIL_FINAL, 1),
        ]
    ]


def _generate_plans(
    simulation: _Simulation, trips: np.ndarray, is_open: np.ndarray
) -> list[pd.DataFrame]:
    """Return next week's planned trips, issued Fridays at 16:00: biased high, and none for week
    32.
    """
    planned_trips = trips * np.exp(0.04 + 0.14 * simulation.draw_normal("plan", window=7))
    is_planned = simulation.days.isocalendar()["week"].to_numpy(int)[:, None] != 32
    issue_hours = 16 - 24 * (simulation.days.day_of_week.to_numpy()[:, None] + 3)
    return [
        simulation.build_rows(
            is_open & is_planned, "issued_at", issue_hours, plan=np.rint(planned_trips).astype(int)
        )
    ]
