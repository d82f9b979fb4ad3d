"""Writes the manual's page of keys from the study's schema.

python -m backtest_pipeline_tests.manual.key_table
"""

import json
from pathlib import Path

from backtest_pipeline.config.json_schema import generate_schema_text
from backtest_pipeline.config.models import get_model_kinds

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "keys.md"
PAGE_HEADER = """\
# Keys of a study

<!-- Written by: python -m backtest_pipeline_tests.manual.key_table -->

Keys in bold are required. An unknown key is refused, with its line.
"""
# By their names in the schema. The others are explained where they are used.
HEADINGS = {
    "Source": "Sources",
    "Origins": "Origins",
    "Features": "Features",
    "Training": "Training",
    "Gate": "Gates",
    "Holdout": "Holdout",
    "ColdStart": "Cold start",
    "Live": "Live",
}


def collect_sections():
    """Return each heading's key schemas and required keys."""
    schema = json.loads(generate_schema_text())
    named = {"Top level": schema} | {text: schema["$defs"][name] for name, text in HEADINGS.items()}
    sections = {
        text: (part["properties"], part.get("required", [])) for text, part in named.items()
    }

    kinds = {kind: schema["$defs"][cls.__name__] for kind, cls in sorted(get_model_kinds().items())}
    groups = {"Every model": list(kinds), "Estimators and functions": ["function", "estimator"]}
    shared_keys = {}
    for heading, group in (groups | {f"`{kind}` models": [kind] for kind in kinds}).items():
        first, *others = (kinds[kind]["properties"] for kind in group)
        keys = {
            key: key_schema
            for key, key_schema in first.items()
            if all(key in other for other in others) and shared_keys.get(key) != key_schema
        }
        if others:
            shared_keys |= keys
        sections[heading] = keys, [] if others else group
    return sections


def render_page():
    lines = [PAGE_HEADER]
    for heading, (keys, required) in collect_sections().items():
        lines += [f"## {heading}", "", "| Key | Meaning |", "|---|---|"]
        for key, key_schema in keys.items():
            name = f"**`{key}`**" if key in required else f"`{key}`"
            meaning = " ".join(key_schema["description"].split())
            if key_schema.get("default") not in (None, False):
                meaning += f" Default: `{key_schema['default']}`."
            lines.append(f"| {name} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
