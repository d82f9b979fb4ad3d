"""Decode study files and data files."""

import re

from backtest_pipeline.errors import InputError

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")  # of UTF-8
_MOJIBAKE_PATTERN = rf"[^\0-\x7f\xa0]{{4}}|[ÃÅ][{_CONTINUATION_BYTES}]"


def decode_text(data: bytes, name: str, encoding: str | None = None, hint: str = "") -> str:
    """Return `data` decoded with `encoding`, or else by its BOM, as UTF-8 or as Windows-1252."""
    if data.isascii() and not encoding:  # fast path: skips the slow bs4 import
        return data.decode()
    from bs4.dammit import UnicodeDammit

    candidates = [encoding] if encoding else ["utf-8", "cp1252"]
    decoded = UnicodeDammit(data, user_encodings=candidates)
    text, detected_encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    is_expected = detected_encoding.startswith(("utf-16", "utf-32")) or detected_encoding in (
        *candidates,
        "utf-8",
    )
    # Any bytes decode as Windows-1252, but other scripts become runs of accents and symbols.
    is_mojibake = (
        not encoding and detected_encoding == "cp1252" and re.search(_MOJIBAKE_PATTERN, text)
    )
    if is_mojibake or not is_expected or decoded.contains_replacement_characters:
        raise InputError(
            f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
            f"Save it as UTF-8{f', or {hint}' if hint else ''}."
        )
    return text
