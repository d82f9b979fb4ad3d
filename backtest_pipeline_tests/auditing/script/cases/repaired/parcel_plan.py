"""Three-week parcel volumes for the sorting hub."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error

HERE = Path(__file__).resolve().parent
HORIZON = 21
log = logging.getLogger("parcel_plan")


def design_matrix(days):
    x = pd.get_dummies(days.dt.day_name(), dtype=float)
    x["years"] = (days - days.iloc[0]).dt.days / 365
    return x


def tune_alpha(x_fit, y_fit, x_eval, y_eval):
    scores = {}
    for alpha in np.logspace(-2, 2.5, 19):
        candidate = Ridge(alpha=alpha).fit(x_fit, y_fit)
        scores[alpha] = mean_squared_error(y_eval, candidate.predict(x_eval))
    return min(scores, key=scores.get)


def main():
    logging.basicConfig(level=logging.INFO)
    volumes = pd.read_csv(HERE / "data" / "parcels.csv", parse_dates=["ship_date"])
    x, y = design_matrix(volumes["ship_date"]), volumes["parcels"]
    x_train, x_test = x[:-HORIZON], x[-HORIZON:]
    y_train, y_test = y[:-HORIZON], y[-HORIZON:]

    k = len(x_train) - HORIZON
    alpha = tune_alpha(x_train[:k], y_train[:k], x_train[k:], y_train[k:])
    model = Ridge(alpha=alpha).fit(x_train, y_train)

    plan = volumes.tail(HORIZON).assign(planned=model.predict(x_test))
    log.info("alpha=%.3g mse=%.0f", alpha, mean_squared_error(y_test, plan["planned"]))
    (HERE / "output").mkdir(exist_ok=True)
    plan.to_csv(HERE / "output" / "parcel_plan.csv", index=False)


if __name__ == "__main__":
    main()
