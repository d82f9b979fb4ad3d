"""Next-day freight rate from returns, refitted every ten days."""

import numpy as np
import pandas as pd
from sklearn.linear_model import BayesianRidge

INPUTS = ["ret", "ret_5d", "volume_z"]


def prepare(path):
    px = pd.read_csv(path, parse_dates=["Date"])
    px["ret"] = np.log(px["Rate"]).diff()
    px["ret_5d"] = px["ret"].rolling(5).sum()
    so_far = px["Volume"].expanding(20)
    px["volume_z"] = (px["Volume"] - so_far.mean()) / so_far.std()
    px["next_ret"] = px["ret"].shift(-1)
    px["next_date"] = px["Date"].shift(-1)
    return px.dropna().reset_index(drop=True)


def walk_forward(px, first, every=10):
    blocks = []
    for i in range(first, len(px), every):
        past, block = px.iloc[:i], px.iloc[i : i + every]
        model = BayesianRidge().fit(past[INPUTS], past["next_ret"])
        rate = block["Rate"] * np.exp(model.predict(block[INPUTS]))
        actual = block["Rate"] * np.exp(block["next_ret"])
        blocks.append(pd.DataFrame({"Date": block["next_date"], "actual": actual, "fc": rate}))
    return pd.concat(blocks, ignore_index=True)


if __name__ == "__main__":
    prices = prepare("data/freight.csv")
    results = walk_forward(prices, first=len(prices) - 50)
    print("MAE", (results["fc"] - results["actual"]).abs().mean())
