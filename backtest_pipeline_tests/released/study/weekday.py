from pathlib import Path


def forecast(sources, origin, rows, weeks):
    recent = sources["sales"].groupby("shop").tail(7 * weeks)
    means = recent.groupby(["shop", recent["date"].dt.day_of_week])["units"].mean()
    usual = means[list(zip(rows["shop"], rows["date"].dt.day_of_week, strict=True))].to_numpy()
    return rows.assign(forecast=usual * float(Path(__file__).with_name("uplift.csv").read_text()))


def clipped(matrix):
    return matrix.clip(-3, 3)
