"""`keep: true`: save each fold's training rows and fitted model, for the user to inspect."""

from collections.abc import Mapping
from pathlib import Path

from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.models.base import Key
from backtest_pipeline.storage.store import Store, to_slug, write_atomically

_KEY_FILE = "inputs.txt"


def save_fold(store: Store, fit: Key, files: Mapping[str, bytes], key: str) -> None:
    """Write `files`, and last the fingerprint `key` of their inputs."""
    for name, content in {**files, _KEY_FILE: key.encode()}.items():
        with write_atomically(_get_directory(store, fit) / name) as temporary_file:
            temporary_file.write_bytes(content)


def is_saved(store: Store, fit: Key, key: str) -> bool:
    file = _get_directory(store, fit) / _KEY_FILE
    return file.exists() and file.read_bytes() == key.encode()


def _get_directory(store: Store, fit: Key) -> Path:
    return store.out / "folds" / to_slug(fit[0]) / format_origin_key(fit[1])
