"""The files and programs that a run used, in a log shared by all its processes."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress
from io import FileIO
from pathlib import Path


class AccessLog:
    """Each entry has a kind (read, written or program) and a name."""

    def __init__(self, file: Path) -> None:
        self._file, self._offset = str(file), 0
        self._entries: dict[str, list[str]] = defaultdict(list)
        file.touch()

    def append(self, kind: str, name: str) -> None:
        # Reopened for each entry, since a subprocess may close inherited descriptors.
        with FileIO(self._file, "a") as stream:
            stream.write(json.dumps([kind, name]).encode() + b"\n")

    def get_names(self, kind: str) -> list[str]:
        """Return the names logged under `kind`, in order and with repeats."""
        with FileIO(self._file) as stream:
            stream.seek(self._offset)
            lines = stream.readall().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            with suppress(ValueError):  # concurrent appends are not atomic on Windows
                entry_kind, name = json.loads(line)
                self._entries[entry_kind].append(name)
        return self._entries[kind]
