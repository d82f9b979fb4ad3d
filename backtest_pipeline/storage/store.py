"""The output directory: its format version, its locks, and atomic, checksummed files."""

import errno
import hashlib
import json
import os
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from filelock import FileLock

from backtest_pipeline.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS)
_TEMPORARY_FILE_MAX_AGE = 3600  # seconds
_CHECKSUM_MARK, _CHECKSUM_DIGITS = b"backtest-pipeline crc32 ", 8
_RESTORE_HINT = "Restore it from a backup."


class NotWritable(InputError, OSError):
    """A write to a read-only location. It is an `OSError` for callers to which the file is
    optional.
    """


class Store:
    """An output directory of only Parquet, Arrow and JSON, so opening it executes no code."""

    def __init__(self, out: str | Path) -> None:
        self.out = Path(out).resolve()
        self.root = self.out / "store"
        marker = self.root / "format.json"
        try:
            if read_json(marker, ignore_damage=True) is None:
                write_json(marker, {"format": FORMAT})
            format_version = read_json(marker)["format"]
        except OSError as error:
            raise InputError(f"{out}: cannot keep results here ({error.strerror}).") from None
        except KeyError, TypeError:
            raise make_damaged_file_error(marker) from None
        if format_version != FORMAT:
            raise InputError(
                f"{out} holds results in format {format_version}, "
                f"and this release reads format {FORMAT}. "
                "Upgrade backtest-pipeline, or choose another --out."
            )

    @property
    def is_read_only(self) -> bool:
        return not all(os.access(directory, os.W_OK) for directory in (self.out, self.root))

    def validate_writable(self) -> None:
        if self.is_read_only:
            raise InputError(
                f"{self.out}: this results folder is read-only. "
                "Make it writable, or choose another --out."
            )

    def acquire_lock(self, purpose: str) -> AbstractContextManager[object]:
        """Return an inter-process lock, which the operating system releases when its holder exits.

        A lock is a file, so a read-only directory is read without one.
        """
        return nullcontext() if self.is_read_only else FileLock(self.root / "locks" / purpose)

    def remove_temporary_files(self) -> None:
        """Remove the temporary files that killed runs left behind."""
        for temporary_file in self.out.rglob(".*.draft"):
            with suppress(FileNotFoundError):
                if time.time() - temporary_file.stat().st_mtime > _TEMPORARY_FILE_MAX_AGE:
                    temporary_file.unlink()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` once it is flushed to disk."""
    temporary_file = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_file
        with temporary_file.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_file.replace(path)
    except OSError as error:
        if error.errno in _READ_ONLY_ERRORS:
            not_writable = NotWritable(f"{path.parent}: cannot write here ({error.strerror}).")
            not_writable.strerror = error.strerror
            raise not_writable from None
        if error.errno not in _DISK_FULL_ERRORS:
            raise
        raise InputError(
            f"{path}: there is no room on the disk. Nothing is lost: free some, and run again."
        ) from None
    finally:
        with suppress(OSError):
            temporary_file.unlink()


def make_damaged_file_error(path: Path, hint: str = _RESTORE_HINT) -> InputError:
    return InputError(f"{path} is {'damaged' if path.exists() else 'missing'}. {hint}")


def read_json(path: Path, *, ignore_damage: bool = False, hint: str = _RESTORE_HINT) -> Any:
    """Return the content of `path`, or None if it is missing, or damaged and `ignore_damage` is
    set.
    """
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            checksum = content.pop("checksum", None)
            if checksum is not None and checksum != compute_fingerprint(content):
                raise ValueError
    except FileNotFoundError:
        return None
    except ValueError:
        if ignore_damage:
            return None
        raise make_damaged_file_error(path, hint) from None
    return content


def write_json(path: Path, content: Any, *, checksum: bool = False) -> None:
    """Write `content` atomically. `checksum` lets `read_json` detect damage that is still valid
    JSON.
    """
    if checksum:
        content = content | {"checksum": compute_fingerprint(content)}
    with write_atomically(path) as temporary_file:
        temporary_file.write_text(
            json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8"
        )


def write_parquet(path: Path, frame: pd.DataFrame, compression: str = "snappy") -> None:
    """Write `frame` as standard Parquet, with a checksum of the whole file in its metadata.

    Parquet's own checksums leave out the page headers and the footer, where one flipped bit can
    rename a column or drop rows.
    """
    import pyarrow.parquet as pq

    table = pa.Table.from_pandas(frame, preserve_index=False)
    with write_atomically(path) as temporary_file:
        with pq.ParquetWriter(
            temporary_file, table.schema, compression=compression, write_page_checksum=True
        ) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({"checksum": _CHECKSUM_MARK + b"0" * _CHECKSUM_DIGITS})
        with temporary_file.open("r+b") as file:
            checksum_range, checksum = _compute_checksum(file.read())
            file.seek(checksum_range.start)
            file.write(checksum)


def read_parquet(path: Path, hint: str = _RESTORE_HINT) -> pd.DataFrame:
    """Return the frame at `path`, or raise `InputError` if the file is missing or damaged.

    Files of release 0.1.0 have no checksum.
    """
    import pyarrow.parquet as pq

    try:
        content = path.read_bytes()
        if _CHECKSUM_MARK in content and not _matches_checksum(content):
            raise make_damaged_file_error(path, hint)
        # Page checksums still detect corruption that has destroyed `_CHECKSUM_MARK`.
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        return file.read().to_pandas()
    except PermissionError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None
    except OSError, ValueError, KeyError, TypeError, pa.ArrowException:
        raise make_damaged_file_error(path, hint) from None


def is_intact(path: Path) -> bool:
    """Return whether `path` is byte for byte what `write_parquet` wrote."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return _CHECKSUM_MARK in content and _matches_checksum(content)


def _matches_checksum(content: bytes) -> bool:
    checksum_range, checksum = _compute_checksum(content)
    return content[checksum_range] == checksum


def _compute_checksum(content: bytes) -> tuple[slice, bytes]:
    """Return the range of `content` that holds its checksum, and the checksum of all other
    bytes.
    """
    start, view = content.rindex(_CHECKSUM_MARK) + len(_CHECKSUM_MARK), memoryview(content)
    end = start + _CHECKSUM_DIGITS
    return slice(start, end), b"%08x" % zlib.crc32(view[end:], zlib.crc32(view[:start]))


def compute_fingerprint(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def to_slug(name: str) -> str:
    """Return `name` in a form that is safe as a file name or Dagster key. Distinct names stay
    distinct.
    """
    safe = re.sub(r"[^A-Za-z0-9_]", "_", name)[:60]
    return name if safe == name and name else f"{safe}_{compute_fingerprint(name)[:6]}"
