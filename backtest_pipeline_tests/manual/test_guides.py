import json
import re
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from backtest_pipeline.examples import write
from backtest_pipeline_tests.manual.reader import ROOT, PageRunner
from backtest_pipeline_tests.receiver import Receiver

GUIDES = ROOT / "docs" / "guides"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """In an empty folder beside the repository's data. The rides example has fewer cities."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.setattr(write, "write_example", partial(write.write_example, cities=8))
    Path("data").mkdir()
    for file in (ROOT / "data").glob("auckland*.*"):
        if file.is_file():
            Path("data", file.name).write_bytes(file.read_bytes())
    with Receiver() as receiver:
        yield PageRunner(monkeypatch, receiver.url)


def read_guide(name):
    return (GUIDES / f"{name}.md").read_text("utf-8")


def read_summary(study):
    return json.loads(Path("results", study, "summary.json").read_text())


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\nbacktest plan nowhere\n```", "nowhere"),
        ("```sh\nbacktest schema  # exits with 1\n```", "exits with 1"),
        ("```python\nprint('Best: auto, 3%')\n```\n```text\nBest: naive, 4%\n```", "naive"),
        ("```yaml\nhorizons: 7\n```", "horizons"),
        ("```diff\n# data/auckland.yaml\n-horizons: 7\n```", "does not hold"),
    ],
)
def test_a_page_that_is_no_longer_true_fails(reader, page, complaint):
    with pytest.raises(AssertionError, match=complaint):
        reader.run_page(page)


def test_every_guide_is_followed_by_some_test():
    tests = "".join(file.read_text() for file in Path(__file__).parents[1].rglob("test_*.py"))
    assert [page.name for page in GUIDES.iterdir() if page.stem not in tests] == []


@pytest.mark.slow
def test_a_first_backtest_gains_from_holidays_and_ends_in_a_forecast(reader):
    reader.run_page(read_guide("first-backtest"))
    before, after = re.search(r"went from ([\d.]+)% to ([\d.]+)%", reader.printed).groups()
    assert float(after) < float(before)
    assert len(pd.read_excel("next.xlsx", engine="openpyxl")) == 21 * 7


@pytest.mark.slow
def test_find_a_leak_ends_with_both_leaks_mended(reader):
    reader.run_page(read_guide("find-a-leak"))
    assert "model.py, line 7" in reader.printed
    assert read_summary("energy")["verdict"] == "clean"


@pytest.mark.slow
def test_retail_demand_leads_from_receipts_to_an_order(reader):
    reader.run_page(read_guide("retail-demand"))
    order = reader.namespace["order"].set_index("series")
    days = pd.read_excel("next.xlsx", engine="openpyxl").groupby("series")["forecast"].sum()
    assert order["forecast"].to_dict() == pytest.approx(days.to_dict())
    assert (order["on_hand"] + order["quantity"] >= order["q0.95"]).all()


@pytest.mark.slow
def test_revised_data_is_backtested_as_it_was_published(reader):
    reader.run_page(read_guide("revised-data"))
    assert read_summary("trips")["best_model"] == "auto"


@pytest.mark.slow
def test_the_mean_of_planners_and_model_beats_the_planners(reader):
    reader.run_page(read_guide("beat-the-planners"))
    assert read_summary("planners")["best_model"] == "both"
    assert read_summary("planners")["missed"]


@pytest.mark.slow
def test_launch_takes_three_candidates_to_a_decision_and_back(reader):
    reader.run_page(read_guide("launch"))
    assert read_summary("rides")["candidates_tried"] == 3
    assert len(list(Path("rides/rides.holdout").glob("*.json"))) == 2


@pytest.mark.slow
def test_going_live_issues_one_forecast(reader):
    reader.run_page(read_guide("go-live"))
    assert len(reader.namespace["issued"]) == 12 * 7
    assert set(reader.namespace["issued"]["model"]) == {"last_week"}
