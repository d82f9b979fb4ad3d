"""Test the report in headless Chromium: on a desktop, on a phone and in print."""

import re
import shutil
import subprocess
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline.evaluation.diagnostics.drift import diagnose_fold
from backtest_pipeline.evaluation.diagnostics.stationarity import compute_stationarity
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.reporting.page import render_report
from backtest_pipeline_tests.synthetic_results import make_result

MARKUP = "</script><b id=planted>a|b</b>"
SERIES = [f"{n}_{'shop' * 20}"[:80] for n in range(3)]
BEST, OTHER = (f"{name}_{'model' * 20}"[:80] for name in ("best", "other"))
PLOT = "#forecasts .plot"


@pytest.fixture
def page_opener(browser, tmp_path):
    """A function that opens HTML offline. Any page error, console message or request fails the
    test.
    """
    errors = []

    def open_page(text, width=1280, **device):
        file = tmp_path / "report.html"
        file.write_text(text, encoding="utf-8")
        context = browser.new_context(
            viewport={"width": width, "height": 800}, offline=True, **device
        )
        page = contexts.enter_context(context).new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "request", lambda request: request.url == file.as_uri() or errors.append(request.url)
        )
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    with ExitStack() as contexts:
        yield open_page
    assert errors == []


@pytest.fixture(scope="module")
def result():
    """A result with 80-character names. Its last day is 30 March, and the last three are
    provisional.
    """
    gates = {"metric": "wape", "at_most": 0.01, "each": "series"}
    synthetic_result = make_result({"naive": 0.2, BEST: 0.1, OTHER: 0.15}, SERIES, gates=gates)
    synthetic_result.forecasts["provisional"] = (
        synthetic_result.forecasts["event_time"] >= "2025-03-28"
    )
    return synthetic_result


@pytest.fixture(scope="module")
def report(result):
    return render_report(result)


def get_visible_traces(page):
    """Return the values of the first chart's visible traces, by name."""
    script = "plot => plot.data.filter(t => t.visible).map(t => [t.name, t.y.slice(0, -1)])"
    return dict(page.locator(PLOT).evaluate(script))


def expand_sections(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.wait_for_selector("body:not(:has(.plot:empty))")


def make_full_result():
    noise = {"naive": 0.2, MARKUP: 0.1, "broken": 0.3}
    result = make_result(noise, ["bern", MARKUP, "=1+1"], name=MARKUP, groups={MARKUP: ["bern"]})
    result.folds.loc[30, ["status", "error"]] = "failed", MARKUP
    result.checks = [CheckResult("not_too_good", False, MARKUP, warning=True)]
    result.hindsight = result.forecasts.assign(hindsight="all", forecast=100.0)
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=[MARKUP, "lag"])
    fold = diagnose_fold(features, features + 1)
    fold["importance"] = dict.fromkeys(features, 0.0) | {"lag": 0.4}
    result.diagnostics = {
        "stationarity": compute_stationarity(
            result.forecasts[:252].rename(columns={"actual": "value"})
        ),
        "folds": [{"model": MARKUP, "origin": "2025-01-06T06:00:00+01:00", **fold}],
    }
    return result


def test_every_chart_is_drawn_offline_and_names_stay_text(page_opener):
    result = make_full_result()
    page = page_opener(render_report(result))
    assert page.locator("main > section:visible").first.get_attribute("id") == "problems"
    assert not page.locator("#diagnostics .plot").first.is_visible()
    expand_sections(page)
    assert page.locator(".plot").count() > 10
    assert page.locator("#planted").count() == 0
    assert MARKUP in page.locator("#horizon .key label").all_text_contents()
    assert MARKUP in page.locator("#diagnostics .ytick").all_text_contents()

    page.select_option("#pick-series", label=MARKUP)
    page.select_option("#pick-horizon", label="3")
    band, actual, forecast = get_visible_traces(page).values()
    rows = result.forecasts.query("model == @MARKUP and series == @MARKUP and horizon == 3")
    assert actual == rows["actual"].tolist()
    assert forecast == pytest.approx(rows["forecast"].tolist(), rel=2e-5)
    assert band == pytest.approx([*rows["q0.1"], *rows["q0.9"][::-1]], rel=2e-5)


def test_first_screen_draws_the_total_with_provisional_actuals_apart(page_opener, report, result):
    page = page_opener(report)
    box = page.locator(PLOT).bounding_box()
    assert box["y"] + box["height"] < 800
    total = result.forecasts.query("model == @BEST").groupby("event_time").sum(numeric_only=True)
    visible_traces, actual = get_visible_traces(page), total["actual"].tolist()
    assert visible_traces["actual"] == [*actual[:-3], None, None, None]
    assert visible_traces["reported so far, not final"] == [*[None] * 81, *actual[-3:]]
    assert visible_traces[BEST] == pytest.approx(total["forecast"].tolist(), rel=2e-5)


