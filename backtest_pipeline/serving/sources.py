"""Load the sources for an issue. An unreadable source affects only the models that use it."""

from contextlib import suppress

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, TimedOut
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.serving.candidate_forecast import build_target_only_study, isolate_model


class ServingSources:
    """Reads every source on construction, and raises only if the target cannot be read at all."""

    def __init__(self, source_loader: SourceLoader) -> None:
        self._source_loader, self._study = source_loader, source_loader.study
        self.loaded: dict[str, SourceTable] = {}
        self.snapshots: dict[str, str] = {}
        self._read_target()
        for name in self._study.sources:
            with suppress(Exception):  # The source's asset raises it again, and reports it.
                self._read_source(source_loader, name)
        self._full_study_tables = dict(self.loaded)
        if self._study.target_source in source_loader.read_errors:
            del self._full_study_tables[self._study.target_source]

    def load_for_model(self, model: str) -> dict[str, SourceTable]:
        """Return the tables for `model`, or raise the read error of a required source."""
        study, tables = isolate_model(self._study, model), dict(self._full_study_tables)
        # A source is also refused for lacking a column that only some other model names.
        for name in study.sources.keys() - tables.keys():
            tables[name] = self._retry_read(study, name)
        return tables

    def _read_target(self) -> None:
        name, minimal_study = self._study.target_source, build_target_only_study(self._study)
        with suppress(InputError, OSError):
            self._read_source(self._source_loader, name)
            return
        try:
            self._retry_read(minimal_study, name)
        except TimedOut:
            raise
        except (InputError, OSError) as error:
            try:
                self._read_source(SourceLoader(minimal_study, None), name)
            except InputError:
                raise error from None

    def _retry_read(self, study: Study, name: str) -> SourceTable:
        if isinstance(error := self._source_loader.read_errors.get(name), TimedOut):
            raise error
        return self._read_source(SourceLoader(study, self._source_loader.store), name)

    def _read_source(self, source_loader: SourceLoader, name: str) -> SourceTable:
        self.loaded[name] = source_loader.read_source(name)
        with suppress(InputError, OSError):  # A missing snapshot only prevents replay.
            self.snapshots |= (
                {name: source_loader.record_source(name)[1]} if source_loader.store else {}
            )
        return self.loaded[name]
