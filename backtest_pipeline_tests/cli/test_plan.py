import subprocess
import sys

import pandas as pd
import pytest
from click.testing import CliRunner

from backtest_pipeline import run_backtest
from backtest_pipeline.cli import main
from backtest_pipeline_tests import shops


def run_plan(file, *options, status=0):
    completed = CliRunner().invoke(main, ["plan", str(file), *options], catch_exceptions=False)
    assert completed.exit_code == status, completed.output
    return " ".join(completed.output.split())


def build_monday_origins(first, last):
    return {"every": "Monday 06:00", "from": first, "to": last}


def test_a_fold_shows_its_window_and_what_it_forecasts(tmp_path):
    output = run_plan(shops.write_study(tmp_path, training={"window": "4 weeks"}))
    # Saturday's sales arrive as Monday begins: 27 days of 3 shops.
    assert "Mon 2024-04-01 06:00 2024-03-04 to 2024-03-30 81 2024-04-01 to 2024-04-07 3" in output
    assert "Warning" not in output


def test_the_size_of_the_work_is_shown(tmp_path):
    output = run_plan(shops.write_study(tmp_path, training={"max_rows": 200}))
    # Three shops, from 1 January to 13 April.
    assert "21 rows for each model" in output
    assert (
        "a sample of 200 of about 312 rows for ridge Audit every series Memory about 0." in output
    )


def test_a_source_shows_its_delay_and_revisions(tmp_path):
    output = run_plan(shops.write_study(tmp_path))
    assert "Mon 2024-04-08 06:00, a typical origin: up to Sat 2024-04-06" in output
    assert "first published 24 hours after the period ends" in output
    # First reports are 10% low, and so rise by a ninth.
    assert (
        "sales: 100% of first reports are revised, usually after 7 days. "
        "They typically change by 11.1% in all, and 100% go up."
    ) in output
    assert "up to Sun 2024-04-14, which ends 7 days after that origin" in output  # the weather


@pytest.mark.parametrize(
    ("days_late", "dated", "warned"),
    [(4, None, True), (4, "end", False), (4, "start", False), (8, None, False)],
)
def test_weeks_that_are_published_before_they_end_get_a_warning(tmp_path, days_late, dated, warned):
    saturdays = pd.date_range("2024-01-06", periods=20, freq="7D")
    weeks = shops.make_counting_series(saturdays).assign(
        at=saturdays + pd.Timedelta(days=days_late)
    )
    source = {"path": "y.parquet", "series": "s", "time": "t", "available_at": "at"}
    file = shops.write_study(
        tmp_path,
        {"y": weeks},
        frequency="1 week",
        target="y.y",
        sources={"y": source | ({"dated": dated} if dated else {})},
        horizon=1,
        features=None,
        models={"naive": {"seasonal_naive": 1}},
    )
    assert ("state `dated: end`" in run_plan(file)) == warned
    checks = run_backtest(file, audit=False).checks
    assert ("dated" in [check.name for check in checks if not check.passed]) == warned


def test_lags_are_described_in_words(tmp_path):
    assert "seasonal_lags the newest 2 values, same weekday" in run_plan(
        shops.write_study(tmp_path)
    )


def test_gaps_pauses_and_late_or_ended_series_are_named_as_typed(tmp_path):
    tables = shops.make_frames(shops=["[red]a", "b\x1b[2J", "=c", "d"])
    sales = tables["sales"]
    shop, day = sales["shop"], sales["date"].dt.day_of_year
    left_out = (
        ((shop == "[red]a") & day.between(20, 24))
        | ((shop == "b\x1b[2J") & (day < 32))
        | ((shop == "=c") & (day > 60))
    )
    paused = sales["reported"].between("2024-03-02", "2024-03-09")
    sales.loc[paused, "reported"] = pd.Timestamp("2024-03-10", tz="UTC") + pd.to_timedelta(
        sales.index[paused], unit="ms"
    )
    output = run_plan(shops.write_study(tmp_path, tables | {"sales": sales[~left_out]}))
    assert "Gaps 5 periods: [red]a (5)" in output
    assert "Start late b\\x1b[2J (from 2024-02-01)" in output
    assert "Ended =c (up to 2024-02-29)" in output
    assert "Pauses 2024-03-01 to 2024-03-10" in output


def test_many_folds_are_elided_and_skipped_origins_are_counted(tmp_path):
    file = shops.write_study(
        tmp_path,
        origins=build_monday_origins("2024-01-01", "2024-05-06"),
        training={"min": "4 weeks"},
    )
    output = run_plan(file)
    assert "... 5 more" in output
    assert "Mon 2024-03-11 06:00 2024" not in output
    assert (
        "Skipped 3 origins (Mon 2024-01-08 06:00 to Mon 2024-01-22 06:00): there was less" in output
    )
    assert "Mon 2024-03-11 06:00 2024" in run_plan(file, "--all")


