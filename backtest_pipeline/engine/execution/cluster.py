"""Run tasks on a Dask cluster, whose workers share no disk with this machine."""

import os
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.errors import InputError, WorkerDied, describe_error
from backtest_pipeline.runtime.dependencies import get_write_ahead_log
from backtest_pipeline.runtime.installation import get_core_versions, hash_package_source
from backtest_pipeline.runtime.workers.resources import limit_cores

NO_WORKER_TIMEOUT = 60  # seconds, enough for a worker to restart
_unpack_lock = threading.Lock()


class WorkerPayload:
    """Everything that a worker needs. It is sent once, and unpacked once in each worker process."""

    def __init__(self, folds: Folds) -> None:
        study = folds.study
        code = {file for model in folds.forecasters.values() for file in model.identity.code}
        paths = {file for file in code if file.is_relative_to(study.directory)}
        paths.update(_list_allowed_paths(study))
        self._study_directory = _strip_anchor(study.directory)
        self._directories = [_strip_anchor(path) for path in paths if path.is_dir()]
        self._files = {_strip_anchor(path): path.read_bytes() for path in paths if path.is_file()}
        self._source_names = [_strip_anchor(path) for path in paths if folds.is_source_file(path)]
        self._folds, self._versions = cloudpickle.dumps(folds), _get_versions()
        self._unpacked_folds: Folds | None = None

    def unpack_folds(self) -> Folds:
        with _unpack_lock:
            if mismatched := [
                name for name, version in _get_versions().items() if self._versions[name] != version
            ]:
                raise InputError(
                    f"A Dask worker has another version of {', '.join(mismatched)} than this "
                    "machine. Install the same there."
                )
            if self._unpacked_folds is None:
                self._temporary_directory = tempfile.TemporaryDirectory(prefix="backtest-")
                root = Path(self._temporary_directory.name).resolve()
                for name in (self._study_directory, *self._directories):
                    (root / name).mkdir(parents=True, exist_ok=True)
                for name, content in self._files.items():
                    (root / name).parent.mkdir(parents=True, exist_ok=True)
                    (root / name).write_bytes(content)
                self._unpacked_folds = cloudpickle.loads(self._folds)
                self._unpacked_folds.study.set_directory(root / self._study_directory)
                self._unpacked_folds.add_source_files(root / name for name in self._source_names)
            return self._unpacked_folds


def _list_allowed_paths(study: Study) -> Iterator[Path]:
    """Yield the files and directories in `allow_files` that code can reach from `study.directory`.

    A directory that contains the study is skipped, since it also contains sources and results.
    """
    for name in {name for model in study.models.values() for name in model.get_allowed_files()}:
        path = Path(os.path.normpath(study.directory / name))
        is_relocatable = not Path(name).is_absolute() or path.is_relative_to(study.directory)
        if is_relocatable and not study.directory.is_relative_to(path.resolve()):
            yield from filter(None, [path, get_write_ahead_log(path)])
            yield from path.rglob("*", recurse_symlinks=True)


def _strip_anchor(path: Path) -> str:
    """Return `path` without its drive and root, so that `..` also works in a worker's copy."""
    return path.relative_to(path.anchor).as_posix()


def _get_versions() -> dict[str, str]:
    """Omit Python's patch version, which does not affect forecasts."""
    return get_core_versions() | {
        "Python": str(sys.version_info[:2]),
        "backtest-pipeline": hash_package_source(),
    }


class Cluster:
    def __init__(self, address: str, folds: Folds, resources: ExitStack) -> None:
        try:
            from distributed import Client, WorkerPlugin
        except ImportError:
            raise InputError('--dask needs the extra: pip install ".[dask]" in a clone.') from None
        try:
            self._client = Client(address, timeout="10s", set_as_default=False)
            resources.callback(self._client.close)
            self._client.wait_for_workers(1, timeout=NO_WORKER_TIMEOUT)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask workers answer at {address} ({describe_error(error)})."
            ) from None
        # As a plugin, the scheduler also hands it to any worker that joins or restarts later.
        self._name, plugin = f"backtest-{uuid.uuid4().hex}", WorkerPlugin()
        plugin.payload = WorkerPayload(folds)  # type: ignore[attr-defined]
        self._client.register_plugin(plugin, self._name)
        resources.callback(self._client.unregister_worker_plugin, self._name)

    def count_threads(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def map_tasks(
        self, work: Callable, items: Sequence, get_name: Callable[[Any], str]
    ) -> Iterator:
        """Yield `work(folds, item)` for each item. Dask reschedules the items of a lost worker."""
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        submit = partial(self._client.submit, _run_on_worker, self._name, work, pure=False)
        futures = [submit(item) for item in items]
        for item, future in zip(items, futures, strict=True):
            try:
                yield self._wait_for_result(future)
            except KilledWorker, FutureCancelledError:
                raise WorkerDied(get_name(item)) from None

    def _wait_for_result(self, future: Any) -> Any:
        """Raise `InputError` once no worker is left, since Dask would wait indefinitely."""
        idle_since = time.monotonic()
        while not future.done():
            with suppress(TimeoutError):
                return future.result(timeout=1)
            if future.done() or self._client.nthreads():
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > NO_WORKER_TIMEOUT:
                raise InputError(
                    f"No Dask worker has been left for {NO_WORKER_TIMEOUT} seconds. Their "
                    "logs say why; if memory ran out, `backtest plan` shows what a worker needs. "
                    "Finished folds are reused when you run again."
                )
        return future.result()


def _run_on_worker(plugin: str, work: Callable, item: Any) -> Any:
    from distributed import get_worker

    folds = get_worker().plugins[plugin].payload.unpack_folds()  # type: ignore[attr-defined]
    with limit_cores(1):
        return work(folds, item)
