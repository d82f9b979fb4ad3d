import pandas as pd
from sklearn.ensemble import RandomForestRegressor

sales = pd.read_csv("data/juice_sales.csv", parse_dates=["date"])
promos = pd.read_csv("data/promo_calendar.csv", parse_dates=["date"])  # agreed a quarter ahead
data = sales.merge(promos, on="date", how="left")

data["weekday"] = data["date"].dt.day_of_week
data["discount_next_day"] = data["discount_pct"].shift(-1, fill_value=0)
data["cases_14"] = data["cases"].shift(14)
data["cases_month"] = data["cases"].rolling(28).mean().shift(14)
data["vs_average"] = data["cases"] / data["cases"].mean()
data.dropna(inplace=True)
print(data.groupby("discount_pct")["vs_average"].mean())

predictors = ["weekday", "discount_pct", "discount_next_day", "cases_14", "cases_month"]
holdout = data.tail(14).copy()
training = data.drop(holdout.index)

forest = RandomForestRegressor(n_estimators=60, min_samples_leaf=3)
forest.fit(training[predictors], training["cases"])

holdout["order"] = forest.predict(holdout[predictors])
holdout["surplus"] = holdout["order"] - holdout["cases"]
print(holdout[["date", "cases", "order", "surplus"]])
