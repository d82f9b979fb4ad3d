"""Results that a later run may reuse. A missing, damaged or stale entry is recomputed."""

import json
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import pyarrow as pa

from backtest_pipeline.runtime.dependencies import EMPTY_ACCESS_LOG, AccessLog, get_input_state
from backtest_pipeline.runtime.environments import hash_installed_libraries
from backtest_pipeline.runtime.installation import hash_package_source
from backtest_pipeline.storage.store import Store, compute_fingerprint, write_atomically


class CacheEntry(NamedTuple):
    metadata: Any
    tables: list[pa.Table]
    access_log: AccessLog


class Cache:
    """An entry is a checksum, a line of JSON and Arrow streams, so reading one executes no code.

    Without `store` it saves nothing. Without `reuse` it returns only what this run has saved.
    """

    def __init__(self, store: Store | None, study_directory: Path, reuse: bool = True) -> None:
        self.store, self._reuse = store, reuse
        self._study_directory = study_directory
        self._get_input_state = cache(lambda name: get_input_state(name, study_directory))
        self._written_slots: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple]:
        """Pickle the settings only, for a spawned worker."""
        return Cache, (self.store, self._study_directory, self._reuse)

    def save_entry(
        self,
        slot: str,
        get_key: Callable[[], str],
        metadata: Any,
        tables: Sequence[pa.Table] = (),
        access_log: AccessLog = EMPTY_ACCESS_LOG,
    ) -> None:
        """Replace the entry in `slot`. `get_key` is called only if the entry is saved."""
        if self.store is None or not access_log.is_complete:
            return
        header = {
            "key": self._compute_full_key(get_key),
            "notes": metadata,
            "access_log": access_log.to_json(),
        }
        body = pa.BufferOutputStream()
        body.write(json.dumps(header).encode() + b"\n")
        for table in tables:
            with pa.ipc.new_stream(body, table.schema) as stream:
                stream.write_table(table)
        content = body.getvalue()
        with (
            write_atomically(self._get_path(slot)) as temporary_file,
            temporary_file.open("wb") as file,
        ):
            file.write(crc32(content).to_bytes(4))
            file.write(content)
        self._written_slots.add(slot)

    def load_entry(self, slot: str, get_key: Callable[[], str]) -> CacheEntry | None:
        """Return the entry in `slot`, or None unless its key and recorded inputs are unchanged."""
        if self.store is None or not (self._reuse or slot in self._written_slots):
            return None
        try:
            content = self._get_path(slot).read_bytes()
        except OSError:
            return None
        if len(content) < 5 or int.from_bytes(content[:4]) != crc32(memoryview(content)[4:]):
            return None
        header = json.loads(content[4 : (end := content.index(b"\n", 4) + 1)])
        if header["key"] != self._compute_full_key(get_key):
            return None
        access_log = AccessLog.from_json(header["access_log"])
        if any(
            self._get_input_state(name) != recorded_state
            for name, recorded_state in access_log.inputs.items()
        ):
            return None
        body, tables = pa.BufferReader(content[end:]), []  # a copy, so that it is aligned
        while body.tell() < body.size():
            tables.append(pa.ipc.open_stream(body).read_all())
        return CacheEntry(header["notes"], tables, access_log)

    def _compute_full_key(self, get_key: Callable[[], str]) -> str:
        return compute_fingerprint(get_key(), hash_package_source(), self._library_digest)

    @cached_property
    def _library_digest(self) -> str:
        return hash_installed_libraries()

    def _get_path(self, slot: str) -> Path:
        assert self.store
        return self.store.root / "cache" / f"{slot}.cache"
