"""What all of a study's definitions share: its name, its partitions and its `Run`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import dagster as dg

from backtest_pipeline.config.study import Study
from backtest_pipeline.defs import checks
from backtest_pipeline.defs.deployment.event_log import cache_event_log_connections
from backtest_pipeline.defs.partitions import build_partitions
from backtest_pipeline.defs.run_tracking import track_run
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.errors import InputError
from backtest_pipeline.run import Run
from backtest_pipeline.storage.store import to_slug

AssetFunction = Callable[[dg.AssetExecutionContext], Iterator[Any]]


@dataclass(frozen=True)
class StudyContext:
    """A study and its output directory, with the names and factories of its Dagster definitions."""

    study: Study
    output_directory: Path
    existing_run: Run | None = None  # the command's run, which has already read the sources

    @property
    def name(self) -> str:
        return to_slug(self.study.name)

    @property
    def job_name(self) -> str:
        return f"{self.name}_backtest"

    @property
    def recording_job_name(self) -> str:
        return f"{self.name}_record"

    def is_study_run(self, run: dg.DagsterRun) -> bool:
        assets = [*(run.asset_selection or ())]
        assets += [check.asset_key for check in run.asset_check_selection or ()]
        has_study_job = run.job_name in (
            self.job_name,
            self.recording_job_name,
            f"{self.name}_spend_holdout",
        )
        return has_study_job or any(key.path[0] == self.name for key in assets)

    @property
    def audit(self) -> bool:
        return self.existing_run.audit if self.existing_run else True

    @cached_property
    def partitions(self) -> dg.PartitionsDefinition:
        return build_partitions(
            self.existing_run.original_study if self.existing_run else self.study
        )

    @property
    def resources(self) -> dict[str, dg.ResourceDefinition]:
        """One `Run` per Dagster run, so that its assets share computed results."""
        return {self._resource_key: dg.ResourceDefinition(self._open_run)}

    def _open_run(self, context: dg.InitResourceContext) -> Iterator[Run]:
        executor_context = nullcontext() if self.existing_run else Executor()
        with (
            cache_event_log_connections(context.instance),
            track_run(context),
            executor_context as executor,
        ):
            run = self.existing_run or Run(self.study, self.output_directory, executor)
            with nullcontext() if self.existing_run else run.limit_run_time():
                yield run

    @property
    def _resource_key(self) -> str:
        return f"workspace_{self.name}"

    def get_run(self, context: dg.AssetExecutionContext) -> Run:
        return getattr(context.resources, self._resource_key)

    def build_asset_key(self, *path: str) -> dg.AssetKey:
        return dg.AssetKey([self.name, *map(to_slug, path)])

    def define_asset(
        self, path: Sequence[str], check_names: Sequence[str] = (), **options: Any
    ) -> Callable[[AssetFunction], dg.AssetsDefinition]:
        key = self.build_asset_key(*path)
        define: Any = dg.asset(
            key=key,
            group_name=self.name,
            dagster_type=dg.Nothing,
            required_resource_keys={self._resource_key},
            check_specs=checks.build_check_specs(key, check_names, options.get("partitions_def")),
            **options,
        )
        return lambda body: define(_wrap_input_errors(body))

    def define_partitioned_asset(
        self, name: str, deps: Sequence[dg.AssetKey], check_names: Sequence[str]
    ) -> Callable[[AssetFunction], dg.AssetsDefinition]:
        """Return an asset decorator partitioned by origin. A range of origins is one run."""
        policy = dg.BackfillPolicy.single_run()
        return self.define_asset(
            [name], check_names, deps=deps, partitions_def=self.partitions, backfill_policy=policy
        )


def _wrap_input_errors(body: AssetFunction) -> AssetFunction:
    @wraps(body)
    def run_asset(context: dg.AssetExecutionContext) -> Iterator[Any]:
        try:
            yield from body(context)
        except InputError as error:
            raise dg.Failure(str(error), allow_retries=False) from error

    return run_asset
