"""The provenance of a forecast: source snapshots, model identities and software versions."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.models.editions import get_edition
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.runtime.environments import hash_installed_libraries
from backtest_pipeline.runtime.installation import get_core_versions, hash_package_source
from backtest_pipeline.storage.store import Store, compute_fingerprint, write_json

_SHAPE_SETTINGS = {"timezone", "frequency", "target", "horizon", "lead", "quantiles"}


class ModelRecord(BaseModel):
    parts: dict[str, str]
    inputs: dict[str, str]


class Provenance(BaseModel):
    snapshots: dict[str, str]  # by source
    keys: dict[str, list[str]]  # by source
    versions: dict[str, str]  # by a readable description of the component
    # Release 0.1.0 wrote neither of these.
    models: dict[str, ModelRecord] = {}
    edition: int = 0

    @classmethod
    def from_study(
        cls, study: Study, inputs: Mapping[str, dict[str, str]], snapshots: Mapping[str, str]
    ) -> Provenance:
        """Return the provenance of `study`. `inputs` is by model, and `snapshots` by source."""
        return cls(
            snapshots=dict(snapshots),
            keys={name: source.keys for name, source in study.sources.items()},
            versions=_collect_versions(study),
            edition=get_edition(),
            models={
                name: ModelRecord(parts=build_identity(study, name).parts, inputs=model_inputs)
                for name, model_inputs in inputs.items()
                if name in study.models
            },
        )

    def list_changes(self, study: Study) -> list[str]:
        """Return a description of each version or model part that differs in `study` now."""
        current = _collect_versions(study)
        version_changes = [
            f"{component} ({recorded} to {current[component]})" if "." in recorded else component
            for component, recorded in self.versions.items()
            if current.get(component, recorded) != recorded
        ]
        return version_changes + [
            f'the {"settings" if component == "model" else component} of "{name}"'
            for name, recorded in self.models.items()
            if name in study.models
            for component in build_identity(study, name).list_changes(
                recorded.parts, recorded.inputs
            )
        ]


def _collect_versions(study: Study) -> dict[str, str]:
    shape = study.model_dump(include=_SHAPE_SETTINGS), study.origins.every, study.origins.from_
    return (
        get_core_versions()
        | _get_environment_digests(study)
        | {
            "this package's code": hash_package_source()[:24],
            "the installed libraries": hash_installed_libraries(),
            "the study's periods, origins or quantiles": compute_fingerprint(shape),
            "the study's levels or sums": compute_fingerprint(study.levels, study.sum_over),
        }
    )


def _get_environment_digests(study: Study) -> dict[str, str]:
    digests = {}
    environments = {name: model.get_environment(study) for name, model in study.models.items()}
    for name, environment in environments.items():
        if environment:
            with suppress(InputError):  # Running the model reports it, and others may still serve.
                digests[f'the libraries of "{name}"'] = environment.describe().digest
    return digests


def write_results_provenance(source_loader: SourceLoader, backtest: Backtest) -> None:
    """Write the provenance of forecasts.parquet to the store."""
    assert source_loader.store
    snapshots = {
        name: source_loader.snapshots.get(name) or source_loader.record_source(name)[1]
        for name in source_loader.study.sources
    }
    inputs = {name: backtest.get_model_inputs(name) for name in backtest.models}
    write_json(
        get_results_provenance_path(source_loader.store),
        Provenance.from_study(backtest.study, inputs, snapshots).model_dump(),
        checksum=True,
    )


def get_results_provenance_path(store: Store) -> Path:
    return store.root / "provenance.json"
