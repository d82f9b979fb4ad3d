"""A study's folds and models: everything that a worker needs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pandas as pd

from backtest_pipeline.auditing.isolation.access_log import FileAccessPolicy
from backtest_pipeline.auditing.probes.source_structure import SourceStructure
from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.engine.plan import Plan
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.readers.file_discovery import find_files
from backtest_pipeline.models.base import Forecaster
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals.quantiles import needs_past_forecasts
from backtest_pipeline.models.registry import build_forecasters
from backtest_pipeline.runtime.installation import WELL_KNOWN_LIBRARIES
from backtest_pipeline.runtime.tracing.file_log import FileId, get_file_id
from backtest_pipeline.storage.store import compute_fingerprint


class Folds:
    def __init__(self, archive: Archive, now: pd.Timestamp) -> None:
        self.archive, self.study, self.plan = archive, archive.study, Plan(archive, now)
        self.forecasters = build_forecasters(self.study, self.plan.origins[0])
        self.now = now
        self.features = FeatureCache()

    def get_fold(
        self, origin: pd.Timestamp, raw: bool = False, series_range: range | None = None
    ) -> Fold:
        return Fold(
            self.archive.get_snapshot(origin, unfiltered=raw),
            self.features,
            series_range=series_range,
        )

    def get_fit_origin(self, name: str, origin: pd.Timestamp) -> pd.Timestamp:
        return self.plan.get_fit_origin(self.forecasters[name].refit_every, origin)

    def list_calibration_origins(self, name: str, origin: pd.Timestamp) -> list[pd.Timestamp]:
        """Return the earlier origins whose errors calibrate the model's intervals."""
        needs_calibration = needs_past_forecasts(self.study, self.forecasters[name].settings)
        return self.plan.list_tracked_origins(origin) if needs_calibration else []

    def with_members(self, names: Iterable[str]) -> list[str]:
        """Return `names` and their members, each after the models whose forecasts it uses."""
        ordered: dict[str, None] = {}
        for name in names:
            ordered |= dict.fromkeys(
                [*self.with_members(self.forecasters[name].list_members()), name]
            )
        return list(ordered)

    def compute_key(self, name: str, origin: pd.Timestamp) -> str:
        """Return a fingerprint of the model and of the rows that it can read at `origin`."""
        model = self.forecasters[name]
        cutoff, tables = None if model.raw else to_tick(origin), self.archive.tables
        data = {
            source: tables[source].digest.compute_fingerprint(cutoff)
            for source in model.identity.sources
        }
        return compute_fingerprint(
            model.identity.cache_key, data, origin, self.get_fit_origin(name, origin)
        )

    def compute_totals_key(self, origin: pd.Timestamp) -> str:
        """Return a fingerprint of what the totals depend on, apart from the series' forecasts."""
        study, tables = self.study, self.archive.tables
        sources = sorted({name.partition(".")[0] for name in study.level_attributes})
        data = [tables[source].digest.compute_fingerprint(to_tick(origin)) for source in sources]
        return compute_fingerprint(study.levels, study.sum_over, data)

    def get_cache_slot(self, category: str, name: str, origin: pd.Timestamp) -> str:
        """Return the slot. New data or code replaces its entry; other settings get another slot."""
        return (
            f"{category}/{self.forecasters[name].identity.settings_key}/{format_origin_key(origin)}"
        )

    def get_access_policy(self, model: Forecaster) -> FileAccessPolicy:
        allowed = tuple(self.study.directory / path for path in model.settings.get_allowed_files())
        sources = (
            SourceStructure(self.archive.tables[n].frame, s.keys)
            for n, s in self.study.sources.items()
        )
        libraries = {re.split("[.:]", reference)[0] for reference in model.identity.references}
        runs_user_code = bool(model.identity.code or libraries - WELL_KNOWN_LIBRARIES)
        return FileAccessPolicy(
            self.study.directory, self._source_files, allowed, tuple(sources), runs_user_code
        )

    def is_source_file(self, path: Path) -> bool:
        return get_file_id(path) in self._source_files

    def add_source_files(self, copies: Iterable[Path]) -> None:
        """Treat `copies` as the sources' files, which `allow_files` never allows."""
        self._source_files.update({key: copy for copy in copies if (key := get_file_id(copy))})

    @cached_property
    def _source_files(self) -> dict[FileId, Path]:
        """The source files that may hold rows published after an origin."""
        files: list[Path] = []
        for source in self.study.sources.values():
            if source.path and source.available != "always":
                with suppress(OSError, ValueError, RuntimeError, InputError):  # it may be a frame
                    files += find_files(self.study.directory, source.path).values()
        return {identifier: file for file in files if (identifier := get_file_id(file))}
