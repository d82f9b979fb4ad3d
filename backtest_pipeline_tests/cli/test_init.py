import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from backtest_pipeline import run_backtest
from backtest_pipeline.cli import main
from backtest_pipeline.config.loading import load_study
from backtest_pipeline.ingest.load import load_source
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.ingest import receipt_log

DELAY = ["--available-after", "1 day"]
DAYS = pd.date_range("2024-01-01", periods=84)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)


@pytest.fixture
def interactive_terminal(monkeypatch):
    monkeypatch.setattr(sys.modules["backtest_pipeline.cli.init"], "_is_interactive", lambda: True)


def run_command(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def run_init(frame, *options, stdin=None):
    frame.to_csv("mine.csv", index=False)
    return run_command("init", "study", "--from", "mine.csv", *options, stdin=stdin)


def propose_study(frame, *options, stdin=None):
    completed = run_init(frame, *options, stdin=stdin)
    assert completed.exit_code == 0, completed.output
    study = load_study("study")
    return study, study.sources["data"]


def build_long_frame(times=DAYS, **keys):
    frame = pd.MultiIndex.from_product([*keys.values(), times], names=[*keys, "date"])
    return frame.to_frame(index=False).assign(sales=generate_noise(len(frame)))


def generate_noise(count, seed=0):
    return np.random.default_rng(seed).integers(100, 900, count)


def test_a_file_of_ones_own_reaches_a_report_in_three_commands():
    assert run_init(build_long_frame(), *DELAY, "--first-origin", "2024-03-18").exit_code == 0
    assert run_command("plan", "study").exit_code == 0
    completed = run_command("run", "study")
    assert completed.exit_code == 0, completed.output
    assert "Verdict: clean" in completed.stdout
    assert Path("results/study/report.html").exists()


@pytest.mark.parametrize(
    ("frame", "series", "target"),
    [
        (build_long_frame(), (), "sales"),
        (build_long_frame(shop=["a", "b"]).assign(price=1.5, note="x"), ("shop",), "sales"),
        (build_long_frame(sales_region=["a", "b"]), ("sales_region",), "sales"),
        (build_long_frame(store=[1, 2], item=[40190, 40240]), ("store", "item"), "sales"),
        (
            build_long_frame(filiale=[1, 2, 3]).assign(promo=lambda f: f["sales"] % 2),
            ("filiale",),
            "sales",
        ),
        (
            build_long_frame(city=["a", "b", "c"]).assign(region=lambda f: f["city"] < "c"),
            ("city",),
            "sales",
        ),
        (
            build_long_frame(shop=["a"]).set_axis(["unique_id", "ds", "y"], axis=1),
            ("unique_id",),
            "y",
        ),
        (
            pd.DataFrame({"day": DAYS, "rain": generate_noise(84), "bikes": generate_noise(84, 1)}),
            (),
            "bikes",
        ),
        (build_long_frame(shop=["a", "b"]).assign(year=2024).iloc[:, ::-1], ("shop",), "sales"),
    ],
)
def test_the_series_and_the_target_are_found(frame, series, target):
    study, source = propose_study(frame, *DELAY)
    assert (source.series, study.target_column, source.wide) == (series, target, None)


def test_a_wide_table_is_proposed_without_its_total():
    frame = pd.DataFrame(
        {"date": DAYS, "north": generate_noise(84), "south": generate_noise(84, 1)}
    )
    _, source = propose_study(frame.assign(both=frame["north"] + frame["south"]), *DELAY)
    assert (source.wide, source.ignore) == ("value", ("both",))


@pytest.mark.parametrize(
    ("times", "frequency", "horizon", "season"),
    [
        (pd.date_range("2024-01-01", periods=960, freq="15min"), "15 minutes", 96, 96),
        (pd.date_range("2024-01-01", periods=400, freq="h"), "1 hour", 24, 24),
        (pd.bdate_range("2024-01-01", periods=70).strftime("%d.%m.%Y"), "1 business day", 5, 5),
        (DAYS.strftime("%Y%m%d"), "1 day", 7, 7),
        (DAYS.append(pd.DatetimeIndex(["2999-01-01"])), "1 day", 7, 7),
        (DAYS.append(pd.DatetimeIndex(["2025-06-01"])), "1 day", 7, 7),
        (pd.date_range("2023-01-02", periods=40, freq="7D"), "1 week", 4, 1),
        (pd.date_range("2021-01-31", periods=40, freq="ME"), "1 month", 3, 12),
        (pd.period_range("2021-01", periods=40, freq="M"), "1 month", 3, 12),
        (pd.period_range("2015Q1", periods=30, freq="Q"), "3 months", 2, 4),
        (range(1995, 2020), "1 year", 1, 1),
    ],
)
def test_the_schedule_fits_the_dates_and_every_origin_is_scored(times, frequency, horizon, season):
    sales = np.resize(generate_noise(season), len(times)) + 20 * np.arange(len(times)) // season
    study, _ = propose_study(pd.DataFrame({"period": times, "sales": sales}), *DELAY)
    baseline = {study.baseline_model: study.models[study.baseline_model]}
    assert (str(study.frequency), study.horizon) == (frequency, horizon)
    assert baseline[study.baseline_model].seasonal_naive == season
    forecasts = run_backtest(study.model_copy(update={"models": baseline}), audit=False).forecasts
    scored = forecasts.groupby("origin")["actual"].count()
    assert len(scored) >= 4
    assert scored.min() >= horizon


def test_a_column_of_hours_ending_is_joined_to_the_date():
    frame = build_long_frame(DAYS[:14], hour=range(1, 25))
    study, source = propose_study(frame, *DELAY)
    assert (source.time_of_day, source.dated, source.series) == ("hour", "end", ())
    assert str(study.frequency) == "1 hour"


def test_a_week_that_is_reported_days_after_its_date_is_dated_by_its_end():
    frame = build_long_frame(pd.date_range("2023-01-07", periods=40, freq="7D"))
    frame["published"] = frame["date"] + pd.Timedelta(days=4)
    assert propose_study(frame, "--available-at", "published")[1].dated == "end"


def test_availability_has_no_default_although_a_column_is_suggested():
    completed = run_init(shops.make_frames()["sales"])
    assert completed.exit_code == 2
    for expected_text in ("--available-after", "--available-at", '"reported" looks like'):
        assert expected_text in completed.stderr
    assert not Path("study").exists()


def test_a_terminal_suggests_the_availability_column_and_asks_again_after_a_bad_answer(
    interactive_terminal,
):
    study, source = propose_study(shops.make_frames()["sales"], stdin="\nZurich\nEurope/Zurich\n")
    assert (source.available_at, source.series, source.time) == ("reported", ("shop",), "date")
    assert study.timezone == "Europe/Zurich"


def test_a_terminal_takes_no_empty_answer_for_the_delay(interactive_terminal):
    study, source = propose_study(
        build_long_frame().assign(rain=1.5), stdin="\nsoon\n3 days\nrain\n\n"
    )
    assert (str(source.available_after), study.target_column) == ("3 days", "rain")


def test_plain_dates_take_the_zone_of_the_publication_times():
    reported = (DAYS + pd.Timedelta(hours=28)).tz_localize("Europe/Zurich")
    build_long_frame().assign(reported=reported).to_parquet("mine.parquet")
    completed = run_command("init", "study", "--from", "mine.parquet", "--available-at", "reported")
    assert completed.exit_code == 0, completed.output
    assert load_study("study").timezone == "Europe/Zurich"


@pytest.mark.parametrize("start", ["2024-03-25", "2024-10-21"])
def test_a_local_clock_is_not_taken_for_utc(start):
    hours = pd.date_range(start, periods=240, freq="h", tz="Europe/Berlin")
    completed = run_init(build_long_frame(hours.tz_localize(None)), *DELAY)
    assert (completed.exit_code, "--timezone" in completed.stderr) == (2, True)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (
            build_long_frame(pd.date_range("2020", periods=30, freq="MS").strftime("%d/%m/%Y")),
            [],
            "--date-order",
        ),
        (build_long_frame(DAYS[:2]), [], "Bring more history"),
        (build_long_frame().drop(columns="date"), [], "no column that looks like dates"),
        (build_long_frame().assign(sales="many"), [], "no column of numbers"),
        (pd.concat([build_long_frame(), build_long_frame().assign(sales=1)]), [], "conflict"),
        (build_long_frame(), ["--target", "sale"], 'Did you mean "sales"'),
        (build_long_frame(), ["--frequency", "often"], "--frequency"),
        (build_long_frame(), ["--first-origin", "soon"], "--first-origin"),
        (build_long_frame(), ["--last-origin", "2020-01-01"], "No origin"),
        (build_long_frame(), ["--horizon", "0"], "--horizon"),
        (build_long_frame(), ["--example", "rides"], "not both"),
    ],
)
def test_a_study_that_would_not_run_is_not_written(frame, options, message):
    completed = run_init(frame, *DELAY, *options)
    assert completed.exit_code == 2
    assert message in completed.stderr
    assert not Path("study").exists()


