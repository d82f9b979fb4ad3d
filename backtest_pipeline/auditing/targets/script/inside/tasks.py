"""Tasks of a traced run: record values, save them, or inject those of another run."""

from __future__ import annotations

import hashlib
import pickle
from contextlib import suppress
from types import FrameType
from typing import Any

from .filesystem.mirror import Mirror
from .statements import Statement
from .values import get_library_name, is_pandas, summarize_value

_MAX_BYTES = 2**30  # of one run's record


class RunTask:
    """A plain run."""

    needs_tracing = False

    def __init__(self, job: dict, mirror: Mirror) -> None:
        self.job, self.mirror = job, mirror

    def count_events(self) -> int:
        return 0

    def handle_statement(
        self, frame: FrameType, statement: Statement, iteration: str, **details: Any
    ) -> None:
        """Handle the end of `statement`. `iteration` distinguishes its executions."""

    def get_result(self) -> Any:
        return None

    def get_site(self, statement: Statement) -> tuple[str, int]:
        return self.mirror.to_real_paths(statement.file), statement.line


class RecordValues(RunTask):
    """After each statement, the numbers and dates in the variables that it may have changed."""

    needs_tracing = True

    def __init__(self, job: dict, mirror: Mirror) -> None:
        super().__init__(job, mirror)
        self.events: list[dict] = []
        self.arrays: dict[bytes, bytes] = {}
        self._size = self._read_count = self._written_count = 0
        self._opened: dict[tuple[str, int], list[str]] = {}

    def count_events(self) -> int:
        return len(self.events)

    def handle_statement(
        self, frame: FrameType, statement: Statement, iteration: str, **details: Any
    ) -> None:
        began, scope = details.get("began", len(self.events)), frame.f_locals
        names = set(statement.assigns)
        if began < len(self.events) or "shuffle" in statement.text:
            names |= statement.arguments
        for name in statement.receivers:
            is_table = get_library_name(_get_variable(frame, scope, name)) in (
                "pandas",
                "polars",
                "numpy",
            )
            if statement.role == "call" or not is_table:
                names.add(name)
        values = {name: _get_variable(frame, scope, name) for name in sorted(names)}
        if statement.role == "return":
            values["return"] = details.get("returned")
        summaries = {name: self._store_value(value) for name, value in values.items()}
        kept = {name: each for name, each in summaries.items() if each}
        read, written = self._collect_accessed_files(statement)
        self.events.append(
            {
                "site": self.get_site(statement),
                "turn": iteration,
                "began": began,
                "text": statement.text,
                "role": statement.role,
                "inputs": sorted(statement.inputs),
                "reads": [*statement.reads, *read],
                "writes": [*statement.assigns, *kept, *written],
                "values": kept,
            }
        )

    def get_result(self) -> Any:
        return {"events": self.events, "arrays": self.arrays}

    def _collect_accessed_files(self, statement: Statement) -> tuple[list[str], list[str]]:
        """Return the files that `statement` read and wrote. Any in `with open(...)` may write."""
        read = self.mirror.log.get_names("read")[self._read_count :]
        written = self.mirror.log.get_names("written")[self._written_count :]
        self._read_count += len(read)
        self._written_count += len(written)
        if written:
            self._opened[statement.file, statement.line] = written
        enclosing_files = (
            self._opened.get((statement.file, line), ()) for line in statement.with_lines
        )
        return read, [*written, *(file for files in enclosing_files for file in files)]

    def _store_value(self, value: Any) -> dict | None:
        value_summary = summarize_value(value) if self._size < _MAX_BYTES else None
        if value_summary is None:
            return None
        kind, columns = value_summary
        digests = {}
        for name, column in columns.items():
            packed = pickle.dumps(column, 4)
            digest = digests[name] = hashlib.sha1(packed).digest()
            if digest not in self.arrays:
                self.arrays[digest] = packed
                self._size += len(packed)
        return {"kind": kind, "columns": digests}


class SaveValues(RunTask):
    """Pickle the variables in `job["keep"]` after their statements, for `InjectValues`."""

    needs_tracing = True

    def __init__(self, job: dict, mirror: Mirror) -> None:
        super().__init__(job, mirror)
        self.saved_values: dict[tuple, dict[str, bytes]] = {}

    def handle_statement(
        self, frame: FrameType, statement: Statement, iteration: str, **details: Any
    ) -> None:
        for name in self.job["keep"].get(self.get_site(statement), ()):
            with suppress(Exception):  # not everything can be pickled
                packed = pickle.dumps(_get_variable(frame, frame.f_locals, name), 4)
                self.saved_values.setdefault((self.get_site(statement), name), {})[iteration] = (
                    packed
                )

    def get_result(self) -> Any:
        return self.saved_values


class InjectValues(RunTask):
    """After some statements, put another run's values in a variable, or in some of its columns."""

    needs_tracing = True

    def handle_statement(
        self, frame: FrameType, statement: Statement, iteration: str, **details: Any
    ) -> None:
        swaps = [each for each in self.job["take"] if each["site"] == self.get_site(statement)]
        scope = frame.f_locals if swaps else {}
        for swap in swaps:
            if iteration in swap["values"]:
                name, injected = swap["name"], pickle.loads(swap["values"][iteration])
                value = _merge_values(_get_variable(frame, scope, name), injected, swap["columns"])
                if name.startswith("self."):
                    setattr(scope["self"], name[5:], value)
                else:
                    (scope if name in scope else frame.f_globals)[name] = value


TASKS = {"run": RunTask, "record": RecordValues, "keep": SaveValues, "take": InjectValues}


def _get_variable(frame: FrameType, scope: Any, name: str) -> Any:
    if name.startswith("self."):
        return getattr(scope.get("self"), "__dict__", {}).get(name[5:])
    return scope[name] if name in scope else frame.f_globals.get(name)


def _merge_values(current: Any, injected: Any, columns: list[str]) -> Any:
    """Merge `injected` into `current`, in place if possible, as a caller may share the object."""
    if type(current) is not type(injected):
        return injected
    if type(current).__name__ == "DataFrame" and len(current) == len(injected):
        names = [name for name in injected.columns if str(name) in columns]
        if not is_pandas(current):
            return current.with_columns([injected[name] for name in names])
        if current.index.equals(injected.index) and current.columns.is_unique:
            for name in names:
                current[name] = injected[name]
            return current
    if isinstance(current, list):
        current[:] = injected
        return current
    return injected
