"""Trace the user's code statement by statement, without modifying it."""

from __future__ import annotations

import dis
import inspect
import sys
from collections import Counter
from types import FrameType
from typing import Any

from .filesystem.paths import is_user_code
from .statements import Statement, load_statements
from .tasks import RunTask

# Iterations traced per statement in a loop. The state after the loop is traced too.
_MAX_ITERATIONS = 60


def _is_awaiting(frame: FrameType) -> bool:
    """Return whether the "return" event of `frame` only suspends a coroutine."""
    if not frame.f_code.co_flags & inspect.CO_COROUTINE:
        return False
    # Up to Python 3.10, `f_lasti` is the instruction before the one that suspends.
    opcodes = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 4 : 2]
    names = [dis.opname[opcode] for opcode in opcodes]
    return names[0] in ("YIELD_VALUE", "RESUME") or "YIELD_FROM" in names


class StatementTracer:
    """Notifies `task` when a statement ends, and saves the scope with the variable `local`."""

    def __init__(self, task: RunTask, local: str | None) -> None:
        self.task, self.local = task, local
        self.scopes: list[dict] = []
        self.iteration_counts: Counter = Counter()

    def __enter__(self) -> None:
        if self.task.needs_tracing or self.local:
            sys.settrace(self._trace_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(None)

    def _trace_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        inline = code.co_name.startswith("<") and code.co_name != "<module>"
        if inline or code.co_name == "__annotate__" or not is_user_code(code.co_filename):
            return None
        if frame.f_trace and code.co_flags & inspect.CO_COROUTINE:  # resumed after `await`
            return frame.f_trace
        frame.f_trace_lines = self.task.needs_tracing
        return _FrameTracer(self, frame).trace_event

    def report_statement(
        self, frame: FrameType, statement: Statement, label: str, **details: Any
    ) -> bool:
        """Notify the task. Return False instead if `statement` has exceeded `_MAX_ITERATIONS`."""
        key = statement.file, statement.line, label
        self.iteration_counts[key] += 1
        if self.iteration_counts[key] > _MAX_ITERATIONS:
            return False
        self.task.handle_statement(
            frame, statement, f"{label} {self.iteration_counts[key]}", **details
        )
        return True


class _FrameTracer:
    """One call of a function, or the top level of a file or cell."""

    def __init__(self, tracer: StatementTracer, frame: FrameType) -> None:
        self.tracer = tracer
        self.lines = load_statements(frame.f_code.co_filename) if tracer.task.needs_tracing else {}
        self.current: Statement | None = None
        self.start_index = 0
        self.skipped_statements: dict[int, Statement] = {}
        heading = self.lines.get(frame.f_code.co_firstlineno)
        if heading and frame.f_code.co_name != "<module>":
            names = frozenset(frame.f_code.co_varnames[: frame.f_code.co_argcount]) - {"self"}
            tracer.report_statement(frame, heading._replace(assigns=names, role="def"), "call")

    def trace_event(self, frame: FrameType, event: str, returned: Any) -> Any:
        if event == "return" and _is_awaiting(frame):
            return self.trace_event
        tracer = self.tracer
        next_statement = self.lines.get(frame.f_lineno) if event == "line" else None
        if event == "return" or (event == "line" and next_statement is not self.current):
            finished_statement, details = (
                self.current,
                {"began": self.start_index, "returned": returned},
            )
            if (
                finished_statement
                and not tracer.report_statement(frame, finished_statement, "pass", **details)
                and finished_statement.in_loop
            ):
                self.skipped_statements[finished_statement.line] = finished_statement
            if self.skipped_statements and not (next_statement and next_statement.in_loop):
                for line in sorted(self.skipped_statements):
                    tracer.report_statement(frame, self.skipped_statements.pop(line), "loop")
            self.current, self.start_index = next_statement, tracer.task.count_events()
        if event == "return" and tracer.local and tracer.local in frame.f_locals:
            code = frame.f_code
            if tracer.local not in code.co_varnames[: code.co_argcount]:
                tracer.scopes[:] = [dict(frame.f_locals)]
        return self.trace_event
