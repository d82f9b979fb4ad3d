"""Ownership of a results directory by the study that issues forecasts or records sources in it."""

import os
import shutil
from pathlib import Path

from pydantic import BaseModel, ValidationError

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.storage.store import (
    Store,
    compute_fingerprint,
    read_json,
    to_slug,
    write_json,
)

_OWNER_FILE = Path("store", "study.json")
_JOURNALS = ("holdout", "ledger")


class _Owner(BaseModel):
    name: str
    file: str
    from_here: str  # `file` relative to the results directory, in case both move
    target: str  # a fingerprint of the target's column, path and query
    live: bool = False

    @classmethod
    def from_study(cls, study: Study, output_directory: Path) -> _Owner:
        source = study.sources[study.target_source]
        return cls(
            name=study.name,
            file=str(study.file),
            from_here=os.path.relpath(str(study.file), output_directory),
            target=compute_fingerprint(study.target_column, source.path, source.query),
            live=study.origins.is_live,
        )

    @classmethod
    def from_directory(cls, output_directory: Path) -> _Owner | None:
        try:
            return cls.model_validate(read_json(output_directory / _OWNER_FILE, ignore_damage=True))
        except OSError, ValidationError:
            return None

    def list_study_paths(self, output_directory: Path) -> list[Path]:
        return [(output_directory / self.from_here).resolve(), Path(self.file).resolve()]

    def find_other_study_file(self, output_directory: Path, study: Study) -> Path | None:
        """Return the owner's study file, or None if it is that of `study` or no longer exists.

        A file that no longer exists may have been moved to that of `study`.
        """
        candidate_paths = self.list_study_paths(output_directory)
        return (
            None
            if study.file in candidate_paths
            else next(filter(os.path.exists, candidate_paths), None)
        )


def open_owned_store(study: Study, output_directory: str | Path) -> Store:
    """Return the store for `study` to write to. Raise `InputError` if another study owns it."""
    output_directory = Path(output_directory).resolve()
    owner = _Owner.from_directory(output_directory)
    if owner:
        _reject_other_owner(study, output_directory, owner)
    elif study.file and study.origins.is_live:
        _reject_renamed_study(study, output_directory)
    store = Store(output_directory)
    store.validate_writable()
    has_recorded_source = any(
        source.available == "when_recorded" for source in study.sources.values()
    )
    if study.file and (owner or study.origins.is_live or has_recorded_source):
        if owner:
            _copy_journals(study, output_directory, owner)
        if (current_owner := _Owner.from_study(study, output_directory)) != owner:
            write_json(output_directory / _OWNER_FILE, current_owner.model_dump(), checksum=True)
    return store


def find_last_live_run(file: Path, output_directory: Path | None) -> tuple[str, Path] | None:
    """Return the name and results directory with which `file` last ran live, without reading it."""
    file, results_root = (
        file.resolve(),
        output_directory.resolve().parent if output_directory else Path("results").resolve(),
    )
    for directory in [*filter(None, [output_directory]), *_list_owned_directories(results_root)]:
        owner = _Owner.from_directory(directory)
        if (
            owner
            and owner.live
            and {file, file / "study.yaml"} & {*owner.list_study_paths(directory)}
        ):
            return owner.name, directory
    if (
        output_directory
        and not _Owner.from_directory(output_directory)
        and any(output_directory.glob("store/issued/*"))
    ):
        return str(file), output_directory  # Release 0.1.0 recorded no owner.
    return None


def _list_owned_directories(parent: Path) -> list[Path]:
    return [file.parents[1] for file in sorted(parent.glob(f"*/{_OWNER_FILE}"))]


def get_journal_directory(directory: Path, study_name: str, journal: str) -> Path:
    return directory / f"{to_slug(study_name)}.{journal}"


def _reject_other_owner(study: Study, output_directory: Path, owner: _Owner) -> None:
    """Raise `InputError` if another study is the owner. A study without a file is matched by
    name.
    """
    if (other := owner.find_other_study_file(output_directory, study)) and (
        study.file or study.name != owner.name
    ):
        raise InputError(
            f'{output_directory} belongs to the study "{owner.name}" in {other}. '
            "Give this one its own `name` or --out. If it is to take that study's place, "
            f"delete {output_directory / _OWNER_FILE}."
        )


def _reject_renamed_study(study: Study, output_directory: Path) -> None:
    """Raise `InputError` if `study` has results under a previous name.

    A new name implies a new directory, which has no recorded history and would reissue forecasts.
    """
    target = _Owner.from_study(study, output_directory).target
    for directory in _list_owned_directories(output_directory.parent):
        if not (owner := _Owner.from_directory(directory)) or owner.find_other_study_file(
            directory, study
        ):
            continue
        is_same_directory = study.directory in (
            file.parent for file in owner.list_study_paths(directory)
        )
        if is_same_directory and owner.target == target and owner.name != study.name:
            raise InputError(
                f'{study.format_config_location("name")}: this study was called "{owner.name}", '
                f"and what it has issued and recorded is in {directory}. "
                f"Move what that folder holds to {output_directory}, or "
                f"name it with --out. To start afresh, delete {directory / _OWNER_FILE}."
            )


def _copy_journals(study: Study, output_directory: Path, owner: _Owner) -> None:
    """Copy the journals after a rename or move, since their paths depend on the study's name and
    path.
    """
    candidate_paths = owner.list_study_paths(output_directory)
    directories = (
        [study.directory]
        if study.file in candidate_paths
        else [path.parent for path in candidate_paths]
    )
    for directory in directories:
        for journal in _JOURNALS:
            old = get_journal_directory(directory, owner.name, journal)
            new = get_journal_directory(study.directory, study.name, journal)
            try:
                if old != new and old.is_dir():
                    shutil.copytree(old, new, dirs_exist_ok=True)
            except OSError:
                raise InputError(
                    f'{study.format_config_location("name")}: this study was "{owner.name}", '
                    f"and its {journal} record cannot be copied to {new}. Move {old} there."
                ) from None
