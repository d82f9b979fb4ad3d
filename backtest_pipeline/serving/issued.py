"""The forecasts that were published. Each is written once, and never changed."""

import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ValidationError

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import localize_wall_clock
from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.config.timing.periods import PeriodGrid
from backtest_pipeline.errors import InputError
from backtest_pipeline.storage.store import (
    NotWritable,
    Store,
    is_intact,
    make_damaged_file_error,
    read_json,
    read_parquet,
    write_atomically,
    write_json,
    write_parquet,
)


class PipelineRecord(BaseModel):
    """The serving configuration of an issue, stored for comparison with the next."""

    baseline: str
    digest: str  # the baseline's
    inputs: dict[str, str]  # the baseline's
    decision: str | None  # a fingerprint
    edition: int  # see `models.editions`
    editions: dict[str, int]  # under which each model last served, by its digest


class Issue(BaseModel):
    """The stored record of one issued forecast."""

    key: str
    origin: datetime
    issued_at: datetime
    late: bool
    decision: str | None  # None before any was made
    models: dict[str, int]  # how many series each one served
    withheld: str | None  # why the forecast does not follow the decision
    stale: dict[str, str]  # by source
    left_out: list[str]  # silent series
    provenance: dict[str, Any]
    # Release 0.1.0 wrote none of the rest.
    doubts: list[str] = []  # why some rows are suspect
    changed: str | None = None  # how the pipeline changed with no decision
    notices: list[str] = []
    covariates: dict[str, float] = {}  # the minimum non-null share of each
    gaps: dict[str, list[str]] = {}  # by model, the series for which it lacked rows
    pipeline: PipelineRecord | None = None


class IssueStore:
    """Reads and writes issued forecasts. It keeps a copy, as consumers may move the files."""

    def __init__(self, store: Store) -> None:
        self._store_directory, self._public_directory = store.root / "issued", store.out / "issued"

    def list_keys(self) -> list[str]:
        """Return the sorted keys of issued forecasts, including those whose JSON record is lost."""
        copies = {file.stem for file in self._store_directory.glob("*.parquet")}
        unfinished = {file.stem for file in self._store_directory.glob("*.undelivered")}
        return sorted(
            (copies - unfinished) | {file.stem for file in self._store_directory.glob("*.json")}
        )

    def read_issue(self, key: str) -> Issue:
        file = self._store_directory / f"{key}.json"
        try:
            return Issue.model_validate(read_json(file))
        except ValidationError:
            raise make_damaged_file_error(file) from None

    def read_rows(self, key: str) -> pd.DataFrame:
        return self._read_or_restore(key, f"{key}.parquet")

    def read_totals(self, key: str) -> pd.DataFrame | None:
        name = _get_totals_path(key)
        exists = (self._store_directory / name).exists() or (self._public_directory / name).exists()
        return self._read_or_restore(key, name) if exists else None

    def _read_or_restore(self, key: str, name: str) -> pd.DataFrame:
        """Read the store's copy of `name`. If it is unreadable, restore the published file."""
        store_path, public_path = self._store_directory / name, self._public_directory / name
        try:
            return read_parquet(store_path, "Restore it from a backup, or from the published file.")
        except InputError:
            if not is_intact(public_path):
                raise
            rows = read_parquet(public_path)
            if (rows["issued_at"] != self.read_issue(key).issued_at).any():  # some other forecast
                raise
        with suppress(NotWritable), write_atomically(store_path) as temporary_path:
            shutil.copyfile(public_path, temporary_path)
        return rows

    def get_public_path(self, key: str) -> Path:
        return self._public_directory / f"{key}.parquet"

    def list_pending_origins(self, study: Study, now: pd.Timestamp) -> list[pd.Timestamp]:
        """Return the due origins after the last issue, or only the latest if there is none."""
        due = study.origins.list_until(now, study.timezone)
        if keys := self.list_keys():
            last = self._read_origin(keys[-1], study.timezone)
            due = [
                origin for origin in due if origin > last and format_origin_key(origin) not in keys
            ]
            due = due[1:] if due and _is_duplicate_origin(study, due[0], last) else due
        else:
            due = due[-1:]
        # A published file counts as issued, even if the store has no record of it.
        return [
            origin for origin in due if not self.get_public_path(format_origin_key(origin)).exists()
        ]

    def _read_origin(self, key: str, zone: str) -> pd.Timestamp:
        try:
            return pd.Timestamp(self.read_issue(key).origin).tz_convert(zone)
        except InputError:  # A damaged record must not hold up the next forecast.
            return localize_wall_clock(pd.Timestamp(key.removesuffix("b")), zone)

    def add_issue(
        self, issue: Issue, rows: pd.DataFrame, totals: pd.DataFrame | None = None
    ) -> None:
        """Store and publish `issue`. It counts as issued once its JSON record is written."""
        # Write the marker first: it distinguishes an interrupted run from a lost record.
        with write_atomically(self._store_directory / f"{issue.key}.undelivered") as temporary_path:
            temporary_path.touch()
        write_parquet(self._store_directory / f"{issue.key}.parquet", rows)
        if totals is None:  # an interrupted run may have left some
            (self._store_directory / _get_totals_path(issue.key)).unlink(missing_ok=True)
        else:
            write_parquet(self._store_directory / _get_totals_path(issue.key), totals)
        write_json(
            self._store_directory / f"{issue.key}.json",
            issue.model_dump(mode="json"),
            checksum=True,
        )
        self._deliver_issue(issue.key)

    def deliver_pending(self) -> None:
        """Publish each issued forecast that an interrupted run left undelivered."""
        for marker in sorted(self._store_directory.glob("*.undelivered")):
            if marker.with_suffix(".json").exists():
                self._deliver_issue(marker.stem)

    def _deliver_issue(self, key: str) -> None:
        # Copy the totals first, so that they exist once a consumer sees the forecast.
        totals = _get_totals_path(key)
        totals_files = [totals] if (self._store_directory / totals).exists() else []
        for name in [*totals_files, f"{key}.parquet"]:
            if not (self._public_directory / name).exists():
                self._read_or_restore(key, name)  # raises if the copy is damaged
                with write_atomically(self._public_directory / name) as temporary_path:
                    shutil.copyfile(self._store_directory / name, temporary_path)
        (self._store_directory / f"{key}.undelivered").unlink()


def _is_duplicate_origin(study: Study, origin: pd.Timestamp, last_origin: pd.Timestamp) -> bool:
    """Return whether the cadence moved, so that `origin` repeats the periods of `last_origin`."""
    spacing, zone = study.origins.mean_interval_seconds, study.timezone
    if study.origins.list_scheduled_times(last_origin, last_origin, zone):
        return False
    grid = PeriodGrid.from_frequency(study.frequency, zone, study.holidays)
    is_once_per_period = spacing > study.frequency.seconds * 0.9  # months differ in length
    same_period = is_once_per_period and grid.locate_instant(origin) == grid.locate_instant(
        last_origin
    )
    return same_period or (origin - last_origin).total_seconds() < spacing / 2


def _get_totals_path(key: str) -> str:
    """Return the totals' relative path, in a subdirectory so that forecast consumers skip it."""
    return f"totals/{key}.parquet"
