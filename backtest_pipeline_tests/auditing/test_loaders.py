import importlib
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, audit_loaders

SCRIPT = """
from pathlib import Path
import numpy as np
import pandas as pd

def load_raw_demand():
    return pd.read_parquet(Path(__file__).with_name("demand.parquet"))

def load_raw_weather():
    return pd.read_parquet(Path(__file__).with_name("weather.parquet"))

def transform(demand, weather, origin):
    weather = weather[weather["issued_at"] CUT origin].sort_values("issued_at")
    temperature = weather.groupby("hour")["temperature"].last()
    return demand[demand["reported_at"] < origin].set_index("hour")["demand"], temperature

def run_backtest(train_start, origin, days):
    demand, temperature = transform(load_raw_demand(), load_raw_weather(), pd.Timestamp(origin))
    demand = demand[demand.index >= train_start]
    line = np.polyfit(temperature[demand.index], demand, 1)
    return np.polyval(line, temperature[pd.date_range(origin, periods=24 * days, freq="h")])
"""
HOURS = pd.date_range("2026-01-01", "2026-03-31", freq="h")
ORIGIN = pd.Timestamp("2026-03-01")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write a module named `backtest`, beside its data, and import it."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"hour": HOURS, "temperature": rng.normal(5, 4, len(HOURS))})
    issued = [HOURS.floor("D") - pd.Timedelta(days=days) for days in (31, 1)]
    versions = [
        rows.assign(issued_at=times, temperature=rows["temperature"] + rng.normal())
        for times in issued
    ]
    pd.concat(versions, ignore_index=True).to_parquet(tmp_path / "weather.parquet")
    demand = {"demand": 900 - 9 * rows["temperature"], "reported_at": HOURS + pd.Timedelta("2h")}
    rows[["hour"]].assign(**demand).to_parquet(tmp_path / "demand.parquet")
    monkeypatch.syspath_prepend(tmp_path)

    def write(code):
        (tmp_path / "backtest.py").write_text(code)
        importlib.invalidate_caches()
        return importlib.import_module("backtest")

    yield write
    sys.modules.pop("backtest", None)


def load_documented_test():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "audit.md").read_text()
    (code,) = [b.split("```")[0] for b in page.split("```python\n") if "def test_no_leak" in b]
    assert len(code.splitlines()) < 10
    names = {}
    exec(code, names)
    return names["test_no_leak"]


def test_the_documented_test_passes_on_a_strict_cut(install):
    original = install(SCRIPT.replace("CUT", "<")).load_raw_weather
    load_documented_test()()
    assert sys.modules["backtest"].load_raw_weather is original


def test_an_inclusive_cut_leaks_the_weather_and_both_controls_pass(install):
    script = install(SCRIPT.replace("CUT", "<="))
    loaders = {"backtest.load_raw_demand": "reported_at", "backtest.load_raw_weather": "issued_at"}
    result = audit_loaders(lambda: script.run_backtest("2026-01-01", ORIGIN, 30), loaders, ORIGIN)
    assert result.leaking_sources == ["backtest.load_raw_weather"]
    assert result.used_sources == list(loaders)
    assert (result.findings[0].rows, result.findings[0].total) == (("at_origin",), 720)


def test_a_loader_that_is_never_called_or_does_not_exist_is_an_error(install):
    install(SCRIPT.replace("CUT", "<"))
    with pytest.raises(InputError, match=r'never called "backtest\.load_raw_weather"'):
        audit_loaders(lambda: [1.0], {"backtest.load_raw_weather": "issued_at"}, ORIGIN)
    with pytest.raises(InputError, match="Cannot find the loader"):
        audit_loaders(lambda: [1.0], {"backtest.load_weather": "issued_at"}, ORIGIN)
    with pytest.raises(InputError, match="state when its rows become known"):
        audit_loaders(lambda: [1.0], {"backtest.load_raw_weather": {}}, ORIGIN)


@pytest.mark.parametrize(("last_day", "verdict"), [("2026-02-25", "clean"), ("2026-02-26", "leak")])
def test_a_stated_delay_counts_from_the_end_of_the_period(install, last_day, verdict):
    # 26 February ends on the 27th at midnight, and two days after that is the origin itself.
    script = install(f"""
import pandas as pd
class Store:
    def load(self):
        return pd.Series(range(90), pd.date_range("2026-01-01", periods=90), dtype=float)
def run():
    return Store().load()[:"{last_day}"].tail(7)
""")
    stated = {"time": "index", "available_after": "2 days"}
    assert audit_loaders(script.run, {"backtest.Store.load": stated}, ORIGIN).verdict == verdict


@pytest.mark.parametrize(("cut", "verdict"), [("<", "clean"), ("<=", "leak")])
def test_stamps_may_be_dates_as_text_and_the_loader_imported_by_name(install, cut, verdict):
    script = install(f"""
import pandas as pd
def load():
    days = ["2026-02-20", "2026-02-21"]
    return pd.DataFrame({{"day": days, "sold": [3, 4], "booked": ["2026-02-22", "2026-03-04"]}})
fetch = load
def run():
    rows = fetch()
    return rows.loc[rows["booked"] {cut} "2026-03-01", "sold"].sum()
""")
    assert audit_loaders(script.run, {"backtest.load": "booked"}, ORIGIN).verdict == verdict


def test_a_loader_that_makes_the_cut_itself_is_inconclusive_and_no_leak(install):
    script = install(
        SCRIPT.replace("CUT", "<")
        + "def load_until(origin):\n    return load_raw_weather().query('issued_at < @origin')"
    )
    result = audit_loaders(
        lambda: script.load_until(ORIGIN)["temperature"].mean(),
        {"backtest.load_until": "issued_at"},
        ORIGIN,
    )
    assert result.verdict == "inconclusive"
