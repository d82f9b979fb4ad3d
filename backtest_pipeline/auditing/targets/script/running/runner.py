"""Run the scripts on changed copies of their data."""

import re
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from backtest_pipeline.auditing.targets.script.data.files import DataFile
from backtest_pipeline.auditing.targets.script.data.probes import DataProbe
from backtest_pipeline.auditing.targets.script.forecasts.outputs import (
    ScriptRun,
    read_output,
    to_frame,
)
from backtest_pipeline.auditing.targets.script.locations import SourceLocation, shorten_path
from backtest_pipeline.auditing.targets.script.running.interpreter import Interpreter
from backtest_pipeline.auditing.targets.script.running.programs import read_program
from backtest_pipeline.auditing.targets.script.running.read_monitor import (
    ReadMonitor,
    open_read_monitor,
)
from backtest_pipeline.auditing.targets.script.running.script_text import ScriptAnalysis
from backtest_pipeline.errors import InputError, suggest_closest

# An optional probe, and the run's task: see `inside.tasks`.
RunRequest = tuple[DataProbe | None, dict[str, Any]]

_MISSING_FILE = re.compile("No such file|FileNotFoundError|cannot find the (file|path)")


class Runner:
    def __init__(
        self,
        scripts: Sequence[str],
        output: str,
        scratch_directory: Path,
        interpreter: Interpreter,
        timeout: float,
        progress: Callable[[int], None],
    ) -> None:
        self.interpreter = interpreter
        self.programs = [
            read_program(program, interpreter.find_syntax_error_line) for program in scripts
        ]
        self.analysis = ScriptAnalysis(self.programs, interpreter.parse_source)
        interpreter.preload_modules(self.analysis.libraries)
        self.output, _, self.column = output.partition(":")
        # The colon after a Windows drive letter does not start a column name.
        if (drive := Path(output).drive) and output[len(drive) :].startswith(("/", "\\")):
            path, _, self.column = output[len(drive) :].partition(":")
            self.output = drive + path
        self.files: Sequence[DataFile] = ()
        self.run_count, self.concurrency = 0, interpreter.concurrency
        self.started_programs: set[str] = set()
        self.native_packages: set[str] = set()
        self.has_landlock = True
        self.monitors: dict[DataFile, ReadMonitor] = {}
        self._timeout, self._progress = timeout, progress
        self._scratch_directory = scratch_directory
        self._run_directories = (scratch_directory / str(number) for number in count())
        self._snapshots: dict[DataFile, Path] = {}
        # For each real data file that was read, the batches during which that happened.
        self._suspect_batches: dict[DataFile, list[Sequence[RunRequest]]] = {}

    def close(self) -> None:
        for monitor in self.monitors.values():
            monitor.close()

    def run_reference(self, files: Sequence[DataFile]) -> ScriptRun:
        """Run on the unperturbed data. If a file is missing, retry in the script's directory."""
        self.files, started = files, time.monotonic()
        for index, file in enumerate(files):
            # Runs copy this snapshot, so that only a bypass reads the real file.
            self._snapshots[file] = self._scratch_directory / f"snapshot {index}"
            shutil.copyfile(file.path, self._snapshots[file])
            if monitor := open_read_monitor(file.path):
                self.monitors[file] = monitor
        (run,) = self.run([None])
        relocated = [
            replace(program, working_directory=program.file.parent) for program in self.programs
        ]
        if _MISSING_FILE.search(run.error or "") and relocated != self.programs:
            self.programs, self.run_count = relocated, 0
            (retry,) = self.run([None])
            run = run if _MISSING_FILE.search(retry.error or "") else retry
        if run.error:
            raise InputError(f"{run.error}{_get_error_hint(run.error)}")
        # Perturbed values can keep an optimizer from converging.
        self._timeout = min(self._timeout, 30 + 20 * (time.monotonic() - started))
        return run

    def run(self, probes: Sequence[DataProbe | None]) -> list[ScriptRun]:
        return self.run_requests([(probe, {"task": "run"}) for probe in probes])

    def run_requests(self, requests: Sequence[RunRequest]) -> list[ScriptRun]:
        runs: list[ScriptRun] = []
        for start in range(0, len(requests), self.concurrency):
            runs += self._run_batch(requests[start : start + self.concurrency])
        return runs

    def find_bypassed_files(self) -> list[DataFile]:
        """Return the data files that the script read without redirection.

        A backup tool or a virus scanner may read a file too, so a read must recur in a rerun.
        """
        bypassed_files = []
        for file, batches in list(self._suspect_batches.items()):
            batch_count = len(batches)
            self._run_batch(batches[0])
            if len(batches) > batch_count:
                bypassed_files.append(file)
        return bypassed_files

    def _run_batch(self, requests: Sequence[RunRequest]) -> list[ScriptRun]:
        jobs = [self._build_job(*request) for request in requests]
        is_traced = any(job["task"] != "run" for _, job in jobs)
        for monitor in self.monitors.values():
            monitor.reset()
        results = self.interpreter.run_jobs(jobs, self._timeout * (3 if is_traced else 1))
        for file, monitor in self.monitors.items():
            if monitor.was_read():
                self._suspect_batches.setdefault(file, []).append(requests)
        for result in results:
            self.started_programs.update(result.get("program", ()))
            self.native_packages.update(result.get("native_packages", ()))
            self.has_landlock &= result.get("has_landlock", True)
        runs = list(map(self._parse_result, results))
        for directory, _ in jobs:
            shutil.rmtree(directory, ignore_errors=True)
        self.run_count += len(jobs)
        self._progress(self.run_count)
        return runs

    def list_output_files(self) -> list[str]:
        """Return the possible paths of the output, or none if it is a variable."""
        directories = dict.fromkeys([Path.cwd(), *(p.working_directory for p in self.programs)])
        paths = [
            (directory / Path(self.output).expanduser()).resolve() for directory in directories
        ]
        return [] if self.output.isidentifier() else [str(p) for p in paths if not p.is_dir()]

    def _build_job(self, probe: DataProbe | None, task: dict[str, Any]) -> tuple[Path, dict]:
        directory, data = next(self._run_directories), {}
        directory.mkdir()
        for index, file in enumerate(self.files):
            copy = directory / f"data {index}"
            is_perturbed = probe and file.write(probe, copy)
            data[str(file.path)] = str(copy if is_perturbed else self._snapshots[file])
        is_local = self.output.isidentifier() and not self.analysis.is_global(self.output)
        return directory, task | {
            "imported_modules": list(self.analysis.libraries),
            "programs": [
                vars(program)
                | {"file": str(program.file), "working_directory": str(program.working_directory)}
                for program in self.programs
            ],
            "data": data,
            "output": (self.output, self.column),
            "output_files": [file for file in self.list_output_files() if file not in data],
            "local": self.output if is_local else None,
            "others": self.analysis.find_related_variables(self.output),
        }

    def _parse_result(self, result: dict[str, Any]) -> ScriptRun:
        script_name = self.programs[-1].file.name
        if error := result.get("error"):
            location = SourceLocation.from_site(error["site"]) if error.get("site") else script_name
            return ScriptRun(
                f"{location} {'was stopped' if 'hung' in error else 'failed'}: {error['text']}"
            )
        if "tables" in result:
            files = [shorten_path(f) for f in result["written"] if "." in Path(f).name]
            choices = [*result["tables"], *files]
            return ScriptRun(
                f'{script_name} made no variable or file "{self.output}". It made: '
                f"{', '.join(choices) or 'nothing'}.{suggest_closest(self.output, choices)}"
            )
        if "file" not in result and not result["columns"]:
            return ScriptRun(
                f"{self.output} is a {result['type']}, and holds no forecasts. "
                "Name a frame, a series, an array or a list."
            )
        try:
            is_file = "file" in result
            output = read_output(Path(result["file"])) if is_file else to_frame(result["columns"])
        except InputError as read_error:
            return ScriptRun(str(read_error))
        if output.empty:
            return ScriptRun(f"{self.output} is empty.")
        others = {name: to_frame(columns) for name, columns in result["others"].items()}
        read, written = frozenset(result["read"]), frozenset(result["written"])
        return ScriptRun(None, output, others, read, written, result["notes"])


def _get_error_hint(error: str) -> str:
    hints = {
        "ImportError": "Name the Python that has its libraries, with --python.",
        "ModuleNotFoundError": "Name the Python that has its libraries, with --python.",
        "had not ended": "If it needs longer, raise --timeout.",
        "EOFError": "Nobody can answer its questions during an audit.",
        "ermission denied": "During an audit, it cannot write to your own files.",
        " failed: ": "It must run as it is before it can be audited.",
    }
    return next((f"\n{hint}" for substring, hint in hints.items() if substring in error), "")
