import pandas as pd

from backtest_pipeline import run_backtest
from backtest_pipeline_tests.live_shops import invoke_cli


def test_the_sums_are_the_tills_and_their_quantiles_serve_as_promised(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert invoke_cli("init", "retail", "--example", "retail").exit_code == 0
    result = run_backtest("retail", audit=False)
    assert (result.ok, result.summary()["winner"]) == (True, "linear")
    lead_times = result.totals.query("level == 'series' and periods == 14")
    served = (lead_times["actual"] <= lead_times["q0.9"]).groupby(lead_times["model"]).mean()
    assert served.between(0.85, 0.95).all()

    till = pd.read_csv("retail/till.csv", parse_dates=["sold_at"])
    sold = till["units"][till["sold_at"].between("2024-12-23", "2025-01-06")].sum()
    assert result.totals.query("level == 'total' and periods == 14")["actual"].iloc[0] == sold
