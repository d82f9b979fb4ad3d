"""Audit an existing pipeline, unedited, by patching the functions that load its data."""

import copy
import inspect
import pkgutil
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import pandas as pd

from backtest_pipeline.auditing.algorithm import DEFAULT_TIMEOUT, AuditResult, parse_origin
from backtest_pipeline.auditing.experiment import ForecasterError
from backtest_pipeline.auditing.findings import Finding
from backtest_pipeline.auditing.isolation.isolated_call import call_in_isolation
from backtest_pipeline.auditing.isolation.polars_threads import select_polars_safe_start_method
from backtest_pipeline.auditing.targets.tables import (
    Table,
    TableAvailability,
    audit_tables,
    has_future_rows,
)
from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.runtime.tracing.captured_state import find_filled_caches, with_empty_caches

Aliases = list[tuple[str, str]]  # modules, and the names under which they imported a loader
Calls = dict[str, dict[str, Table]]  # what each loader returned, by its arguments


def audit_loaders(
    run: Callable[[], Any],
    loaders: Mapping[str, str | Mapping[str, Any]],
    origin: pd.Timestamp | str,
    **options: Any,
) -> AuditResult:
    """Audit `run()`, a pipeline that returns its forecasts for one origin.

    Args:
        loaders: for each "module.function" that returns raw rows, the column that says when they
            became known, or a dict such as `{"time": "hour", "available_after": "2 days"}`.
        options: as for `audit`.
    """
    origin = parse_origin(origin)
    availability = {name: TableAvailability.parse(name, loaders[name]) for name in loaders}
    aliases = {name: _find_aliases(name) for name in loaders}
    with select_polars_safe_start_method(run):
        calls = _record_loader_calls(run, aliases, origin, options.get("timeout", DEFAULT_TIMEOUT))
    names = {
        loader: {
            argument_text: loader if len(tables_by_arguments) == 1 else f"{loader}({argument_text})"
            for argument_text in tables_by_arguments
        }
        for loader, tables_by_arguments in calls.items()
    }
    tables = {
        names[loader][argument_text]: (table, availability[loader])
        for loader, tables_by_arguments in calls.items()
        for argument_text, table in tables_by_arguments.items()
    }

    def run_pipeline(probed: dict[str, Table]) -> Any:
        call_counts: Counter[str] = Counter()

        def serve_table(loader: str, argument_text: str, _load: Callable[[], Table]) -> Table:
            # Arguments may follow from probed data. The order of the calls then tells them apart.
            in_order = list(names[loader].values())
            default_name = in_order[min(call_counts[loader], len(in_order) - 1)]
            call_counts[loader] += 1
            return probed[names[loader].get(argument_text, default_name)].copy()

        for loader in names:
            _patch_loader(loader, aliases[loader], serve_table)
        return run()

    result = audit_tables(run_pipeline, tables, origin, isolate=True, **options)
    parameterized = {
        name
        for tables_by_arguments in names.values()
        for argument_text, name in tables_by_arguments.items()
        if argument_text
    }
    prefiltered = {
        name for name in parameterized if not has_future_rows(name, *tables[name], origin)
    }
    findings = [
        _make_prefiltered_finding(f) if f.source in prefiltered else f for f in result.findings
    ]
    return replace(result, findings=findings, runs=result.runs + 1)


def _make_prefiltered_finding(finding: Finding) -> Finding:
    """A loader that applies its own cutoff would never return the synthetic rows."""
    evidence = (
        "This loader takes arguments and returned no row from after the origin. No later step "
        "drops such rows, so the audit cannot tell whether any could get through."
    )
    advice = "If it cuts at the origin itself, name the function that it gets its raw rows from."
    return Finding("inconclusive", finding.source, finding.origin, evidence, advice)


def _record_loader_calls(
    run: Callable[[], Any], loaders: dict[str, Aliases], origin: pd.Timestamp, timeout: float
) -> Calls:
    def record_calls(_sources: Any, _origin: pd.Timestamp) -> Calls:
        calls: Calls = {loader: {} for loader in loaders}

        def record_table(loader: str, argument_text: str, load: Callable[[], Table]) -> Table:
            table = load()
            calls[loader].setdefault(argument_text, copy.deepcopy(table))
            return table

        for loader in loaders:
            _patch_loader(loader, loaders[loader], record_table)
        run()
        return calls

    # A filled cache would keep its loader from being called.
    caches = find_filled_caches(run)
    for attempt in (
        [with_empty_caches(record_calls, caches), record_calls] if caches else [record_calls]
    ):
        (outcome,) = call_in_isolation(attempt, [{}], origin, timeout)
        if not outcome.error:
            break
    else:
        raise ForecasterError(f"The pipeline {outcome.error}.")
    for loader in loaders:
        if not outcome.output[loader]:
            raise InputError(
                f'The pipeline never called "{loader}", so the audit cannot reach that data. '
                "Name the function that it does call, or leave this one out."
            )
    return outcome.output


def _resolve_loader(loader: str) -> tuple[Any, str]:
    """Return the module or class that owns `loader`, and the attribute's name."""
    path, _, name = loader.replace(":", ".").rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        getattr(owner, name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f'Cannot find the loader "{loader}" ({describe_error(error)}). Write it as '
            '"module.function".'
        ) from None
    return owner, name


def _find_aliases(loader: str) -> Aliases:
    original = getattr(*_resolve_loader(loader))
    modules = [(name, m) for name, m in list(sys.modules.items()) if type(m) is ModuleType]
    return [(name, alias) for name, m in modules for alias, v in vars(m).items() if v is original]


def _patch_loader(
    loader: str, aliases: Aliases, handler: Callable[[str, str, Callable[[], Table]], Table]
) -> None:
    """Replace `loader` wherever it was imported. Only for a process that exits after one run."""
    owner, name = _resolve_loader(loader)
    original = getattr(owner, name)
    takes_self = isinstance(owner, type) and inspect.isfunction(inspect.getattr_static(owner, name))

    def call_handler(*args: Any, **kwargs: Any) -> Table:
        argument_text = [*map(repr, args[takes_self:]), *(f"{k}={v!r}" for k, v in kwargs.items())]
        return handler(loader, ", ".join(argument_text), lambda: original(*args, **kwargs))

    unbound = isinstance(owner, type) and not takes_self
    setattr(owner, name, staticmethod(call_handler) if unbound else call_handler)
    for module, alias in aliases:
        if module in sys.modules:
            setattr(sys.modules[module], alias, call_handler)
