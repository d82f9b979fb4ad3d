"""Find the data files that the Python hooks missed, by running the code without them.

The code runs in a mirror of its directory that holds only the files that it was seen to read. If
its output changes, files are added back until it is reproduced.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from backtest_pipeline.auditing.experiment import Experiment
from backtest_pipeline.runtime.dependencies import AccessLog, to_relative_path
from backtest_pipeline.runtime.tracing.data_files import is_data
from backtest_pipeline.runtime.tracing.mirror import create_mirror, list_project_paths

_NOT_REPRODUCIBLE = (
    "It gives another output in a copy of its directory, so the audit also misses a file that "
    "native code or another program opens by a relative path."
)


def add_unseen_reads(experiment: Experiment) -> AccessLog:
    """Return the experiment's access log, with a data file that its output turns out to need."""
    access_log, policy = experiment.access_log, experiment.policy
    directories = [policy.directory, Path.cwd()]
    names = (name.partition(" ") for name in access_log.inputs)
    seen = [*directories, *(policy.directory / path for kind, _, path in names if kind == "file")]

    def is_reproduced(paths: Sequence[Path]) -> bool:
        with create_mirror([*seen, *paths]) as mirror:
            outcome = experiment.run_in_mirror(mirror)
        return not (outcome.error or experiment.has_different_output(outcome))

    if is_reproduced([]):
        return access_log
    allowed = [path.resolve() for path in policy.allowed_paths]
    sources = list(policy.source_files.values())
    paths = [*allowed, *list_project_paths(allowed), *list_project_paths(directories)]
    data_files = dict.fromkeys(sources) | {
        path: None
        for path in paths
        if not any(map(path.resolve().is_relative_to, allowed)) and is_data(path)
    }
    harmless, candidates = [path for path in paths if path not in data_files], list(data_files)
    if is_reproduced(harmless):
        return access_log
    if not is_reproduced([*harmless, *candidates]):
        return replace(access_log, unwatched=access_log.unwatched | {_NOT_REPRODUCIBLE})
    # The shortest prefix of `candidates` that reproduces the output ends with a file that it needs.
    index = bisect_left(
        range(len(candidates) - 1),
        True,
        key=lambda last: is_reproduced([*harmless, *candidates[: last + 1]]),
    )
    name = to_relative_path(candidates[index].resolve(), policy.directory)
    return replace(access_log, data_files=access_log.data_files | {name})
