import csv
import io
import json
from base64 import b64decode
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.reporting.terminal import print_result, print_table
from backtest_pipeline.reporting.thumbnails import render_key_charts
from backtest_pipeline_tests.synthetic_results import make_result


def capture_output(print_function, *arguments, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_function(*arguments, console)
    return console.file.getvalue()


def test_finding_is_reported_once_for_all_its_origins_and_once_for_each_source():
    result = make_result()
    result.verdicts["boosted"] = "leak"
    result.checks = [
        CheckResult(
            "no_leakage", False, f"LEAK  {source}  at {o:%a %F}\n  Moved {o.day}.", o, "boosted"
        )
        for o in result.folds["origin"].unique()
        for source in ("weather", "trips")
    ]
    text = capture_output(print_result, result)
    assert (text.count("LEAK  weather"), text.count("LEAK  trips")) == (1, 1)
    assert "at 12 origins from 2025-01-06 06:00 to 2025-03-24 06:00" in text
    assert "Verdict: leak" in text


def test_result_shows_figures_failures_warnings_and_assumptions():
    result = make_result()
    result.forecasts["forecast"] = 1.125 * result.forecasts["actual"]
    result.folds.loc[12:, ["status", "error"]] = "failed", "KeyError: [rain]"
    result.checks = [CheckResult("not_too_good", False, "Suspiciously exact.", warning=True)]
    text = capture_output(print_result, result)
    assert text.count("KeyError: [rain]") == 1
    for expected in (
        "12.5%",
        "boosted failed",
        "Suspiciously exact.",
        'the source "trips" is known 2 days after',
    ):
        assert expected in text


def test_markup_and_control_characters_stay_text():
    result = make_result({"[/bold]:smile:": 0.2, "\x1b[2Jx": 0.1})
    for text in (
        capture_output(print_result, result),
        capture_output(print_table, result.metrics(), "table"),
    ):
        assert "[/bold]:smile:" in text
        assert "\\x1b[2Jx" in text
        assert "\x1b" not in text


def test_narrow_terminal_loses_no_digit():
    table = make_result().metrics()
    assert capture_output(print_table, table, "table", width=30) == capture_output(
        print_table, table, "table", width=300
    )


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers():
    result = make_result(series=["=1+1", "@x", "a,b"])
    result.forecasts["forecast"] = result.forecasts["actual"] - 2
    rows = list(
        csv.DictReader(io.StringIO(capture_output(print_table, result.metrics("series"), "csv")))
    )
    assert [row["series"] for row in rows[:3]] == ["'=1+1", "'@x", "a,b"]
    assert (rows[0]["bias"], rows[0]["rows"]) == ("-2.0", "84")


def test_json_has_times_with_offsets_and_null_for_a_missing_figure():
    result = make_result()
    result.forecasts["scale"] = np.nan
    first = json.loads(capture_output(print_table, result.metrics(["origin", "peak"]), "json"))[0]
    assert (first["origin"], first["mase"]) == ("2025-01-06T06:00:00+01:00", None)
    assert first["peak"] is False


def test_unknown_format_is_refused():
    with pytest.raises(InputError, match="table, csv, json"):
        print_table(make_result().metrics(), "xml")


def test_thumbnail_draws_the_better_model_lower_and_keeps_names_as_text():
    markdown = render_key_charts(make_result({"naive": 0.2, "<b>a|b&": 0.1}))["WAPE by horizon"]
    svg = ElementTree.fromstring(b64decode(markdown.partition("base64,")[2].rstrip(")")))
    assert "<b>a|b&" in [text.text for text in svg.findall("{*}text")]
    better, baseline = (
        np.array([point.split(",") for point in line.get("points").split()], float)[:, 1]
        for line in svg.findall("{*}polyline")
    )
    assert (better > baseline).all()
