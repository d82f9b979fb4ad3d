# walk-forward validation of an autoregression, one day at a time
from math import sqrt

from pandas import read_csv
from sklearn.metrics import mean_squared_error
from statsmodels.tsa.ar_model import AutoReg

series = read_csv("data/reservoir.csv", index_col=0, parse_dates=True).squeeze("columns")
values = series.to_numpy()
start = len(values) - 30

predictions = []
for t in range(start, len(values)):
    window = values[t - 120 : t + 1]
    fitted = AutoReg(window, lags=3).fit()
    yhat = fitted.forecast(steps=1)[0]
    predictions.append(yhat)
    print(f"day {t}: forecast {yhat:.2f}, observed {values[t]:.2f}")

print(f"RMSE: {sqrt(mean_squared_error(values[start:], predictions)):.3f}")
