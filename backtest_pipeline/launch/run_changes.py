"""Differences between two runs in the ledger."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from backtest_pipeline.launch.ledger import LedgerEntry

_MAX_VALUE_LENGTH = 40  # characters
_UNSET = "unset"


def list_changes(previous: LedgerEntry, current: LedgerEntry) -> list[str]:
    """Describe each change in the settings, the code, the files that it reads, and the release."""
    added, removed = (
        [n for n in a.models if n not in b.models]
        for a, b in ((current, previous), (previous, current))
    )
    changes = [
        f"{verb} {', '.join(names[:3])}{', ...' if len(names) > 3 else ''}"
        for verb, names in {"added": added, "removed": removed}.items()
        if names
    ]
    shared_models = [name for name in current.models if name in previous.models]
    has_settings = previous.settings is not None and current.settings is not None
    if previous.settings is not None and current.settings is not None:
        previous_settings, current_settings = (
            settings | {"models": {name: settings["models"][name] for name in shared_models}}
            for settings in (previous.settings, current.settings)
        )
        changes += _iter_setting_changes(previous_settings, current_settings, "")
    for name in shared_models:
        old, new = previous.models[name], current.models[name]
        # Release 0.1.0 recorded only fingerprints of the settings.
        for part in ["code"] if has_settings else [part for part in new.parts if part != "members"]:
            if old.parts.get(part) != new.parts[part]:
                changes.append(f"the {'settings' if part == 'model' else part} of {name}")
        changes += [key for key, state in new.inputs.items() if old.inputs.get(key, state) != state]
    if previous.release != current.release:
        changes.append(f"backtest-pipeline ({previous.release} to {current.release})")
    return list(dict.fromkeys(changes))


def _iter_setting_changes(previous: Any, current: Any, key: str) -> Iterator[str]:
    if previous == current:
        return
    if all(isinstance(value, Mapping) or value is None for value in (previous, current)) and (
        previous or current
    ):
        previous, current = previous or {}, current or {}
        for name in dict.fromkeys([*current, *previous]):
            yield from _iter_setting_changes(
                previous.get(name), current.get(name), f"{key}.{name}".lstrip(".")
            )
    elif (
        max(len(old := _format_value(previous)), len(new := _format_value(current)))
        > _MAX_VALUE_LENGTH
    ):
        yield key
    else:
        yield f"{key} (was {old}, now {new})"


def _format_value(value: Any) -> str:
    return _UNSET if value is None else json.dumps(value, ensure_ascii=False).replace('"', "")


def find_changed_sources(previous: LedgerEntry, current: LedgerEntry) -> list[str] | None:
    """Return the sources whose rows differ between the runs, or None if that is unknown."""
    if previous.data == current.data:
        return []
    if (
        previous.known is None
        or current.known is None
        or list(previous.origins) != list(current.origins)
    ):
        return None
    return [
        name for name, digest in current.known.items() if previous.known.get(name, digest) != digest
    ]


def find_origins_with_same_actuals(previous: LedgerEntry, current: LedgerEntry) -> list[str]:
    """Return the origins at which both runs were scored on the same values."""
    if previous.actuals is None or current.actuals is None:
        has_same_data = previous.data == current.data or previous.target == current.target
        return [
            o
            for o, row_count in current.origins.items()
            if has_same_data and previous.origins.get(o) == row_count
        ]
    return [
        origin
        for origin, row_count in current.origins.items()
        if (row_count, current.actuals[origin])
        == (previous.origins.get(origin), previous.actuals.get(origin))
    ]
