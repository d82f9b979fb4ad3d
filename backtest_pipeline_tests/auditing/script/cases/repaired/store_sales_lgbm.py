import lightgbm as lgb
import numpy as np
import pandas as pd

df = pd.read_parquet("data/store_sales.parquet")
df.sort_values(["store", "date"], inplace=True)
df.reset_index(drop=True, inplace=True)

# ---- features (two-week horizon, so no lag below 14) ----
df["dayofweek"] = df["date"].dt.day_of_week
df["log_sales"] = np.log1p(df["sales"])
for lag in (14, 21, 28):
    df[f"lag_{lag}"] = df.groupby("store")["log_sales"].shift(lag)
df.dropna(inplace=True)

FEATURES = ["store", "dayofweek", "lag_14", "lag_21", "lag_28"]
is_valid = df["date"] >= "2023-12-18"
trn, val = df[~is_valid], df[is_valid]

params = {"objective": "l2", "learning_rate": 0.08, "num_leaves": 15, "verbose": -1, "seed": 3}
booster = lgb.train(params, lgb.Dataset(trn[FEATURES], trn["log_sales"]), num_boost_round=80)

submission = val[["date", "store"]].copy()
submission["sales"] = np.expm1(booster.predict(val[FEATURES]))
submission.to_csv("submission.csv", index=False)
print("RMSLE", np.sqrt(np.mean((np.log1p(submission["sales"]) - val["log_sales"]) ** 2)))
