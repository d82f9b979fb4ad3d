import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from backtest_pipeline import Study
from backtest_pipeline.cli import main
from backtest_pipeline.examples.write import EXAMPLES, write_example
from backtest_pipeline_tests import shops


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(main, ["schema"]).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def parse_yaml_as_json(text):
    return json.loads(json.dumps(YAML(typ="safe").load(text), default=str))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_fit_the_schema(validator, name, tmp_path):
    file = write_example(name, tmp_path, cities=5, weeks=12)
    validator.validate(parse_yaml_as_json(file.read_text()))


def test_the_study_of_real_data_fits_the_schema(validator):
    validator.validate(
        parse_yaml_as_json((Path(__file__).parents[2] / "data/auckland.yaml").read_text())
    )


@pytest.mark.parametrize(
    "form",
    [
        "truth: latest",
        "truth: {settled_after: 14 days}",
        "training: {window: expanding, from: 2024-01-01, min: 8 weeks}",
        "training: {window: 104 weeks}",
        "name: 2024",
        "horizon: 2 weeks",
        "quantiles: 0.9",
        "groups: {critical: zurich, 7: [1, 2.5, bern], one: 1}",
        "origins: {at: 2024-04-01 06:00}",
        "origins: {at: [2024-04-01, 2024-04-08 06:00]}",
        "features: {seasonal_lags: {season: 7}, recent_means: 7, calendar: month, latest: sales.x}",
        "features: {seasonal_lags: [{season: 7, count: 4}], calendar: [weekday], holidays: CH-ZH}",
        "models: {1: {estimator: a.B, steps: [a.C, {transformer: a.D}], params: {max_iter: 9}}}",
        "{features: null, sources: {sales: {path: a.csv, available_after: 1 day, missing: -999}}}",
        "sources: {sales: {series: [a, 2], time: 1, available_at: t, absent: {discount: 0}},"
        " weather: {series: a, time: null, available: always}}",
    ],
)
def test_the_schema_accepts_each_form_that_a_study_does(validator, form):
    settings = shops.make_settings(**parse_yaml_as_json(form))
    Study.model_validate(settings)
    validator.validate(settings)


@pytest.mark.parametrize(
    "mistake",
    [
        "horizont: 7",
        "horizon: 0",
        "truth: newest",
        "quantiles: 90",
        "features: {calendar: weekdy}",
        "training: {window: [1 week]}",
        "sources: {sales: {dated: middle}}",
    ],
)
def test_the_schema_flags_a_mistake(validator, mistake):
    assert not validator.is_valid(shops.make_settings(**parse_yaml_as_json(mistake)))
