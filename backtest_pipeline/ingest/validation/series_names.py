"""Detect series whose names are spelled differently in the target and another source."""

import re
import unicodedata
from collections.abc import Callable, Mapping

from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError
from backtest_pipeline.ingest.table.source_table import SourceTable


def validate_series_names(study: Study, tables: Mapping[str, SourceTable]) -> None:
    """Raise `InputError` if a source spells a target series differently, or shares no series.

    A series may be absent from a source.
    """
    target = study.target_source
    target_columns = study.sources[target].series_columns
    for name, table in tables.items():
        source_columns = study.sources[name].series_columns
        join_columns = (
            source_columns if set(source_columns) <= set(target_columns) else target_columns
        )
        if name == target or len(join_columns) != len(source_columns):
            continue
        for target_column, source_column in zip(join_columns, source_columns, strict=True):
            target_names = set(map(str, tables[target].frame[target_column].cat.categories))
            source_names = set(map(str, table.frame[source_column].cat.categories))
            location = study.format_config_location("sources", name)
            if pair := _find_spelling_mismatch(
                sorted(target_names - source_names), sorted(source_names - target_names)
            ):
                hint = "" if "".join(pair).isascii() else ", or state each file's `encoding`"
                raise InputError(
                    f'{location}: the series "{pair[0]}" of "{target}" is "{pair[1]}" in "{name}", '
                    f"and would miss its values there. Spell them alike{hint}."
                )
            if not target_names & source_names:
                raise InputError(
                    f'{location}: no series of "{name}" has the name of one of the target\'s: '
                    "it has "
                    f'"{min(source_names)}", and the target "{min(target_names)}". Check `series`.'
                )


def _find_spelling_mismatch(
    target_names: list[str], source_names: list[str]
) -> tuple[str, str] | None:
    normalize: Callable[[str], str]
    for normalize in (_normalize_name, _mask_non_ascii):
        by_normalized_name = {normalize(name): name for name in source_names}
        for name in target_names:
            other = by_normalized_name.get(normalize(name))
            if other and (
                normalize is _normalize_name
                or _is_cp1252_encodable(name)
                or _is_cp1252_encodable(other)
            ):
                return name, other
    return None


def _normalize_name(name: str) -> str:
    """Return `name` without case, accents, spaces, dashes, leading zeros or a trailing ".0"."""
    letters = unicodedata.normalize("NFKD", name.casefold())
    return re.sub(r"[\s_\u0300-\u036f-]|(?<!\d)0+(?=\d)|\.0$", "", letters)


def _mask_non_ascii(name: str) -> str:
    """Return `name` with "?" for each run of characters that a wrong code page would corrupt."""
    return re.sub(r"[^\0-\x7f]+|\?+", "?", name)


def _is_cp1252_encodable(name: str) -> bool:
    """Return whether `name` could be text of another code page decoded as Windows-1252."""
    return name.encode("cp1252", "ignore").decode("cp1252") == name
