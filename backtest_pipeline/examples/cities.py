"""The synthetic cities of the rides example."""

from itertools import product

import numpy as np
import pandas as pd

_PREFIXES = ["", "Ober", "Nieder", "Neu", "Alt"]
_STEMS = """adler birken buchen eichen erlen eschen falken felsen fichten finken forch gold gruen
hasel hirsch kalten kirsch lerchen lichten linden moos muehl nuss reben ried rosen sand schwanen
silber sonnen stein tannen ulmen wald weiden wiesen"""
_ENDINGS = "au bach berg brugg brunn burg dorf egg feld furt hausen heim matt see tal wil"

MAX_CITIES = len(_PREFIXES) * len(_STEMS.split()) * len(_ENDINGS.split())

REGIONS = pd.DataFrame(
    [
        ("metropolitan", 14.0, -0.20, 1.0),
        ("lakes", 10.0, 0.25, 1.5),
        ("plateau", 7.0, -0.10, 0.0),
        ("jura", 4.5, 0.00, -2.0),
        ("alps", 6.0, 0.40, -4.0),
    ],
    columns=["region", "trips_per_thousand", "weekend_lift", "degrees_warmer"],
)


def generate_cities(count: int, random: np.random.Generator) -> pd.DataFrame:
    """Return `count` cities, largest first, with their region's attributes and mean daily trips."""
    names = [
        name
        for prefix in _PREFIXES
        for name in random.permutation(
            [
                "".join(parts).title()
                for parts in product([prefix], _STEMS.split(), _ENDINGS.split())
            ]
        )
    ]
    population = np.sort(4_000 + random.lognormal(np.log(30_000), 1.15, count))[::-1]
    region = random.integers(len(REGIONS), size=count)
    cities = REGIONS.iloc[region].reset_index(names="region_number")
    cities["city"] = names[:count]
    cities["population"] = population.round(-2).astype(int)
    typical_trips = cities["population"] / 1000 * cities["trips_per_thousand"]
    cities["level"] = typical_trips * random.lognormal(0, 0.2, count)
    cities["weekend_lift"] += random.normal(0, 0.05, count)
    return cities