def test_origins_count_back_from_a_stated_last_one():
    origins = propose_study(build_long_frame(), *DELAY, "--last-origin", "2024-02-06")[0].origins
    # Of the 43 days up to the end of its horizon, the middle one is 22 January.
    assert (str(origins.from_.date()), str(origins.to.date())) == ("2024-01-22", "2024-02-06")


def test_options_replace_the_proposals():
    options = ["--frequency", "1 week", "--aggregate", "sum", "--horizon", "2", "--every", "Fri"]
    study, source = propose_study(
        build_long_frame().assign(units=2), *DELAY, *options, "--target", "UNITS"
    )
    assert (str(study.frequency), source.aggregate, study.horizon) == ("1 week", "sum", 2)
    assert (study.origins.every, study.target_column) == ("Fri", "units")


@pytest.mark.parametrize(
    "name", ["a: b # c", "null", "1e3", "[x], {y}", '"it\'s" \\n', "*a", "größe 😀", "a\x1b[2J"]
)
def test_column_names_stay_text(name):
    frame = build_long_frame(shop=["a", "b"]).rename(columns={"shop": name, "sales": f"{name}.2"})
    completed = run_init(frame, *DELAY, "--time", "date")
    study = load_study("study")
    assert (study.sources["data"].series, study.target_column) == ((name,), f"{name}.2")
    assert len(load_source(study, "data").frame) == len(frame)
    assert "\x1b" not in completed.output


