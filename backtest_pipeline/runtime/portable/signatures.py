"""The parameters of user code."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters, without evaluating annotations that may need TYPE_CHECKING."""
    options: dict[str, Any] = {}
    if "annotationlib" in sys.stdlib_module_names:  # since Python 3.14
        from annotationlib import Format

        options["annotation_format"] = Format.STRING
    return inspect.signature(function, **options).parameters
