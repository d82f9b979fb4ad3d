"""A model's function in the interpreter that `python:` names. See runtime/portable/server.py."""

import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.child_audit import (
    ExternalTableHolder,
    HeldTable,
    current_child_watch,
)
from backtest_pipeline.runtime.environments import Environment, build_child_variables
from backtest_pipeline.runtime.portable import bootstrap
from backtest_pipeline.runtime.portable.channel import MessageChannel
from backtest_pipeline.runtime.portable.imports import ReferenceResolver
from backtest_pipeline.runtime.portable.tracebacks import ExternalError

_START_SERVER = """
import sys
directory, *handles = sys.argv[1:]
sys.path[:] = [directory, *filter(None, sys.path)]
del sys.argv[1:]
from backtest_pipeline.runtime.portable.server import run_server
run_server(*map(int, handles))
"""


class ExternalFunction(ExternalTableHolder):
    """Has the methods of a `LoadedFunction`. Its process exits with the worker that creates it."""

    def __init__(
        self,
        environment: Environment,
        code_files: Iterable[Path],
        resolver: ReferenceResolver,
        reference: str,
        params: dict[str, Any],
    ) -> None:
        self._watch = current_child_watch.get()
        self._start_server(environment)
        resolver = replace(resolver, objects={}, interpreter=environment.configured_path)
        files = list(map(str, code_files))
        try:
            self._request("load", resolver, reference, params, files, self._watch.needs_file_events)
        except ExternalError as error:
            raise InputError(f'{resolver.location}: cannot import "{reference}". {error}') from None

    def _request(self, method: str, *arguments: Any) -> Any:
        try:
            self._channel.send_message((method, arguments))
            while (response := self._channel.receive_message())[0] == "event":
                self._watch.forward_event(*response[1])
                self._channel.send_message(None)
        except EOFError, OSError:
            raise ExternalError(f"The model's interpreter {self._describe_exit()}.") from None
        if response[0] == "error":
            raise response[1]
        return response[1]

    get_layout = partialmethod(_request, "get_layout")
    call = partialmethod(_request, "call")
    call_nixtla = partialmethod(_request, "call_nixtla")

    def flush_files(self) -> None:
        if self._process.returncode is None:
            self._request("flush_files")

    def list_held_tables(self) -> list[HeldTable]:
        return [
            HeldTable(name, table, partial(self._request, "write_table", index))
            for index, (name, table) in enumerate(self._request("list_tables"))
        ]

    def _describe_exit(self) -> str:
        status = self._process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def _start_server(self, environment: Environment) -> None:
        description = environment.describe()
        with self._watch.watch_start(description.library_directories):
            if not description.is_current():
                raise environment.create_error(
                    f"but {description.executable} is missing here, or has other libraries than "
                    "at the start of this run. A Dask worker needs the same ones at that path."
                )
            (child_reads, parent_writes), (parent_reads, child_writes) = os.pipe(), os.pipe()
            self._channel = MessageChannel(parent_reads, parent_writes)
            try:
                self._process = _start_process(description.executable, [child_reads, child_writes])
            finally:
                os.close(child_reads)
                os.close(child_writes)
        try:
            self._channel.receive_message()
        except EOFError:
            raise environment.create_error(
                f"which {self._describe_exit()} while it imported pandas and pyarrow. For the "
                f'cause, run: {description.executable} -c "import pandas, pyarrow"'
            ) from None


def _start_process(executable: str, descriptors: list[int]) -> subprocess.Popen:
    """Start the server, with the worker's stdout and stderr and these pipes."""
    options: dict[str, Any] = {"pass_fds": descriptors}
    handles = descriptors
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})}
    directory = Path(bootstrap.__file__).parent
    return subprocess.Popen(
        [executable, "-u", "-c", _START_SERVER, directory, *map(str, handles)],
        stdin=subprocess.DEVNULL,
        stdout=1,
        stderr=2,
        env=build_child_variables(),
        **options,
    )