def test_a_directory_of_dated_snapshots_takes_availability_from_its_file_names():
    Path("copies").mkdir()
    frame = build_long_frame(shop=["a", "b"])
    for day in DAYS[41::7]:
        frame[frame["date"] < day].to_csv(f"copies/sales_{day:%Y-%m-%d}.csv", index=False)
    completed = run_command("init", "study", "--from", "copies", "--available", "from_file_name")
    assert completed.exit_code == 0, completed.output
    study = load_study("study")
    assert (study.sources["data"].path, study.sources["data"].series) == ("../copies", ("shop",))
    assert study.origins.from_ > DAYS[41]


def test_a_study_is_never_overwritten():
    Path("study").mkdir()
    Path("study/study.yaml").write_text("mine")
    assert run_init(build_long_frame(), *DELAY).exit_code == 2
    assert Path("study/study.yaml").read_text() == "mine"


def test_an_example_points_editors_at_the_schema_beside_it():
    assert run_command("init", "e", "--example", "energy").exit_code == 0
    first_line = Path("e/study.yaml").read_text().splitlines()[0]
    assert first_line == "# yaml-language-server: $schema=study.schema.json"
    assert "horizon" in json.loads(Path("e/study.schema.json").read_text())["properties"]


@pytest.mark.parametrize(
    ("pattern", "zone", "series", "total"),
    [
        ("Prog*.csv", "Europe/Berlin", "Gesamt", 243_163_526.50),
        ("Native*.xlsx", "America/Chicago", "COAST", 109_933_527.549),
    ],
)
@pytest.mark.slow
def test_a_publishers_export_needs_only_its_zone_and_delay(shared, pattern, zone, series, total):
    (file,) = (shared / "data/exports").glob(pattern)
    assert run_command("init", "study", "--from", file, *DELAY, "--timezone", zone).exit_code == 0
    frame = load_source(load_study("study"), "data").frame
    assert frame["value"][frame["series"].str.startswith(series)].sum() == pytest.approx(
        total, abs=0.01
    )


def build_receipts():
    log = receipt_log.generate_sales_lines(0).rename(
        columns={"item": "Product", "at": "Sold", "units": "Qty"}
    )
    number = log["Sold"].rank(method="dense").astype(int) // 3 + 5000
    paid = np.where(generate_noise(len(log)) % 2, "cash", "card")
    return log.assign(Receipt=number, Price=2.5, Amount=2.5 * log["Qty"], Payment=paid).iloc[
        :, ::-1
    ]