def test_names_of_80_characters_leave_every_figure_in_view_on_a_screen_and_on_a_phone(
    page_opener, report
):
    page = page_opener(report)
    expand_sections(page)
    right_edges_script = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert 1000 < max(page.locator("td").evaluate_all(right_edges_script)) < 1280 - 24
    assert page.locator(".stacked").count() == 0

    page.set_viewport_size({"width": 390, "height": 800})
    gain = page.wait_for_selector("#models .stacked td:text-matches('^[+][45]')")
    assert gain.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Gain"'
    assert 300 < max(page.locator("td").evaluate_all(right_edges_script)) < 390 - 10


@pytest.mark.slow
def test_a_chart_of_one_day_has_that_day_on_its_axis(page_opener):
    page = page_opener(render_report(make_result(origins=1)))
    page.select_option("#pick-horizon", label="3")
    assert page.locator(f"{PLOT} .xtick text").all_text_contents() == ["2025-01-08"]


@pytest.mark.slow
def test_the_keyboard_switches_models(page_opener, report):
    page = page_opener(report)
    assert "naive" not in get_visible_traces(page)
    while page.evaluate("document.activeElement.parentNode.textContent") != "naive":
        page.keyboard.press("Tab")
        assert page.locator("#forecasts :focus").count(), "the keys have left the chart"
    page.keyboard.press("Space")
    assert "naive" in get_visible_traces(page)


@pytest.mark.slow
def test_a_worst_series_opens_its_chart_whose_tooltip_has_the_interval(page_opener, report, result):
    page = page_opener(report)
    page.locator("#worst-series").get_by_text(SERIES[1]).first.click()
    rows = result.forecasts.query("model == @BEST and series == @SERIES[1]")
    assert get_visible_traces(page)["actual"][:-3] == rows["actual"].tolist()[:-3]
    box = page.locator(PLOT).bounding_box()
    assert 0 < box["y"] < 400
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 100)
    tooltip = page.wait_for_selector("#forecasts .hoverlayer .legend").text_content()
    day, low, high = re.search(
        r"(\w+ \d+, 2025).*80% interval: ([\d.]+) to ([\d.]+)", tooltip
    ).groups()
    row = rows.set_index("event_time").loc[day]
    assert [float(low), float(high)] == pytest.approx([row["q0.1"], row["q0.9"]], rel=1e-4)


def test_a_swipe_over_a_chart_scrolls_a_dark_phone(page_opener, report):
    page = page_opener(report, 390, has_touch=True, is_mobile=True, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    backgrounds = "each => each.map(one => getComputedStyle(one).backgroundColor)"
    for colour in page.locator("body, #forecasts .main-svg").evaluate_all(backgrounds):
        assert max(map(int, re.findall(r"\d+", colour))) < 60
    plot = page.locator(PLOT)
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    span, top = (plot.evaluate(js) for js in ("plot => plot.layout.yaxis.range", "() => scrollY"))
    touch = page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 450), *(("touchMove", y) for y in range(430, 290, -20))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 220, "y": y}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    scrolled = "new Promise(done => setTimeout(() => done(scrollY), 500))"
    assert page.evaluate(scrolled) > top + 80
    assert plot.evaluate("plot => plot.layout.yaxis.range") == span


def test_a_printed_chart_has_its_last_date(page_opener, report, tmp_path):
    page = page_opener(report)
    page.evaluate("""addEventListener("beforeprint", () => {
        window.lastTicks = [...document.querySelectorAll(".plot")].map(plot => {
            const tick = [...plot.querySelectorAll(".xtick")].at(-1);
            const right = tick.getBoundingClientRect().right - plot.getBoundingClientRect().left;
            return [tick.textContent, right];
        });
    })""")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    ticks, printable_width = page.evaluate("lastTicks"), (210 - 2 * 12) / 25.4 * 96
    assert len(ticks) > 8 and all(right < printable_width for _, right in ticks)
    assert (last := ticks[0][0]) in ("Mar 23", "Mar 30")
    assert page.locator("details[open]").count() == 0
    if shutil.which("pdftotext"):
        command = ["pdftotext", tmp_path / "report.pdf", "-"]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert last in text.partition("\f")[0]
        assert "Times are in Europe/Zurich." in text  # the last line of the last sheet
