"""Warn of precomputed numbers captured by a model's code, which no probe can trace to a source.

A fit or seasonal index that an earlier notebook cell computed from the whole frame is a leak. In a
module the audit would see the file being read. Here that happened before the call, so only a
warning is possible.
"""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from types import FunctionType

import numpy as np
import pandas as pd

from backtest_pipeline.api.keywords import FrameStudy
from backtest_pipeline.auditing.isolation.captured_summaries import is_computed
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.formatting import format_list
from backtest_pipeline.runtime.installation import is_user_file
from backtest_pipeline.runtime.tracing.captured_state import Reference, list_code_names
from backtest_pipeline.runtime.tracing.table_values import to_table

_MAX_FRACTION_TERM = 400  # in a fraction such as 1 / 3 or 365 / 7
_CONSTANTS = (1, np.pi, np.e, 2**0.5, np.log(2))
_MIN_CURVE_LENGTH = 5


def check_captured_numbers(
    frame_study: FrameStudy, verdicts: Mapping[str, str]
) -> Iterator[CheckResult]:
    """Yield a warning for each clean model that captures a fitted estimator or estimated values."""
    probed_columns = {
        name for frame in frame_study.frames.values() for name in frame.select_dtypes("floating")
    }
    for model in (model for model, verdict in verdicts.items() if verdict == "clean"):
        captured = [
            item for item in frame_study.iter_captured_values(model) if item.is_user_reference
        ]
        refits = any(map(_has_fit_call, captured))
        names = {
            item.name
            for item in captured
            if (_is_fitted(item.value) and not refits) or _has_estimates(item.value, probed_columns)
        }
        if names:
            message = (
                f"Its code uses {format_list(sorted(names))}, made before the backtest, where the "
                "audit cannot look. Anything made from later rows is a leak: work it out inside "
                "the function, from `sources`."
            )
            yield CheckResult("made_beforehand", False, message, model=model, warning=True)


def _has_fit_call(captured: Reference) -> bool:
    code = captured.value.__code__ if isinstance(captured.value, FunctionType) else None
    return bool(code and is_user_file(code.co_filename) and "fit" in list_code_names(code))


def _is_fitted(value: object) -> bool:
    if not hasattr(value, "fit") or isinstance(value, type):
        return False
    return any(name.endswith("_") and name[0] != "_" for name in getattr(value, "__dict__", ()))


def _has_estimates(value: object, probed_columns: set[str]) -> bool:
    """Return whether `value` is a table of estimates, and not a dated copy of a source."""
    if (table := to_table(value)) is None:
        return False
    has_dates = table.index.dtype.kind == "M" or any(dtype.kind == "M" for dtype in table.dtypes)
    if has_dates and probed_columns & set(table.columns):
        return False
    return any(_is_estimated(column) for _, column in table.select_dtypes("floating").items())


def _is_estimated(column: pd.Series) -> bool:
    """Return whether `column` looks estimated: not literals, fractions or decaying weights."""
    numbers = column.dropna().to_numpy(float)
    steps = np.diff(numbers)
    if len(numbers) >= _MIN_CURVE_LENGTH and ((steps > 0).all() or (steps < 0).all()):
        return False
    return not all(map(_is_simple_fraction, pd.unique(numbers[is_computed(numbers)])))


def _is_simple_fraction(number: float) -> bool:
    ratios = (abs(number) / constant for constant in _CONSTANTS)
    approximations = (
        (ratio, Fraction(ratio).limit_denominator(_MAX_FRACTION_TERM)) for ratio in ratios
    )
    return any(
        fraction.numerator <= _MAX_FRACTION_TERM and abs(fraction - ratio) <= 1e-12 * ratio
        for ratio, fraction in approximations
    )
