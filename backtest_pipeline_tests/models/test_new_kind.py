"""A kind of model takes one file in models/kinds/, and no other edit."""

import re
import sys
from pathlib import Path

import pytest

from backtest_pipeline import load_study, run_backtest
from backtest_pipeline.config import models
from backtest_pipeline.config.json_schema import generate_schema_text
from backtest_pipeline.launch.approval import is_still_approved
from backtest_pipeline.models import kinds
from backtest_pipeline_tests import live_shops, towns

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "reference" / "architecture.md"
(MANUAL,) = re.findall(r"```python\n(# models/kinds/.*?)```", ARCHITECTURE.read_text(), re.DOTALL)
MODELS = {"latest": {"seasonal_naive": 1}, "mean": {"moving_average": 28}}


@pytest.fixture
def add_kind(tmp_path, monkeypatch):
    def install_kind(code):
        (directory := tmp_path / "kinds").mkdir()
        (directory / "moving_average.py").write_text(code)
        monkeypatch.setattr(models, "_kinds", dict(models.get_model_kinds()))
        monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(directory)])
        models._import_model_kinds.cache_clear()

    yield install_kind
    del sys.modules[f"{kinds.__name__}.moving_average"]


def test_the_manuals_kind_is_cached_audited_approved_and_issued(tmp_path, add_kind):
    add_kind(MANUAL)
    settings = {"origins": {"every": "Monday 06:00", "from": "2024-02-19"}, "quantiles": [0.1, 0.9]}
    settings["holdout"] = {"from": "2024-03-04", "to": "2024-03-11"}
    file = towns.write_study(tmp_path, models=MODELS, **settings)
    with live_shops.travel_to("2024-03-25 04:00"):
        first, again = (run_backtest(file, out=tmp_path / "out") for _ in range(2))
        decision = towns.evaluate_holdout(file, "mean")
    assert (first.verdicts["mean"], again.folds["reused"].all()) == ("clean", True)
    (issue,) = live_shops.issue_forecast(file, "2024-03-25 06:01")
    rows = live_shops.read_issued_forecast(tmp_path, issue.key)
    assert (decision.decision, issue.models) == ("launch", {"mean": 3})
    assert set(rows.query("series == 'zurich'")["forecast"]) == {(6 * 1000 + 300) / 7}
    assert "moving_average" in generate_schema_text()
    towns.write_study(tmp_path, models=MODELS | {"mean": {"moving_average": 7}}, **settings)
    assert not is_still_approved(load_study(file), decision)


def test_the_audit_finds_its_leak(tmp_path, add_kind):
    future = "fold.snapshot._archive.get_snapshot(fold.origin.replace(year=2025)).labels"
    add_kind(MANUAL.replace("fold.snapshot.labels", future))
    assert run_backtest(towns.write_study(tmp_path, models=MODELS)).verdicts["mean"] == "leak"
