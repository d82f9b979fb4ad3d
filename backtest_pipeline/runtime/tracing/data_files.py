"""Decide whether a file holds data, or only settings or code, mainly from its content."""

import re
from collections import Counter
from pathlib import Path

_TABLE_SUFFIXES = {".csv", ".tsv", ".psv", ".jsonl", ".ndjson"}
_SOURCE_TEXT_SUFFIXES = {
    *(".toml", ".yaml", ".yml", ".ini", ".cfg", ".conf", ".env", ".properties", ".py", ".pyi"),
    *(".pyx", ".sql", ".sh", ".r", ".j2", ".jinja", ".md", ".log", ".lock", ".pem", ".mplstyle"),
}
_PROGRAM_AND_FONT_SIGNATURES = (b"\x7fELF", b"MZ\x90", b"\xcf\xfa\xed\xfe", b"\0\1\0\0\0", b"OTTO")
_MIN_ROWS = 20


def is_data(path: Path) -> bool:
    """Return True for tables, binary files, and text with more numbers than a person would type."""
    try:
        with path.open("rb") as file:
            head = file.read(65_536)
    except OSError:
        return False
    suffix = path.suffix.lower() or path.name
    if head.startswith(_PROGRAM_AND_FONT_SIGNATURES) or head.startswith((b"#!", b"-----BEGIN")):
        return False
    if suffix in _TABLE_SUFFIXES or re.search(rb"[\x00-\x08]", head) or _has_rows(head):
        return True
    number_count = len(re.findall(rb"\d[\d.:-]*", head))
    if suffix in _SOURCE_TEXT_SUFFIXES or path.name.startswith(".env"):
        return number_count > 500 and number_count * 40 > len(head)
    return number_count > 60 or len(re.findall(rb"\.\d{8}", head)) > 2


def _has_rows(text: bytes) -> bool:
    """Return whether nearly all lines hold a number, and the same count of one separator."""
    lines = text.splitlines()
    numbered = [line for line in lines if re.search(rb"\d", line)]
    widths = Counter(
        (separator, line.count(separator)) for line in numbered for separator in b",;\t|"
    )
    row_count = max((count for (_, width), count in widths.items() if width), default=0)
    return row_count >= max(_MIN_ROWS, 0.9 * len(lines))
