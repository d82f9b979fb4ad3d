"""Seeded synthetic inputs for the scripts in this folder. They land in data/."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

DATA = Path(__file__).resolve().parent / "data"
DATA.mkdir(exist_ok=True)
gen = np.random.default_rng(2101)
N = 365
dates = pd.date_range("2023-01-01", periods=N)
step = np.arange(N)
weekly = np.sin(2 * np.pi * dates.day_of_week.to_numpy() / 7)


def ar(phi, sd, size=N):
    return lfilter([1], [1, -phi], gen.normal(0, sd, size))


def save(name, **columns):
    pd.DataFrame(columns).to_csv(DATA / name, index=False)


stores = []
for store in (1, 2, 3, 4):
    sales = gen.poisson(50 + 9 * store + 11 * weekly + ar(0.95, 2))
    stores.append(pd.DataFrame({"date": dates, "store": store, "sales": sales}))
pd.concat(stores).to_parquet(DATA / "store_sales.parquet", index=False)

level = (180 + ar(0.9, 6)).round(1)
level[[23, 24, 71, 118, 160, 161, 162, 230, 288, 311, 322, 323, 334, 347, 356]] = np.nan
gauge = pd.DataFrame({"Datum": dates.strftime("%d.%m.%Y"), "Pegel_cm": level})
gauge.to_csv(DATA / "pegel.csv", sep=";", decimal=",", index=False)

months = pd.date_range("2016-01-01", periods=96, freq="MS")
tonnes = (800 + 4 * np.arange(96)) * (1 - 0.2 * np.cos(months.month.to_numpy() * np.pi / 6))
book = pd.DataFrame({"Month": months, "Tonnes": (tonnes + ar(0.3, 25, 96)).round(1)})
with pd.ExcelWriter(DATA / "cement.xlsx") as writer:
    book.to_excel(writer, sheet_name="Shipments", index=False)
    pd.DataFrame({"Note": ["Bulk and bagged"]}).to_excel(writer, sheet_name="About", index=False)

parcels = 900 + 0.3 * step + 70 * weekly + ar(0.5, 45)
save("parcels.csv", ship_date=dates, parcels=parcels.round().astype(int))

save("reservoir.csv", date=dates, inflow=(40 + ar(0.8, 3)).round(2))

visits = 2000 + 1.5 * step + 260 * weekly + ar(0.4, 90)
visits[[40, 133, 201, 275, 344, 358]] *= 1.9
save("traffic.csv", Date=dates, Sessions=visits.round().astype(int))

event = (gen.random(N) < 0.12).astype(int)
covers = 140 + 25 * weekly + 45 * event + ar(0.7, 9)
save("covers.csv", day=dates, covers=covers.round().astype(int), event_booked=event)

discount = gen.choice([0, 10, 25], N, p=[0.7, 0.2, 0.1])
save("juice_sales.csv", date=dates, cases=gen.poisson(80 + 12 * weekly + 1.6 * discount))
save("promo_calendar.csv", date=dates, discount_pct=discount)

close = 55 * np.exp(np.cumsum(gen.normal(0.0004, 0.012, N)))
save("freight.csv", Date=dates, Rate=close.round(3), Volume=gen.integers(800, 2400, N))

save("ozone.csv", date=dates, o3=(58 - 18 * np.cos(step / 58) + ar(0.7, 5)).round(1))
