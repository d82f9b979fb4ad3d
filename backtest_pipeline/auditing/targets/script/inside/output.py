"""Extract a finished run's output, and the variables that may hold its dates."""

from __future__ import annotations

import json
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from .filesystem.mirror import Mirror
from .values import serialize_columns, summarize_value

# How lazy queries, Arrow tables and other libraries' series become frames.
_TO_FRAME = ("collect", "to_pandas", "df", "to_dataframe", "pd_dataframe")


def extract_output(job: dict, scopes: list[dict], mirror: Mirror) -> dict[str, Any]:
    name, column = job["output"]
    files = [file for file in map(mirror.to_mirror_path, job["output_files"]) if file.is_file()]
    holders = [scope for scope in scopes if name in scope]
    if holders:
        value = holders[0][name]
    elif files and files[-1].suffix in (".npy", ".json", ".pkl", ".pickle"):
        value = _load_file(files[-1])
    elif files:
        return {"file": str(files[-1]), "others": _extract_related_variables(job, scopes)}
    else:
        names = {key for scope in scopes for key, item in scope.items() if _is_table(item)}
        return {"tables": sorted(key for key in names if not key.startswith("_"))}
    if isinstance(value, dict) and column in value:
        columns = _to_named_columns(value[column], column)
    else:
        columns = serialize_columns(value) or serialize_columns(_to_frame(value))
    return {
        "columns": columns,
        "type": type(value).__name__,
        "others": _extract_related_variables(job, scopes),
    }


def _to_named_columns(value: Any, name: str) -> dict[str, Any] | None:
    columns = serialize_columns(value) or {}
    return {key if key.startswith("index ") else name: item for key, item in columns.items()}


def _to_frame(value: Any) -> Any:
    method = next((name for name in _TO_FRAME if hasattr(value, name)), None)
    return getattr(value, method)() if method else None


def _load_file(file: Path) -> Any:
    if file.suffix == ".npy":
        return sys.modules["numpy"].load(file)
    return (json if file.suffix == ".json" else pickle).loads(file.read_bytes())


def _is_table(value: Any) -> bool:
    return (summarize_value(value) or ("",))[0] == "table"


def _extract_related_variables(job: dict, scopes: list[dict]) -> dict[str, Any]:
    """Return the numeric and date columns of the variables in `job["others"]`, in that order."""
    others = {}
    for name in job["others"]:
        with suppress(Exception):  # no such variable, or no table
            others[name] = serialize_columns(
                next(s[name] for s in scopes if name in s), include_text=False
            )
    return {name: columns for name, columns in others.items() if columns}
