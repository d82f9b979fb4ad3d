"""The interfaces between the pool, its workers and the watch on a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any, Protocol

from backtest_pipeline.runtime.workers.request_loop import WorkerSettings
from backtest_pipeline.runtime.workers.serialization import Payload, serialize_work


class Watch(Protocol):
    """Observes the call for one item."""

    allows_reuse: bool  # whether the worker may run another call afterwards

    def run_in_worker(self, work: Callable[[], Any]) -> Any:
        """Call `work`, and return what `finish` needs."""

    def attach(self, pid: int, connection: Connection) -> Any:
        """In the parent, on `MessageKind.ATTACH`: return the object to wait on for `serve`."""

    def serve(self) -> None:
        """In the parent, handle one event of the object that `attach` returned."""

    def finish(self, outcome: Any) -> Any:
        """In the parent, convert `outcome` (a worker's result or failure) to the item's result."""


@dataclass(frozen=True)
class Job:
    """A function, and the items to call it with."""

    work: Callable[[Any], Any]
    items: Sequence[Any]
    settings: WorkerSettings

    @cached_property
    def payload(self) -> Payload:
        """`work`, serialized once for all spawned workers."""
        return serialize_work(self.work)


class Worker(Protocol):
    """The parent's handle on a worker. The worker and its descendants end with the parent."""

    pid: int
    connection: Connection

    def submit(self, index: int, watch: Watch | None) -> None:
        """Start the call for `job.items[index]`."""

    def release(self) -> None:
        """End the job in an idle worker."""

    def stop(self) -> int:
        """Kill the worker and its descendants. Return its exit status, negative for a signal."""


def call_work(work: Callable[[Any], Any], item: Any, watch: Watch | None) -> Any:
    return watch.run_in_worker(partial(work, item)) if watch else work(item)
