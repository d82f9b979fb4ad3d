# Shipment budget for the coming year: straight line times a monthly index.
import numpy as np
import pandas as pd
from statsmodels.tsa.seasonal import seasonal_decompose

sheet = pd.read_excel("data/cement.xlsx", sheet_name="Shipments", index_col="Month")
tonnes = sheet["Tonnes"].asfreq("MS")
n_fit = len(tonnes) - 12

decomposition = seasonal_decompose(tonnes.iloc[:n_fit], model="multiplicative")
month_index = decomposition.seasonal.groupby(lambda stamp: stamp.month).first()

history = tonnes.iloc[:n_fit]
adjusted = history / month_index.loc[history.index.month].to_numpy()
slope, intercept = np.polyfit(np.arange(n_fit), adjusted, deg=1)

next_year = tonnes.index[n_fit:]
trend = intercept + slope * np.arange(n_fit, n_fit + 12)
budget = pd.Series(trend * month_index.loc[next_year.month].to_numpy(), index=next_year)

print(budget.round())
print(f"MAPE {(budget / tonnes.iloc[n_fit:] - 1).abs().mean():.1%}")
