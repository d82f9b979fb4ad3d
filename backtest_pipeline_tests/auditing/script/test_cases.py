import json
import runpy
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from backtest_pipeline.auditing.targets.script.audit import audit_script

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_python")]
FOLDER = Path(__file__).with_name("cases")
CASES = json.loads((FOLDER / "cases.json").read_text())
LEAKS = [case for case in CASES if case["verdict"] == "leak"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The scripts with their data."""
    directory = shutil.copytree(FOLDER, tmp_path_factory.mktemp("cases"), dirs_exist_ok=True)
    with chdir(directory):
        runpy.run_path("make_data.py")
    return directory


def audit_case(case, *directories):
    for directory in directories:
        shutil.copytree(directory, Path.cwd(), dirs_exist_ok=True)
    return audit_script(
        [case["script"]],
        [f"{each['file']}:{each['time']}" for each in case["data"]],
        ":".join(filter(None, [case["output"], case["output_column"]])),
        rolling=1 if case["mode"] == "rolling" else None,
        known=case["known_ahead"],
    )


@pytest.mark.parametrize("case", LEAKS, ids=lambda case: case["script"])
def test_leak_is_found_at_its_line(case, cases):
    result = audit_case(case, cases)
    assert result.verdict == "leak"
    place = result.findings[0].place
    assert place.cell == case["faulty_cell"]
    assert place.line in [case["faulty_line"], *case["also_accept_lines"]]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["script"])
def test_sound_or_repaired_script_is_clean_within_eight_runs(case, cases):
    result = audit_case(case, cases, FOLDER / "repaired")
    assert result.verdict == "clean"
    assert result.runs <= 8
