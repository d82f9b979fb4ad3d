"""Checks of the source data: freshness, unexpected revisions and dating."""

from collections.abc import Sequence

import pandas as pd

from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.history.plan_coverage import PlanCoverage
from backtest_pipeline.history.publication_stats import DATED_END_HINT, is_published_early
from backtest_pipeline.ingest.readers.table import to_text
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.ingest.table.source_table import AVAILABLE_AT
from backtest_pipeline.serving.freshness import FreshnessChecker


def run_data_checks(
    source_loader: SourceLoader, archive: Archive, origins: Sequence[pd.Timestamp]
) -> list[CheckResult]:
    revisions = [check_revisions(source_loader, name) for name in source_loader.new_revisions]
    # The newest origin is published even where a locked holdout keeps it from the backtest.
    fresh = check_freshness(
        source_loader, sorted({*origins, *_list_latest_live_origin(source_loader)})
    )
    return [
        *fresh,
        *revisions,
        *_check_recording_start(source_loader, origins),
        *_check_period_dating(archive),
    ]


def check_freshness(
    source_loader: SourceLoader, origins: Sequence[pd.Timestamp]
) -> list[CheckResult]:
    """Return freshness results: errors at a live study's latest origin, and warnings at any other.

    An origin at which no source has enough history gets no result.
    """
    checks, latest = [], _list_latest_live_origin(source_loader)
    freshness = FreshnessChecker(
        source_loader.study, source_loader.get_current_tables(), source_loader.opened_at
    )
    plans = PlanCoverage(source_loader.study, source_loader.get_current_tables())
    for origin in origins:
        is_past = origin not in latest
        coverage_gaps = plans.find_shortfalls(origin, issued=not is_past)
        failed = [
            CheckResult("fresh", False, reason, origin, source=name)
            for name, reason in coverage_gaps.items()
        ]
        failed += [
            CheckResult("fresh", False, stale.finding, origin, source=stale.source, warning=is_past)
            for stale in freshness.get_stale_sources(origin)
        ]
        checks += failed
        if not failed and (checked_sources := freshness.list_checked_sources(origin)):
            checks.append(
                CheckResult(
                    "fresh",
                    True,
                    f"Checked: {', '.join(checked_sources)}.",
                    origin,
                    warning=is_past,
                )
            )
    return checks


def _list_latest_live_origin(source_loader: SourceLoader) -> list[pd.Timestamp]:
    origins = source_loader.study.origins
    return (
        origins.list_until(source_loader.opened_at, source_loader.study.timezone)[-1:]
        if origins.is_live
        else []
    )


def check_revisions(source_loader: SourceLoader, name: str) -> CheckResult:
    if not len(revised := source_loader.new_revisions.get(name, pd.DataFrame())):
        return CheckResult("not_revised", True, source=name)
    source, first = source_loader.study.sources[name], revised.iloc[0]
    record = ", ".join(to_text(first[key]).removesuffix("T00:00:00") for key in source.keys)
    loaded = format_origin(revised[AVAILABLE_AT].max().tz_convert(source_loader.study.timezone))
    message = (
        f"When it was read on {loaded}, {len(revised):,} of its rows had changed, although the "
        f"source is stated to be {source.declared_availability}. The first is "
        f"{record or 'its only one'}.\nBoth versions are kept, and the new one counts from then "
        "on. If this source is often revised, add `available: when_recorded` to it."
    )
    return CheckResult("not_revised", False, message, source=name)


def _check_period_dating(archive: Archive) -> list[CheckResult]:
    study = archive.study
    if not is_published_early(archive.target, study.target_column):
        return []
    return [CheckResult("dated", False, DATED_END_HINT, source=study.target_source, warning=True)]


def _check_recording_start(
    source_loader: SourceLoader, origins: Sequence[pd.Timestamp]
) -> list[CheckResult]:
    """Return a warning for each of `origins` that precedes a source's first recording."""
    checks = []
    for name, recording in source_loader.recordings.items():
        source = source_loader.study.sources[name]
        assumed = [origin for origin in origins if origin <= recording.first_loaded_at]
        if source.available == "when_recorded" and source.declared_availability and assumed:
            first_loaded_at = recording.first_loaded_at.tz_convert(source_loader.study.timezone)
            message = (
                f"Recording began on {format_origin(first_loaded_at)}. The origins from "
                f"{format_origin(assumed[0])} to {format_origin(assumed[-1])} rest on the stated "
                "delay, and see values that may have been revised since."
            )
            checks += [
                CheckResult("recorded", False, message, assumed_origin, None, name, True)
                for assumed_origin in assumed
            ]
    return checks
