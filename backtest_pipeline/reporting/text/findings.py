"""Describe failed checks and failed folds, grouping each failure across its origins."""

import re
from collections import defaultdict
from dataclasses import dataclass
from textwrap import shorten

import pandas as pd

from backtest_pipeline.evaluation.result import CheckResult, Result
from backtest_pipeline.formatting import format_count, format_timestamp

_MAX_SUMMARY_LENGTH = 260  # characters
# What each check shows when it passes, and what has happened when it fails.
CHECK_DESCRIPTIONS = {
    "schema": (
        "Each source has the columns and types that the study states.",
        "{subject} is not as the study describes it",
    ),
    "known_before_origin": (
        "Everything that a model learns from was known before the origin.",
        "The source {subject} was used before it was known",
    ),
    "no_leakage": (
        "Changing data from after the origin changes no forecast.",
        "{subject} did not pass the leak audit",
    ),
    "positive_control": (
        "Changing known data does change the forecasts, so the audit would notice a leak.",
        "Changing the data of {subject} changed no forecast",
    ),
    "complete": (
        "Every series has a forecast for every horizon.",
        "{subject} left forecasts out",
    ),
    "not_too_good": (
        "No score is so good that it suggests a leak.",
        "{subject} looks too good to be true",
    ),
    "fresh": (
        "Each source arrived as promptly and as completely as usual.",
        "The source {subject} was late or incomplete",
    ),
    "not_revised": (
        "No value changed after the study says that it is known.",
        "Values of {subject} changed after they were reported",
    ),
    "recorded": (
        "The time at which each value arrived was recorded, and not assumed.",
        "The arrival times of {subject} are assumed",
    ),
    "dated": (
        "Each date is the start of its period, unless the study says otherwise.",
        "Values of {subject} are usually published before their period ends",
    ),
    "as_decided": (
        "The issued forecast comes from the approved model.",
        "The issued forecast is not the one that was decided on",
    ),
    "plausible": (
        "The issued forecast is in line with earlier ones, and with each series' history.",
        "The issued forecast looks implausible",
    ),
    "same_pipeline": (
        "The model in use has not changed without a decision.",
        "The model in use has changed without a decision",
    ),
    "silent_series": (
        "No series was left out of the issued forecast.",
        "Series that stopped reporting got no forecast",
    ),
    "within_backtest_range": (
        "Issued forecasts do as well as the backtest promised.",
        "Issued forecasts no longer do as the backtest promised",
    ),
}


@dataclass(frozen=True)
class FailureGroup:
    """A check or fold that failed alike at `origins`. `message` is that of the first origin."""

    description: str
    message: str
    origins: list[pd.Timestamp]
    warning: bool = False
    check: str = ""

    @property
    def heading(self) -> str:
        """The description, the origins, and the check's name as Dagster and the alerts show it."""
        span = " to ".join(
            dict.fromkeys(map(format_timestamp, self.origins[:1] + self.origins[-1:]))
        )
        origins_text = (
            f", at {len(self.origins):,} origins from {span}"
            if self.origins[1:]
            else f", at {span}"
        )
        suffix = f" [{self.check}]" if self.check else ""
        return self.description + (origins_text if span else "") + suffix

    @property
    def summary_line(self) -> str:
        """The description and the first line of `message`, for the report's summary."""
        line = re.sub(r"^(Late|Incomplete|Unused): ", "", self.message.strip().partition("\n")[0])
        line = shorten(line, _MAX_SUMMARY_LENGTH, placeholder=" …")
        origin_count_text = (
            f" at {format_count(len(self.origins), 'origin')}" if self.origins else ""
        )
        qualifier = ". At the first" if len(self.origins) > 1 else ""
        return (
            f"{self.description}{origin_count_text}{qualifier}: {line}"
            if line
            else f"{self.description}{origin_count_text}."
        )


def group_failed_checks(result: Result) -> list[FailureGroup]:
    """Return the failed checks, warnings last, except those that `group_failed_folds` reports."""
    failed = {(fold["model"], fold["origin"]) for fold in result.failed_folds}
    groups: dict[tuple[object, ...], list[CheckResult]] = defaultdict(list)
    for check in result.checks:
        is_failed_fold = check.name == "complete" and (check.model, check.origin) in failed
        if not check.passed and not is_failed_fold:
            kind = check.warning, check.name, check.model, check.source
            groups[kind, _build_grouping_key(result, check.message)].append(check)
    failures = [
        FailureGroup(
            _describe_failure(first),
            first.message,
            sorted({check.origin for check in (first, *others) if check.origin is not None}),
            first.warning,
            first.name,
        )
        for first, *others in groups.values()
    ]
    return sorted(failures, key=lambda finding: finding.warning)


def group_failed_folds(result: Result) -> list[FailureGroup]:
    groups = defaultdict(list)
    for fold in result.failed_folds:
        groups[fold["model"], _build_grouping_key(result, fold["error"])].append(fold)
    return [
        FailureGroup(f"{model} failed", folds[0]["error"], [fold["origin"] for fold in folds])
        for (model, _), folds in groups.items()
    ]


def _describe_failure(check: CheckResult) -> str:
    _, template = CHECK_DESCRIPTIONS.get(check.name, ("", "A check failed"))
    return template.format(subject=check.model or check.source or "a source")


def _build_grouping_key(result: Result, message: str) -> tuple[str, frozenset[str]]:
    """Return the origin-independent part of `message`: its unindented words, and its sources."""
    headlines = "\n".join(line for line in message.splitlines() if not line.startswith(" "))
    words = re.sub(r"\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b|[-+\d.,:]+|s\b", "", headlines)
    return words, frozenset(result.study.sources.keys() & set(headlines.split()))
