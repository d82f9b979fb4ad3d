"""One run of the scripts, in a mirror of the user's files."""

from __future__ import annotations

import ast
import builtins
import inspect
import linecache
import os
import pickle
import random
import sys
import traceback
import types
import webbrowser
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from .filesystem import redirect
from .filesystem.activation import create_mirror
from .filesystem.embedded_paths import rewrite_literals
from .filesystem.mirror import Mirror
from .filesystem.native import find_native_packages
from .filesystem.paths import is_user_code
from .output import extract_output
from .syntax import NOTEBOOK_FLAGS
from .tasks import TASKS
from .tracing import StatementTracer


def execute_job(run_directory: Path) -> None:
    """Run the job pickled in `run_directory`, and pickle its result there."""
    job = pickle.loads((run_directory / "job").read_bytes())
    mirror, has_landlock = create_mirror(run_directory, job)
    _seed_generators()
    _disable_display()
    task = TASKS[job["task"]](job, mirror)
    tracer = StatementTracer(task, job["local"])
    data_directories = {Path(file).parent for file in job["data"]}
    result: dict[str, Any] = {}
    scopes: list[dict] = []
    try:
        for program in job["programs"]:
            _run_program(program, mirror, data_directories, tracer, scopes)
        result = extract_output(job, [*reversed(tracer.scopes), *reversed(scopes)], mirror)
    except BaseException as error:
        result = {"error": _describe_error(error, mirror)}
    redirect.set_mirror(None)
    for kind in ("read", "written", "program"):
        result[kind] = sorted(set(mirror.log.get_names(kind)))
    result["native_packages"] = find_native_packages(job["imported_modules"])
    result.update(has_landlock=has_landlock, notes=task.get_result())
    (run_directory / "result").write_bytes(pickle.dumps(result, 4))


def _seed_generators() -> None:
    random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    numpy = sys.modules.get("numpy")
    if numpy:
        numpy.random.seed(0)
        create_generator, seeds = numpy.random.default_rng, count()
        numpy.random.default_rng = lambda seed=None: create_generator(
            next(seeds) if seed is None else seed
        )


def _disable_display() -> None:
    webbrowser.open = lambda *_, **__: True
    if "matplotlib" in sys.modules:  # keep its non-interactive backend
        vars(sys.modules["matplotlib"]).update(use=lambda *_, **__: None)
    if "plotly" in sys.modules:
        __import__("plotly.io").io.show = lambda *_, **__: None


class _IPythonStub:
    """Takes any call that a notebook makes to IPython, and does nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


def _run_program(
    program: dict,
    mirror: Mirror,
    data_directories: set[Path],
    tracer: StatementTracer,
    scopes: list[dict],
) -> None:
    file = mirror.to_mirror_path(program["file"])
    # multiprocessing unpickles the classes that a worker returns from `__mp_main__`.
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    scopes.append(vars(module))
    is_notebook = file.suffix == ".ipynb"
    if not is_notebook:  # a spawned worker imports this file
        module.__file__ = str(file)
    else:
        vars(builtins).update(display=lambda *_, **__: None)
    if any("get_ipython()" in source for _, source in program["cells"]):
        vars(module).update(get_ipython=_IPythonStub)
    os.chdir(mirror.to_mirror_path(program["working_directory"]))
    sys.argv = [str(file), *program["arguments"]]
    sys.path.insert(0, str(file.parent))
    try:
        for cell, source in program["cells"]:
            name = f"{file}#{cell}" if cell else str(file)
            linecache.cache[name] = (len(source), None, source.splitlines(True), name)
            flags = NOTEBOOK_FLAGS if is_notebook else 0
            tree = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
            with redirect.suspend_redirection():
                rewrite_literals(tree, mirror, data_directories)
            code = compile(tree, name, "exec", flags, dont_inherit=True)
            with tracer:
                coroutine = eval(code, vars(module))
                if code.co_flags & inspect.CO_COROUTINE:
                    _get_event_loop().run_until_complete(coroutine)
    except SystemExit as stop:
        if stop.code:
            raise
    for value in list(vars(module).values()):
        if type(value).__name__ == "TextIOWrapper" and not value.closed and value.writable():
            value.flush()  # as Python would at its exit


@lru_cache(maxsize=None)
def _get_event_loop() -> Any:
    """Return the event loop that all cells share, so that a task can outlive its cell."""
    import asyncio

    return asyncio.new_event_loop()


def _describe_error(error: BaseException, mirror: Mirror) -> dict[str, Any]:
    sites = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        sites.append((error.filename, error.lineno))
    user_sites = [(mirror.to_real_paths(file), line) for file, line in sites if is_user_code(file)]
    text = " ".join(mirror.to_real_paths(f"{type(error).__name__}: {error}").split())
    return {"text": text[:500], "site": user_sites[-1] if user_sites else None}
