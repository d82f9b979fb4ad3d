import html
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from backtest_pipeline import run_backtest
from backtest_pipeline.config.launch import ColdStart
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.reporting.page import render_report
from backtest_pipeline.reporting.sections import picker
from backtest_pipeline.reporting.terminal import print_result
from backtest_pipeline.reporting.thumbnails import render_key_charts
from backtest_pipeline_tests import towns
from backtest_pipeline_tests.synthetic_results import make_result


def render_header_text(result):
    return extract_text(render_report(result), "<header>", "</header>")


def extract_text(page, start="<body>", end="</main>"):
    part = page[page.index(start) :].partition(end)[0]
    return " ".join(html.unescape(re.sub("(?s)<script.*?</script>|<.*?>", " ", part)).split())


def set_forecast_values(result, rows=None, **values):
    mask = result.forecasts.eval(rows) if rows else slice(None)
    for column, value in values.items():
        result.forecasts.loc[mask, column] = value
    return result


def set_verdicts(result, **verdicts):
    result.verdicts |= verdicts
    leaking = [model for model, verdict in verdicts.items() if verdict == "leak"]
    result.forecasts = result.forecasts[~result.forecasts["model"].isin(leaking)]
    return result


def mark_failed(result, *models):
    result.folds.loc[result.folds["model"].isin(models), ["status", "error"]] = "failed", "Broke."
    return set_forecast_values(result, f"model in {models}", forecast=np.nan)


def clear_result(result):
    result.forecasts, result.folds = result.forecasts[:0], result.folds[:0]
    result.skipped = {pd.Timestamp("2025-01-06", tz="UTC"): "too little history"}
    return result


