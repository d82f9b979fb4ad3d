"""The rides example as a live study, whose data extends to the current date."""

import shutil
import tempfile
from pathlib import Path

import pandas as pd
from filelock import FileLock

from backtest_pipeline.examples.rides import ZONE
from backtest_pipeline.examples.write import write_example
from backtest_pipeline.storage.store import read_json, write_atomically, write_json


def update_live_example(directory: Path) -> Path:
    """Update the data in `directory` to today, and return the study file, which is never
    replaced.
    """
    today, study_path = pd.Timestamp.now(tz=ZONE).date(), directory / "study.yaml"
    with FileLock(directory / ".lock"), tempfile.TemporaryDirectory() as temporary_directory:
        if study_path.exists() and read_json(directory / "until.json") == str(today):
            return study_path
        generated_study = write_example("live", temporary_directory)
        text = generated_study.read_text("utf-8").replace("name: live", "name: rides_live", 1)
        generated_study.write_text(
            study_path.read_text("utf-8") if study_path.exists() else text, "utf-8"
        )
        for file in generated_study.parent.iterdir():
            with write_atomically(directory / file.name) as temporary_path:
                shutil.copyfile(file, temporary_path)
        write_json(directory / "until.json", str(today))
    return study_path
