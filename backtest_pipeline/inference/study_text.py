"""A study's settings as a short, commented YAML file."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

from backtest_pipeline.inference.proposal import DEFAULT_SOURCE_NAME, Proposal

_PROPOSAL_HEADING = (
    "Proposed from the data. Check it: `backtest plan` shows what is known at each origin."
)
_LEADING_KEYS = ("name", "timezone", "frequency", "target")
_COMMENTS = {
    "timezone": "of the origins, and of times that give no offset",
    "target": "source.column",
    "series": "names each series",
    "time_of_day": "joined to the date",
    "wide": "the name of the values in the other columns",
    "rows": "each row is an event, such as a sales line; repeats count",
    "absent": "the value of a period without a row; null if it is unknown",
    "known_ahead": "how long before the period starts; no audit can test it",
    "first_period": "the date of period 1",
    "dated": "whether a row's date is the start or the end of its period",
    "ignore": "left out",
    "available_at": "when each version of a row became known",
    "available_after": "counted from the period's end; no audit can test it",
    "origins": "more origins give a surer result",
    "quantiles": "the forecasts' intervals",
    "horizon": "periods to forecast, starting with the one that the origin is in",
}
_SOURCE_ORDER = ["path", "series", "time", "time_of_day", "dated", "wide", "rows", "aggregate"]
_YAML_KEYWORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}
_UNQUOTED_PATTERN = r"[A-Za-z_][\w./-]*( [\w./-]+)*( \d\d:\d\d)?|\d+( [a-z]+)+|\d{4}-\d\d-\d\d"
_COMMENT_COLUMN = 30


def format_proposal(proposal: Proposal, directory: Path) -> str:
    source = proposal.settings["sources"][DEFAULT_SOURCE_NAME]
    source = source | {"path": _format_source_path(directory, Path(source["path"]))}
    return format_study(
        proposal.settings | {"sources": {DEFAULT_SOURCE_NAME: source}},
        _PROPOSAL_HEADING,
        proposal.notes,
    )


def format_study(settings: Mapping[str, Any], heading: str, notes: Sequence[str] = ()) -> str:
    """Return `settings` as commented YAML. `notes` become comments below the sources."""
    other_keys = [key for key in settings if key not in (*_LEADING_KEYS, "sources", "models")]
    lines = [
        f"# {heading}",
        *(_format_line(key, settings[key]) for key in _LEADING_KEYS),
        "",
        "# A forecast sees only the rows that were known before its origin.",
        "sources:",
        *(
            line
            for name, source in settings["sources"].items()
            for line in _format_source(name, source)
        ),
        *(f"    # {line}" for note in notes for line in wrap(_to_single_line(note), 90)),
        "",
        *(_format_line(key, settings[key]) for key in other_keys),
        "",
        *(
            []
            if "baseline" in other_keys
            else ["# The first model is the baseline, which the others must beat."]
        ),
        "models:",
        *(f"  {to_yaml(name)}: {to_yaml(model)}" for name, model in settings["models"].items()),
    ]
    return "\n".join(lines) + "\n"


def _format_source(name: str, source: Mapping[str, Any]) -> Iterator[str]:
    def unwrap_single_items(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unwrap_single_items(item) for key, item in value.items()}
        return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value

    yield f"  {to_yaml(name)}:"
    for key in (key for key in dict.fromkeys([*_SOURCE_ORDER, *source]) if key in source):
        yield _format_line(key, unwrap_single_items(source[key]), indent=4)


def _format_source_path(directory: Path, file: Path) -> str:
    """Return `file` relative to `directory` if they share a tree, so they can be moved together."""
    directory, file = directory.resolve(), file.parent.resolve() / file.name
    has_common_root = directory.parts[:2] == file.parts[:2]
    return (Path(os.path.relpath(file, directory)) if has_common_root else file).as_posix()


def _to_single_line(note: str) -> str:
    return "".join(character if character.isprintable() else " " for character in note)


def _format_line(key: str, value: Any, indent: int = 0) -> str:
    line = f"{' ' * indent}{key}: {to_yaml(value)}"
    return f"{line:<{_COMMENT_COLUMN}}  # {_COMMENTS[key]}" if key in _COMMENTS else line


def to_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{to_yaml(key)}: {to_yaml(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_yaml, value))}]"
    if value is None:
        return "null"
    if isinstance(value, int | float):
        return str(value).lower().replace("inf", ".inf").replace("nan", ".nan")
    if re.fullmatch(_UNQUOTED_PATTERN, value := str(value)) and value.lower() not in _YAML_KEYWORDS:
        return value
    # JSON's quoting is YAML's too.
    return json.dumps(value, ensure_ascii=not value.isprintable())
