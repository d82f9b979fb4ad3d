import json

import dagster as dg
import pytest

from backtest_pipeline.defs.deployment.studies import load_study_definitions
from backtest_pipeline_tests import shops


@pytest.fixture
def studies(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
    return [(shops.write_study(tmp_path / n, name=n), tmp_path / "results" / n) for n in "abc"]


def load_and_tick(studies):
    defs, reasons = load_study_definitions(studies)
    dg.Definitions.validate_loadable(defs)
    with dg.DagsterInstance.ephemeral() as instance:
        for sensor in defs.sensors:
            sensor.evaluate_tick(dg.build_sensor_context(instance))
    return defs, reasons


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("horizon", "horizn", 'unknown key "horizn"'), ("name: b", "name: a", 'is called "a"')],
)
def test_a_study_that_an_edit_broke_says_why_and_stops_no_other(studies, old, new, cause):
    file, output_directory = studies[1]
    good = file.read_text()
    broken = good.replace(old, new)
    for text in (broken, broken, good, broken):
        file.write_text(text)
        defs, reasons = load_and_tick(studies)
    assert {job.name for job in defs.jobs} == {"a_backtest", "c_backtest"}
    (placeholder,) = (
        spec for spec in defs.resolve_all_asset_specs() if spec.group_name == "not_loaded"
    )
    (reason,) = reasons
    assert str(file) in reason and cause in reason and cause in placeholder.description
    alerts = list(map(json.loads, (output_directory / "alerts.jsonl").read_text().splitlines()))
    assert [cause in alert["body"] for alert in alerts] == [True, True]  # once per breaking edit
