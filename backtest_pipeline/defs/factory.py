"""Build Dagster definitions from studies."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg

from backtest_pipeline.config.loading import load_study
from backtest_pipeline.defs.alerting import build_alert_sensor
from backtest_pipeline.defs.assets import build_assets
from backtest_pipeline.defs.launch import build_launch_definitions
from backtest_pipeline.defs.schedules import build_live_definitions, build_recording_definitions
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.errors import InputError
from backtest_pipeline.reporting.output_files import get_default_output_directory


def definitions_for(
    studies: Iterable[str | Path | tuple[str | Path, str | Path]],
) -> dg.Definitions:
    """Dagster definitions for study files, each alone or paired with its results folder."""
    study_contexts: dict[str, StudyContext] = {}
    for entry in studies:
        file, output_directory = entry if isinstance(entry, tuple | list) else (entry, None)
        study = load_study(file)
        if study.name in study_contexts:
            raise InputError(f'Two studies are called "{study.name}". Give each its own `name`.')
        study_contexts[study.name] = StudyContext(
            study, Path(output_directory or get_default_output_directory(study)).resolve()
        )
    return dg.Definitions.merge(
        dg.Definitions(), *map(build_study_definitions, study_contexts.values())
    )


def build_study_definitions(study_context: StudyContext) -> dg.Definitions:
    with suppress_preview_warnings():
        parts = [
            build_backtest_definitions(study_context),
            dg.Definitions(sensors=[build_alert_sensor(study_context)]),
        ]
        if study_context.study.origins.is_live:
            parts += [
                build_live_definitions(study_context),
                build_recording_definitions(study_context),
            ]
    return dg.Definitions.merge(*parts)


def build_backtest_definitions(study_context: StudyContext) -> dg.Definitions:
    """Return a study's assets, and the job that materializes them all."""
    assets, launch = build_assets(study_context), build_launch_definitions(study_context)
    # That asset only displays the decision. Spending the holdout is a separate job.
    decision_keys = (
        [study_context.build_asset_key("launch_decision")] if study_context.study.holdout else []
    )
    selection = dg.AssetSelection.assets(*assets, *decision_keys)
    job = dg.define_asset_job(
        study_context.job_name,
        selection,
        description="Load, forecast, score.",
        executor_def=dg.in_process_executor,
    )
    definitions = dg.Definitions(assets=assets, jobs=[job], resources=study_context.resources)
    return dg.Definitions.merge(definitions, launch)


@contextmanager
def suppress_preview_warnings() -> Iterator[None]:
    """Silence warnings for partitioned checks and single-run backfills, which tests cover."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)
        warnings.simplefilter("ignore", dg.BetaWarning)
        yield