@pytest.mark.parametrize(
    "saved",
    [
        lambda log: log,
        lambda log: log.assign(Sold=log["Sold"].dt.date),
        lambda log: log.assign(Sold=log["Sold"].dt.date, Time=log["Sold"].dt.time),
        lambda log: log.assign(Sold=log["Sold"].dt.date)[["Sold", "Product", "Qty"]],
    ],
)
def test_a_log_of_sales_lines_is_summed_by_product_and_day(saved):
    study, source = propose_study(saved(build_receipts()), *DELAY)
    assert (source.rows, source.aggregate, source.series) == ("events", "sum", ("Product",))
    assert (study.target_column, str(study.frequency)) == ("Qty", "1 day")


def test_lines_without_a_quantity_are_counted_and_unused_columns_are_listed():
    completed = run_init(build_receipts().drop(columns=["Qty", "Amount"]), *DELAY)
    assert load_study("study").sources["data"].aggregate == "count"
    assert "Not used: Payment, Price, Receipt." in completed.stdout


def test_an_export_that_repeats_some_rows_is_not_summed():
    frame = build_long_frame(shop=["a", "b"])
    assert propose_study(pd.concat([frame, frame[:30]]), *DELAY)[1].rows is None


def test_counts_without_their_zeros_get_them_unless_a_terminal_is_told_otherwise(request):
    sums = receipt_log.sum_by_day(receipt_log.generate_sales_lines(0), zeros=False)
    assert propose_study(sums, *DELAY)[1].absent == {"units": 0}
    Path("study/study.yaml").unlink()
    request.getfixturevalue("interactive_terminal")
    assert propose_study(sums, *DELAY, stdin="\nno\n")[1].absent == {"units": None}


def test_a_column_for_each_month_or_numbered_day_is_found():
    names = {"sku": [1001, 1002, 1003], "group": ["a", "a", "b"]}
    months = {
        f"{month:%b %Y}": generate_noise(3, month.month)
        for month in pd.date_range("2021", "2024", freq="MS")
    }
    study, source = propose_study(pd.DataFrame(names | months), *DELAY)
    assert (source.series, source.has_period_columns, str(study.frequency)) == (
        ("sku",),
        True,
        "1 month",
    )
    Path("study/study.yaml").unlink()
    days = pd.DataFrame(names | {f"d_{n}": generate_noise(3, n) for n in range(1, 85)})
    assert "--first-period" in run_init(days, *DELAY).stderr
    assert (
        str(propose_study(days, *DELAY, "--first-period", "2024-01-01")[0].origins.to.date())
        == "2024-03-18"
    )


def test_a_plan_is_known_ahead_only_if_the_user_says_so(request):
    frame = build_long_frame(shop=["a", "b"]).assign(
        Customers=generate_noise(168, 1), Promo=generate_noise(168, 2) % 2, Open=1
    )
    assert "known_ahead: {Promo: 21 days, Open: 21 days}" in run_init(frame, *DELAY).stdout
    assert not load_study("study").sources["data"].known_ahead
    Path("study/study.yaml").unlink()
    request.getfixturevalue("interactive_terminal")
    ahead = propose_study(frame, *DELAY, stdin="\n\n2 weeks\n\n")[1].known_ahead
    assert {name: str(notice) for name, notice in ahead.items()} == {"Promo": "2 weeks"}


def test_options_state_a_filter_and_a_plan():
    frame = build_long_frame(land=["CH", "DE"], shop=["a", "b"]).assign(promo=1)
    _, source = propose_study(frame, *DELAY, "--where", "land=DE", "--known-ahead", "promo=7 days")
    assert (source.series, source.where, list(source.known_ahead)) == (
        ("shop",),
        {"land": ("DE",)},
        ["promo"],
    )


def test_the_baseline_is_judged_before_the_first_origin():
    days = pd.date_range("2024-01-01", periods=168)
    drifting, weekly = 500 + 3 * np.arange(84), np.resize(generate_noise(7), 84)
    for sales, season in (
        ([*drifting, *drifting[:14] + 252, *weekly[:70]], 1),
        ([*weekly, *weekly[:14], *drifting[:70]], 7),
    ):
        study, _ = propose_study(pd.DataFrame({"date": days, "sales": sales}), *DELAY)
        assert study.models[study.baseline_model].seasonal_naive == season
        Path("study/study.yaml").unlink()


def test_overlapping_horizons_get_enough_origins_for_the_test_of_the_lead():
    study, _ = propose_study(
        build_long_frame(pd.date_range("2023-01-02", periods=60, freq="7D")), *DELAY
    )
    # Four origins forecast each week, and the test needs 3 * (4 + 1).
    assert (study.origins.to - study.origins.from_).days // 7 + 1 == 15
