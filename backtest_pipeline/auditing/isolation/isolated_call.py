"""Call a forecaster in this process, or in a new one that holds no state from an earlier call."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import pandas as pd

from backtest_pipeline.auditing.isolation.access_log import FileAccessPolicy
from backtest_pipeline.auditing.isolation.watch import CallWatch
from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.runtime.dependencies import EMPTY_ACCESS_LOG, AccessLog
from backtest_pipeline.runtime.portable.tracebacks import describe_with_line
from backtest_pipeline.runtime.tracing.captured_state import (
    has_sqlite_connection,
    reset_captured_state,
)
from backtest_pipeline.runtime.workers.pool import WorkerFailure, map_in_workers

Sources = dict[str, pd.DataFrame]
ForecastFunction = Callable[[Sources, pd.Timestamp], Any]


class RunFailed(Exception):
    """Raised by a forecaster whose message already describes the underlying exception."""


@dataclass
class CallResult:
    """The output or the error of one call."""

    output: Any = None
    error: str | None = None
    access_log: AccessLog = EMPTY_ACCESS_LOG
    prepared: Any = None  # what `prepare` returned


def call_in_process(
    forecaster: ForecastFunction, sources: Sources, origin: pd.Timestamp
) -> CallResult:
    try:
        return CallResult(forecaster(sources, origin))
    except RunFailed as error:
        return CallResult(error=f"raised {error}")
    except (Exception, SystemExit) as error:
        return CallResult(error=f"raised {describe_with_line(error)}")


def call_in_isolation(
    forecaster: ForecastFunction,
    inputs: Sequence[Sources],
    origin: pd.Timestamp,
    timeout: float,
    serial: bool = True,
    policy: FileAccessPolicy | None = None,
    prepare: Callable[[], Any] = lambda: None,
) -> list[CallResult]:
    """Call `forecaster` on each of `inputs`, each in a new process that first runs `prepare`."""

    def call_forecaster(sources: Sources) -> bytes:
        try:
            prepared = prepare()
        except InputError as error:
            return pickle.dumps(CallResult(error=f"could not be loaded: {error}"))
        reset_captured_state(forecaster)
        result = replace(call_in_process(forecaster, sources, origin), prepared=prepared)
        try:
            return cloudpickle.dumps(result)
        except Exception as error:
            message = f"returned what cannot be pickled ({describe_error(error)})"
            return pickle.dumps(CallResult(error=message))

    outcomes = map_in_workers(
        call_forecaster,
        inputs,
        lambda _: timeout,
        lambda _: CallWatch(policy or FileAccessPolicy(), rollback_writes=True),
        1 if serial else None,
        # SQLite refuses any thread but the one that connected.
        from_this_thread=has_sqlite_connection(forecaster),
    )
    return [
        CallResult(error=outcome.cause, access_log=access_log)
        if isinstance(outcome, WorkerFailure)
        else replace(pickle.loads(outcome), access_log=access_log)
        for outcome, access_log in outcomes
    ]
