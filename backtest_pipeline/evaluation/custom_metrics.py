"""Custom metrics that a study defines as functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from backtest_pipeline.config.code.discovery import find_user_files
from backtest_pipeline.config.code.importing import resolve_reference
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, describe_error
from backtest_pipeline.evaluation.slicing.definitions import SLICES
from backtest_pipeline.metrics import Errors, list_metric_names
from backtest_pipeline.models.identity import compute_code_digest
from backtest_pipeline.runtime.portable.imports import invalidate_modules


def load_custom_metrics(study: Study) -> dict[str, Callable[..., Any]]:
    """Import the study's metric functions, by name. Raise `InputError` if a name is reserved."""
    for name in study.metrics.keys() & {"rows", *SLICES, *list_metric_names(2)}:
        location = study.format_config_location("metrics", name)
        raise InputError(f'{location}: the name "{name}" is taken. Give your metric another.')
    files = find_user_files(study, import_paths := list(study.metrics.values()))
    invalidate_modules(study.directory, files, compute_code_digest(import_paths, files))
    return {
        name: resolve_reference(study, path, "metrics", name)
        for name, path in study.metrics.items()
    }


def compute_custom_metric(
    study: Study, name: str, function: Callable[..., Any], errors: Errors, slices: np.ndarray
) -> np.ndarray:
    """Return `function(actual, forecast)` for each slice code in `slices`, with weights applied."""
    actual, forecast = errors.actual, errors.forecast
    if errors.weight is not None:
        actual, forecast = actual * errors.weight, forecast * errors.weight
    row_groups = np.split(np.argsort(slices, kind="stable"), np.bincount(slices).cumsum()[:-1])
    try:
        return np.array([float(function(actual[rows], forecast[rows])) for rows in row_groups])
    except Exception as error:
        raise InputError(
            f'{study.format_config_location("metrics", name)}: the metric "{name}" failed with '
            f"{describe_error(error)}. It must turn the arrays actual and forecast into a number."
        ) from error
