"""Load the studies that `backtest ui` serves. One that fails to load does not stop the others."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import dagster as dg

from backtest_pipeline.config.loading import load_study
from backtest_pipeline.defs.alerting import build_load_failure_sensor
from backtest_pipeline.defs.factory import build_study_definitions
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.storage.store import to_slug

STUDIES_VARIABLE = "BACKTEST_STUDIES"  # JSON pairs of study file and output directory


def get_configured_studies() -> list[tuple[Path, Path]]:
    """Return the (study file, output directory) pairs in BACKTEST_STUDIES."""
    return [
        (Path(file), Path(output_directory))
        for file, output_directory in json.loads(os.environ.get(STUDIES_VARIABLE, "[]"))
    ]


def load_study_definitions(
    studies: Sequence[tuple[Path, Path]],
) -> tuple[dg.Definitions, list[str]]:
    """Return the merged definitions of `studies`, and a message for each that fails to load."""
    parts, reasons, names = [], [], set()
    for file, output_directory in studies:
        try:
            study_context = StudyContext(load_study(file), output_directory)
            if study_context.name in names:
                raise InputError(
                    f'another study is called "{study_context.study.name}". Change `name`.'
                )
            dg.Definitions.validate_loadable(part := build_study_definitions(study_context))
            names.add(study_context.name)
        except Exception as error:
            cause = error if isinstance(error, InputError) else describe_error(error)
            reasons.append(f"{file} does not load, so that study is stopped.\n{cause}")
            part = _build_placeholder(
                f"{to_slug(output_directory.name)}_not_loaded_{len(reasons)}",
                output_directory,
                reasons[-1],
            )
        parts.append(part)
    return dg.Definitions.merge(dg.Definitions(), *parts), reasons


def _build_placeholder(name: str, output_directory: Path, reason: str) -> dg.Definitions:
    indented = "".join(f"    {line}\n" for line in reason.splitlines())  # a Markdown code block
    asset = dg.AssetSpec(name, description=indented, group_name="not_loaded")
    return dg.Definitions(
        assets=[asset], sensors=[build_load_failure_sensor(name, output_directory, reason)]
    )
