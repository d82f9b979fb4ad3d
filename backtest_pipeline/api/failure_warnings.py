"""Warnings about failed models, for Python callers who may never display the result."""

import re
from collections.abc import Iterator, Mapping

from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.formatting import format_count, format_timestamp
from backtest_pipeline.verdicts import PASSING

_SIGNATURE_ERROR_PATTERN = re.compile(
    "'dict' object|positional argument|KeyError|must return a frame"
)
_KNOWN_AHEAD_HINT = '\nFor a column that is known in advance, add known_ahead={"promo": "21 days"}.'


def iter_failure_warnings(result: Result, tracebacks: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each model with a failed fold, failed audit or precomputed values."""
    origin_count = result.folds["origin"].nunique()
    signature_hint = (
        f'A function gets (sources, origin, rows). sources["{result.study.target_source}"] holds '
        "what was known at the origin. It returns `rows`, with a column `forecast`."
    )
    for model, verdict in result.verdicts.items():
        is_function = result.study.models[model].reads_every_column
        failed_checks = [
            check for check in result.checks if check.model == model and not check.passed
        ]
        if failed := [fold for fold in result.failed_folds if fold["model"] == model]:
            yield (
                f'The model "{model}" failed at {len(failed):,} of '
                f"{format_count(origin_count, 'origin')}, so it has no overall score. At "
                f"{format_timestamp(failed[0]['origin'])}:\n"
                f"{tracebacks.get(model) or failed[0]['error']}"
                + (
                    f"\n{signature_hint}"
                    if is_function and _SIGNATURE_ERROR_PATTERN.search(failed[0]["error"])
                    else ""
                )
            )
        audit_messages = [
            check.message
            for check in failed_checks
            if check.name in ("no_leakage", "positive_control")
        ]
        if verdict not in PASSING and audit_messages:
            hint = (
                f"\n{signature_hint}"
                if is_function and verdict in ("bypass", "inconclusive")
                else ""
            )
            if verdict == "bypass":
                hint += _KNOWN_AHEAD_HINT
            yield f'The model "{model}" did not pass the audit.\n{audit_messages[0]}{hint}'
        yield from (
            f'The model "{model}": {check.message}'
            for check in failed_checks
            if check.name == "made_beforehand"
        )
