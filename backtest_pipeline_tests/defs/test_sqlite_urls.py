import subprocess
import sys

import pytest

from backtest_pipeline.defs.deployment.instance import open_instance, prepare_instance
from backtest_pipeline_tests import shops

DATABASES = {"history/runs.db", "history/runs/index.db", "schedules/schedules.db"}


def list_databases(root, home):
    return {path.relative_to(home).as_posix() for path in root.rglob("*.db")}


@pytest.mark.parametrize("name", ["Q1%20plan", "100%", "what?", "plan #2", "Zürich & Co+"])
def test_the_databases_are_created_in_a_directory_with_url_characters(tmp_path, name):
    if sys.platform == "win32" and "?" in name:
        pytest.skip("not a valid file name on Windows")
    prepare_instance(home := tmp_path / name, shops.make_study(), tmp_path)
    with open_instance(home) as instance:
        assert instance.get_runs_count() == 0
        assert not instance.all_instigator_state()
    assert list_databases(tmp_path, home) == DATABASES
    assert list(tmp_path.iterdir()) == [home]


def test_dagsters_own_process_opens_an_existing_instance_there(tmp_path):
    (home := tmp_path / "Q1%20plan").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}  # by the user\n")
    prepare_instance(home, shops.make_study(), tmp_path)
    code = "import dagster, sys; dagster.DagsterInstance.from_config(sys.argv[1]).get_runs_count()"
    subprocess.run([sys.executable, "-c", code, home], check=True)
    assert (home / "history/runs.db").is_file()
    assert "# by the user" in (home / "dagster.yaml").read_text()
