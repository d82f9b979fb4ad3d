"""Load a run's sources once, record those without availability times, and store snapshots."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from pydantic import AwareDatetime, BaseModel, ValidationError

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.load import load_source, reject_unknown_frames
from backtest_pipeline.ingest.load_log import LoadLog
from backtest_pipeline.ingest.recording import Recording, record_load
from backtest_pipeline.ingest.source_storage import open_source_table, save_source_table
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.ingest.validation.series_names import validate_series_names
from backtest_pipeline.storage.store import (
    Store,
    compute_fingerprint,
    read_json,
    to_slug,
    write_json,
)


def list_recorded_sources(study: Study) -> list[str]:
    """Return the sources whose loads are recorded, which in a live study include those with assumed
    availability.
    """
    return [
        name
        for name, source in study.sources.items()
        if source.available == "when_recorded" or (source.assumption and study.origins.is_live)
    ]


class _SnapshotPointer(BaseModel):
    """A reference to a source's latest stored snapshot."""

    snapshot: str
    settings: str
    at: AwareDatetime


class SourceLoader:
    """Reads each source at most once per run, and saves it to or restores it from `store`."""

    def __init__(self, study: Study, store: Store | None) -> None:
        self.study, self.store = study, store
        self.opened_at = pd.Timestamp.now(tz="UTC")  # every read happens after this
        self.snapshots: dict[str, str] = {}
        self.recordings: dict[str, Recording] = {}
        self.new_revisions: dict[str, pd.DataFrame] = {}  # not reported by an earlier run
        self.read_errors: dict[str, InputError] = {}  # so that a run waits for a query only once
        self._loaded: dict[str, SourceTable] = {}
        self._stored: dict[str, SourceTable] = {}

    def load_all(self, input_frames: Mapping[str, pd.DataFrame] | None = None) -> None:
        """Read every source. Only the changes of recorded sources are written."""
        input_frames = input_frames or {}
        reject_unknown_frames(self.study, input_frames)
        for name in self.study.sources:
            self.read_source(name, input_frames.get(name))
        validate_series_names(self.study, self._loaded)

    def read_source(self, name: str, input_frame: pd.DataFrame | None = None) -> SourceTable:
        if name in self.read_errors:
            raise self.read_errors[name]
        if name not in self._loaded:
            try:
                self._loaded[name] = self._load_table(name, input_frame)
            except InputError as error:
                self.read_errors[name] = error
                raise
        return self._loaded[name]

    def record_source(self, name: str) -> tuple[SourceTable, str]:
        """Read source `name` unless it is cached, and save it as the store's current snapshot."""
        assert self.store
        is_saved, table = name in self._loaded and name in self.snapshots, self.read_source(name)
        if not is_saved:
            self.snapshots[name] = save_source_table(self.store, self.study.sources[name], table)
            pointer = {
                "snapshot": self.snapshots[name],
                "settings": self._compute_settings_fingerprint(name),
            }
            saved_at = pd.Timestamp.now(tz="UTC").isoformat()
            write_json(self._get_pointer_path(name), pointer | {"at": saved_at}, checksum=True)
        return table, self.snapshots[name]

    def get_current_table(self, name: str) -> SourceTable:
        """Return source `name` as this run read it or, failing that, from its stored snapshot."""
        if name in self._loaded:
            return self._loaded[name]
        assert self.store
        if name not in self._stored:
            pointer = self._read_pointer(name)
            # A live study's snapshot may be older than the requested origin.
            if (
                self.study.origins.is_live
                or not pointer
                or pointer.settings != self._compute_settings_fingerprint(name)
            ):
                return self.record_source(name)[0]
            try:
                self._stored[name] = open_source_table(self.store, pointer.snapshot)
            except InputError as storage_error:
                return self._rebuild_snapshot(name, storage_error)
            self.snapshots[name] = pointer.snapshot
        return self._stored[name]

    def get_current_tables(self) -> dict[str, SourceTable]:
        return {name: self.get_current_table(name) for name in self.study.sources}

    def _rebuild_snapshot(self, name: str, storage_error: InputError) -> SourceTable:
        try:
            return self.record_source(name)[0]
        except InputError as error:
            raise InputError(
                f"{storage_error}\nIt cannot be made again from its source: {error}"
            ) from None

    def _load_table(self, name: str, input_frame: pd.DataFrame | None) -> SourceTable:
        study, source = self.study, self.study.sources[name]
        if self.store is None:
            if source.available == "when_recorded" and not source.has_delay:
                raise InputError(
                    f"{study.format_config_location('sources', name)}: "
                    f'the history of "{name}" is recorded in a '
                    'results folder. Name that folder, as in out="results/NAME".'
                )
            return load_source(study, name, input_frame)
        log = LoadLog(self.store, study, name)
        # A frame that overrides a file is an experiment, and must not be recorded.
        is_override = input_frame is not None and bool(source.path or source.query)
        is_recorded = name in list_recorded_sources(study) or (source.assumption and log.exists)
        if not is_recorded or (is_override and source.assumption):
            return load_source(study, name, input_frame)
        with self.store.acquire_lock(f"recording_{to_slug(name)}"):
            loaded = load_source(study, name, input_frame)
            # Take the time after reading: only then is every row certain to have been known.
            now = pd.Timestamp.now(tz="UTC").as_unit("us")
            self.recordings[name] = recording = record_load(
                log, source, loaded, now, persist=not is_override
            )
        pointer, revised = self._read_pointer(name), recording.revised
        if source.assumption:
            self.new_revisions[name] = (
                revised[revised[AVAILABLE_AT] > pointer.at] if pointer else revised
            )
        return recording.table

    def _read_pointer(self, name: str) -> _SnapshotPointer | None:
        try:
            return _SnapshotPointer.model_validate(
                read_json(self._get_pointer_path(name), ignore_damage=True)
            )
        except ValidationError:
            return None

    def _get_pointer_path(self, name: str) -> Path:
        assert self.store
        return self.store.root / "current" / f"{to_slug(name)}.json"

    def _compute_settings_fingerprint(self, name: str) -> str:
        relevant_keys = {
            "timezone",
            "frequency",
            "target",
            "features",
            "holidays",
            "levels",
            "weight",
        }
        relevant_keys |= {"exclude", "zero_when"}
        settings = self.study.model_dump(include=relevant_keys)
        return compute_fingerprint(
            self.study.sources[name].model_dump(), settings, self.study.directory
        )


def record_sources(study: Study, store: Store) -> dict[str, int]:
    """Load the recorded sources, and return the number of versions of each.

    Errors are raised together at the end, so that one unreadable source does not block the others.
    """
    loader, version_counts, errors = SourceLoader(study, store), {}, []
    for name in list_recorded_sources(study):
        try:
            version_counts[name] = len(loader.read_source(name).frame)
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError("\n".join(errors))
    return version_counts
