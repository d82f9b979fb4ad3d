"""Import the objects that a study references."""

from typing import Any

from backtest_pipeline.config.study import Study
from backtest_pipeline.runtime.portable.imports import ReferenceResolver


def create_resolver(study: Study, *key_path: str) -> ReferenceResolver:
    """Return a resolver whose errors name the line of `key_path` in the study file."""
    return ReferenceResolver(
        str(study.directory), study.format_config_location(*key_path), study._objects
    )


def resolve_reference(study: Study, reference: str, *key_path: str) -> Any:
    """Return the object "module:name" or "module.name", from the study's directory or installed."""
    return create_resolver(study, *key_path).resolve_object(reference)