def test_origins_past_the_last_version_get_a_warning(tmp_path):
    output = run_plan(
        shops.write_study(tmp_path, origins=build_monday_origins("2024-05-13", "2024-06-10"))
    )
    assert (
        'Warning: the last version of "sales" is from Tue 2024-05-28 00:00, and nothing newer '
        "reaches 2 origins (Mon 2024-06-03 06:00 to Mon 2024-06-10 06:00)"
    ) in output
    assert "the target ends with 2024-05-19, within or before the horizon of 4 origins" in output


def test_a_locked_holdout_stays_hidden_and_does_not_end_the_archive(tmp_path):
    output = run_plan(shops.write_study(tmp_path, holdout={"from": "2024-04-15"}))
    assert "Skipped 1 origin (Mon 2024-04-15 06:00): the holdout is locked" in output
    assert "2024-01-01 to 2024-04-14; 315 values" in output  # 105 days of 3 shops
    assert "from 2024-01-03 to 2024-05-28" in output
    assert "Warning" not in output


def test_a_stated_delay_is_shown_as_an_assumption(tmp_path):
    sources = shops.make_settings()["sources"]
    sources["shops"] = {"path": "shops.parquet", "series": "shop", "available": "always"}
    sources["fuel"] = {"path": "fuel.parquet", "time": "t", "available_after": "2 days"}
    tables = {
        "shops": pd.DataFrame({"shop": ["a", "b"], "size": [1, 2]}),
        "fuel": shops.make_counting_series(pd.date_range("2024-01-01", periods=140)).drop(
            columns="s"
        ),
    }
    output = run_plan(shops.write_study(tmp_path, shops.make_frames() | tables, sources=sources))
    assert "Assumed always known. No audit can test this. Lacks the target's series c" in output
    assert "Assumed known 2 days after each period ends" in output
    assert "up to Fri 2024-04-05" in output


def test_a_model_that_could_not_run_is_refused(tmp_path):
    file = shops.write_study(tmp_path, models={"m": {"estimator": "sklearn.linear_model.Rigde"}})
    assert "cannot import" in run_plan(file, status=2)


def test_a_plan_calls_no_model_writes_nothing_and_loads_no_dagster(tmp_path):
    file = shops.write_study(tmp_path, models={"ours": {"function": "ours:forecast"}})
    (tmp_path / "ours.py").write_text("def forecast(sources, origin):\n    open('called', 'w')\n")
    before = set(tmp_path.rglob("*"))
    script = (
        "import sys; from backtest_pipeline.cli import main; assert 'pandas' not in sys.modules;"
        "sys.dont_write_bytecode = False; main(['plan', sys.argv[1]], standalone_mode=False);"
        "assert 'dagster' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, file], cwd=tmp_path, check=True)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("study", "facts"),
    [
        (
            "zurich_bikes",
            [
                "up to Sat",
                "469, from 2020-04-28 to 2022-02-10",
                "usually first published 10 hours after",
                "Pauses 2021-01-27 to 2021-05-10",
                "11,703 values",
                "typically change by 0.9%",
                "VZS_SAUM (226)",
                "VZS_BASL (from 2020-07-18)",
                "Ended VZS_BUCH (up to 2020-12-07), VZS_TOED (up to 2021-02-19), "
                "VZS_BERT (up to 2021-09-20) and VZS_SIHL (up to 2021-11-28)",
            ],
        ),
        (
            "flu_admissions",
            ["2024-05-06 to 2024-11-15", "7,342 values", "25 (17), 27 (14) and 54 (5)"],
        ),
    ],
)
def test_real_archives_give_their_published_figures(shared, study, facts):
    output = run_plan(shared / "studies" / f"{study}.yaml")
    assert [fact for fact in facts if fact not in output] == []


def test_each_models_features_are_shown_and_what_a_list_switches_off(tmp_path):
    models = {
        "naive": shops.NAIVE,
        "usual": shops.RIDGE,
        "bare": shops.RIDGE | {"features": {"calendar": "month"}},
        "more": shops.RIDGE | {"features": {"defaults": True, "calendar": "month"}},
    }
    output = run_plan(
        shops.write_study(tmp_path, features=None, models=models, origins={"last": 2})
    )
    _, default_features, bare, more = output.split("Features of ")
    assert (
        default_features.startswith("usual: the defaults")
        and "columns weather.rain" in default_features
    )
    assert (
        "calendar month This list replaces the defaults, which switches off seasonal_lags" in bare
    )
    assert "calendar weekday and month" in more
    assert "replaces" not in default_features + more
    assert "Mon 2024-05-13 06:00" in output
