"""An append-only log of the rows that each load of a source changed."""

from pathlib import Path

import pandas as pd
from pydantic import AwareDatetime, BaseModel, ValidationError

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT, SourceTable
from backtest_pipeline.storage.store import (
    Store,
    compute_fingerprint,
    make_damaged_file_error,
    read_json,
    read_parquet,
    to_slug,
    write_json,
    write_parquet,
)

# AVAILABLE_AT holds the time of a row's load, and this column that of the previous load (NaT for
# the first).
PREVIOUS_LOAD_AT = "the load before"


class _LogMetadata(BaseModel):
    place: str  # a fingerprint of the path and query; the key is stored in about.json
    records: str  # a description of the record keys
    loaded_at: AwareDatetime
    files: list[str] = []  # to detect a lost file; release 0.1.0 listed none


class LoadLog:
    def __init__(self, store: Store, study: Study, name: str) -> None:
        self._study, self._name, self._source = study, name, study.sources[name]
        self._location_fingerprint = compute_fingerprint(self._source.path, self._source.query)
        self.directory = self._find_directory(store.root / "recorded")

    def _find_directory(self, parent_directory: Path) -> Path:
        """Return the source's directory or, after a rename, the one with the same path or query."""
        named_directory = parent_directory / to_slug(self._name)
        if named_directory.exists() or not (self._source.path or self._source.query):
            return named_directory
        source_slugs = {to_slug(name) for name in self._study.sources}
        for directory in sorted(parent_directory.glob("*/")):
            if (
                directory.name not in source_slugs
                and (metadata := _read_metadata(directory))
                and metadata.place == self._location_fingerprint
            ):
                return directory
        return named_directory

    @property
    def exists(self) -> bool:
        return self.directory.exists()

    @property
    def last_load(self) -> pd.Timestamp | None:
        metadata = _read_metadata(self.directory)
        return pd.Timestamp(metadata.loaded_at).tz_convert("UTC") if metadata else None

    def read_rows(self, template: SourceTable) -> pd.DataFrame | None:
        """Return all recorded rows in load order, with the columns and dtypes of `template`."""
        if not (files := self._list_files()):
            return None
        self._validate_record_keys(template)
        parts = [read_parquet(self.directory / file) for file in files]
        # The keys come first, so that they are found after being renamed.
        keys = self._source.keys
        parts = [part.set_axis([*keys, *part.columns[len(keys) :]], axis=1) for part in parts]
        rows = pd.concat(parts, ignore_index=True).reindex(
            columns=[*template.frame.columns, PREVIOUS_LOAD_AT]
        )
        return rows.assign(
            **{name: _cast_like(rows[name], template.frame[name]) for name in template.frame}
        )

    def append_changes(
        self, changes: pd.DataFrame, template: SourceTable, loaded_at: pd.Timestamp
    ) -> None:
        # Write the rows first: a crash between the two writes then loses only the load's metadata.
        if len(changes):
            write_parquet(
                self.directory / f"{loaded_at:%Y%m%dT%H%M%S.%fZ}.parquet", changes, "zstd"
            )
        metadata = _LogMetadata(
            place=self._location_fingerprint,
            records=self._describe_record_keys(template),
            loaded_at=loaded_at,
            files=self._list_files(),
        )
        write_json(self.directory / "about.json", metadata.model_dump(mode="json"), checksum=True)

    def _list_files(self) -> list[str]:
        """Return the names of the files that exist or that the metadata lists."""
        metadata, existing = (
            _read_metadata(self.directory),
            {file.name for file in self.directory.glob("*.parquet")},
        )
        return sorted(existing.union(metadata.files if metadata else ()))

    def _describe_record_keys(self, template: SourceTable) -> str:
        periods = "no time column"
        if template.grid:
            suffix = ", dated by their end" if template.grid.dated_end else ""
            periods = f"periods of {template.grid.step}{suffix}"
        return f"{len(self._source.series_columns)} series columns and {periods}"

    def _validate_record_keys(self, template: SourceTable) -> None:
        metadata = _read_metadata(self.directory)
        if metadata and metadata.records != self._describe_record_keys(template):
            raise InputError(
                f"{self._study.format_config_location('sources', self._name)}: "
                f'source "{self._name}" was recorded '
                f"with {metadata.records}, and now has {self._describe_record_keys(template)}. "
                f"Undo that change, or move {self.directory} away to begin a new archive."
            )


def _read_metadata(directory: Path) -> _LogMetadata | None:
    file = directory / "about.json"
    hint = "Restore it from a backup, or delete it to go on from the loads that are there."
    content = read_json(file, hint=hint)
    try:
        return None if content is None else _LogMetadata.model_validate(content)
    except ValidationError:
        raise make_damaged_file_error(file, hint) from None


def _cast_like(recorded: pd.Series, current: pd.Series) -> pd.Series:
    """Return the `recorded` column converted to the type of the `current` one."""
    if current.dtype == "category":
        are_integers = current.cat.categories.dtype.kind in "iu" and recorded.dtype.kind in "iu"
        return recorded if are_integers else recorded.astype("str")
    if current.name == AVAILABLE_AT or current.dtype.kind == "M":
        zone = getattr(current.dtype, "tz", None)
        times = pd.to_datetime(recorded, errors="coerce", utc=True).dt.as_unit("us")
        return times.dt.tz_convert(zone)
    if current.isna().all():  # an empty column has no type of its own
        return recorded
    if current.dtype.kind == "b":
        return pd.to_numeric(recorded, errors="coerce").astype("Float64").ne(0)
    if current.dtype.kind in "iuf":
        return pd.to_numeric(recorded, errors="coerce").astype(float)
    return recorded.astype("str")
