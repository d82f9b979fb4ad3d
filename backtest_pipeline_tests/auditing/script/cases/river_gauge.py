"""Tomorrow's water level from the last three readings."""

import pandas as pd
from sklearn.linear_model import HuberRegressor

pegel = pd.read_csv("data/pegel.csv", sep=";", decimal=",")
pegel["Datum"] = pd.to_datetime(pegel["Datum"], dayfirst=True)
pegel.set_index("Datum", inplace=True)
print("missing readings:", pegel["Pegel_cm"].isna().sum())

# the logger drops out now and then
level = pegel["Pegel_cm"].interpolate(method="time")

lags = pd.concat({f"t-{k}": level.shift(k) for k in (1, 2, 3)}, axis=1)
table = lags.assign(measured=pegel["Pegel_cm"]).dropna()

fit_rows = table[table.index < "2023-11-01"]
check = table[table.index >= "2023-11-01"].copy()

reg = HuberRegressor(max_iter=500).fit(fit_rows[lags.columns], fit_rows["measured"])
check["predicted"] = reg.predict(check[lags.columns])
check["abs_error"] = (check["predicted"] - check["measured"]).abs()
print(check["abs_error"].describe())
