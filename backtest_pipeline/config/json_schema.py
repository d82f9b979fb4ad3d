"""The study's JSON Schema, from which editors complete and check a study file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from backtest_pipeline.config.models import get_model_kinds
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.durations import Duration

SCHEMA_FILE = "study.schema.json"

# The schema of each shorthand, keyed by the name of the validator that expands it.
_SHORT_FORMS: dict[str, JsonSchemaValue] = {
    "_parse_latest_keyword": {"const": "latest"},
    "_parse_expanding_keyword": {"const": "expanding"},
    "_normalize_step": {"type": "string"},
}


class _InputSchemaGenerator(GenerateJsonSchema):
    """Generates the schema of the file's input forms, rather than of the validated values."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}  # a name such as 2024

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        full = super().function_before_schema(schema)
        validator = schema["function"]["function"]
        if hasattr(validator, "__self__") or "json_schema_input_schema" in schema:
            return full  # a model validator, or one that declares its input schema
        if validator.__name__ == "_parse_model_settings":
            return full
        if validator.__name__ == "_to_list":
            return {"anyOf": [full, full.get("items", {})]}
        # An editor that flags a valid study does more harm than one that misses a mistake.
        return {"anyOf": [full, _SHORT_FORMS.get(validator.__name__, {})]}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """Include only scalar defaults, since an editor inserts a default verbatim."""
        if isinstance(schema.get("default"), str | int | float):
            return super().default_schema(schema)
        inner = self.generate_inner(schema["schema"])
        is_duration = isinstance(schema.get("default"), Duration)
        return inner | {"default": str(schema["default"])} if is_duration else inner

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def generate_schema_text() -> str:
    kinds = list(get_model_kinds().values())
    models = [(model, "validation") for model in (Study, *kinds)]
    definitions = models_json_schema(models, schema_generator=_InputSchemaGenerator)[1]["$defs"]  # type: ignore[arg-type]
    definitions["ModelSettings"] = {
        "anyOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in kinds]
    }
    schema = definitions.pop("Study") | {"$defs": definitions}
    return json.dumps({"$schema": _InputSchemaGenerator.schema_dialect} | schema, indent=2) + "\n"


def add_schema(study_file: Path) -> None:
    """Write the schema next to `study_file` if missing, and reference it in a header comment."""
    with suppress(FileExistsError), study_file.with_name(SCHEMA_FILE).open("x") as stream:
        stream.write(generate_schema_text())
    comment = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"
    study_file.write_text(comment + study_file.read_text("utf-8"), "utf-8")
