"""The cores and memory that a run may use, and the limits on each process."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import psutil
import pyarrow as pa
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from backtest_pipeline.errors import InputError

# For libraries that a worker loads later, or that count the cores for themselves.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT", "POLARS_MAX_THREADS")
_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MEMORY_LIMITS = [Path("/sys/fs/cgroup", n) for n in ("memory.max", "memory/memory.limit_in_bytes")]
# For glibc's `mallopt`: M_TOP_PAD and M_MMAP_THRESHOLD, in bytes.
_MALLOC_OPTIONS = {-2: 64 << 20, -3: 32 << 20}


_core_count: ContextVar[int | None] = ContextVar("cores", default=None)


def get_core_count() -> int:
    return _core_count.get() or cpu_count()


def map_in_threads[Item, Outcome](
    work: Callable[[Item], Outcome], items: Iterable[Item]
) -> list[Outcome]:
    """Return `work(item)` for each item. For long arrays, on which NumPy releases the GIL."""
    if min(get_core_count(), len(items := list(items))) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(get_core_count()) as threads:
        return list(threads.map(work, items))


def get_free_memory() -> int:
    """Return the available memory in bytes, within the container's limit."""
    free = psutil.virtual_memory().available
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # no container, or no limit
            free = min(free, int(file.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


@contextmanager
def limit_cores(count: int | None) -> Iterator[None]:
    """Limit the block to `count` cores, or to all of them if it is None."""
    if count is not None and count < 1:
        raise InputError(f"workers must be at least 1, not {count}. Leave it out for every core.")
    token, arrow_thread_count = _core_count.set(count or cpu_count()), pa.cpu_count()
    pa.set_cpu_count(min(arrow_thread_count, get_core_count()))
    try:
        # BLAS rounds differently with more threads, and results must not depend on the machine.
        with get_thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        pa.set_cpu_count(arrow_thread_count)
        _core_count.reset(token)


def limit_worker_threads(thread_count: int, run_core_count: int) -> None:
    """Limit this worker, and the libraries that it loads later, to `thread_count` threads."""
    _core_count.set(thread_count)
    get_thread_pools().limit(limits={"openmp": thread_count, "blas": 1})
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(thread_count)))
    os.environ.update(dict.fromkeys(_BLAS_VARIABLES, "1"))
    # CPU affinity limits code that starts its own threads. It begins at the current core, which the
    # scheduler chose as the idlest, so that concurrent runs do not all use core 0.
    if sys.platform == "linux" and run_core_count < len(allowed := sorted(os.sched_getaffinity(0))):
        current_core = psutil.Process().cpu_num()
        os.sched_setaffinity(
            0, sorted(allowed, key=lambda core: core < current_core)[:thread_count]
        )


def enable_memory_reuse() -> None:
    """Make glibc keep freed memory in this worker.

    A fold frees many arrays that the next one allocates again, and returning their pages to the
    system in between can take a fifth of its time.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, size in _MALLOC_OPTIONS.items():
            mallopt(option, size)


def get_thread_pools() -> ThreadpoolController:
    return _find_thread_pools(len(sys.modules))


@lru_cache(maxsize=1)
def _find_thread_pools(_modules_loaded: int) -> ThreadpoolController:
    """Scanning the loaded libraries is slow, so the result is cached until the next import."""
    return ThreadpoolController()
