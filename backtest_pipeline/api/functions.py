"""A backtest from Python, without Dagster."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from backtest_pipeline.api.failure_warnings import iter_failure_warnings
from backtest_pipeline.api.frames import convert_to_pandas, to_source_frames
from backtest_pipeline.api.keywords import build_frame_study
from backtest_pipeline.api.objects.captured_numbers import check_captured_numbers
from backtest_pipeline.api.progress import open_progress_display
from backtest_pipeline.api.results import FrameResult, StudyResult
from backtest_pipeline.api.run_request import RunRequest
from backtest_pipeline.api.session_ledger import LastRun
from backtest_pipeline.config.loading import load_study
from backtest_pipeline.config.study import Study
from backtest_pipeline.evaluation.result import Result


def backtest(
    frame: Any,
    *,
    models: Any = None,
    audit: bool = True,
    hindsight: bool = False,
    workers: int | None = None,
    dask: str | None = None,
    progress: bool = True,
    **keys: Any,
) -> FrameResult:
    """Backtest models on a frame, and audit them for leaks. It writes nothing.

        backtest(sales, horizon=14, origins=8, available_after="1 day", models={"ridge": Ridge()})

    Columns and frequency are inferred as `backtest init` infers them, and a naive baseline is
    added. A model that fails or leaks gives a warning. Bad input raises `InputError`. Called again
    for the same target, it says how the result compares with the last, and what changed.

    Args:
        frame: a pandas or Polars frame, which becomes the source "data", or a dict of them by
            source. The first holds the target, unless `target` says otherwise.
        models: by name, each a scikit-learn regressor, a function(sources, origin, rows), a name
            such as "auto", or a dict of a model's settings. By default "auto".
        progress: show how far it has come. `run_backtest` explains the options before it.
        keys: any key of a study, or of the target's source. One must say when values become
            known: `available_after="1 day"` or `available_at="column"`. `origins=8` means the last
            eight. Other frames have theirs in `sources={"weather": {"available_at": "issued"}}`.
    """
    frame_study = build_frame_study(to_source_frames(frame), models, keys)
    last_run = LastRun.from_frame_study(frame_study)
    request = RunRequest(frame_study.frames, audit, hindsight, workers, dask, last_run=last_run)
    with open_progress_display() if progress else nullcontext() as on_progress:
        result, tracebacks, entry = request.run(frame_study.study, on_progress)
    last_run.store_entry(entry)
    checks = [*result.checks, *check_captured_numbers(frame_study, result.verdicts)]
    result = FrameResult.from_result(result, frame_study=frame_study, checks=checks)
    for message in iter_failure_warnings(result, tracebacks):
        warnings.warn(message, stacklevel=2)
    return result


def run_backtest(
    study: Study | str | Path,
    *,
    audit: bool = True,
    sources: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    hindsight: bool = False,
    workers: int | None = None,
    dask: str | None = None,
    cache: bool = True,
) -> StudyResult:
    """Forecast and score every origin of a study. Bad input raises `InputError`.

    Args:
        audit: probe every model at every origin for leaks.
        sources: pandas, Polars or Arrow frames to use in place of the study's files.
        out: a folder for the results and the report, from which later runs reuse unchanged work.
        hindsight: also score the models on final data, as `result.hindsight`.
        workers: how many processes to use; by default one for each core.
        dask: the address of a Dask scheduler whose workers run the origins.
        cache: reuse the work that earlier runs left in `out`.
    """
    study = study if isinstance(study, Study) else load_study(study)
    frames = {name: convert_to_pandas(table, name) for name, table in (sources or {}).items()}
    return RunRequest(frames, audit, hindsight, workers, dask, out, cache).run(study).result


def assert_study_is_clean(
    study: Study | str | Path, sources: Mapping[str, Any] | None = None
) -> Result:
    """For pytest: audit every model at every origin, and fail with the findings."""
    __tracebackhide__ = True
    result = run_backtest(study, sources=sources)
    failed = [check for check in result.checks if not (check.passed or check.warning)]
    if failed:
        first_failures = {
            (check.name, check.model, check.source): check for check in reversed(failed)
        }
        messages = [
            f"{check.model or 'features'}: {check.name}\n{check.message}"
            for check in reversed(first_failures.values())
        ]
        raise AssertionError("\n\n".join(messages))
    return result
