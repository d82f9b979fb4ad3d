import re

import pytest

from backtest_pipeline.cli import main
from backtest_pipeline_tests.manual import key_table
from backtest_pipeline_tests.manual.reader import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def extract_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), f"{path}#{anchor}"


def test_the_page_of_keys_is_the_one_that_the_schema_gives():
    assert key_table.PAGE.read_text("utf-8") == key_table.render_page()


def test_every_command_is_in_the_reference():
    text = (ROOT / "docs" / "reference" / "study.md").read_text("utf-8")
    assert [name for name in main.commands if f"`{name}`" not in text] == []
