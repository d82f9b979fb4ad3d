"""A finding names the cause that is there, through each of the three ways into the audit."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import audit, audit_loaders, run_backtest
from backtest_pipeline.runtime.tracing import seccomp
from backtest_pipeline_tests import shops

DAYS = pd.date_range("2024-01-01", periods=100)
MIDNIGHT = pd.Timestamp("2024-03-27")  # 14 days before the data ends
MORNING = MIDNIGHT + pd.Timedelta(hours=6)
RANDOM = np.random.default_rng(0)
SALES = pd.DataFrame({"date": DAYS, "y": RANDOM.normal(100, 10, 100)})
STAMPED = SALES.assign(available_at=DAYS + pd.Timedelta(days=1))
TWO = pd.concat([STAMPED.assign(shop=shop) for shop in "ab"], ignore_index=True)


def load():
    return SALES.copy()


def run_audit(forecast, table=STAMPED, origin=MORNING, **options):
    options = {"unrevised": ["t"], "isolate": False} | options
    return audit(lambda sources, _: forecast(sources["t"]), {"t": table}, origin, **options)


def audit_with_loader(forecast, origin):
    delay = {"time": "date", "available_after": "0 hours"}
    return audit_loaders(lambda: forecast(load()), {f"{__name__}.load": delay}, origin)


def audit_in_study(tmp_path, level, origin):
    (tmp_path / "mine.py").write_text(
        "def forecast(sources, origin, rows):\n"
        "    d = sources['y']\n"
        f"    return rows.assign(forecast={level})\n"
    )
    model = {"function": "mine:forecast", "raw": True}
    study = shops.make_single_source_study("1 day", str(origin), 7, models={"mine": model})
    study.set_directory(tmp_path)
    table = SALES.rename(columns={"date": "t"}).assign(s="a")
    checks = run_backtest(study, sources={"y": table}, workers=1).checks
    return "\n".join(check.message for check in checks if not check.passed)


def is_split_diagnosis(message):
    return "by position" in message and "fixed date" in message and "Look for" not in message


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (lambda d: d[:-14], {}),
        (lambda d: d[:-20], {}),
        (lambda d: d[: int(len(d) * 0.86)], {}),
        (lambda d: d[d["date"] <= d["date"].max() - pd.Timedelta(days=14)], {}),
        (lambda d: d.groupby("shop").head(-14).query("shop == 'a'"), {"table": TWO}),
        (lambda d: d[:-14], {"unrevised": []}),
        (lambda d: d[:86], {"unrevised": []}),
    ],
)
def test_a_split_that_slides_is_named(train, options):
    assert is_split_diagnosis(str(run_audit(lambda d: train(d)["y"].mean(), **options)))


@pytest.mark.parametrize(
    ("forecast", "cause"),
    [
        (lambda d: d["y"][d["date"] < MIDNIGHT].sum() / len(d), "Look for a count or a newest"),
        (lambda d: d["y"][:-7].mean(), "a split that lies after the origin"),
        (lambda d: d["y"].rolling(7, center=True).mean().dropna()[:83].mean(), "Column: y"),
    ],
)
def test_other_leaks_are_not_put_down_to_a_split_that_slides(forecast, cause):
    message = str(run_audit(forecast))
    assert cause in message and "by position" not in message


def is_delay_diagnosis(message):
    named = "By the stated delay, the value for 2024-03-26 becomes known exactly at the origin"
    return named in message and "shorter delay" in message and "<=" not in message


def compute_mean_before_midnight(table):
    return table["y"][table["date"] < MIDNIGHT].mean()


def test_a_delay_that_ends_at_the_origin_is_named_and_the_way_out_works():
    assert is_delay_diagnosis(str(run_audit(compute_mean_before_midnight, origin=MIDNIGHT)))
    assert (
        run_audit(compute_mean_before_midnight, origin=MIDNIGHT + pd.Timedelta(minutes=1)).verdict
        == "clean"
    )


@pytest.mark.parametrize("origin", [MIDNIGHT, MORNING])
def test_only_code_that_compares_availability_is_sent_to_look_for_its_less_or_equal(origin):
    def by_availability(table):
        return table["y"][table["available_at"] <= origin].mean()

    assert "Look for <=" in str(run_audit(by_availability, origin=origin, unrevised=[]))
    message = run_audit(compute_mean_before_midnight, origin=origin, unrevised=[])
    assert message.verdict == "leak" and "<=" not in str(message)


def test_a_cut_that_takes_the_origins_own_period_is_a_less_or_equal():
    table = SALES.assign(available_at=DAYS)
    message = str(run_audit(lambda d: d["y"][d["date"] <= MIDNIGHT].mean(), table, MIDNIGHT))
    assert "Look for <=" in message


@pytest.mark.slow
def test_loaders_get_the_same_causes():
    assert is_split_diagnosis(str(audit_with_loader(lambda d: d["y"][:-14].mean(), MORNING)))
    assert is_delay_diagnosis(str(audit_with_loader(compute_mean_before_midnight, MIDNIGHT)))


@pytest.mark.slow
def test_a_study_gets_the_same_causes(tmp_path):
    assert is_split_diagnosis(audit_in_study(tmp_path, "d['y'][:-14].mean()", MORNING))
    assert is_delay_diagnosis(
        audit_in_study(tmp_path, "d['y'][d['t'] < '2024-03-27'].mean()", MIDNIGHT)
    )
    message = audit_in_study(tmp_path, "d['y'].mean()", MORNING)
    assert "first published after the origin" in message and "series" not in message


ONE_SERIES = {
    "a unit": STAMPED.assign(unit="kg"),
    "dates as text": STAMPED.assign(date=DAYS.strftime("%Y-%m-%d")),
    "an id for each row": STAMPED.assign(id=[f"r{n}" for n in range(100)]),
}


@pytest.mark.parametrize("table", ONE_SERIES.values(), ids=ONE_SERIES)
def test_one_series_is_not_taken_for_many(table):
    def known(table, values):
        return values[table["available_at"] < MORNING].mean()

    message = str(run_audit(lambda d: known(d, d["y"].shift(-1)), table))
    assert "Changing 14 rows first published after the origin" in message and "window" in message
    assert "series" not in message and "encoder" not in message
    assert run_audit(lambda d: known(d, d["y"].shift(1)), table).verdict == "clean"


def test_events_of_many_series_are_many_though_no_two_coincide():
    times = DAYS[0] + pd.to_timedelta(np.sort(RANDOM.integers(0, 100 * 86_400, 100)), unit="s")
    events = SALES.assign(date=times, available_at=times, shop=["a", "b"] * 50)
    assert (
        run_audit(lambda d: compute_mean_before_midnight(d) / d["shop"].nunique(), events).verdict
        == "leak"
    )


def test_with_many_series_a_new_one_still_shows_a_scaler():
    message = str(run_audit(lambda d: compute_mean_before_midnight(d) / d["y"].mean(), TWO))
    assert "series that appear after the origin" in message and "scaler or encoder" in message


@pytest.mark.parametrize(
    "values",
    [RANDOM.normal(size=100), RANDOM.integers(0, 2, 100), RANDOM.random(100) < 0.5],
    ids=["numbers", "0 or 1", "true or false"],
)
def test_a_source_that_a_line_is_fitted_to_is_used_and_one_that_nothing_reads_is_not(values):
    def line(sources, origin):
        y, x = (t[t["available_at"] < origin] for t in (sources["sales"], sources["weather"]))
        x = x["x"].to_numpy(float)
        return np.polyval(np.polyfit(x[: len(y)], y["y"], 1), x[len(y) :])

    weather = pd.DataFrame({"date": DAYS, "x": values, "available_at": DAYS - pd.Timedelta(days=7)})
    sources = {"sales": STAMPED, "weather": weather, "idle": weather}
    result = audit(line, sources, MORNING, isolate=False)
    assert (result.used_sources, result.unused_sources) == (["sales", "weather"], ["idle"])


def write_in_subprocess(values, path):
    """As Polars does, it writes without Python's knowing."""
    subprocess.run(["tee", path], input=values.to_csv().encode(), stdout=subprocess.DEVNULL)


@pytest.mark.skipif(sys.platform == "win32", reason="needs tee and links")
@pytest.mark.parametrize("by_the_system", [True, False])
def test_a_file_that_the_run_wrote_is_no_bypass_and_an_older_one_is(
    tmp_path, monkeypatch, by_the_system
):
    if not by_the_system:
        monkeypatch.setattr(seccomp, "is_supported", lambda: False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    SALES.to_csv("old.csv")

    def through(read):
        def forecast(table):
            write_in_subprocess(table[table["date"] < MIDNIGHT], "link/own.csv")
            return pd.read_csv(read)["y"].mean() + compute_mean_before_midnight(table)

        return run_audit(forecast, isolate=True).verdict

    assert [through("real/own.csv"), through("old.csv")] == ["clean", "bypass"]
