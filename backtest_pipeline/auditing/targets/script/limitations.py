"""The assumptions of a script audit, and the limitations of a `clean` verdict."""

from collections import defaultdict
from pathlib import Path

from backtest_pipeline.auditing.targets.script.data.dates import format_time
from backtest_pipeline.auditing.targets.script.data.probes import KEEP_ZEROS, DataProbe
from backtest_pipeline.auditing.targets.script.forecasts.comparison import ProbeEffect, ReferenceRun
from backtest_pipeline.auditing.targets.script.forecasts.origins import Schedule
from backtest_pipeline.auditing.targets.script.forecasts.outputs import list_numeric_columns
from backtest_pipeline.auditing.targets.script.locations import shorten_path
from backtest_pipeline.auditing.targets.script.running.runner import Runner
from backtest_pipeline.runtime.installation import is_installed

_DATA_SUFFIXES = (
    ".csv .tsv .txt .gz .bz2 .xz .zst .zip .parquet .feather .xlsx .xls .pkl .pickle .joblib .npy "
    ".npz .db"
)
# All their functions that write a file are redirected.
_REDIRECTED_WRITERS = {"polars", "duckdb", "lightgbm", "xgboost", "catboost", "torch"}


def describe_assumptions(reference: ReferenceRun, schedule: Schedule) -> list[str]:
    dates, columns = reference.dates, reference.columns
    notes = list(dates.assumptions)
    first_origin = format_time(dates.origins[dates.is_forecast].min())
    if schedule.rolling is None:
        notes.append(f"All forecasts were made at once, from the rows before {first_origin}.")
    elif schedule.rolling == 1:
        notes.append(f"From {first_origin} on, each forecast was made from the rows before it.")
    else:
        notes.append(f"From {first_origin} on, {schedule.rolling} periods were forecast at a time.")
    if not reference.runner.column and len(list_numeric_columns(reference.run.output)) > len(
        columns
    ):
        name = reference.runner.output
        notes.append(f"The forecasts are in {', '.join(columns[:8])}. If not, name {name}:COLUMN.")
    return notes


def describe_limitations(
    reference: ReferenceRun,
    probe_effects: list[tuple[DataProbe, ProbeEffect]],
    unused_files: list[str],
) -> list[str]:
    probes = [probe for probe, effect in probe_effects if not effect.invalid_reason]
    notes = [
        "Only numbers were changed, so a leak through text, a count of rows, or the mere presence "
        "of a row goes unseen.",
        "A row counted as known once its date had passed. Late and revised data were not tried.",
    ]
    dates, runner = reference.dates, reference.runner
    origin_count, probed = (
        len(set(dates.origins[dates.is_forecast])),
        {probe.cut for probe in probes},
    )
    if origin_count > len(probed):
        notes.append(
            f"{origin_count - len(probed):,} of the {origin_count:,} origins were not probed."
        )
    invalid_reasons = {
        (probe.direction, probe.cut): effect.invalid_reason for probe, effect in probe_effects
    }
    notes += [
        f"{direction.capitalize()} values from {format_time(cut)} on showed nothing: {reason}."
        for (direction, cut), reason in invalid_reasons.items()
        if reason
    ]
    if max_restriction := max(probe.restriction for probe in probes):
        limit = (
            "zeros and flags as they were" if max_restriction == KEEP_ZEROS else "the usual range"
        )
        notes.append(f"Extreme values broke the script or its split, so some runs kept {limit}.")
    for file in runner.files:
        by_reason = defaultdict(list)
        for name, reason in {n: r for t in file.tables for n, r in t.unchanged.items()}.items():
            by_reason[reason].append(name)
        if unchanged_groups := [
            f"{', '.join(names[:8])} ({reason})" for reason, names in by_reason.items()
        ]:
            notes.append(f"Not changed in {file.name}: {'; '.join(unchanged_groups)}.")
    notes += [
        f"No change to {name} moved any forecast, not even to its past." for name in unused_files
    ]
    if unprobed_files := list_unprobed_files(reference):
        notes.append(
            f"It also read {', '.join(unprobed_files[:5])}. To probe such a file, add --data."
        )
    if skipped := [line for program in runner.programs for line in program.skipped]:
        notes.append(f"Not run: {'; '.join(f'{line:.60}' for line in skipped[:5])}.")
    return notes


def describe_unwatched(runner: Runner) -> list[str]:
    """Return a sentence for each missing facility that matters to the code that ran."""
    sentences = []
    writers = sorted(runner.started_programs | runner.native_packages - _REDIRECTED_WRITERS)
    if writers and not runner.has_landlock:
        sentences.append(
            f"Landlock (Linux 5.19 or later) is not available, so writes by {', '.join(writers)} "
            "were not blocked. Paths in commands and string literals led to copies, but another "
            "absolute path reaches the real file."
        )
    readers = sorted(runner.started_programs | runner.native_packages)
    files = [file.name for file in runner.files if file not in runner.monitors]
    if readers and files:
        sentences.append(
            f"Neither inotify nor file access times work for {', '.join(files)}, so a read of the "
            f"unperturbed data by {', '.join(readers)} could not be detected."
        )
    return sentences


def list_unprobed_files(reference: ReferenceRun) -> list[str]:
    """Return the data files that the script read but did not write, and that no probe changes."""
    run, probed_paths = reference.run, {str(file.path) for file in reference.runner.files}
    paths = [Path(path) for path in sorted(run.read - run.written - probed_paths)]
    data = [p for p in paths if p.suffix in _DATA_SUFFIXES.split() and p.is_file()]
    return [shorten_path(str(path)) for path in data if not is_installed(str(path))]
