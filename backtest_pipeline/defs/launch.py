"""The launch decision, and the one deliberate way to spend the holdout from the UI.

The asset only reads the record. Spending is a job of its own and no asset, so no "materialize all"
or backfill can reach it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dagster as dg

from backtest_pipeline.config.loading import load_study
from backtest_pipeline.config.study import Study
from backtest_pipeline.defs.checks import to_text_metadata
from backtest_pipeline.defs.deployment.instance import (
    open_instance,
    prepare_instance,
    resolve_dagster_home,
)
from backtest_pipeline.defs.study_context import StudyContext
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.errors import InputError
from backtest_pipeline.launch.approval import get_active_decision, get_locked_holdout_start
from backtest_pipeline.launch.decision import serialize_decision
from backtest_pipeline.reporting.output_files import write_decision
from backtest_pipeline.run import Run

_DECISION_ASSET = "launch_decision"
_AUTOMATION_TAGS = ("dagster/schedule_name", "dagster/sensor_name")


def build_launch_definitions(study_context: StudyContext) -> dg.Definitions:
    @study_context.define_asset([_DECISION_ASSET], deps=[study_context.build_asset_key("scores")])
    def launch_decision(context: dg.AssetExecutionContext) -> Iterator[Any]:
        """The decision in force. Materializing it never uses up the holdout."""
        write_decision(study_context.output_directory, study_context.study)
        yield dg.Output(None, metadata=_build_decision_metadata(study_context.study))

    jobs = [_build_holdout_job(study_context)] if study_context.study.holdout else []
    return dg.Definitions(assets=[launch_decision], jobs=jobs)


def _build_holdout_job(study_context: StudyContext) -> dg.JobDefinition:
    config_schema = {
        "model": dg.Field(str, description="The model that should launch."),
        "confirm": dg.Field(str, description='Type "spend". A holdout can be used only once.'),
    }

    @dg.op(name=f"{study_context.name}_holdout", config_schema=config_schema)
    def holdout(context: dg.OpExecutionContext) -> None:
        try:
            if any(map(context.has_tag, _AUTOMATION_TAGS)):
                raise InputError("No schedule or sensor may use up the holdout.")
            if context.op_config["confirm"] != "spend":
                raise InputError('Set `confirm` to "spend". A holdout can be used only once.')
            # The file may have been edited since the UI loaded it.
            study = (
                load_study(study_context.study.file)
                if study_context.study.file
                else study_context.study
            )
            with Executor() as executor:
                Run(study, study_context.output_directory, executor).spend_holdout(
                    context.op_config["model"]
                )
        except InputError as error:
            raise dg.Failure(str(error), allow_retries=False) from error
        context.log_event(
            dg.AssetMaterialization(
                study_context.build_asset_key(_DECISION_ASSET),
                metadata=_build_decision_metadata(study),
            )
        )

    @dg.job(name=f"{study_context.name}_spend_holdout", executor_def=dg.in_process_executor)
    def spend_holdout() -> None:
        """Test one model on the holdout, once, and decide on its launch."""
        holdout()

    return spend_holdout


def report_decision(study: Study, output_directory: Path) -> None:
    """Record the current decision as a materialization, so that the UI shows a command's result."""
    home, key = (
        resolve_dagster_home(output_directory),
        StudyContext(study, output_directory).build_asset_key(_DECISION_ASSET),
    )
    prepare_instance(home, study, output_directory)
    with open_instance(home) as instance:
        instance.report_runless_asset_event(
            dg.AssetMaterialization(key, metadata=_build_decision_metadata(study))
        )


def _build_decision_metadata(study: Study) -> dict[str, Any]:
    content = serialize_decision(get_active_decision(study))
    metadata: dict[str, Any] = {
        key: to_text_metadata(content[key])
        for key in ("decision", "model", "reason")
        if key in content
    }
    if start := get_locked_holdout_start(study):
        metadata["holdout"] = to_text_metadata(
            f"Kept unseen from {start.date()} on, and still unused."
        )
    return metadata | {
        key: dg.MetadataValue.json(content[key]) for key in ("gates", "canary_series")
    }
