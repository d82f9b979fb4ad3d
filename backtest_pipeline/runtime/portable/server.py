"""The main loop of a model's own interpreter. Its client is models/function/external.py.

The worker sends `(method, arguments)`. This process answers with any number of
`("event", access_event)`, each of which the worker acknowledges, and then with
`("result", value)` or `("error", exception)`.
"""

import gc
import io
import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.installation import get_user_modules
from backtest_pipeline.runtime.portable.channel import MessageChannel
from backtest_pipeline.runtime.portable.function import LoadedFunction
from backtest_pipeline.runtime.portable.imports import ReferenceResolver, invalidate_modules
from backtest_pipeline.runtime.portable.serialization import serialize_message
from backtest_pipeline.runtime.portable.tracebacks import convert_exception
from backtest_pipeline.runtime.tracing.access_hooks import install_access_hooks
from backtest_pipeline.runtime.tracing.table_values import list_held_tables

_DISCONNECT_ERRORS = (EOFError, OSError)


class FunctionServer:
    """Its public methods are the requests, and so are those of the `LoadedFunction`."""

    def __init__(self, channel: MessageChannel) -> None:
        self._channel, self._pid = channel, os.getpid()
        self._lock, self._is_exchanging = threading.RLock(), False
        self._reported_modules: set[str] = set()

    def load(
        self,
        resolver: ReferenceResolver,
        reference: str,
        params: dict[str, Any],
        code_files: list[str],
        report_files: bool,
    ) -> None:
        install_access_hooks(self._report_event, report_files=report_files)
        invalidate_modules(Path(resolver.directory), [Path(file) for file in code_files], "")
        self._function = LoadedFunction(resolver, reference, params)

    def list_tables(self) -> list[tuple[str, pd.DataFrame]]:
        self._tables = list_held_tables(self._function)
        return [(held.name, held.table) for held in self._tables]

    def write_table(self, index: int, table: pd.DataFrame, positions: list[int]) -> None:
        self._tables[index].write_back(table, positions)

    def flush_files(self) -> None:
        """This process is killed with its worker, so nothing is flushed at exit."""
        for file in [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]:
            with suppress(AttributeError, OSError, ValueError):
                file.flush()

    def _serve_requests(self) -> NoReturn:
        response = serialize_message(("result", None))
        while True:
            response = self._handle_request(self._exchange_messages(response))
            for name in get_user_modules().keys() - self._reported_modules:
                self._reported_modules.add(name)
                self._report_event("module", name, str(get_user_modules()[name]))

    def _handle_request(self, request: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(request)
            handler = getattr(self, method, None) or getattr(self._function, method)
            return serialize_message(("result", handler(*arguments)))
        except InputError as error:
            return serialize_message(("error", error))
        except (Exception, SystemExit) as error:
            return serialize_message(("error", convert_exception(error)))

    def _report_event(self, *event: Any) -> None:
        """Blocks until the worker has recorded it, so that a file is backed up before a write."""
        if os.getpid() == self._pid:
            with self._lock:
                if not self._is_exchanging:  # A finalizer or signal handler may run during one.
                    self._exchange_messages(serialize_message(("event", event)))

    def _exchange_messages(self, payload: bytes) -> bytes:
        with self._lock:
            self._is_exchanging = True
            try:
                self._channel.send_bytes(payload)
                return self._channel.receive_bytes()
            except _DISCONNECT_ERRORS:
                os._exit(0)
            finally:
                self._is_exchanging = False


def run_server(read_handle: int, write_handle: int) -> NoReturn:
    """The arguments are inherited pipes: descriptors, or handles on Windows."""
    descriptors = [read_handle, write_handle]
    if sys.platform == "win32":
        import msvcrt

        descriptors = [msvcrt.open_osfhandle(handle, 0) for handle in descriptors]
    else:
        os.register_at_fork(after_in_child=lambda: _disconnect_pipes(descriptors))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channel = MessageChannel(*descriptors)
    # pandas and Arrow import much on first use, which is no access by the model.
    pickle.loads(serialize_message(pd.Timestamp(0, tz="UTC")))
    gc.freeze()
    FunctionServer(channel)._serve_requests()


def _disconnect_pipes(descriptors: list[int]) -> None:
    """A fork that held them open would hide this process's crash from the worker."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor, inheritable=False)
    os.close(null)
