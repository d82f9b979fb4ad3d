"""Fingerprints must equal those in pins.json. Names may be added, but never removed."""

import json

import pandas as pd

from backtest_pipeline import audit, backtest
from backtest_pipeline_tests.released import pins
from backtest_pipeline_tests.released.scenario import RELEASED_STUDY, run_scenario

EXPECTED = json.loads(pins.PINS_FILE.read_text())
RESULT_ATTRIBUTES = [
    "forecasts",
    "totals",
    "folds",
    "hindsight",
    "missed",
    "weights",
    "ok",
    "verdict",
    "verdicts",
    "leaking_sources",
    "assumptions",
    "checks",
    "summary",
]
RESULT_METHODS = {
    "metrics": ["by", "where", "metrics", "equal_weight"],
    "plot": ["series", "models"],
    "explain": ["series", "origin", "model"],
    "forecast": ["model", "at", "totals"],
    "save": ["folder"],
}
CHECK_ATTRIBUTES = ["name", "passed", "message", "origin", "model", "source", "warning"]
EXPLANATION_ATTRIBUTES = ["model", "series", "origin", "history", "features", "forecast"]
AUDIT_ATTRIBUTES = ["verdict", "findings", "leaking_sources", "used_sources", "unused_sources"]
AUDIT_ATTRIBUTES += ["runs", "output"]


def find_missing_names(section, actual):
    """Return the names in `section` of pins.json that `actual` lacks, by group."""
    return {
        group: sorted(set(names) - actual[group]) if group in actual else "no such group"
        for group, names in EXPECTED[section].items()
        if group not in actual or set(names) - actual[group]
    }


def find_missing_attributes(value, names):
    return [name for name in names if not hasattr(value, name)]


def test_model_fingerprints_are_unchanged(tmp_path):
    assert pins.collect_identities(tmp_path) == EXPECTED["identities"]


def test_stored_durations_are_unchanged():
    assert pins.collect_durations() == EXPECTED["durations"]


def test_input_names_and_states_are_unchanged(tmp_path):
    assert pins.collect_input_states(tmp_path) == EXPECTED["input_states"]


def test_new_study_writes_same_approval_fields_and_dagster_names(tmp_path):
    run_scenario(tmp_path)
    assert pins.collect_approval(tmp_path) == EXPECTED["approval"]
    assert find_missing_names("file_fields", pins.collect_file_fields(tmp_path)) == {}
    assert find_missing_names("dagster_names", pins.collect_dagster_names(tmp_path)) == {}


def test_script_audit_keeps_json_keys(tmp_path):
    assert find_missing_names("audit_keys", pins.collect_audit_keys(tmp_path)) == {}


def test_json_schema_keeps_keys():
    assert find_missing_names("schema_keys", pins.collect_schema_keys()) == {}


def test_commands_keep_options():
    assert find_missing_names("command_options", pins.collect_command_options()) == {}


def test_top_level_functions_keep_parameters():
    assert find_missing_names("function_parameters", pins.collect_function_parameters()) == {}


def test_backtest_result_keeps_documented_attributes():
    sales = pd.read_csv(RELEASED_STUDY / "sales.csv", parse_dates=["date"])
    models = {"naive": {"seasonal_naive": 1}}
    result = backtest(
        sales, models=models, horizon=7, origins=2, available_after="0 days", progress=False
    )
    assert find_missing_attributes(result, RESULT_ATTRIBUTES) == []
    assert find_missing_attributes(result.checks[0], CHECK_ATTRIBUTES) == []
    assert find_missing_attributes(result.explain(), EXPLANATION_ATTRIBUTES) == []
    for method, expected in RESULT_METHODS.items():
        assert (
            list(pins.get_signature(getattr(result, method)).parameters)[: len(expected)]
            == expected
        )


def test_audit_result_keeps_documented_attributes():
    days = pd.date_range("2024-01-01", periods=9, tz="UTC")
    sales = pd.DataFrame({"date": days, "available_at": days, "units": range(9)})
    result = audit(lambda sources, _: sources["sales"]["units"].sum(), {"sales": sales}, days[5])
    assert find_missing_attributes(result, AUDIT_ATTRIBUTES) == []
