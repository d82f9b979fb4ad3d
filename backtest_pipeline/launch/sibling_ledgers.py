"""Read the ledgers of a study's copies and earlier names, whose scored periods count as seen."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.launch.journal import Journal
from backtest_pipeline.launch.ledger import LedgerEntry, ScoredTarget, get_ledger
from backtest_pipeline.models.identity import build_identity


def iter_runs_on_same_data(study: Study, archive: Archive) -> Iterator[tuple[str, LedgerEntry]]:
    """Yield (ledger path, run) for runs on the same target data.

    Searches the study's ledger, and those in its directory and in sibling directories.
    """
    study_ledger = get_ledger(study)
    if study_ledger.directory is None:
        return
    yield from ((study_ledger.directory.name, run) for run in study_ledger.read())
    target = ScoredTarget.from_archive(archive)
    data_fingerprints = {
        build_identity(study, name).parts["data settings"] for name in study.models
    }

    def has_same_data(run: LedgerEntry, directory: Path) -> bool:
        is_same_directory = directory == study.directory
        if run.target is None:  # Not every entry has one.
            has_same_settings = any(
                trial.parts["data settings"] in data_fingerprints for trial in run.models.values()
            )
            return is_same_directory and (run.data == archive.digest or has_same_settings)
        if run.target.column != target.column:
            return False
        run_target_path = run.target.file and (directory / run.target.file).resolve()
        if target.file and run_target_path == (study.directory / target.file).resolve():
            return True
        same_query = target.query is not None and run.target.query == target.query
        return same_query or (is_same_directory and run.target.rows == target.rows)

    for ledger in sorted(
        {*study.directory.glob("*.ledger"), *study.directory.parent.glob("*/*.ledger")}
    ):
        with suppress(InputError):  # Another study reports its own corrupt ledger.
            runs = Journal(ledger, LedgerEntry).read() if ledger != study_ledger.directory else []
            name = os.path.relpath(ledger, study.directory)
            yield from ((name, run) for run in runs if has_same_data(run, ledger.parent))
