"""Append-only records stored next to the study file, to be committed with it.

Each entry is an immutable file that is written atomically. So a crash leaves no partial entry, two
runs cannot overwrite each other, and git merges two branches' entries without a conflict.
"""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from filelock import FileLock
from pydantic import BaseModel, Field

from backtest_pipeline.config.results_directory import get_journal_directory
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.storage.store import write_atomically

FORMAT_VERSION = 1


class JournalEntry(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:8])
    at: str = Field(default_factory=lambda: f"{pd.Timestamp.now(tz='UTC'):%Y-%m-%dT%H:%M:%S.%fZ}")


class Journal[Kind: JournalEntry]:
    """A directory of entries. If `directory` is None (no study file), nothing is stored."""

    def __init__(self, directory: Path | None, entry_type: type[Kind]) -> None:
        self.directory, self._entry_type = directory, entry_type

    @classmethod
    def from_study(cls, study: Study, name: str, entry_type: type[Kind]) -> Journal[Kind]:
        return cls(
            get_journal_directory(study.directory, study.name, name) if study.file else None,
            entry_type,
        )

    def read(self) -> list[Kind]:
        """Return the entries in chronological order.

        Raise `InputError` for an unreadable entry, since it may record a holdout as seen.
        """
        entries = []
        for file in self.directory.glob("[!.]*.json") if self.directory else ():
            try:
                content = json.loads(file.read_bytes())
                if content["format"] != FORMAT_VERSION:
                    raise InputError(
                        f"{file} is in format {content['format']}, and this release reads format "
                        f"{FORMAT_VERSION}. Upgrade backtest-pipeline."
                    )
                entries.append(self._entry_type.model_validate(content))
            except OSError, ValueError, KeyError, TypeError:
                raise InputError(f"{file} cannot be read. Restore it from git.") from None
        return sorted(entries, key=lambda entry: (entry.at, entry.id))

    def append(self, entry: Kind, indent: int | None = None) -> None:
        if self.directory:
            content = {"format": FORMAT_VERSION} | entry.model_dump(mode="json")
            name = f"{entry.at[:19].replace(':', '')}-{entry.id}.json"
            with write_atomically(self.directory / name) as temporary_path:
                temporary_path.write_text(
                    json.dumps(content, indent=indent) + "\n", encoding="utf-8"
                )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold an exclusive lock across processes, for a read followed by an append."""
        if self.directory is None:
            raise InputError("study: its record lies beside the study file. Save it as a file.")
        file_lock = FileLock(self.directory / ".lock")
        try:
            self.directory.mkdir(exist_ok=True)
            (self.directory / ".gitignore").write_text(".*\n")
            file_lock.acquire()
        except OSError as error:
            raise InputError(
                f"{self.directory}: cannot write the record here ({error.strerror}). "
                "Copy the study to a folder that you can write to."
            ) from None
        try:
            yield
        finally:
            file_lock.release()
