"""Load a `Study` from a YAML file, with line numbers in errors."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from backtest_pipeline.config.study import Study, format_key_location
from backtest_pipeline.config.text_encoding import decode_text
from backtest_pipeline.errors import InputError

MAX_BYTES = 1_000_000
MAX_NESTING = 30
MAX_VALUES = 100_000  # after expanding aliases

LineNumbers = dict[tuple[str | int, ...], int]


class _VerbatimConstructor(RoundTripConstructor):
    """Leaves dates and codes such as 01 as text, for the study's model to convert."""

    def construct_integer(self, node: Any) -> Any:
        return node.value if re.fullmatch(r"0\d+", node.value) else self.construct_yaml_int(node)


_VerbatimConstructor.add_constructor(
    "tag:yaml.org,2002:int", _VerbatimConstructor.construct_integer
)
_VerbatimConstructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_study(path: str | Path) -> Study:
    file = Path(path).resolve()
    try:
        if file.is_dir():
            file /= "study.yaml"
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the study file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{file.name} is past the limit of {MAX_BYTES:,} bytes for a study file.")
    tree = _parse_yaml(_normalize_text(decode_text(data, file.name)), file.name)
    if not isinstance(tree, dict):
        raise InputError(f"{file.name} is not a study. `backtest init DIR` writes one.")
    lines: LineNumbers = {}
    try:
        study = Study.model_validate(_to_builtin_types(tree, (), lines))
    except ValidationError as error:
        raise InputError(format_first_error(error, file, lines)) from None
    study._file, study._lines = file, lines
    return study


def _normalize_text(text: str) -> str:
    """Return `text` without copy-and-paste artifacts: no-break spaces and code fences."""
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text)).replace("\xa0", " ")
    return re.sub(r"(?m)^```.*$|[ \t]+$", "", text)


def _parse_yaml(text: str, name: str) -> Any:
    yaml = YAML()
    yaml.Constructor = _VerbatimConstructor
    try:
        _validate_document_size(text, name)
        return yaml.load(text)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line
        cause = " ".join(f"{error.problem or error.context}.".split())
        if "\t" in text.split("\n")[line]:
            cause = "YAML does not allow a tab here. Use spaces."
        elif "duplicate key" in cause:
            cause = f"{cause.partition(' with value')[0].rstrip('.')}. Keep one of the two."
        elif "escape" in cause:
            cause = "a backslash in double quotes is an escape. Write / or use single quotes."
        raise InputError(f"{name}, line {line + 1}: {cause}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{name} is not a YAML file: {str(error).splitlines()[0]}") from None


def _validate_document_size(text: str, name: str) -> None:
    """Check the limits before building the document, since aliases can expand exponentially."""
    value_count = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # value count and depth
    open_collections: list[list[Any]] = [[None, 0, 0]]  # anchor, start and depth
    for event in YAML().parse(text):
        depth = 0
        if isinstance(event, events.CollectionStartEvent):
            anchors[event.anchor] = (MAX_VALUES, 0)  # a recursive alias expands without bound
            open_collections.append([event.anchor, value_count, 0])
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start, depth = open_collections.pop()
            depth += 1
            anchors[anchor] = (value_count - start, depth)
        elif isinstance(event, events.AliasEvent):
            size, depth = anchors.get(event.anchor, (0, 0))
            value_count += size
        value_count += 1
        open_collections[-1][2] = max(open_collections[-1][2], depth)
        if len(open_collections) - 1 + depth > MAX_NESTING:
            limit = f"{MAX_NESTING} levels of nesting"
        elif value_count > MAX_VALUES:
            limit = f"{MAX_VALUES:,} values, with aliases written out"
        else:
            continue
        raise InputError(f"{name}, line {event.start_mark.line + 1}: past the limit of {limit}.")


def _to_builtin_types(node: Any, keys: tuple[str | int, ...], lines: LineNumbers) -> Any:
    """Return `node` as built-in types, and record each key's line number in `lines`."""
    if isinstance(node, dict):
        key_positions = node.lc.data or {}  # type: ignore[attr-defined]
        lines |= {(*keys, str(key)): position[0] + 1 for key, position in key_positions.items()}
        return {
            str(key): _to_builtin_types(value, (*keys, str(key)), lines)
            for key, value in node.items()
        }
    if isinstance(node, list):
        return [_to_builtin_types(value, (*keys, n), lines) for n, value in enumerate(node)]
    for kind in (bool, int, float, str):
        if isinstance(node, kind):
            return kind(node)
    return node


def format_first_error(error: ValidationError, file: Path | None, lines: LineNumbers) -> str:
    first = error.errors()[0]
    keys = first["loc"]
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "missing":
        keys, message = keys[:-1], f'the key "{keys[-1]}" is required.'
    elif first["type"] not in ("study", "value_error"):
        message = f"{message}, not {first['input']!r:.60}."
    path = ".".join(key for key in keys if isinstance(key, str) and "[" not in key)
    location = format_key_location(file, lines, (*keys, *first.get("ctx", {}).get("place", ())))
    return f"{location}: {f'{path}: ' if path else ''}{message}"
