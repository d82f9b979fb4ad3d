import os
from pathlib import Path


def forecast(sources, origin, rows, weeks):
    recent = sources["sales"].groupby("shop").tail(7 * weeks)
    means = recent.groupby(["shop", recent["date"].dt.day_of_week])["units"].mean()
    values = means[list(zip(rows["shop"], rows["date"].dt.day_of_week, strict=True))].to_numpy()
    uplift = float(Path(__file__).with_name("uplift.csv").read_text())
    return rows.assign(forecast=values * uplift + float(os.environ["SHOPS_OFFSET"]))