CASES = {
    "boosted beats the baseline, with 5": lambda: make_result(series=30, seed=1),
    "The leak audit was off": lambda: set_verdicts(
        make_result(), naive="unaudited", boosted="unaudited"
    ),
    "naive, has no scores to compare": lambda: set_verdicts(make_result(), naive="leak"),
    "No. The audit found a leak": lambda: set_verdicts(make_result(), naive="leak", boosted="leak"),
    "a leak cannot be ruled out": lambda: set_verdicts(make_result(), boosted="nondeterministic"),
    "naive failed at 12 origins. At the first: Broke.": lambda: mark_failed(make_result(), "naive"),
    "None can be named": lambda: mark_failed(make_result(), "naive", "boosted"),
    "504 forecasts without an actual": lambda: set_forecast_values(make_result(), actual=np.nan),
    "Nothing is scored yet": lambda: set_forecast_values(make_result(), provisional=True),
    "Skipped: 1 origin": lambda: clear_result(make_result()),
    "too few origins to tell": lambda: make_result(origins=1),
    "it takes 6 scored origins or more": lambda: make_result(
        series=1, origins=1, horizon=1, quantiles=[]
    ),
    "more. It is the best of the 2 models": lambda: make_result(
        {"naive": 0.3, "a": 0.1, "b": 0.2}, origins=3
    ),
    "Only the baseline": lambda: make_result({"naive": 0.1}, series=1, quantiles=[0.9]),
    "The baseline, naive": lambda: make_result({"naive": 0.0, "boosted": 0.1}),
    "off by 0 on average": lambda: set_forecast_values(make_result(), actual=0.0, forecast=0.0),
    "but that could be chance": lambda: make_result(dict.fromkeys("abcdefgh", 0.1), origins=26),
    "less cost.": lambda: make_result(cost={"under": 3}),
    "naive does better on Sundays (horizon 7)": lambda: set_forecast_values(
        make_result(), "model == 'boosted' and horizon == 7", forecast=350.0
    ),
    "On Tuesdays (horizon 2) it is off by 100.0%": lambda: set_forecast_values(
        make_result(), "horizon == 2", forecast=0.0
    ),
    "interval of boosted is too narrow": lambda: set_forecast_values(
        make_result(), **{"q0.9": 200.0}
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("expected_text", CASES)
def test_first_screen_says_what_happened_and_no_output_fails(expected_text):
    result = CASES[expected_text]()
    screen = render_header_text(result)
    assert expected_text in screen
    console = Console(file=io.StringIO())
    print_result(result, console)
    assert not re.search(r"\b(nan|inf|NaT)\b", screen + console.file.getvalue())
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    assert bool(render_key_charts(result)) == bool(summary["models"])


def test_report_of_two_thousand_series_holds_them_all_in_under_15_megabytes():
    page = render_report(make_result({"naive": 0.2, "a": 0.1, "b": 0.1}, series=2000, origins=26))
    assert len(page.encode()) < 15e6
    assert "To stay small" not in page


def test_picker_past_its_budget_keeps_the_worst_series_and_says_so(monkeypatch):
    monkeypatch.setattr(picker, "MAX_VALUES", 5 * 84)
    result = set_forecast_values(make_result(series=100), "series == 'city 2'", forecast=0.0)
    page = render_report(result)
    included_series = parse_chart_data(page)["series"]
    assert included_series[0] == "city 2"
    assert set(re.findall('class="series">(.*?)<', page)) == set(included_series)
    assert f"the {len(included_series)} worst of 100 series" in page


def parse_chart_data(page):
    return json.loads(re.search(r'(?s)id="forecasts".*?json">(.*?)</script>', page)[1])


def scale_forecasts(result, rows, factor):
    mask = result.forecasts.eval(rows)
    result.forecasts.loc[mask, "forecast"] = result.forecasts["actual"][mask] * factor
    return result


def render_card_text(result, question):
    return extract_text(render_report(result), f"<h2>{question}", "</article>")


def test_when_the_baseline_wins_the_page_is_about_the_baseline():
    result = make_result({"naive": 0.1, "boosted": 0.2}, origins=26)
    scale_forecasts(result, "model == 'naive' and series == 'city 5'", 1.2)
    set_forecast_values(result, "model == 'boosted'", **{"q0.9": 0.0})
    scale_forecasts(result, "model == 'boosted' and series == 'city 4'", 3)
    weakness = render_card_text(result, "Where does it fail")
    assert 'On the series "city 5" it is off by 20.0%' in weakness
    assert "too narrow" not in weakness
    assert re.search('class="series">(.*?)<', render_report(result))[1] == "city 5"
    assert re.search(
        r"at 26 of 26 origins.* between \d.* and \d", render_card_text(result, "Which model")
    )


def test_weak_spots_are_ranked_by_the_error_that_could_be_saved_and_include_the_weekday():
    result = scale_forecasts(make_result(series=30, horizon=14), "model == 'boosted'", 1.05)
    result.forecasts["forecast"] += (result.forecasts["model"] == "naive") * 1e4
    frame = result.forecasts
    # 400% off, at low volume
    frame.loc[frame["series"] == "city 0", ["actual", "forecast"]] = 1.0, 5.0
    scale_forecasts(result, "model == 'boosted' and horizon in (6, 13) and series != 'city 0'", 0.8)
    boosted_rows = frame[frame["model"] == "boosted"].assign(
        miss=lambda f: abs(f.forecast - f.actual)
    )
    saturdays = boosted_rows[boosted_rows["event_time"].dt.day_name() == "Saturday"]
    saved = (
        saturdays["miss"].sum() / boosted_rows["miss"].sum()
        - saturdays.actual.sum() / boosted_rows.actual.sum()
    )
    weakness = render_card_text(result, "Where does it fail")
    assert "boosted is weakest on Saturdays." in weakness
    assert f"would save {saved:.0%} of all its error" in weakness
    assert 'On the series "city 0"' not in weakness


def test_many_horizons_are_judged_in_bands():
    result = scale_forecasts(
        make_result(horizon=70, origins=3), "model == 'boosted' and horizon > 60", 1.25
    )
    assert "weakest on horizons 61 to 70" in render_card_text(result, "Where does it fail")


def test_a_warning_is_explained_with_its_figures():
    result = make_result()
    message = "Incomplete: 14% of its values for Sat 2025-01-04 are missing."
    origin = result.folds["origin"][0]
    result.checks = [CheckResult("fresh", False, message, origin, source="trips", warning=True)]
    trust = render_card_text(result, "Can this backtest")
    assert "trips was late or incomplete at 1 origin: 14% of its values for Sat" in trust
    assert "fresh" not in trust


def test_bias_is_a_share_of_the_volume_in_the_main_sections():
    result = make_result()
    result.forecasts["actual"] /= 250
    page = render_report(scale_forecasts(result, "horizon > 0", 0.72))
    for section in ("models", "worst-series"):
        assert "-28.0%" in extract_text(page, f'<section id="{section}"', "</section>")
    assert "forecasts 28.0% too low" in extract_text(page)


def test_a_model_that_failed_at_one_origin_shows_only_scores_of_its_own():
    result = scale_forecasts(
        scale_forecasts(make_result(), "model == 'naive'", 1.25), "model == 'boosted'", 1.125
    )
    broken = "model == 'boosted' and history == 407"
    set_forecast_values(scale_forecasts(result, broken, 1.25), broken, fallback=True)
    result.folds.loc[13, ["status", "error"]] = "failed", "Broke."
    print_result(result, console := Console(file=io.StringIO(), width=200))
    for text in (extract_text(render_report(result)), " ".join(console.file.getvalue().split())):
        assert "boosted – – –" in text
        assert "At the 11 origins where it worked, it was off by 12.5%, and naive by 25.0%" in text


def test_a_lead_over_the_baseline_is_stated_even_where_two_models_tie():
    result = make_result({"naive": 0.2, "a": 0.1, "b": 0.1}, origins=26)
    answer_text = render_card_text(result, "Which model")
    assert re.search(r"[ab] beats the baseline, with .* [ab] may be just as good", answer_text)


def test_a_model_behind_one_that_is_clearly_beaten_is_not_called_just_as_good():
    result = make_result({"naive": 0.5, "best": 0.1, "second": 0.13, "wild": 0.1}, origins=26)
    scale_forecasts(result, "model == 'wild' and history == 470", 4)
    answer_text = render_card_text(result, "Which model")
    assert "just as good" not in answer_text
    assert "runner-up, second. Its lead over wild is larger, but too unsteady" in answer_text


def test_a_win_at_every_origin_is_in_the_headline_even_if_not_significant():
    result = scale_forecasts(make_result(origins=8), "model == 'naive' and history == 400", 5)
    answer_text = render_card_text(result, "Which model")
    assert "and wins at every origin. It takes more origins to be sure." in answer_text
    assert "at 8 of 8 origins" in answer_text and result.summary()["winner"] is None


def test_an_interval_is_not_too_wide_for_holding_the_zeros_on_its_edge():
    wide = set_forecast_values(make_result(), **{"q0.1": 0.0, "q0.9": 1e4})
    assert "too wide" in render_card_text(wide, "Where does it fail")
    zeros = dict.fromkeys(["actual", "forecast", "q0.1", "q0.9"], 0.0)
    assert "too wide" not in render_card_text(
        set_forecast_values(wide, "horizon > 1", **zeros), "Where does it fail"
    )


def test_ranked_by_wape_the_smaller_miss_wins_although_every_actual_is_zero():
    result = set_forecast_values(make_result(rank_by="wape"), actual=0.0, forecast=4.0)
    answer_text = render_card_text(
        set_forecast_values(result, "model == 'boosted'", forecast=1.0), "Which model"
    )
    assert (
        "boosted beats the baseline, with 75.0% less error" in answer_text
        and "–" not in answer_text
    )


def test_hindsight_lists_only_the_sources_that_make_a_difference():
    result = scale_forecasts(make_result(), "model == 'boosted'", 1.125)
    rows = result.forecasts.query("model == 'boosted'")
    perfect = rows.assign(hindsight="trips", forecast=rows["actual"])
    result.hindsight = pd.concat([perfect, *(rows.assign(hindsight=s) for s in ("rain", "all"))])
    page = render_report(result)
    table = extract_text(page, '<section id="hindsight"', "</section>")
    assert "boosted trips 12.5% 0.0% -100.0% boosted every source 12.5% 12.5%" in table
    assert "rain" not in table and "would have claimed the same." in page


def test_a_gate_has_its_limits_in_the_unit_of_its_value_and_a_failed_one_is_marked():
    gates = [
        {"metric": "wape", "at_most": 0.1, "name": "service"},
        {"metric": "mae", "relative": True, "at_most": 0.95},
    ]
    result = scale_forecasts(make_result(gates=gates), "model == 'naive'", 1.25)
    page = render_report(scale_forecasts(result, "model == 'boosted'", 1.125))
    failing, passing = (
        extract_text(page, f'<tr class="{tone}">', "</tr>") for tone in ("bad", "good")
    )
    assert failing == "boosted service: Error (WAPE) at most 10% 12.5% fails"
    assert passing == "boosted MAE at most 95% of the baseline's 50.0% passes"


@pytest.mark.parametrize(
    ("factor", "expected_text"), [(1.25, "are the best guide"), (2, "do not help")]
)
def test_cold_start_says_whether_attributes_beat_the_simple_rules(factor, expected_text):
    result = make_result()
    result.study = result.study.model_copy(update={"cold_start": ColdStart()})
    rows = result.forecasts.query("model == 'naive'").assign(case="no history")
    factors = {"attributes": factor, "regional_naive": 1.5, "global_naive": 3}
    result.cold_start = pd.concat(
        rows.assign(model=model, forecast=rows["actual"] * by) for model, by in factors.items()
    )
    assert (
        f"With no history, a series' attributes {expected_text}: forecasts from them are off by "
        f"{factor - 1:.1%}, against 50.0% for the best simple rule, regional_naive."
    ) in extract_text(render_report(result))


def test_the_heat_map_names_the_last_day_that_a_model_learned_from(tmp_path):
    models = towns.MODELS | {"ridge": {"estimator": "sklearn.linear_model.Ridge"}}
    result = run_backtest(towns.write_study(tmp_path, models=models), audit=False)
    page = render_report(scale_forecasts(result, "model == 'ridge'", 1))
    # Monday 19 February knows the Sunday before.
    assert '"y":["2024-02-18","2024-02-25"]' in page
