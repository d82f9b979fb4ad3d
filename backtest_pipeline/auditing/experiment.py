"""Run a forecaster on probed sources, and distinguish a real change from its noise."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from backtest_pipeline.auditing.comparison import Change, compare_outputs
from backtest_pipeline.auditing.isolation.access_log import FileAccessPolicy
from backtest_pipeline.auditing.isolation.captured_tables import find_captured_tables
from backtest_pipeline.auditing.isolation.isolated_call import (
    CallResult,
    ForecastFunction,
    call_in_isolation,
    call_in_process,
)
from backtest_pipeline.auditing.noise import REPEAT_COUNT, is_above_noise
from backtest_pipeline.auditing.probes.definitions import Probe, ProbedSource
from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.dependencies import EMPTY_ACCESS_LOG, AccessLog
from backtest_pipeline.runtime.tracing.captured_state import find_filled_caches, with_empty_caches
from backtest_pipeline.runtime.tracing.mirror import DirectoryMirror

ProbePlan = Mapping[str, Probe]  # by source; the others are not perturbed


class ForecasterError(InputError):
    """The forecaster failed on the unperturbed sources, so there is nothing to audit."""


class Experiment:
    """One forecaster at one origin. The constructor runs it on the unperturbed sources.

    `load` imports the forecaster's code in each isolated run. `relocate` makes it import from a
    copy of `policy.directory`.
    """

    def __init__(
        self,
        forecaster: ForecastFunction,
        sources: dict[str, ProbedSource],
        origin: pd.Timestamp,
        timeout: float,
        isolate: bool,
        policy: FileAccessPolicy | None = None,
        load: Callable[[], Any] = lambda: None,
        relocate: Callable[[Path], None] = lambda _: None,
    ) -> None:
        self.forecaster, self.sources, self.origin = forecaster, sources, origin
        self.timeout, self.isolate, self.policy = timeout, isolate, policy or FileAccessPolicy()
        self._load, self._relocate = load, relocate
        self.runs, self.access_log = 0, EMPTY_ACCESS_LOG
        start_time = time.monotonic()
        reference = self._run_reference()
        if reference.error:
            raise ForecasterError(f"The forecaster {reference.error}.")
        if reference.output is None:
            raise ForecasterError("The forecaster returned None. Have it return its forecasts.")
        self.output: Any = reference.output
        self.captured_tables: list[str] = reference.prepared or []
        # Perturbed values can keep an optimizer from converging.
        self.timeout = min(timeout, 10 + 20 * (time.monotonic() - start_time))

    def _run_reference(self) -> CallResult:
        """Run on the unperturbed sources. Later runs start without the caches of earlier calls."""
        names = find_filled_caches(self.forecaster) if self.isolate else []
        if len(names) > 1:
            emptied = {name: with_empty_caches(self.forecaster, [name]) for name in names}
            names = [name for name in names if not self.run([{}], emptied[name])[0].error]
        if names:
            uncached_forecaster = with_empty_caches(self.forecaster, names)
            if not (outcome := self.run([{}], uncached_forecaster)[0]).error:
                self.forecaster = uncached_forecaster
                return outcome
        return self.run([{}])[0]

    @property
    def origin_label(self) -> str:
        return f"{self.origin:%a %Y-%m-%d %H:%M}"

    def run(
        self, plans: Sequence[ProbePlan], forecaster: ForecastFunction | None = None
    ) -> list[CallResult]:
        forecaster = forecaster or self.forecaster
        self.runs += len(plans)
        inputs = (
            {
                name: source.apply_probe(plan[name]) if name in plan else source.frame
                for name, source in self.sources.items()
            }
            for plan in plans
        )
        if not self.isolate:
            return [
                self._deduplicate_output(call_in_process(forecaster, frames, self.origin))
                for frames in inputs
            ]
        is_unperturbed = not any(plans)

        def prepare_call() -> list[str] | None:
            self._load()
            return (
                find_captured_tables(forecaster, [*self.sources.values()])
                if is_unperturbed
                else None
            )

        serial = self.access_log.may_conflict
        outcomes = call_in_isolation(
            forecaster, list(inputs), self.origin, self.timeout, serial, self.policy, prepare_call
        )
        self.access_log = AccessLog.merge([self.access_log, *(o.access_log for o in outcomes)])
        return outcomes

    def run_in_mirror(self, mirror: DirectoryMirror) -> CallResult:
        """Run on the unperturbed sources, with the code and the working directory in `mirror`."""

        def enter_mirror() -> None:
            os.chdir(mirror.map_path(Path.cwd()))
            self._relocate(mirror.map_path(self.policy.directory))
            self._load()

        self.runs += 1
        frames = {name: source.frame for name, source in self.sources.items()}
        (outcome,) = call_in_isolation(
            self.forecaster, [frames], self.origin, self.timeout, True, self.policy, enter_mirror
        )
        return outcome

    def _deduplicate_output(self, outcome: CallResult) -> CallResult:
        """Replace an unchanged output by the reference, to avoid storing and recomparing it."""
        if "output" in vars(self) and not (outcome.error or self.has_different_output(outcome)):
            outcome.output = self.output
        return outcome

    def has_different_output(self, outcome: CallResult) -> bool:
        """Return whether `outcome` differs from the reference, for any reason."""
        return not outcome.error and any(compare_outputs(self.output, outcome.output))

    def has_responded(self, outcome: CallResult) -> bool:
        """Return whether a positive control changed the output, by more than the observed noise."""
        return (
            bool(self.find_changes(outcome))
            if "noise" in vars(self)
            else self.has_different_output(outcome)
        )

    def find_changes(
        self, outcome: CallResult, reference: CallResult | None = None
    ) -> list[Change]:
        """Return the changes that far exceed the differences between runs on the same input."""
        if outcome.error:
            return []
        changes = compare_outputs(reference.output if reference else self.output, outcome.output)
        return [change for change in changes if is_above_noise(change, self.noise)]

    def is_change_reproducible(
        self, plan: ProbePlan, forecaster: ForecastFunction | None = None
    ) -> bool:
        """Repeat `plan`, since rare noise, such as a random model choice, can mimic a leak."""
        return all(map(self.find_changes, self.run([plan] * (REPEAT_COUNT - 1), forecaster)))

    @cached_property
    def noise(self) -> list[Change]:
        """The differences between runs on the unperturbed sources. The first access runs them."""
        repeats = [outcome for outcome in self.run([{}] * REPEAT_COUNT) if not outcome.error]
        return [
            change for repeat in repeats for change in compare_outputs(self.output, repeat.output)
        ]
