import pandas as pd
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline_tests.ingest.source_builders import format_dates, format_utc, load_frame

MONDAYS = pd.date_range("2024-01-01", periods=30, freq="W-MON")


def make_dates(step, start="2024-01-01", periods=30):
    return pd.date_range(start, periods=periods, freq=step)


def infer_source_step(dates, **declared):
    return str(load_frame({"t": dates, "x": 1}, target=False, **declared).grid.step)


@pytest.mark.parametrize(
    ("dates", "study_frequency", "step"),
    [
        (make_dates("h"), "1 day", "1 hour"),
        (make_dates("15min"), "1 hour", "15 minutes"),
        (make_dates("3h"), "1 hour", "3 hours"),
        (make_dates("D"), "1 hour", "1 day"),
        (make_dates("B"), "1 week", "1 day"),
        (make_dates("D"), "1 month", "1 day"),
        (MONDAYS, "1 day", "1 week"),
        (MONDAYS, "1 month", "1 week"),
        (MONDAYS[[0, 3, 4, 9, 17, 19]], "1 day", "1 day"),
        (MONDAYS[[0, 3, 4, 9, 17, 19]], "1 week", "1 week"),
        (make_dates("MS"), "1 day", "1 month"),
        (make_dates("ME"), "1 hour", "1 month"),
        (make_dates("MS"), "1 week", "1 month"),
        (make_dates("QS"), "1 month", "3 months"),
        (make_dates("h").append(make_dates("h", "2999-01-01", 1)), "1 day", "1 hour"),
        (make_dates("D", "2024-01-01 18:00"), "1 hour", "1 hour"),
        (make_dates("D", periods=1), "1 day", "1 day"),
        (["2024-01"], "1 day", "1 month"),
    ],
)
def test_sources_step_is_the_studys_unless_its_dates_clearly_show_another(
    dates, study_frequency, step
):
    assert infer_source_step(dates, study_frequency=study_frequency) == step


def test_promotions_stay_daily_although_some_city_has_one_each_monday():
    columns = {"c": [n % 5 for n in range(30)], "t": MONDAYS, "x": 1}
    assert str(load_frame(columns, series="c", target=False).grid.step) == "1 day"
    assert infer_source_step(MONDAYS[:5], absent={"x": 0}) == "1 day"


@pytest.mark.parametrize(
    ("dates", "declared"),
    [
        (MONDAYS, {"absent": {"x": 0}}),
        (MONDAYS[:3], {}),
        (make_dates("BMS"), {}),
        (make_dates("D", "2024-01-01 23:00"), {}),
        (["2024-01-01 08:13", "2024-01-02 09:47", "2024-01-03 17:02"], {}),
    ],
)
def test_unclear_step_is_refused_until_frequency_is_stated(dates, declared):
    with pytest.raises(InputError, match="`frequency: "):
        infer_source_step(dates, **declared)
    assert infer_source_step(dates, frequency="1 day", **declared) == "1 day"


@pytest.mark.parametrize("step", ["MS", "ME"])
def test_month_starts_and_ends_name_the_same_months_across_a_leap_year(step):
    dates = make_dates(step, periods=3)
    table = load_frame({"t": dates, "y": 1}, study_frequency="1 month", zone="UTC")
    assert format_dates(table.frame["t"]) == dates.strftime("%F").tolist()
    assert format_dates(table.frame["available_at"]) == ["2024-02-01", "2024-03-01", "2024-04-01"]
    assert table.grid.dated_end == (step == "ME")


def test_monthly_price_is_known_after_its_month_and_not_after_its_first_day():
    frame = load_frame({"t": make_dates("MS"), "x": 1}, target=False, available_after="1 day").frame
    assert format_utc(frame["available_at"])[0] == "2024-02-01 23:00"


@pytest.mark.parametrize("text", ["2024-01-14T23:00Z", "2024-01-15T00:00Z", "2024-01-15 24:00"])
def test_midnight_names_its_day_in_any_spelling(text):
    assert format_dates(load_frame({"t": [text], "y": 1}).frame["t"]) == ["2024-01-15"]


def test_finer_source_needs_a_rule_for_each_column_in_use():
    with pytest.raises(InputError, match=r"1 hour.*aggregate: \{x: mean\}"):
        infer_source_step(make_dates("h"), feature_columns=["s.x"])
    assert (
        infer_source_step(make_dates("h"), feature_columns=["s.x"], aggregate={"x": "sum"})
        == "1 hour"
    )


def test_target_may_be_finer_only_with_a_rule():
    columns = {"t": make_dates("h"), "y": 1}
    assert str(load_frame(columns, aggregate="sum").grid.step) == "1 hour"
    with pytest.raises(InputError, match="aggregate: sum"):
        load_frame(columns)


def test_column_called_week_ending_is_not_taken_for_the_weeks_start():
    with pytest.raises(InputError, match="`dated: end`"):
        load_frame({"week_ending": MONDAYS, "y": 1}, time="week_ending", study_frequency="1 week")
