"""Locate a pretrained model's weights, and identify their exact revision."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.runtime.dependencies import hash_file
from backtest_pipeline.storage.store import compute_fingerprint, write_atomically

_CONFIG = "config.json"
_FILES = ["*.json", "*.safetensors"]  # a pickle could run code as it loads
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SUPPORTS_COVARIATES = {"Chronos2Pipeline": True, "ChronosBoltPipeline": False}


@dataclass(frozen=True)
class Weights:
    name: str
    revision: str  # a commit on the hub, or a digest of the directory's contents
    directory: Path | None = None  # set for local weights

    @classmethod
    def from_name(cls, name: str, revision: str | None, base_directory: Path) -> Weights:
        """Resolve `name` as a directory, else as a hub model. Errors have no study location."""
        if (directory := base_directory / Path(name).expanduser()).is_dir():
            if revision:
                raise InputError(f'"{name}" is a folder, which has no `revision`. Leave that out.')
            return cls(name, _hash_directory(directory), directory.resolve())
        if not _HUB_NAME.fullmatch(name):
            raise InputError(
                f'there is no folder "{name}". Name one, or a model on the Hugging Face hub, such '
                "as amazon/chronos-2."
            )
        return cls(name, _resolve_commit(name, revision))

    def fetch_directory(self) -> Path:
        """Return the directory that contains the weights, downloading them if necessary."""
        if self.directory is None:
            return _download_snapshot(self.name, self.revision, _FILES, "*.safetensors")
        if _hash_directory(self.directory) != self.revision:
            raise InputError(
                f"{self.directory} does not hold the weights that this run began with."
            )
        return self.directory

    def supports_covariates(self) -> bool:
        """Return True for Chronos-2 and False for Chronos-Bolt. Raise `InputError` otherwise."""
        config, family = self.fetch_directory() / _CONFIG, None
        with suppress(OSError, ValueError, AttributeError):
            family = json.loads(config.read_bytes()).get("chronos_pipeline_class")
        if str(family) not in _SUPPORTS_COVARIATES:
            raise InputError(
                f'by its {_CONFIG}, "{self.name}" is neither Chronos-2 nor Chronos-Bolt. Name one '
                "of those, such as amazon/chronos-2, or call this one from a `function`."
            )
        return _SUPPORTS_COVARIATES[str(family)]


def require_pretrained_extra() -> None:
    if not all(map(find_spec, ("chronos", "torch", "huggingface_hub"))):
        raise InputError('`pretrained` needs the extra: pip install ".[pretrained]" in a clone.')


def _hash_directory(directory: Path) -> str:
    files = sorted(file for pattern in _FILES for file in directory.glob(pattern))
    if not (directory / _CONFIG).is_file() or not any(f.suffix == ".safetensors" for f in files):
        raise InputError(f"{directory} must hold {_CONFIG} and weights in a .safetensors file.")
    try:
        return compute_fingerprint({file.name: hash_file(file) for file in files})
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _resolve_commit(name: str, revision: str | None) -> str:
    """Return the commit that `revision` named when it was first resolved with this hub cache.

    Any program's online load rewrites `refs/main`, so the commit is kept in a ref of our own.
    """
    if revision and _COMMIT.fullmatch(revision):
        return _download_snapshot(name, revision, [_CONFIG], _CONFIG).name
    require_pretrained_extra()
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    ref_file = repository / "refs" / f"backtest-pipeline-{quote(revision or 'main', safe='')}"
    if ref_file.is_file():
        return ref_file.read_text().strip()
    commit = _download_snapshot(name, revision, [_CONFIG], _CONFIG).name
    # A read-only cache is still usable.
    with suppress(OSError, InputError), write_atomically(ref_file) as temporary_file:
        temporary_file.write_text(commit)
    return commit


def _download_snapshot(
    name: str, revision: str | None, files: list[str], required_file: str
) -> Path:
    """Return the directory of `revision`, downloading `files` if `required_file` is absent."""
    require_pretrained_extra()
    from huggingface_hub import snapshot_download

    cause = f"it has no {required_file}"
    for offline in (True, False):
        try:
            directory = snapshot_download(
                name, revision=revision, allow_patterns=files, local_files_only=offline
            )
        except Exception as error:  # of the hub's client, its transport, or the disk
            cause = describe_error(error)[:200]
        else:
            if any(Path(directory).glob(required_file)):
                return Path(directory)
    revision_hint = " and the `revision`" if revision else ""
    raise InputError(
        f'"{name}" is not a folder, and could not be downloaded from the Hugging Face hub '
        f"({cause}). Check the name{revision_hint} or, with no network, "
        "name a folder that holds the weights."
    )
